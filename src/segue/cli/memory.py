"""The `memory` subcommand and its subcommands."""

from collections.abc import Callable, Coroutine
from typing import Any

import click

from segue.cli import options
from segue.cli.console import CliConsole
from segue.cli.context_loader import open_context_loader
from segue.cli.event_loop import run_coroutine
from segue.commands.memory_manager import MemoryManager


@click.group("memory", invoke_without_command=True)
@click.pass_context
def memory_group(ctx: click.Context) -> None:
    """Show or update the project's memory and the vault."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(show_memory)


@memory_group.command("show")
@options.project
@options.diagnostics
def show_memory(directory: str | None) -> None:
    """Print the memory file."""
    _run_memory_operation(directory, lambda manager: manager.show_memory())


@memory_group.command("init")
@options.project
@options.diagnostics
def init_memory(directory: str | None) -> None:
    """Create a memory file."""
    _run_memory_operation(directory, lambda manager: manager.init_memory())


@memory_group.command("edit")
@options.project
@options.diagnostics
def edit_memory(directory: str | None) -> None:
    """Open the memory file in your editor."""
    _run_memory_operation(directory, lambda manager: manager.edit_memory())


@memory_group.command("update")
@click.argument("session", metavar="[ID]", required=False)
@click.option("-y", "--yes", "approved", is_flag=True, help="Save the changes without asking.")
@options.target
@options.project
@options.diagnostics
def update_memory(
    session: str | None,
    approved: bool,
    directory: str | None,
    on: str | None,
    provider: str | None,
    model: str | None,
) -> None:
    """Have the model propose changes from a session."""
    from segue.agent.factory import AgentOptions, open_agent

    async def run_update() -> None:
        target, console = options.get_target_name(on, provider), CliConsole()
        agent_options = AgentOptions(
            directory=directory, resume=session, latest=True, on=target, model=model
        )
        async with open_agent(agent_options, console) as agent:
            await MemoryManager(agent.file_loader, console).update_memory(
                agent, is_approved=approved
            )

    run_coroutine(run_update())


@memory_group.command("sync")
@click.argument("scope", type=click.Choice(["all"]), required=False)
@options.project
@options.diagnostics
def sync_memory(scope: str | None, directory: str | None) -> None:
    """Add this project to the vault, or all that `scan` finds."""
    _run_memory_operation(
        directory, lambda manager: manager.sync_vault(should_sync_all=bool(scope))
    )


@memory_group.command("vault")
@click.argument("path", metavar="[DIR|none]", default="")
@options.diagnostics
def set_vault(path: str) -> None:
    """Choose the vault."""
    _run_memory_operation(None, lambda manager: manager.configure_vault(path))


def _run_memory_operation(
    directory: str | None, operation: Callable[[MemoryManager], Coroutine[Any, Any, None]]
) -> None:
    with open_context_loader(directory) as loader:
        run_coroutine(operation(MemoryManager(loader, CliConsole())))
