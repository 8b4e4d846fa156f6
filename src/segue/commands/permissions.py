"""The /tools, /permissions and /plan commands."""

from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.commands.formatting import MODE_DESCRIPTIONS, MODE_NAMES, describe_mode
from segue.commands.reports import tools
from segue.commands.user_input import select_value
from segue.core.actions import PermissionMode
from segue.core.errors import UsageError
from segue.core.events import TableOutput
from segue.core.text import suggest_closest_match


async def _list_tools(context: CommandContext, _: str) -> None:
    if (target := context.agent.target).server.is_agent:
        context.print_output(
            f"{target.origin.server} uses its own tools. This list applies to other targets."
        )
    context.print_output(*tools.format_tools(tools.list_tool_availability(context.agent.executor)))


async def _manage_permissions(context: CommandContext, argument: str) -> None:
    if argument.lower() == "revoke":
        await _revoke_approval(context)
    elif argument:
        _set_mode(context, _parse_mode(argument))
    else:
        _show_mode(context)
        rules = context.agent.executor.gate.list_permissions()
        table = TableOutput("Active rules", ("Kind", "Rule"), rules)
        context.print_output(table if rules else "No rule or grant is set.")
        if any(kind in ("always", "session") for kind, _ in rules):
            context.print_output("Use /permissions revoke to revoke a grant.")


async def _revoke_approval(context: CommandContext) -> None:
    approvals = context.agent.executor.gate.approvals
    options = [(f"always   {approval}", approval) for approval in approvals.saved_approvals]
    options += [(f"session  {approval}", approval) for approval in approvals.session_approvals]
    if not options:
        context.print_output("There are no session or saved grants.")
    elif selected_approval := await select_value(context.console, "Revoke", options):
        approvals.revoke_approval(selected_approval)
        context.print_output(f"Revoked: {selected_approval}.")


def _parse_mode(argument: str) -> PermissionMode:
    """Return the mode whose display name or flag name matches `argument`."""
    for mode, name in MODE_NAMES.items():
        if _to_kebab_case(argument) in (_to_kebab_case(name), _to_kebab_case(mode)):
            return mode
    hint = suggest_closest_match(argument, [name for name, _ in _list_permission_arguments()])
    raise UsageError(f"Unknown permission mode '{argument}'. {hint}")


def _to_kebab_case(name: str) -> str:
    return name.lower().replace("_", "-").replace(" ", "-")


async def _toggle_plan_mode(context: CommandContext, prompt: str) -> str | None:
    if prompt or context.agent.mode != "plan":
        _set_mode(context, "plan")
    else:
        _set_mode(context, context.available_modes[0])
    return prompt or None


def _set_mode(context: CommandContext, mode: PermissionMode) -> None:
    context.set_mode(mode)
    _show_mode(context)


def _show_mode(context: CommandContext) -> None:
    context.print_output(f"Mode {describe_mode(context.agent.mode)}.")


def _list_permission_arguments() -> list[Completion]:
    modes = [(_to_kebab_case(name), MODE_DESCRIPTIONS[mode]) for mode, name in MODE_NAMES.items()]
    return [*modes, ("revoke", "revoke a grant")]


COMMANDS = (
    SlashCommand(
        "tools", "", "List the tools, and why some are not offered", _list_tools, is_read_only=True
    ),
    SlashCommand(
        "permissions",
        "[MODE]",
        "Show rules and grants, revoke one, or set the mode",
        _manage_permissions,
        complete=lambda context: _list_permission_arguments(),
    ),
    SlashCommand("plan", "[PROMPT]", "Enter or leave plan mode", _toggle_plan_mode),
)
