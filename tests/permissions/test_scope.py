import pytest

from segue.core.errors import UsageError
from support.gate import GateDriver, make_command_call, make_read_call, make_write_call

MODES = [{"edit": False}, {}, {"yes": True}]


@pytest.mark.parametrize("mode_settings", MODES)
def test_external_and_credential_reads_need_approval_in_every_mode(workspace, home, mode_settings):
    driver = GateDriver(workspace, **mode_settings)
    for path in (f"{workspace}-2/a", workspace / "api/.ENV", home / ".ssh/config"):
        assert driver.get_verdict(make_read_call(path)) == "ask"
    assert driver.get_verdict(make_read_call(workspace / ".env.example")) == "allow"


def test_allowed_paths_extend_scope_without_changing_mode(workspace):
    docs_directory, output_directory = workspace.parent / "docs", workspace.parent / "out"
    driver = GateDriver(
        workspace, yes=True, allow_read_paths=["../docs"], allow_write_paths=[str(output_directory)]
    )
    calls = [
        make_read_call(docs_directory / "a"),
        make_write_call(docs_directory / "a"),
        make_read_call(output_directory / "a"),
        make_write_call(output_directory / "a"),
    ]
    assert [driver.get_verdict(call) for call in calls] == ["allow", "ask", "allow", "allow"]
    driver.gate.mode = "default"
    assert driver.get_verdict(make_write_call(output_directory / "a")) == "ask"


def test_later_symlink_does_not_redirect_allowed_path(workspace, home):
    driver = GateDriver(workspace, yes=True, allow_write_paths=["out"])
    (workspace / "out").symlink_to(home)
    assert driver.get_verdict(make_write_call(home / "a")) == "ask"


def test_empty_allowed_path_raises_usage_error(workspace):
    with pytest.raises(UsageError, match="not a path"):
        GateDriver(workspace, allow_read_paths=[""])


def test_credential_path_requires_explicit_grant(workspace, home):
    broad_driver = GateDriver(workspace, allow=["read", "read(~/**)"], allow_read_paths=["~", "."])
    explicit_driver = GateDriver(workspace, allow_read_paths=["~/.aws", ".env"])
    for path in (home / ".aws/config", workspace / ".env"):
        assert broad_driver.get_verdict(make_read_call(path)) == "ask"
        assert explicit_driver.get_verdict(make_read_call(path)) == "allow"


def test_only_session_scratch_directory_is_readable_in_segue_home(workspace, home):
    driver = GateDriver(workspace, yes=True, allow_read_paths=["~"])
    assert (
        driver.get_verdict(make_read_call(f"{driver.context.scratch_directory}/out.txt")) == "allow"
    )
    assert (
        driver.get_verdict(make_write_call(f"{driver.context.scratch_directory}/out.txt")) == "ask"
    )
    assert driver.get_verdict(make_read_call(home / ".segue/scratch/s2/out.txt")) == "ask"
    assert driver.get_verdict(make_read_call(home / ".segue/config.toml")) == "ask"


def test_workspace_inside_segue_home_does_not_expose_config(home):
    directory = home / ".segue/worktrees/one"
    directory.mkdir(parents=True)
    driver = GateDriver(directory, yes=True)
    assert driver.get_verdict(make_write_call(directory / "a")) == "allow"
    assert driver.get_verdict(make_read_call(home / ".segue/config.toml")) == "ask"


def test_sensitive_files_need_approval_when_home_is_workspace(home, monkeypatch):
    monkeypatch.setenv("SEGUE_HOME", str(home / "state"))
    driver = GateDriver(home, yes=True)
    for path in (".ssh/authorized_keys", ".bashrc", ".gitconfig", "state/approvals/x.json"):
        assert driver.get_verdict(make_write_call(home / path)) == "ask"
    assert driver.get_verdict(make_write_call(home / "notes.txt")) == "allow"


@pytest.mark.parametrize(
    "path",
    [
        ".git",
        ".git/hooks/pre-commit",
        ".git/config",
        ".GIT/Config",
        ".git/config.worktree",
        ".git/info/attributes",
        ".git/modules/lib/hooks/post-checkout",
        "vendor/lib/.git/config",
        ".segue/config.toml",
        "sub/.segue/config.toml",
        ".agents/tools/x.py",
        ".mcp.json",
    ],
)
def test_protected_path_needs_approval_only_for_writes(workspace, path):
    driver = GateDriver(workspace, yes=True, allow=["write", "bash"], allow_write_paths=["."])
    assert driver.get_verdict(make_write_call(workspace / path)) == "ask"
    assert driver.get_verdict(make_command_call("make", writes=[workspace / path])) == "ask"
    for command in ("echo x >{}", "cp a {}", "cd a && tee ../{}", "sh -c 'ln -s a {}'"):
        assert driver.get_verdict(make_command_call(command.format(path))) == "ask"
    assert driver.get_verdict(make_read_call(workspace / path)) == "allow"
    assert driver.get_verdict(make_command_call(f"cp {path} copy")) == "allow"


def test_custom_hooks_path_is_protected(workspace):
    driver = GateDriver(workspace, yes=True)
    assert driver.get_verdict(make_write_call(workspace / ".githooks/pre-commit")) == "allow"
    (workspace / ".git").mkdir()
    (workspace / ".git/config").write_text("[core]\n\thooksPath = .githooks\n")
    assert driver.get_verdict(make_write_call(workspace / ".githooks/pre-commit")) == "ask"


def test_names_resembling_protected_paths_are_writable(workspace):
    driver = GateDriver(workspace, yes=True)
    for path in (".gitignore", ".github/workflows/ci.yml", "a.git/x", ".agents/skills/a.md"):
        assert driver.get_verdict(make_write_call(workspace / path)) == "allow"


def test_protected_path_offers_only_one_time_approval(workspace):
    hook_path = workspace / ".git/hooks/pre-commit"
    driver = GateDriver(workspace, "y", yes=True)
    assert driver.authorize_call(make_command_call(f"cp a {hook_path}")).write_paths == (
        str(hook_path),
    )
    assert list(driver.get_choice_labels()) == ["y", "n"]


def test_allowed_write_path_exempts_only_that_protected_path(workspace):
    hook_path = workspace / ".git/hooks/pre-commit"
    explicit_driver = GateDriver(workspace, yes=True, allow_write_paths=[".git/hooks"])
    assert explicit_driver.get_verdict(make_write_call(hook_path)) == "allow"
    assert explicit_driver.get_verdict(make_write_call(workspace / ".git/config")) == "ask"


@pytest.mark.parametrize("mode_settings", MODES)
def test_command_reading_credential_file_needs_approval(workspace, mode_settings):
    (workspace / ".env").write_text("A=1")
    (workspace / "link").symlink_to(".env")
    driver = GateDriver(workspace, **mode_settings)
    for command in ("cat .env", "wc <.env", "grep A ./link", "cd a; head ../.env"):
        (workspace / "a").mkdir(exist_ok=True)
        assert driver.get_verdict(make_command_call(command)) == "ask"
    for command in ("ls -l .env", "echo .env", "git check-ignore .env", "rg process.env"):
        assert driver.get_verdict(make_command_call(command)) == "allow"
    assert GateDriver(workspace, "y", **mode_settings).authorize_call(
        make_command_call("cat .env")
    ).read_paths == (str(workspace / ".env"),)


def test_virtual_environment_named_dot_env_is_not_credential(workspace):
    driver = GateDriver(workspace, yes=True)
    assert driver.get_verdict(make_command_call("python -m venv .env")) == "allow"
    (workspace / ".env").mkdir()
    (workspace / ".env/pyvenv.cfg").touch()
    assert driver.get_verdict(make_command_call("python -m venv --upgrade .env")) == "allow"


def test_file_tool_write_to_device_is_denied(workspace):
    driver = GateDriver(workspace, "y", yes=True, allow_write_paths=["/"])
    assert driver.get_verdict(make_write_call("/dev/sda")) == "deny"


@pytest.mark.parametrize(
    "name",
    [".config/autostart/a", ".config/systemd/user/a", ".local/bin/ls", "Library/LaunchAgents/a"],
)
def test_autostart_paths_in_home_are_protected(home, name):
    assert GateDriver(home, yes=True).get_verdict(make_write_call(home / name)) == "ask"
