"""Time the verbs on a large store against a store of one session, and print the ratios.

Usage: python benchmarks/store.py [SESSIONS]

Each session has 100 entries and all belong to one project. Words are drawn from a Zipf
distribution, and "the" and "value" are in every entry.
"""

import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from segue.core.entries import MessageEntry
from segue.core.messages import TextPart, ToolCall, ToolResult
from segue.store import search_index
from segue.store.sessions import SessionStore
from segue.testing import FakeProvider, Reply

SEGUE = str(Path(sys.executable).with_name("segue"))
RUNS = 15
VOCABULARY = [f"w{n}" for n in range(50_000)]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))
COMMANDS = [
    ("list",),
    ("list", "--all"),
    ("ask", "--continue", "--on", "anthropic", "Go on."),
    ("search", "the"),
    ("search", "the", "value", "w0", "w1", "w2"),
    ("search", "w200"),
    ("search", "w40000"),
    ("search", "the", "w9000"),
    ("search", "the", "w200", "absent"),
]


def generate_turn(generator, number):
    def generate_text(length):
        words = generator.choices(VOCABULARY, cum_weights=WEIGHTS, k=length)
        return " ".join(["the", *words, "value"])

    call = ToolCall(f"call_{number}", "read_file", {"path": generate_text(2)})
    yield MessageEntry("user", (TextPart(generate_text(12)),))
    yield MessageEntry("assistant", (call,))
    yield MessageEntry("tool", (ToolResult(call.id, call.name, (TextPart(generate_text(60)),)),))
    yield MessageEntry("assistant", (TextPart(generate_text(25)),))


def create_store(home, project, sessions):
    generator = random.Random(1)
    with contextlib.closing(SessionStore(home)) as store:
        for number in range(sessions):
            session = store.create_session(project=project, directory=project, name=f"s{number}")
            with contextlib.closing(session):
                session.append(*(entry for n in range(25) for entry in generate_turn(generator, n)))
        start_time = time.perf_counter()
        search_index.update_index(store)
        return time.perf_counter() - start_time


def measure_command_ms(command, project, environment):
    start_time = time.perf_counter()
    subprocess.run(
        [SEGUE, *command], cwd=project, env=environment, input=b"", capture_output=True, check=True
    )
    return (time.perf_counter() - start_time) * 1000


def main(sessions=10_000):
    replies = [Reply("Done.")] * (2 * RUNS)
    with tempfile.TemporaryDirectory() as scratch, FakeProvider(replies) as provider:
        root = os.path.realpath(scratch)
        os.mkdir(project := f"{root}/project")
        base = {"PATH": os.environ["PATH"], "HOME": root, **provider.environment()}
        small, large = (base | {"SEGUE_HOME": f"{root}/{name}"} for name in ("small", "large"))
        create_store(small["SEGUE_HOME"], project, 1)
        indexing = create_store(large["SEGUE_HOME"], project, sessions)
        size = os.path.getsize(f"{root}/large/segue.db") / 2**20
        print(f"{sessions:,} sessions, {sessions * 100:,} entries, {size:,.0f} MiB")
        print(f"Indexing all of it at once: {indexing:.1f} s\n")
        print(f"{f'median of {RUNS}':38} {'one':>8} {'many':>8}  ratio")
        for command in COMMANDS:
            # Interleaved, so that other load affects both stores equally.
            pairs = [
                [measure_command_ms(command, project, env) for env in (small, large)]
                for _ in range(RUNS)
            ]
            one, many = map(statistics.median, zip(*pairs, strict=True))
            print(f"{' '.join(command):38} {one:5.0f} ms {many:5.0f} ms  {many / one:5.2f}")
        delete_ms = measure_command_ms(("delete", "s0"), project, large)
        print(f"\nDeleting one session: {delete_ms / 1000:.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
