"""The `ask` and `continue` subcommands, which run a single turn."""

import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import click
import msgspec

from segue.cli import options
from segue.cli.event_loop import add_stop_signal_handler, run_coroutine
from segue.cli.output import print_notice
from segue.context.attachments import build_prompt_parts, read_piped_input
from segue.controller import AgentOptions, open_controller
from segue.core.errors import UsageError
from segue.core.messages import Json, Part
from segue.ui.oneshot import JsonLinesFrontend, OneShotFrontend

_MAX_SCHEMA_BYTES = 2**20
_STDIN_WAIT_NOTICE = "Waiting for the end of piped input; add `</dev/null` if there is none."
_STDIN_TIMEOUT_SECONDS = 3

_prompt_argument = click.argument("words", nargs=-1, metavar="PROMPT")
_json_option = click.option("--json", "as_json", is_flag=True, help="Print events as JSON Lines.")
_schema_option = click.option(
    "--schema", metavar="FILE", help="Answer in JSON that follows this JSON Schema."
)
_stream_option = click.option(
    "--stream/--no-stream",
    default=None,
    help="Stream the answer (the default on a terminal).",
)


@click.command("ask")
@_prompt_argument
@click.option(
    "-c", "--continue", "latest", is_flag=True, help="Resume this project's latest session."
)
@click.option("--id", "name", metavar="NAME", help="Name the new session.")
@_json_option
@_schema_option
@_stream_option
@options.agent
def ask(
    words: tuple[str, ...],
    latest: bool,
    name: str | None,
    as_json: bool,
    schema: str | None,
    **values: Any,
) -> int:
    """Send one prompt and print the answer.

    Piped input joins the prompt, and @PATH attaches a file or an image.
    """
    return _send_prompt(
        options.build_agent_options(values, latest=latest, name=name), words, as_json, schema
    )


@click.command("continue")
@click.argument("session", metavar="ID")
@_prompt_argument
@_json_option
@_schema_option
@_stream_option
@options.agent
def continue_session(
    session: str, words: tuple[str, ...], as_json: bool, schema: str | None, **values: Any
) -> int:
    """Resume a session, on the same target or another."""
    if " " in session:
        raise UsageError(
            f"Invalid ID {session!r}: a session id contains no spaces. "
            "Pass the id before the prompt, or use `segue ask --continue`."
        )
    return _send_prompt(options.build_agent_options(values, resume=session), words, as_json, schema)


def _send_prompt(
    agent_options: AgentOptions, words: tuple[str, ...], as_json: bool, schema_file: str | None
) -> int:
    schema = _read_schema(schema_file) if schema_file else None
    attached_paths: list[str] = []  # checked later, when the permission rules are loaded
    parts = _build_prompt(list(words), agent_options.directory or os.curdir, attached_paths.append)
    return run_turn(agent_options, parts, as_json, schema, attached_paths)


def run_turn(
    agent_options: AgentOptions,
    parts: list[Part],
    as_json: bool = False,
    schema: Json | None = None,
    attached_paths: Sequence[str] = (),
) -> int:
    """Run one turn with the prompt `parts` and return the process exit status."""
    frontend = (
        JsonLinesFrontend() if as_json else OneShotFrontend(should_buffer_answer=schema is not None)
    )

    async def send_prompt() -> str:
        async with open_controller(agent_options, frontend) as controller:
            for path in attached_paths:
                controller.authorize_and_record_attachment(path)
            if isinstance(frontend, OneShotFrontend):
                frontend.apply_defaults(controller.settings.defaults)
            add_stop_signal_handler(controller.interrupt_job)
            return (await controller.send_prompt(parts, schema)).stop

    return {"end": 0, "cancelled": 130}.get(run_coroutine(send_prompt()), 3)


def _build_prompt(
    words: list[str], directory: str, on_attachment: Callable[[str], object]
) -> list[Part]:
    words = [] if words == ["-"] else words  # "-" conventionally denotes stdin
    if words and words[0].startswith("/"):
        words = _expand_user_command(words, directory)
    has_words = any(word.strip() for word in words)
    parts = build_prompt_parts(words, directory, print_notice, on_attachment) if has_words else []
    if sys.stdin and not sys.stdin.isatty() and _should_read_stdin(has_prompt=has_words):
        notice_timer = threading.Timer(_STDIN_TIMEOUT_SECONDS, print_notice, [_STDIN_WAIT_NOTICE])
        notice_timer.start()
        try:
            parts += read_piped_input(sys.stdin.buffer, print_notice, is_only_input=not parts)
        finally:
            notice_timer.cancel()
    if not parts:
        raise UsageError('PROMPT is empty. Pass one, as in `segue ask "Explain this project."`.')
    return [*parts]


def _should_read_stdin(*, has_prompt: bool) -> bool:
    """Return False if `has_prompt` is set and stdin is a socket that times out.

    The timeout is `_STDIN_TIMEOUT_SECONDS`. Node.js passes a socket to a child process by default
    and never closes it. A pipe has no timeout, because its writer may be slow.
    """
    is_socket = stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode)
    if not (has_prompt and is_socket):
        return True
    if select.select([sys.stdin], [], [], _STDIN_TIMEOUT_SECONDS)[0]:
        return True
    print_notice(
        f"Ignoring stdin, a socket that sent nothing in {_STDIN_TIMEOUT_SECONDS:g} s."
        " To skip this delay, close it or add `</dev/null`."
    )
    return False


def _expand_user_command(words: list[str], directory: str) -> list[str]:
    """Expand `words` if they invoke a user-defined Markdown command; else return them unchanged."""
    from segue.cli.context_loader import open_context_loader
    from segue.commands import registry
    from segue.commands.parsing import create_unknown_command_error, parse_command, starts_with_path
    from segue.context import user_commands

    quoted_words = (f'"{word}"' if " " in word and '"' not in word else word for word in words[1:])
    name, arguments = parse_command(line := " ".join((words[0], *quoted_words))) or ("", "")
    if not name:
        return words
    if name in registry.get_reserved_names():
        raise UsageError(
            f"/{name} is available only in the chat. `segue --help` lists the subcommands."
        )
    with open_context_loader(directory, should_warn_if_untrusted=False) as loader:
        commands_by_name = {
            command.name: command for command in user_commands.discover_commands(loader)
        }
        if name in commands_by_name:
            return [user_commands.expand_command(loader, commands_by_name[name], arguments)]
    if starts_with_path(line):
        return words
    raise create_unknown_command_error(
        name, commands_by_name, "To send it as a prompt, put a space before it."
    )


def _read_schema(path: str) -> Json:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if len(text := file.read(_MAX_SCHEMA_BYTES + 1)) > _MAX_SCHEMA_BYTES:
                raise UsageError(f"Invalid --schema: {path} exceeds the size limit of 1 MiB.")
        return msgspec.json.decode(text, type=dict)
    except OSError as error:
        raise UsageError(f"Cannot read the --schema file {path}: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(
            f"Invalid --schema: {path} exceeds the JSON nesting limit "
            f"(recursion limit {sys.getrecursionlimit():,})."
        ) from None
    except ValueError as error:
        raise UsageError(f"Invalid --schema: {path} is not a UTF-8 JSON object: {error}.") from None
