"""Conversion of ACP content blocks to a prompt."""

import binascii
from collections.abc import Callable
from urllib.parse import unquote

from segue.context.attachments import MAX_TEXT_BYTES
from segue.core.messages import (
    MAX_IMAGE_BYTES,
    ImagePart,
    Json,
    TextPart,
    create_image_part,
    detect_image_type,
)
from segue.host.jsonrpc import INVALID_PARAMS, RpcError
from segue.host.secrets import redact_secrets


def parse_prompt(
    blocks: list[Json], is_path_allowed: Callable[[str], bool]
) -> tuple[str, list[TextPart | ImagePart]]:
    """Return the prompt text of `blocks`, with links inlined, and the list of attachments.

    Clients may attach any open file, so only the link is sent for a path for which
    `is_path_allowed` returns False.
    """

    def is_denied(uri: str) -> bool:
        return uri.startswith("file:///") and not is_path_allowed(_convert_uri_to_path(uri))

    fragments: list[str] = []
    attachments: list[TextPart | ImagePart] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                fragments.append(text)
            case {"type": "resource_link", "uri": str(uri)}:
                # The model reads the file through the permission gate.
                fragments.append(f"<{_convert_uri_to_path(uri)}>")
            case {"resource": {"uri": str(uri)}} if is_denied(uri):
                fragments.append(f"<{_convert_uri_to_path(uri)}>")
            case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
                fragments.append(f"<{_convert_uri_to_path(uri)}>")
                text = redact_secrets(text, ())
                attachments.append(
                    TextPart(f'\n\n<file path="{_convert_uri_to_path(uri)}">\n{text}\n</file>')
                )
            case {"type": "image", "data": str(data)} | {"resource": {"blob": str(data)}}:
                attachments.append(_decode_image(data))
            case _:
                raise _create_params_error(
                    f"Unsupported `prompt` block of type {block.get('type')!r}: expected text, "
                    "image, resource or resource_link."
                )
    texts = (*fragments, *(part.text for part in attachments if isinstance(part, TextPart)))
    if (size_bytes := sum(len(text.encode()) for text in texts)) > MAX_TEXT_BYTES:
        raise _create_params_error(
            f"`prompt` has {size_bytes:,} bytes of text; the limit is 8 MiB. "
            "Link the file so that the model can read it in parts."
        )
    if not (attachments or any(fragment.strip() for fragment in fragments)):
        raise _create_params_error("`prompt` is empty: expected text or an attachment.")
    return "".join(fragments), attachments


def _convert_uri_to_path(uri: str) -> str:
    return unquote(uri.removeprefix("file://")) if uri.startswith("file:///") else uri


def _decode_image(data: str) -> ImagePart:
    try:
        content = binascii.a2b_base64(data)
    except ValueError:
        content = b""
    if (media_type := detect_image_type(content)) is None:
        raise _create_params_error(
            f"Unsupported attachment in `prompt` ({len(content):,} bytes of unknown type): "
            "expected text, PNG, JPEG, GIF or WebP."
        )
    if len(content) > MAX_IMAGE_BYTES:
        raise _create_params_error(
            f"An image in `prompt` has {len(content):,} bytes; the limit is 32 MiB."
        )
    return create_image_part(media_type, content)


def _create_params_error(message: str) -> RpcError:
    return RpcError(INVALID_PARAMS, message)
