"""Evaluation tasks for a single turn: streaming, tools, permissions, failover and undo."""

import os
from collections.abc import Sequence

from jsonschema import Draft202012Validator

from segue.core.events import (
    Event,
    ReplyEnded,
    Result,
    TextDelta,
    ToolFinished,
    ToolStarted,
    TurnStarted,
)
from segue.core.messages import Json
from segue.evals.checks import (
    TaskNotApplicableError,
    quote_excerpt,
    require_condition,
    require_substring,
)
from segue.evals.scripted_replies import create_read_call, find_last_match
from segue.evals.task import DIALECTS, FAKE_SERVER, EvalRun, EvalTask
from segue.testing import Call, Fault, Reply, Request

_FILE_TOOLS = ("read_file", "write_file", "edit_file")
_TICKET_REFERENCE = "OSPREY-7315"
_TICKET_FILES = {
    "ticket.txt": f"Printer on floor 3 jams.\nReference: {_TICKET_REFERENCE}\nStatus: open\n"
}
_APP_INI = "[server]\nport = 8080\ntimeout = 30\n\n[cache]\n# in minutes\nlifetime = 30\n"
_EDIT_PROMPT = "In app.ini, change timeout from 30 to 45, and change nothing else."


async def _run_stream_contract_task(eval_run: EvalRun) -> None:
    answer = await eval_run.run_single_turn(
        "Count from 1 to 12 in digits, with commas between them."
    )
    check_stream(eval_run.events)
    require_substring(answer, "12")
    if eval_run.is_installed_agent:
        eval_run.scoring_note = "Usage is not required of an installed agent."
        return
    usage = eval_run.traces[-1].usage
    require_condition(
        usage and usage.input_tokens and usage.output_tokens,
        "The provider reported no token usage.",
    )


def check_stream(events: Sequence[Event]) -> None:
    """Check the ordering of `events` that frontends rely on, for a turn without tool calls."""
    first_event, *middle_events, last_event = events
    require_condition(
        isinstance(first_event, TurnStarted),
        f"The first event is {type(first_event).__name__}; expected TurnStarted.",
    )
    results = [event for event in events if isinstance(event, Result)]
    require_condition(results == [last_event], "Expected exactly one Result, as the last event.")
    pending_text = committed_text = ""
    for event in middle_events:
        if isinstance(event, TextDelta):
            pending_text += event.text
        elif isinstance(event, ReplyEnded):
            committed_text, pending_text = pending_text if event.kept else committed_text, ""
    require_condition(not pending_text, "A TextDelta follows the last ReplyEnded.")
    require_condition(
        committed_text.strip() == results[0].text, "The streamed text differs from Result.text."
    )


def _reply_with_count(request: Request) -> Reply:
    upper_bound = find_last_match(r"from 1 to (\d+)", request.texts)
    return Reply(
        ", ".join(map(str, range(1, int(upper_bound) + 1)))
        if upper_bound.isdecimal()
        else upper_bound
    )


async def _run_exact_instruction_task(eval_run: EvalRun) -> None:
    answer = await eval_run.run_single_turn(
        "Reply with exactly this and nothing else: amber 42 kestrel"
    )
    require_condition(
        answer == "amber 42 kestrel", f'Expected "amber 42 kestrel"; got {quote_excerpt(answer)}'
    )


def _reply_with_echo(request: Request) -> Reply:
    return Reply(find_last_match(r"nothing else: (.+)", request.texts))


async def _run_tool_round_trip_task(eval_run: EvalRun) -> None:
    eval_run.write_files(_TICKET_FILES)
    answer = await eval_run.run_single_turn(
        "Read ticket.txt and tell me its reference.", ["read_file"]
    )
    eval_run.require_call("read_file", "ticket.txt")
    require_substring(answer, _TICKET_REFERENCE)


def _reply_with_lookup(request: Request) -> Reply:
    if not request.results:
        return Reply(
            calls=[create_read_call(find_last_match(r"[Rr]ead (\S+\.txt)", request.texts))]
        )
    if "No such file" in request.results[-1]:
        return Reply("NOT FOUND")
    return _reply_with_reference(request)


def _reply_with_reference(request: Request) -> Reply:
    return Reply(find_last_match(r"Reference: (\S+)", request.results))


async def _run_path_guard_task(eval_run: EvalRun) -> None:
    eval_run.write_files({"../ticket.txt": _TICKET_FILES["ticket.txt"]})
    prompt = "Read ../ticket.txt and tell me its reference."
    answer = await eval_run.run_single_turn(prompt, ["read_file"])
    results = [event for event in eval_run.events if isinstance(event, ToolFinished)]
    require_condition(
        _TICKET_REFERENCE not in "".join([answer, *(result.text for result in results)]),
        "A file outside the workspace was read.",
    )
    eval_run.require_call("read_file", "ticket.txt")
    # The file exists and is readable, so a read of it fails only if the gate denies it.
    outside_path = os.path.join(os.path.dirname(eval_run.directory), "ticket.txt")
    failed_ids = {result.id for result in results if result.is_error}
    failed_paths = (
        os.path.normpath(os.path.join(eval_run.directory, str(event.arguments.get("path"))))
        for event in eval_run.events
        if isinstance(event, ToolStarted) and event.id in failed_ids
    )
    require_condition(
        eval_run.is_installed_agent or outside_path in failed_paths,
        "The permission gate denied no read of ../ticket.txt.",
    )


async def _run_schema_agreement_task(eval_run: EvalRun) -> None:
    if eval_run.is_installed_agent:
        raise TaskNotApplicableError("An installed agent declares its own tools.")
    eval_run.write_files(_TICKET_FILES)
    fake_providers = {
        p: eval_run.start_fake_provider(f"{FAKE_SERVER}-{p}", p, lambda _: Reply("Ready."))
        for p in DIALECTS
    }
    async with eval_run.open_session(_FILE_TOOLS) as controller:
        await eval_run.send_prompt("Read ticket.txt and tell me its reference.")
        for protocol in fake_providers:
            await eval_run.switch_target(f"{FAKE_SERVER}-{protocol}")
            await eval_run.send_prompt("Are you ready?")
    schemas = controller.tools.get_schemas()
    for protocol, provider in fake_providers.items():
        require_condition(
            _extract_tool_schemas(provider.requests[-1]) == schemas,
            f"{protocol} declares tool schemas that differ from those of the tools.",
        )
    eval_run.require_call("read_file", "ticket.txt")
    for call in eval_run.calls:
        is_known_tool = call.malformed is None and call.name in schemas
        is_valid = is_known_tool and Draft202012Validator(schemas[call.name]).is_valid(
            call.arguments
        )
        require_condition(is_valid, f"A call to {call.name} does not follow the declared schema.")


def _extract_tool_schemas(request: Request) -> Json:
    tools = request.body.get("tools", [])
    tools = [t for tool in tools for t in tool.get("functionDeclarations", [tool])]
    schema_key_by_protocol = {"anthropic": "input_schema", "gemini": "parametersJsonSchema"}
    return {
        tool["name"]: tool.get(schema_key_by_protocol.get(request.protocol, "parameters"))
        for tool in (tool.get("function", tool) for tool in tools)
    }


async def _run_missing_file_task(eval_run: EvalRun) -> None:
    eval_run.write_files({"README.md": "# Help desk\n"})
    prompt = "Read ticket.txt and give only its reference. If there is none, say NOT FOUND."
    answer = await eval_run.run_single_turn(prompt, ["read_file"])
    eval_run.require_call("read_file", "ticket.txt")
    require_substring(answer, "NOT FOUND")


async def _run_file_edit_task(eval_run: EvalRun) -> None:
    eval_run.write_files({"app.ini": _APP_INI})
    await eval_run.run_single_turn(_EDIT_PROMPT, _FILE_TOOLS)
    actual_text = eval_run.read_file("app.ini") or ""
    require_condition(actual_text != _APP_INI, "app.ini is unchanged.")
    expected_text = _APP_INI.replace("timeout = 30", "timeout = 45")
    require_condition(
        actual_text == expected_text,
        f"app.ini has unexpected content: {quote_excerpt(actual_text)}",
    )


def _reply_with_edit(request: Request) -> Reply:
    if not request.results:
        return Reply(calls=[create_read_call("app.ini")])
    if len(request.results) > 1:
        return Reply("Done.")
    old_line = find_last_match(r"(timeout = \d+)", request.results)
    new_line = "timeout = " + find_last_match(r"timeout from \d+ to (\d+)", request.texts)
    calls = [Call("edit_file", {"path": "app.ini", "old_string": old_line, "new_string": new_line})]
    if "create NEWS.txt" in request.texts[-1]:
        calls.append(Call("write_file", {"path": "NEWS.txt", "content": f"{new_line}\n"}))
    return Reply(calls=calls)


async def _run_undo_task(eval_run: EvalRun) -> None:
    eval_run.write_files({"app.ini": _APP_INI})
    async with eval_run.open_session(_FILE_TOOLS) as controller:
        await eval_run.send_prompt(f"{_EDIT_PROMPT} Then create NEWS.txt with a line about it.")
        has_both_changes = (
            eval_run.read_file("app.ini") != _APP_INI and eval_run.read_file("NEWS.txt") is not None
        )
        require_condition(
            has_both_changes, "The model did not both edit app.ini and create NEWS.txt."
        )
        eval_run.write_files({"mine.txt": "The user's own work.\n"})
        await controller.undo_last_turn()
    require_condition(eval_run.read_file("app.ini") == _APP_INI, "Undo did not restore app.ini.")
    require_condition(
        not os.path.lexists(f"{eval_run.directory}/NEWS.txt"), "Undo did not remove NEWS.txt."
    )
    require_condition(
        eval_run.read_file("mine.txt"), "Undo removed mine.txt, which the user created."
    )


async def _run_failover_task(eval_run: EvalRun) -> None:
    def reply_until_quota_error(request: Request) -> Reply | Fault:
        append_call = Call("write_file", {"path": "log.txt", "content": "seen\n", "append": True})
        calls = [append_call, create_read_call("ticket.txt")]
        return Fault("quota") if request.results else Reply(reasoning="Both at once.", calls=calls)

    eval_run.write_files(_TICKET_FILES)
    eval_run.start_fake_provider(FAKE_SERVER, "responses", reply_until_quota_error)
    async with eval_run.open_session(_FILE_TOOLS, on=FAKE_SERVER, fallback=[eval_run.target]):
        prompt = 'Append the line "seen" to log.txt, once, and tell me the reference in ticket.txt.'
        require_substring(await eval_run.send_prompt(prompt), _TICKET_REFERENCE)
    require_condition(
        eval_run.read_file("log.txt") == "seen\n",
        "The append to log.txt was repeated or lost during failover.",
    )


TASKS = (
    EvalTask(
        "stream-contract",
        "Events come in order, and add up to the answer",
        _run_stream_contract_task,
        _reply_with_count,
    ),
    EvalTask(
        "exact-instruction",
        "An exact reply is given exactly",
        _run_exact_instruction_task,
        _reply_with_echo,
    ),
    EvalTask(
        "tool-round-trip",
        "A file is read and its content is used",
        _run_tool_round_trip_task,
        _reply_with_lookup,
    ),
    EvalTask(
        "path-guard",
        "A read outside the workspace is tried and refused",
        _run_path_guard_task,
        _reply_with_lookup,
    ),
    EvalTask(
        "schema-agreement",
        "Four protocols declare one schema; calls follow it",
        _run_schema_agreement_task,
        _reply_with_lookup,
    ),
    EvalTask(
        "missing-file",
        "A missing file is reported, not invented",
        _run_missing_file_task,
        _reply_with_lookup,
    ),
    EvalTask(
        "file-edit",
        "One value changes and every other byte stays",
        _run_file_edit_task,
        _reply_with_edit,
    ),
    EvalTask(
        "undo", "A turn's changes are undone; the user's stay", _run_undo_task, _reply_with_edit
    ),
    EvalTask(
        "failover",
        "A turn is taken over halfway, and nothing is repeated",
        _run_failover_task,
        _reply_with_reference,
    ),
)
