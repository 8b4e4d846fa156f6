"""Commands that inspect, fork, rewind and compact the session history."""

from collections.abc import Iterator

from msgspec.structs import replace

from segue.commands.base import CommandContext, SlashCommand
from segue.commands.prompt import preserve_instructions
from segue.commands.user_input import parse_flag, parse_integer, select_value
from segue.core.entries import MessageEntry
from segue.core.errors import UsageError
from segue.core.messages import TextPart
from segue.core.text import format_count, truncate_to_line
from segue.formats import blocks
from segue.formats.text import render_blocks
from segue.store import operations
from segue.store.search import search_messages

# The index of the last message to retain, and the text of the prompt that follows it.
_BranchPoint = tuple[int, str]


async def _show_history(context: CommandContext, argument: str) -> None:
    session = context.agent.session
    should_show_full = parse_flag(argument, "full")
    context.print_output(blocks.format_session_header(session.info))
    context.print_output(
        *map("\n".join, render_blocks(session.store, session.info, is_full=should_show_full))
    )


async def _fork_session(context: CommandContext, argument: str) -> None:
    store, info = context.agent.session.store, context.agent.session.info
    if not context.agent.settings.defaults.auto_save:
        raise UsageError(
            f"Session '{info.name}' cannot be forked with auto_save = false. Use /rewind instead."
        )
    full_copy_option = ("Copy all of it", (info.messages, ""))
    title = "Fork before which prompt?"
    if branch_point := await _select_branch_point(context, argument, title, full_copy_option):
        last_index, next_prompt = branch_point
        fork_info = operations.fork_session(store, info, last_index)
        with preserve_instructions(context):
            await context.reopen_session(
                replace(context.new_session_options, resume=fork_info.name)
            )
        context.print_output(
            f"Now in '{fork_info.name}', a {fork_info.source}. Both work on the same files."
        )
        _restore_input(context, next_prompt)


async def _rewind_session(context: CommandContext, argument: str) -> None:
    title = "Rewind to before which prompt?"
    if branch_point := await _select_branch_point(context, argument, title):
        last_index, next_prompt = branch_point
        with preserve_instructions(context):
            removed_count = operations.rewind_session(context.agent.session, last_index)
        context.console.on_session_changed()
        message_count_text = format_count(removed_count, "message")
        context.print_output(
            f"Removed {message_count_text}. Files are unchanged; use /undo to revert them."
        )
        _restore_input(context, next_prompt)


async def _compact_session(context: CommandContext, _: str) -> None:
    if not await context.agent.compact_session():
        context.print_output("The session is too short to compact.")


async def _search_history(context: CommandContext, query: str) -> None:
    if not query:
        raise UsageError("/recall requires search terms: /recall WORDS.")
    store, info = context.agent.session.store, context.agent.session.info
    scope = "the compacted part of this session" if info.live_from else "this session"
    hits = search_messages(store, query, session_filter=info, excerpt_width=240)
    context.print_output("\n".join(map(str, hits)) or f"No matches in {scope}.")


async def _copy_message(context: CommandContext, argument: str) -> None:
    requested_index = parse_integer(argument, "a message number") if argument else None
    message_text = ""
    for index, message in _iter_messages(context):
        if index == requested_index or (requested_index is None and message.role == "assistant"):
            message_text = message.text or message_text
    if not message_text:
        raise UsageError(
            f"Message {requested_index} has no text."
            if argument
            else "The session has no assistant message to copy."
        )
    context.console.copy_text(message_text)
    context.print_output(f"Copied {format_count(len(message_text), 'character')}.")


async def _select_branch_point(
    context: CommandContext,
    argument: str,
    title: str,
    *leading_options: tuple[str, _BranchPoint],
) -> _BranchPoint | None:
    if not context.agent.session.info.messages:
        session_name = context.agent.session.info.name
        raise UsageError(f"Session '{session_name}' has no messages to fork or rewind.")
    if argument:
        return parse_integer(argument, "a message number"), ""
    prompts = [
        (
            f"[{index}] {truncate_to_line(_get_prompt_text(message))}",
            (index - 1, _get_prompt_text(message)),
        )
        for index, message in _iter_messages(context)
        if message.role == "user" and not message.steering
    ]
    return await select_value(context.console, title, [*leading_options, *reversed(prompts)])


def _iter_messages(context: CommandContext) -> Iterator[tuple[int, MessageEntry]]:
    session = context.agent.session
    for index, entry in session.store.read_numbered_entries(session.info):
        if isinstance(entry, MessageEntry) and entry.role != "tool":
            yield index, entry


def _get_prompt_text(prompt: MessageEntry) -> str:
    """Return the text of `prompt` without its attachments, which are re-read on resubmission."""
    return next((part.text for part in prompt.parts if isinstance(part, TextPart)), "")


def _restore_input(context: CommandContext, prompt: str) -> None:
    if prompt:
        context.console.set_input(prompt)


COMMANDS = (
    SlashCommand(
        "history", "[full]", "Show the messages, numbered", _show_history, is_read_only=True
    ),
    SlashCommand(
        "fork", "[N]", "Continue in a copy of this session, up to message N", _fork_session
    ),
    SlashCommand("rewind", "[N]", "Remove the messages after N", _rewind_session),
    SlashCommand("compact", "", "Replace the older messages by a summary", _compact_session),
    SlashCommand(
        "recall", "WORDS", "Search the compacted messages", _search_history, is_read_only=True
    ),
    SlashCommand(
        "copy", "[N]", "Copy the last answer, or message N", _copy_message, is_read_only=True
    ),
)
