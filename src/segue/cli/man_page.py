"""The man page and shell completion scripts, generated from the click commands."""

import os
import sys
from collections.abc import Iterator

import click

from segue.cli.output import print_lines
from segue.version import __version__


def iter_contexts(parent: click.Context) -> Iterator[click.Context]:
    """Yield a click context for each subcommand of `parent`, recursively."""
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            if command := group.get_command(parent, name):
                yield (context := click.Context(command, parent, name))
                yield from iter_contexts(context)


def generate_manual(root: click.Context) -> str:
    """Return the roff source of a single man page that covers `root` and all its subcommands."""
    from click_man.core import generate_man_page

    for command in (context.command for context in (root, *iter_contexts(root))):
        command.short_help = command.get_short_help_str(200)  # click-man would truncate at 45
    page_sections = [generate_man_page(root, __version__)]
    for context in iter_contexts(root):
        subcommand_page = generate_man_page(context)
        body = subcommand_page[subcommand_page.index(".SH SYNOPSIS") :].replace(
            ".SH SYNOPSIS\n", ""
        )
        body = body.replace(".SH DESCRIPTION", ".PP").replace(".SH OPTIONS\n", "")
        page_sections.append(f'.SH "{context.command_path.upper()}"\n{body}')
    return "\n".join(part.rstrip("\n") for part in page_sections) + "\n"


@click.command("man")
@click.pass_context
def show_manual(context: click.Context) -> int:
    """Show the manual page; into a pipe, print its source."""
    import shutil
    import subprocess
    import tempfile

    page = generate_manual(context.find_root())
    if not (sys.stdout.isatty() and shutil.which("man")):
        sys.stdout.write(page)
        return 0
    with tempfile.NamedTemporaryFile("w", suffix=".1") as file:
        file.write(page)
        file.flush()
        return subprocess.call(["man", file.name])


@click.command("install-man")
@click.argument("directory", metavar="[DIR]", default="~/.local/share/man/man1")
@click.pass_context
def install_manual(context: click.Context, directory: str) -> None:
    """Install the manual page, by default in ~/.local/share/man/man1."""
    from segue.host.files import write_atomically

    os.makedirs(directory := os.path.expanduser(directory), exist_ok=True)
    write_atomically(
        path := os.path.join(directory, "segue.1"), generate_manual(context.find_root()).encode()
    )
    print_lines([f"Wrote {path}"])


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> int:
    """Print the completion script for a shell.

    For bash, add this to ~/.bashrc: eval "$(segue completion bash)"
    """
    from click.shell_completion import shell_complete

    command = context.find_root().command
    status = shell_complete(command, {}, "segue", "_SEGUE_COMPLETE", f"{shell}_source")
    if shell == "bash":  # fall back to file name completion
        print("compopt -o default segue")
    return status
