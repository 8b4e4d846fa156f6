"""A frontend's speed: first key, cost of a streamed delta, echo while streaming, idle CPU.

    .venv/bin/python benchmarks/chat.py        the inline chat
    .venv/bin/python benchmarks/chat.py tui    the full-screen app

It drives the installed command through a pseudo-terminal, against a loopback server that streams at
a steady pace. Linux only: CPU time is read from /proc.
"""

import argparse
import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import threading
import time
from itertools import cycle, islice

from segue.core import events
from segue.testing.server import FakeHttpResponse, LoopbackServer
from segue.ui import rendering
from segue.ui.theme import get_theme
from segue.ui.transcript import Transcript
from segue.ui.tui.scrollback import Scrollback

SEGUE = os.path.join(os.path.dirname(sys.executable), "segue")
DELTA_LENGTH = 12  # characters
DELTAS_PER_FRAME = 6  # as at 200 deltas a second
BLOCKS = {
    "code": ("```python\n", "    total = sum(item.price for item in basket)  # net\n"),
    "paragraph": ("", "It holds **one** idea and `one_name`, and then it ends. "),
    "list": ("", "- It holds **one** idea and `one_name`, and then it ends.\n"),
    "table": ("| Name | Size |\n|---|--:|\n", "| `a_rather_long_name.py` | 1,234 bytes |\n"),
}


def split_deltas(text):
    return [text[start : start + DELTA_LENGTH] for start in range(0, len(text), DELTA_LENGTH)]


def print_rows(transcript, theme):
    for block in (*transcript.finished_blocks, *transcript.get_live_blocks()):
        list(rendering.render_block_as_ansi(block, theme, 119))
    transcript.finished_blocks.clear()


# By verb: the transcript class, and the function that renders one frame from it.
FRONTENDS = {
    "chat": (Transcript, print_rows),
    "tui": (Scrollback, lambda scrollback, theme: scrollback.render_viewport(theme, 89, 34)),
}


def measure_delta_costs(transcript_class, draw):
    def measure_stream(transcript, text):
        """Return the CPU microseconds per delta of `text`, including its share of rendering."""
        theme, parts, started = (
            get_theme("anthropic", "dark"),
            split_deltas(text),
            time.process_time(),
        )
        for number, part in enumerate(parts):
            transcript.show_event(events.TextDelta(part))
            if number % DELTAS_PER_FRAME == 0:
                draw(transcript, theme)
        return (time.process_time() - started) / len(parts) * 1e6

    for name, (start, line) in BLOCKS.items():
        measure_stream(transcript_class(), start + line * 20)  # loads the lexer
        early = measure_stream(transcript := transcript_class(), start + line * 400)
        measure_stream(transcript, line * 4200)
        late = measure_stream(transcript, line * 400)
        print(f"delta in a {name}: {early:.0f} µs in its first 400 lines, {late:.0f} µs at 5,000")
    transcript, costs = transcript_class(), []
    for _ in range(2010):
        costs.append(measure_stream(transcript, BLOCKS["list"][1] * 5))
        transcript.show_event(events.ReplyEnded(kept=True))
    early, late = statistics.median(costs[5:15]), statistics.median(costs[-15:-5])
    print(f"delta by turn: {early:.0f} µs at turn 10, {late:.0f} µs at turn 2,000")


class PacedReply(list):
    """The frames of a reply, sent at `rate` frames per second, or at once if `rate` is 0."""

    def __init__(self, text, rate):
        choices = [{"delta": {"content": part}} for part in split_deltas(text)]
        choices.append({"delta": {}, "finish_reason": "stop"})
        frames = [json.dumps({"choices": [{"index": 0, **choice}]}) for choice in choices]
        super().__init__(f"data: {frame}\n\n".encode() for frame in (*frames, "[DONE]"))
        self.interval_seconds = rate and 1 / rate

    def __iter__(self):
        for frame in super().__iter__():
            time.sleep(self.interval_seconds)
            yield frame


class ConcatenatedReply(list):
    """Paced replies sent as one. Only the last has closing frames; it waits for `caught_up`."""

    def __init__(self, *parts):
        for part in parts[:-1]:
            del part[-2:]
        super().__init__(frame for part in parts for frame in part.copy())
        self.parts, self.caught_up = parts, threading.Event()

    def __iter__(self):
        for part in self.parts:
            if part is self.parts[-1]:
                self.caught_up.wait(60)
            yield from part


@contextlib.contextmanager
def create_home(*replies):
    """Yield a scratch home whose only server returns `replies` in order."""
    script = iter(replies)
    server = LoopbackServer(
        lambda request: FakeHttpResponse(next(script) if request.body else b'{"data": []}')
    )
    with tempfile.TemporaryDirectory() as home:
        os.mkdir(f"{home}/.segue")
        with open(f"{home}/.segue/config.toml", "w") as file:
            file.write(f'[servers.paced]\nprotocol="chat"\nurl="http://127.0.0.1:{server.port}"')
        yield home
    server.stop_serving()


class ChatProcess:
    def __init__(self, verb, home):
        self.fd, child = os.openpty()
        termios.tcsetwinsize(child, (40, 120))
        env = {"HOME": home, "TERM": "xterm-256color", "LANG": "C.UTF-8", "PATH": os.defpath}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), child)
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            [SEGUE, verb, "--on", "paced:model"], cwd=home, env=env, **streams
        )
        os.close(child)
        self.ended = False

    def close(self):
        self.process.terminate()
        with contextlib.suppress(OSError):
            while os.read(self.fd, 2**16):
                pass
        self.process.wait()
        os.close(self.fd)

    def read(self, seconds, until=None):
        output, deadline = b"", time.perf_counter() + seconds
        while select.select([self.fd], [], [], max(deadline - time.perf_counter(), 0))[0]:
            output = output[-20:] + os.read(self.fd, 2**16)
            self.ended |= b"FINIS" in output
            if until and until.encode() in output:
                return
            if time.perf_counter() > deadline:
                break
        if until:
            raise TimeoutError(f"{until!r} did not appear within {seconds} seconds")

    def measure_echo(self, key):
        started = time.perf_counter()
        os.write(self.fd, key.encode())
        self.read(10, key)
        return (time.perf_counter() - started) * 1000

    def get_cpu_ms(self):
        tasks = f"/proc/{self.process.pid}/task"
        total = 0
        for task in os.listdir(tasks):
            with open(f"{tasks}/{task}/schedstat") as file:
                total += int(file.read().split()[0])
        return total / 1e6


def measure_first_key(verb, home):
    with contextlib.closing(ChatProcess(verb, home)) as chat:
        while termios.tcgetattr(chat.fd)[3] & termios.ECHO:
            time.sleep(0.001)
        chat.measure_echo("Ω")
        echoed = time.perf_counter()
        chat.read(10, "context")
        return (echoed - chat.started) * 1000, (time.perf_counter() - chat.started) * 1000


def measure_streaming_echo(chat):
    os.write(chat.fd, b"/new\r")  # or the last reply's end mark could be painted again
    chat.read(1)
    chat.ended, delays = False, []
    os.write(chat.fd, b"Go.\r")
    chat.read(10, "stops")
    for key in islice(cycle("αβγδεζηθ"), 2000):
        delays.append(chat.measure_echo(key))
        os.write(chat.fd, b"\x7f")
        chat.read(0.02)
        if chat.ended:
            break
    delays.sort()
    median, high = statistics.median(delays), delays[len(delays) * 95 // 100]
    return (
        f"median {median:.0f} ms, 95% {high:.0f} ms, worst {delays[-1]:.0f} ms ({len(delays)} keys)"
    )


def measure_startup(verb):
    with create_home() as home:
        runs = [measure_first_key(verb, home) for _ in range(9)]
    echoed, ready = map(statistics.median, zip(*runs, strict=True))
    print(f"start: first key echoed at {echoed:.0f} ms, status line at {ready:.0f} ms")


def measure_echo_and_idle(verb):
    code = "".join(BLOCKS["code"])
    mixed = "\n".join(
        start + line * 30 + "```\n" * ("`" in start) for start, line in BLOCKS.values()
    )
    replies = {
        "a first reply": PacedReply(f"{code}```\nFINIS\n", 5),
        "200 deltas a second": PacedReply(mixed * 3 + "\nFINIS\n", 200),
        "5,000 lines at once": PacedReply(code + BLOCKS["code"][1] * 5000 + "```\nFINIS\n", 0),
    }
    with (
        create_home(*replies.values()) as home,
        contextlib.closing(ChatProcess(verb, home)) as chat,
    ):
        chat.read(10, "context")
        for name in replies:
            print(f"echo during {name}: {measure_streaming_echo(chat)}")
            chat.read(1.5)
        before = chat.get_cpu_ms()
        chat.read(5)
        print(f"idle: {chat.get_cpu_ms() - before:.1f} ms of CPU in 5 s")


def measure_process_cpu(verb):
    start, line = BLOCKS["code"]
    code_lines = "".join(f"{line[:-1]} {number}\n" for number in range(200))  # no two rows alike
    early, late = (
        PacedReply(f"{code_lines[:3000]}\nFROM{n}\n{code_lines}UNTIL{n}\n{code_lines[:600]}\n", 200)
        for n in (1, 2)
    )
    reply = ConcatenatedReply(
        PacedReply(start, 0), early, PacedReply(line * 4700 + "FLOODED\n", 0), late
    )
    with create_home(reply) as home, contextlib.closing(ChatProcess(verb, home)) as chat:
        chat.read(10, "context")
        os.write(chat.fd, b"Go.\r")
        for number, position in enumerate(("near its start", "at line 5,000"), 1):
            if number == 2:
                chat.read(60, "FLOODED")
                reply.caught_up.set()
            chat.read(60, f"FROM{number}")
            before = chat.get_cpu_ms()
            chat.read(60, f"UNTIL{number}")
            cost = (chat.get_cpu_ms() - before) / len(split_deltas(code_lines)) * 1000
            print(f"whole process, a delta of code {position}: {cost:.0f} µs")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", nargs="?", choices=FRONTENDS, default="chat")
    verb = parser.parse_args().verb
    measure_delta_costs(*FRONTENDS[verb])
    for measure in (measure_startup, measure_echo_and_idle, measure_process_cpu):
        measure(verb)


if __name__ == "__main__":
    main()
