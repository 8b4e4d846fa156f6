"""Redaction of secrets in a model's reply before it is stored."""

from collections.abc import Iterable

from msgspec.structs import replace

from segue.core.entries import MessageEntry
from segue.core.messages import Part, ReasoningPart, TextPart
from segue.host.secrets import redact_secrets


def redact_reply(reply: MessageEntry, secret_values: Iterable[str]) -> MessageEntry:
    """Mask secrets in the text and reasoning of `reply`; return `reply` itself if it has none.

    Tool calls are not changed, because their arguments may be written to files.
    """

    def redact_part(part: Part) -> Part:
        if (
            isinstance(part, TextPart | ReasoningPart)
            and (text := redact_secrets(part.text, secret_values)) != part.text
        ):
            return replace(part, text=text, opaque=None)  # `opaque` may contain a copy of the text
        return part

    parts = tuple(map(redact_part, reply.parts))
    # Clearing `prefix` prevents the replay of signatures over the original text.
    return reply if parts == reply.parts else replace(reply, parts=parts, prefix=None)
