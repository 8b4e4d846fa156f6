"""Parses and validates a Messages request."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.images import check_vision_support, read_image
from segue.testing.models import ClaudeCapabilities, get_claude_capabilities
from segue.testing.script import Call, Json, Request
from segue.testing.signatures import SignatureIssuer, encode_canonical_json, parse_token
from segue.testing.validation import check_anthropic_schema, check_fields

BODY_SPEC = """model:str max_tokens:int messages:list system?:str|list tools?:list tool_choice?:dict
    thinking?:dict output_config?:dict stream?:bool cache_control?:dict stop_sequences?:list
    metadata? service_tier? container? context_management? diagnostics? inference_geo? speed?
    temperature? top_p? top_k?"""
BLOCK_SPECS = {
    "text": "type text:str citations?:list|null cache_control?:dict",
    "image": "type source:dict cache_control?:dict",
    "tool_use": "type id:str name:str input:dict caller? cache_control?:dict",
    "tool_result": "type tool_use_id:str content?:str|list is_error?:bool cache_control?:dict",
    "thinking": "type thinking:str signature:str",
    "redacted_thinking": "type data:str",
}
REQUIRED_ROLES = {"image": "user", "tool_result": "user", "tool_use": "assistant"}
OTHER_BLOCK_TYPES_PATTERN = (
    r"document|search_result|compaction|tool_reference|\w+_tool_(use|result)"
)
TOOL_SPEC = """name:str input_schema:dict description?:str strict?:bool cache_control?:dict type?
    defer_loading? eager_input_streaming? input_examples? allowed_callers?"""
THINKING_SPECS = {
    "enabled": "type budget_tokens:int display? block_binding?",
    "adaptive": "type display? block_binding?",
    "between_tools": "type block_binding?",
    "disabled": "type",
}
THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
MEGABYTE = 1024 * 1024


class MergedTurn(NamedTuple):
    """Consecutive messages with the same role, which the server merges into one turn."""

    field_path: str
    role: str
    blocks: list[Json]

    def get_field_values(self, block_type: str, field: str) -> list[str]:
        return [block[field] for block in self.blocks if block["type"] == block_type]


def get_model_capabilities(request: Request) -> ClaudeCapabilities | None:
    return get_claude_capabilities(request.model) if request.dialect == "anthropic" else None


def to_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def merge_turns(body: Json) -> list[MergedTurn]:
    turns: list[MergedTurn] = []
    for index, message in enumerate(body["messages"]):
        if not turns or turns[-1].role != message["role"]:
            turns.append(MergedTurn(f"messages.{index}", message["role"], []))
        turns[-1].blocks.extend(to_blocks(message["content"]))
    return turns


def normalize_block(block: Json) -> Json:
    """Return `block` without cache markers and with string content expanded to text blocks."""
    normalized_block = {key: value for key, value in block.items() if key != "cache_control"}
    if normalized_block.get("type") == "tool_result":
        normalized_block["content"] = [
            normalize_block(inner_block)
            for inner_block in to_blocks(normalized_block.get("content", []))
        ]
    return normalized_block


def compute_prefix_digests(body: Json) -> Iterator[str]:
    """Yield the digest of the prefix of each thinking block in `body`, then of the whole body."""
    digest = hashlib.sha256()
    leading_blocks = [*body.get("tools", []), *to_blocks(body.get("system", []))]
    pending_blocks: list[object] = [normalize_block(block) for block in leading_blocks]
    for turn in merge_turns(body):
        for block in turn.blocks:
            if block["type"] in THINKING_BLOCK_TYPES:
                digest.update(encode_canonical_json(pending_blocks).encode())
                pending_blocks = []
                yield digest.hexdigest()
            pending_blocks.append((turn.role, normalize_block(block)))
    digest.update(encode_canonical_json(pending_blocks).encode())
    yield digest.hexdigest()


def parse_request(request: Request) -> None:
    body = request.body
    request.system = "\n".join(block["text"] for block in to_blocks(body.get("system", [])))
    request.tools = [tool["name"] for tool in body.get("tools", []) if "name" in tool]
    for block in (block for turn in merge_turns(body) for block in turn.blocks):
        match block["type"]:
            case "text":
                request.texts.append(block["text"])
            case "image":
                request.images += 1
            case "thinking":
                request.reasoning.append(block["thinking"] or parse_token(block["signature"])[0])
            case "tool_use":
                request.calls.append(Call(block["name"], block["input"], block["id"]))
            case "tool_result":
                inner_blocks = to_blocks(block.get("content", []))
                request.results.append(
                    "\n".join(b["text"] for b in inner_blocks if b["type"] == "text")
                )
                request.images += sum(b["type"] == "image" for b in inner_blocks)


def validate_request(request: Request, issuer: SignatureIssuer) -> None:
    if request.size > 32 * MEGABYTE:
        raise FakeApiError("Request exceeds the maximum size", 413)
    body = request.body
    check_fields(request, body, "", BODY_SPEC)
    reject_unless(body["max_tokens"] > 0, "max_tokens: Input should be greater than or equal to 1")
    reject_unless(body["messages"], "messages: at least one message is required")
    blocks = list(_validate_blocks(request))
    _check_tools(request)
    _check_cache_markers([body, *body.get("tools", []), *(block for _, block in blocks)])
    _check_images(
        request, [(field_path, block) for field_path, block in blocks if block["type"] == "image"]
    )
    turns = merge_turns(body)
    _check_tool_pairing(turns)
    _check_settings(request)
    if model := get_model_capabilities(request):
        _check_model_settings(request, model)
        _check_final_turn(model, turns[-1], issuer)
    if body.get("thinking", {}).get("type") == "enabled" and request.dialect == "anthropic":
        _check_loop_starts_with_thinking(turns)
    _check_thinking_signatures(
        request, [pair for pair in blocks if pair[1]["type"] in THINKING_BLOCK_TYPES], issuer
    )


def _validate_blocks(request: Request) -> Iterator[tuple[str, Json]]:
    if system := request.body.get("system"):
        yield from _validate_content(request, system, "system", "system")
    for index, message in enumerate(request.body["messages"]):
        field_path = f"messages.{index}"
        check_fields(request, message, field_path, "role:str content:str|list")
        role = message["role"]
        reject_unless(role in ("user", "assistant"), f'{field_path}: Unexpected role "{role}".')
        reject_unless(message["content"], f"{field_path}: all messages must have non-empty content")
        yield from _validate_content(request, message["content"], f"{field_path}.content", role)


def _validate_content(
    request: Request, content: str | list[Json], parent_path: str, role: str
) -> Iterator[tuple[str, Json]]:
    for index, block in enumerate(to_blocks(content)):
        field_path, block_type = f"{parent_path}.{index}", block["type"]
        if block_type in BLOCK_SPECS:
            check_fields(request, block, f"{field_path}.{block_type}", BLOCK_SPECS[block_type])
        elif not re.fullmatch(OTHER_BLOCK_TYPES_PATTERN, block_type):
            raise FakeApiError(
                f"{field_path}: Input tag '{block_type}' does not match any of the expected tags"
            )
        required_role = (
            "assistant"
            if block_type in THINKING_BLOCK_TYPES
            else REQUIRED_ROLES.get(block_type, role)
        )
        reject_unless(
            role == required_role,
            f"{field_path}: `{block_type}` blocks can only be in `{required_role}` messages",
        )
        if block_type == "text":
            reject_unless(block["text"], f"{field_path}: text content blocks must be non-empty")
            message = f"{field_path}: text content blocks must contain non-whitespace text"
            reject_unless(not block["text"].isspace(), message)
        yield field_path, block
        if block_type == "tool_result" and block.get("content"):
            yield from _validate_content(request, block["content"], f"{field_path}.content", role)
            reject_unless(
                not block.get("is_error")
                or all(
                    inner_block["type"] == "text" for inner_block in to_blocks(block["content"])
                ),
                f"{field_path}.tool_result: all content must be type `text` if `is_error` is true",
            )


def _check_tools(request: Request) -> None:
    names = set()
    for index, tool in enumerate(request.body.get("tools", [])):
        if tool.get("type", "custom") != "custom":
            continue
        field_path = f"tools.{index}.custom"
        check_fields(request, tool, field_path, TOOL_SPEC)
        _check_pattern(tool["name"], f"{field_path}.name", "^[a-zA-Z0-9_-]{1,128}$")
        reject_unless(tool["name"] not in names, "tools: Tool names must be unique.")
        names.add(tool["name"])
        schema = tool["input_schema"]
        reject_unless(
            schema.get("type") == "object", f"{field_path}.input_schema.type: should be 'object'"
        )
        if tool.get("strict"):
            check_anthropic_schema(schema, field_path)


def _check_pattern(value: str, field_path: str, pattern: str) -> None:
    reject_unless(
        re.fullmatch(pattern, value), f"{field_path}: String should match pattern '{pattern}'"
    )


def _check_cache_markers(containers: list[Json]) -> None:
    markers = [
        container["cache_control"] for container in containers if "cache_control" in container
    ]
    for marker in markers:
        is_valid = marker.get("type") == "ephemeral" and marker.get("ttl", "5m") in ("5m", "1h")
        reject_unless(is_valid, "cache_control: type should be 'ephemeral', and ttl '5m' or '1h'")
    reject_unless(
        len(markers) <= 4,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(markers)}.",
    )


def _check_images(request: Request, images: list[tuple[str, Json]]) -> None:
    model = get_model_capabilities(request)
    if model and model.version < (4, 6):
        reject_unless(len(images) <= 100, f"too much media: {len(images)} images > 100")
    max_dimension, message_suffix = (
        (2000, " for many-image requests") if len(images) > 20 else (8000, "")
    )
    for field_path, block in images:
        check_vision_support(request, field_path, "image")
        source, field_path = block["source"], f"{field_path}.image.source.base64"
        if source["type"] != "base64" or request.dialect != "anthropic":
            continue
        size, limit = len(source["data"]), 5 * MEGABYTE
        reject_unless(
            size <= limit, f"{field_path}: image exceeds 5 MB maximum: {size} bytes > {limit} bytes"
        )
        image = read_image(source["data"], field_path)
        reject_unless(
            image.media_type == source["media_type"],
            f"{field_path}: Image does not match the provided media type {source['media_type']}",
        )
        reject_unless(
            max(image.width, image.height) <= max_dimension,
            f"{field_path}.data: At least one of the image dimensions exceed max allowed "
            f"size{message_suffix}: {max_dimension} pixels",
        )


def _check_tool_pairing(turns: list[MergedTurn]) -> None:
    known_call_ids: set[str] = set()
    pending_call_ids: list[str] = []
    call_path = ""
    for turn in [*turns, MergedTurn("", "user", [])]:
        for result_id in turn.get_field_values("tool_result", "tool_use_id"):
            reject_unless(
                result_id in pending_call_ids,
                f"{turn.field_path}: unexpected `tool_use_id` found in `tool_result` blocks: "
                f"{result_id}. Each `tool_result` block must have a corresponding `tool_use` block "
                "in the previous message.",
            )
            pending_call_ids.remove(result_id)
        reject_unless(
            not pending_call_ids,
            f"{call_path}: `tool_use` ids were found without `tool_result` blocks immediately "
            f"after: {', '.join(pending_call_ids)}. Each `tool_use` block must have a "
            "corresponding `tool_result` block in the next message.",
        )
        pending_call_ids, call_path = turn.get_field_values("tool_use", "id"), turn.field_path
        for call_id in pending_call_ids:
            _check_pattern(call_id, f"{turn.field_path}.tool_use.id", "^[a-zA-Z0-9_-]+$")
            reject_unless(
                len(call_id) <= 64,
                f"{turn.field_path}.tool_use.id: should have at most 64 characters",
            )
            reject_unless(
                call_id not in known_call_ids, f"{turn.field_path}: `tool_use` ids must be unique"
            )
            known_call_ids.add(call_id)
        _check_server_results(turn, known_call_ids)


def _check_server_results(turn: MergedTurn, known_call_ids: set[str]) -> None:
    for block in turn.blocks:
        if block["type"].endswith("_tool_use"):
            known_call_ids.add(block["id"])
        elif block["type"].endswith("_tool_result"):
            message = (
                f"{turn.field_path}: unexpected `tool_use_id` found in `{block['type']}` blocks"
            )
            reject_unless(block["tool_use_id"] in known_call_ids, message)


def _check_settings(request: Request) -> None:
    body = request.body
    output_config = body.get("output_config", {})
    check_fields(request, output_config, "output_config", "effort?:str format?:dict task_budget?")
    if "format" in output_config:
        check_fields(
            request, output_config["format"], "output_config.format", "type:str schema:dict"
        )
        check_anthropic_schema(output_config["format"]["schema"], "output_config.format.schema")
    thinking = body.get("thinking", {"type": "disabled"})
    thinking_type = thinking.get("type")
    reject_unless(
        thinking_type in THINKING_SPECS,
        f"thinking: Input tag '{thinking_type}' does not match any expected tag",
    )
    check_fields(request, thinking, f"thinking.{thinking_type}", THINKING_SPECS[thinking_type])
    reject_unless(
        "block_binding" not in thinking
        or BINDING_BETA in request.headers.get("anthropic-beta", ""),
        f"thinking.{thinking_type}.block_binding: Extra inputs are not permitted",
    )
    if thinking_type == "enabled":
        budget = thinking["budget_tokens"]
        message = "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
        reject_unless(budget >= 1024, message)
        message = "`max_tokens` must be greater than `thinking.budget_tokens`."
        reject_unless(budget < body["max_tokens"], message)


def _check_model_settings(request: Request, model: ClaudeCapabilities) -> None:
    body = request.body
    thinking_type = body.get("thinking", {}).get("type")
    effort = body.get("output_config", {}).get("effort")
    reject_unless(
        thinking_type is None or thinking_type in model.thinking_types,
        f'"thinking.type.{thinking_type}" is not supported for this model.',
    )
    if effort is not None:
        reject_unless(model.efforts, "This model does not support the effort parameter.")
        reject_unless(
            effort in model.efforts,
            f"This model does not support effort level '{effort}'. "
            f"Supported levels: {', '.join(sorted(model.efforts))}.",
        )
    is_thinking_default = model.version >= (5, 0) and not request.model.startswith(
        "claude-sonnet-5"
    )
    if thinking_type == "between_tools" or (thinking_type == "disabled" and is_thinking_default):
        message = f"\"thinking.type.{thinking_type}\" is not supported at effort level '{effort}'."
        reject_unless(effort not in ("xhigh", "max"), message)
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        reject_unless(
            thinking_type != "enabled",
            "Thinking may not be enabled when tool_choice forces tool use.",
        )
        reject_unless(
            model.can_force_tools, "tool_choice: forcing a tool is not supported for this model."
        )
    if model.version >= (4, 7) or request.headers["anthropic-version"] >= "2026-10-21":
        for name in ("temperature", "top_p", "top_k"):
            reject_unless(name not in body, f"`{name}` is deprecated for this model.")


def _check_final_turn(
    model: ClaudeCapabilities, final_turn: MergedTurn, issuer: SignatureIssuer
) -> None:
    reject_unless(
        final_turn.role == "user"
        or model.version < (4, 6)
        or encode_canonical_json(normalize_block(final_turn.blocks[-1])) in issuer.paused_blocks,
        "This model does not support assistant message prefill. "
        "The conversation must end with a user message.",
    )


def _check_loop_starts_with_thinking(turns: list[MergedTurn]) -> None:
    first_assistant_turn = None
    for turn in turns:
        if turn.role == "assistant":
            first_assistant_turn = first_assistant_turn or turn
        elif any(block["type"] != "tool_result" for block in turn.blocks):
            first_assistant_turn = None
    if first_assistant_turn and turns[-1].role == "user":
        block_type = first_assistant_turn.blocks[0]["type"]
        reject_unless(
            block_type in THINKING_BLOCK_TYPES,
            f"{first_assistant_turn.field_path}.content.0.type: Expected `thinking` or "
            f"`redacted_thinking`, but found `{block_type}`. When `thinking` is enabled, a final "
            "`assistant` message must start with a thinking block.",
        )


def _check_thinking_signatures(
    request: Request, thinking_blocks: list[tuple[str, Json]], issuer: SignatureIssuer
) -> None:
    model = get_model_capabilities(request)
    binding = request.body.get("thinking", {}).get("block_binding", {})
    is_binding_enforced = (
        model
        and model.has_thinking_binding
        and binding.get("prefix_mismatch_behavior") != "drop_block"
    )
    for (field_path, block), prefix in zip(
        thinking_blocks, compute_prefix_digests(request.body), strict=False
    ):
        # The fake never issues a redacted block, so every one is invalid.
        reject_unless(
            "data" not in block, f"{field_path}: Invalid `data` in `redacted_thinking` block"
        )
        invalid_message = f"{field_path}: Invalid `signature` in `thinking` block"
        reject_unless(
            issuer.verify_token(request, block["thinking"], block["signature"]), invalid_message
        )
        reject_unless(
            not is_binding_enforced or parse_token(block["signature"])[1] in ("", prefix),
            f"{invalid_message}. The block is bound to a different conversation.",
        )
