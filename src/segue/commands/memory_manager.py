"""The implementation of `/memory` and `segue memory`."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from typing import Protocol

from segue.agent import memory_update
from segue.agent.agent import Agent
from segue.config import loader, writer
from segue.context.file_loader import ContextFileLoader, decode_text_file
from segue.context.memory import vault
from segue.context.memory.file import MemoryFile
from segue.context.memory.vault_notes import ProjectCard, create_project_card
from segue.core.diffs import format_unified_diff
from segue.core.errors import SegueError, UsageError
from segue.core.events import Choice, CommandOutput, DiffOutput, Frontend, MarkdownOutput, Question
from segue.core.text import format_count
from segue.host.workspace import Workspace


class MemoryConsole(Frontend, Protocol):
    """The subset of `Console` that `MemoryManager` uses."""

    def print_output(self, output: CommandOutput) -> None: ...

    async def read_text(self, title: str) -> str | None: ...

    async def run_program(self, argv: Sequence[str]) -> int: ...


class MemoryManager:
    """Shows, edits and updates the project's memory file, and syncs it to the note vault."""

    def __init__(self, file_loader: ContextFileLoader, console: MemoryConsole) -> None:
        self._file_loader, self._console = file_loader, console
        self._file = MemoryFile(file_loader)

    async def show_memory(self) -> None:
        self._console.print_output(MarkdownOutput(self._file.read_text().rstrip()))

    async def init_memory(self) -> None:
        if not self._create_file():
            raise UsageError(
                f"{self._file.name} already exists. "
                "Open it with `/memory edit` or `segue memory edit`."
            )
        await self._sync_vault_if_configured()

    async def edit_memory(self) -> None:
        setting = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        try:
            editor_argv = shlex.split(setting)
        except ValueError as error:
            raise UsageError(f"Cannot parse the editor command {setting!r}: {error}.") from None
        self._create_file()
        if exit_code := await self._console.run_program(
            [*editor_argv, self._file.resolve_writable_path()]
        ):
            raise SegueError(
                f"Editor {setting!r} exited with status {exit_code}. Set EDITOR to use another."
            )
        await self._sync_vault_if_configured()

    async def update_memory(self, agent: Agent, *, is_approved: bool = False) -> None:
        """Apply the edits that `agent` proposes, after confirmation unless `is_approved`.

        If the user modifies the memory file concurrently, the edits are reapplied to the new
        content and the diff is shown again.
        """
        file = self._file
        file.resolve_writable_path()
        initial_text = decode_text_file(file.read_bytes() or file.render_template(), file.name)
        edits = await memory_update.propose_memory_edits(
            agent, self._file_loader.mask_secrets(initial_text)
        )
        while True:
            base_content = (old_content := file.read_bytes()) or file.render_template()
            if (new_content := file.apply_edits(base_content, edits)) == base_content:
                outcome = f"There is nothing to add to {file.name}."
            elif not await self._confirm_update(old_content, new_content, is_approved):
                outcome = f"{file.name} is left as it was."
            elif await asyncio.to_thread(
                file.replace_content_if_unchanged, old_content, new_content
            ):
                outcome = f"Updated {file.name}."
            else:
                self._console.print_output(f"{file.name} was modified concurrently.")
                continue
            break
        agent.add_context(memory_update.MEMORY_UPDATE_TOPIC, outcome)
        self._console.print_output(outcome)
        if file.read_bytes() == new_content:
            await self._sync_vault_if_configured()

    async def sync_vault(self, *, should_sync_all: bool = False) -> None:
        if not (directory := await self._resolve_vault()):
            raise UsageError(
                "There is no vault. The `memory.vault` setting is empty. "
                "Set one with `/memory vault` or `segue memory vault`."
            )
        project_cards = (
            await asyncio.to_thread(self._scan_projects)
            if should_sync_all
            else [_create_project_card(self._file_loader)]
        )
        note_vault = vault.NoteVault(directory, self._file_loader.settings.memory.cards_dir)
        for name in await asyncio.to_thread(note_vault.sync_cards, project_cards):
            self._console.print_output(
                f"{name}.md was edited and is not overwritten. Delete it to regenerate it."
            )
        self._console.print_output(
            f"Filed {format_count(len(project_cards), 'project')} in {note_vault.directory}."
        )

    async def configure_vault(self, directory: str) -> None:
        """Set the vault to `directory`; "none" disables it and "" opens a selection list."""
        if selection := directory or (
            await self._select_vault() if self._console.can_ask else None
        ):
            self._save_vault_setting(selection)
        vault_directory = self._read_vault_setting()
        self._console.print_output(
            f"The vault is {vault_directory}." if vault_directory else "There is no vault."
        )

    def _create_file(self) -> bool:
        if is_created := self._file.replace_content_if_unchanged(
            None, self._file.render_template()
        ):
            self._console.print_output(f"Created {self._file.name}.")
        return is_created

    async def _confirm_update(
        self, old_content: bytes | None, new_content: bytes, is_approved: bool
    ) -> bool:
        name = self._file.name
        old_text = None if old_content is None else decode_text_file(old_content, name)
        diff = self._file_loader.mask_secrets(
            format_unified_diff(name, old_text, decode_text_file(new_content, name))
        )
        if is_approved or not self._console.can_ask:
            self._console.print_output(DiffOutput(diff.rstrip("\n")))
            if not is_approved:
                raise UsageError(
                    f"Cannot confirm the update of {name} without a terminal. Pass --yes."
                )
            return True
        choices = (Choice("y", "Save it"), Choice("n", "Leave the file as it is"))
        answer = await self._console.ask_question(
            Question(f"Update {name}?", choices, diff, "diff")
        )
        return answer is not None and answer.key == "y"

    async def _sync_vault_if_configured(self) -> None:
        if await self._resolve_vault():
            await self.sync_vault()

    async def _resolve_vault(self) -> str | None:
        """Return the vault directory, prompting the user only if `memory.vault` is unset."""
        if self._read_vault_setting() is None and self._console.can_ask:
            self._save_vault_setting(await self._select_vault() or "none")
        return self._read_vault_setting()

    async def _select_vault(self) -> str | None:
        vaults_by_key = {
            str(number): path for number, path in enumerate(vault.find_obsidian_vaults()[:9], 1)
        }
        choices = [Choice(key, f"The Obsidian vault {path}") for key, path in vaults_by_key.items()]
        choices += [Choice("f", "Another directory"), Choice("n", "No vault")]
        title = "Write a card for each project to a Markdown vault?"
        if (answer := await self._console.ask_question(Question(title, tuple(choices)))) is None:
            return None
        if answer.key == "f":
            return await self._console.read_text("The vault directory")
        return vaults_by_key.get(answer.key, "none")

    def _save_vault_setting(self, selection: str) -> None:
        directory = ""
        if selection.lower() != "none":
            path = os.path.join(
                self._file_loader.workspace.directory, os.path.expanduser(selection)
            )
            os.makedirs(directory := os.path.abspath(path), exist_ok=True)
        writer.set_value("memory", "vault", directory)

    def _read_vault_setting(self) -> str | None:
        """Read the vault setting from disk, since it may have changed after the session opened."""
        project_root = self._file_loader.workspace.project_root
        setting = loader.load_settings(project_root).settings.memory.vault
        return setting and vault.expand_absolute_path(setting, "vault")

    def _scan_projects(self) -> list[ProjectCard]:
        """Return cards for this project and each `memory.scan` subdirectory with a memory file."""
        file_loader = self._file_loader
        project_roots = [file_loader.workspace.project_root]
        for setting in file_loader.settings.memory.scan:
            scan_directory = vault.expand_absolute_path(setting, "scan")
            entries = file_loader.list_directory(scan_directory, is_user_level=True)
            project_roots += map(os.path.realpath, entries)
        cards = []
        for root in dict.fromkeys(project_roots):
            workspace = Workspace(root, root, file_loader.workspace.home_directory)
            project_loader = ContextFileLoader(workspace, file_loader.settings)
            try:
                if os.path.lexists(MemoryFile(project_loader).path):
                    cards.append(_create_project_card(project_loader))
            except UsageError as error:
                file_loader.report_problem_once(f"{root}: {error}")
        return cards


def _create_project_card(file_loader: ContextFileLoader) -> ProjectCard:
    file = MemoryFile(file_loader)
    return create_project_card(file_loader.workspace.project_root, file.read_text(), file.name)
