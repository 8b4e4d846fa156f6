"""Helpers that write instruction, skill and memory files and record the injected context."""

import msgspec

from segue.config.settings import Settings
from segue.context.file_loader import ContextFileLoader
from segue.context.injector import ContextCollector
from segue.host.paths import get_segue_home
from segue.host.workspace import Workspace


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_skill(directory, name, description="For tests.", body="Do it well."):
    text = f"---\nname: {name}\ndescription: {description}\n---\n{body}\n"
    return write_file(directory / name / "SKILL.md", text)


class ContextRecorder:
    """Records the context entries injected for a project. `config_tables` become its settings."""

    def __init__(self, project, directory=None, entries=(), window=200_000, **config_tables):
        self.entries, self.notices = list(entries), []
        workspace = Workspace(str(directory or project), str(project), get_segue_home())
        settings = msgspec.convert(config_tables, Settings)
        self.file_loader = ContextFileLoader(workspace, settings, self.notices.append)
        self.collector = ContextCollector(self.file_loader)
        self.collector.context_window = window

    def submit_prompt(self, text="Hello"):
        """Return the texts of the entries injected before prompt `text`, by topic."""
        return self._record_entries(self.collector.collect_prompt_context(text, self.entries))

    def access_paths(self, *paths):
        return self._record_entries(
            self.collector.collect_path_context([str(path) for path in paths], self.entries)
        )

    def _record_entries(self, new_entries):
        self.entries += new_entries
        return {entry.topic: entry.text for entry in new_entries}
