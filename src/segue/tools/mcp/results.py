"""Conversion of MCP call results to text, JSON values and images."""

import binascii
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import mcp_types
import msgspec

from segue.core.errors import ToolError
from segue.core.messages import MAX_IMAGE_BYTES, ImagePart, create_image_part, detect_image_type


class McpResult(NamedTuple):
    """The text or structured value of an MCP tool call, and its images."""

    value: str | dict[str, Any] | list[Any]
    images: tuple[ImagePart, ...]


def convert_result(
    result: mcp_types.CallToolResult, mask_secrets: Callable[[str], str]
) -> McpResult:
    parts = [_convert_block(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    images = tuple(part for part in parts if isinstance(part, ImagePart))
    base64_payloads = {_get_base64_data(block) for block in result.content} - {""}
    structured_content = map_string_values(
        result.structured_content, lambda value: "[binary]" if value in base64_payloads else value
    )
    if result.is_error:
        raise ToolError(
            mask_secrets(text or _encode_json(structured_content or "The tool failed."))
        )
    if structured_content is None or _is_text_wrapper(structured_content, text):
        return McpResult(mask_secrets(text), images)
    json_text = mask_secrets(_encode_json(structured_content))
    if isinstance(structured_content, dict | list) and (
        not text or _is_json_encoding_of(text, structured_content)
    ):
        with contextlib.suppress(ValueError):  # Masking a numeric secret makes the JSON invalid.
            return McpResult(msgspec.json.decode(json_text), images)
    return McpResult(f"{mask_secrets(text)}\n{json_text}".lstrip(), images)


def map_string_values(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of the JSON `value` with `transform` applied to each string value."""
    if isinstance(value, dict):
        return {key: map_string_values(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_string_values(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def _get_base64_data(block: mcp_types.ContentBlock) -> str:
    """Return the base64 data of `block`, which servers duplicate in structured content."""
    return getattr(block, "data", "") or getattr(getattr(block, "resource", None), "blob", "")


def _convert_block(block: mcp_types.ContentBlock) -> str | ImagePart:
    match block:
        case mcp_types.TextContent():
            return block.text
        case mcp_types.ImageContent():
            return (
                _decode_image(block.data) or f"[An image ({block.mime_type}) that cannot be shown.]"
            )
        case mcp_types.ResourceLink():
            return f"[Resource {block.name}: {block.uri}]"
        case mcp_types.EmbeddedResource(resource=mcp_types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case mcp_types.EmbeddedResource(resource=mcp_types.BlobResourceContents() as resource):
            return _decode_image(resource.blob) or f"[Resource {resource.uri}: binary, omitted.]"
    return f"[Content of type {block.type}, omitted.]"


def _decode_image(data: str) -> ImagePart | None:
    """Decode base64 `data` as an image, or return None if it is invalid or too large.

    The media type is detected from the content, because providers reject a mismatch.
    """
    try:
        content = binascii.a2b_base64(data)
    except ValueError:
        return None
    media_type = detect_image_type(content)
    return (
        create_image_part(media_type, content)
        if media_type and len(content) <= MAX_IMAGE_BYTES
        else None
    )


def _is_text_wrapper(structured_content: object, text: str) -> bool:
    """Return whether `structured_content` only wraps `text`, as in `{"result": text}`."""
    if not isinstance(structured_content, dict) or len(structured_content) != 1:
        return False
    [value] = structured_content.values()
    return value == text or (isinstance(value, int | float) and _is_json_encoding_of(text, value))


def _is_json_encoding_of(text: str, structured_content: object) -> bool:
    try:
        return bool(msgspec.json.decode(text) == structured_content)
    except (ValueError, RecursionError):
        return False


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
