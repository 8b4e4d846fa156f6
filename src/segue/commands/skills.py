"""The /skills command, and the commands that users define in Markdown files."""

import functools

from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.context import skills, user_commands
from segue.context.file_loader import ContextFileLoader
from segue.core.events import CommandOutput, TableOutput
from segue.core.text import truncate_to_line


def create_skills_table(file_loader: ContextFileLoader) -> CommandOutput:
    abbreviate_path = file_loader.workspace.abbreviate_path
    rows = [
        (skill.name, truncate_to_line(skill.description), abbreviate_path(skill.directory))
        for skill in skills.discover_skills(file_loader).values()
    ]
    if not rows:
        return "There are no skills. Add one as .agents/skills/NAME/SKILL.md."
    return TableOutput("", ("Skill", "Description", "Directory"), rows)


def discover_user_commands(context: CommandContext, reserved_names: set[str]) -> list[SlashCommand]:
    """Return the commands defined in Markdown files, omitting those with `reserved_names`."""
    file_loader = context.agent.file_loader
    commands: dict[str, SlashCommand] = {}
    for definition in user_commands.discover_commands(file_loader):
        if (name := definition.name) in reserved_names:
            path = file_loader.workspace.abbreviate_path(definition.path)
            file_loader.report_problem_once(f"{path}: /{name} is built in. Rename the file.")
        elif name not in commands:
            handler = functools.partial(_expand_user_command, definition)
            commands[name] = SlashCommand(
                name, definition.argument_hint, definition.description, handler
            )
    return list(commands.values())


async def _expand_user_command(
    command: user_commands.UserCommand, context: CommandContext, arguments: str
) -> str:
    return user_commands.expand_command(context.agent.file_loader, command, arguments)


async def _list_or_load_skill(context: CommandContext, arguments: str) -> str | None:
    if not arguments:
        context.console.print_output(create_skills_table(context.agent.file_loader))
        return None
    name, *prompt_parts = arguments.split(maxsplit=1)
    skill = context.agent.load_skill(name)
    context.agent.add_context(skill.topic, skill.text, is_persistent=True)
    context.console.print_output(f"Loaded the skill {name}.")
    return prompt_parts[0] if prompt_parts else None


def _list_skill_names(context: CommandContext) -> list[Completion]:
    return [
        (skill.name, truncate_to_line(skill.description))
        for skill in skills.discover_skills(context.agent.file_loader).values()
    ]


COMMANDS = (
    SlashCommand(
        "skills",
        "[NAME]",
        "List the skills, or load one",
        _list_or_load_skill,
        "",
        _list_skill_names,
    ),
)
