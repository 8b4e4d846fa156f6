import asyncio
import os
import shutil

import pytest

from segue.core.errors import UsageError
from segue.sandbox.manager import probe_backends
from segue.sandbox.policy import SandboxPolicy
from segue.sandbox.seatbelt import SeatbeltBackend
from support.shell import SANDBOXES, linux_only, with_sandboxes


@with_sandboxes(*SANDBOXES, "none")
def test_confinement_status_reflects_backend(shell, sandbox_kind):
    assert shell.loop.run(shell.context.is_sandboxed()) == (sandbox_kind != "none")


def test_consecutive_commands_reuse_resident_shell(shell):
    identity_command = (
        "echo $PPID; readlink /proc/self/ns/{mnt,net}; cut -d' ' -f22 /proc/$PPID/stat"
    )
    assert shell.check_output(identity_command) == shell.check_output(identity_command)


# A bwrap wrapper that starts successfully but leaves the home directory writable.
BWRAP_EXPOSING_HOME = """for word; do
  shift
  [ "$word" = -- ] && set -- "$@" --bind "$HOME" "$HOME"
  set -- "$@" "$word"
done
exec {real} "$@"
"""


@with_sandboxes("bubblewrap")
@pytest.mark.parametrize(
    ("script", "expected_reason"),
    [
        ("echo 'bwrap: no namespaces here' >&2", "bwrap: no namespaces here"),
        (BWRAP_EXPOSING_HOME, "read a hidden file; wrote outside the workspace"),
    ],
)
def test_failing_backend_is_not_selected(
    shell, workspace, home, monkeypatch, script, expected_reason
):
    (home / "bin").mkdir()
    (home / "bin/bwrap").write_text("#!/bin/bash\n" + script.format(real=shutil.which("bwrap")))
    (home / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    assert (
        expected_reason
        in asyncio.run(probe_backends(str(workspace), f"{home}/.segue"))["bubblewrap"]
    )
    assert not shell.loop.run(shell.context.is_sandboxed())
    assert shell.check_output("echo unconfined") == "unconfined\n"


@linux_only
def test_probe_reports_why_each_backend_is_unavailable(workspace, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    failures = asyncio.run(probe_backends(str(workspace), f"{home}/.segue"))
    assert "install the package bubblewrap" in failures["bubblewrap"]
    assert "another operating system" in failures["sandbox-exec"]


@with_sandboxes("landlock")
def test_unknown_backend_name_raises_usage_error(shell, monkeypatch):
    monkeypatch.setenv("SEGUE_SANDBOX", "docker")
    with pytest.raises(UsageError, match="use one of bubblewrap"):
        shell.run_bash("true")


def test_temp_directory_is_scoped_to_its_session(create_shell, home):
    stale_temp_directory = home / ".segue/run/killed/tmp"
    stale_temp_directory.mkdir(parents=True)
    first_shell, second_shell = create_shell(), create_shell(session="s2")
    first_shell.check_output("mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a")
    assert second_shell.is_failing("test -e $TMPDIR/a")
    first_shell.check_output("test -e $TMPDIR/a")
    first_shell.close()
    second_shell.close()
    assert os.listdir(home / ".segue/run") == []


@pytest.mark.parametrize("has_network", [False, True])
def test_seatbelt_profile_orders_rules_and_parameterizes_paths(has_network):
    """Checks only the generated profile; no test executes sandbox-exec."""
    workspace_path = '/w") (allow default'
    policy = SandboxPolicy(
        rules=((workspace_path, "write"), ("/h/.ssh", "hidden")),
        credential_paths=(f"{workspace_path}/.env",),
        protected_paths=(f"{workspace_path}/.git/hooks",),
        has_network_access=has_network,
        session_temp_directory="/t",
        command_temp_directory="/t",
    )
    _, _, profile, *parameters, _ = SeatbeltBackend().build_launch_spec(policy, "/p").prefix
    assert profile.startswith("(version 1)\n(deny default)")
    assert profile.count("(") == profile.count(")")
    assert "allow default" not in profile
    assert ("(remote ip)" in profile) == has_network
    for name, _, path in (word.removeprefix("-D").partition("=") for word in parameters):
        profile = profile.replace(f'(subpath (param "{name}"))', path)
    expected_rules = [
        f"(allow file-read-data file-write* {workspace_path})",
        "(deny file-read-data file-write* /h/.ssh)",
        f"(deny file-write* {workspace_path}/.git/hooks)",
        f"(deny file-read-data file-write* {workspace_path}/.env)",
    ]
    assert [line for line in profile.splitlines() if line in expected_rules] == expected_rules
