"""The base paths, protocols and wire differences of the simulated servers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerDialect:
    base_path: str  # the path of the real default base URL
    key_variable: str | None  # None for a local server, which needs no key
    protocols: tuple[str, ...]
    models: str
    reasoning_field: str | None = None  # Chat only.
    has_single_delta_calls: bool = (
        False  # Chat only: a streamed tool call is sent in a single delta.
    )
    call_id_format: tuple[str, int] = ("call_", 24)  # Chat and Responses: (prefix, suffix length).


DIALECTS = {
    "anthropic": ServerDialect(
        "",
        "ANTHROPIC_API_KEY",
        ("anthropic",),
        "claude-opus-5-6 claude-sonnet-5-6 claude-fable-5-2 claude-haiku-5-5 claude-opus-5-5 "
        "claude-sonnet-5-5 claude-opus-5 claude-sonnet-5 claude-opus-4-8 claude-sonnet-4-6 "
        "claude-haiku-4-5",
    ),
    "openai": ServerDialect(
        "/v1",
        "OPENAI_API_KEY",
        ("responses", "chat"),
        "gpt-6.3-astra gpt-6.2-sol gpt-6.1-sol gpt-6.1-terra gpt-6-astra gpt-6-luna gpt-5.6-sol "
        "gpt-5.5 gpt-5.4 gpt-5.4-mini text-embedding-3-small whisper-1 tts-1 gpt-image-1 "
        "omni-moderation-latest",
    ),
    "google": ServerDialect(
        "",
        "GEMINI_API_KEY",
        ("gemini",),
        "gemini-4-hydrogen gemini-4-argon gemini-3.8-flash gemini-3.1-pro-preview gemini-2.5-pro "
        "gemini-embedding-001",
    ),
    "azure": ServerDialect(
        "", "AZURE_OPENAI_API_KEY", ("responses", "chat"), "gpt-5.6-sol gpt-5.5"
    ),
    "openrouter": ServerDialect(
        "/api/v1",
        "OPENROUTER_API_KEY",
        ("chat", "responses"),
        "anthropic/claude-haiku-4.5 openai/gpt-oss-20b minimax/minimax-m2:free",
        "reasoning",
    ),
    "mistral": ServerDialect(
        "/v1",
        "MISTRAL_API_KEY",
        ("chat",),
        "mistral-large-latest mistral-medium-latest mistral-small-latest "
        "magistral-medium-latest codestral-latest mistral-embed",
        has_single_delta_calls=True,
        call_id_format=("", 9),
    ),
    "deepseek": ServerDialect(
        "",
        "DEEPSEEK_API_KEY",
        ("chat", "responses", "anthropic"),
        "deepseek-v4-pro deepseek-flash",
        "reasoning_content",
        call_id_format=("call_00_", 24),
    ),
    "groq": ServerDialect(
        "/openai/v1",
        "GROQ_API_KEY",
        ("chat",),
        "qwen/qwen3.8-27b openai/gpt-oss-120b openai/gpt-oss-20b llama-3.3-70b-versatile",
        "reasoning",
        has_single_delta_calls=True,
        call_id_format=("fc_", 36),
    ),
    "ollama": ServerDialect(
        "/v1",
        None,
        ("chat", "responses", "anthropic"),
        "qwen3:latest gpt-oss:120b",
        "reasoning",
        has_single_delta_calls=True,
        call_id_format=("call_", 8),
    ),
    "llamacpp": ServerDialect(
        "/v1",
        None,
        ("chat", "anthropic"),
        "qwen3.gguf",
        "reasoning_content",
        call_id_format=("", 32),
    ),
    "lmstudio": ServerDialect("/v1", None, ("chat",), "qwen/qwen3-8b", "reasoning_content"),
    "vllm": ServerDialect(
        "/v1", None, ("chat",), "Qwen/Qwen3-8B", "reasoning", call_id_format=("chatcmpl-tool-", 32)
    ),
}
OPENAI_DIALECTS = ("openai", "azure")
