"""Requests for each server preset with default settings, and model-specific exceptions."""

import pytest

from segue.config.loader import load_settings
from segue.core.errors import UsageError
from segue.core.messages import TextPart, Usage, create_image_part
from segue.providers import model_catalog
from segue.providers.codecs import create_codec
from segue.testing import Call, Reply
from segue.testing.dialects import DIALECTS
from support.cli import create_image, run_prompts
from support.sdk_types import validate_request
from support.wire import SETUP, build_body, build_view, create_target, create_user_message

HELLO_HISTORY = [SETUP, create_user_message("Hello")]
TARGETS = [*(name for name in DIALECTS if name != "azure"), "azure:gpt-6.2-sol", "azure:mine"]


def test_fake_provider_has_dialect_for_every_api_preset(workspace):
    servers = load_settings(str(workspace)).settings.servers

    assert {name for name, server in servers.items() if not server.is_agent} == set(DIALECTS)


@pytest.mark.parametrize("target_name", TARGETS)
def test_first_request_is_accepted(fake, workspace, target_name):
    fake.script(Reply("Fine."))

    assert run_prompts(workspace, "Go", on=target_name).text == "Fine."
    (request,) = fake.requests
    assert request.tools
    validate_request(request)


@pytest.mark.parametrize("target_name", TARGETS)
def test_handoff_with_tool_calls_and_text_is_accepted(fake, workspace, target_name):
    fake.script(Reply("", "Look.", [Call("list_dir")]), Reply("One."), Reply("Two."))
    run_prompts(workspace, "Go", on="google" if target_name == "anthropic" else "anthropic")

    assert run_prompts(workspace, "More", on=target_name, latest=True).text == "Two."
    assert len(fake.requests) == 3


@pytest.mark.parametrize(
    ("target_name", "reasoning", "expected"),
    [
        ("google:gemini-4-argon", "max", "HIGH"),
        ("google:gemini-4-carbon", "xhigh", "HIGH"),
        ("google:gemma-4-31b-it", "low", "MINIMAL"),
        ("google:gemma-4-31b-it", "medium", "HIGH"),
        ("openai:gpt-5.5", "max", "xhigh"),
        ("openai:gpt-5.5-pro", "low", "medium"),
        ("openai:gpt-5.6-sol", "max", "max"),
        ("openai:gpt-6.2-sol", "max", "max"),
        ("mistral:mistral-5-flash", "none", "low"),
        ("mistral:zai-glm-5-3", "none", "low"),
        ("mistral:ministral-8b-latest", "high", None),
        ("mistral:mistral-large-latest", "medium", "medium"),
        ("mistral:magistral-medium-latest", "none", "none"),
        ("mistral:mistral-medium-latest", "minimal", "high"),
        ("groq:qwen/qwen3.8-27b", "low", "low"),
        ("groq:qwen/qwen3-32b", "low", "default"),
        ("deepseek:deepseek-flash", "low", "low"),
        ("deepseek:deepseek-v4-pro", "low", "high"),
    ],
)
def test_nearest_supported_effort_is_sent(fake, workspace, target_name, reasoning, expected):
    fake.script(Reply("Fine."))

    run_prompts(workspace, "Go", on=target_name, flags={"reasoning": reasoning})

    request_body = fake.requests[0].body
    thinking_config = request_body.get("generationConfig", {}).get("thinkingConfig", {})
    effort = request_body.get("reasoning", {}).get("effort") or request_body.get("reasoning_effort")
    assert (effort or thinking_config.get("thinkingLevel")) == expected


@pytest.mark.slow
def test_listed_efforts_override_model_profile(fake, segue, workspace):
    fake.models["mistral"] = ["glm-5-next"]
    fake.script(Reply("Fine."))
    segue("models", "mistral")

    run_prompts(workspace, "Go", on="mistral:glm-5-next", flags={"reasoning": "none"})

    assert fake.requests[0].body["reasoning_effort"] == "low"


@pytest.mark.parametrize("name", ["deepseek", "mistral", "groq", "openrouter:x/y", "azure:mine"])
def test_optional_token_cap_is_omitted_for_unknown_limit(name):
    assert [
        field
        for field in build_body(HELLO_HISTORY, create_target(name))
        if field.startswith("max_")
    ] == []


@pytest.mark.parametrize(
    ("model", "expected_image_count"), [("deepseek-flash", 1), ("deepseek-v4-pro", 0)]
)
def test_deepseek_image_support_depends_on_model(fake, workspace, model, expected_image_count):
    fake.script(Reply("Fine."))

    run_prompts(
        workspace,
        [TextPart("Look"), create_image_part("image/png", create_image())],
        on=f"deepseek:{model}",
    )

    assert fake.requests[0].images == expected_image_count


@pytest.mark.parametrize(
    ("version", "expected_path"),
    [
        ("2024-10-21", "/openai/v1/responses"),
        ("2025-04-01-preview", "/openai/responses?api-version=2025-04-01-preview"),
    ],
)
def test_azure_ignores_an_api_version_that_predates_responses(monkeypatch, version, expected_path):
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    azure_target = create_target("azure:mine")

    assert (
        create_codec(azure_target).build_request(build_view(HELLO_HISTORY, azure_target)).url
        == expected_path
    )


def test_custom_headers_are_not_sent_to_derived_server(fake, workspace, monkeypatch, configure):
    configure(f"[servers.other]\npreset = 'anthropic'\nurl = '{fake.url('ollama', 'anthropic')}'")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a: b\r\n\nX-Route:c\n")
    fake.script(Reply("One."), Reply("Two."))

    for name in ("anthropic", "other"):
        run_prompts(workspace, "Go", on=name)

    preset_headers, derived_headers = (request.headers for request in fake.requests)
    assert preset_headers["x-team"] == "a: b"
    assert preset_headers["x-route"] == "c"
    assert "x-team" not in derived_headers


def test_custom_header_variable_is_treated_as_secret(workspace):
    assert "ANTHROPIC_CUSTOM_HEADERS" in load_settings(str(workspace)).settings.secret_variables


@pytest.mark.parametrize("line", ["secret-value", "X Y: secret-value", "X: secret-value\rY: z"])
def test_malformed_custom_header_is_reported_without_its_value(fake, workspace, monkeypatch, line):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", f"A: b\n{line}")

    with pytest.raises(UsageError, match="Line 2 of ANTHROPIC_CUSTOM_HEADERS") as exception_info:
        run_prompts(workspace, "Go", on="anthropic")

    assert "secret-value" not in str(exception_info.value)


def test_one_hour_cache_write_costs_twice_the_input_price(fake, configure):
    configure("[servers.anthropic]\ncache_ttl = '1h'")
    price = model_catalog.get_cached_metadata(create_target("anthropic")).price

    assert price.compute_cost(Usage(1000, cache_write_tokens=1000)) == 2 * price.compute_cost(
        Usage(1000)
    )
