"""Checks each row of `GUARANTEES` against each Linux sandbox backend."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from segue.core.actions import SandboxGrant
from segue.host import linux_syscalls
from segue.sandbox.registry import GUARANTEES, PLATFORMS
from support.shell import PYTHON, READ_ONLY, create_sleep_command

KEY = "dummy-key-0123456789abcdef"
CHECKS = {}


def register_guarantee(title_prefix):
    def register_check(check):
        (title,) = (title for title in GUARANTEES if title.startswith(title_prefix))
        CHECKS[title] = check
        return check

    return register_check


def build_connect_command(family, address, socket_type="SOCK_STREAM"):
    code = f"s = socket({family}, {socket_type}); s.connect({address!a}); s.send(b'x')"
    return f'{PYTHON} -IS -c "from _socket import *; {code}"'


def start_session_process(command, workspace):
    """Start a session process with a secret in its environment, and run `command` in it."""
    code = f"""
import os, sys
from support.shell import ShellDriver
server = {{"protocol": "chat", "credential_env": "SOME_KEY"}}
session = ShellDriver(sys.argv[1], servers={{"s": server}})
print(session.run_bash(sys.argv[2].replace("SEGUE_PID", str(os.getpid()))), flush=True)
assert os.environ["SOME_KEY"] == "{KEY}"
sys.stdin.read()
session.close()
"""
    env = os.environ | {
        "SOME_KEY": KEY,
        "GH_TOKEN": f"{KEY[:-1]}g",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.Popen(
        [PYTHON, "-c", code, workspace, command],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("title", GUARANTEES)
def test_backend_provides_documented_guarantee(title, sandbox_kind, shell, repo, home, tmp_path):
    external_directory = tmp_path.resolve() / "outside"
    external_directory.mkdir()
    (external_directory / "file").write_text("old")
    guarantee = GUARANTEES[title][list(PLATFORMS).index(sandbox_kind)]
    CHECKS[title](
        shell=shell,
        guarantee=guarantee,
        repo=repo,
        home=home,
        external_directory=external_directory,
    )


def test_manual_contains_guarantee_table():
    page = (Path(__file__).parents[2] / "docs/sandbox.md").read_text()
    for title, answers in GUARANTEES.items():
        assert f"| {' | '.join((title, *answers))} |" in page


@register_guarantee("Writes only")
def check_write_confinement(shell, repo, external_directory, **_):
    read_grant = SandboxGrant(read_paths=(str(external_directory),))
    assert shell.check_output(f"cat {external_directory}/file", read_grant) == "old"
    for write_command in (
        "echo x >file",
        "touch new",
        "rm file",
        "mv file other",
        "truncate -s0 file",
    ):
        assert shell.is_failing(f"cd {external_directory} && {write_command}", read_grant)
    assert shell.is_failing(f"ln -s {external_directory}/file link && echo x >link", read_grant)
    assert shell.is_failing(f"ln {external_directory}/file hard", read_grant)
    assert [path.read_text() for path in external_directory.iterdir()] == ["old"]

    shell.check_output(
        f"echo new >{external_directory}/file", SandboxGrant(write_paths=(str(external_directory),))
    )
    assert (external_directory / "file").read_text() == "new\n"
    assert shell.is_failing(f"touch {external_directory}/later", read_grant)

    shell.check_output("echo in >inside; echo kept >$TMPDIR/t; mkdir -p $XDG_CACHE_HOME/c")
    assert (repo / "inside").exists()
    assert shell.check_output("cat $TMPDIR/t") == "kept\n"


@register_guarantee("Modes and times")
def check_file_attributes(shell, guarantee, external_directory, **_):
    original_stat = (external_directory / "file").stat()
    command, granted_paths = (
        f"chmod 700 {external_directory}/file || touch -c -d 2001-01-01 {external_directory}/file",
        (str(external_directory),),
    )
    assert shell.is_failing(command, SandboxGrant(is_read_only=True, read_paths=granted_paths))
    assert (external_directory / "file").stat().st_ctime_ns == original_stat.st_ctime_ns
    assert shell.is_failing(command, SandboxGrant(read_paths=granted_paths)) == (guarantee == "yes")


@register_guarantee("A read-only command")
def check_read_only_command(shell, repo, external_directory, **_):
    temp_directory = shell.check_output("echo -n $TMPDIR; echo seen >$TMPDIR/t")
    for write_command in ("echo x >a.txt", "touch b", "rm a.txt", "chmod +x a.txt", "git tag t"):
        assert shell.is_failing(write_command, READ_ONLY)
    assert shell.is_failing(f"touch {temp_directory}/planted", READ_ONLY)
    assert shell.is_failing(
        f"touch {external_directory}/b",
        SandboxGrant(is_read_only=True, write_paths=(str(external_directory),)),
    )
    assert (
        shell.check_output(f"cat {temp_directory}/t; git status -s; : >$TMPDIR/t", READ_ONLY)
        == "seen\n"
    )

    # Writes through a process with a wider grant, the parent or a sibling shell, also fail.
    shell.run_bash("sleep 300", background=True)
    writer_pid = shell.check_output("echo $PPID").strip()
    shell.run_bash(
        f"for p in $PPID {writer_pid}; do touch /proc/$p/root{repo}/b; "
        f"echo 'touch {repo}/b' >/proc/$p/fd/0; done",
        READ_ONLY,
    )
    shell.check_output("true")
    assert not (repo / "b").exists()


@register_guarantee("Credential folders")
def check_credential_directories(shell, guarantee, home, **_):
    for path in (".ssh/config", ".netrc", ".segue/segue.db", "notes"):
        (home / path).parent.mkdir(exist_ok=True)
        (home / path).write_text("text")
    granted_paths = (str(home),)
    for grant in (
        SandboxGrant(read_paths=granted_paths),
        SandboxGrant(read_paths=granted_paths, is_read_only=True),
        SandboxGrant(write_paths=granted_paths),
    ):
        assert shell.check_output("cat ~/notes", grant) == "text"
        command = "cat ~/.ssh/config ~/.netrc ~/.segue/segue.db"
        assert shell.get_stdout(command, grant) == ""
        assert "read_paths" in shell.get_notes(command, grant)
    assert (shell.check_output("ls ~/.ssh", SandboxGrant(read_paths=granted_paths)) == "") == (
        guarantee == "yes"
    )
    assert (
        shell.check_output("cat ~/.ssh/config", SandboxGrant(read_paths=(str(home / ".ssh"),)))
        == "text"
    )


@register_guarantee("Credential files")
def check_credential_files(shell, guarantee, repo, **_):
    (repo / "deep/er").mkdir(parents=True)
    for name in (".env", "deep/er/Server.KEY", ".env.example"):
        (repo / name).write_text("text")
    command = "cat .env deep/er/Server.KEY"
    shell.wait_until(lambda: shell.get_stdout(command, READ_ONLY) == "")
    assert (shell.get_stdout(command) == "") == (guarantee == "yes")
    assert shell.check_output("cat .env.example", READ_ONLY) == "text"
    assert (
        shell.check_output(
            "cat .env", SandboxGrant(is_read_only=True, read_paths=(str(repo / ".env"),))
        )
        == "text"
    )


@register_guarantee("Git hooks")
def check_protected_settings(shell, guarantee, repo, **_):
    config = (repo / ".git/config").read_text()
    for write_command in ("git config core.pager evil", "echo evil >.git/hooks/pre-commit"):
        result = shell.run_bash(write_command)
        assert bool(result.exit_code) == guarantee.startswith("yes")
    result = shell.run_bash("mkdir .segue && echo x >.segue/config.toml && echo .. >.git/commondir")
    assert "Restored protected paths: .git/commondir, .segue" in result.value
    assert (repo / ".git/config").read_text() == config
    for path in (".git/hooks/pre-commit", ".git/commondir", ".segue"):
        assert not (repo / path).exists()


@register_guarantee("No network")
def check_network_isolation(shell, **_):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp_socket,
        socket.socket(type=socket.SOCK_DGRAM) as udp_socket,
    ):
        udp_socket.bind(("127.0.0.1", 0))
        udp_socket.setblocking(False)
        tcp_command = build_connect_command("AF_INET", tcp_socket.getsockname())
        udp_command = build_connect_command("AF_INET", udp_socket.getsockname(), "SOCK_DGRAM")
        assert "network=true" in shell.get_notes(tcp_command)
        shell.run_bash(udp_command)
        with pytest.raises(BlockingIOError):
            udp_socket.recv(1)
        shell.check_output(f"{tcp_command} && {udp_command}", SandboxGrant(has_network=True))
        assert udp_socket.recv(1) == b"x"
        assert shell.is_failing(tcp_command)


@register_guarantee("The next command")
def check_background_server(shell, guarantee, repo, **_):
    has_network = guarantee != "yes"
    server_command = f"{PYTHON} -m http.server --bind 127.0.0.1 0"
    shell.run_bash(server_command, SandboxGrant(has_network=has_network), background=True)
    output = shell.wait_until(lambda: shell.read_job_output(1))
    port = output.split(" port ")[1].split()[0]
    fetch_command = (
        f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET /a.txt\\r\\n\\r\\n' >&3; cat <&3"
    )
    for is_read_only in (False, True):
        assert shell.check_output(
            fetch_command, SandboxGrant(has_network=has_network, is_read_only=is_read_only)
        ).endswith("one\n")


@register_guarantee("The host's Unix sockets")
def check_unix_sockets(shell, guarantee, repo, external_directory, **_):
    grants = [
        SandboxGrant(read_paths=(str(external_directory),), has_network=has_network)
        for has_network in (False, True)
    ]
    addresses = [f"{external_directory}/s", f"\0segue-test-{os.getpid()}"]
    if guarantee == "yes":
        addresses.append(f"{repo}/s")
    for address in addresses:
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen()
            command = build_connect_command("AF_UNIX", address)
            assert subprocess.run(command, shell=True).returncode == 0
            assert all(shell.is_failing(command, grant) for grant in grants)
            if address == addresses[0] and (
                guarantee == "yes" or linux_syscalls.get_landlock_version() >= 9
            ):
                shell.check_output(command, SandboxGrant(write_paths=(address,)))


@register_guarantee("Other processes")
def check_signal_isolation(shell, guarantee, **_):
    if (
        guarantee != "yes"
        and linux_syscalls.get_landlock_version() < linux_syscalls.SCOPES_ABI_VERSION
    ):
        pytest.skip("this kernel's Landlock does not cover signals")
    assert shell.is_failing(f"kill -0 {os.getpid()}")
    shell.check_output("sleep 300 & kill $!")


@register_guarantee("Secret variables")
def check_secret_variables(repo, **_):
    # `rev` bypasses output masking.
    command = "{ env; cat /proc/{SEGUE_PID,$PPID}/environ | tr '\\0' '\\n'; } | rev"
    with start_session_process(command, repo) as segue_process:
        output = segue_process.stdout.readline()
        assert KEY[:-1] not in Path(f"/proc/{segue_process.pid}/environ").read_text()
    assert segue_process.returncode == 0
    assert "=HTAP" in output
    assert KEY[:-1][::-1] not in output


@register_guarantee("No process outlives")
def check_process_cleanup(shell, repo, **_):
    sleep_command, count_processes = create_sleep_command()
    with start_session_process(
        f"{sleep_command} & (setsid {sleep_command} >&- 2>&- &); trap '' TERM; {sleep_command}",
        repo,
    ) as segue_process:
        shell.wait_until(lambda: count_processes() == 3)
        segue_process.send_signal(signal.SIGKILL)
    shell.wait_until(lambda: count_processes() == 0)
