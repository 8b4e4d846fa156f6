import pytest

from segue.host.secrets import MASK
from support.gate import GateDriver, make_command_call

RULES = ["bash(git add)", "bash(make *)", "bash(sudo apt update)", "write(logs/**)"]


@pytest.mark.parametrize(
    "command",
    [
        "git add f",
        "git add f && make all; git add g | make",
        "git add f && git status",
        "cd src && git add $(git ls-files)",
        "git -C src add f 2>&1 >/dev/null",
        "/usr/bin/git add f",
        "CI=1 timeout 60 make",
        "sh -c 'git add f && make'",
        "ls | xargs git add",
        "make > logs/out",
        "make <<'EOF'\n$(anything)\nEOF",
        "sudo apt update",
        "[ -f a ] && make",
    ],
)
def test_command_is_allowed_when_rules_match_every_simple_command(workspace, command):
    assert GateDriver(workspace, allow=RULES).get_verdict(make_command_call(command)) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "git add f && git commit",
        "git add f\ngit commit",
        "git add f & git commit",
        "git add $(git commit)",
        "git add `git commit`",
        "git add <(git commit)",
        "git add f > out",
        "git add f >& out",
        "git add f > $X",
        "false && cd logs; git add f > out",
        "git add f 'unclosed",
        "git add f\\\n#; git commit",
        "git addendum",
        "git $X add",
        "./git add f",
        "./env git add f",
        "git -c core.fsmonitor=x add f",
        "LD_PRELOAD=x.so git add f",
        "env LD_PRELOAD=x.so git add f",
        "LD_PRELOAD=x.so sh -c 'git add f'",
        "PATH=.; git add f",
        "for PATH in .; do git add f; done",
        "x='a[$(id)]'; git add $((x))",
        "x='$(id)'; git add ${x@P}",
        "sudo git add f",
        "apt update",
        "time -o out make",
        "bash --rcfile x -ic make",
        "git add f; find . -delete",
        "git add f; sort -o out f",
    ],
)
def test_command_needs_approval_when_any_simple_command_is_not_allowed(workspace, command):
    assert GateDriver(workspace, allow=RULES).get_verdict(make_command_call(command)) == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "ls -la",
        "rg -n 'a|b' src/*.py | sort | uniq -c | head -5",
        "git --no-pager log --oneline -5 @{u}..",
        "git branch -a && git diff HEAD~1",
        "find . \\( -name '*.py' -o -name '*.md' \\) 2>/dev/null",
        "sed -n 1,20p a.py",
        'echo "$PATH"; command -v make',
        "wc -l < a.py",
        "cat a | tr / _",
    ],
)
def test_read_only_command_is_allowed_with_read_only_grant(workspace, command):
    assert GateDriver(workspace).authorize_call(make_command_call(command)).is_read_only


@pytest.mark.parametrize(
    "command",
    [
        "ls > a",
        "> a",
        "./ls",
        "rg --pre x a",
        "git diff --output=a",
        "git branch new",
        "git -c core.pager=x log",
        "sed -i s/a/b/ a",
        "sed -n '1w out' a",
        "uniq a b",
        "find . -exec rm {} +",
        "find . $X",
        "printf -v PATH .",
        "python -c 'print(1)'",
        "cat /etc/passwd",
        "cat < /etc/passwd",
        "cat ../*",
        "cd && cat notes",
        "cat $X",
    ],
)
def test_command_not_provably_read_only_needs_approval(workspace, command):
    assert GateDriver(workspace).get_verdict(make_command_call(command)) == "ask"


@pytest.mark.parametrize(
    ("command", "expected_prefixes"),
    [
        ("git commit -m x", ["git commit"]),
        ("cd a && git add . && pytest -x | tail", ["git add", "pytest"]),
        ("npm run build -- --watch", ["npm run build"]),
        ("timeout 9 python3 -m pytest a", ["python3 -m pytest"]),
        ("python tools/gen.py a", ["python tools/gen.py"]),
        ("uv run pytest -x", ["uv run pytest"]),
        ("X=1 make all", ["X=1 make all"]),
        (".venv/bin/pytest a", [".venv/bin/pytest"]),
    ],
)
def test_session_approval_covers_command_prefix(workspace, command, expected_prefixes):
    driver = GateDriver(workspace, "s")
    driver.authorize_call(make_command_call(command))
    expected_scope = " and ".join(f"commands that begin `{words}`" for words in expected_prefixes)
    assert driver.get_choice_labels()["s"] == f"For this session, allow {expected_scope}"
    assert driver.get_verdict(make_command_call(command)) == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "python",
        "python -c 1",
        "python -m pip",
        "python - <<EOF\n1\nEOF",
        "bash",
        "sudo",
        "env",
        "uv run",
        "npm exec",
        "docker run",
        "git -c a=b add",
        "rm build",
        "pytest > out",
        "awk 1",
    ],
)
def test_command_without_safe_prefix_is_approved_as_exact_command(workspace, command):
    driver = GateDriver(workspace, "s")
    driver.authorize_call(make_command_call(command))
    assert "exactly the command" in driver.get_choice_labels()["s"]
    assert driver.get_verdict(make_command_call(command)) == "allow"
    assert driver.get_verdict(make_command_call(command + " more")) == "ask"


@pytest.mark.parametrize(
    ("command", "expected_verdict"),
    [
        *(
            (f"git {words}", "ask")
            for words in (
                "checkout other", "checkout -b new other", "switch other", "stash", "stash pop",
                "reset --hard", "merge other", "pull", "-C .. rebase main", "cherry-pick abc",
            )
        ),
        *(
            (f"git {words}", "allow")
            for words in (
                "checkout -b new", "switch -c new", "checkout -- f", "checkout .", "stash list",
                "stash push -- f", "reset HEAD~", "commit -am merge", "-C nested checkout other",
            )
        ),
        ("cd nested && git stash", "allow"),
    ],
)  # fmt: skip
def test_whole_tree_git_command_needs_approval_only_from_subdirectory(
    workspace, command, expected_verdict
):
    (workspace / ".git").mkdir()
    (workspace / "sub/nested/.git").mkdir(parents=True)
    assert (
        GateDriver(workspace / "sub", yes=True).get_verdict(make_command_call(command))
        == expected_verdict
    )
    assert GateDriver(workspace, yes=True).get_verdict(make_command_call(command)) == "allow"
    assert (
        GateDriver(workspace / "sub", edit=False)
        .authorize_call(make_command_call(command))
        .write_paths
        == ()
    )


def test_secret_mask_is_allowed_only_in_read_only_commands(workspace):
    write_call = make_command_call(f"cat >settings.py <<'E'\nKEY = '{MASK}'\nE")
    assert GateDriver(workspace, yes=True).get_verdict(write_call) == "deny"
    assert GateDriver(workspace).get_verdict(write_call) == "deny"
    assert GateDriver(workspace).get_verdict(make_command_call(f"grep -F '{MASK}' f")) == "allow"
