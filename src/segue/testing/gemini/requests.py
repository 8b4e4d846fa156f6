"""Parses and validates a generateContent request."""

import base64
import json
import re
from typing import Any

from segue.testing.errors import reject_unless
from segue.testing.images import read_image
from segue.testing.models import Version, get_gemini_version
from segue.testing.script import Call, Json, Request
from segue.testing.signatures import SignatureIssuer, parse_token
from segue.testing.validation import OPENAPI_UNSUPPORTED_KEYWORDS, check_fields, check_gemini_schema

BODY_SPEC = """contents:list systemInstruction?:dict tools?:list toolConfig?:dict
    generationConfig?:dict safetySettings? cachedContent? continuationToken? serviceTier?"""
CONFIG_SPEC = """maxOutputTokens?:int thinkingConfig?:dict responseMimeType?:str
    responseJsonSchema?:dict responseSchema?:dict responseModalities? stopSequences?
    candidateCount? seed? mediaResolution? temperature? topP? topK? presencePenalty?
    frequencyPenalty?"""
THINKING_SPEC = "includeThoughts?:bool thinkingBudget?:int thinkingLevel?:str"
PART_DATA_SPECS = {
    "text": "",
    "inlineData": "mimeType:str data:str displayName?",
    "functionCall": "name:str args?:dict id?:str",
    "functionResponse": "name:str response:dict id?:str parts?:list",
    **dict.fromkeys(
        ("fileData", "executableCode", "codeExecutionResult", "toolCall", "toolResponse"), "*?"
    ),
}
PART_SPEC = (
    "? ".join(PART_DATA_SPECS) + "? text?:str thought?:bool thoughtSignature?:str videoMetadata?"
)
TOOL_SPEC = "functionDeclarations?:list googleSearch? codeExecution? fileSearch? urlContext?"
DECLARATION_SPEC = """name:str description?:str parameters?:dict parametersJsonSchema?:dict
    responseJsonSchema?"""
# Fields with caller-defined keys, which must not be converted to camelCase.
FREE_FORM_FIELDS = ("args", "response", "parameters", "parametersJsonSchema", "responseJsonSchema")
SKIP_VALIDATION_SIGNATURE = "skip_thought_signature_validator"
PLACEHOLDER_SIGNATURES = (
    SKIP_VALIDATION_SIGNATURE,
    base64.b64encode(SKIP_VALIDATION_SIGNATURE.encode()).decode(),
)
TRAILING_MODEL_TURN_MESSAGE = "Requests ending with a model turn are not supported."


def convert_keys_to_camel_case(value: Any) -> Any:
    """Convert the keys in `value` to camelCase, because Google's API also accepts snake_case keys
    and its SDK sends them.
    """
    if isinstance(value, list):
        return [convert_keys_to_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted_fields = {}
    for key, item in value.items():
        name = re.sub(r"_(.)", lambda match: match[1].upper(), key) if "_" in key else key
        converted_fields[name] = (
            item
            if name in (*FREE_FORM_FIELDS, "responseSchema")
            else convert_keys_to_camel_case(item)
        )
    return converted_fields


def get_signed_content(part: Json) -> object:
    if call := part.get("functionCall"):
        return [call["name"], call.get("args", {})]
    return part.get("text")


def _get_part_values(content: Json, field_name: str) -> list[Json]:
    return [part[field_name] for part in content.get("parts", []) if field_name in part]


def _get_declarations(body: Json) -> list[Json]:
    return [
        declaration
        for tool in body.get("tools", [])
        for declaration in tool.get("functionDeclarations", [])
    ]


def parse_request(request: Request) -> None:
    body = convert_keys_to_camel_case(request.body)
    request.system = "\n".join(
        map(str, _get_part_values(body.get("systemInstruction", {}), "text"))
    )
    request.tools = [declaration["name"] for declaration in _get_declarations(body)]
    for content in body["contents"]:
        parts = content["parts"]
        request.texts += [p["text"] for p in parts if p.get("text") and not p.get("thought")]
        signed_reasoning = [
            parse_token(part["thoughtSignature"])[0] for part in parts if "thoughtSignature" in part
        ]
        visible_reasoning = "".join(part.get("text", "") for part in parts if part.get("thought"))
        request.reasoning += list(filter(None, signed_reasoning)) or (
            [visible_reasoning] if visible_reasoning else []
        )
        request.images += len(_get_part_values(content, "inlineData"))
        for call in _get_part_values(content, "functionCall"):
            request.calls.append(Call(call["name"], call.get("args", {}), call.get("id")))
        for result in _get_part_values(content, "functionResponse"):
            request.results.append(_extract_result_text(result["response"]))
            request.images += len(_get_part_values(result, "inlineData"))


def _extract_result_text(response: Json) -> str:
    text = response.get("output", response.get("error"))
    return text if isinstance(text, str) else json.dumps(response, ensure_ascii=False)


def validate_request(request: Request, issuer: SignatureIssuer) -> None:
    body, version = convert_keys_to_camel_case(request.body), get_gemini_version(request.model)
    check_fields(request, body, "", BODY_SPEC)
    contents = body["contents"]
    reject_unless(contents, "* GenerateContentRequest.contents: contents is not specified")
    if "systemInstruction" in body:
        _check_content(request, body["systemInstruction"], "system_instruction", version)
    for index, content in enumerate(contents):
        _check_content(request, content, f"contents[{index}]", version)
        reject_unless(
            content.get("role", "user") in ("user", "model"),
            "Please use a valid role: user, model.",
        )
    _check_tools(request, body)
    _check_config(request, body, version)
    _check_turns(contents)
    if version and version >= (3, 6):
        reject_unless(contents[-1].get("role") != "model", TRAILING_MODEL_TURN_MESSAGE)
    if version and version >= (3, 0):
        _check_current_turn_is_signed(contents)
    for part in (part for content in contents for part in content["parts"]):
        token = part.get("thoughtSignature", SKIP_VALIDATION_SIGNATURE)
        reject_unless(
            token in PLACEHOLDER_SIGNATURES
            or issuer.verify_token(request, get_signed_content(part), token),
            "Corrupted thought signature.",
        )


def _check_content(
    request: Request, content: Json, parent_path: str, version: Version | None
) -> None:
    check_fields(request, content, parent_path, "parts:list role?:str")
    reject_unless(
        content["parts"], f"* GenerateContentRequest.{parent_path}.parts: must not be empty."
    )
    for index, part in enumerate(content["parts"]):
        field_path = f"{parent_path}.parts[{index}]"
        check_fields(request, part, field_path, PART_SPEC)
        data_fields = part.keys() & PART_DATA_SPECS.keys()
        reject_unless(
            len(data_fields) == 1,
            f"* GenerateContentRequest.{field_path}.data: required oneof field 'data' must have "
            "one initialized field",
        )
        for kind in data_fields - {"text"}:
            check_fields(request, part[kind], f"{field_path}.{kind}", PART_DATA_SPECS[kind])
        result = part.get("functionResponse", {})
        reject_unless(
            not result.get("parts") or not version or version >= (3, 0),
            "Multimodal function responses are not supported for this model.",
        )
        for blob in [
            *_get_part_values({"parts": [part]}, "inlineData"),
            *_get_part_values(result, "inlineData"),
        ]:
            kind = blob["mimeType"]
            reject_unless(not result or kind != "image/gif", f"Unsupported MIME type: {kind}")
            if kind.startswith("image/"):
                read_image(blob["data"], field_path)


def _check_tools(request: Request, body: Json) -> None:
    for index, tool in enumerate(body.get("tools", [])):
        check_fields(request, tool, f"tools[{index}]", TOOL_SPEC)
    calling_config = body.get("toolConfig", {}).get("functionCallingConfig")
    reject_unless(
        calling_config is None or _get_declarations(body),
        "Function calling config is set without function_declarations.",
    )
    names = set()
    for index, declaration in enumerate(_get_declarations(body)):
        field_path = f"tools[0].function_declarations[{index}]"
        check_fields(request, declaration, field_path, DECLARATION_SPEC)
        name = declaration["name"]
        reject_unless(
            re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,63}", name),
            f"* GenerateContentRequest.{field_path}.name: Invalid function name. Must start with a "
            "letter or an underscore. Must be alphameric (a-z, A-Z, 0-9), underscores (_), dots "
            "(.), colons (:), or dashes (-), with a maximum length of 64.",
        )
        reject_unless(name not in names, f"Duplicate function declaration found: {name}")
        names.add(name)
        check_gemini_schema(
            declaration.get("parameters", {}),
            f"{field_path}.parameters",
            OPENAPI_UNSUPPORTED_KEYWORDS,
        )
        if calling_config and calling_config.get("mode") == "VALIDATED":
            check_gemini_schema(declaration.get("parametersJsonSchema", {}), field_path)


def _check_config(request: Request, body: Json, version: Version | None) -> None:
    config = body.get("generationConfig", {})
    check_fields(request, config, "generation_config", CONFIG_SPEC)
    is_json_requested = config.get("responseMimeType") == "application/json"
    if "responseJsonSchema" in config:
        reject_unless(
            is_json_requested,
            "response_json_schema needs the response mime type 'application/json'",
        )
        check_gemini_schema(config["responseJsonSchema"], "generation_config.response_json_schema")
    reject_unless(
        not (is_json_requested and _get_declarations(body) and version and version < (3, 0)),
        "Function calling with a response mime type: 'application/json' is unsupported",
    )
    thinking_config = config.get("thinkingConfig", {})
    check_fields(request, thinking_config, "generation_config.thinking_config", THINKING_SPEC)
    reject_unless(
        not {"thinkingBudget", "thinkingLevel"} <= thinking_config.keys(),
        "You can only set only one of thinking budget and thinking level.",
    )
    if version:
        _check_thinking_config(thinking_config, version, request.model)
    elif request.model.startswith("gemma-4"):
        _check_thinking_level(thinking_config, ("MINIMAL", "HIGH"))


def _check_thinking_config(thinking_config: Json, version: Version, model: str) -> None:
    is_pro_model = "-pro" in model
    reject_unless(
        thinking_config.get("thinkingBudget") != 0 or (version < (3, 0) and not is_pro_model),
        "Budget 0 is invalid. This model only works in thinking mode.",
    )
    if "thinkingLevel" not in thinking_config:
        return
    reject_unless(version >= (3, 0), "Thinking level is not supported for this model.")
    levels = ["LOW", "MEDIUM", "HIGH"]
    if not is_pro_model and version < (3, 7):
        levels.append("MINIMAL")
    if version >= (4, 0) and not model.endswith(("argon", "carbon")):
        levels.append("XHIGH")
    _check_thinking_level(thinking_config, tuple(levels))


def _check_thinking_level(thinking_config: Json, levels: tuple[str, ...]) -> None:
    level = thinking_config.get("thinkingLevel", "HIGH").upper()
    reject_unless(level in levels, f"Thinking level {level} is not supported for this model.")


def _check_turns(contents: list[Json]) -> None:
    reject_unless(
        contents[0].get("role") != "model", "Please ensure that the first turn is a user turn."
    )
    for previous_content, content in zip([{}, *contents], [*contents, {}], strict=True):
        calls, results = (
            _get_part_values(previous_content, "functionCall"),
            _get_part_values(content, "functionResponse"),
        )
        reject_unless(
            not _get_part_values(content, "functionCall")
            or (content.get("role") == "model" and previous_content.get("role") != "model"),
            "Please ensure that function call turn comes immediately after a user turn or after "
            "a function response turn.",
        )
        reject_unless(
            not results or (calls and content.get("role") != "model"),
            "Please ensure that function response turn comes immediately after a function call "
            "turn.",
        )
        reject_unless(
            len(calls) == len(results),
            "Please ensure that the number of function response parts is equal to the number of "
            "function call parts of the function call turn.",
        )
        for call, result in zip(calls, results, strict=True):
            reject_unless(
                call["name"] == result["name"] and call.get("id") in (None, result.get("id")),
                "Please ensure that each function response has the name and id of its function "
                f"call, in call order: expected `{call['name']}`.",
            )
        if results:
            first_result_index = next(
                i for i, part in enumerate(content["parts"]) if "functionResponse" in part
            )
            reject_unless(
                not any("text" in part for part in content["parts"][first_result_index:]),
                TRAILING_MODEL_TURN_MESSAGE,
            )


def _check_current_turn_is_signed(contents: list[Json]) -> None:
    for position, content in reversed(list(enumerate(contents, 1))):
        if content.get("role") != "model" and not _get_part_values(content, "functionResponse"):
            return
        if first_call := next((part for part in content["parts"] if "functionCall" in part), None):
            reject_unless(
                first_call.get("thoughtSignature"),
                "Function call is missing a thought_signature in functionCall parts. This is "
                "required for tools to work correctly. Additional data, function call "
                f"`default_api:{first_call['functionCall']['name']}` , position {position}.",
            )
