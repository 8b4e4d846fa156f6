"""Parses and validates a Chat Completions request."""

import itertools
import re

from segue.testing.dialects import DIALECTS, OPENAI_DIALECTS
from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.images import check_image_url, check_vision_support
from segue.testing.models import (
    check_gpt_settings,
    get_gpt_efforts,
    get_gpt_version,
    is_mistral,
    reject_parameter,
)
from segue.testing.script import Call, Json, Request, parse_arguments
from segue.testing.signatures import SignatureIssuer, parse_token
from segue.testing.validation import check_fields, check_length, check_openai_schema, check_pattern

COMMON_BODY_SPEC = """messages:list tools?:list tool_choice? stream?:bool max_tokens?:int
    response_format?:dict reasoning_effort?:str parallel_tool_calls?:bool temperature? top_p? n?
    stop? metadata? frequency_penalty? presence_penalty? logprobs? top_logprobs? service_tier?"""
COMPATIBLE_BODY_SPEC = f"""{COMMON_BODY_SPEC} max_completion_tokens?:int stream_options?:dict
    store?:bool seed? user? logit_bias?"""
OPENAI_BODY_SPEC = f"""{COMPATIBLE_BODY_SPEC} prompt_cache_key?:str prompt_cache_options?
    prompt_cache_retention? modalities? moderation? prediction? safety_identifier? verbosity?
    web_search_options?"""
BODY_SPECS = {
    "openai": f"model:str {OPENAI_BODY_SPEC}",
    "azure": f"model?:str {OPENAI_BODY_SPEC}",
    "groq": f"""model:str {COMPATIBLE_BODY_SPEC} reasoning_format?:str include_reasoning?:bool
        disable_tool_validation?""",
    "mistral": f"""model:str {COMMON_BODY_SPEC} prompt_cache_key?:str random_seed? prediction?
        prompt_mode? safe_prompt? top_k? min_tokens? repetition_penalty? guardrails?
        stop?:str|list|null frequency_penalty?:int|float|null presence_penalty?:int|float|null""",
}
MESSAGE_SPECS = {
    "system": "role content:str|list name?",
    "developer": "role content:str|list name?",
    "user": "role content:str|list name?",
    "assistant": "role content?:str|list|null tool_calls?:list",
    "tool": "role content:str|list tool_call_id:str name?",
}
ASSISTANT_EXTRA_FIELD_SPECS = {"mistral": "prefix?:bool", "groq": "reasoning?:str name?"}
PART_SPECS = {
    "text": "type text:str prompt_cache_breakpoint?",
    "image_url": "type image_url:dict prompt_cache_breakpoint?",
    "refusal": "type refusal:str",
}
MISTRAL_PART_SPECS = {
    "text": "type text:str",
    "image_url": "type image_url:dict|str",
    "thinking": "type thinking:list signature?:str closed?:bool",
}
# Maps (dialect, model name pattern) to the accepted values of `reasoning_effort`.
EFFORTS = {
    ("mistral", "mistral-(small|medium)|magistral"): ("none", "high"),
    ("mistral", "mistral-large-(latest|4)"): ("low", "medium", "high"),
    ("mistral", "mistral-5|glm-5"): ("low", "high", "max"),
    ("mistral", "ministral|codestral"): (),
    ("deepseek", "v4-pro"): ("high", "max"),
    ("deepseek", "flash"): ("low", "high", "max"),
    ("groq", r"qwen3\.8"): ("none", "default", "low", "medium", "high"),
    ("groq", "gpt-oss"): ("low", "medium", "high"),
    ("groq", "qwen3-"): ("none", "default"),
}
DIALECTS_WITHOUT_DEVELOPER_ROLE = ("deepseek", "mistral")
ORDER_ERROR_FIELDS = {"type": "invalid_request_message_order", "code": "3230"}


def get_content_parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def get_model_vendor(request: Request) -> str:
    return request.model.partition("/")[0]


def is_deepseek_thinking(request: Request) -> bool:
    default_type = "disabled" if request.model == "deepseek-chat" else "enabled"
    thinking_type = request.body.get("thinking", {}).get("type", default_type)
    return request.dialect == "deepseek" and thinking_type != "disabled"


def parse_request(request: Request) -> None:
    system_texts: list[str] = []
    request.tools = [tool["function"]["name"] for tool in request.body.get("tools", [])]
    for message in request.body["messages"]:
        parts = get_content_parts(message)
        texts = [part["text"] for part in parts if part["type"] == "text"]
        request.images += sum(part["type"] == "image_url" for part in parts)
        if message["role"] == "tool":
            request.results.append("\n".join(texts))
        else:
            (request.texts if message["role"] in ("user", "assistant") else system_texts).extend(
                texts
            )
        if reasoning := _extract_reasoning(message):
            request.reasoning.append(reasoning)
        for call in message.get("tool_calls", []):
            arguments = parse_arguments(call["function"]["arguments"])
            request.calls.append(Call(call["function"]["name"], arguments, call["id"]))
    request.system = "\n".join(system_texts)


def _extract_reasoning(message: Json) -> str:
    if details := message.get("reasoning_details"):
        visible_text = "".join(
            detail.get("text") or detail.get("summary") or "" for detail in details
        )
        return visible_text or "".join(parse_token(detail.get("data", ""))[0] for detail in details)
    thinking_text = "".join(
        _extract_thinking_text(part)
        for part in get_content_parts(message)
        if part["type"] == "thinking"
    )
    return message.get("reasoning_content") or message.get("reasoning") or thinking_text


def _extract_thinking_text(part: Json) -> str:
    return "".join(chunk["text"] for chunk in part["thinking"])


def validate_request(request: Request, issuer: SignatureIssuer) -> None:
    body = request.body
    check_fields(
        request, body, "", BODY_SPECS.get(request.dialect, f"model:str {COMPATIBLE_BODY_SPEC}")
    )
    _check_array_not_empty(body, "messages", "messages")
    _check_settings(request)
    _check_tools(request)
    messages = body["messages"]
    for index, message in enumerate(messages):
        _check_message(request, message, f"messages[{index}]")
    _check_tool_pairing(request, messages)
    _check_role_order(request, messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            _check_reasoning(request, message, f"messages.{index}", issuer)


def _check_array_not_empty(container: Json, name: str, field_path: str) -> None:
    reject_unless(
        container.get(name) != [],
        f"Invalid '{field_path}': empty array. Expected an array with minimum length 1, but got an "
        "empty array instead.",
        code="empty_array",
        param=field_path,
    )


def _check_settings(request: Request) -> None:
    body, effort = request.body, request.body.get("reasoning_effort")
    reject_unless(
        request.stream or "stream_options" not in body,
        "The 'stream_options' parameter is only allowed when 'stream' is enabled.",
    )
    check_gpt_settings(request, effort, "reasoning_effort")
    if request.dialect in OPENAI_DIALECTS:
        _check_openai_settings(request, effort)
    for (dialect, pattern), efforts in EFFORTS.items():
        if effort and dialect == request.dialect and re.search(pattern, request.model):
            reject_unless(efforts, "reasoning_effort is not enabled for this model")
            reject_unless(
                effort in efforts, f"`reasoning_effort` must be one of {', '.join(efforts)}"
            )
    if request.dialect == "openrouter":
        reject_unless(
            not {"effort", "max_tokens"} <= body.get("reasoning", {}).keys(),
            'Only one of "reasoning.effort" and "reasoning.max_tokens" can be specified',
        )
    reject_unless(
        not is_deepseek_thinking(request) or body.get("tool_choice", "auto") in ("auto", "none"),
        f"{request.model} does not support this tool_choice",
    )
    if body.get("response_format", {}).get("type") == "json_schema":
        output_format = body["response_format"]["json_schema"]
        field_spec = "name:str schema:dict strict?:bool description?"
        check_fields(request, output_format, "response_format.json_schema", field_spec)
        if output_format.get("strict") and request.dialect in OPENAI_DIALECTS:
            check_openai_schema(
                output_format["schema"], f"response_format '{output_format['name']}'"
            )


def _check_openai_settings(request: Request, effort: str | None) -> None:
    body, model = request.body, request.model
    hint = " Use 'max_completion_tokens' instead."
    reject_parameter("max_tokens" in body and get_gpt_efforts(model), "max_tokens", hint)
    reject_parameter(
        "max_completion_tokens" in body and is_mistral(request), "max_completion_tokens"
    )
    can_disable_reasoning = "none" in (get_gpt_efforts(model) or ())
    should_reject_tools = (get_gpt_version(model) or (0, 0)) >= (5, 6) and not (
        can_disable_reasoning and effort == "none"
    )
    reject_unless(
        not (should_reject_tools and "tools" in body),
        f"Function tools with reasoning_effort are not supported for {model} in "
        "/v1/chat/completions. Please use /v1/responses instead.",
    )


def _check_tools(request: Request) -> None:
    _check_array_not_empty(request.body, "tools", "tools")
    for index, tool in enumerate(request.body.get("tools", [])):
        type_spec = "type?" if request.dialect == "mistral" else "type"
        check_fields(request, tool, f"tools[{index}]", f"{type_spec} function:dict")
        function, field_path = tool["function"], f"tools[{index}].function"
        field_spec = "name:str description?:str parameters?:dict strict?:bool"
        check_fields(request, function, field_path, field_spec)
        check_pattern(function["name"], f"{field_path}.name")
        if function.get("strict") and request.dialect in OPENAI_DIALECTS:
            check_openai_schema(function["parameters"], f"function '{function['name']}'")


def _check_message(request: Request, message: Json, field_path: str) -> None:
    role = message["role"]
    is_known_role = role in MESSAGE_SPECS and (
        role != "developer" or request.dialect not in DIALECTS_WITHOUT_DEVELOPER_ROLE
    )
    reject_unless(
        is_known_role, f"{field_path}.role: unknown variant `{role}`", param=f"{field_path}.role"
    )
    extra_field_spec = (
        ASSISTANT_EXTRA_FIELD_SPECS.get(request.dialect, "*?") if role == "assistant" else ""
    )
    check_fields(request, message, field_path, f"{MESSAGE_SPECS[role]} {extra_field_spec}")
    for index, part in enumerate(get_content_parts(message)):
        _check_part(request, part, f"{field_path}.content[{index}]", role)
    if role != "assistant":
        return
    if request.dialect != "mistral":
        _check_array_not_empty(message, "tool_calls", f"{field_path}.tool_calls")
    reject_unless(
        message.get("content") or message.get("tool_calls"),
        f"{field_path}: Assistant message must have either content or tool_calls, but not none.",
    )
    for index, call in enumerate(message.get("tool_calls", [])):
        _check_call(request, call, f"{field_path}.tool_calls[{index}]")


def _check_part(request: Request, part: Json, field_path: str, role: str) -> None:
    part_type, part_specs = (
        part["type"],
        MISTRAL_PART_SPECS if request.dialect == "mistral" else PART_SPECS,
    )
    reject_unless(
        part_type in part_specs,
        f"Invalid value: '{part_type}'.",
        code="invalid_value",
        param=f"{field_path}.type",
    )
    check_fields(request, part, field_path, part_specs[part_type])
    if part_type == "image_url":
        check_vision_support(request, field_path, part_type)
        reject_unless(
            role == "user",
            f"Invalid '{field_path}'. Image URLs are only allowed for messages with role 'user', "
            f"but this message with role '{role}' contains an image URL.",
        )
        url = part["image_url"]
        check_image_url(url if isinstance(url, str) else url["url"], field_path)
    elif part_type == "text" and get_model_vendor(request) == "anthropic":
        reject_unless(part["text"].strip(), f"{field_path}: text content blocks must be non-empty")


def _check_call(request: Request, call: Json, field_path: str) -> None:
    is_mistral_api = request.dialect == "mistral"
    check_fields(
        request, call, field_path, f"id:str function:dict index? type{'?' * is_mistral_api}"
    )
    function = call["function"]
    check_fields(request, function, f"{field_path}.function", "name:str arguments:str")
    check_pattern(function["name"], f"{field_path}.function.name")
    reject_unless(call["id"], f"Invalid '{field_path}.id': empty string.", code="empty_string")
    if is_mistral(request):
        reject_unless(
            re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]),
            f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.",
            type="invalid_function_call",
            code="3280",
        )
    elif request.dialect in OPENAI_DIALECTS:
        check_length(call["id"], f"{field_path}.id", 40)
    elif get_model_vendor(request) == "anthropic":
        check_pattern(call["id"], f"{field_path}.id")
    if DIALECTS[request.dialect].key_variable is None:
        # A local server parses the arguments to fill in the model's template.
        is_json_object = function["arguments"] and isinstance(
            parse_arguments(function["arguments"]), dict
        )
        reject_unless(is_json_object, f"{field_path}: invalid tool call arguments")


def _check_tool_pairing(request: Request, messages: list[Json]) -> None:
    known_call_ids: set[str] = set()
    pending_call_ids: list[str] = []
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in pending_call_ids:
                raise _create_unmatched_result_error(request, message["tool_call_id"])
            pending_call_ids.remove(message["tool_call_id"])
            continue
        if pending_call_ids:
            raise _create_missing_results_error(request, pending_call_ids)
        pending_call_ids = [call_id["id"] for call_id in message.get("tool_calls", [])]
        for call_id in pending_call_ids:
            reject_unless(
                call_id not in known_call_ids, f"Duplicate value for 'tool_call_id' of '{call_id}'."
            )
            known_call_ids.add(call_id)


def _create_unmatched_result_error(request: Request, call_id: str) -> FakeApiError:
    if request.dialect == "mistral":
        return FakeApiError(
            f"Unexpected tool call id {call_id} in tool results", 400, None, **ORDER_ERROR_FIELDS
        )
    return FakeApiError(
        "Invalid parameter: messages with role 'tool' must be a response to a preceeding message "
        "with 'tool_calls'."
    )


def _create_missing_results_error(request: Request, call_ids: list[str]) -> FakeApiError:
    if request.dialect == "mistral":
        return FakeApiError(
            "Not the same number of function calls and responses", 400, None, **ORDER_ERROR_FIELDS
        )
    return FakeApiError(
        "An assistant message with 'tool_calls' must be followed by tool messages responding to "
        "each 'tool_call_id'. The following tool_call_ids did not have response messages: "
        + ", ".join(call_ids)
    )


def _check_role_order(request: Request, messages: list[Json]) -> None:
    roles = [message["role"] for message in messages]
    if request.dialect == "vllm":
        reject_unless("system" not in roles[1:], "System message must be at the beginning.")
    if not is_mistral(request):
        return
    for pair in itertools.pairwise(roles):
        if pair in (("tool", "user"), ("tool", "system"), ("assistant", "system")):
            message = f"Unexpected role '{pair[1]}' after role '{pair[0]}'"
            raise FakeApiError(message, 400, None, **ORDER_ERROR_FIELDS)
        reject_unless(
            pair != ("user", "user") or DIALECTS[request.dialect].key_variable,
            "Conversation roles must alternate user/assistant/user/assistant/...",
        )
    reject_unless(
        roles[-1] in ("user", "tool") or messages[-1].get("prefix"),
        "Expected last role User or Tool (or Assistant with prefix True) for serving but got "
        + roles[-1],
        **ORDER_ERROR_FIELDS,
    )


def _check_reasoning(
    request: Request, message: Json, field_path: str, issuer: SignatureIssuer
) -> None:
    reject_unless(
        "reasoning_content" in message or not is_deepseek_thinking(request),
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
    )
    invalid_message = f"{field_path}: Invalid `signature` in `thinking` block"
    for part in get_content_parts(message):
        if "signature" in part:
            reject_unless(
                issuer.verify_token(request, _extract_thinking_text(part), part["signature"]),
                invalid_message,
            )
    if request.dialect != "openrouter":
        return
    vendor = get_model_vendor(request)
    for detail in message.get("reasoning_details", []):
        if detail["type"] == "reasoning.encrypted":
            is_valid = issuer.verify_token(request, vendor, detail["data"])
            error_message = f"{field_path}: The encrypted content could not be verified."
        elif detail.get("signature") or vendor == "anthropic":
            signed_content = [vendor, detail.get("text")]
            is_valid, error_message = (
                issuer.verify_token(request, signed_content, detail.get("signature") or ""),
                invalid_message,
            )
        else:
            continue
        reject_unless(is_valid, error_message, upstream=True)
