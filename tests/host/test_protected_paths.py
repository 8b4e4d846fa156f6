import re

import pytest

from segue.host.protected_paths import (
    CREDENTIAL_NAMES,
    NON_CREDENTIAL_NAMES,
    is_credential,
    is_credential_name,
    list_credential_paths,
    list_protected_paths,
)


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", [".env", ".Env.local", "prod.env", "id_ed25519", "tls.KEY"])
def test_credential_name_is_detected(name):
    assert is_credential_name(name)


@pytest.mark.parametrize("name", [".env.example", "id_rsa.pub", "env.py", "keys.py", "cacert.pem"])
def test_non_credential_name_is_not_detected(name):
    assert not is_credential_name(name)


def test_credential_paths_resolve_symlinks(home):
    (home / ".config").symlink_to(home / "dotfiles")
    credential_paths = list_credential_paths(str(home / "state"))
    for path in ("dotfiles/gh/hosts.yml", ".SSH/config", "state/config.toml"):
        assert is_credential(str(home / path), credential_paths)
    assert not is_credential(str(home / ".sshrc"), credential_paths)


def test_linked_worktree_protects_main_repository(workspace):
    main_git_path = workspace.parent / "main/.git"
    write_file(main_git_path / "worktrees/one/commondir", "../..\n")
    write_file(workspace / ".git", f"gitdir: {main_git_path}/worktrees/one\r\n")
    expected = [
        workspace / ".git",
        main_git_path / "hooks",
        main_git_path / "worktrees/one/config.worktree",
    ]
    assert set(map(str, expected)) <= set(list_protected_paths(str(workspace)))


def test_protected_paths_include_submodules_symlinks_and_config_references(workspace):
    write_file(
        workspace / ".gitmodules", '[submodule "a"]\n\tpath = lib\n[submodule "b"]\n\tpath = .\n'
    )
    write_file(workspace / "lib/.git", "gitdir: ../.git/modules/lib\n")
    write_file(
        workspace / ".git/config", '[core]\n hooksPath = "my hooks"\n[include]\n path = ../shared\n'
    )
    (workspace / ".mcp.json").symlink_to("servers.json")
    expected = ["lib/.git", ".git/modules/lib/hooks", "my hooks", "shared", "servers.json"]
    assert {str(workspace / path) for path in expected} <= set(list_protected_paths(str(workspace)))


@pytest.mark.parametrize("value", ["/dev/null", "."])
def test_dev_null_or_root_hooks_path_is_not_protected(workspace, value):
    write_file(workspace / ".git/config", f"[core]\nhooksPath = {value}\n")
    assert not {"/dev/null", str(workspace)} & set(list_protected_paths(str(workspace)))


@pytest.mark.parametrize(
    ("text", "expected_is_credential"),
    [
        ("save-exact=true\r\n//r.example/:_authToken = abc\r\n", True),
        ('_auth="abc"', True),
        ("//r.example/:_password=abc", True),
        ('//r.example/:_authToken="${NPM_TOKEN}"\n_auth=\nalways-auth=true', False),
    ],
)
def test_npmrc_is_credential_only_with_literal_token(workspace, text, expected_is_credential):
    write_file(workspace / ".npmrc", text)
    assert is_credential(str(workspace / ".npmrc"), []) == expected_is_credential


@pytest.mark.parametrize("glob", [*CREDENTIAL_NAMES, *NON_CREDENTIAL_NAMES])
def test_credential_glob_has_only_a_leading_or_trailing_wildcard(glob):
    assert re.fullmatch(r"\*[^*?[]+|[^*?[]+\*?", glob)
