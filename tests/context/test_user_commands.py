import pytest

from segue.context.user_commands import discover_commands, expand_command
from segue.core.errors import UsageError
from support.context_files import ContextRecorder, write_file


def expand_template(workspace, template, arguments="", base_directory=".agents"):
    write_file(workspace / base_directory / "commands/c.md", template)
    file_loader = ContextRecorder(workspace).file_loader
    return expand_command(file_loader, discover_commands(file_loader)[0], arguments)


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        ("Fix $ARGUMENTS.", 'a  "b c"', 'Fix a  "b c".'),
        ("$2 then $1.", """"a b" 'c d'""", "c d then a b."),
        ("Say $1 $2", "don't won't", "Say don't won't"),
        ("$1|$2", r"$2 \1$ARGUMENTS", r"$2|\1$ARGUMENTS"),
        ("Review.", "the parser", "Review.\n\nthe parser"),
        ("Fix $1.", "12 and hurry", "Fix 12.\n\nand hurry"),
        (r"$5.00, $10, \$1, [$1]", "", "$5.00, $10, $1, []"),
    ],
)
def test_arguments_are_substituted_into_the_template(workspace, template, arguments, expected):
    assert expand_template(workspace, template, arguments) == expected


def test_discovery_parses_valid_files_and_reports_invalid_ones(home, workspace):
    directory = workspace / ".agents/commands"
    write_file(
        directory / "Git/Fix Up.MD",
        "\ufeff---\r\ndescription: A: b\r\nargument-hint: [n]\r\n---\r\nGo",
    )
    write_file(directory / "both.md", "# Nearest\nGo")
    write_file(directory / "README.md", "About these commands")
    write_file(directory / "empty.md", "\n")
    (directory / "out.md").symlink_to(write_file(home / ".segue/commands/both.md", "Farthest"))
    recorder = ContextRecorder(workspace)
    commands = [
        (c.name, c.description, c.argument_hint) for c in discover_commands(recorder.file_loader)
    ]
    assert commands == [("both", "Nearest", "[TEXT]"), ("git:fix-up", "A: b", "[n]")]
    assert [notice.split()[0] for notice in recorder.notices] == [
        ".agents/commands/empty.md:1:",
        ".agents/commands/out.md",
    ]


@pytest.mark.parametrize(
    "template",
    ["@~/my notes", '@"~/my\u00a0notes"', 'See (@"~/my notes")', "See @.env.", "See @$3../secret"],
)
def test_project_command_cannot_attach_outside_or_credential_files(home, workspace, template):
    for path in (home / "my notes", workspace / ".env", workspace.parent / "secret"):
        write_file(path, "hunter2")
    with pytest.raises(UsageError, match="/c would attach"):
        expand_template(workspace, template)


def test_project_files_and_user_specified_files_can_be_attached(home, workspace):
    write_file(workspace / "a.py", "")
    write_file(home / "notes", "")
    assert expand_template(workspace, "@~/notes", base_directory=home / ".segue") == "@~/notes"
    assert (
        expand_template(workspace, "@a.py @property $1", "@~/notes") == "@a.py @property @~/notes"
    )
