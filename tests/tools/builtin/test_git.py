import os
import shlex
import shutil

import msgspec
import pytest

from segue.core.actions import SandboxGrant
from segue.core.errors import ToolError
from segue.tools.builtin.git import GIT_TOOLS
from support.gate import GateDriver, make_command_call, make_write_call
from support.shell import (
    SANDBOXES,
    create_shell,
    repo,
    run_git,
    sandbox_kind,
    shell,
    with_sandboxes,
)
from support.tools import create_tool_context

__all__ = ["create_shell", "repo", "sandbox_kind", "shell"]

all_sandbox_modes = with_sandboxes(*SANDBOXES, "none")
without_sandbox = with_sandboxes("none")  # tests the tool's own checks, not the sandbox's


@all_sandbox_modes
def test_git_tools_commit_and_switch_branches(shell, repo):
    assert shell.call_tool("git_diff") == "No changes."
    shell.call_tool("git_create_branch", name="topic")
    (repo / "a.txt").write_text("two\n")
    (repo / "--force").write_text("odd\n")
    assert shell.call_tool("git_status") == "## topic\n M a.txt\n?? --force"
    assert "-one\n+two" in shell.call_tool("git_diff", path="a.txt")
    shell.call_tool("git_add", paths=["a.txt", "--force"])
    shell.call_tool("git_restore", paths=["--force"], staged=True)
    assert "odd" not in shell.call_tool("git_diff", staged=True)
    shell.call_tool("git_commit", message="--amend it's $(id)\n\nBody")
    log_lines = shell.call_tool("git_log").splitlines()
    assert [line.split(": ")[1] for line in log_lines] == ["--amend it's $(id)", "First"]
    assert shell.call_tool("git_log", branch="main", max_count=1) == log_lines[1]

    (repo / "a.txt").write_text("three\n")
    shell.call_tool("git_restore", paths=["a.txt"])
    assert (repo / "a.txt").read_text() == "two\n"
    shell.call_tool("git_create_branch", name="other", base="main")
    assert (repo / "a.txt").read_text() == "one\n"
    shell.call_tool("git_checkout", ref="topic")
    assert (repo / "a.txt").read_text() == "two\n"
    with pytest.raises(ToolError, match="nothing added to commit"):
        shell.call_tool("git_commit", message="Empty")


def test_checkout_from_subdirectory_requires_approval_for_work_tree(create_shell, repo):
    run_git(repo, "branch", "old")
    (repo / "a.txt").write_text("two\n")
    run_git(repo, "commit", "-am", "Second")
    (repo / "sub").mkdir()
    shell = create_shell(repo / "sub", project=repo)
    checkout_tool = shell.tools["git_checkout"]
    tool_call = (
        "git_checkout",
        checkout_tool.create_action(checkout_tool.parse_arguments({"ref": "old"})),
    )
    assert GateDriver(repo / "sub", yes=True).get_verdict(tool_call) == "ask"
    shell.call_tool(
        "git_checkout", GateDriver(repo / "sub", "y", yes=True).authorize_call(tool_call), ref="old"
    )
    assert (repo / "a.txt").read_text() == "one\n"


@without_sandbox
@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("git_log", {"branch": "--output=x"}),
        ("git_checkout", {"ref": "--force"}),
        ("git_create_branch", {"name": "-f"}),
        ("git_create_branch", {"name": "b", "base": "--orphan"}),
    ],
)
def test_ref_starting_with_dash_is_rejected(shell, repo, tool_name, arguments):
    with pytest.raises(ToolError, match="starts with '-'"):
        shell.call_tool(tool_name, **arguments)


@without_sandbox
def test_read_only_tools_execute_no_configured_program(shell, repo, home):
    probe_script = home / "probe"
    probe_script.write_text(f"#!/bin/sh\ntouch {home}/ran\n")
    probe_script.chmod(0o755)
    commit_text = run_git(repo, "cat-file", "commit", "HEAD")
    signature = "\ngpgsig -----BEGIN PGP SIGNATURE-----\n x\n -----END PGP SIGNATURE-----\n\n"
    (home / "signed").write_text(commit_text.replace("\n\n", signature, 1))
    run_git(repo, "reset", run_git(repo, "hash-object", "-wt", "commit", home / "signed").strip())
    (repo / ".gitattributes").write_text("a.txt filter=x=y diff=d\n")
    (repo / "a.txt").write_text("two\n")
    (repo / ".git/hooks/post-index-change").symlink_to(probe_script)
    config_keys_text = (
        "core.fsmonitor core.pager diff.external diff.d.textconv diff.d.command gpg.program"
    )
    for key in [*config_keys_text.split(), "filter.x=y.clean"]:
        run_git(repo, "config", key, probe_script)
    for key in ("log.showSignature", "filter.x=y.required"):
        run_git(repo, "config", key, "true")

    assert " M a.txt" in shell.call_tool("git_status")
    assert "+two" in shell.call_tool("git_diff")
    assert "First" in shell.call_tool("git_log")
    assert not (home / "ran").exists()
    run_git(repo, "log")
    assert (home / "ran").exists()


@all_sandbox_modes
def test_diff_excludes_credential_files(shell, repo):
    (repo / "sub").mkdir()
    for text in ("secret one\n", "secret two\n"):
        run_git(repo, "add", ".")
        for name in (".env", "sub/TLS.Key"):
            (repo / name).write_text(text)
    (repo / "a.txt").write_text("two\n")
    for arguments in ({}, {"staged": True}, {"path": ".env"}, {"path": "sub"}):
        diff_text = shell.call_tool("git_diff", **arguments)
        assert "secret" not in diff_text
        assert "as credentials" in diff_text
    assert "+two" in shell.call_tool("git_diff")


@pytest.fixture
def tools(workspace):
    return {tool.name: tool(create_tool_context(workspace)) for tool in GIT_TOOLS}


def test_tools_are_available_only_in_repository(tools, workspace):
    assert all(
        "not in a git repository" in tool.get_unavailable_reason() for tool in tools.values()
    )
    os.mkdir(workspace / ".git")
    assert not any(tool.get_unavailable_reason() for tool in tools.values())


def test_tool_specs_are_within_size_limit(tools):
    assert sum(len(msgspec.json.encode(tool.spec)) for tool in tools.values()) < 2200


def test_commit_action_declares_quoted_command(tools):
    commit_tool = tools["git_commit"]
    action = commit_tool.create_action(commit_tool.parse_arguments({"message": "a; b"}))
    assert action.has_side_effects
    assert shlex.split(action.command) == ["git", "commit", "--message=a; b"]


def test_read_only_tools_declare_no_side_effects(tools):
    for name in ("git_status", "git_diff", "git_log"):
        assert not tools[name].create_action(tools[name].parse_arguments({})).has_side_effects


@without_sandbox
def test_diff_excludes_denied_files(create_shell, repo):
    (repo / "data").mkdir()
    (repo / "data/c").write_text("old\n")
    run_git(repo, "add", ".")
    (repo / "data/c").write_text("customer\n")
    (repo / "a.txt").write_text("two\n")
    shell = create_shell(permissions={"deny": ["read(data/**)"]})
    diff_tool = shell.tools["git_diff"]
    tool_call = ("git_diff", diff_tool.create_action(diff_tool.parse_arguments({})))
    assert GateDriver(repo, deny=["read(data/**)"]).get_verdict(tool_call) == "allow"
    diff_text = shell.call_tool("git_diff")
    assert "+two" in diff_text
    assert "customer" not in diff_text
    assert "denied: data/c" in diff_text


@without_sandbox
def test_brackets_in_path_match_literally(shell, repo):
    for directory in ("[id]", "i"):
        (repo / directory).mkdir()
        (repo / directory / "page").touch()
    shell.call_tool("git_add", paths=["[id]/page"])
    assert run_git(repo, "diff", "--staged", "--name-only") == "[id]/page\n"


@pytest.fixture
def diverged_repo(repo):
    """A repository on `main`, whose branch `other` modifies a hook and adds `.mcp.json`."""
    run_git(repo, "config", "core.hooksPath", ".husky")
    (repo / ".husky").mkdir()
    for branch, text in (("main", "# one"), ("other", "# two")):
        run_git(repo, "checkout", "-B", branch)
        (repo / ".husky/helper").write_text(text)
        if branch == "other":
            (repo / ".mcp.json").write_text("{}")
        run_git(repo, "add", ".")
        run_git(repo, "commit", "-m", branch)
    run_git(repo, "checkout", "main")
    run_git(repo, "branch", "same")
    run_git(repo, "update-ref", "refs/remotes/origin/theirs", "other")
    run_git(repo, "branch", "--set-upstream-to", "other")
    return repo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_verdict"),
    [
        ("git checkout other", "ask"),
        ("git switch -", "ask"),
        ("git merge --no-edit other", "ask"),
        ("git rebase other", "ask"),
        ("git reset --hard other", "ask"),
        ("git cherry-pick other", "ask"),
        ("git switch theirs", "ask"),
        ("git merge", "ask"),
        ("git pull", "ask"),
        ("git pull origin theirs", "ask"),
        ("git pull . other", "ask"),
        ("git checkout other -- .", "ask"),
        ("git checkout other .", "ask"),
        ("git checkout other -- :/", "ask"),
        ("git checkout other '*'", "ask"),
        ("B=other; git checkout $B -- .", "ask"),
        ("B=other; git switch $B", "ask"),
        ("git checkout -b a.txt other", "ask"),
        ("git restore --source=other .", "ask"),
        ("git restore -s other -- .", "ask"),
        ("git restore --source other a.txt", "allow"),
        ("git restore --source=other --staged .", "allow"),
        ("git checkout same -- .", "allow"),
        ("git checkout .", "allow"),
        ("git merge main~1", "allow"),
        ("git checkout other a.txt", "allow"),
        ("git checkout same", "allow"),
        ("git checkout nowhere", "allow"),
        ("git diff other", "allow"),
    ],
)
def test_command_that_changes_hooks_requires_approval(diverged_repo, command, expected_verdict):
    assert (
        GateDriver(diverged_repo, yes=True).get_verdict(make_command_call(command))
        == expected_verdict
    )


def test_merge_abort_that_changes_hooks_requires_approval(diverged_repo):
    run_git(diverged_repo, "merge", "--no-ff", "--no-commit", "other")
    assert (
        GateDriver(diverged_repo, yes=True).get_verdict(make_command_call("git merge --abort"))
        == "ask"
    )


def test_hooks_in_parent_of_husky_directory_are_protected(repo):
    run_git(repo, "config", "core.hooksPath", ".husky/_")
    assert (
        GateDriver(repo, yes=True).get_verdict(make_write_call(repo / ".husky/pre-commit")) == "ask"
    )


@with_sandboxes(*SANDBOXES)
def test_approved_checkout_updates_protected_files(shell, diverged_repo):
    for branch in ("other", "main"):
        command = f"git checkout {branch}"
        result = shell.run_command(
            command,
            GateDriver(diverged_repo, "y", yes=True).authorize_call(make_command_call(command)),
        )
        assert result.exit_code == 0
        assert result.notes == ()
        assert run_git(diverged_repo, "branch", "--show-current") == f"{branch}\n"
        assert run_git(diverged_repo, "status", "--short") == ""


@with_sandboxes("bubblewrap")
def test_partial_checkout_without_grant_is_reported(shell, diverged_repo):
    assert "operation is incomplete" in shell.get_notes("git checkout other")


@pytest.mark.slow
@with_sandboxes(*SANDBOXES)
@pytest.mark.parametrize(
    ("next_command", "expected_is_retained"),
    [("true", True), ("git -C sub config alias.a b", False)],
)
def test_new_submodule_is_retained_only_with_inert_configuration(
    shell, repo, tmp_path, next_command, expected_is_retained
):
    run_git(tmp_path, "clone", str(repo), "origin")
    config_flags = "-c", "protocol.file.allow=always"
    run_git(repo, *config_flags, "submodule", "add", str(tmp_path / "origin"), "sub")
    run_git(repo, "commit", "-m", "Sub")
    run_git(repo, "submodule", "deinit", "sub")
    shutil.rmtree(repo / ".git/modules")
    grant = SandboxGrant(
        read_paths=(str(tmp_path / "origin"),), write_paths=(str(repo / ".git/config"),)
    )

    shell.check_output(
        f"git {' '.join(config_flags)} submodule update --init && {next_command}", grant
    )

    assert (repo / "sub/.git").exists() == expected_is_retained
    shell.run_bash("echo '[alias]' >> .git/modules/sub/config")
    assert not expected_is_retained or "alias" not in (repo / ".git/modules/sub/config").read_text()


@without_sandbox
def test_commit_does_not_wait_for_editor(shell, repo):
    shell.check_output("git commit --amend")
    assert shell.is_failing("git commit --allow-empty")


@with_sandboxes(*SANDBOXES)
def test_manually_created_submodule_config_is_protected(shell, repo):
    (repo / ".gitmodules").write_text('[submodule "sub"]\npath = sub\n')
    for directory in ("sub", "deep"):
        (repo / directory).mkdir()
    config = "deep/.git/modules/sub/config"
    shell.check_output(
        f"mkdir -p {os.path.dirname(config)}; echo 'gitdir: ../{os.path.dirname(config)}' >sub/.git"
        f"; printf '[core]\\nworktree = {repo}/sub\\n' >{config}"
    )
    assert (repo / "sub/.git").exists()
    shell.run_bash(f"echo 'fsmonitor = ./x' >>{config}")
    assert "fsmonitor" not in (repo / config).read_text()
