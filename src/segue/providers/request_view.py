"""The projected form of a session, which codecs encode."""

from typing import Literal

from msgspec import Raw, Struct

from segue.core.messages import Json, Part, ToolSpec

MessageRole = Literal["user", "assistant", "tool"]

IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")


class HistoryConstraints(Struct, frozen=True, kw_only=True):
    """The constraints that a target imposes on the message history."""

    call_id_pattern: str = r"[A-Za-z0-9_-]{1,64}"
    image_types: tuple[str, ...] = IMAGE_TYPES
    allows_images_in_results: bool = True
    supports_reasoning_replay: bool = True  # applies only to reasoning that the target issued
    supports_cross_model_reasoning: bool = False
    requires_alternating_roles: bool = False  # no consecutive user messages
    requires_reply_after_results: bool = False  # no user message directly after a tool message
    unsigned_call_compensation: str = ""  # describes how calls without reasoning are encoded


class ProjectedMessage(Struct):
    """One message of a request. A "tool" message has all results of a reply, in call order."""

    role: MessageRole
    parts: tuple[Part, ...]
    encoded_items: list[Raw] | None = None  # cached by the codec, so each message is encoded once


class RequestView(Struct, frozen=True, kw_only=True):
    """The content of one request, projected for a target that issued all its `opaque` data."""

    system: str
    tools: tuple[ToolSpec, ...]
    messages: list[ProjectedMessage]
    digest: str  # of the fields above
    cache_key: str = ""
    is_cacheable: bool = (
        True  # False: no later request extends this one, so it has no cache markers
    )
    schema: Json | None = None  # the JSON Schema for the answer
