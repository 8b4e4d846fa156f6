"""Runs segue in a private tmux server and inspects the screen contents."""

import contextlib
import os
import queue
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from segue.testing import Call, Reply
from segue.ui import PROMPT
from support.cli import SEGUE_EXECUTABLE

ARMED_HINT = "press a key"
_TIMEOUT_SECONDS = 20  # reached only by a failing test
_KEY_INTERVAL_SECONDS = 0.01  # keys that arrive in one read are detected as a paste


def create_write_reply(name, content="new\n"):
    return Reply(calls=[Call("write_file", {"path": name, "content": content})])


class TmuxClient:
    """A tmux server with one control-mode client, so that tmux commands spawn no process."""

    def __init__(self, directory, *start_command, **options):
        (config_path := directory / "conf").write_text(
            "set -g history-limit 20000\nset -g status off"
        )
        argv = ["tmux", "-uC", "-S", directory / "socket", "-f", config_path, *start_command]
        self._client = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        )
        self.output_received = threading.Event()  # set whenever the program writes output
        self._replies, self._command_lock = queue.SimpleQueue(), threading.Lock()
        self._reader = threading.Thread(target=self._read_output)
        self._reader.start()
        self._wait_for_reply()

    def __call__(self, *arguments):
        return self.run_command(*arguments)[0]

    def run_command(self, *arguments):
        """Run the tmux command `arguments`; return (output, is_mid_frame).

        `is_mid_frame` is true if a synchronized screen update was in progress.
        """
        quoted_arguments = (
            '"' + "".join(f"\\{byte:03o}" for byte in word.encode()) + '"' for word in arguments
        )
        with self._command_lock:  # the fake provider's thread also sends keys
            self._send_line(" ".join(quoted_arguments))
            return self._wait_for_reply()

    def close(self):
        with contextlib.suppress(BrokenPipeError), self._client:
            self._send_line("kill-server")
            self._reader.join()

    def _send_line(self, line):
        self._client.stdin.write(f"{line}\n".encode())
        self._client.stdin.flush()

    def _wait_for_reply(self):
        terminator_line, text, is_mid_frame = self._replies.get(timeout=_TIMEOUT_SECONDS)
        assert terminator_line.startswith(b"%end"), text
        return text, is_mid_frame

    def _read_output(self):
        stdout, output, is_mid_frame = self._client.stdout, b"", False
        for line in stdout:
            if line.startswith(b"%begin"):
                terminators, body = (
                    [line.replace(b"begin", word) for word in (b"end", b"error")],
                    b"",
                )
                while (line := stdout.readline()) and line not in terminators:
                    body += line
                self._replies.put((line, body.decode(), is_mid_frame))
            elif line.startswith(b"%output"):
                output = output[-6:] + line[:-1].split(b" ", 2)[2]  # a marker may span two lines
                for marker in re.findall(rb"\[\?2026([hl])", output):
                    is_mid_frame = marker == b"h"
                self.output_received.set()


class TmuxPane:
    """Runs segue in a tmux pane, then prints its exit status and whether modes were restored."""

    IDLE_PATTERN = PROMPT.strip() + r"(?:.*\n)+─+\n  \S[^\n]* · [^\n]*\s*\Z"
    DRAFT_PATTERN = PROMPT + "{}\n─"

    def __init__(self, *arguments, cwd, columns=80, lines=30, env=None, redirect=""):
        self._directory = Path(tempfile.mkdtemp(prefix="pane"))  # Unix socket paths must be short
        self._pid_file = self._directory / "pid"
        launch_argv = [
            "sh",
            "-c",
            'echo $$ >"$0"; exec "$@"',
            self._pid_file,
            SEGUE_EXECUTABLE,
            *arguments,
        ]
        script = (
            f"trap : INT; before=$(stty -g); {shlex.join(map(str, launch_argv))} {redirect}; "
            'status=$?; [ "$before" = "$(stty -g)" ] && modes=sane || modes=broken; '
            'echo "[ended $status $modes]"; exec cat'
        )
        start_command = ("new-session", f"-x{columns}", f"-y{lines}", "sh", "-c", script)
        self.tmux = TmuxClient(
            self._directory, *start_command, cwd=cwd, env=os.environ | (env or {})
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tmux.close()
        shutil.rmtree(self._directory)

    @property
    def pid(self):
        return int(self._pid_file.read_text())

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p")

    @property
    def full_text(self):
        """The text of the scrollback and the visible screen."""
        return self.tmux("capture-pane", "-p", "-S-")

    @property
    def styled_screen(self):
        return self.tmux("capture-pane", "-peN")

    def press_keys(self, *keys):
        for key in keys:
            self._send_input("send-keys", key)

    def type_text(self, text):
        self._send_input("send-keys", "-l", "--", text)

    def paste_text(self, text, *, bracketed=True):
        self.tmux("set-buffer", "--", text)
        self._send_input("paste-buffer", *["-p"] * bracketed)

    def send_line(self, line):
        self.type_text(line + "\r")

    def answer_question(self, key):
        self.wait_for_text(ARMED_HINT)
        self.press_keys(key, "Enter")

    def select_option(self, title, filter_text):
        self.wait_for_text(f"? {title}")
        self.send_line(filter_text)

    def resize_window(self, columns, lines):
        self.tmux("resize-window", f"-x{columns}", f"-y{lines}")

    def wait_for_text(self, text):
        return self.wait_for_pattern(re.escape(text))

    def wait_for_pattern(self, pattern):
        return self.wait_for_screen(lambda screen: re.search(pattern, screen), pattern)

    def wait_for_draft(self, text):
        return self.wait_for_pattern(self.DRAFT_PATTERN.format(re.escape(text)))

    def wait_for_idle(self, expected_text=""):
        """Return the screen once it contains `expected_text` and the prompt is idle."""

        def is_idle(screen):
            return (
                expected_text in screen
                and "· esc" not in screen
                and re.search(self.IDLE_PATTERN, screen)
            )

        return self.wait_for_screen(is_idle, f"the prompt after {expected_text!r}")

    def wait_for_exit(self):
        """Wait for segue to exit, assert that terminal modes are restored, return the status."""
        status, modes = re.search(
            r"\[ended (\d+) (\w+)\]", self.wait_for_pattern(r"\[ended .*\]")
        ).groups()
        assert modes == "sane"
        assert self.tmux("display", "-p", "#{cursor_flag} #{wrap_flag}").split() == ["1", "1"]
        assert "Traceback" not in self.full_text
        return int(status)

    def wait_for_screen(self, predicate, description="a change"):
        """Return the screen once it satisfies `predicate`, checking on output and every 0.2 s."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            self.tmux.output_received.clear()
            screen, is_mid_frame = self.tmux.run_command("capture-pane", "-p")
            if not is_mid_frame and predicate(screen):
                return screen
            assert time.monotonic() < deadline, f"Timed out waiting for {description}:\n{screen}"
            self.tmux.output_received.wait(0.2)

    def _send_input(self, *command):
        self.tmux(*command)
        time.sleep(_KEY_INTERVAL_SECONDS)
