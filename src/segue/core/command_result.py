"""The result of a command, and its text form: the output, then bracketed status lines."""

import re

import msgspec

_NO_OUTPUT = "[no output]"
_FAILURE_LINE = r"\[(?:exit code (\d{1,3})|timed out after [\d.e+-]+ s)\]"


class CommandResult(msgspec.Struct, frozen=True, kw_only=True):
    output: str  # stdout and stderr, in the order of writing
    exit_code: int | None  # None while the command runs
    has_timed_out: bool = False
    timeout_seconds: float = 0
    is_truncated: bool = False  # `output` then contains a notice in place of the omitted part
    notes: tuple[str, ...] = ()

    def format_text(self, empty_text: str = _NO_OUTPUT) -> str:
        """Format the output, the notes and a status line, which is omitted for exit code 0.

        Return `empty_text` if the result would be blank.
        """
        lines = [self.output.rstrip("\n"), *(f"[{note}]" for note in self.notes)]
        if self.has_timed_out:
            lines.append(f"[timed out after {self.timeout_seconds:g} s]")
        elif self.exit_code is None:
            lines.append("[running]")
        elif self.exit_code:
            lines.append(f"[exit code {self.exit_code}]")
        text = "\n".join(filter(None, lines))
        return text if text.strip() else empty_text


class _LegacyCommandResult(msgspec.Struct):
    """The JSON format in which version 0.1.0 stored a command's result."""

    exit_code: int | None
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False


def parse_stored_result(tool_name: str, text: str) -> CommandResult | None:
    """Parse the stored result `text` of `tool_name` for display; the log stores no other fields.

    Return None if `text` is not recognizable as the result of a command.
    """
    if text.startswith('{"exit_code"'):
        try:
            legacy_result = msgspec.json.decode(text, type=_LegacyCommandResult)
        except ValueError:
            pass
        else:
            output = "\n".join(
                filter(None, (legacy_result.stdout.rstrip(), legacy_result.stderr.rstrip()))
            )
            return CommandResult(
                output=output,
                exit_code=legacy_result.exit_code,
                has_timed_out=legacy_result.timed_out,
            )
    output, _, last_line = text.rpartition("\n")
    if match := re.fullmatch(_FAILURE_LINE, last_line):
        exit_code = int(match[1]) if match[1] else None
        return CommandResult(output=output, exit_code=exit_code, has_timed_out=exit_code is None)
    return (
        CommandResult(output=strip_status_line(text), exit_code=0) if tool_name == "bash" else None
    )


def strip_status_line(text: str) -> str:
    """Remove the final status line of `text`, for a frontend that displays it separately."""
    output, _, last_line = text.rpartition("\n")
    return output if text == _NO_OUTPUT or re.fullmatch(_FAILURE_LINE, last_line) else text


def describe_failure(result: CommandResult) -> str:
    """Return a short failure label for `result`, or an empty string if the command succeeded."""
    if result.has_timed_out:
        return "timed out"
    return f"exit {result.exit_code}" if result.exit_code else ""
