"""The `key` subcommand, which saves or deletes a server's API key."""

import sys

import click

from segue.agent.project import open_project
from segue.cli import options
from segue.cli.output import print_lines
from segue.config.credentials import MAX_KEY_LENGTH, normalize_key


@click.command("key")
@click.argument("words", metavar="SERVER", nargs=-1)  # so click never echoes a key in an error
@click.option("--forget", is_flag=True, help="Remove the saved key.")
@options.project
@options.diagnostics
def manage_key(words: tuple[str, ...], forget: bool, directory: str | None) -> None:
    """Save a server's API key in a file that only you can read.

    On a terminal the key is asked for and not shown. Otherwise it is the first line of standard
    input.
    """
    with open_project(directory) as project:
        variable = project.settings.get_key_variable(" ".join(words))
        credentials = project.settings.credentials
    if forget:
        print_lines([credentials.delete_key(variable)])
        return
    if sys.stdin.isatty():
        api_key = click.prompt(f"API key for {words[0]}", "", True, show_default=False, err=True)
    else:
        line = sys.stdin.buffer.readline(2 * MAX_KEY_LENGTH)
        api_key = line.decode("utf-8-sig", "replace")
    print_lines([credentials.save_key(variable, normalize_key(api_key))])
