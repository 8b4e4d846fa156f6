"""Extraction of tool calls that a server left unparsed in the text of a reply."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from segue.core.arguments import decode_json_value
from segue.core.entries import MessageEntry
from segue.core.messages import Json, Part, ReasoningPart, TextPart, ToolCall, ToolResult, ToolSpec
from segue.providers.code_blocks import search_outside_code_blocks
from segue.providers.codecs.decoder import MAX_CALLS, create_tool_call
from segue.providers.codecs.finish_reasons import classify_finish_reason
from segue.providers.identifiers import CallIdAllocator
from segue.providers.request_view import ProjectedMessage

_OPENING_TAG, _CLOSING_TAG = "<tool_call>", "</tool_call>"
_PREFIXES = ("[TOOL_CALLS]", "<|python_tag|>")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NAME = r"\w[\w.:/-]{0,199}"

# The patterns are compiled on use: most replies contain no call markup.
# A tag starts a line or follows a sentence. Within a sentence, or indented as code, it is quoted.
_FIRST_TAG = (
    r"^(?![ \t]*>| {4}|\t)(?: *|.*?[.!?。] ?|.*?: ?(?=<tool_call>\n))"
    r"(?P<tag><tool_call>|<function=)"
)
_QUOTING_INTRODUCTION = (
    r"(?i)\b(?:examples?|e\.g|for instance|such as|looks? like|syntax|(?:the|this) form(?:at)?"
    r"|(?:would|could) (?:be|send|write|use|emit)|contains|says|reads"
    r"|(?:not|never|\w+n['\u2019]t|avoid) (?:\w+ )?(?:run|call|execut|send)\w*)"
    r"\b(?![.-]\w)[^.!?\n]*:\Z"
)
_BLOCK_END = rf"\s*(?:{_CLOSING_TAG}\s*|(?={_OPENING_TAG}|<function=)|\Z)"
_PARAMETER = r"(?s)\s*<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>"
_KEY_AND_VALUE = r"(?s)\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"


class _NotACallError(ValueError):
    """The text matches none of the supported tool call formats."""


def extract_text_tool_calls(
    reply: MessageEntry, tools: Iterable[ToolSpec], history: Sequence[ProjectedMessage] = ()
) -> MessageEntry:
    """Convert trailing call markup in the text of `reply` (else its reasoning) to `ToolCall`s.

    A tagged call may follow prose and name any tool, since the executor reports unknown names.
    Untagged JSON must be the whole text and name one of `tools`. Calls after prose that repeat
    user input or a tool result in `history` are a quotation.
    """
    declared_names = {tool.name for tool in tools}
    is_normal = reply.stop == "end" and classify_finish_reason(reply.provider_stop) == "normal"
    if not (is_normal and declared_names):
        return reply
    reasoning = "".join(part.text for part in reply.parts if isinstance(part, ReasoningPart))
    text = reply.text.strip()
    try:
        prose, calls = _split_calls(text or reasoning.strip(), declared_names, history)
    except ValueError:
        return reply
    if not 0 < len(calls) <= MAX_CALLS:
        return reply
    id_allocator = CallIdAllocator(".+")
    parts: list[Part] = [part for part in reply.parts if not isinstance(part, TextPart)]
    parts += [TextPart(prose)] if text and prose else []
    parts += [replace(call, id=id_allocator.allocate_id("")) for call in calls]
    return replace(reply, parts=tuple(parts), stop="tool_calls")


def _split_calls(
    text: str, declared_names: set[str], history: Sequence[ProjectedMessage]
) -> tuple[str, list[ToolCall]]:
    """Return the leading prose and the calls that make up the rest of `text`."""
    if text.startswith(("{", "[", "```", *_PREFIXES)) and (
        calls := _parse_untagged_calls(text, declared_names)
    ):
        return "", calls
    has_tag = _OPENING_TAG in text or "<function=" in text
    if not (match := has_tag and search_outside_code_blocks(_FIRST_TAG, text)):
        raise _NotACallError
    prose, markup = text[: match.start("tag")].rstrip(), text[match.start("tag") :]
    if prose and _is_quotation(prose, markup, history):
        raise _NotACallError
    return prose, _parse_blocks(markup)


def _is_quotation(prose: str, markup: str, history: Sequence[ProjectedMessage]) -> bool:
    if re.search(_QUOTING_INTRODUCTION, prose[-200:]):
        return True
    # Compared line by line, because read_file prefixes each line with its number.
    lines = [line.strip() for line in markup.split("\n", 20)[:20]]
    inputs = (
        part.text
        for message in history
        if message.role != "assistant"
        for part in message.parts
        if isinstance(part, TextPart | ToolResult)
    )
    return any(all(line in text for line in lines) for text in inputs)


def _parse_untagged_calls(text: str, declared_names: set[str]) -> list[ToolCall]:
    """Parse `text` as JSON calls: bare, fenced or after a special token. Return [] otherwise."""
    if text.startswith("```") and text.endswith("```"):
        language, _, text = text[3:-3].partition("\n")
        if language.strip() not in ("", "json", "tool_call"):
            return []
    if text.startswith(_PREFIXES[0]) and "[ARGS]" in text[:256]:
        return _parse_mistral_calls(text)
    text = text.removesuffix(_CLOSING_TAG).rstrip()  # the chat template may contain the opening tag
    is_explicit = text.startswith(_PREFIXES)
    for prefix in _PREFIXES:
        text = text.removeprefix(prefix).strip()
    try:
        if text.startswith("<function="):
            calls, end = _parse_function(text, 0)
        else:
            value, end = decode_json_value(text)
            calls = _convert_json(value, is_explicit=is_explicit)
    except ValueError:
        return []
    is_declared = all(call.name in declared_names for call in calls)
    return calls if end == len(text) and (is_explicit or is_declared) else []


def _parse_mistral_calls(text: str) -> list[ToolCall]:
    """Parse `[TOOL_CALLS]NAME[ARGS]{...}`, which may repeat up to the end of `text`."""
    calls: list[ToolCall] = []
    index = 0
    while index < len(text) and len(calls) <= MAX_CALLS:
        header_match = _require_match(rf"\s*\[TOOL_CALLS\]\s*({_NAME})\[ARGS\]\s*", text, index)
        arguments, index = decode_json_value(text, header_match.end())
        calls.append(create_tool_call("", header_match[1], arguments))
    return calls


def _parse_blocks(text: str) -> list[ToolCall]:
    """Parse consecutive tagged calls, which must extend to the end of `text`."""
    calls: list[ToolCall] = []
    index = 0
    while index < len(text) and len(calls) <= MAX_CALLS:
        index = _require_match(rf"{_OPENING_TAG}\s*|(?=<function=)", text, index).end()
        if text.startswith("<function=", index):
            block_calls, index = _parse_function(text, index)
        elif text.startswith(("{", "["), index):
            block_calls, index = _parse_json(text, index)
        else:
            name_match = _require_match(_NAME, text, index)
            arguments, index = _parse_pairs(_KEY_AND_VALUE, text, name_match.end())
            # Without its closing tag, the list of arguments may be truncated.
            _require_match(rf"\s*{_CLOSING_TAG}", text, index)
            block_calls = [create_tool_call("", name_match[0], arguments)]
        calls += block_calls
        index = _require_match(_BLOCK_END, text, index).end()
    return calls


def _parse_function(text: str, start: int) -> tuple[list[ToolCall], int]:
    """Parse the `<function=NAME>` element at `start` in `text`; return (calls, end offset).

    The element contains either `<parameter=KEY>` elements or JSON.
    """
    tag_match = _require_match(rf"<function=({_NAME})>", text, start)
    arguments, index = _parse_pairs(_PARAMETER, text, tag_match.end())
    body_match = _require_match(
        r"(\s*)</function>" if arguments else r"(?s)(.*?)</function>", text, index
    )
    return [create_tool_call("", tag_match[1], arguments or body_match[1])], body_match.end()


def _parse_pairs(pattern: str, text: str, index: int) -> tuple[Json, int]:
    arguments, regex = {}, re.compile(pattern)
    while pair_match := regex.match(text, index):
        arguments[pair_match[1].strip()], index = pair_match[2], pair_match.end()
    return arguments, index


def _parse_json(text: str, start: int) -> tuple[list[ToolCall], int]:
    """Parse the JSON at `start` in `text`, after `<tool_call>`; return (calls, end offset).

    Invalid JSON yields a malformed call, so that the error is reported to the model.
    """
    try:
        value, end = decode_json_value(text, start)
    except ValueError:
        pass
    else:
        end = _require_match(r"[\s}]*", text, end).end()  # surplus braces change no value
        if text.startswith((_CLOSING_TAG, _OPENING_TAG), end) or text.find(_CLOSING_TAG, end) < 0:
            return _convert_json(value, is_explicit=True), end
    close_index = text.find(_CLOSING_TAG, start)
    body_end = close_index if close_index >= 0 else len(text)
    body = text[start:body_end].rstrip()
    if name_match := re.search(rf"""["']name["']\s*:\s*["']({_NAME})["']""", body):
        return [ToolCall("", name_match[1], {}, malformed=body)], body_end
    raise _NotACallError


def _convert_json(value: Any, *, is_explicit: bool) -> list[ToolCall]:
    """Convert the JSON `value` to tool calls.

    `is_explicit` means that a tag or token marks `value` as a call; the arguments key is optional.
    """
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        if not isinstance(item, dict):
            raise _NotACallError
        is_wrapped = is_explicit and isinstance(item.get("function"), dict)
        fields = dict(item["function"] if is_wrapped else item)
        if not isinstance(name := fields.pop("name", None), str):
            raise _NotACallError
        keys = [key for key in fields if key not in ("id", "type")]
        if len(keys) == 1 and keys[0] in _ARGUMENT_KEYS:
            calls.append(create_tool_call("", name, fields[keys[0]]))
        elif is_explicit:
            calls.append(create_tool_call("", name, fields))
        else:
            raise _NotACallError
    return calls


def _require_match(pattern: str, text: str, index: int) -> re.Match[str]:
    if match := re.compile(pattern).match(text, index):
        return match
    raise _NotACallError
