"""The report of what a session retains and loses when it switches to another target."""

from typing import Literal, get_args

from msgspec import Struct

Grade = Literal[
    "exact",  # sent unchanged
    "restructured",  # the same content in another structure
    "compensated",  # segue inserted a placeholder that the target requires
    "degraded",  # some content is omitted
    "refused",  # the session cannot be sent to the target
]
GRADES: tuple[Grade, ...] = get_args(Grade)  # best first


class HandoffItem(Struct, frozen=True):
    subject: str
    count: int
    grade: Grade
    detail: str


class Handoff(Struct, frozen=True):
    source: str | None
    target: str
    grade: Grade  # the worst grade among `items`
    summary: str
    items: tuple[HandoffItem, ...]
    gained: tuple[str, ...]
    lost: tuple[str, ...]
    estimated_tokens: int
    context_window: int | None
    text_sha256: str

    def is_worse_than(self, grade: Grade) -> bool:
        return GRADES.index(self.grade) > GRADES.index(grade)
