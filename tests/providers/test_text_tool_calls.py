"""Tool calls that arrive as text or inside reasoning."""

import json

import pytest

from segue.core.entries import MessageEntry
from segue.core.messages import ReasoningPart, TextPart, ToolResult
from segue.providers.request_view import ProjectedMessage
from segue.providers.text_tool_calls import extract_text_tool_calls
from segue.testing import Reply
from support.cli import run_prompts
from support.wire import TOOL

CALL = '{"name": "look", "arguments": {"at": "x"}}'
BLOCK = f"<tool_call>\n{CALL}\n</tool_call>"
FUNCTION = "<function=look>\n<parameter=at>\nx\n</parameter>\n</function>"


def convert_text(text, history=(), tools=(TOOL,), stop="end"):
    return extract_text_tool_calls(
        MessageEntry("assistant", (TextPart(text),), stop=stop), tools, history
    )


def list_calls(reply):
    return [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{CALL}",
        f"<tool_call>{CALL}}}</tool_call>",
        "<tool_call>look<arg_key>at</arg_key><arg_value>x</arg_value></tool_call>",
        "<tool_call>look\n<arg_key>at</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
        f"{FUNCTION}\n</tool_call>",
        r'<tool_call>{"name": "look", "arguments": "{\"at\": \"x\"}"}</tool_call>',
        '<tool_call>{"arguments": {"at": "x"}, "name": "look"}</tool_call>',
        '<tool_call>{"name": "look", "at": "x"}</tool_call>',
        f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>',
        f"<tool_call>[{CALL}]</tool_call>",
    ],
)
@pytest.mark.parametrize("prose", ["", "I'll read example.txt:\n", "```\na\n```\nNext.\n\n", "OK."])
def test_trailing_tagged_call_is_converted(prose, text):
    reply = convert_text(prose + text)

    assert list_calls(reply) == [("look", {"at": "x"})]
    assert reply.stop == "tool_calls"
    assert reply.text == prose.strip()


@pytest.mark.parametrize("first_block", [BLOCK, f"<tool_call>{CALL}", FUNCTION])
def test_consecutive_blocks_are_separate_calls(first_block):
    first_call, second_call = convert_text(f"{first_block}\n{BLOCK}").calls

    assert first_call.arguments == second_call.arguments == {"at": "x"}
    assert first_call.id != second_call.id


def test_tagged_call_may_name_undeclared_tool():
    assert list_calls(convert_text(BLOCK.replace("look", "lok"))) == [("lok", {"at": "x"})]


@pytest.mark.parametrize("value", ["a\n\tb", "</tool_call>\n<tool_call>", "```\n"])
def test_string_argument_may_contain_control_characters_and_tags(value):
    reply = convert_text(BLOCK.replace('"x"', f'"{value}"'))

    assert list_calls(reply) == [("look", {"at": value})]


@pytest.mark.parametrize("closing_tag", ["", "</tool_call>"])
@pytest.mark.parametrize("body", [CALL.replace('"x"', r'"\w"'), CALL[:-3], CALL[:-2], CALL[:-1]])
def test_invalid_json_in_tag_yields_malformed_call(body, closing_tag):
    (call,) = convert_text(f"<tool_call>{body}{closing_tag}").calls

    assert call.name == "look"
    assert call.arguments == {}
    assert call.malformed == body


@pytest.mark.parametrize(
    "text",
    [
        f"Like this:\n```\n{BLOCK}\n```",
        f"Like this:\n```xml\n{BLOCK}",
        f"Like this:\n````\n```\n{BLOCK}",
        f"Like this:\n~~~\n{BLOCK}",
        f"Like this:\n\n    <tool_call>{CALL}</tool_call>",
        f"> Done. <tool_call>{CALL}</tool_call>",
        f"Send this: <tool_call>{CALL}</tool_call>",
        f"`<tool_call>{CALL}</tool_call>`",
        f"Here is an example:\n{BLOCK}",
        f"A call looks like this:\n\n{BLOCK}",
        f"{BLOCK}\nThat is the form.",
        f"{BLOCK}\nOr else.\n{BLOCK}",
        f"<tool_call>{CALL} is the form.",
        f"I will call it.\n{CALL}",
        "<tool_call>\n...\n</tool_call>",
        "<tool_call>look<arg_key>at</arg_key><arg_value>x</arg_value>",
        FUNCTION.removesuffix("</function>"),
    ],
)
def test_quoted_or_incomplete_call_remains_text(text):
    assert convert_text(text).parts == (TextPart(text),)


@pytest.mark.parametrize(
    "prose", ["Do not run the following:", "I won't run this, as it is dangerous:", "Never call:"]
)
def test_call_after_negated_introduction_remains_text(prose):
    assert convert_text(f"{prose}\n{BLOCK}").calls == []


@pytest.mark.parametrize("text", ['[TOOL_CALLS]look[ARGS]{"at": "x"}', f"{CALL}\n</tool_call>"])
def test_call_that_is_the_entire_reply_needs_no_opening_tag(text):
    assert list_calls(convert_text(text)) == [("look", {"at": "x"})]


def test_call_copied_from_tool_result_remains_text():
    numbered_text = "\n".join(f"{n}\t{line}" for n, line in enumerate(BLOCK.splitlines(), 1))
    history = [ProjectedMessage("tool", (ToolResult("1", "look", (TextPart(numbered_text),)),))]

    assert not convert_text(f"Here it is.\n{BLOCK}", history).calls
    assert convert_text(f"Here it is.\n{BLOCK.replace('x', 'y')}", history).calls


def test_call_is_not_converted_without_declared_tools():
    assert not convert_text(BLOCK, tools=()).calls


def test_call_in_truncated_reply_is_not_converted():
    assert not convert_text(BLOCK, stop="length").calls


@pytest.mark.parametrize(
    "repeated_text",
    ["<tool_call>", "<tool_call>{", "<function=a>", "a <tool_call>", "`", " ", ". ", "```\n"],
)
def test_long_repetitive_markup_stays_text(repeated_text):
    assert not convert_text(f"A\n{repeated_text * 100_000}x<tool_call>").calls


def test_call_in_reasoning_is_ignored_if_reply_has_text():
    reply = MessageEntry("assistant", (ReasoningPart(BLOCK, {}), TextPart("No need.")), stop="end")

    assert extract_text_tool_calls(reply, [TOOL]) is reply


def test_call_in_reasoning_runs_if_reply_has_no_text(fake, workspace):
    (workspace / "a.txt").write_text("alpha")
    call = json.dumps({"name": "read_file", "arguments": {"path": "a.txt"}})
    fake.script(Reply(reasoning=f"Read it.\n<tool_call>{call}</tool_call>"), Reply("Done."))

    assert run_prompts(workspace, "Go", on="llamacpp:m").text == "Done."
    assert "alpha" in fake.requests[1].results[0]
