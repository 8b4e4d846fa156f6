"""Server-sent event frames and their serialization."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from segue.testing.script import Json

CREATED_TIMESTAMP = 1_800_000_000
MAX_DELTA_CHARACTERS = 16


class SseFrame(NamedTuple):
    """One server-sent event. A string `data` is sent verbatim as a line."""

    data: Json | str
    event: str | None = None
    is_delta: bool = (
        False  # The frame carries content, so a fault may truncate the stream after it.
    )


DONE_FRAME = SseFrame("data: [DONE]")


@dataclass
class ModelResponse:
    """A reply in both its non-streamed form (`body`) and its streamed form (`frames`)."""

    body: Json
    frames: list[SseFrame]


def create_typed_frame(event_type: str, **fields: object) -> SseFrame:
    """Return a frame of `fields` with `event_type` as both its event name and its "type" value."""
    return SseFrame(
        {"type": event_type, **fields}, event_type, event_type.endswith(("_block_delta", ".delta"))
    )


def split_into_deltas(text: str) -> list[str]:
    delta_length = max(1, min(MAX_DELTA_CHARACTERS, len(text) // 3))
    return [text[start : start + delta_length] for start in range(0, len(text), delta_length)]


def truncate_frames(frames: list[SseFrame]) -> list[SseFrame]:
    """Return `frames` up to the second-to-last delta, or up to the only delta."""
    delta_indices = [index for index, frame in enumerate(frames) if frame.is_delta]
    if not delta_indices:
        return frames[:1] if len(frames) > 1 else []
    return frames[: delta_indices[max(0, len(delta_indices) - 2)] + 1]


def encode_json(value: object) -> bytes:
    # `backslashreplace` encodes an unpaired surrogate as its JSON escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def encode_frame(frame: SseFrame, protocol: str) -> bytes:
    line_ending = b"\r\n" if protocol == "gemini" else b"\n"
    if isinstance(frame.data, str):
        return frame.data.encode() + line_ending + line_ending
    event_line = b"event: " + frame.event.encode() + line_ending if frame.event else b""
    padding = b"   " if protocol == "anthropic" else b""
    return (
        event_line
        + b"data: "
        + encode_json(frame.data)[:-1]
        + padding
        + b"}"
        + line_ending
        + line_ending
    )
