"""The text of a Messages or Responses request, as the model receives it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from wire import Json


class Segment(NamedTuple):
    kind: str  # "tools", "text", "call" or "result"
    text: str


def extract_segments(body: bytes) -> list[Segment]:
    """Omit the envelope: ids, roles, cache markers, JSON escapes of text, and deferred tools."""
    request = json.loads(body)
    tools = [
        Segment("tools", _dump_json(_describe_tool(tool)))
        for tool in request.get("tools", [])
        if not tool.get("defer_loading")
    ]
    content = [request.get(key) for key in ("system", "instructions", "messages", "input")]
    return [*tools, *_walk_content(content)]


def _describe_tool(tool: Json) -> Json:
    keys = ("name", "description", "input_schema", "parameters", "tools")
    return {key: tool[key] for key in keys if key in tool}


def _walk_content(value: Any) -> Iterator[Segment]:
    match value:
        case str():
            yield Segment("text", value)
        case list():
            for item in value:
                yield from _walk_content(item)
        case {"type": "tool_use", "name": name, "input": arguments}:
            yield Segment("call", name + _dump_json(arguments))
        case {"type": "function_call", "name": name, "arguments": arguments}:
            yield Segment("call", name + _dump_json(json.loads(arguments)))
        case {"type": "tool_result" | "function_call_output"}:
            parts = _walk_content(value.get("content") or value.get("output"))
            yield Segment("result", "\n".join(part.text for part in parts))
        case dict():
            yield from _walk_content(value.get("content") or value.get("text"))


def _dump_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
