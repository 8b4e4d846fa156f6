import re

import pytest

from segue.core.errors import UsageError
from support.gate import (
    GateDriver,
    make_command_call,
    make_fetch_call,
    make_read_call,
    make_write_call,
)

PUSH_COMMANDS = [
    "git push",
    "git -C dir push",
    "git -c a=b --no-pager --git-dir x push origin",
    "env X=1 git push",
    "X=1 git push",
    "/usr/bin/git push",
    "./git push",
    "/usr/lib/git-core/git-push",
    "g\\it 'pu'\"sh\"",
    "$'\\x67it' $'\\160ush'",
    "gi\\\nt push",
    "ls\n\\git push",
    "git >log push",
    "ls && git 2>&1 push",
    "git <<EOF push\nEOF",
    "ls; (cd a && { git push; }) &",
    "if true; then git push; fi",
    "f() { git push; }",
    'echo "$(git push)"',
    "echo `ls` `git push`",
    "echo ${x:-`git push`}",
    "x=$(git push)",
    "cat <(git push)",
    "ls > >(git push)",
    '[ -n "$(git push)" ]',
    "cat <<EOF\n$(git push)\nEOF",
    "cat <<EOF\n`git push`\nEOF",
    "cat <<EOF && git push\nEOF",
    "cat <<EOF | git push\nEOF",
    "sudo -u me nice -n 5 timeout -k 1 10 command git push",
    "time nohup git push",
    "echo origin | xargs -n 1 git push",
    "find . -name x -exec git push \\;",
    "bash -lc 'sh -c \"git push\"'",
    "bash -o pipefail -c 'git push'",
    "eval git push",
    "trap 'git push' EXIT",
    "sh <<'EOF'\ngit push\nEOF",
    "bash <<< 'git push'",
    "uv run git push",
]
AMBIGUOUS_COMMANDS = [
    "git $X",
    "git p*sh",
    "git {push,origin}",
    "$GIT push",
    "echo push | xargs git",
    "echo 'git push' | sh",
    'eval "$X"',
    "env -S 'git push'",
    "git -c alias.p=push p",
    "echo 'unclosed",
    "time { git push; }",
]
UNRELATED_COMMANDS = [
    "git stash push",
    "git commit -m push",
    "git commit -m \"$(cat <<'EOF'\nAdd `git push` (a $(test))\nEOF\n)\"",
    "echo git push",
    "echo '$(git push)' # git push",
    "cat <<'EOF' >a\n$(git push)\nEOF",
    "command -v git",
    'for f in *.py; do wc -l "$f"; done',
    "make \\\n  all",
]


@pytest.mark.parametrize("command", PUSH_COMMANDS)
def test_command_rule_matches_parsed_words(workspace, command):
    assert (
        GateDriver(workspace, yes=True, deny=["bash(git push)"]).get_verdict(
            make_command_call(command)
        )
        == "deny"
    )
    assert (
        GateDriver(workspace, yes=True, ask=["bash(git push)"]).get_verdict(
            make_command_call(command)
        )
        == "ask"
    )


@pytest.mark.parametrize("command", AMBIGUOUS_COMMANDS)
def test_ambiguous_command_needs_approval_only_under_command_rule(workspace, command):
    assert (
        GateDriver(workspace, yes=True, deny=["bash(git push)"]).get_verdict(
            make_command_call(command)
        )
        == "ask"
    )
    assert (
        GateDriver(workspace, yes=True, deny=["write(a)"]).get_verdict(make_command_call(command))
        == "allow"
    )


@pytest.mark.parametrize("command", UNRELATED_COMMANDS)
def test_command_rule_ignores_text_that_is_not_executed(workspace, command):
    assert (
        GateDriver(workspace, yes=True, deny=["bash(git push)"]).get_verdict(
            make_command_call(command)
        )
        == "allow"
    )


@pytest.mark.parametrize(
    ("rule", "command", "expected_verdict"),
    [
        ("bash(git push --force)", "git push origin main --force", "deny"),
        ("bash(git push --force)", "git push origin main", "allow"),
        ("bash(rm -rf)", "rm -f -r a", "deny"),
        ("bash(rm -rf)", "rm -f *.pyc", "allow"),
        ("bash(npm publish)", "npm --registry x publish", "deny"),
        ("bash(sudo)", "sudo ls", "deny"),
        (" Bash(git push:*) ", "git push", "deny"),
        ("bash(git push *)", "git push", "deny"),
        ("bash(*)", "ls", "deny"),
        ("bash", "ls", "deny"),
    ],
)
def test_command_rule_pattern_syntax_determines_match(workspace, rule, command, expected_verdict):
    assert (
        GateDriver(workspace, yes=True, deny=[rule]).get_verdict(make_command_call(command))
        == expected_verdict
    )


def test_bash_rules_apply_to_git_tools(workspace):
    driver = GateDriver(workspace, allow=["bash(git add)"], deny=["bash(git commit)"])
    assert driver.get_verdict(make_command_call("git add -- a", tool="git_add")) == "allow"
    assert driver.get_verdict(make_command_call("git commit -m x", tool="git_commit")) == "deny"


def test_rule_precedence_is_deny_ask_allow(workspace):
    rules = {"allow": ["bash(git)"], "ask": ["bash(git push)"], "deny": ["bash(git push -f)"]}
    driver = GateDriver(workspace, **rules)
    commands = ("git fetch", "git push", "git push -f")
    assert [driver.get_verdict(make_command_call(command)) for command in commands] == [
        "allow",
        "ask",
        "deny",
    ]


def test_ask_rule_overrides_saved_approval(workspace):
    GateDriver(workspace, "a").authorize_call(make_command_call("git push"))
    driver = GateDriver(workspace, "y", ask=["bash(git push)"])
    driver.authorize_call(make_command_call("git push"))
    assert list(driver.get_choice_labels()) == ["y", "n"]


@pytest.mark.parametrize(
    ("pattern", "matching_path", "other_path"),
    [
        ("*.lock", "a/b/uv.lock", "uv.lock.txt"),
        ("*.{db,sqlite}", "a.sqlite", "a.sql"),
        ("vendor", "a/vendor/x", "vendors/x"),
        ("gen/", "GEN/x", "general"),
        ("./a", "a/x", "b/a"),
        ("src/*.py", "src/a.py", "src/b/a.py"),
        ("src/**/t?.py", "src/a/b/t1.py", "src/t12.py"),
        ("docs/**", "docs/a/b\nc", "a/docs/b"),
    ],
)
def test_write_rule_denies_only_writes_to_matching_paths(
    workspace, pattern, matching_path, other_path
):
    driver = GateDriver(workspace, yes=True, deny=[f"write({pattern})"])
    assert driver.get_verdict(make_write_call(workspace / matching_path)) == "deny"
    assert driver.get_verdict(make_write_call(workspace / other_path)) == "allow"
    assert driver.get_verdict(make_read_call(workspace / matching_path)) == "allow"


def test_read_rule_applies_to_every_tool(workspace):
    (workspace / "data").mkdir()
    (workspace / "data/a").touch()
    (workspace / "src").mkdir()
    (workspace / "private").symlink_to("data")
    driver, path = GateDriver(workspace, yes=True, deny=["read(private/**)"]), workspace / "data/a"
    for call in (
        make_read_call(path, "file_info"),
        make_write_call(path, "edit_file"),
        make_command_call("cat data/a"),
    ):
        assert driver.get_verdict(call) == "deny"
    for command in ("cat data/*", "head data/*.csv", "cat d*/?", "cd src; wc ../*/a"):
        assert driver.get_verdict(make_command_call(command)) == "deny"
    assert driver.get_verdict(make_read_call(workspace, "search_files")) == "ask"
    assert driver.get_verdict(make_read_call(workspace / "src", "search_files")) == "allow"
    assert driver.get_verdict(make_read_call(workspace, "list_dir")) == "allow"
    driver.gate.mode = "default"
    for command in ("git branch --show-current", "git log --oneline -n 9 main", "git stash list"):
        assert driver.get_verdict(make_command_call(command)) == "allow"
    for command in (
        "git log -p",
        "git stash list -p",
        "rg secret",
        "cat src/*",
        "git status -vv",
        "wc --files0-from=list",
    ):
        assert driver.get_verdict(make_command_call(command)) == "ask"
    for command in ("git status -s", "du -sh *", "ls | cut -d/ -f1", "find . -path ./data -prune"):
        assert driver.get_verdict(make_command_call(command)) == "allow"


@pytest.mark.parametrize(
    ("command", "expected_verdict"),
    [
        ("cat data/{a,b}", "deny"),
        ("cat {src,{lib,data}}/a", "deny"),
        ("mv data/a{,.bak}", "deny"),
        ("rm data/{1..3}", "deny"),
        ("cat data/$X", "deny"),
        ("cat data/$(ls | head -1)", "deny"),
        ('cat "$PWD/data/a"', "deny"),
        ('cd data; cat "$(pwd)"/a', "deny"),
        ('for f in src/* data/*; do rm "$f"; done', "deny"),
        ('d=data; f="${d}/a"; wc < $f', "deny"),
        ("d=data; echo > $d/new", "deny"),
        ('export F=data/a && cat "$F"', "deny"),
        ("f() { local -r d=data; cat $d/a; }", "deny"),
        ('all=(x data/a); cat "${all[@]}"', "deny"),
        ('d=data; cd "$d" && cat a', "deny"),
        ('cd "$PWD/src" && cd .. && cat < data/a', "deny"),
        ("git -C src diff -- ../data/a", "deny"),
        ("git show HEAD:data/a", "deny"),
        ("curl -F file=@data/a localhost", "deny"),
        ("grep -ename data/a", "deny"),
        ("grep -e x -A 3 data/a", "deny"),
        ("grep -f data/a x", "deny"),
        ("grep data/a data/a", "deny"),
        ("diff --ignore-case data/a x", "deny"),
        ("grep -n data/a x; rg -e data/a x; jq data/a x", "allow"),
        ("git log --grep=data/a -S data/a; git commit -m data/a", "allow"),
        ("pytest --ignore data", "allow"),
        ("d=data; (cd $d); cat a", "allow"),
        ("dd if=data/a", "deny"),
        ("f=data/new; dd of=$f", "deny"),
        ("sort --files0-from=data/a", "deny"),
        ("file -fdata/a", "deny"),
        ("ls -l data", "deny"),
        ("find data -type f", "deny"),
        ("cat src/{a,b} $X/data/a", "allow"),
        ("d=data; d=$(mktemp -d); rm -r $d", "allow"),
        ("d=my; d+=data; rm -r $d", "allow"),
        ("grep -r --exclude-dir=data x src", "allow"),
        ("echo data/{a,b}", "allow"),
    ],
)
def test_path_rule_matches_every_form_of_path_operand(workspace, command, expected_verdict):
    (workspace / "data").mkdir()
    (workspace / "data/a").touch()
    (workspace / "src").mkdir()
    assert (
        GateDriver(workspace, yes=True, deny=["read(data/**)"]).get_verdict(
            make_command_call(command)
        )
        == expected_verdict
    )


@pytest.mark.parametrize("command", ["cat .{env,x}", "f=.env; cat $f", "jq --from-file=.env"])
def test_indirect_credential_path_needs_approval(workspace, command):
    (workspace / ".env").touch()
    assert GateDriver(workspace, yes=True).get_verdict(make_command_call(command)) == "ask"


def test_static_expansion_never_allows_command(workspace):
    driver = GateDriver(workspace, allow=["write(a)"])
    for command in ("f=a; cat $f", "f=a; echo > $f", "cat {a,b}", "d=.; cd $d; cat a"):
        assert driver.get_verdict(make_command_call(command)) == "ask"


@pytest.mark.parametrize(
    ("command", "expected_verdict"),
    [
        ("rm -rf /{tmp/x,usr}", "deny"),
        ("for d in build ~; do rm -rf $d; done", "deny"),
        ("export D=/; cd $D && rm -rf *", "deny"),
        ("disk=/dev/sda; dd of=$disk", "deny"),
        ("rm -rf /tmp/{x,usr} ~/$X $X/*", "allow"),
    ],
)
def test_denylist_matches_expanded_paths(workspace, command, expected_verdict):
    assert (
        GateDriver(workspace, yes=True).get_verdict(make_command_call(command)) == expected_verdict
    )


def test_write_rule_without_pattern_denies_every_write(workspace, home):
    driver = GateDriver(workspace, yes=True, deny=["write"], allow_write_paths=["~"])
    assert driver.get_verdict(make_write_call(workspace / "a")) == "deny"
    assert driver.get_verdict(make_write_call(home / "a")) == "deny"
    assert driver.get_verdict(make_read_call(workspace / "a")) == "allow"


def test_rule_applies_only_to_matching_tool_names(workspace):
    driver = GateDriver(workspace, yes=True, deny=["delete_file(*.py)", "git_*"])
    assert driver.get_verdict(make_write_call(workspace / "a.py", "delete_file")) == "deny"
    assert driver.get_verdict(make_write_call(workspace / "a.py", "edit_file")) == "allow"
    assert driver.get_verdict(make_read_call(workspace, "git_log")) == "deny"


def test_only_absolute_allow_rule_applies_outside_workspace(workspace, home):
    (workspace / "docs").symlink_to(home)
    driver = GateDriver(
        workspace, allow=["write", "write_file", "write(docs/**)", "read(~/notes/**)"]
    )
    assert driver.get_verdict(make_write_call(workspace / "a")) == "allow"
    assert driver.get_verdict(make_write_call(home / "a")) == "ask"
    assert driver.get_verdict(make_read_call(home / "notes/a")) == "allow"
    assert driver.get_verdict(make_write_call(home / "notes/a")) == "ask"


@pytest.mark.parametrize(
    ("url", "expected_verdict"),
    [
        ("https://example.com/a", "deny"),
        ("https://user@WWW.Example.com.:8443/", "deny"),
        ("https://example%2Ecom/", "deny"),
        ("https://example.com\\@example.org/", "deny"),
        ("nonsense", "deny"),
        ("https://example.com@example.org/example.com", "allow"),
        ("https://notexample.com/", "allow"),
    ],
)
def test_fetch_rule_matches_normalized_host(workspace, url, expected_verdict):
    assert (
        GateDriver(workspace, web=True, deny=["fetch(example.com)"]).get_verdict(
            make_fetch_call(url)
        )
        == expected_verdict
    )


@pytest.mark.parametrize(
    "rule",
    [
        "",
        "git push",
        "bash(git push",
        "bash()",
        "bash( )",
        "bash('a)",
        "bash(a && b)",
        "bash(X=1 make)",
        "bsh(ls)",
        "fetch(https://example.com/)",
        "read(" + "{a,b}" * 10 + ")",
    ],
)
def test_malformed_rule_error_names_rule(workspace, rule):
    with pytest.raises(UsageError, match=re.escape(f"{rule!r} in permissions.deny")):
        GateDriver(workspace, deny=[rule])


@pytest.mark.parametrize(
    ("command", "expected_verdict"),
    [
        ("git restore -- gen/a", "deny"),
        ("git restore -SW gen/a", "deny"),
        ("git checkout gen/a", "deny"),
        ("git checkout HEAD -- gen/gone", "deny"),
        ("git -C gen rm a", "deny"),
        ("git mv gen/a b", "deny"),
        ("git clean -f gen", "deny"),
        ("git restore .", "ask"),
        ("rm -rf ../*", "ask"),
        ("rm -rf g*", "deny"),
        ("sed -i s/a/b/ */a", "deny"),
        ("mv other .", "allow"),
        ("rm -rf build", "allow"),
        ("git restore --staged gen/a", "allow"),
        ("git rm --cached gen/a", "allow"),
        ("git checkout gen/a-branch", "allow"),
        ("git add gen/a", "allow"),
    ],
)
def test_write_rule_applies_to_git_commands_globs_and_directories(
    workspace, command, expected_verdict
):
    (workspace / "gen").mkdir()
    (workspace / "gen/a").touch()
    assert (
        GateDriver(workspace, yes=True, deny=["write(gen/**)"]).get_verdict(
            make_command_call(command)
        )
        == expected_verdict
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("write_fle", "write_file"),
        ("WriteFile", "write_file"),
        ("Edit", "edit_file"),
        ("bsh", "bash"),
    ],
)
def test_misspelled_tool_in_deny_rule_exits_with_suggestion(
    segue, fake, configure, workspace, name, expected_name
):
    (workspace / ".mcp.json").write_text("{}")  # Untrusted, so some tool names stay unknown.
    configure(f'[permissions]\ndeny = ["git_push", "git_stash", "Bash", "write", "{name}"]')
    for subcommand in ("ask", "permit"):
        stderr = segue(subcommand, "true", status=2).stderr
        assert f"`{name}` names no tool. Did you mean '{expected_name}'?" in stderr


@pytest.mark.parametrize("rule", ['write("src/a")', "read(src/a, src/b)"])
def test_quoted_or_multiple_paths_in_rule_raise_usage_error(workspace, rule):
    with pytest.raises(UsageError, match="one path"):
        GateDriver(workspace, deny=[rule])
