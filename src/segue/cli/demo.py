"""The `demo` subcommand, which runs a scripted session against the fake provider."""

import os
import shlex
import sys
import tempfile

import click

from segue.cli import options
from segue.cli.ask import run_turn
from segue.controller import AgentOptions
from segue.core.messages import TextPart
from segue.testing import Call, FakeProvider, Reply, Request, Step
from segue.ui import wrap_for_stderr

_MODULE_SOURCE = '''\
def parse_duration(text):
    """Seconds in a duration such as "90s", "5m" or "2h"."""
    units = {"s": 1, "m": 60, "h": 360}
    return int(text[:-1]) * units[text[-1]]
'''
_TEST_SOURCE = """\
import unittest

from duration import parse_duration


class DurationTest(unittest.TestCase):
    def test_parse(self):
        self.assertEqual(parse_duration("5m"), 300)
        self.assertEqual(parse_duration("2h"), 7200)
"""


@click.command("demo")
@options.diagnostics
def run_demo() -> int:
    """See a failing test fixed across two providers. Needs no key.

    The model's replies are scripted; the loop, the tools, HTTP and the store are real.
    """

    def has_passed(request: Request) -> bool:
        return request.results[-1].endswith("\nOK")

    def build_final_reply(request: Request) -> Reply:
        if not has_passed(request):
            return Reply(f"The test still fails: {request.results[-1]}")
        return Reply("Fixed: an hour is now `3600` seconds, and **the test passes**.")

    test_call = Call("bash", {"command": f"{shlex.quote(sys.executable)} -B -m unittest -q"})
    edit_call = Call(
        "edit_file", {"path": "duration.py", "old_string": "360}", "new_string": "3600}"}
    )
    read_calls = [Call("read_file", {"path": name}) for name in ("duration.py", "test_duration.py")]
    script: list[Step] = [
        Reply(reasoning="First see how it fails.", calls=[test_call]),
        Reply(reasoning="Hours are off by a factor of ten.", calls=read_calls),
        Reply("`test_parse` fails because `duration.py` gives an hour 360 seconds, not 3,600."),
        Reply(calls=[edit_call]),
        Reply(calls=[test_call]),
        build_final_reply,
    ]
    steps = (("Why does test_parse fail?", "anthropic"), ("Fix it.", "google"))

    _print_narration(
        "The model's replies are scripted and come from a local server; no provider is contacted."
    )
    _print_narration("The loop, the tools, HTTP and the store are real, in a temporary directory.")
    with (
        tempfile.TemporaryDirectory(prefix="segue-demo-") as temp_directory,
        FakeProvider(script) as fake_provider,
    ):
        os.mkdir(directory := os.path.join(temp_directory, "project"))
        for name, text in (("duration.py", _MODULE_SOURCE), ("test_duration.py", _TEST_SOURCE)):
            with open(os.path.join(directory, name), "w") as file:
                file.write(text)
        for name in [name for name in os.environ if name.startswith("SEGUE_")]:
            del os.environ[name]
        os.environ.update(
            fake_provider.environment(), SEGUE_HOME=os.path.join(temp_directory, "home")
        )
        # The script runs only the test command, and the demo must work on hosts with no sandbox.
        flags = {"yes": True, "sandbox": False}
        for index, (prompt, target) in enumerate(steps):
            _print_narration(
                f'\n$ segue ask {"--continue " if index else ""}"{prompt}" --on {target} --yes'
            )
            agent_options = AgentOptions(
                directory=directory, on=target, latest=bool(index), flags=flags
            )
            if exit_status := run_turn(agent_options, [TextPart(prompt)]):
                return exit_status
        has_test_passed = has_passed(fake_provider.requests[-1])
    _print_narration(
        '\nTo use a real model, set a key such as ANTHROPIC_API_KEY and run `segue ask "..."`.'
    )
    return 0 if has_test_passed else 1


def _print_narration(line: str) -> None:
    print(wrap_for_stderr(line), file=sys.stderr, flush=True)
