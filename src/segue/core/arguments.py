"""Parsing of the JSON text that a model writes as a tool call's arguments."""

import re
from typing import Any

import msgspec

from segue.core.json_limits import exceeds_max_depth
from segue.core.messages import Json
from segue.core.text import replace_surrogates

MAX_ARGUMENT_DEPTH = 32
_MAX_VALUE_COUNT = 8  # JSON values in one argument text
_WHITESPACE = r"\s*"
_DEPTH_ERROR = f"the JSON is nested deeper than {MAX_ARGUMENT_DEPTH} levels"


def parse_arguments(text: str) -> Json:
    """Parse `text` as one JSON object, or raise `ValueError` with the parser's error message.

    Only deviations with a single possible meaning are accepted: blank text or `null` for no
    arguments, raw control characters in strings, an object encoded as a JSON string, and an
    object that is repeated or joined to `{}`. Truncated text and invalid escapes are errors.
    """
    text = replace_surrogates(text).strip() or "{}"
    try:
        values = [msgspec.json.decode(text)]
    except (ValueError, RecursionError):
        values = _decode_concatenated_values(text)
    objects = [json_object for value in values if (json_object := _require_object(value))]
    if len(objects) > 1 and len({msgspec.json.encode(o, order="sorted") for o in objects}) > 1:
        raise ValueError(f"expected one JSON object, found {len(objects)} that differ")
    return objects[0] if objects else {}


def decode_json_value(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value at index `start` and its end index, or raise `ValueError`.

    Strings may contain raw control characters.
    """
    import json

    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
        # `json` accepts NaN and unpaired surrogates, which cannot be stored.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError(_DEPTH_ERROR) from None
    return value, end


def _decode_concatenated_values(text: str) -> list[Any]:
    values: list[Any] = []
    index, separator = 0, re.compile(_WHITESPACE)
    while index < len(text):
        if len(values) == _MAX_VALUE_COUNT or (values and text[index] not in '{"'):
            raise ValueError(f"unexpected text after the JSON value (char {index})")
        value, index = decode_json_value(text, index)
        values.append(value)
        index = whitespace.end() if (whitespace := separator.match(text, index)) else index
    return values


def _require_object(value: Any) -> Json:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return parse_arguments(value)
    if value is None:
        return {}
    if not isinstance(value, dict):
        type_name = {list: "an array", str: "a string", bool: "a boolean"}.get(
            type(value), "a number"
        )
        raise ValueError(f"expected a JSON object, found {type_name}")
    if exceeds_max_depth(value, MAX_ARGUMENT_DEPTH):
        raise ValueError(_DEPTH_ERROR)
    return value
