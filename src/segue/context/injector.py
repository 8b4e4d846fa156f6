"""Appends context for the model to the log: environment, instructions, skills and memory.

Only new or changed context is appended, so each request remains a prefix of the next.
"""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from segue.context import skills, system_prompt, workspace_summary
from segue.context.file_loader import ContextFileLoader, truncate_to_bytes
from segue.context.instructions import InstructionLoader
from segue.core.actions import PermissionMode, ToolAction
from segue.core.entries import (
    ContextEntry,
    Entry,
    SetupEntry,
    find_latest_entry,
    get_persistent_context,
)
from segue.core.errors import UsageError
from segue.core.text import replace_surrogates
from segue.store.sessions import SessionLog

_EXCERPTS_TOPIC = "memory excerpts"
_REMOVED_TEXTS = {
    "skills": "There are no skills to load any more.",
    "memory": "The project's memory is gone. Do not rely on what you were shown of it.",
}
_MAX_SKILL_LIST_BYTES = 32 * 1024
_MAX_RETRIEVAL_BYTES = 4000


class ContextInjector:
    """Appends new and changed context entries to `session`."""

    def __init__(
        self,
        session: SessionLog,
        collector: "ContextCollector",
        *,
        initial_skills: Sequence[str],
        list_workspace: Callable[[], str | None],
    ) -> None:
        """`list_workspace` returns the listing for a session's first prompt, or None to omit it."""
        self.collector = collector
        self._session, self._list_workspace = session, list_workspace
        self._pending_skills = initial_skills

    def add_context(self, topic: str, text: str, *, is_persistent: bool = False) -> None:
        """Append `text` under `topic`. With `is_persistent`, an unchanged `text` is skipped."""
        entry = ContextEntry(topic, replace_surrogates(text), is_persistent)
        if is_persistent:
            current_entry = get_persistent_context(self._session.entries).get(topic)
            if current_entry and current_entry.text == entry.text:
                return
        self._session.append(entry)

    def inject_prompt_context(self, prompt: str, mode: PermissionMode, context_window: int) -> None:
        """Append the context that precedes `prompt`, sized for `context_window` tokens."""
        session, collector = self._session, self.collector
        is_reproducible = collector.file_loader.settings.defaults.reproducible_tools
        environment = system_prompt.describe_environment(is_reproducible=is_reproducible)
        self.add_context("environment", environment, is_persistent=True)
        self._inject_workspace_listing()
        self.inject_mode(mode)
        collector.context_window = context_window
        skill_entries = [collector.load_skill(name) for name in self._pending_skills]
        self._pending_skills = ()
        self._add_entries(
            [*collector.collect_prompt_context(prompt, session.entries), *skill_entries]
        )
        if session.info.live_from:
            from segue.context.retrieval import retrieve_compacted_messages

            max_bytes = min(_MAX_RETRIEVAL_BYTES, context_window // 4)
            if entry := retrieve_compacted_messages(session.store, session.info, prompt, max_bytes):
                self._add_entries([entry])

    def inject_mode(self, mode: PermissionMode) -> None:
        """Append a description of `mode` if it is restricted, or replaces a restricted mode."""
        texts = system_prompt.MODE_TEXTS
        if mode in texts or "mode" in get_persistent_context(self._session.entries):
            text = texts.get(mode, system_prompt.MODE_CLEARED_TEXT)
            self.add_context("mode", text, is_persistent=True)

    def inject_action_context(self, action: ToolAction) -> None:
        """Append the instructions of the subdirectories that `action` has accessed."""
        paths = (*action.read_paths, *action.write_paths)
        self._add_entries(self.collector.collect_path_context(paths, self._session.entries))

    def _inject_workspace_listing(self) -> None:
        """Append the listing once per session, since the model makes most later changes itself."""
        session, topic = self._session, workspace_summary.TOPIC
        if session.info.messages:
            return
        # A withdrawn first prompt leaves its listing in a session without messages.
        if any(
            isinstance(entry, ContextEntry) and entry.topic == topic for entry in session.entries
        ):
            return
        if (listing := self._list_workspace()) is not None:
            self.add_context(topic, listing)

    def _add_entries(self, entries: Iterable[ContextEntry]) -> None:
        for entry in entries:
            self.add_context(entry.topic, entry.text, is_persistent=entry.is_persistent)


class ContextCollector:
    """Builds context entries from instruction, skill and memory files, without appending them."""

    def __init__(self, file_loader: ContextFileLoader) -> None:
        self.file_loader = file_loader
        # In tokens of about four bytes. All size limits are proportional to this value.
        self.context_window = file_loader.settings.defaults.assumed_context_tokens

    @functools.cached_property
    def _instruction_loader(self) -> InstructionLoader:
        return InstructionLoader(self.file_loader)

    def collect_prompt_context(self, prompt: str, entries: Sequence[Entry]) -> list[ContextEntry]:
        persistent_context = get_persistent_context(entries)
        head, excerpts = self._load_memory(prompt, entries)
        return [
            *self._instruction_loader.get_changed_entries(persistent_context, self.context_window),
            *_list_changed_context("skills", self._format_skill_list(entries), persistent_context),
            *_list_changed_context("memory", head, persistent_context),
            *([ContextEntry(_EXCERPTS_TOPIC, excerpts)] if excerpts else ()),
        ]

    def collect_path_context(
        self, paths: Sequence[str], entries: Sequence[Entry]
    ) -> list[ContextEntry]:
        """Return the instructions of the directories of `paths` that were not visited before."""
        if not (directories := self._instruction_loader.find_unvisited_directories(paths)):
            return []
        return self._instruction_loader.get_directory_entries(
            directories, get_persistent_context(entries), self.context_window
        )

    def load_skill(self, name: str) -> ContextEntry:
        """Return a persistent entry with the instructions of the skill `name`."""
        skill = skills.find_skill(skills.discover_skills(self.file_loader), name)
        text = skills.format_skill_instructions(self.file_loader, skill)
        if truncate_to_bytes(text, self.context_window) != text:
            raise UsageError(
                f"The skill '{skill.name}' exceeds a quarter of the context window "
                f"({len(text.encode()):,} bytes; the limit is {self.context_window:,}). "
                "Move details to other files in its directory, or use a larger model."
            )
        preface = "The user has called up this skill. Follow it."
        return ContextEntry(f"skill: {skill.name}", f"{preface}\n\n{text}", is_persistent=True)

    def _format_skill_list(self, entries: Sequence[Entry]) -> str | None:
        setup = find_latest_entry(entries, SetupEntry)
        if setup and all(tool.name != skills.LOAD_SKILL_TOOL_NAME for tool in setup.tools):
            return None
        return skills.format_skill_list(
            self.file_loader, min(self.context_window // 4, _MAX_SKILL_LIST_BYTES)
        )

    def _load_memory(self, prompt: str, entries: Sequence[Entry]) -> tuple[str | None, str | None]:
        """Return the head of the memory file, and its excerpts that are relevant to `prompt`."""
        file_loader, memory_config = self.file_loader, self.file_loader.settings.memory
        path = os.path.join(file_loader.workspace.project_root, memory_config.file)
        if not (memory_config.enabled and os.path.lexists(path)):
            return None, None
        from segue.context.memory.excerpts import get_memory_index

        try:
            index = get_memory_index(
                file_loader.read_text(path),
                min(memory_config.budget_bytes, self.context_window // 4),
            )
        except UsageError as error:
            file_loader.report_problem_once(error)
            return None, None
        if not (index.head.strip() or index.chunks):
            return None, None
        name = file_loader.workspace.abbreviate_path(path)
        if index.is_head_truncated:
            file_loader.report_problem_once(
                f"The head of {name} exceeds {index.max_bytes:,} bytes, so the remainder is sent "
                "only when relevant to a prompt. Move details under other headings."
            )
        preface = f"From {name}, the project's memory. These are notes, and may be out of date."
        head = "\n\n".join(filter(None, [preface, index.head.strip(), index.format_outline()]))
        sent_excerpts = "".join(
            e.text for e in entries if isinstance(e, ContextEntry) and e.topic == _EXCERPTS_TOPIC
        )
        excerpts = index.select_excerpts(prompt, sent_excerpts)
        return head, excerpts and f"From {name}, as it is now:\n\n{excerpts}"


def _list_changed_context(
    topic: str, text: str | None, persistent_context: Mapping[str, ContextEntry]
) -> list[ContextEntry]:
    text = text or _REMOVED_TEXTS[topic]
    previous_text = (
        persistent_context[topic].text if topic in persistent_context else _REMOVED_TEXTS[topic]
    )
    return [ContextEntry(topic, text, is_persistent=True)] if text != previous_text else []
