"""Parses and validates a Responses API request."""

from segue.testing.dialects import OPENAI_DIALECTS
from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.images import check_image_url, check_vision_support
from segue.testing.models import check_gpt_settings
from segue.testing.script import Call, Json, Request, parse_arguments
from segue.testing.signatures import SignatureIssuer, parse_token
from segue.testing.validation import check_fields, check_openai_schema, check_pattern

BODY_SPEC = """model:str input:str|list instructions?:str tools?:list tool_choice? reasoning?:dict
    max_output_tokens?:int store?:bool stream?:bool include?:list text?:dict prompt_cache_key?:str
    previous_response_id?:str|null parallel_tool_calls?:bool prompt_cache_options? metadata?
    prompt_cache_retention? background? context_management? max_tool_calls? moderation? user?
    safety_identifier? service_tier? stream_options? temperature? top_p? top_logprobs?
    truncation?"""
ITEM_SPECS = {
    "message": "role:str content:str|list type? id?:str status? phase?:str|null",
    "function_call": "type call_id:str name:str arguments:str id?:str status? namespace?",
    "function_call_output": "type call_id:str output:str|list id?:str status?",
    "reasoning": "type summary:list id?:str encrypted_content?:str|null content?:list status?",
}
PART_SPECS = {
    "input_text": "type text:str prompt_cache_breakpoint?",
    "input_image": "type image_url?:str file_id? detail?:str prompt_cache_breakpoint?",
    "input_file": "*?",
    "output_text": "type text:str annotations?:list logprobs?",
    "refusal": "type refusal:str",
}
TOOL_SPEC = "type name:str parameters?:dict description?:str|null strict?:bool defer_loading?"
SERVER_TOOLS = ("web_search", "file_search", "code_interpreter", "tool_search", "mcp")
ID_PREFIXES = {"message": "msg", "function_call": "fc", "reasoning": "rs"}
ROLES = ("user", "assistant", "system", "developer")


def get_input_items(body: Json) -> list[Json]:
    items = body["input"]
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def get_item_type(item: Json) -> str:
    return str(item.get("type", "message"))


def parse_request(request: Request) -> None:
    body = request.body
    system_texts = [body["instructions"]] if body.get("instructions") else []
    request.tools = [tool["name"] for tool in body.get("tools", []) if "name" in tool]
    for item in get_input_items(body):
        match get_item_type(item):
            case "message":
                is_conversation_role = item["role"] in ("user", "assistant")
                (request.texts if is_conversation_role else system_texts).extend(
                    _read_parts(request, item["content"])
                )
            case "function_call":
                arguments = parse_arguments(item["arguments"])
                request.calls.append(Call(item["name"], arguments, item["call_id"]))
            case "function_call_output":
                request.results.append("\n".join(_read_parts(request, item["output"])))
            case "reasoning":
                visible_reasoning = "".join(
                    part["text"] for part in item.get("content") or item["summary"]
                )
                request.reasoning.append(
                    parse_token(item.get("encrypted_content") or "")[0] or visible_reasoning
                )
    request.system = "\n".join(system_texts)


def _read_parts(request: Request, content: str | list[Json]) -> list[str]:
    if isinstance(content, str):
        return [content]
    request.images += sum(part["type"] == "input_image" for part in content)
    return [part[key] for part in content for key in ("text", "refusal") if key in part]


def validate_request(request: Request, issuer: SignatureIssuer) -> None:
    check_fields(request, request.body, "", BODY_SPEC)
    reject_unless(request.body["input"], "Missing required parameter: 'input'.", param="input")
    _check_settings(request)
    _check_tools(request)
    items = get_input_items(request.body)
    for index, item in enumerate(items):
        _check_item(request, item, f"input[{index}]")
    _check_tool_pairing(request, items)
    if request.dialect in OPENAI_DIALECTS:
        _check_item_ids(items, issuer)
    for item in items:
        if get_item_type(item) == "reasoning":
            _check_reasoning(request, item, issuer)


def _check_settings(request: Request) -> None:
    body = request.body
    previous_id = body.get("previous_response_id")
    message = f"Previous response with id '{previous_id}' not found."
    reject_unless(not previous_id, message, code="previous_response_not_found")
    reject_unless(
        body.get("max_output_tokens", 16) >= 16,
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.",
    )
    reasoning = body.get("reasoning", {})
    check_fields(request, reasoning, "reasoning", "effort?:str summary?:str context? mode?")
    check_gpt_settings(request, reasoning.get("effort"), "reasoning.effort")
    output_format = body.get("text", {}).get("format", {})
    if output_format.get("type") == "json_schema":
        field_spec = "type name:str schema:dict strict?:bool description?"
        check_fields(request, output_format, "text.format", field_spec)
        check_pattern(output_format["name"], "text.format.name")
        if output_format.get("strict"):
            check_openai_schema(
                output_format["schema"], f"response_format '{output_format['name']}'"
            )


def _check_tools(request: Request) -> None:
    for index, tool in enumerate(request.body.get("tools", [])):
        if tool["type"].startswith(SERVER_TOOLS):
            continue
        check_fields(request, tool, f"tools[{index}]", TOOL_SPEC)
        check_pattern(tool["name"], f"tools[{index}].name")
        if tool.get("strict"):
            check_openai_schema(tool["parameters"], f"function '{tool['name']}'")


def _check_item(request: Request, item: Json, field_path: str) -> None:
    item_type = get_item_type(item)
    if item_type not in ITEM_SPECS:
        is_server_item = item_type.startswith((*SERVER_TOOLS, "compaction"))
        reject_unless(is_server_item, f"Invalid value: '{item_type}'.", param=f"{field_path}.type")
        return
    check_fields(request, item, field_path, ITEM_SPECS[item_type])
    if "call_id" in item:
        check_pattern(item["call_id"], f"{field_path}.call_id")
    if item_type == "function_call":
        check_pattern(item["name"], f"{field_path}.name")
    elif item_type == "function_call_output":
        _check_parts(request, item["output"], f"{field_path}.output", "user")
    elif item_type == "message":
        reject_unless(
            item["role"] in ROLES, f"Invalid value: '{item['role']}'.", param=f"{field_path}.role"
        )
        _check_parts(request, item["content"], f"{field_path}.content", item["role"])


def _check_parts(request: Request, content: str | list[Json], parent_path: str, role: str) -> None:
    part_types = [kind for kind in PART_SPECS if kind.startswith("input") != (role == "assistant")]
    for index, part in enumerate([] if isinstance(content, str) else content):
        field_path, kind = f"{parent_path}[{index}]", part["type"]
        message = (
            f"Invalid value: '{kind}'. Supported values are: {', '.join(map(repr, part_types))}."
        )
        reject_unless(kind in part_types, message, code="invalid_value", param=field_path)
        check_fields(request, part, field_path, PART_SPECS[kind])
        if kind == "input_image":
            check_vision_support(request, field_path, kind)
            if "file_id" not in part:
                check_image_url(part["image_url"], field_path)


def _check_tool_pairing(request: Request, items: list[Json]) -> None:
    is_deepseek = request.dialect == "deepseek"
    known_call_ids: set[str] = set()
    pending_call_ids: list[str] = []
    for item in [*items, {"role": "user"}]:
        item_type, call_id = get_item_type(item), item.get("call_id", "")
        if item_type == "function_call":
            reject_unless(
                call_id not in known_call_ids,
                f"Duplicate function call found with call_id {call_id}.",
            )
            known_call_ids.add(call_id)
            pending_call_ids.append(call_id)
        elif item_type == "function_call_output":
            message = f"No tool call found for function call output with call_id {call_id}."
            reject_unless(call_id in pending_call_ids, message, param="input")
            pending_call_ids.remove(call_id)
        elif (
            pending_call_ids
            and item_type == "message"
            and (is_deepseek or item["role"] != "assistant")
        ):
            noun, param = ("tool", None) if is_deepseek else ("function", "input")
            raise FakeApiError(
                f"No tool output found for {noun} call {pending_call_ids[0]}.", param=param
            )


def _check_item_ids(items: list[Json], issuer: SignatureIssuer) -> None:
    known_item_ids: set[str] = set()
    for index, (item, next_item) in enumerate(zip(items, [*items[1:], {}], strict=True)):
        item_type, item_id = get_item_type(item), item.get("id")
        if item_type == "reasoning":
            has_following_output = next_item.get("role") == "assistant" or get_item_type(
                next_item
            ) not in (
                "message",
                "function_call_output",
            )
            reject_unless(
                has_following_output and (item_id is None or "id" in next_item),
                f"Item '{item_id}' of type 'reasoning' was provided without its required "
                "following item.",
                param="input",
            )
        if item_id is None:
            continue
        field_path, prefix = f"input[{index}].id", ID_PREFIXES.get(item_type, "")
        check_pattern(item_id, field_path)
        message = (
            f"Invalid '{field_path}': '{item_id}'. Expected an ID that begins with '{prefix}'."
        )
        reject_unless(item_id.startswith(prefix), message, code="invalid_value", param=field_path)
        reject_unless(
            item_id not in known_item_ids, f"Duplicate item found with id {item_id}.", param="input"
        )
        known_item_ids.add(item_id)
        required_id = issuer.reasoning_ids_by_item.get(item_id, item_id)
        reject_unless(
            required_id in known_item_ids,
            f"Item '{item_id}' of type '{item_type}' was provided without its required 'reasoning' "
            f"item: '{required_id}'.",
            param="input",
        )


def _check_reasoning(request: Request, item: Json, issuer: SignatureIssuer) -> None:
    item_id = item.get("id")
    if token := item.get("encrypted_content"):
        reject_unless(
            issuer.verify_token(request, None, token) and item_id in (None, parse_token(token)[1]),
            f"The encrypted content for item {item_id or token[:12]} could not be verified.",
            code="invalid_encrypted_content",
        )
    elif request.dialect in OPENAI_DIALECTS:
        is_stored = (request.dialect, issuer.account, item_id) in issuer.stored_reasoning_items
        if not is_stored or request.body.get("store") is False:
            message = (
                f"Item with id '{item_id}' not found. Items are not persisted when `store` is set "
                "to false. Try again with `store` set to true, or remove this item from your input."
            )
            raise FakeApiError(message, 404, param="input")
