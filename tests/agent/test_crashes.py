import os
import random
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from segue.agent.project import open_project
from segue.core.entries import MessageEntry
from segue.testing import Call, FakeProvider, Reply
from support.cli import run_prompts
from support.polling import wait_until

# Forking a preloaded interpreter skips the imports, during which no data can be lost.
LAUNCHER_SCRIPT = """
import os, sys
import segue.agent.factory, segue.cli.ask, segue.checkpoints, segue.ui.oneshot
from segue.cli import main
for line in sys.stdin:
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        print(os.getpid(), flush=True)
        sys.argv[1:] = line.split()
        main()
    os.waitpid(child, 0)
    print("ended", flush=True)
"""


@pytest.mark.parametrize("kill_count", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_committed_entries_survive_sigkill_at_random_times(
    kill_count, workspace, home, monkeypatch
):
    rng, numbers = random.Random(9), iter(range(10**9))
    # Keyed by session name. A tool result that the provider has received must already be stored.
    sent_result_counts = {}

    def reply_to_prompt(request):
        name = next(text for text in request.texts if "Work-" in text).split("Work-")[1].split()[0]
        sent_result_counts[name] = len(request.results)
        if "Stop." in request.texts[-1]:
            return Reply("Stopped.")
        arguments = {"path": "log", "content": f"{next(numbers)}\n", "append": True}
        return Reply("On.", "Hm.", [Call("write_file", arguments), Call("list_dir")])

    def wait_for_results(name, min_result_count):
        wait_until(lambda: sent_result_counts[name] >= min_result_count)

    with FakeProvider(reply_to_prompt, keep_requests=False) as fake:
        for name, value in fake.environment().items():
            monkeypatch.setenv(name, value)
        targets = ["anthropic", "openai", "google", "mistral"]
        for on in targets:
            run_prompts(workspace, f"Work-{on} Stop.", on=on)
        with subprocess.Popen(
            [sys.executable, "-c", LAUNCHER_SCRIPT],
            cwd=workspace, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
            text=True, bufsize=1,
        ) as launcher:  # fmt: skip
            for kill_index in range(kill_count):
                name = f"s{kill_index // 10}"
                if kill_index % 10 == 0:
                    run_prompts(workspace, f"Work-{name} Stop.", name=name)
                print(f"continue {name} More --yes --on {rng.choice(targets)}", file=launcher.stdin)
                pid, previous_count = int(launcher.stdout.readline()), sent_result_counts[name]
                # Most kills occur in the tool loop, and the others while the session is being
                # opened.
                # The previous run can leave two results, so only a third shows that this run is
                # active.
                if kill_index % 4:
                    wait_for_results(name, previous_count + 3)
                time.sleep(rng.uniform(0, 0.03))
                os.kill(pid, signal.SIGKILL)
                assert launcher.stdout.readline() == "ended\n"
                assert (
                    sum(m.role == "tool" for m in load_messages(workspace, name))
                    >= sent_result_counts[name]
                )
                if kill_index % 10 == 9:
                    assert run_prompts(workspace, "Stop.", resume=name).text == "Stopped."
        assert fake.rejections == []

    written_lines = (workspace / "log").read_text().split()
    stored_messages = [
        m for n in range(kill_count // 10) for m in load_messages(workspace, f"s{n}")
    ]
    calls = [call for message in stored_messages for call in message.calls]
    assert len(written_lines) == len(set(written_lines)) > kill_count // 2
    assert set(written_lines) <= {call.arguments.get("content", "").strip() for call in calls}
    assert len(calls) == sum(message.role == "tool" for message in stored_messages)
    with sqlite3.connect(home / ".segue" / "segue.db") as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def load_messages(directory, name):
    with open_project(str(directory)) as project:
        return [
            e
            for e in project.store.read_entries(project.find_session(name))
            if isinstance(e, MessageEntry)
        ]
