"""The steps of a script, and the parsed request that a callable step receives."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Json = dict[str, Any]
Stop = Literal["length", "refusal", "pause"]
FaultKind = Literal[
    "rate_limit", "quota", "overloaded", "cut", "silence", "stream_error", "empty", "overflow"
]


@dataclass(frozen=True)
class Call:
    """A scripted tool call. String `arguments` are sent verbatim if the protocol uses a string."""

    name: str
    arguments: Json | str = field(default_factory=dict)
    id: str | None = None

    @property
    def source(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Reply:
    """A scripted model reply. `usage` is (input tokens, output tokens)."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    stop: Stop | None = None
    usage: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.stop not in (None, *get_args(Stop)):
            raise ValueError(f"unknown stop {self.stop!r}; use one of {get_args(Stop)}")


@dataclass(frozen=True)
class Fault:
    """A scripted failure.

    If `kind` is "cut", "silence" or "stream_error", a prefix of the reply `after` is sent first.
    """

    kind: FaultKind
    after: Reply | None = None
    retry_after: float = 0.01

    def __post_init__(self) -> None:
        if self.kind not in get_args(FaultKind):
            raise ValueError(f"unknown fault {self.kind!r}; use one of {get_args(FaultKind)}")


@dataclass
class Request:
    """A received model request, with its content parsed into protocol-independent fields."""

    dialect: str
    protocol: str
    model: str = ""
    path: str = ""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    body: Json = field(default_factory=dict, repr=False)
    size: int = 0
    stream: bool = False
    rejection: str | None = None
    truncated: bool = False
    tokens: int = 0
    system: str = ""
    tools: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    images: int = 0
    reasoning: list[str] = field(default_factory=list)


Responder = Callable[[Request], Reply | Fault]
Step = Reply | Fault | Responder


def parse_arguments(arguments: Json | str) -> Json | str:
    """Return `arguments` parsed as a JSON object, or unchanged if they are not one."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments or "{}")
    except ValueError:
        return arguments
    return value if isinstance(value, dict) else arguments


def count_tokens(*texts: str) -> int:
    return -(-len("".join(texts).encode(errors="replace")) // 4)


def count_prompt_tokens(request: Request) -> int:
    tools = request.body.get("tools")
    return count_tokens(
        request.system,
        json.dumps(tools, ensure_ascii=False) if tools else "",
        *request.texts,
        *request.reasoning,
        *request.results,
        *(call.name + call.source for call in request.calls),
    )


def compute_usage(request: Request, reply: Reply) -> tuple[int, int, int]:
    """Return the (input, output, reasoning) token counts for `request` and `reply`.

    The output count includes the reasoning count.
    """
    calls = (call.name + call.source for call in reply.calls)
    input_tokens, output_tokens = reply.usage or (
        request.tokens,
        count_tokens(reply.text, reply.reasoning, *calls),
    )
    return input_tokens, output_tokens, min(output_tokens, count_tokens(reply.reasoning))
