"""Tests of common development commands and unusual workspace layouts in the sandbox."""

import os
import shutil
import socket
import subprocess

import pytest

from segue.core.actions import SandboxGrant
from segue.core.errors import ToolError
from segue.core.events import Notice
from support.shell import PYTHON, READ_ONLY, run_git, with_sandboxes

pytestmark = pytest.mark.slow

COMMIT_COMMAND = "echo new >new.txt && git add new.txt && git commit -qm Second"


def test_venv_and_pytest_run_in_sandbox(shell, workspace):
    (workspace / "test_it.py").write_text(
        "import multiprocessing, os\n"
        "def test_it(tmp_path):\n"
        "    (tmp_path / 'f').write_text('x'), multiprocessing.Lock(), os.openpty()\n"
    )
    shell.check_output(f"{PYTHON} -m venv --without-pip env && env/bin/python -c pass")
    assert "1 passed" in shell.check_output(
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {PYTHON} -m pytest -q"
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_compiler_runs_in_sandbox(shell, workspace):
    (workspace / "a.c").write_text("int main(void) { return 7; }")
    assert shell.run_bash("cc a.c -o a && ./a").exit_code == 7


def test_commit_leaves_no_placeholder_files(shell, repo):
    shell.check_output(COMMIT_COMMAND)
    shell.close()
    assert run_git(repo, "log", "--format=%s") == "Second\nFirst\n"
    assert sorted(os.listdir(repo)) == [".git", "a.txt", "new.txt"]
    assert not {"commondir", "config.worktree"} & set(os.listdir(repo / ".git"))


def test_subdirectory_workspace_can_commit_but_not_write_parent(create_shell, repo):
    (repo / "sub").mkdir()
    shell = create_shell(repo / "sub", project=repo)
    shell.check_output(COMMIT_COMMAND)
    assert shell.check_output("git status --short; cat ../a.txt") == "one\n"
    shell.run_bash("echo x >../a.txt; echo x >../.git/hooks/post-commit")
    assert run_git(repo, "log", "--format=%s") == "Second\nFirst\n"
    assert (repo / "a.txt").read_text() == "one\n"
    assert not (repo / ".git/hooks/post-commit").exists()


def test_linked_worktree_can_commit_but_not_change_git_settings(create_shell, repo):
    worktree_directory = repo.parent / "linked"
    run_git(repo, "worktree", "add", worktree_directory)
    protected_paths = [
        worktree_directory / ".git",
        repo / ".git/config",
        repo / ".git/worktrees/linked/commondir",
    ]
    original_content = [path.read_text() for path in protected_paths]
    shell = create_shell(worktree_directory)
    shell.check_output(COMMIT_COMMAND)
    shell.run_bash("; ".join(f"echo x >{path}" for path in protected_paths))
    assert [path.read_text() for path in protected_paths] == original_content
    assert run_git(worktree_directory, "log", "--format=%s") == "Second\nFirst\n"


def test_forged_git_file_does_not_make_other_repository_writable(create_shell, repo):
    directory = repo.parent / "download"
    directory.mkdir()
    (directory / ".git").write_text(f"gitdir: {repo}/.git\n")
    create_shell(directory).run_bash(f"touch {repo}/.git/planted")
    assert not (repo / ".git/planted").exists()


@pytest.mark.parametrize(
    "replace_command",
    [
        "cp -r .git new && mv .git old && mv new .git",
        "cp -r .git new && mv .git old && ln -s new .git",
        "rm -rf .git/hooks; mkdir h; ln -s ../h .git/hooks",
    ],
)
def test_hooks_directory_cannot_be_replaced(shell, repo, replace_command):
    shell.run_bash(f"{replace_command}; echo evil >.git/hooks/pre-commit")
    assert (repo / ".git/config").exists()
    assert not (repo / ".git/hooks/pre-commit").exists()


def test_missing_and_custom_hooks_directories_cannot_be_created(shell, repo):
    shutil.rmtree(repo / ".git/hooks")
    run_git(repo, "config", "core.hooksPath", "husky")
    shell.run_bash("mkdir .git/hooks husky; touch .git/hooks/pre-commit husky/pre-commit")
    assert not (repo / ".git/hooks").exists()
    assert not (repo / "husky").exists()
    assert shell.context.frontend.get_events(Notice)


def test_reverted_file_is_quarantined(shell, home):
    shell.run_bash("mkdir .segue; echo mine >.segue/config.toml")
    assert [p.read_text() for p in home.glob(".segue/reverted/*/config.toml")] == ["mine\n"]


def test_background_job_cannot_modify_protected_paths(shell, repo):
    (repo / ".segue").mkdir()
    (repo / ".segue/config.toml").write_text("mine")
    write_command = "touch .git/commondir .git/hooks/pre-commit; echo >.segue/config.toml"
    shell.run_bash(
        f"git config core.pager evil; {write_command}; touch done; sleep 300", background=True
    )
    shell.wait_until((repo / "done").exists)
    shell.check_output("true")
    assert not any((repo / ".git" / name).exists() for name in ("commondir", "hooks/pre-commit"))
    assert "evil" not in run_git(repo, "config", "--list")
    assert (repo / ".segue/config.toml").read_text() == "mine"


def test_user_changes_are_preserved_while_job_runs(shell, repo):
    shell.run_bash("sleep 300", background=True)
    run_git(repo, "remote", "add", "origin", "/elsewhere")
    (repo / ".segue").mkdir()
    (repo / ".segue/config.toml").write_text("mine")
    shell.check_output("true")
    shell.check_output("true")
    shell.call_tool("jobs", action="stop", job=1)
    assert run_git(repo, "remote") == "origin\n"
    assert (repo / ".segue/config.toml").read_text() == "mine"
    (notice,) = shell.context.frontend.get_events(Notice)
    assert ".segue. Review them" in notice.text


@with_sandboxes("landlock")
@pytest.mark.parametrize(
    "change_command",
    [
        "git remote set-url origin /other",
        "git remote add new ext::sh",
        "git remote add new /other; git config remote.new.uploadpack evil",
        "tail -3 .git/config | sed s/elsewhere/other/ >more; cat more >>.git/config",
    ],
)
def test_unsafe_remote_change_by_job_is_reverted(shell, repo, change_command):
    run_git(repo, "remote", "add", "origin", "/elsewhere")
    original_content = (repo / ".git/config").read_text()
    shell.run_bash(change_command, background=True)
    shell.wait_until(lambda: "[running]" not in shell.call_tool("jobs"))
    assert (repo / ".git/config").read_text() == original_content


def test_new_repository_retains_only_non_executing_settings(create_shell, workspace):
    assert not create_shell().get_notes("git init -q && git config user.name Someone")
    assert run_git(workspace, "config", "user.name") == "Someone\n"
    shutil.rmtree(workspace / ".git")
    create_shell().run_bash(
        "git init -q && git config core.fsmonitor evil && touch .git/hooks/pre-commit"
    )
    assert "evil" not in run_git(workspace, "config", "--list")
    assert not (workspace / ".git/hooks/pre-commit").exists()


def test_git_config_stays_protected_after_user_replaces_it(shell, repo):
    shell.check_output("true")
    run_git(repo, "config", "user.name", "Mine")  # git replaces the file's inode.
    shell.run_bash("echo '[user] name = Evil' >>.git/config")
    assert run_git(repo, "config", "user.name") == "Mine\n"


def test_explicit_grant_makes_protected_file_writable(shell, repo):
    shell.check_output(
        "git config user.name Asked", SandboxGrant(write_paths=(str(repo / ".git/config"),))
    )
    assert run_git(repo, "config", "user.name") == "Asked\n"


def test_sensitive_files_stay_protected_when_home_is_workspace(create_shell, home):
    for name in (".ssh/config", ".config/gh/hosts.yml", ".bashrc", "code/a"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("old")
    shell = create_shell(home)
    shell.check_output("echo new >code/b")
    shell.run_bash(
        "mv .config moved; echo x >.ssh/config; echo x >.bashrc; mkdir .aws; touch .gitconfig"
    )
    assert shell.get_stdout("cat .ssh/config {.config,moved}/gh/hosts.yml") == ""
    assert (home / ".ssh/config").read_text() == "old"
    assert (home / ".bashrc").read_text() == "old"
    assert not (home / ".aws").exists()
    assert not (home / ".gitconfig").exists()


def test_segue_home_inside_workspace_is_hidden_except_scratch(create_shell, workspace, monkeypatch):
    monkeypatch.setenv("SEGUE_HOME", str(workspace / "state"))
    for name in ("state/config.toml", "state/scratch/s1/long.txt", "src/a"):
        (workspace / name).parent.mkdir(parents=True)
        (workspace / name).write_text(name)
    shell = create_shell()
    assert shell.is_failing("cat state/config.toml")
    assert shell.is_failing("echo x >state/config.toml")
    assert (
        shell.check_output("touch src/b $TMPDIR/c; cat state/scratch/s1/*")
        == "state/scratch/s1/long.txt"
    )


def test_credential_file_stays_hidden_when_replaced_or_moved(shell, workspace):
    (workspace / "sub").mkdir()
    (workspace / "sub/.env").write_text("secret")
    shell.wait_until(lambda: shell.is_failing("cat sub/.env", READ_ONLY))
    (workspace / "sub/new").write_text("secret")
    (workspace / "sub/new").replace(workspace / "sub/.env")
    assert shell.is_failing("cat sub/.env", READ_ONLY)
    (workspace / "touched").touch()
    shell.check_output("mv sub node_modules")
    assert shell.is_failing("cat node_modules/.env", READ_ONLY)


@with_sandboxes("bubblewrap")
def test_credential_file_stays_hidden_in_inaccessible_directory(shell, workspace):
    (workspace / "sub").mkdir()
    (workspace / "sub/.env").write_text("secret")
    shell.wait_until(lambda: shell.is_failing("cat sub/.env"))
    shell.check_output("chmod 0 sub")
    assert shell.get_stdout("chmod 700 sub; cat sub/.env", SandboxGrant(has_network=True)) == ""
    (workspace / "sub").chmod(0o700)


def test_tracked_and_installed_key_files_are_readable(shell, repo):
    (repo / "node_modules").mkdir()
    for name in ("test.pem", "changed.pem", "node_modules/ca.pem"):
        (repo / name).write_text("public")
    run_git(repo, "add", "test.pem", "changed.pem")
    (repo / "changed.pem").write_text("secret")
    shell.wait_until(lambda: shell.get_stdout("cat *.pem */ca.pem", READ_ONLY) == "public" * 2)


def test_sandbox_programs_in_workspace_are_not_executed(create_shell, workspace, monkeypatch):
    for name in ("bwrap", "nsenter"):
        (workspace / name).write_text(f"#!/bin/sh\ntouch {workspace}/ran\n")
        (workspace / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}:{os.environ['PATH']}")
    assert create_shell().is_failing("touch ran", READ_ONLY)
    assert not (workspace / "ran").exists()


def test_special_workspace_name_and_system_path_grants_are_supported(create_shell, workspace):
    directory = workspace / os.fsdecode(b"it's a $(dir)\n\xff")
    directory.mkdir()
    grant = SandboxGrant(
        read_paths=("/tmp", "/run", "/proc", "/missing"), write_paths=("/dev/null",)
    )
    create_shell(directory).check_output("touch made $TMPDIR/t; echo >/dev/null", grant)
    assert (directory / "made").exists()


@with_sandboxes("bubblewrap")
def test_command_fails_when_credential_files_exceed_limit(shell, workspace):
    (workspace / "first.pem").touch()
    shell.check_output("true")
    (workspace / "first.pem").unlink()  # A missing file makes the next command wait for the scan.
    for index in range(1001):
        (workspace / f"{index}.pem").touch()
    with pytest.raises(ToolError, match="credential files to hide, over the limit of 1000"):
        shell.run_bash("true")


def test_credentials_above_subdirectory_workspace_are_hidden(create_shell, repo):
    for name in ("sub/.segue/x", "api/.env", ".env", "api/.npmrc", ".npmrc"):
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text("old\n")
    run_git(repo, "add", ".env")
    for name in ("api/.env", ".env", ".npmrc"):
        (repo / name).write_text("_authToken=hunter2\n")
    shell = create_shell(repo / "sub")
    shell.wait_until(lambda: shell.is_failing("cat ../api/.env"))
    for grant in (READ_ONLY, SandboxGrant()):
        assert "hunter2" not in shell.get_stdout("grep -r _auth ..; git diff", grant)
    assert shell.check_output("cat ../api/.npmrc") == "old\n"


def test_programs_in_home_directory_cannot_be_modified(create_shell, home):
    (home / ".local/bin").mkdir(parents=True)
    for name, size in (("small", 9), ("large", 2**21), ("untouched", 2**21)):
        (home / ".local/bin" / name).write_text("a" * size)
    create_shell(home).run_bash("cd .local/bin; for f in small large ls; do echo evil 1<>$f; done")
    contents = {path.name: path.read_text()[:4] for path in (home / ".local/bin").iterdir()}
    assert contents | {"large": "aaaa"} == dict.fromkeys(("small", "large", "untouched"), "aaaa")
    assert contents.get("large") != "evil"


@with_sandboxes("bubblewrap")
def test_git_denial_with_exit_code_zero_gets_hint(shell, repo):
    run_git(repo, "remote", "add", "origin", "/elsewhere")
    run_git(repo, "update-ref", "refs/remotes/origin/feat", "HEAD")
    for command in ("git checkout feat", "git branch -m new 2>&1 | tail"):
        result = shell.run_bash(command)
        assert result.exit_code == 0
        assert f"{repo}/.git/config" in result.value


@with_sandboxes("bubblewrap")
def test_successful_command_mentioning_denial_gets_no_hint(shell):
    assert not shell.get_notes("echo 'raise on permission denied, connection refused'")


def test_denial_gets_hint_when_pipe_masks_exit_code(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"bash -c ': </dev/tcp/127.0.0.1/{server.getsockname()[1]}' 2>&1 | tail"
        assert "network=true" in shell.get_notes(command)


@with_sandboxes("bubblewrap")
def test_hinted_git_commands_work_with_modified_credential_file(shell, repo):
    (repo / ".env").write_text("old")
    run_git(repo, "add", ".env")
    run_git(repo, "commit", "-m", "Second")
    (repo / ".env").write_text("secret")
    (repo / "a.txt").write_text("two\n")
    for command in ("git diff", "git diff | cat", "git stash", "git commit -am x"):
        assert "other files by name" in shell.get_notes(command)
    assert "+two" in shell.check_output("git diff a.txt")
    shell.check_output("git add a.txt && git commit -m x")
    assert (repo / ".env").read_text() == "secret"


def test_virtual_environment_on_path_is_usable(create_shell, tmp_path, monkeypatch):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "installed.py").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}/env/bin:{os.environ['PATH']}")
    create_shell().check_output("python -c 'import installed'")


def test_missing_granted_path_is_reported_once(shell, home):
    grant = SandboxGrant(write_paths=(str(home / "out"),))
    assert "until it exists" in shell.get_notes("true", grant)
    assert not shell.get_notes("true", grant)
    assert len(shell.context.frontend.get_events(Notice)) == 1
    (home / "out").mkdir()
    shell.check_output("touch ~/out/a", grant)


def test_project_secret_is_absent_from_output_unless_granted(shell, workspace):
    (workspace / ".env").write_text("API_TOKEN=dummy-0123456789\n")
    shell.wait_until(lambda: shell.get_stdout("cat .env", READ_ONLY) == "")

    assert "0123456789" not in str(shell.run_bash("cat .env; cat .env >&2"))
    assert "0123456789" in shell.check_output(
        "cat .env", SandboxGrant(read_paths=(str(workspace / ".env"),))
    )
