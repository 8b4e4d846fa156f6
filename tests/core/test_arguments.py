"""Parsing the argument text of a tool call."""

import json

import pytest

from segue.core.arguments import parse_arguments

OBJECT_JSON = '{"path": "a.txt"}'


def test_raw_control_characters_in_strings_are_preserved():
    assert parse_arguments('{\n"text": "a\n\tb\r\\n"\n}') == {"text": "a\n\tb\r\n"}


@pytest.mark.parametrize(
    "text",
    [
        "{}" + OBJECT_JSON,
        OBJECT_JSON + OBJECT_JSON,
        f'{OBJECT_JSON}\n{{"path":"a.txt"}}',
        OBJECT_JSON + json.dumps(OBJECT_JSON),
        json.dumps(OBJECT_JSON),
    ],
)
def test_repeated_or_string_encoded_object_parses_as_one_object(text):
    assert parse_arguments(text) == {"path": "a.txt"}


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (r'{"pattern": "\w+"}', r"Invalid \\escape.*column 14"),
        ('{"text": "a\nb', "Unterminated string"),
        ('{"a": 1', "Expecting ',' delimiter"),
        ("{}" + OBJECT_JSON[:-1], "Expecting ',' delimiter"),
        (OBJECT_JSON + OBJECT_JSON[:-3], "Unterminated string"),
        ('{"a": 1}{"a": true}', "2 that differ"),
        (OBJECT_JSON + " ok", "unexpected text"),
        ("{}" * 100_000, "unexpected text"),
        ('{"a": NaN}', "not JSON compliant"),
        (r'{"a": "\ud83d"}', "surrogates"),
        ("[1]", "found an array"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested deeper than 32"),
        ("[" * 100_000, "nested deeper than 32"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_arguments_raise_parser_error(text, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        parse_arguments(text)
