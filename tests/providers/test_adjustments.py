"""A request is adjusted according to the provider's error, and the adjustment is cached."""

import json
import time
from types import SimpleNamespace

import pytest

from segue.core.errors import ProviderError
from segue.core.events import Notice
from segue.providers import adjustments
from segue.providers.codecs import create_codec
from segue.providers.error_classification import classify_http_error
from segue.providers.rejections import add_adjustment_for_error
from segue.testing import Call, Reply
from support.cli import run_prompts
from support.tools import ScriptedFrontend
from support.wire import SETUP, build_view, create_target, create_user_message

ABSENT = None


@pytest.fixture
def provider(fake):
    """The fake provider with three scripted replies; rejections do not fail the test."""
    fake.script(*[Reply("Fine.")] * 3)
    yield fake
    fake.rejections.clear()


def get_notice_text(scripted_user):
    return " ".join(notice.text for notice in scripted_user.get_events(Notice))


def advance_clock(monkeypatch, seconds):
    monkeypatch.setattr(adjustments, "time", SimpleNamespace(time=lambda: time.time() + seconds))


def test_reasoning_summary_omission_is_cached_across_runs(provider, workspace):
    provider.account.is_verified = False

    run_prompts(workspace, "Go", on="openai", user=(first_user := ScriptedFrontend()))
    run_prompts(workspace, "Go", on="openai", user=(second_user := ScriptedFrontend()))

    assert [bool(request.rejection) for request in provider.requests] == [True, False, False]
    assert "without `reasoning.summary`" in get_notice_text(first_user)
    assert get_notice_text(second_user) == ""


def test_adjustment_is_scoped_to_model_and_endpoint(provider, workspace):
    provider.account.unsupported_parameters = ["prompt_cache_key"]
    run_prompts(workspace, "Go", on="openai:gpt-5.5")
    provider.account.unsupported_parameters = []

    for name in ("openai:gpt-5.4", "azure:gpt-5.5"):
        run_prompts(workspace, "Go", on=name)
        assert "prompt_cache_key" in provider.requests[-1].body


def test_several_parameters_are_omitted_in_one_turn(provider, workspace):
    provider.account.unsupported_parameters = ["include", "prompt_cache_key", "max_output_tokens"]

    assert run_prompts(workspace, "Go", on="openai").text == "Fine."
    assert len(provider.requests) == 4


@pytest.mark.parametrize("parameter", ["store", "tools", "input", "instructions", "model"])
def test_required_parameter_is_never_omitted(provider, workspace, parameter):
    provider.account.unsupported_parameters = [parameter]

    with pytest.raises(ProviderError, match=parameter):
        run_prompts(workspace, "Go", on="openai")

    assert len(provider.requests) == 1


def test_explicit_token_cap_is_renamed_but_not_omitted(provider, workspace):
    provider.account.unsupported_parameters = ["max_tokens"]
    run_prompts(workspace, "Go", on="vllm:m", flags={"max_tokens": 500})
    assert provider.requests[-1].body["max_completion_tokens"] == 500

    provider.account.unsupported_parameters.append("max_completion_tokens")
    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", on="vllm:m", flags={"max_tokens": 500})
    assert len(provider.requests) == 4


def test_unsuccessful_adjustment_is_not_cached(provider, workspace):
    provider.account.unsupported_parameters = ["prompt_cache_key", "store"]
    with pytest.raises(ProviderError):
        run_prompts(workspace, "Go", on="openai")
    provider.account.unsupported_parameters = []

    run_prompts(workspace, "Go", on="openai")

    assert "prompt_cache_key" in provider.requests[-1].body


def test_effort_omission_is_scoped_to_reasoning_setting(provider, workspace):
    provider.account.unsupported_parameters = ["reasoning_effort"]
    run_prompts(workspace, "Go", on="ollama:m", flags={"reasoning": "none"})
    provider.account.unsupported_parameters = []

    run_prompts(workspace, "Go", on="ollama:m", flags={"reasoning": "high"})

    assert provider.requests[-1].body["reasoning_effort"] == "high"


def test_balance_token_cap_expires(provider, workspace, monkeypatch):
    provider.account.affordable_tokens = 5000
    run_prompts(workspace, "Go", on="openrouter")
    provider.account.affordable_tokens = None

    run_prompts(workspace, "Go", on="openrouter")
    advance_clock(monkeypatch, 601)
    run_prompts(workspace, "Go", on="openrouter")

    assert [r.body["max_tokens"] for r in provider.requests] == [64000, 4500, 4500, 64000]


def test_insufficient_balance_raises_quota_error(provider, workspace):
    provider.account.affordable_tokens = 20

    with pytest.raises(ProviderError) as exception_info:
        run_prompts(workspace, "Go", on="openrouter")

    assert exception_info.value.kind == "quota"
    assert len(provider.requests) == 1


def test_reply_truncated_by_adjusted_cap_reports_cap(fake, workspace):
    fake.account.affordable_tokens = 5000
    fake.script(Reply("Half", stop="length"))

    run_prompts(workspace, "Go", on="openrouter", user=(scripted_user := ScriptedFrontend()))

    assert "allowed only 4,500 reply tokens" in get_notice_text(scripted_user)
    fake.rejections.clear()


def test_default_request_fits_low_token_rate_limit(fake, workspace):
    fake.account.tokens_per_minute = 8000
    fake.script(Reply("Fine."))

    assert run_prompts(workspace, "hi", on="groq").text == "Fine."


@pytest.mark.parametrize("target_name", ["groq", "openai"])
def test_token_cap_decreases_as_prompt_grows_under_rate_limit(fake, workspace, target_name):
    (workspace / "a.txt").write_text("some words\n" * 500)
    fake.account.tokens_per_minute = 8000
    fake.script(Reply(calls=[Call("read_file", {"path": "a.txt"})]), Reply("Fine."))

    assert run_prompts(workspace, "Go", on=target_name, flags={"max_tokens": 8192}).text == "Fine."
    assert [bool(request.rejection) for request in fake.requests] == [True, False, False]
    fake.rejections.clear()


def test_prompt_over_token_rate_limit_fails_over_immediately(provider, workspace):
    provider.account.tokens_per_minute = 100
    flags = {"fallback": ["google"], "max_tokens": 50}

    with pytest.raises(ProviderError, match="too large"):
        run_prompts(workspace, "Go " * 500, on="groq", flags=flags)

    assert [request.dialect for request in provider.requests] == ["groq", "google"]


def test_prompt_over_token_rate_limit_does_not_block_session(provider, workspace):
    provider.account.tokens_per_minute = 8000
    run_prompts(workspace, "Hello", on="groq")

    with pytest.raises(ProviderError, match="withdrawn"):
        run_prompts(workspace, "word " * 20_000, on="groq", latest=True)

    assert run_prompts(workspace, "Short", on="groq", latest=True).stop == "end"


def test_token_cap_is_discarded_after_truncated_reply(fake, workspace):
    fake.account.affordable_tokens = 5000
    fake.script(Reply("Half", stop="length"), Reply("Whole"))
    run_prompts(workspace, "Go", on="openrouter")
    fake.account.affordable_tokens = None

    run_prompts(workspace, "Go", on="openrouter", flags={"max_tokens": 20_000})

    assert fake.requests[-1].body["max_tokens"] == 20_000
    fake.rejections.clear()


def test_corrupt_adjustment_cache_is_ignored(provider, workspace, home):
    provider.account.is_verified = False
    run_prompts(workspace, "Go", on="openai")
    (cache_path,) = (home / ".segue" / "cache").glob("adjustments-*")
    cache_path.write_text('{"a": [{"kind": 1}]}')

    assert run_prompts(workspace, "Go", on="openai").text == "Fine."


def get_adjusted_bodies(name, reasoning, error, status=400):
    """Return the request bodies for target `name` before and after adjusting for `error`."""
    original_target = create_target(name, reasoning=reasoning)
    request_view = build_view([SETUP, create_user_message("Hello")], original_target)
    cache = adjustments.AdjustmentCache(original_target)
    original_body = create_codec(original_target).build_adjusted_body(request_view)
    add_adjustment_for_error(
        cache,
        classify_http_error(status, {}, json.dumps({"error": error}).encode()),
        original_body,
        50,
    )
    return original_body, create_codec(cache.get_adjusted_target(50)).build_adjusted_body(
        request_view
    )


# fmt: off
REJECTIONS = [
    ("vllm:m", None, "Unrecognized request argument supplied: stream_options",
     "stream_options", ABSENT),
    ("mistral", None, {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream"],
                                   "msg": "Extra inputs are not permitted"}]}, "stream", False),
    ("openai", None, "Your organization must be verified to stream this model.", "stream", False),
    ("ollama:m", "high", '"m" does not support thinking', "reasoning_effort", ABSENT),
    ("lmstudio:m", "max", "Unsupported value: 'reasoning_effort' does not support 'max'. "
     "Supported values are: 'low', 'medium', and 'high'.", "reasoning_effort", "high"),
    ("mistral:new", "none", "`reasoning_effort` must be one of low, high, max",
     "reasoning_effort", "low"),
    ("groq:m", "high", "property 'reasoning_format' is unsupported", "reasoning_format", ABSENT),
    ("azure:mine", "low", {"message": "Unsupported parameter", "param": "reasoning.effort"},
     "reasoning", {"summary": "auto"}),
    ("azure:mine", "max", {"message": "Unsupported value: 'max' is not supported with the 'x' "
     "model.", "param": "reasoning.effort"}, "reasoning", {"effort": "xhigh", "summary": "auto"}),
    ("google:gemini-9", "xhigh", "Thinking level XHIGH is not supported for this model.",
     "generationConfig", {"maxOutputTokens": 65536,
     "thinkingConfig": {"includeThoughts": True, "thinkingLevel": "HIGH"}}),
    ("anthropic", None, "thinking.adaptive.display: Extra inputs are not permitted",
     "thinking", {"type": "adaptive"}),
    ("anthropic", "max", "This model does not support the effort parameter.",
     "output_config", ABSENT),
    ("anthropic:m", None, "max_tokens: 32000 > 8192, which is the maximum allowed number of output "
     "tokens for m", "max_tokens", 8192),
    ("anthropic:m", None, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
     "max_tokens", 8192),
    # Amazon Bedrock does not name the request field.
    ("anthropic:m", None, "The maximum tokens you requested exceeds the model limit of 8192. Try "
     "again with a maximum tokens value that is lower than 8192.", "max_tokens", 8192),
    ("openai", None, "max_output_tokens is too large: 64000. This model supports at most 16384 "
     "completion tokens", "max_output_tokens", 16384),
    ("anthropic:m", None, "This model's maximum context length is 10000 tokens. However, you "
     "requested 32050 tokens (50 in the messages, 32000 in the completion).", "max_tokens", 8950),
]
# fmt: on


@pytest.mark.parametrize(("name", "reasoning", "error", "field", "expected"), REJECTIONS)
def test_rejection_changes_only_the_named_field(name, reasoning, error, field, expected):
    original_body, adjusted_body = get_adjusted_bodies(name, reasoning, error)

    assert original_body.pop(field) != expected
    assert adjusted_body.pop(field, ABSENT) == expected
    assert original_body == adjusted_body


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("deepseek", "The `reasoning_content` in the thinking mode must be passed back."),
        ("anthropic", "messages.1.content.0.type: invalid, expected `thinking`"),
        ("anthropic", "output_config.format: Extra inputs are not permitted"),
        ("openai", "Invalid schema: it must include a type, and the stream of reasoning ended."),
        ("openai", "Unsupported parameter: 'text.format'"),
    ],
)
def test_unrelated_rejection_leaves_request_unchanged(name, message):
    original_body, adjusted_body = get_adjusted_bodies(name, "high", message)

    assert original_body == adjusted_body


def test_adjustment_count_per_request_is_bounded():
    cache = adjustments.AdjustmentCache(create_target("openrouter"))
    errors = (ProviderError("quota", f"can only afford {n}") for n in range(50000, 1000, -1000))

    results = [add_adjustment_for_error(cache, next(errors), {}, 50) for _ in range(7)]

    assert [bool(result) for result in results] == [True] * 6 + [False]
