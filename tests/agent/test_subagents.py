import asyncio
import threading

import pytest

from segue.agent.factory import AgentOptions, ChildAgentFactory, open_agent
from segue.agent.project import open_project
from segue.agent.undo import undo_turn
from segue.core.events import Answer, Notice, ToolOutput, ToolStarted
from segue.core.messages import TextPart
from segue.testing import Call, Fault, Reply
from support.cli import run_prompts
from support.tools import ScriptedFrontend

WRITE_CALL = Call("write_file", {"path": "a", "content": "x"})


def create_task_call(prompt="Look around.", **arguments):
    return Call("task", {"prompt": prompt, **arguments})


def test_subagent_runs_in_a_separate_stored_session(fake, workspace, configure):
    configure("[subagents]\ntargets = ['google']")
    fake.script(
        Reply(calls=[create_task_call(target="google")], usage=(1, 1)),
        Reply("A report.", usage=(10, 1)),
        Reply("Done.", usage=(100, 1)),
    )

    result = run_prompts(workspace, "The parent's prompt.")

    _, child_request, final_request = fake.requests
    assert child_request.dialect == "google"
    assert "task" not in child_request.tools
    assert "parent's" not in str(child_request.texts)
    assert final_request.results == ["A report."]
    assert result.usage.input_tokens == 111
    with open_project(str(workspace)) as project:
        (parent_session,) = project.store.list_recent_sessions(None)
        assert [
            info.title
            for info in project.store.select_sessions("WHERE parent = ?", parent_session.key)
        ] == ["Look around."]


def test_parallel_subagents_run_concurrently(fake, workspace):
    barrier = threading.Barrier(2, timeout=20)

    def reply_as_child(request):
        barrier.wait()
        return Reply(f"About {request.texts[-1]}")

    fake.script(
        Reply(calls=[create_task_call("one"), create_task_call("two")]),
        reply_as_child,
        reply_as_child,
        Reply("Done."),
    )

    run_prompts(workspace, "Go")

    assert fake.requests[-1].results == ["About one", "About two"]


@pytest.mark.parametrize("call", [create_task_call(target="google"), create_task_call(edit=True)])
def test_target_and_edit_arguments_require_configuration(fake, workspace, call):
    fake.script(Reply(calls=[call]), Reply("Done."))

    run_prompts(workspace, "Go", flags={"yes": True})

    assert "user" in fake.requests[1].results[0]


@pytest.mark.parametrize(("can_edit", "flags"), [(False, {"yes": True}), (True, {"edit": False})])
def test_subagent_cannot_edit_unless_both_call_and_parent_allow_it(
    fake, workspace, configure, can_edit, flags
):
    configure("[subagents]\nedit = true")
    calls = [WRITE_CALL, Call("bash", {"command": "touch b"})]
    fake.script(
        Reply(calls=[create_task_call(edit=can_edit)]),
        Reply(calls=calls),
        Reply("Could not."),
        Reply("Done."),
    )

    run_prompts(workspace, "Go", flags=flags)

    assert len(fake.requests) == 4
    assert list(workspace.iterdir()) == []


def test_approved_subagent_edit_can_be_undone(fake, workspace, configure, segue):
    configure("[subagents]\nedit = true")
    fake.script(
        Reply(calls=[create_task_call(edit=True)]),
        Reply(calls=[WRITE_CALL]),
        Reply("Written."),
        Reply("Done."),
    )

    run_prompts(workspace, "Go", user=ScriptedFrontend(Answer("y")))

    assert (workspace / "a").exists()
    segue("undo")
    assert not (workspace / "a").exists()


def test_subagent_cost_counts_toward_the_parent_max_cost(fake, workspace, configure):
    configure("[deployments.expensive]\nserver = 'openai'\ninput_price = 1000\noutput_price = 0")
    list_reply = Reply(calls=[Call("list_dir")], usage=(1000, 1))
    fake.script(
        Reply(calls=[create_task_call()], usage=(1000, 1)), list_reply, list_reply, list_reply
    )

    result = run_prompts(
        workspace, "Go", on="expensive", flags={"max_cost": 3, "max_tool_calls": 2}
    )

    assert result.stop == "max_cost"
    assert result.cost_usd == 3
    assert len(fake.requests) == 3


def test_interrupting_the_parent_cancels_the_subagent(fake, workspace):
    async def run_session():
        loop = asyncio.get_running_loop()
        async with open_agent(AgentOptions(directory=str(workspace)), ScriptedFrontend()) as agent:
            fake.script(
                Reply(calls=[create_task_call()]),
                lambda r: loop.call_soon_threadsafe(agent.interrupt_turn) and Fault("silence"),
            )
            result = await agent.send([TextPart("Go")])
        await asyncio.sleep(0)
        return result, len(asyncio.all_tasks())

    result, task_count = asyncio.run(run_session())

    assert result.stop == "cancelled"
    assert task_count == 1


def test_subagent_tool_calls_count_toward_the_parent_max_tool_calls(fake, workspace):
    fake.script(
        Reply(calls=[create_task_call()]),
        Reply(calls=[Call("list_dir")]),
        Reply("A report."),
        Reply(calls=[WRITE_CALL]),
        Reply("Done."),
    )

    result = run_prompts(workspace, "Go", flags={"yes": True, "max_tool_calls": 2})

    assert result.stop == "max_tool_calls"
    assert not (workspace / "a").exists()


def test_subagent_cost_is_not_included_in_the_next_turn(fake, workspace):
    fake.script(Reply(calls=[create_task_call()]), Reply("A report."), Reply("Done."))
    fake.script(Reply("Again.", usage=(7, 1)))

    assert run_prompts(workspace, "Go", "Again").usage.input_tokens == 7


@pytest.fixture
def parallel_task_frontend(fake, workspace):
    """Return the frontend of a turn in which two concurrent subagents each read one file."""
    barrier = threading.Barrier(2, timeout=20)

    def reply_as_child(request):
        if request.results:
            return Reply("A report.")
        barrier.wait()
        return Reply(calls=[Call("read_file", {"path": request.texts[-1]})])

    task_calls = [create_task_call("one"), create_task_call("two")]
    fake.script(Reply(calls=task_calls), *[reply_as_child] * 4, Reply("Done."))
    run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend()))
    return frontend


def test_output_of_parallel_subagents_carries_the_id_of_its_task_call(parallel_task_frontend):
    call_ids = {call.summary: call.id for call in parallel_task_frontend.get_events(ToolStarted)}

    outputs = {event.id: event.text for event in parallel_task_frontend.get_events(ToolOutput)}

    assert outputs == {call_ids["one"]: "read_file one\n", call_ids["two"]: "read_file two\n"}


def test_output_of_a_subagent_carries_its_session_key(parallel_task_frontend, workspace):
    with open_project(str(workspace)) as project:
        child_sessions = project.store.select_sessions(
            "WHERE parent = ?", project.find_session(None).key
        )
        expected = {info.key: f"read_file {info.title}\n" for info in child_sessions}

    outputs = parallel_task_frontend.get_events(ToolOutput)

    assert {event.agent_id: event.text for event in outputs} == expected


def test_approval_prompt_of_a_subagent_carries_the_call_and_agent_ids(fake, workspace, configure):
    configure("[subagents]\nedit = true")
    fake.script(Reply(calls=[create_task_call(edit=True)]), Reply(calls=[WRITE_CALL]))
    fake.script(Reply("Written."), Reply("Done."))

    run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend(Answer("y"))))

    (question,) = frontend.questions
    (task_call,) = frontend.get_events(ToolStarted)
    (output,) = frontend.get_events(ToolOutput)
    assert question.call_id == task_call.id
    assert question.agent_id == output.agent_id != ""


def test_approval_prompt_of_a_subagent_names_its_task(fake, workspace, configure):
    configure("[subagents]\nedit = true")
    task_call = Call("task", {"prompt": "Write the report", "edit": True})
    fake.script(Reply(calls=[task_call]), Reply(calls=[WRITE_CALL]), Reply("Written."), Reply("OK"))

    run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend(Answer("y"))))

    (question,) = frontend.questions
    assert question.title.startswith("Allow write_file")
    assert question.title.endswith("[subagent: Write the report]")
    assert question.short_title.endswith("[subagent: Write the report]")


def test_notice_of_a_subagent_carries_its_agent_id(fake, workspace):
    fake.script(Reply(calls=[create_task_call()]), Reply(f"It is {fake.key}."), Reply("Done."))

    run_prompts(workspace, "Go", user=(frontend := ScriptedFrontend()))

    (notice,) = frontend.get_events(Notice)
    assert notice.agent_id


@pytest.fixture
def child_directory(tmp_path):
    (directory := tmp_path.resolve() / "worktree").mkdir()
    return directory


@pytest.fixture
def run_child(workspace, child_directory):
    """Return a function that runs `scenario(parent, child)` after a turn in `child_directory`."""

    def run_child_turn(scenario=None, **flags):
        async def run_session():
            options = AgentOptions(directory=str(workspace), flags={"yes": True} | flags)
            async with open_agent(options, ScriptedFrontend()) as parent:
                factory = ChildAgentFactory.from_agent(parent)
                async with factory.open_child(
                    directory=str(child_directory), can_edit=True
                ) as child:
                    result = await child.send([TextPart("Go")])
                    return await scenario(parent, child) if scenario else result

        return asyncio.run(run_session())

    return run_child_turn


def test_child_in_another_directory_edits_that_directory(
    fake, workspace, child_directory, run_child
):
    fake.script(Reply(calls=[WRITE_CALL]), Reply("Done."))

    assert run_child().stop == "end"

    assert (child_directory / "a").read_text() == "x"
    assert list(workspace.iterdir()) == []


def test_child_in_another_directory_runs_commands_there(fake, child_directory, run_child):
    fake.script(Reply(calls=[Call("bash", {"command": "pwd"})]), Reply("Done."))

    run_child(sandbox=False)

    assert str(child_directory) in fake.requests[-1].results[0]


def test_child_in_another_directory_cannot_edit_the_parent_directory(fake, workspace, run_child):
    call = Call("write_file", {"path": str(workspace / "a"), "content": "x"})
    fake.script(Reply(calls=[call]), Reply("Denied."))

    run_child()

    assert "outside" in fake.requests[-1].results[0]
    assert list(workspace.iterdir()) == []


def test_parent_deny_rule_applies_in_the_child_directory(
    fake, configure, child_directory, run_child
):
    configure("[permissions]\ndeny = ['write_file(a)']")
    fake.script(Reply(calls=[WRITE_CALL]), Reply("Denied."))

    run_child()

    assert list(child_directory.iterdir()) == []


def test_edit_of_a_child_in_another_directory_is_undone_through_its_session(
    fake, child_directory, run_child
):
    async def undo_child_turn(parent, child):
        assert (child_directory / "a").exists()
        await undo_turn(child.session)

    fake.script(Reply(calls=[WRITE_CALL]), Reply("Done."))

    run_child(undo_child_turn)

    assert list(child_directory.iterdir()) == []


def test_child_in_another_directory_reserves_tool_calls_from_the_parent_budget(fake, run_child):
    async def count_remaining_calls(parent, child):
        return parent.budget.reserve_tool_calls(5)

    fake.script(Reply(calls=[WRITE_CALL, Call("list_dir")]), Reply("Done."))

    assert run_child(count_remaining_calls, max_tool_calls=5) == 3


def test_cost_of_a_child_in_another_directory_exhausts_the_parent_max_cost(
    fake, configure, run_child
):
    async def run_parent_turn(parent, child):
        return await parent.send([TextPart("Go")])

    configure(
        "[defaults]\ntarget = 'expensive'\n"
        "[deployments.expensive]\nserver = 'openai'\ninput_price = 1000\noutput_price = 0"
    )
    fake.script(Reply("Done.", usage=(1000, 1)))

    assert run_child(run_parent_turn, max_cost=1).stop == "max_cost"
    assert len(fake.requests) == 1
