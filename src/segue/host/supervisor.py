"""Termination of child processes when segue exits, even by SIGKILL.

A supervisor process reads one end of a pipe or socket. The kernel closes the other end when segue
exits for any reason.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from segue.host.linux_syscalls import build_launcher_argv

# The program's parent. On Linux the launcher makes it a subreaper, so it also reaps daemons.
_SUPERVISOR = """
import os, select, signal, sys, threading, time
lifeline, keep_background, argv = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
os.set_inheritable(lifeline, False)
try:
    defaults = signal.SIGPIPE, signal.SIGXFSZ
    child = os.posix_spawnp(argv[0], argv, os.environ, setpgroup=0, setsigdef=defaults)
except OSError as error:
    sys.exit(f"{argv[0]}: {error.strerror}")
def send(pid, number):
    try: os.kill(pid, number)
    except OSError: return False
    return True
def is_lifeline_closed(timeout_seconds):
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    return poller.poll(timeout_seconds * 1000)
def watch():
    os.read(lifeline, 1)
    send(-child, signal.SIGTERM)
    time.sleep(0.5)
    send(-child, signal.SIGKILL)
threading.Thread(target=watch, daemon=True).start()
while (ended := os.wait())[0] != child: pass
if keep_background and not is_lifeline_closed(0):
    if send(-child, 0) and not os.fork():
        os.closerange(0, 3)
        while send(-child, 0):
            if is_lifeline_closed(1):
                send(-child, signal.SIGHUP)
                break
else:
    send(-child, signal.SIGKILL)
    for _ in range(1000):
        try:
            with open(f"/proc/self/task/{os.getpid()}/children") as file:
                for pid in file.read().split(): send(int(pid), signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]: pass
        except OSError: break
        time.sleep(0.001)
status = os.waitstatus_to_exitcode(ended[1])
os._exit(status if status >= 0 else 128 - status)
"""


def build_supervised_argv(
    argv: Sequence[str], liveness_fd: int, *, should_keep_background: bool = False
) -> list[str]:
    """Wrap `argv` so that its process tree terminates when the peer of `liveness_fd` closes.

    Descendants are also killed when the program exits. With `should_keep_background` they keep
    running, and those in its process group get SIGHUP when the peer closes, as from a terminal.
    """
    supervisor_argv = [os.path.realpath(sys.executable), "-IS", "-c", _SUPERVISOR]
    return [
        *build_launcher_argv(),
        *supervisor_argv,
        str(liveness_fd),
        str(int(should_keep_background)),
        *argv,
    ]


@contextlib.contextmanager
def terminate_on_exit(pid: int) -> Iterator[None]:
    """Send SIGTERM to `pid` if segue is killed within this context.

    Use this for a program that needs segue's terminal or must start without delay, and therefore
    cannot run under the supervisor.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || kill -TERM "$0"', str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={},
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
