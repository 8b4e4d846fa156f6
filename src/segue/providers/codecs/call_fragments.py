"""Assembles Chat Completions tool calls, also where indexes or ids are missing or repeated."""

import msgspec
from msgspec import Struct

from segue.core.messages import Json, ToolCall
from segue.core.text import replace_surrogates
from segue.providers.codecs.base import encode_json
from segue.providers.codecs.decoder import create_tool_call

_MAX_PARSE_COUNT = 100  # per call, for checking whether its arguments are complete


class _PartialCall(Struct):
    id: str
    index: int | None
    latest_id: str = ""  # some gateways give each fragment a new id
    name: str = ""
    arguments: list[str] = []
    opaque: Json | None = None
    is_name_repeated: bool = False  # since the last argument fragment
    parse_count: int = 0


class CallAssembler:
    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._calls_by_id: dict[str, _PartialCall] = {}
        self._calls_by_index: dict[int | None, _PartialCall] = {}

    def add_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, index = str(fragment.get("id") or ""), fragment.get("index")
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        arguments = arguments if isinstance(arguments, str) else encode_json(arguments)
        call = self._find_call(call_id, index, name, arguments)
        if call is None:
            self._calls.append(call := _PartialCall(call_id, index))
        elif (name or call.is_name_repeated) and _starts_new_call(call, name, arguments):
            # The new call inherits omitted fields, so that `build_calls` can detect a duplicate.
            index = call.index if index is None else index
            call_id = call_id or call.latest_id
            self._calls.append(call := _PartialCall(call_id, index, name=name or call.name))
        self._calls_by_index[index] = call
        if call_id:
            self._calls_by_id[call_id] = call
            call.id, call.latest_id = call.id or call_id, call_id
        if name:
            call.name, call.is_name_repeated = name, bool(call.arguments)
        if arguments:
            call.arguments.append(arguments)
            call.is_name_repeated = False
        if extra_content := fragment.get("extra_content"):
            call.opaque = {"extra_content": extra_content}

    def build_calls(self) -> list[ToolCall]:
        """Return the assembled calls, omitting duplicates with the same id, index and name."""
        calls_by_content: dict[tuple[object, bytes], ToolCall] = {}
        for call_index, call in enumerate(self._calls):
            assembled_call = create_tool_call(
                call.id, call.name, "".join(call.arguments), call.opaque
            )
            identity = (call.id, call.index, call.name) if call.id else call_index
            content = msgspec.json.encode(
                replace_surrogates(assembled_call.malformed or "") or assembled_call.arguments,
                order="sorted",
            )
            if content != b"{}":
                calls_by_content.pop((identity, b"{}"), None)  # a placeholder for these arguments
            calls_by_content.setdefault((identity, content), assembled_call)
        return list(calls_by_content.values())

    def _find_call(
        self, call_id: str, index: int | None, name: str, arguments: str
    ) -> _PartialCall | None:
        """Return the call that the fragment with `call_id` and `index` continues or repeats.

        Return None if the fragment, given its `name` and `arguments`, starts a new call.
        """
        if index is not None:
            indexed_call = self._calls_by_index.get(index)
        else:
            indexed_call = self._calls[-1] if self._calls else None
        if not call_id:
            return None if name and index is None else indexed_call
        if indexed_call and indexed_call.id == call_id:
            return indexed_call
        if call := self._calls_by_id.get(call_id):
            # A named fragment at a new index is a second call under the same id.
            return None if name and index is not None and not indexed_call else call
        if indexed_call is None:
            return None
        is_awaiting_id = not indexed_call.id and not indexed_call.arguments
        if not name:
            return indexed_call if index is not None or is_awaiting_id or arguments else None
        is_continuation = is_awaiting_id or arguments.lstrip()[:1] not in ("{", "")
        return indexed_call if name == indexed_call.name and is_continuation else None


def _starts_new_call(call: _PartialCall, name: str, arguments: str) -> bool:
    """Return whether a fragment with `name` and `arguments` starts a call distinct from `call`."""
    if name and call.name and name != call.name:
        return True
    if not (arguments.startswith("{") and call.arguments):
        return False
    if call.arguments[-1].rstrip()[-1:] not in ("}", "") or call.parse_count == _MAX_PARSE_COUNT:
        return False
    call.parse_count += 1
    return create_tool_call("", "", "".join(call.arguments)).malformed is None
