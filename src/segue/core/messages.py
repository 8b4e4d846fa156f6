"""Provider-neutral message parts, token usage and tool specifications.

These types are the stored and the exported format: see docs/session-format.md before changing one.
"""

import binascii
from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]

MAX_IMAGE_BYTES = 32 * 2**20

StopReason = Literal[
    "end",
    "tool_calls",
    "pause",  # the provider continues the reply when it is sent back
    "length",
    "refusal",
    "cancelled",
]


class _BasePart(Struct, frozen=True, tag_field="type", omit_defaults=True):
    """Base class of message parts. Only its issuer accepts `opaque` data, such as a signature."""


class TextPart(_BasePart, frozen=True, tag="text"):
    text: str
    phase: str | None = None  # "commentary" or "final_answer", where the model marks it
    opaque: Json | None = None


class ReasoningPart(_BasePart, frozen=True, tag="reasoning"):
    text: str
    opaque: Json | None = None  # None: it cannot be replayed, even to its issuer


class ImagePart(_BasePart, frozen=True, tag="image"):
    media_type: str
    data: str  # base64


class ToolCall(_BasePart, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: Json
    malformed: str | None = None  # the raw argument text, if it is not a JSON object
    opaque: Json | None = None


class ToolResult(_BasePart, frozen=True, tag="tool_result"):
    call_id: str
    name: str
    content: tuple[TextPart | ImagePart, ...]
    is_error: bool = False

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.content if isinstance(part, ImagePart)]


class ServerBlock(_BasePart, frozen=True, tag="server_block"):
    """A server-side operation, such as a web search, that the provider ran. segue never runs it."""

    opaque: Json


Part = TextPart | ReasoningPart | ImagePart | ToolCall | ToolResult | ServerBlock


def detect_image_type(header: bytes) -> str | None:
    """Return the media type that the file `header` indicates, or None for an unsupported format."""
    if header.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if header.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if header.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    if header.startswith(b"RIFF") and header[8:12] == b"WEBP":
        return "image/webp"
    return None


def create_image_part(media_type: str, content: bytes) -> ImagePart:
    return ImagePart(media_type, binascii.b2a_base64(content, newline=False).decode())


def create_error_result(call: ToolCall, message: str) -> ToolResult:
    return ToolResult(call.id, call.name, (TextPart(message),), is_error=True)


def clamp_token_count(reported_count: Any) -> int:
    """Clamp `reported_count` to the range 0 to 2**32, so that sums can be stored and imported."""
    return min(max(0, int(reported_count or 0)), 2**32)


class Usage(Struct, frozen=True):
    input_tokens: int = 0  # includes cached tokens
    output_tokens: int = 0  # includes reasoning tokens
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(getattr(self, n) + getattr(other, n) for n in self.__struct_fields__))


class ModelOrigin(Struct, frozen=True):
    """The server, protocol and model that generated a reply."""

    server: str
    protocol: str
    model: str
    endpoint: str = ""  # digest of the base URL: one server name can point at several vendors
    deployment: str = ""

    def __str__(self) -> str:
        return f"{self.server}:{self.model}"


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: Json  # JSON Schema
