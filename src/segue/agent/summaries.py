"""Summaries for compaction, requested on the session's cached prefix or from a transcript."""

import re
from collections.abc import Sequence

from segue.agent.structured_reply import ChargeCallback, StructuredReplyClient
from segue.backends.base import Backend
from segue.context import compaction
from segue.context.answer_schema import AnswerSchema
from segue.core.entries import Entry
from segue.core.errors import IncompleteReplyError, ProviderError, SchemaError
from segue.core.events import Frontend, Notice
from segue.core.messages import Usage
from segue.store.sessions import SessionLog

_PART_FRACTION = 0.4  # of the context window, for one part of the transcript
_MIN_PART_BYTES = 4096
_REFUSAL_PATTERN = (
    r"(?i)\W*(?:sorry|I(?:\Wm| am) (?:sorry|unable|not able)|I (?:can\W?(?:t|not)|won\Wt))\b"
)
_FAILURE_HINT = "The history is unchanged; set compaction.target to another model."


async def summarize_cached_prefix(
    client: StructuredReplyClient,
    backend: Backend,
    session: SessionLog,
    *,
    max_bytes: int,
    on_charge: ChargeCallback,
) -> str | None:
    """Request a summary of at most `max_bytes` by appending one instruction to `session`'s log.

    Returns None after a failure that `summarize_transcript` may avoid.
    """
    answer_schema = AnswerSchema(compaction.SUMMARY_SCHEMA)
    instruction = compaction.create_summary_instruction(answer_schema.instruction, max_bytes)
    try:
        answer = await client.request_on_cached_prefix(
            backend, session, instruction, answer_schema, on_charge
        )
    except (IncompleteReplyError, SchemaError):
        return None
    except ProviderError as error:
        if error.is_retryable or error.kind in ("quota", "auth"):
            raise  # any other request to this target would also fail
        return None
    return compaction.format_summary(answer, max_bytes)


async def summarize_transcript(
    client: StructuredReplyClient,
    backend: Backend,
    entries: Sequence[Entry],
    *,
    context_window: int,
    max_bytes: int,
    max_cost: float | None,
    on_charge: ChargeCallback,
    frontend: Frontend,
) -> str:
    """Return a summary of at most `max_bytes`, sending `entries` in parts within `context_window`.

    Raises `ProviderError` if a reply is incomplete, or if these requests alone cost `max_cost`.
    """
    total_cost = 0.0

    def record_charge(usage: Usage, cost_usd: float | None) -> None:
        nonlocal total_cost
        total_cost += cost_usd or 0
        on_charge(usage, cost_usd)

    summary = compaction.truncate_middle(compaction.get_previous_summary(entries), max_bytes)
    part_bytes = int(context_window * _PART_FRACTION) * 3
    remainder = memoryview(compaction.create_transcript(entries, part_bytes))
    while remainder:
        part = compaction.get_first_part(remainder, part_bytes)
        prompt = (
            f"<earlier_summary>\n{summary or '(none)'}\n</earlier_summary>\n\n"
            f"<transcript>\n{part.decode(errors='ignore')}\n</transcript>\n\n"
            f"Use at most {max_bytes // 8} words."
        )
        try:
            is_free = backend.target.is_local and not total_cost
            if max_cost is not None and total_cost >= max_cost and not is_free:
                raise IncompleteReplyError(str(backend.target), "max_cost")
            answer = await client.request_structured_reply(
                backend,
                compaction.SUMMARISER_SYSTEM,
                prompt,
                compaction.SUMMARY_SCHEMA,
                record_charge,
            )
            summary = compaction.format_summary(answer, max_bytes)
        except IncompleteReplyError as error:  # a partial summary must not replace the history
            raise ProviderError("rejected", f"{error} {_FAILURE_HINT}") from None
        except SchemaError as error:
            if re.match(_REFUSAL_PATTERN, error.answer[:200]):
                cause = f"{backend.target} declined to write a summary."
                raise ProviderError("rejected", f"{cause} {_FAILURE_HINT}") from None
            frontend.show_event(Notice(f"The summary is stored as plain text. {error}"))
            summary = compaction.truncate_middle(f"{summary}\n\n{error.answer}".strip(), max_bytes)
        except ProviderError as error:
            if error.kind != "overflow" or len(part) <= _MIN_PART_BYTES:
                raise
            part_bytes = len(part) // 2  # the window, or a limit in bytes, is smaller than assumed
            continue
        remainder = remainder[len(part) :]
    return summary
