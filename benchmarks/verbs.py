"""Time every verb and slash command on a small input and on one ten times larger.

Usage: python benchmarks/verbs.py [MESSAGES FILES]

The small input is a session of 200 messages in a git project of 1,000 files. Each step runs once,
in order, against the fake provider. A figure is CPU time, with that of the children waited for:
of a whole process for a verb, and of the command alone, in an open session, for a slash command.
`chat` and `tui` need a terminal, and have scripts of their own. Set-up is not counted.
"""

import asyncio
import contextlib
import json
import os
import random
import resource
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from segue.commands import registry
from segue.controller import AgentOptions, SessionClient, SessionController
from segue.core.events import Notice
from segue.store.sessions import SessionStore
from segue.testing import Call, FakeProvider, Reply
from store import SEGUE, generate_turn

EDIT = "Change a file."
VERBS = [
    "--version", "--help", "ask Hello.", "continue long Hello.", f"continue long --yes {EDIT}",
    "diff long", "undo long", "redo long", "list", "show long", "show long --full",
    "search w200", "handoff long --on google", "fork long --id copy", "rename copy other",
    "rewind other --to 9", "archive other", "restore other", "export long --format markdown",
    "export long --format html", "export long --format json > ../long.json",
    "import ../long.json --id imported", "compact imported", "delete other --yes",
    "prune long --keep 1", "models anthropic", "tools", "permit -- ls", "trace", "doctor", "agents",
    "eval --list", "mcp", "skills", "memory init", "memory show", "key groq < ../key", "trust",
    "acp", "demo", "man", "install-man ../man", "completion bash",
]  # fmt: skip
SLASH_COMMANDS = [
    "/help", "/status", "/cost", "/limits", "/trace", "/tools", "/permissions", "/plan",
    "/providers", "/models anthropic", "/agents", "/key groq --forget", "/skills", "/memory show",
    "/prompt", "/prompt request", "/history", "/history full", "/copy", "/recall w200",
    "/export ../long.md", "/diff", "/undo", "/redo", "/handoff google", "/switch openai",
    "/model gpt-5-mini", "/sessions", "/fork 9", "/rename forked", "/rewind 5", "/resume long",
    "/compact", "/clear", "/new", "/project .", "/quit",
]  # fmt: skip
NOT_TIMED = {"native"}  # it hands the terminal to another program


class NoticeClient(SessionClient):
    """Prints only notices, which report a failed command, so that rendering is not timed."""

    can_ask = False

    def handle_event(self, event):
        if isinstance(event, Notice):
            print(f"Note: {event.text}", file=sys.stderr)


def respond(request):
    if EDIT in request.texts[-1] and not respond.edited:
        respond.edited = True
        return Reply(calls=[Call("bash", {"command": "echo changed >> d0/f0.py"})])
    return Reply("Done.")


def create_project(root, messages, files):
    project = root / "project"
    for number in range(files):
        (directory := project / f"d{number // 50}").mkdir(parents=True, exist_ok=True)
        (directory / f"f{number}.py").write_text(f"value = {number}\n" * 40)
    subprocess.run(["git", "init", "-q", project], check=True)
    subprocess.run(["git", "-C", project, "add", "."], check=True)
    generator = random.Random(1)
    with contextlib.closing(SessionStore(str(root / ".segue"))) as store:
        session = store.create_session(project=str(project), directory=str(project), name="long")
        with contextlib.closing(session):
            session.append(
                *(entry for n in range(messages // 4) for entry in generate_turn(generator, n))
            )
    (root / ".segue/config.toml").write_text('[defaults]\ntarget = "anthropic"\n')
    (root / "key").write_text(FakeProvider.key)
    return project


def get_cpu_ms(*usage_kinds):
    return 1000 * sum(sum(resource.getrusage(usage_kind)[:2]) for usage_kind in usage_kinds)


def measure_steps(messages, files):
    respond.edited = False
    with tempfile.TemporaryDirectory() as scratch, FakeProvider(respond, window=10**7) as provider:
        project = create_project(root := Path(scratch).resolve(), messages, files)
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(root), **provider.environment()}

        def run(line):
            process = subprocess.run(
                ["sh", "-c", line], cwd=project, env=environment, input=b"", capture_output=True
            )
            if process.returncode:
                sys.exit(f"{line} failed: {process.stderr.decode()}")
            return process

        for server in ("anthropic", "openai", "google"):  # a first run builds the cache of prices
            run(f"{SEGUE} ask --no-save --on {server} Hello.")
        times = {}
        for verb in VERBS:
            before = get_cpu_ms(resource.RUSAGE_CHILDREN)
            run(f"{SEGUE} {verb}")
            times[verb] = get_cpu_ms(resource.RUSAGE_CHILDREN) - before
        controller = shlex.join([sys.executable, os.path.abspath(__file__), "--slash-commands"])
        process = run(controller)
        sys.stderr.buffer.write(process.stderr)
        return times | json.loads(process.stdout)


async def run_slash_commands():
    typed = {line.split()[0][1:] for line in SLASH_COMMANDS}
    if (
        missing := {command.name for command in registry.list_builtin_commands()}
        - typed
        - NOT_TIMED
    ):
        sys.exit(f"Add to SLASH_COMMANDS: {missing}")
    controller, times = SessionController(AgentOptions(resume="long"), NoticeClient()), {}
    await controller.open_session()
    for line in SLASH_COMMANDS:
        before = get_cpu_ms(resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        await controller.run_command(line)
        times[line] = get_cpu_ms(resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN) - before
    await controller.close()
    print(json.dumps(times))


def main(messages=200, files=1000):
    small, large = measure_steps(messages, files), measure_steps(10 * messages, 10 * files)
    print("| Step | Small, ms | Ten times larger, ms | Ratio |\n|---|---:|---:|---:|")
    for step, first in small.items():
        print(f"| `{step}` | {first:.0f} | {large[step]:.0f} | {large[step] / max(first, 1):.1f} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["--slash-commands"]:
        asyncio.run(run_slash_commands())
    else:
        main(*map(int, sys.argv[1:]))
