"""Loads layered AGENTS.md files: user-level, project-level and those of subdirectories."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from segue.config.settings import INSTRUCTION_LAYERS
from segue.context.file_loader import ContextFileLoader, SearchRoot, truncate_to_bytes
from segue.core.entries import ContextEntry
from segue.core.errors import UsageError
from segue.core.text import suggest_closest_match
from segue.host.paths import is_within

_TOPIC_PREFIX = "instructions: "
_REMOVED_TEXT = "These instructions no longer apply."
_MAX_BYTES = 64 * 1024
# Instruction files in these directories belong to third-party projects and are not loaded.
_THIRD_PARTY_DIRECTORIES = frozenset({".git", "node_modules", "site-packages", "vendor"})


class InstructionLoader:
    """Creates a context entry for each instruction file that differs from the one last sent."""

    def __init__(self, file_loader: ContextFileLoader) -> None:
        self._file_loader, self._workspace = file_loader, file_loader.workspace
        self._visited_directories: set[str] = set()
        config = file_loader.settings.instructions
        self._file_names = _parse_list_variable("SEGUE_AGENTS_PATTERN") or list(config.files)
        order: list[str] = [name.lower() for name in _parse_list_variable("SEGUE_AGENTS_ORDER")]
        for name in (name for name in order if name not in INSTRUCTION_LAYERS):
            hint = suggest_closest_match(name, list(INSTRUCTION_LAYERS))
            file_loader.report_problem_once(f"SEGUE_AGENTS_ORDER: unknown layer '{name}'. {hint}")
        override = os.environ.get("SEGUE_AGENTS_USER_GLOBAL", "").strip().lower()
        has_user_layers = (
            override not in ("0", "false", "no", "off") if override else config.user_wide
        )
        self._layers = [
            name for name in order or config.order if has_user_layers or name == "project"
        ]

    def get_changed_entries(
        self, sent_entries: Mapping[str, ContextEntry], context_window: int
    ) -> list[ContextEntry]:
        """Return entries for instruction files added, changed or removed since `sent_entries`.

        This includes the subdirectories that the session has already accessed.
        """
        self._visited_directories = set(
            self._file_loader.list_directory_chain(self._workspace.directory)
        )
        roots: dict[str, SearchRoot | None] = dict(self._get_initial_roots())
        for topic in sent_entries:
            if topic.startswith(_TOPIC_PREFIX):
                roots.setdefault(topic, self._get_root_for_topic(topic))
        return list(self._generate_updates(roots, sent_entries, context_window))

    def find_unvisited_directories(self, paths: Iterable[str]) -> list[str]:
        """Return the ancestor directories of `paths` not yet checked since the last prompt."""
        unvisited_directories = []
        for path in paths if "project" in self._layers else ():
            directory = (
                path
                if path in self._visited_directories or os.path.isdir(path)
                else os.path.dirname(path)
            )
            if directory in self._visited_directories or not is_within(
                directory, self._workspace.project_root
            ):
                continue
            ancestors = [
                ancestor
                for ancestor in self._file_loader.list_directory_chain(directory)
                if ancestor not in self._visited_directories
            ]
            self._visited_directories.update(ancestors)
            common_root = os.path.commonpath([directory, self._workspace.directory])
            unvisited_directories += [
                ancestor
                for ancestor in ancestors
                if _THIRD_PARTY_DIRECTORIES.isdisjoint(
                    ancestor.removeprefix(common_root).split("/")
                )
            ]
        return unvisited_directories

    def get_directory_entries(
        self, directories: list[str], sent_entries: Mapping[str, ContextEntry], context_window: int
    ) -> list[ContextEntry]:
        roots = {
            self._get_topic(directory): SearchRoot(directory, is_user_level=False)
            for directory in directories
        }
        return list(self._generate_updates(roots, sent_entries, context_window))

    def _get_initial_roots(self) -> Iterator[tuple[str, SearchRoot]]:
        file_loader = self._file_loader
        user_directories = {
            "user-agents": file_loader.agents_home,
            "user-segue": file_loader.workspace.home_directory,
        }
        for layer in self._layers:
            if layer in user_directories:
                yield _TOPIC_PREFIX + layer, SearchRoot(user_directories[layer], is_user_level=True)
            elif layer == "project":
                for directory in file_loader.list_directory_chain(file_loader.workspace.directory):
                    yield self._get_topic(directory), SearchRoot(directory, is_user_level=False)

    def _get_topic(self, directory: str) -> str:
        relative_path = directory.removeprefix(self._workspace.project_root).strip("/")
        if not re.fullmatch(r"[\w ./-]*", relative_path):
            from urllib.parse import quote

            relative_path = quote(os.fsencode(relative_path))
        return f"{_TOPIC_PREFIX}./{relative_path}"

    def _get_root_for_topic(self, topic: str) -> SearchRoot | None:
        if "project" not in self._layers or not topic.startswith(f"{_TOPIC_PREFIX}./"):
            return None
        relative_path = topic.removeprefix(f"{_TOPIC_PREFIX}./")
        if "%" in relative_path:
            from urllib.parse import unquote

            relative_path = unquote(relative_path, errors="surrogateescape")
        return SearchRoot(
            os.path.join(self._workspace.project_root, relative_path),
            is_user_level=False,
        )

    def _generate_updates(
        self,
        roots: Mapping[str, SearchRoot | None],
        sent_entries: Mapping[str, ContextEntry],
        context_window: int,
    ) -> Iterator[ContextEntry]:
        texts = {
            topic: entry.text
            for topic, entry in sent_entries.items()
            if topic.startswith(_TOPIC_PREFIX)
        }
        for topic, root in roots.items():
            text = root and self._read_instructions(
                root, _compute_max_bytes(topic, texts, context_window)
            )
            if (text := text or _REMOVED_TEXT) != texts.get(topic, _REMOVED_TEXT):
                texts[topic] = text
                yield ContextEntry(topic, text, is_persistent=True)

    def _read_instructions(self, root: SearchRoot, max_bytes: int) -> str | None:
        for name in self._file_names:
            if not os.path.lexists(path := os.path.join(root.path, name)):
                continue
            try:
                text = self._file_loader.read_text(path, is_user_level=root.is_user_level).strip()
            except UsageError as error:
                self._file_loader.report_problem_once(error)
                continue
            if text:
                display_path = self._workspace.abbreviate_path(path)
                scope = "every project" if root.is_user_level else "its folder and those below"
                text = self._truncate_instructions(text, display_path, max_bytes)
                return f"Follow {display_path}, which holds for {scope}:\n\n{text}"
        return None

    def _truncate_instructions(self, text: str, display_path: str, max_bytes: int) -> str:
        if (prefix := truncate_to_bytes(text, max_bytes)) == text:
            return text
        self._file_loader.report_problem_once(
            f"Only the first {len(prefix.encode()):,} of the {len(text.encode()):,} bytes of "
            f"{display_path} are sent, to fit the context window. Move the details into skills."
        )
        line_number = prefix.count("\n") + 1
        return f"{prefix.rstrip()}\n[Cut for room at line {line_number}. The file has the rest.]"


def _compute_max_bytes(topic: str, texts: Mapping[str, str], context_window: int) -> int:
    """Return the byte limit for `topic`: (`context_window` - bytes of the earlier `texts`) / 2.

    `context_window` counts tokens, so the same number of bytes is about a quarter of the window.
    Later files are ignored, so that adding one never causes an earlier one to be sent again.
    """
    for other_topic, text in texts.items():
        if other_topic == topic:
            break
        context_window -= len(text.encode())
    return max(0, min(context_window // 2, _MAX_BYTES))


def _parse_list_variable(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
