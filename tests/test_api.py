import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

import segue
from segue.testing import Call, Fault, Reply

EXAMPLES = re.findall(
    r"```python\n(.*?)```",
    (Path(__file__).parents[1] / "docs/python-api.md").read_text(),
    re.DOTALL,
)
WRITE_CALL = Call("write_file", {"path": "a", "content": "x"})


def run_program(program, directory):
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_documented_example_switches_target_and_resumes(fake, workspace):
    fake.script(Reply("It parses.", "signed"), Reply("Yes."))

    answer, handoff, target = run_program(EXAMPLES[0], workspace).splitlines()

    assert answer.startswith("It parses.")
    assert "stays with anthropic" in handoff
    assert target.startswith("google:")


def test_documented_example_runs_tool_with_approval(fake, workspace):
    fake.script(
        Reply(calls=[Call("open_tickets", {"team": "core"}), WRITE_CALL]), Reply("One ticket.")
    )

    output = run_program(EXAMPLES[1], workspace)

    assert "core: the parser drops comments" in output
    assert output.endswith("One ticket.")
    assert "ask_user" not in fake.requests[0].tools
    assert len(EXAMPLES) == 2
    assert list(workspace.iterdir()) == []


async def approve_question(question):
    return True


@pytest.mark.parametrize(
    ("approve", "should_write_file"),
    [(None, False), (lambda q: "no", False), (approve_question, True)],
)
def test_approve_callback_approves_only_by_returning_true(
    fake, workspace, approve, should_write_file
):
    fake.script(Reply(calls=[WRITE_CALL]), Reply("Done."))

    async def run_session():
        async with segue.open_session(workspace, approve=approve) as session:
            await session.send("Write.")

    asyncio.run(run_session())

    assert (workspace / "a").exists() == should_write_file


def test_stream_raises_turn_error_after_earlier_stream_exited_early(fake, workspace):
    fake.script(Fault("silence", Reply("An answer with no end.")), Fault("quota"))

    async def run_session():
        async with segue.open_session(workspace) as session:
            async with session.stream("One") as events:
                async for event in events:
                    if isinstance(event, segue.TextDelta):
                        break
            async with session.stream("Two") as events:
                return [event async for event in events]

    with pytest.raises(segue.ProviderError) as exc_info:
        asyncio.run(run_session())
    assert exc_info.value.kind == "quota"


def test_importing_segue_loads_no_other_module(workspace):
    program = "import sys; old = {*sys.modules}; import segue; print(*sorted({*sys.modules} - old))"

    assert run_program(program, workspace).split() == ["segue", "segue.version"]


def test_approve_callback_exception_propagates_to_caller(fake, workspace):
    fake.script(Reply(calls=[WRITE_CALL]))

    async def run_session():
        async with segue.open_session(workspace, approve=lambda question: 1 / 0) as session:
            await session.send("Write.")

    with pytest.raises(ZeroDivisionError):
        asyncio.run(run_session())


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"fallback": "openai"}, "fallback.chain"), ({"allow_read_paths": [Path()]}, "is closed")],
)
def test_invalid_call_raises_usage_error(fake, workspace, settings, expected_message):
    async def run_session():
        async with segue.open_session(workspace, settings=settings) as session:
            pass
        await session.send("Late.")

    with pytest.raises(segue.UsageError, match=expected_message):
        asyncio.run(run_session())


@pytest.mark.parametrize(
    ("arguments", "prompt", "expected_message"),
    [
        ({"tools": ["bash"]}, "Hi", "`tools` must contain functions"),
        ({"approve": True}, "Hi", "`approve` must be a function"),
        ({}, None, "`prompt` must be a string"),
        ({}, " ", "`prompt` must be a string"),
    ],
)
def test_invalid_argument_error_names_the_parameter(
    fake, workspace, arguments, prompt, expected_message
):
    async def run_session():
        async with segue.open_session(workspace, **arguments) as session:
            await session.send(prompt)

    with pytest.raises(segue.UsageError, match=expected_message):
        asyncio.run(run_session())
