"""Each agent's native tool calls for a step, as its own prompt recommends them."""

import difflib
import shlex
from collections.abc import Sequence
from pathlib import Path

from replay_fixes import Hunk, LineRange
from wire import Call, Json


class CallFactory:
    def __init__(self, project: Path) -> None:
        self.project = project

    def run_command(self, command: str) -> Call:
        raise NotImplementedError

    def read_file(self, path: str, line_range: LineRange | None) -> Call:
        raise NotImplementedError

    def edit_file(self, path: str, hunks: Sequence[Hunk]) -> list[Call]:
        """Return the calls of one reply."""
        raise NotImplementedError

    def search_files(self, step: Json) -> Call:
        """No peer declares a search tool by default, so each runs ripgrep."""
        words = ["rg", "-n"]
        for key, flag in (("glob", "-g"), ("before", "-B"), ("after", "-A")):
            if key in step:
                words += [flag, str(step[key])]
        return self.run_command(shlex.join([*words, step["search"], step["path"]]))


class SegueCalls(CallFactory):
    def run_command(self, command: str) -> Call:
        return Call("bash", {"command": command})

    def read_file(self, path: str, line_range: LineRange | None) -> Call:
        return Call(
            "read_file", {"path": path} | _name_range(line_range, "start_line", "max_lines")
        )

    def edit_file(self, path: str, hunks: Sequence[Hunk]) -> list[Call]:
        edits = _name_edits(hunks, "old_string", "new_string")
        return [Call("edit_file", {"path": path} | edit) for edit in edits]  # `edits` is undeclared

    def search_files(self, step: Json) -> Call:
        options = {key: value for key, value in step.items() if key != "search"}
        return Call("search_files", {"pattern": step["search"]} | options)


class PiCalls(CallFactory):
    def run_command(self, command: str) -> Call:
        return Call("bash", {"command": command})

    def read_file(self, path: str, line_range: LineRange | None) -> Call:
        return Call("read", {"path": path} | _name_range(line_range, "offset", "limit"))

    def edit_file(self, path: str, hunks: Sequence[Hunk]) -> list[Call]:
        return [Call("edit", {"path": path, "edits": _name_edits(hunks, "oldText", "newText")})]


class ClaudeCodeCalls(CallFactory):
    def run_command(self, command: str) -> Call:
        return Call("Bash", {"command": command})

    def read_file(self, path: str, line_range: LineRange | None) -> Call:
        arguments = {"file_path": str(self.project / path)}
        return Call("Read", arguments | _name_range(line_range, "offset", "limit"))

    def edit_file(self, path: str, hunks: Sequence[Hunk]) -> list[Call]:
        edits = _name_edits(hunks, "old_string", "new_string")
        return [Call("Edit", {"file_path": str(self.project / path)} | edit) for edit in edits]


class CodexCalls(CallFactory):
    def run_command(self, command: str) -> Call:
        return Call("exec_command", {"cmd": command})

    def read_file(self, path: str, line_range: LineRange | None) -> Call:
        program = "sed -n '{},{}p'".format(*line_range) if line_range else "cat"
        return self.run_command(f"{program} {shlex.quote(path)}")

    def edit_file(self, path: str, hunks: Sequence[Hunk]) -> list[Call]:
        lines = ["apply_patch <<'PATCH'", "*** Begin Patch", f"*** Update File: {path}"]
        for hunk in hunks:
            context = len(hunk.old_lines)
            diff = difflib.unified_diff(hunk.old_lines, hunk.new_lines, n=context, lineterm="")
            lines += ["@@", *list(diff)[3:]]  # without the two file headers and the range
        return [self.run_command("\n".join([*lines, "*** End Patch", "PATCH"]))]


# By table of peers.toml. segue and pi use the same protocol and model.
CALL_FACTORIES: dict[str, type[CallFactory]] = {
    "segue-anthropic": SegueCalls,
    "pi": PiCalls,
    "codex": CodexCalls,
    "claude-code": ClaudeCodeCalls,
}


def _name_range(line_range: LineRange | None, start_name: str, count_name: str) -> Json:
    if not line_range:
        return {}
    return {start_name: line_range[0], count_name: line_range[1] - line_range[0] + 1}


def _name_edits(hunks: Sequence[Hunk], old_name: str, new_name: str) -> list[Json]:
    return [
        {old_name: "\n".join(hunk.old_lines), new_name: "\n".join(hunk.new_lines)} for hunk in hunks
    ]
