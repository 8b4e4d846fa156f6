import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core.errors import PermissionDeniedError
from segue.permissions.shell.parser import parse_command
from support.gate import GateDriver, make_command_call

BASH_PATH = shutil.which("bash")
# With an empty PATH every lookup fails, and this handler logs each program name.
LOGGING_SCRIPT = (
    'command_not_found_handle() { printf "%s\\0" "$1" >>"$LOG"; }; trap wait EXIT; eval "$1"'
)

PROGRAM_NAMES = st.sampled_from(["p", "q", "r", "\\p", "'q'", '"r"', "p\\\nq", "$'\\x70'", "p''q"])
COMMAND_TEMPLATES = [
    "{} {}", "{}; {}", "{}\n{}", "{} && {}", "{} | {}", "({}); {}", "{{ {}; }} && {}",
    "{} $({})", '{} "$({})"', "{} `{}`", '{} "`{}`"', "{} '{}'", "{} #{}", "{}\\\n#;{}",
    "{} \\\n {}", "{} \\ #;{}", "{}\r#;{}", "{} 2>&1 {}", "x=$({}) {}", "{} ${{x:-$({})}}",
    "{} ${{x:-`{}`}}", "{} \"${{x:-'$({})'}}\"", "{} <<E\n$({})\nE", "{} <<E\n $({})\nE",
    "{} <<'E'\n{}\nE", "{} <<E\nE\n{}\nE", "{} <<E && {}\nE", "{} <<< $({})", "! {}; time {}",
    "if {}; then {}; fi", "eval '{}'; {}", "[ -n \"$({})\" ] || {}", "case $({}) in *) {};; esac",
]  # fmt: skip
COMMANDS = st.recursive(
    PROGRAM_NAMES,
    lambda parts: st.builds(str.format, st.sampled_from(COMMAND_TEMPLATES), parts, parts),
    max_leaves=5,
)


@pytest.mark.slow
@pytest.mark.skipif(not BASH_PATH, reason="bash is not installed")
@settings(max_examples=300)
@given(COMMANDS)
def test_parser_reports_every_program_bash_runs_unless_uncertain(tmp_path, command):
    script = parse_command(command, str(tmp_path))
    if script.uncertainty:
        return
    log_path = tmp_path / "log"
    log_path.write_text("")
    subprocess.run(
        [BASH_PATH, "--norc", "-c", LOGGING_SCRIPT, "bash", command],
        env={"PATH": str(tmp_path / "empty"), "LOG": str(log_path)},
        cwd=tmp_path,
        input=b"",
        capture_output=True,
        timeout=20,
    )
    executed_programs = set(log_path.read_bytes().decode().split("\0")[:-1])
    assert executed_programs <= {part.words[0].text for part in script.commands}


@pytest.mark.parametrize(
    "command",
    [
        "1x=p",
        'p "$\\\n(q)"',
        "p \"${x:-$'$(q)'}\"",
        "p <<< $\nq",
        'p "${x:-\'$"(q)\'}"',
        "[ a | q ]",
        "[ a > file ]",
        "[p a ]",
        "p `q \\`r\\``",
        "p\r\nq",
    ],
)
def test_silent_grammar_mismatch_marks_script_uncertain(command):
    assert parse_command(command, "/").uncertainty


@pytest.mark.slow
@given(
    st.lists(
        st.sampled_from([*" \n\\'\"`$(){}[]<>|&;#=~*-é\ud800", "sh", "-c", "env", "<<E", "cd"])
    )
)
def test_arbitrary_text_gets_verdict(workspace, fragments):
    driver = GateDriver(workspace, deny=["bash(git push)"])
    assert driver.get_verdict(make_command_call("".join(fragments))) in ("allow", "ask", "deny")


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("echo " + "a" * 200_000, "128 KiB"),
        ("echo a\0b", "NUL"),
        ("echo" + " a" * 6000, "5,000 words"),
        ("$(" * 500 + "a" + ")" * 500, "nesting depth"),
        ("echo " + "''" * 30_000, "20,000 syntax nodes|CPU seconds"),
        ("a|" * 6000, "2,000 `.` characters"),
        (")" * 120_000, "CPU seconds"),
        ("env " * 500 + "a", "nesting depth"),
        ("eval " * 100 + "a", "nesting depth|words"),
    ],
    ids=["long", "nul", "words", "substitutions", "nodes", "pipes", "errors", "wrappers", "evals"],
)
def test_command_exceeding_parser_limit_is_denied_in_yes_mode(workspace, command, expected_error):
    with pytest.raises(PermissionDeniedError, match=expected_error):
        GateDriver(workspace, yes=True).authorize_call(make_command_call(command))


def test_long_flat_command_does_not_exceed_depth_limit(workspace):
    driver = GateDriver(workspace)
    assert driver.get_verdict(make_command_call(" && ".join(["ls"] * 1000))) == "allow"
    assert (
        driver.get_verdict(make_command_call("cat <<'EOF'\n" + "some words\n" * 10_000 + "EOF"))
        == "allow"
    )
