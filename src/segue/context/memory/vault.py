"""Maintains generated notes in an Obsidian vault without modifying the user's notes."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable

import msgspec

from segue.context.file_loader import MAX_FILE_BYTES, decode_text_file
from segue.context.front_matter import FrontMatter
from segue.context.memory import vault_notes
from segue.context.memory.vault_notes import ProjectCard
from segue.core.errors import UsageError
from segue.host.files import open_regular_file, write_atomically
from segue.host.locks import lock_directory
from segue.host.paths import is_within

_OBSIDIAN_CONFIG_DIRECTORIES = (
    "~/.config",
    "~/Library/Application Support",
    "~/.var/app/md.obsidian.Obsidian/config",
    "~/snap/obsidian/current/.config",
)


class _ObsidianVault(msgspec.Struct):
    path: str = ""


class _ObsidianSettings(msgspec.Struct):
    vaults: dict[str, _ObsidianVault] = {}


def find_obsidian_vaults() -> list[str]:
    paths: list[str] = []
    for directory in filter(
        None, (os.environ.get("XDG_CONFIG_HOME"), *_OBSIDIAN_CONFIG_DIRECTORIES)
    ):
        path = os.path.realpath(os.path.expanduser(f"{directory}/obsidian/obsidian.json"))
        with contextlib.suppress(OSError, ValueError), open_regular_file(path) as file:
            settings = msgspec.json.decode(file.readall(), type=_ObsidianSettings)
            paths += (vault.path for vault in settings.vaults.values())
    return [path for path in dict.fromkeys(paths) if os.path.isdir(path)]


def expand_absolute_path(setting: str, key: str) -> str:
    if not os.path.isabs(path := os.path.expanduser(setting)):
        raise UsageError(f"{key} under [memory] must begin with / or ~, not '{setting}'.")
    return path


class NoteVault:
    """The generated notes in a vault, named by their path under `cards_dir` without `.md`."""

    def __init__(self, root: str, cards_dir: str) -> None:
        if not os.path.isdir(root):
            raise UsageError(
                f"The vault {root} is missing. "
                "Select another with `/memory vault` or `segue memory vault`."
            )
        root = os.path.realpath(root)
        self.directory = os.path.normpath(os.path.join(root, cards_dir))
        if not is_within(self.directory, root) or re.search(r"[\[\]|#^\n]", cards_dir):
            raise UsageError(
                "cards_dir must be a directory in the vault whose path has none of "
                f"[]|#^, not '{cards_dir}'."
            )
        self._relative_directory = os.path.relpath(self.directory, root)
        for directory in self._list_directories():
            if os.path.realpath(directory) != directory:
                raise UsageError(
                    f"The path {directory} contains a symlink. Set a different cards_dir."
                )

    def sync_cards(self, project_cards: Iterable[ProjectCard]) -> list[str]:
        """Add `project_cards` and regenerate all notes; return those skipped as user-edited."""
        os.makedirs(self.directory, exist_ok=True)
        with lock_directory(self.directory):
            texts = {name: self._read_generated_note(name) for name in self._list_note_names()}
            generated_notes = {name: text for name, text in texts.items() if text}
            used_names = {name.casefold() for name in texts.keys() - generated_notes.keys()}
            cards_by_name = _assign_note_names(
                generated_notes,
                project_cards,
                used_names | {name.casefold() for name in generated_notes},
            )
            used_names |= {name.casefold() for name in cards_by_name}
            notes = vault_notes.render_notes(
                cards_by_name,
                self._relative_directory,
                lambda name: _allocate_name(name, used_names),
            )
            expected_notes = {name: _add_checksum(name, text) for name, text in notes.items()}
            stale_notes = dict.fromkeys(generated_notes.keys() - expected_notes.keys())
            # Removals come first: on a case-insensitive file system, two names can be one file.
            changes = [
                (name, new_text)
                for name, new_text in (stale_notes | expected_notes).items()
                if new_text != generated_notes.get(name)
            ]
            return [
                name
                for name, new_text in changes
                if not self._update_note(name, new_text) and new_text
            ]

    def _list_directories(self) -> list[str]:
        return [
            self.directory,
            *(os.path.join(self.directory, hub_directory) for hub_directory in vault_notes.HUBS),
        ]

    def _list_note_names(self) -> list[str]:
        directories = filter(os.path.isdir, self._list_directories())
        paths = (
            os.path.join(directory, name)
            for directory in directories
            for name in os.listdir(directory)
        )
        return sorted(os.path.relpath(p, self.directory)[:-3] for p in paths if p.endswith(".md"))

    def _read_generated_note(self, name: str) -> str | None:
        """Return the text of note `name`, or `None` for a symlink or a user's note."""
        path = os.path.join(self.directory, f"{name}.md")
        with contextlib.suppress(OSError, UsageError), open_regular_file(path) as file:
            text = decode_text_file(file.read(MAX_FILE_BYTES), name)
            return text if FrontMatter(text, name).get_text("generated_by") == "segue" else None
        return None

    def _update_note(self, name: str, text: str | None) -> bool:
        """Write `text` to note `name`, or remove the note if `text` is `None`.

        Return `False`, without a change, if the user edited the note.
        """
        path = os.path.join(self.directory, f"{name}.md")
        if os.path.lexists(path) and not _has_valid_checksum(name, self._read_generated_note(name)):
            return False
        if text is None:
            os.remove(path)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, text.encode())
        return True


def _assign_note_names(
    generated_notes: dict[str, str], project_cards: Iterable[ProjectCard], used_names: set[str]
) -> dict[str, ProjectCard]:
    """Return `project_cards` and the cards in `generated_notes`, keyed by note name.

    A project retains the name of its existing note. New names are added to `used_names`.
    """
    cards_by_id: dict[str, tuple[str, ProjectCard]] = {}
    # A copied card has the same id, but an invalid checksum and usually a longer name.
    for name in sorted(
        generated_notes,
        key=lambda name: (not _has_valid_checksum(name, generated_notes[name]), len(name)),
    ):
        with contextlib.suppress(UsageError):
            if (card := vault_notes.parse_card_note(FrontMatter(generated_notes[name], name))).id:
                cards_by_id.setdefault(card.id, (name, card))
    used_names.add(vault_notes.DASHBOARD_NAME.casefold())
    for card in project_cards:
        existing_entry = cards_by_id.get(card.id)
        name = existing_entry[0] if existing_entry else _allocate_name(card.name, used_names)
        cards_by_id[card.id] = name, card
    return dict(cards_by_id.values())


def _allocate_name(preferred_name: str, used_names: set[str]) -> str:
    names = itertools.chain(
        [preferred_name], (f"{preferred_name} ({n})" for n in itertools.count(2))
    )
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name


def _add_checksum(name: str, text: str) -> str:
    """Add a checksum of `name` and `text` to the front matter, to detect edits and copies."""
    checksum = hashlib.sha256(os.fsencode(name) + text.encode()).hexdigest()[:16]
    return text.replace("---\n", f"---\nchecksum: x{checksum}\n", 1)


def _has_valid_checksum(name: str, text: str | None) -> bool:
    return text is not None and text == _add_checksum(
        name, re.sub(r"checksum: .*\n", "", text, count=1)
    )
