"""Renders vault notes: one card per project, hub notes and a dashboard. Performs no I/O."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable

import yaml
from msgspec import Struct

from segue.context.file_loader import truncate_to_bytes
from segue.context.front_matter import FrontMatter
from segue.context.memory.sections import parse_sections
from segue.core.text import escape_control_characters, replace_surrogates, truncate_to_line

# Maps each hub directory to the front matter keys that list its hub names.
HUBS = {"Stack": ("stack",), "Areas": ("area", "areas"), "Tags": ("tags", "tag")}
DASHBOARD_NAME = "Projects"
_MAX_HUBS = 20  # Per hub directory and project.
_MAX_RELATED_PROJECTS = 20


class ProjectCard(Struct, frozen=True):
    id: str
    name: str
    path: str
    summary: str
    current_work: str
    hubs: dict[str, list[str]]  # Hub names by hub directory.

    @property
    def hub_keys(self) -> set[tuple[str, str]]:
        return {
            (hub_directory, name.casefold())
            for hub_directory, names in self.hubs.items()
            for name in names
        }


def create_project_card(project_root: str, memory_text: str, source: str) -> ProjectCard:
    front_matter, sections = FrontMatter(memory_text, source), parse_sections(memory_text)
    work_sections = [section for section in sections if section.is_under_heading("current work")]
    return ProjectCard(
        id=hashlib.sha256(os.fsencode(project_root)).hexdigest()[:12],
        name=sanitize_note_name(
            front_matter.get_text("name")
            or front_matter.get_text("project")
            or os.path.basename(project_root)
        ),
        path=_sanitize_line(project_root),
        summary=_summarize_first_block(
            section.body for section in sections if section.is_under_heading("snapshot")
        ),
        current_work=_summarize_first_block(
            section.body
            for section in [s for s in work_sections if s.is_under_heading("now")]
            or work_sections[:1]
        ),
        hubs=_parse_hubs(front_matter),
    )


def parse_card_note(front_matter: FrontMatter) -> ProjectCard:
    """Reconstruct a `ProjectCard` from the `front_matter` of its generated note."""
    path, summary, current_work = (
        _sanitize_line(front_matter.get_text(key)) for key in ("path", "summary", "now")
    )
    name = sanitize_note_name(front_matter.get_text("name"))
    return ProjectCard(
        front_matter.get_text("project_id"),
        name,
        path,
        summary,
        current_work,
        _parse_hubs(front_matter),
    )


def sanitize_note_name(text: str) -> str:
    """Convert `text` to a name that is valid as a portable file name and in a wiki link."""
    text = unicodedata.normalize("NFC", _sanitize_line(text)).replace("#", " sharp ")
    name = " ".join(re.sub(r'[\\/:*?"<>|^\[\]{}`$%=]', " ", text).split())
    return truncate_to_bytes(name, 80).strip(". ") or "untitled"


def render_notes(
    cards: dict[str, ProjectCard], directory: str, allocate_path: Callable[[str], str]
) -> dict[str, str]:
    """Return the text of every note, without checksum, by path under `directory` without `.md`.

    `allocate_path` returns an unused path for a hub or the dashboard, given the preferred path.
    """
    cards = dict(sorted(cards.items(), key=lambda item: item[0].casefold()))
    # The path and the first spelling of the name.
    hubs: dict[tuple[str, str], tuple[str, str]] = {}
    for card in cards.values():
        for hub_directory, names in card.hubs.items():
            for name in names:
                if (key := (hub_directory, name.casefold())) not in hubs:
                    hubs[key] = (allocate_path(f"{hub_directory}/{name}"), name)

    def format_link(path: str, name: str) -> str:
        return f"[[{os.path.normpath(os.path.join(directory, path))}|{name}]]"

    def format_list_item(path: str) -> str:
        card = cards[path]
        return f"- {format_link(path, card.name)} {_escape_markdown(card.summary)}".rstrip()

    def format_details(card: ProjectCard) -> list[str]:
        links_by_directory = {
            hub_directory: [
                format_link(*hubs[hub_directory, name.casefold()])
                for name in card.hubs[hub_directory]
            ]
            for hub_directory in HUBS
        }
        lines = [
            f"- {hub_directory}: {', '.join(links)}"
            for hub_directory, links in links_by_directory.items()
            if links
        ]
        return [f"- Now: {_escape_markdown(card.current_work)}"] * bool(card.current_work) + lines

    hub_keys_by_path = {path: card.hub_keys for path, card in cards.items()}
    dashboard_lines = [
        line
        for card_path, card in cards.items()
        for line in (format_list_item(card_path), *_indent_lines(format_details(card)))
    ]
    notes = {allocate_path(DASHBOARD_NAME): _render_note({}, DASHBOARD_NAME, dashboard_lines)}
    for key, (path, name) in hubs.items():
        notes[path] = _render_note(
            {},
            name,
            [
                format_list_item(card_path)
                for card_path in cards
                if key in hub_keys_by_path[card_path]
            ],
        )
    for path, card in cards.items():
        shared_hub_counts = {
            card_path: len(hub_keys_by_path[card_path] & hub_keys_by_path[path])
            for card_path in cards
            if card_path != path and hub_keys_by_path[card_path] & hub_keys_by_path[path]
        }
        related_paths = sorted(
            shared_hub_counts, key=lambda card_path: -shared_hub_counts[card_path]
        )[:_MAX_RELATED_PROJECTS]
        lines = [_escape_markdown(card.summary), ""] * bool(card.summary)
        lines += [f"- Folder: {_escape_markdown(card.path)}", *format_details(card)]
        lines += ["", "## Related projects", "", *map(format_list_item, related_paths)] * bool(
            related_paths
        )
        notes[path] = _render_note(_get_front_matter_fields(card), card.name, lines)
    return notes


def _parse_hubs(front_matter: FrontMatter) -> dict[str, list[str]]:
    hubs = {}
    for hub_directory, keys in HUBS.items():
        names = (
            sanitize_note_name(item.lstrip("#"))
            for key in keys
            for item in front_matter.get_list(key)
        )
        hubs[hub_directory] = list({name.casefold(): name for name in names}.values())[:_MAX_HUBS]
    return hubs


def _get_front_matter_fields(card: ProjectCard) -> dict[str, object]:
    texts = {
        "name": card.name,
        "path": card.path,
        "summary": card.summary,
        "now": card.current_work,
    }
    return {"project_id": card.id, **texts, **{HUBS[k][0]: v for k, v in card.hubs.items()}}


def _render_note(fields: dict[str, object], title: str, lines: list[str]) -> str:
    fields = {"generated_by": "segue"} | fields
    front_matter = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=2**30)
    return "\n".join(
        [f"---\n{front_matter}---", "", f"# {_escape_markdown(title)}", "", *lines, ""]
    )


def _indent_lines(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _summarize_first_block(bodies: Iterable[str]) -> str:
    """Return the first paragraph or list in `bodies` as a single line."""
    first_block = re.split(r"\n\s*\n", "\n".join(bodies).strip(), maxsplit=1)[0]
    items = re.split(r"(?m)^[ \t]*[-*+] +(?:\[.\] )?", first_block)
    return _sanitize_line("; ".join(item.strip() for item in items if item.strip()))


def _sanitize_line(text: str) -> str:
    return truncate_to_line(escape_control_characters(replace_surrogates(text)), 300)


def _escape_markdown(text: str) -> str:
    """Escape `text`, so that Obsidian and its plugins interpret no link, image or code."""
    return re.sub(r"[\\`*_\[\]<>|#$%=~&!{}]", r"\\\g<0>", text)
