"""Decoding and error classification of recorded provider responses."""

import itertools
import json
import random
import re

import msgspec
import pytest

from segue.core.errors import ProviderError
from segue.core.events import ReasoningDelta, TextDelta
from segue.core.messages import ReasoningPart
from segue.providers.error_classification import classify_http_error
from support.cli import SHARED_DIRECTORY, needs_shared
from support.wire import decode_reply

pytestmark = needs_shared

PROTOCOLS = {
    "anthropic-messages": "anthropic",
    "openai-responses": "responses",
    "openai-chat": "chat",
    "gemini": "gemini",
}


def parametrize_recordings(*kinds):
    paths = [
        p for kind in kinds for p in sorted(SHARED_DIRECTORY.glob(f"recordings/*/*.{kind}.*.json"))
    ]
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def generate_chunkings(body):
    yield [body]
    generator = random.Random(len(body))
    for max_chunk_size in (3, 40, 2000):
        offsets = [0]
        while offsets[-1] < len(body):
            offsets.append(
                offsets[-1] + generator.randint(1, max_chunk_size * (1 + len(body) // 20_000))
            )
        yield [body[start:end] for start, end in itertools.pairwise(offsets)]


@parametrize_recordings("stream", "json")
def test_recorded_reply_decodes_identically_for_any_chunking(path):
    recording = json.loads(path.read_text())
    expected_reply = recording["expect"]
    text, reasoning = expected_reply["text"], expected_reply["reasoning"]
    if think_match := re.fullmatch(r"\s*<think>(.*?)</think>(.*)", text, re.DOTALL):
        reasoning, text = think_match.groups()

    for chunks in generate_chunkings(recording["response"]["body"].encode()):
        deltas, reply = decode_reply(PROTOCOLS[recording["protocol"]], chunks)

        assert reply.text == text
        assert "".join(p.text for p in reply.parts if isinstance(p, ReasoningPart)) == reasoning
        assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == text
        assert "".join(d.text for d in deltas if isinstance(d, ReasoningDelta)) == reasoning
        assert reply.provider_stop == expected_reply["stop_reason"]
        assert msgspec.to_builtins(reply.usage) == expected_reply["usage"]
        assert len({call.id for call in reply.calls if call.id}) == len(
            expected_reply["tool_calls"]
        )
        for call, expected_call in zip(reply.calls, expected_reply["tool_calls"], strict=True):
            assert call.name == expected_call["name"]
            assert call.arguments == expected_call["arguments"]
            assert expected_call["id"] in (None, call.id)


@parametrize_recordings("error[45]??")
def test_recorded_error_is_classified(path):
    response = json.loads(path.read_text())["response"]
    expected = next(
        kind
        for name_fragment, kind in (
            ("error429", "rate_limit"),  # includes the two oversized prompts
            ("oversized-prompt", "overflow"),
            ("bad-key", "auth"),
            ("model-name-suggestion", "unknown_model"),
            ("tool-use-failed", "transient"),
            ("modified-history", "stale_reasoning"),
            ("", "rejected"),
        )
        if name_fragment in path.name
    )

    error = classify_http_error(response["status"], response["headers"], response["body"].encode())

    assert error.kind == expected
    assert error.is_retryable == (expected in ("rate_limit", "transient"))
    assert "{" not in str(error)[:1]
    if "error429.azure" in path.name:
        assert error.retry_after_seconds == 1  # retry-after-ms is 0 here and must be ignored
    if "error429.gemini" in path.name:
        assert error.retry_after_seconds == 48
    if "error429.openrouter" in path.name:
        assert "rate-limited upstream" in str(error)


@parametrize_recordings("streamerror")
def test_error_in_http_200_stream_raises(path):
    body = json.loads(path.read_text())["response"]["body"].encode()
    for chunks in generate_chunkings(body):
        with pytest.raises(ProviderError) as exception_info:
            decode_reply("chat", chunks)
        assert exception_info.value.kind == ("transient" if "groq" in path.name else "rejected")


@parametrize_recordings("stream")
def test_truncated_stream_raises_retryable_error(path):
    recording = json.loads(path.read_text())
    body = recording["response"]["body"].encode()
    end_marker_match = re.search(
        rb'"finish_?[rR]eason": ?"\w|message_stop|response\.completed|DONE', body
    )

    with pytest.raises(ProviderError) as exception_info:
        decode_reply(PROTOCOLS[recording["protocol"]], [body[: end_marker_match.start() // 2]])

    assert exception_info.value.is_retryable
