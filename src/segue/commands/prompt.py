"""The /prompt command: inspect the model's context and set session instructions."""

import contextlib
import os
import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from segue.agent.agent import Agent
from segue.commands.base import CommandContext, Completion, SlashCommand
from segue.core.entries import (
    CompactionEntry,
    ContextEntry,
    MessageEntry,
    SetupEntry,
    find_latest_entry,
    get_persistent_context,
)
from segue.core.errors import UsageError
from segue.core.events import MarkdownOutput
from segue.core.messages import TextPart
from segue.core.text import format_count
from segue.host.files import open_regular_file, write_atomically
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory, get_segue_home
from segue.providers.codecs import create_codec
from segue.providers.projection import Projection
from segue.providers.tool_selection import select_tools

NEXT_PROMPT_PLACEHOLDER = "(your next prompt)"

# These two strings are compared with stored entries, so they must not change.
_TOPIC = "instructions from the user"
_WITHDRAWAL_TEXT = "The user has withdrawn the earlier instructions of this topic."
_USAGE = "[set TEXT | save | reset | request]"


@contextlib.contextmanager
def preserve_instructions(context: CommandContext) -> Iterator[None]:
    """Reapply the instructions of `context.agent` if the block rewinds or replaces its log."""
    previous_instructions = _get_session_instructions(context.agent)
    yield
    if previous_instructions != _get_session_instructions(context.agent):
        context.agent.add_context(
            _TOPIC, previous_instructions or _WITHDRAWAL_TEXT, is_persistent=True
        )


async def _manage_prompt(context: CommandContext, argument: str) -> None:
    agent = context.agent
    action, *operands = argument.split(maxsplit=1) or [""]
    match action.lower(), operands:
        case "", []:
            context.print_output(_format_overview(agent))
        case "request", []:
            context.print_output(MarkdownOutput(f"```json\n{_format_next_request(agent)}\n```"))
        case "set", [instructions]:
            agent.add_context(_TOPIC, instructions, is_persistent=True)
            context.print_output(
                "The instructions apply to this session. /prompt save applies them to all."
            )
        case "save" | "reset", [] if not _get_session_instructions(agent):
            raise UsageError(
                f"Session '{agent.session.info.name}' has no persistent instructions. "
                "Set them with /prompt set TEXT."
            )
        case "save", []:
            path = _save_instructions(_get_session_instructions(agent))
            context.print_output(f"Saved the instructions to {path}, which every session reads.")
        case "reset", []:
            agent.add_context(_TOPIC, _WITHDRAWAL_TEXT, is_persistent=True)
            context.print_output(
                "Withdrew this session's instructions. Files such as AGENTS.md still apply."
            )
        case _:
            raise UsageError(f"Invalid arguments {argument!r}. Usage: /prompt {_USAGE}.")
    if action.lower() in ("", "request") and not find_latest_entry(
        agent.session.entries, SetupEntry
    ):
        context.print_output(
            "The first prompt adds the date, the directory and any instruction files."
        )


def _get_session_instructions(agent: Agent) -> str:
    entry = get_persistent_context(agent.session.entries).get(_TOPIC)
    return entry.text if entry and entry.text != _WITHDRAWAL_TEXT else ""


def _build_setup(agent: Agent) -> SetupEntry:
    setup = find_latest_entry(agent.session.entries, SetupEntry)
    system_prompt = setup.system if setup else agent.profile.system_prompt
    tools = agent.executor.get_declared_specs(setup.tools if setup else None)
    return SetupEntry(system_prompt, select_tools(tools, agent.target.model))


def _format_overview(agent: Agent) -> str:
    entries, setup = agent.session.entries, _build_setup(agent)
    if agent.target.server.is_agent:
        sections = [f"{agent.target.origin.server} has its own system prompt and tools."]
    else:
        tool_names = ", ".join(tool.name for tool in setup.tools) or "none"
        sections = [f"[system prompt]\n{setup.system}", f"[tools]\n{tool_names}"]
    for entry in entries:
        if isinstance(entry, ContextEntry):
            sections.append(f"[{entry.topic}]\n{entry.text}")
        elif isinstance(entry, CompactionEntry):
            sections.append(f"[summary]\n{entry.summary}")
    message_count = sum(
        isinstance(entry, MessageEntry) and entry.role != "tool" for entry in entries
    )
    footer = (
        f"And {format_count(message_count, 'message')}. /prompt request shows the whole request."
    )
    return "\n\n".join([*sections, footer])


def _format_next_request(agent: Agent) -> str:
    """Return the JSON body of the next request of `agent`, with long base64 strings truncated."""
    if (target := agent.target).server.is_agent:
        raise UsageError(
            f"/prompt request is unavailable: the installed agent {target.origin.server} "
            "builds its own requests."
        )
    codec = create_codec(target)
    entries = [
        *agent.session.entries,
        _build_setup(agent),
        MessageEntry("user", (TextPart(NEXT_PROMPT_PLACEHOLDER),)),
    ]
    view = Projection(entries, target, codec.history_constraints).build_view()
    body = codec.build_request(replace(view, cache_key=agent.session.info.key)).body or b""
    text = msgspec.json.format(body).decode()
    return re.sub(r"[A-Za-z0-9+/=]+", lambda match: _truncate_base64(match[0]), text)


def _truncate_base64(base64_text: str) -> str:
    return (
        base64_text
        if len(base64_text) < 2000
        else f"{base64_text[:40]}… ({len(base64_text):,} characters)"
    )


def _save_instructions(instructions: str) -> str:
    """Append `instructions` to the user's AGENTS.md, and return the path of that file.

    The existing bytes are preserved.
    """
    path = os.path.join(get_segue_home(), "AGENTS.md")
    with lock_directory(create_private_directory(get_segue_home())):
        existing_content = b""
        with (
            contextlib.suppress(FileNotFoundError),
            open_regular_file(os.path.realpath(path)) as file,
        ):
            existing_content = file.readall()
        newline = b"\r\n" if b"\r\n" in existing_content else b"\n"
        appended_content = instructions.encode().replace(b"\n", newline) + newline
        if newline + appended_content not in newline + existing_content + newline:
            separator = (
                newline * (1 if existing_content.endswith(newline) else 2)
                if existing_content
                else b""
            )
            write_atomically(path, existing_content + separator + appended_content)
    return path


def _list_prompt_actions(context: CommandContext) -> list[Completion]:
    return [
        ("set", "Set instructions for this session"),
        ("save", "Save them for every session"),
        ("reset", "Withdraw them"),
        ("request", "Show the next request, as JSON"),
    ]


COMMANDS = (
    SlashCommand(
        "prompt",
        "[ACTION]",
        "Show the model's context, or set instructions",
        _manage_prompt,
        complete=_list_prompt_actions,
    ),
)
