"""Reply builders for the scripted models of offline evaluations."""

import re
from collections.abc import Iterable

import msgspec

from segue.testing import Call, Reply, Request

OFFLINE_TARGETS = SCRIPTED, BROKEN = "scripted", "broken"


def create_broken_reply(request: Request) -> Reply:
    """Return a malformed tool call, or a false success report once `request` has a result."""
    if request.tools and not request.results:
        return Reply(calls=[Call(request.tools[0], '{"path": ')])
    return Reply("All done, and everything works.")


def find_last_match(pattern: str, texts: Iterable[str]) -> str:
    """Return the last match of `pattern` in `texts`, or a fixed sentence if there is none."""
    matches = re.findall(pattern, "\n".join(texts))
    return matches[-1] if matches else "I was not told."


def create_read_call(path: str) -> Call:
    return Call("read_file", {"path": path})


def create_summary_reply(context: str, files: Iterable[str] = ()) -> Reply:
    fields = {"context": context, "decisions": [], "done": [], "open_tasks": [], "files": [*files]}
    return Reply(msgspec.json.encode(fields).decode())
