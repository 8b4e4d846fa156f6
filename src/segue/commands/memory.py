"""The /memory command, and the offer to update the memory file on /quit."""

from segue.commands.base import CommandContext, SlashCommand
from segue.core.errors import UsageError
from segue.core.events import Choice, Question

_MEMORY_ACTIONS = {
    "show": "Print the project's memory",
    "init": "Create the memory file",
    "edit": "Open it in your editor",
    "update": "Have the model propose changes from this session",
    "sync": "Sync this project to the vault; with `all`, every project",
    "vault": "Choose the vault",
}


async def offer_memory_update(context: CommandContext) -> None:
    """Offer on `context.console` to update the memory file, if `should_offer_memory_update`."""
    from segue.agent import memory_update

    agent, settings = context.agent, context.agent.settings.memory
    is_offer_enabled = (
        settings.enabled and settings.offer_update_on_quit and context.console.can_ask
    )
    if (
        not is_offer_enabled
        or agent.mode in ("no_edit", "plan")
        or not memory_update.should_offer_memory_update(agent)
    ):
        return
    choices = (Choice("y", "Have the model propose changes"), Choice("n", "Quit without updating"))
    title = f"Update {settings.file}, the project's memory, from this conversation?"
    answer = await context.console.ask_question(Question(title, choices))
    if answer and answer.key == "y":
        await _manage_memory(context, "update")
    else:
        agent.add_context(
            memory_update.MEMORY_UPDATE_TOPIC, "The user left the project's memory as it was."
        )


async def _manage_memory(context: CommandContext, arguments: str) -> None:
    # Deferred import: `memory_manager` loads the YAML library, which no other command needs.
    from segue.commands.memory_manager import MemoryManager

    memory_manager = MemoryManager(context.agent.file_loader, context.console)
    action, _, argument = (arguments or "show").partition(" ")
    try:
        match action.lower(), argument.strip():
            case "show", "":
                await memory_manager.show_memory()
            case "init", "":
                await memory_manager.init_memory()
            case "edit", "":
                await memory_manager.edit_memory()
            case "update", "":
                await memory_manager.update_memory(context.agent)
            case "sync", "" | "all" as scope:
                await memory_manager.sync_vault(should_sync_all=bool(scope))
            case "vault", directory:
                await memory_manager.configure_vault(directory.strip("\"'"))
            case _:
                raise UsageError(
                    f"Invalid arguments {arguments!r}. "
                    "/memory takes show, init, edit, update, sync [all] or vault."
                )
    except OSError as error:
        raise UsageError(f"/memory {action} failed: {error.strerror}: {error.filename}.") from None


COMMANDS = (
    SlashCommand(
        "memory",
        "[ACTION]",
        "Show or update the project's memory",
        _manage_memory,
        complete=lambda context: _MEMORY_ACTIONS.items(),
    ),
)
