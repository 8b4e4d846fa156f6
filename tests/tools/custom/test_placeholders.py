"""Tests with real shells that placeholder values are never executed, in any quoting context."""

import json
import os
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from segue.core.errors import ToolError
from segue.tools.custom.command_rendering import (
    render_for_execution,
    render_for_review,
    validate_values,
)
from segue.tools.custom.declaration_parser import parse_tool_file

# Each script prints the placeholder value between angle brackets.
POSIX_SCRIPTS = [
    "printf '<%s>' {v}",
    "printf %s '<'{v}'>'",
    "printf %s '<{v}>'",
    'printf %s "<{v}>"',
    'printf %s "<"\'\'"{v}"\\>',
    "printf %s \"$(printf '<%s>' {v})\"",
    "printf %s \"$(printf %s '<{v}>')\"",
    'printf %s "$(printf %s "$(printf %s "<{v}>")")"',
    "a=`printf '<%s>' {v}`; printf %s \"$a\"",
    "printf %s \"`printf %s '<{v}>'`\"",
    'a=$(cat <<END\n<{v}>\nEND\n); printf %s "$a"',
    'a=$(cat <<END\n\'<{v}>\' "\nEND\n); a=${{a#?}}; printf %s "${{a%???}}"',
    'printf "<%s>" "${{nothing:-{v}}}"',
    "f() {{ printf '<%s>' {v}; }}; set -- a; shift; f b",
    "# it's {v}\nprintf '<%s>' {v}",
    "case {v} in *) a={v};; esac; printf '<%s>' \"$a\"",
]
BASH_SCRIPTS = ["printf %s $'<{v}\\x3e'", "a=$(cat <<< '<'{v}'>'); printf %s \"$a\""]
FRAGMENTS = [
    *"'\"`\\$(){}[]*?~!#&|;<> \t\né-=x",
    *(
        "$(touch ran)",
        "`touch ran`",
        ";touch ran;",
        "\nEND\n",
        "$HOME",
        "${v}",
        "{v}",
        "\\\n",
        "''",
    ),
]
PLACEHOLDER_VALUES = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


def parse_declaration(command, shell="bash", argument_type="str"):
    tool_definition = {
        "name": "t",
        "command": command,
        "args": [{"name": "v", "type": argument_type}],
    }
    return parse_tool_file(
        "t.yaml", json.dumps(tool_definition | ({"shell": shell} if shell else {})).encode()
    )


def run_command(command, value, directory, *, should_use_review_form=False):
    validate_values(command, {"v": value})
    argv, env = render_for_execution(command, {"v": value})
    if should_use_review_form:
        argv, env = [command.shell, "-c", render_for_review(command, {"v": value})], {}
    process = subprocess.run(
        argv, env=os.environ | env, cwd=directory, capture_output=True, text=True
    )
    assert list(directory.iterdir()) == []
    return process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
@settings(max_examples=15)
@given(value=PLACEHOLDER_VALUES)
@example(value="")
@example(value="a  b *")
@example(value="'\"; touch ran; $(touch ran) `touch ran`\nEND\ntouch ran\n\\")
def test_value_is_passed_literally_in_every_quoting_context(workspace, shell, value):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    scripts = POSIX_SCRIPTS + (BASH_SCRIPTS if shell != "sh" else [])
    (command,) = parse_declaration("\n".join(scripts), shell).commands

    assert run_command(command, value, workspace) == f"<{value}>" * len(scripts)
    assert run_command(
        command, value, workspace, should_use_review_form=True
    ) == f"<{value}>" * len(scripts)


@pytest.mark.parametrize(
    "script",
    [
        "echo $(({v} + 1))",
        'echo "$(( {v} + 1 ))"',
        "((n = {v} + 1)); echo $n",
        "let n={v}+1; echo $n",
        "[[ {v} -eq 2 ]] && echo 3",
        "a=(1 2 3); echo ${{a[{v}]}}",
        "a=123; echo ${{a:{v}}}",
        "for ((i = {v}; i < 3; i++)); do echo 3; done",
        "n={v}; echo $((n + 1))",
        "declare -i n={v}+1; echo $n",
        "cat <<END\n$(({v} + 1))\nEND",
    ],
)
def test_arithmetic_placeholder_rejects_command_substitution(workspace, script):
    (command,) = parse_declaration(script).commands

    assert run_command(command, "2", workspace) == "3\n"
    with pytest.raises(ToolError):
        run_command(command, "x[$(touch ran)]", workspace)


@pytest.mark.parametrize(
    ("script", "shell"),
    [
        ("sh -c 'echo {v}'", "bash"),
        ("eval echo {v}", "bash"),
        ("bash -c \"echo '{v}'\"", "sh"),
        ("sh <<END\necho {v}\nEND", "sh"),
        ("echo \\{v}", "sh"),
        (["sh", "-c", "echo {v}"], None),
    ],
)
def test_reparsed_placeholder_accepts_only_safe_characters(workspace, script, shell):
    (command,) = parse_declaration(script, shell).commands

    assert run_command(command, "a/b.c", workspace) == "a/b.c\n"
    with pytest.raises(ToolError, match="only letters"):
        run_command(command, "x'; touch ran; '", workspace)


def test_placeholder_for_entire_inner_script_accepts_commands(workspace):
    (command,) = parse_declaration("sh -c {v}").commands

    assert run_command(command, "echo a; echo b", workspace) == "a\nb\n"


@pytest.mark.parametrize("script", ["cat <<'END'\n{v}\nEND", "cat <<END\n`echo '{v}'`\nEND"])
def test_unquotable_heredoc_accepts_only_numeric_placeholders(workspace, script):
    assert "cannot be quoted safely" in parse_declaration(script).diagnostics[0][1]
    assert (
        run_command(parse_declaration(script, argument_type="int").commands[0], 5, workspace)
        == "5\n"
    )


@pytest.mark.skipif(not shutil.which("pwsh"), reason="pwsh is not installed")
def test_powershell_receives_values_literally(workspace):
    (command,) = parse_declaration("Write-Output {v}; Write-Output \"<{v}>\" 'x'", "pwsh").commands
    value = "a 'b' \"c\" $(New-Item ran); `n \u2019"

    assert run_command(command, value, workspace) == f"{value}\n<{value}>\nx\n"
    with pytest.raises(ToolError, match="only letters"):
        run_command(parse_declaration("Write-Output '{v}'", "pwsh").commands[0], value, workspace)
