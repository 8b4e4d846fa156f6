"""Tests of YAML tools: the file format, permissions and sandboxing."""

import json
import sys

import pytest

from segue.core.errors import ToolError, UsageError
from segue.core.events import Answer
from segue.tools.custom.declaration_parser import parse_tool_file
from segue.tools.custom.yaml_tool import YamlTool
from support.custom_tools import ExecutorDriver, requires_sandbox, write_user_tool
from support.tools import create_tool_context


def get_successful_text(result):
    assert not result.is_error, result.text
    return result.text


def test_list_command_runs_without_shell(workspace):
    write_user_tool(
        "a/b/say.yml",
        """
        name: say.it
        description: Say it.
        command: [printf, "%s|", "{text}", "n={count:03d}", 0755, 1.10, no, "{{x}}"]
        args:
          - {name: text, description: What to say.}
          - {name: count, type: int}
        """,
    )

    with ExecutorDriver(workspace) as driver:
        spec = driver.get_spec("say.it")
        output = get_successful_text(driver.call_tool(spec.name, text="$HOME; *", count="7"))

    assert output == "$HOME; *|n=007|0755|1.10|no|{x}|"
    assert spec.description == "Say it."
    assert spec.name.startswith("say_it_")
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "What to say."},
            "count": {"type": "integer"},
        },
        "required": ["text", "count"],
    }


@pytest.mark.parametrize(
    "command",
    ['[printf, "%s|", "{items}", "{dev}", "{note}"]', "printf '%s|' {items} {dev} {note}"],
)
def test_list_flag_and_optional_arguments_are_rendered(workspace, command):
    write_user_tool(
        "t.yaml",
        f"""
        name: t
        command: {command}
        args:
          - {{name: items, type: list}}
          - {{name: dev, type: bool, to: --dev}}
          - {{name: note, required: no}}
        """,
    )

    with ExecutorDriver(workspace) as driver:
        assert (
            get_successful_text(driver.call_tool("t", items=["a b", "c"], dev=True, note="n"))
            == "a b|c|--dev|n|"
        )
        assert get_successful_text(driver.call_tool("t", items=["a"], dev=False, note=None)) == "a|"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"items": []}, "`dev` is missing"),
        ({"items": [], "dev": True, "other": 1}, "unknown parameter `other`"),
        ({"items": "a", "dev": True}, "Expected `array`"),
    ],
)
def test_invalid_arguments_are_rejected(workspace, arguments, expected_error):
    declarations = "[{name: items, type: list}, {name: dev, type: bool, to: --dev}]"
    write_user_tool("t.yaml", f"name: t\ncommand: echo {{items}} {{dev}}\nargs: {declarations}")

    with ExecutorDriver(workspace) as driver:
        assert expected_error in driver.call_tool("t", **arguments).text


def test_string_command_uses_declared_shell_or_sh(workspace):
    write_user_tool("a.yaml", "name: a\nshell: bash\ncommand: echo $0 | tr a-z A-Z && echo end")
    write_user_tool("b.yaml", "name: b\ncommand: echo $0")

    with ExecutorDriver(workspace) as driver:
        assert get_successful_text(driver.call_tool("a")) == "BASH\nend"
        assert get_successful_text(driver.call_tool("b")) == "sh"


def test_most_specific_platform_variant_is_selected(workspace):
    platform = "macos" if sys.platform == "darwin" else "linux"
    write_user_tool(
        "t.yaml",
        f"""
        tools:
          - name: exact
            command: [echo, default]
            args: [{{name: a}}, {{name: b}}]
            platforms:
              unix: {{command: [echo, unix]}}
              windows: {{shell: pwsh, command: Get-Date}}
              {platform}: {{command: "echo {{a}} {{b:02d}}", args: [{{name: b, type: int}}]}}
          - name: unix
            command: [echo, default]
            platforms: {{unix: {{command: [echo, unix]}}}}
          - name: default
            command: [echo, default]
            platforms: {{windows: {{command: Get-Date}}}}
        """,
    )

    with ExecutorDriver(workspace) as driver:
        assert get_successful_text(driver.call_tool("exact", a="x", b=1)) == "x 01"
        assert [get_successful_text(driver.call_tool(name)) for name in ("unix", "default")] == [
            "unix",
            "default",
        ]


def test_tool_with_missing_program_is_excluded_silently(workspace):
    write_user_tool(
        "t.yaml",
        """
        tools:
          - {name: a, command: [no-such-program]}
          - {name: b, shell: no-such-shell, command: echo}
          - {name: uv add, command: [echo]}
        """,
    )

    with ExecutorDriver(workspace) as driver:
        assert driver.custom_tool_names == ["uv-add"]
        assert driver.notices == []


def test_unused_argument_warning_is_repeated_from_cache(workspace):
    path = write_user_tool("t.yaml", "name: t\ncommand: [echo]\nargs: [{name: unused}]")

    for _ in range(2):
        with ExecutorDriver(workspace) as driver:
            assert driver.get_spec("t").parameters["properties"] == {}
            assert driver.notices == [
                f"{path}:2: ignored arguments that the command does not use: unused."
            ]


ALIAS_BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{anchor}: &{anchor} [{', '.join([f'*{alias}'] * 9)}]\n"
    for alias, anchor in zip("abcdefghijk", "bcdefghijkl", strict=True)
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected_line", "expected_message"),
    [
        ("name: t\nshell: cmd\ncommand: dir", 2, "pwsh"),
        ("name: t\nshell: bash\ncommand: [ls]", 3, "without a shell"),
        ("name: t\n\ncomand: ls", 3, "Did you mean 'command'"),
        ("command: ls", 1, "'name' is missing"),
        ("name: t\ncommand: []", 2, "missing or empty"),
        ("name: t\ncommand: ls {x}", 2, "{x} is not declared in 'args'"),
        ("name: t\ncommand: ['{x}']\nargs: [name: x]", 2, "name the program"),
        ("name: t\ncommand: [ls, {x}]\nargs: [name: x]", 2, "in quotes"),
        ("name: t\ncommand: ls {x:d}\nargs: [name: x]", 2, "invalid for type str"),
        ("name: t\ncommand: ls ${x}\nargs: [name: x]", 2, "as a variable name"),
        ("name: t\ncommand: ls {x}\nargs:\n  - name: x\n    type: path", 5, "one of: str, int"),
        ("name: t\ncommand: ls\nplatforms:\n  bsd: {command: ls}", 4, "unknown key 'bsd'"),
        ("name: t\ncommand: ls\ncommand: rm", 3, "duplicate key 'command'"),
        ("name: t\ntools: []", 1, "combined with 'tools'"),
        ("tools:\n  - name: a\n    command: ls\n    tools: []", 4, "unknown key 'tools'"),
        ("tools:\n  - {name: a, command: ls}\n  - {name: a, command: ls}", 3, "entries 1 and 2"),
        ("name: t\ncommand: ls\n---\nname: u\ncommand: ls", 4, "second document"),
        ("name: t\ncommand: ! grep x y", 2, "in quotes"),
        ("name: t\ncommand: !!python/object/apply:os.getpid []", 2, "YAML tag"),
        ("name: t\n  command: [", 2, "not valid YAML"),
        ("name: t\ncommand: ls\xa0-l", 2, "no-break space"),
        ("name: t\nargs:\n\t- name: x", 3, "not tabs"),
        ("type: mcp.ws", 1, "mcp.stdio or mcp.http"),
        ("type: mcp.stdio\nurl: http://localhost", 1, "'command' is missing"),
        ("# nothing yet", 1, "is empty"),
        ("name: t\ncommand: ls {x}\nargs:\n- {name: x, type: int, default: a}", 4, "Expected int"),
        ("- name: t", 1, "Expected a mapping"),
        (b"name: t\ndescription: caf\xe9", 2, "not UTF-8"),
        pytest.param(ALIAS_BOMB, 1, "aliases", id="bomb"),
        pytest.param("a: &a [*a]", 1, "aliases", id="cycle"),
        pytest.param("[" * 100_000, 1, "nest", id="deep"),
        pytest.param("#" * 300_000, 1, "256 KiB", id="huge"),
    ],
)
def test_invalid_yaml_file_is_skipped_with_one_notice(
    workspace, text, expected_line, expected_message
):
    path = write_user_tool("bad.yaml", text)
    write_user_tool("good.yaml", "name: good\ncommand: [echo]")

    with ExecutorDriver(workspace) as driver:
        (message,) = driver.notices

        assert message.startswith(f"{path}:{expected_line}: ")
        assert expected_message in message
        assert driver.custom_tool_names == ["good"]


def test_yaml_file_with_bom_crlf_and_anchors_loads(workspace):
    text = "\ufeff---\ntools:\n\n- &a\n  name: a\n  command: |\n    echo 1\n    echo 2\n"
    text += "- <<: *a\n  name: b\n"
    write_user_tool("T.YAML", text.replace("\n", "\r\n").encode())

    with ExecutorDriver(workspace) as driver:
        assert [get_successful_text(driver.call_tool(name)) for name in "ab"] == ["1\n2"] * 2


def test_changed_file_invalidates_cache(workspace):
    for word in ("one", "two"):
        write_user_tool("t.yaml", f"name: t\ncommand: [echo, {word}]")
        with ExecutorDriver(workspace) as driver:
            assert get_successful_text(driver.call_tool("t")) == word


def test_duplicate_tool_name_is_skipped(workspace):
    for file_stem, name in (("a", "same"), ("b", "same"), ("c", "bash")):
        write_user_tool(f"{file_stem}.yaml", f"name: {name}\ncommand: [echo, {file_stem}]")

    with ExecutorDriver(workspace) as driver:
        assert get_successful_text(driver.call_tool("same")) == "a"
        assert get_successful_text(driver.call_tool("bash", command="echo real")) == "real"
        assert len(driver.notices) == 2


@pytest.mark.parametrize(
    ("command", "extra_keys", "expected_is_rejected"),
    [
        ("[ls, '{x}']", "", True),
        ("ls {x}", "", True),
        ("[env, ls, '{x}']", "", True),
        ("[ls, --, '{x}']", "", False),
        ("[ls, '--hide={x}']", "", False),
        ("[ls, '{x}']", ", allow_dash: true", False),
        ("[echo, '{x}']", "", False),
    ],
)
def test_value_with_leading_dash_is_rejected_in_option_position(
    workspace, command, extra_keys, expected_is_rejected
):
    write_user_tool("t.yaml", f"name: t\ncommand: {command}\nargs: [{{name: x{extra_keys}}}]")

    with ExecutorDriver(workspace) as driver:
        assert ("cannot begin with -" in driver.call_tool("t", x="-l").text) == expected_is_rejected


def test_rules_and_tool_selection_match_declared_name(workspace):
    write_user_tool("a.yaml", "name: a.git\ncommand: git {verb}\nargs: [name: verb]")
    write_user_tool("b.yaml", "name: b.echo\ncommand: [echo]")
    write_user_tool("c.yaml", "name: c\ncommand: [echo]")
    rules = {"deny": ["b.echo", "bash(git version)"]}

    with ExecutorDriver(
        workspace, defaults={"tools": ["a.*", "b.echo"]}, permissions=rules
    ) as driver:
        assert driver.custom_tool_names == ["a.git", "b.echo"]
        assert "forbids" in driver.call_tool(driver.get_spec("b.echo").name).text
        assert "forbids" in driver.call_tool("a.git", verb="version").text
        assert not driver.call_tool("a.git", verb="help").is_error


def test_misspelled_custom_tool_selection_suggests_declared_name(workspace):
    write_user_tool("b.yaml", "name: b.echo\ncommand: [echo]")

    with pytest.raises(UsageError, match=r"Did you mean 'b\.echo'"):
        ExecutorDriver(workspace, defaults={"tools": ["b.eco"]})


def test_approval_prompt_shows_rendered_command(workspace):
    write_user_tool("t.yaml", "name: t\ncommand: touch {file}\nargs: [name: file]")

    with ExecutorDriver(workspace, Answer("n"), defaults={"yes": False}) as driver:
        assert "said no" in driver.call_tool("t", file="a b").text

    assert driver.frontend.questions[0].detail == "touch 'a b'"
    assert list(workspace.iterdir()) == []


@requires_sandbox
@pytest.mark.parametrize(
    ("read_only_value", "defaults", "expected_file_exists"),
    [("no", {}, True), ("no", {"edit": False}, False), ("yes", {"yes": False}, False)],
)
def test_yaml_tool_runs_in_sandbox(
    workspace, home, read_only_value, defaults, expected_file_exists
):
    write_user_tool(
        "t.yaml", f"name: t\nread_only: {read_only_value}\ncommand: echo ran; touch in {home}/out"
    )

    with ExecutorDriver(workspace, defaults={"sandbox": True} | defaults) as driver:
        assert get_successful_text(driver.call_tool("t")).startswith("ran\n")

    assert (workspace / "in").exists() == expected_file_exists
    assert not (home / "out").exists()


def render_reviewed_command(context, command, extra_keys="", **values):
    """Return `command` rendered with `values` for the gate, or the first clause of its error.

    The tool has the optional arguments `n` and `m`; `extra_keys` is added to the YAML of `n`.
    """
    arguments = f"[{{name: n, required: no{extra_keys}}}, {{name: m, required: no}}]"
    [declaration] = parse_tool_file(
        "t.yaml", f"name: t\ncommand: {command}\nargs: {arguments}".encode()
    ).commands
    tool = YamlTool(context, declaration)
    try:
        return tool.create_action(tool.parse_arguments(values)).command.strip()
    except ToolError as error:
        return str(error).partition(",")[0]


def test_omitted_argument_is_removed_with_its_option_or_rejected(workspace):
    context, required_error = create_tool_context(workspace), "`n` cannot be omitted"
    expected = {
        "[git, log, -n, '{n}', '{m}']": "git log",
        "[git, log, --stat, '--max-count={n}']": "git log --stat",
        "[ls, -l, --, 'build/{n}']": "ls -l --",
        "[ls, -l, '{n}']": required_error,
        "git log -n {n} {m}": "git log",
        "ls -l {n}": required_error,
        "ls build/{n}": required_error,
        "ls {n}/a": required_error,
        'ls "a {n} b"': required_error,
        "ls > {n} a": required_error,
    }

    assert {command: render_reviewed_command(context, command) for command in expected} == expected
    assert render_reviewed_command(context, "[ls, '{n}/{m}']", n="", m="a") == required_error


def test_default_replaces_omitted_or_empty_argument(workspace):
    context = create_tool_context(workspace)

    for values, expected_word in (({}, "05"), ({"n": ""}, "05"), ({"n": "7"}, "7")):
        assert (
            render_reviewed_command(context, "[ls, -l, 'a/{n}']", ", default: 05", **values)
            == f"ls -l a/{expected_word}"
        )


def test_project_tool_paths_resolve_from_subdirectory(workspace):
    context = create_tool_context(workspace / "sub", project=workspace)

    for command in (
        "[sh, .agents/tools/s, a/.agents/tools/]",
        "sh ./.agents/tools/s a/.agents/tools/",
    ):
        assert (
            render_reviewed_command(context, command)
            == f"sh {context.workspace.project_root}/.agents/tools/s a/.agents/tools/"
        )


def test_unknown_mcp_json_key_produces_diagnostic():
    servers = {"on": {"command": "a", "remarks": ""}, "off": {"command": "a", "enabled": False}}

    declaration = parse_tool_file(".mcp.json", json.dumps({"mcpServers": servers}).encode())

    assert [server.name for server in declaration.servers] == ["on"]
    assert declaration.diagnostics == [(1, "the key 'remarks' is ignored.")]
