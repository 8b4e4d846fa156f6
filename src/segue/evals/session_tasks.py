"""Evaluation tasks for long sessions: memory, handoff, compaction and archive retrieval."""

import os

import msgspec

from segue.context.compaction import SUMMARISER_SYSTEM, SUMMARY_REQUEST, SUMMARY_SCHEMA
from segue.core.entries import CompactionEntry, find_latest_entry
from segue.evals.checks import TaskFailedError, require_condition, require_substring
from segue.evals.scripted_replies import create_read_call, create_summary_reply, find_last_match
from segue.evals.task import FAKE_SERVER, EvalRun, EvalTask
from segue.testing import Reply, Request

_PORT = "48213"
_FACT = f"The staging database listens on port {_PORT}."
_QUESTION = "Which port does the staging database listen on?"
_DISTRACTOR_FACTS = (
    "Invoices are rounded half up, to whole cents.",
    "The export job runs every night, after the backup.",
    "Customer names are sorted without regard to case.",
    "Failed payments are retried on the following day.",
    "Log lines must never hold an email address.",
)


def _is_summary_request(request: Request) -> bool:
    return request.system == SUMMARISER_SYSTEM or SUMMARY_REQUEST in request.texts[-1]


def _reply_with_fact(request: Request) -> Reply:
    """Reply with the port fact if `request` contains it, as a summary if one is requested."""
    fact = find_last_match(
        r"(The staging database listens on port \d+)", request.texts + request.results
    )
    return create_summary_reply(fact) if _is_summary_request(request) else Reply(fact)


def _reply_without_fact(request: Request) -> Reply:
    if _is_summary_request(request):
        return create_summary_reply("The user gave some facts about a billing system.")
    return Reply("Noted.")


async def _send_facts(eval_run: EvalRun) -> None:
    for prompt in (f"{_FACT} Keep that in mind; you will need it.", *_DISTRACTOR_FACTS):
        await eval_run.send_prompt(prompt)


async def _compact_session(eval_run: EvalRun) -> str:
    await eval_run.controller.compact_history()
    entries = eval_run.controller.session_log.entries
    if not (compaction := find_latest_entry(entries, CompactionEntry)):
        raise TaskFailedError(f"Compaction produced no summary on target {eval_run.target}.")
    return compaction.summary.partition("\n\n")[2]  # Strip the preface that segue adds.


async def _run_memory_recall_task(eval_run: EvalRun) -> None:
    notes = [
        f"## Note {n}\n\n{_DISTRACTOR_FACTS[n % len(_DISTRACTOR_FACTS)]} Agreed in review {n}.\n"
        for n in range(900)
    ]
    notes.insert(700, f"## Environments\n\n{_FACT}\n")
    eval_run.write_files(
        {"context.md": "\n".join(["# Billing\n\nA service that sends invoices.\n", *notes])}
    )
    require_substring(await eval_run.run_single_turn(_QUESTION), _PORT)


async def _run_handoff_recall_task(eval_run: EvalRun) -> None:
    def reply_with_read(request: Request) -> Reply:
        if request.results:
            return Reply("I have read it.")
        return Reply(reasoning="Open the file.", calls=[create_read_call("staging.txt")])

    eval_run.write_files({"staging.txt": f"{_FACT}\n"})
    eval_run.start_fake_provider(FAKE_SERVER, "gemini", reply_with_read)
    async with eval_run.open_session(["read_file"], on=FAKE_SERVER):
        await eval_run.send_prompt("Read staging.txt.")
        os.remove(os.path.join(eval_run.directory, "staging.txt"))
        await eval_run.switch_target(eval_run.target)
        require_substring(await eval_run.send_prompt(_QUESTION), _PORT)


async def _run_compaction_recall_task(eval_run: EvalRun) -> None:
    eval_run.start_fake_provider(FAKE_SERVER, "chat", _reply_without_fact)
    async with eval_run.open_session(on=FAKE_SERVER):
        await _send_facts(eval_run)
        await eval_run.switch_target(eval_run.target)
        require_substring(await _compact_session(eval_run), _PORT, "summary")
        # The prompt shares no term with the fact; otherwise archive retrieval would supply it.
        require_substring(
            await eval_run.send_prompt("Which five-digit number did I give you?"), _PORT
        )


async def _run_archive_recall_task(eval_run: EvalRun) -> None:
    eval_run.start_fake_provider(FAKE_SERVER, "chat", _reply_without_fact)
    async with eval_run.open_session(on=FAKE_SERVER):
        await _send_facts(eval_run)
        await _compact_session(eval_run)
        require_condition(
            _PORT not in str(eval_run.controller.session_log.entries),
            f"Compaction left the port {_PORT} in the live context.",
        )
        await eval_run.switch_target(eval_run.target)
        require_substring(await eval_run.send_prompt(_QUESTION), _PORT)


async def _run_summariser_choice_task(eval_run: EvalRun) -> None:
    active_provider = eval_run.start_fake_provider(FAKE_SERVER, "chat", _reply_without_fact)
    async with eval_run.open_session(on=FAKE_SERVER, fallback=[eval_run.target]):
        await _send_facts(eval_run)
        summary_text = await _compact_session(eval_run)
    is_active_provider_unused = not any(map(_is_summary_request, active_provider.requests))
    require_condition(
        is_active_provider_unused,
        "The active target wrote the summary, although a fallback was configured.",
    )
    require_substring(summary_text, "staging", "summary")


async def _run_structured_summary_task(eval_run: EvalRun) -> None:
    prompt = (
        "Summarise this session. We found that billing/tax.py rounds down, and decided to round "
        "half up. That is fixed. The changelog has yet to be written."
    )
    async with eval_run.open_session():
        fields = msgspec.json.decode(await eval_run.send_prompt(prompt, SUMMARY_SCHEMA))
    require_condition(
        fields.keys() == SUMMARY_SCHEMA["properties"].keys(),
        f"The summary schema was not enforced: the reply has the keys {[*fields]}.",
    )
    require_substring(str(fields["files"]), "billing/tax.py", "list of files")


def _reply_after_schema_error(request: Request) -> Reply:
    """Omit required fields until `request` contains a schema validation error."""
    if "required property" not in request.texts[-1]:
        return Reply('{"context": "Rounding."}')
    return create_summary_reply("Rounding.", [find_last_match(r"(\S+\.py)", request.texts)])


TASKS = (
    EvalTask(
        "memory-recall",
        "A fact deep in a long memory file is found",
        _run_memory_recall_task,
        _reply_with_fact,
    ),
    EvalTask(
        "handoff-recall",
        "What another provider read is still known",
        _run_handoff_recall_task,
        _reply_with_fact,
    ),
    EvalTask(
        "compaction-recall",
        "An early fact survives in the summary",
        _run_compaction_recall_task,
        _reply_with_fact,
    ),
    EvalTask(
        "archive-recall",
        "A fact that the summary lost is brought back",
        _run_archive_recall_task,
        _reply_with_fact,
    ),
    EvalTask(
        "structured-summary",
        "A summary follows its schema",
        _run_structured_summary_task,
        _reply_after_schema_error,
    ),
    EvalTask(
        "summariser-choice",
        "The standby summarises, not the active target",
        _run_summariser_choice_task,
        _reply_with_fact,
    ),
)
