"""The `skills` subcommand, which lists skills or prints the instructions of one."""

import click

from segue.cli import options
from segue.cli.console import CliConsole
from segue.cli.context_loader import open_context_loader
from segue.cli.output import print_json, print_lines
from segue.commands.skills import create_skills_table
from segue.context.skills import discover_skills, find_skill, format_skill_instructions


@click.command("skills")
@click.argument("name", required=False)
@options.as_json
@options.project
@options.diagnostics
def list_skills(name: str | None, as_json: bool, directory: str | None) -> None:
    """List the skills, or print one."""
    with open_context_loader(directory) as loader:
        if as_json:
            skills_by_name = discover_skills(loader)
            print_json(find_skill(skills_by_name, name) if name else list(skills_by_name.values()))
        elif name:
            print_lines(
                [format_skill_instructions(loader, find_skill(discover_skills(loader), name))]
            )
        else:
            CliConsole().print_output(create_skills_table(loader))
