import subprocess
import sys

import click
import pytest

from segue.cli.root import SUBCOMMAND_GROUPS, root_group

SUBCOMMANDS = {
    name: subcommand
    for subcommands in SUBCOMMAND_GROUPS.values()
    for name, subcommand in subcommands.items()
}
LIST_MODULES_SCRIPT = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from segue.cli import main
main()
"""


def list_imported_modules(*arguments):
    command = [sys.executable, "-c", LIST_MODULES_SCRIPT, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_subcommand_table_summary_matches_docstring(name):
    _, summary = SUBCOMMANDS[name]
    command = root_group.get_command(click.Context(root_group), name)
    assert summary == command.get_short_help_str(200)


def test_help_lists_every_subcommand(segue):
    output = segue("--help").stdout
    assert [name for name in SUBCOMMANDS if f"\n  {name} " not in output] == []


def test_help_imports_no_subcommand_module():
    subcommand_modules = {f"segue.cli.{module}" for module, _ in SUBCOMMANDS.values()}
    assert list_imported_modules("--help") & subcommand_modules == set()


def test_version_is_printed(segue):
    assert segue("--version").stdout.startswith("segue 0.")


def test_version_does_not_import_click():
    assert "click" not in list_imported_modules("--version")


@pytest.mark.parametrize("subcommand", ["chat", "tui"])
def test_interactive_subcommand_module_defers_slow_imports(subcommand):
    """The startup prompt is displayed after the subcommand's module has been imported."""
    assert list_imported_modules(subcommand, "--help") & {"asyncio", "msgspec", "rich"} == set()


def test_misspelled_subcommand_suggests_closest_match(segue):
    assert "Did you mean 'doctor'?" in segue("docter", status=2).stderr


def test_prompt_as_subcommand_suggests_ask(segue):
    assert "`segue ask" in segue("fix the test", status=2).stderr


def test_help_describes_default_chat_without_truncation(segue):
    _, help_body = segue("--help").stdout.split("\n", 1)
    assert "With no command, segue opens the chat" in help_body
    assert "..." not in help_body


def test_shell_completion_lists_matching_subcommands():
    items = root_group.shell_complete(click.Context(root_group), "re")
    assert [item.value for item in items] == ["rewind", "rename", "restore", "redo"]
