"""Validates a request body against the request types of the official SDKs.

This module traverses the types itself, because pydantic coerces values, ignores unknown fields and
validates an `Iterable` only when it is iterated.
"""

import base64
import collections.abc
import enum
import functools
import types
import typing
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import TypedDict, get_type_hints, is_typeddict


class CacheControl(TypedDict):
    type: Literal["ephemeral"]
    ttl: NotRequired[Literal["5m", "1h"]]


class OpenRouterReasoning(TypedDict, total=False):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    max_tokens: int
    enabled: bool
    exclude: bool


class ReasoningDetail(TypedDict, total=False):
    type: Required[Literal["reasoning.text", "reasoning.summary", "reasoning.encrypted"]]
    text: str
    summary: str
    data: str
    signature: str | None
    format: str | None
    id: str | None
    index: int


class DeepSeekThinking(TypedDict):
    type: Literal["enabled", "disabled"]


BODY_KEY = "body"
ASSISTANT_TYPE_NAME = "ChatCompletionAssistantMessageParam"
TEMPLATE_FIELDS = {"chat_template_kwargs": dict[str, object]}
# The fields that each dialect adds to OpenAI's Chat types, by type name.
CHAT_EXTRA_FIELDS = {
    "openrouter": {
        BODY_KEY: {"reasoning": OpenRouterReasoning},
        ASSISTANT_TYPE_NAME: {"reasoning": str, "reasoning_details": list[ReasoningDetail]},
        "ChatCompletionContentPartTextParam": {"cache_control": CacheControl},
    },
    "deepseek": {
        BODY_KEY: {"thinking": DeepSeekThinking},
        ASSISTANT_TYPE_NAME: {"reasoning_content": str},
    },
    "ollama": {ASSISTANT_TYPE_NAME: {"reasoning": str}},
    "llamacpp": {BODY_KEY: TEMPLATE_FIELDS, ASSISTANT_TYPE_NAME: {"reasoning_content": str}},
    "lmstudio": {ASSISTANT_TYPE_NAME: {"reasoning": str, "reasoning_content": str}},
    "vllm": {
        BODY_KEY: TEMPLATE_FIELDS,
        ASSISTANT_TYPE_NAME: {"reasoning": str, "reasoning_content": str},
    },
}
# The SDK requires these fields, but the API accepts a history without item ids.
OPTIONAL_FIELDS = {
    "ResponseReasoningItemParam": {"id"},
    "ResponseOutputMessageParam": {"id", "status"},
}
# Mistral's SDK adds these types to its unions for omitted and unrecognized values.
PLACEHOLDER_TYPE_NAMES = ("Unset", "UnrecognizedStr")
LIST_TYPES = (list, collections.abc.Iterable, collections.abc.Sequence)


def validate_request(request):
    """Raise `AssertionError` if the body of `request` has an unknown or mistyped field."""
    body_type = _get_body_type(request)
    extra_fields = dict(
        CHAT_EXTRA_FIELDS.get(request.dialect, {}) if request.protocol == "chat" else {}
    )
    extra_fields[body_type.__name__] = extra_fields.get(BODY_KEY, {})
    body = request.body
    if "/deployments/" in request.path:
        body = {"model": request.model, **body}
    errors = _find_errors(body, body_type, BODY_KEY, extra_fields)
    if errors:
        error_text = "\n".join(f"  {path}: {error}" for path, error in errors)
        raise AssertionError(
            f"not a valid {request.dialect} {request.protocol} request:\n{error_text}"
        )


def _get_body_type(request):
    """Return the SDK type of the body of `request`. Imports are lazy: one takes up to 2 seconds."""
    if request.protocol == "gemini":
        return _create_gemini_body_type()
    if request.dialect == "mistral":
        from mistralai.client import models

        return models.ChatCompletionRequest
    if request.dialect == "groq":
        from groq.types.chat import completion_create_params

        return completion_create_params.CompletionCreateParams
    if request.protocol == "anthropic":
        from anthropic.types import message_create_params as plain
        from anthropic.types.beta import message_create_params as beta

        module, name = beta if "anthropic-beta" in request.headers else plain, "Message"
    elif request.protocol == "responses":
        from openai.types.responses import response_create_params

        module, name = response_create_params, "Response"
    else:
        from openai.types.chat import completion_create_params

        module, name = completion_create_params, "Completion"
    mode = "Streaming" if request.body.get("stream") else "NonStreaming"
    return getattr(module, f"{name}CreateParams{mode}")


@functools.cache
def _create_gemini_body_type():
    """Build a type for the Gemini request body, since the SDK types only its fields."""
    from google.genai import types as genai

    fields = {
        "contents": Required[list[genai.Content]],
        "systemInstruction": genai.Content,
        "tools": list[genai.Tool],
        "toolConfig": genai.ToolConfig,
        "generationConfig": genai.GenerationConfig,
        "safetySettings": list[genai.SafetySetting],
        "cachedContent": str,
        "continuationToken": str,
    }
    return TypedDict("GenerateContentBody", fields, total=False)


@functools.cache
def _get_field_types(record_type):
    """Return the field types of `record_type` by wire name, and the required field names."""
    if is_typeddict(record_type):
        hints = get_type_hints(record_type, include_extras=True)
        # With postponed annotations, __required_keys__ does not see Required[...].
        annotated_names = {name for name, hint in hints.items() if get_origin(hint) is Required}
        required_names = (annotated_names | record_type.__required_keys__) - OPTIONAL_FIELDS.get(
            record_type.__name__, set()
        )
        return hints, required_names
    record_type.model_rebuild()
    fields = {field.alias or name: field for name, field in record_type.model_fields.items()}
    if record_type.__module__.startswith("google"):
        fields |= record_type.model_fields  # Google also accepts snake_case names.
    required_names = {name for name, field in fields.items() if field.is_required()}
    return {name: field.annotation for name, field in fields.items()}, required_names


def _expand_union(hint):
    """Yield the concrete types that `hint` allows, unwrapping annotations, aliases and unions."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Annotated, Required, NotRequired):
        yield from _expand_union(arguments[0])
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _expand_union(argument)
    elif hasattr(origin, "__value__"):
        yield from _expand_union(origin.__value__[arguments])
    elif hasattr(hint, "__value__"):
        yield from _expand_union(hint.__value__)
    elif getattr(hint, "__name__", "") not in PLACEHOLDER_TYPE_NAMES:
        yield hint


def _find_errors(value, hint, path, extra_fields):
    """Return (path, error) pairs for `value`, against the closest member if `hint` is a union."""
    errors_per_member = []
    for member_type in _expand_union(hint):
        errors = _find_member_errors(value, member_type, path, extra_fields)
        if not errors:
            return []
        errors_per_member.append(errors)
    discriminator_paths = (path, f"{path}.type", f"{path}.role")
    return min(
        errors_per_member,
        key=lambda member_errors: (
            sum(error_path in discriminator_paths for error_path, _ in member_errors),
            len(member_errors),
        ),
    )


def _find_member_errors(value, member_type, path, extra_fields):
    origin, arguments = get_origin(member_type), get_args(member_type)
    is_record = is_typeddict(member_type) or (
        isinstance(member_type, type) and issubclass(member_type, BaseModel)
    )
    if is_record and isinstance(value, dict):
        hints, required_names = _get_field_types(member_type)
        hints = hints | extra_fields.get(member_type.__name__, {})
        errors = [(f"{path}.{name}", "missing") for name in sorted(required_names - value.keys())]
        errors += [(f"{path}.{name}", "unknown field") for name in value if name not in hints]
        children = [
            (item, hints[key], f"{path}.{key}") for key, item in value.items() if key in hints
        ]
    elif origin is dict and isinstance(value, dict):
        errors, children = [], [(item, arguments[1], f"{path}.{k}") for k, item in value.items()]
    elif origin in LIST_TYPES and isinstance(value, list):
        errors, children = (
            [],
            [(item, arguments[0], f"{path}[{i}]") for i, item in enumerate(value)],
        )
    else:
        return (
            []
            if _is_valid_scalar(value, member_type)
            else [(path, f"{value!r:.60} is not {member_type!r:.200}")]
        )
    return errors + [error for child in children for error in _find_errors(*child, extra_fields)]


def _is_valid_scalar(value, member_type):
    if member_type in (Any, object):
        return True
    if get_origin(member_type) is Literal:
        return any(
            type(value) is type(option) and value == option for option in get_args(member_type)
        )
    if isinstance(member_type, enum.EnumMeta):
        return isinstance(value, str) and value.upper() in {option.value for option in member_type}
    if member_type is bytes:
        return isinstance(value, str) and _is_base64(value)
    return type(value) is member_type or (member_type is float and type(value) is int)


def _is_base64(text):
    try:
        base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        return False
    return True
