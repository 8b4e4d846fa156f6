"""Frontends of `segue ask`. They write only the answer or the JSON events to stdout."""

import asyncio
import os
import sys
from typing import TYPE_CHECKING

import msgspec

from segue.config.settings import DefaultsConfig
from segue.core.events import (
    Answer,
    Event,
    HandedOff,
    Notice,
    NullFrontend,
    Question,
    ReasoningDelta,
    ReplyEnded,
    Result,
    TextDelta,
    ToolFinished,
    ToolStarted,
    TurnStarted,
)
from segue.core.text import escape_control_characters, replace_surrogates
from segue.ui import labels, wrap_for_stderr

if TYPE_CHECKING:
    from segue.ui.live import LiveFrontend

# Importing the renderer any earlier would delay the first request.
_RENDERER_IMPORT_DELAY_SECONDS = 0.1


class JsonLinesFrontend(NullFrontend):
    """Writes each event to stdout as one line of JSON."""

    def show_event(self, event: Event) -> None:
        if isinstance(event, Notice):
            event = msgspec.structs.replace(event, text=replace_surrogates(event.text))
        _write_stdout(msgspec.json.encode(event).decode() + "\n")


class OneShotFrontend:
    """Writes the answer to stdout and progress to stderr, or uses `LiveFrontend` on a terminal."""

    def __init__(self, *, should_buffer_answer: bool) -> None:
        """If `should_buffer_answer` is set, print the answer only after validation."""
        self.can_ask = bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()
        self._should_buffer_answer = should_buffer_answer
        self._is_streaming = self._should_show_reasoning = False
        self._reply_chunks: list[str] = []  # text deltas of the current reply
        self._previous_reply_text = ""  # buffered until it is known not to be the final answer
        self._is_stderr_line_open = False
        # This is set only if stdout is a terminal that supports redrawing.
        self._live_defaults: DefaultsConfig | None = None
        self._target = ""
        self._live_frontend: LiveFrontend | None = None
        self._load_timer: asyncio.TimerHandle | None = None

    def apply_defaults(self, defaults: DefaultsConfig) -> None:
        should_stream = sys.stdout.isatty() if defaults.stream is None else defaults.stream
        self._is_streaming = should_stream and not self._should_buffer_answer
        self._should_show_reasoning = defaults.show_reasoning
        if self._is_streaming and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            self._live_defaults = defaults

    def show_event(self, event: Event) -> None:
        if not (self._live_defaults and self._try_render_live_event(event, self._live_defaults)):
            self._write_event(event)

    def _try_render_live_event(self, event: Event, defaults: DefaultsConfig) -> bool:
        """Pass `event` to the live frontend. Return False if `event` needs plain text output."""
        if isinstance(event, TurnStarted):
            self._target, loop = event.target, asyncio.get_running_loop()

            def schedule_load() -> None:
                self._load_timer = loop.call_later(
                    _RENDERER_IMPORT_DELAY_SECONDS, self._get_live_frontend, defaults
                )

            # Start the delay only after the request has been built.
            self._load_timer = loop.call_later(0, schedule_load)
            return False
        if self._live_frontend is None and isinstance(event, Notice | HandedOff):
            return False
        if sys.stderr.isatty() or isinstance(event, TextDelta | ReplyEnded):
            self._get_live_frontend(defaults).show_event(event)
            return True
        if isinstance(event, Result):
            self._get_live_frontend(defaults).close()
        return False

    def _get_live_frontend(self, defaults: DefaultsConfig) -> "LiveFrontend":
        if self._load_timer:
            self._load_timer.cancel()
        if self._live_frontend is None:
            from segue.ui.live import LiveFrontend

            self._live_frontend = LiveFrontend(defaults, self._target)
        return self._live_frontend

    def _write_event(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self._reply_chunks.append(text)
                if self._is_streaming:
                    self._end_stderr_line()
                    _write_stdout(text)
            case ReasoningDelta(text) if self._should_show_reasoning:
                sys.stderr.write(escape_control_characters(text))
                sys.stderr.flush()
                self._is_stderr_line_open = not text.endswith("\n")
            case ReplyEnded(is_stored):
                self._end_reply(is_stored)
            case ToolStarted():
                self._write_notice(self._previous_reply_text)
                self._previous_reply_text = ""
                self._write_notice(f"• {labels.format_tool_call(event)}")
            case ToolFinished(is_error=True):
                reason = labels.format_tool_error(event.text, 200)
                self._write_notice(wrap_for_stderr(f"  {event.name} failed: {reason}"))
            case TurnStarted(session, target):
                self._write_notice(f"session {session} · {target}")
            case HandedOff(handoff):
                self._write_notice(wrap_for_stderr(f"handoff: {handoff.summary}"))
            case Notice(text):
                self._write_notice(wrap_for_stderr(text))
            case Result():
                self._end_stderr_line()
                if event.text and not self._is_streaming:
                    _write_stdout(event.text + "\n")
                self._write_notice(wrap_for_stderr(labels.describe_stop(event) or ""))

    async def ask_question(self, question: Question) -> Answer | None:
        if not self.can_ask:
            return None
        if self._live_defaults:
            return await self._get_live_frontend(self._live_defaults).ask_question(question)
        import termios

        from segue.ui.os_integration import read_input

        self._write_notice(f"\n{question.title}")
        self._write_notice(question.detail)
        for choice in question.choices:
            self._write_notice(f"  {choice.key}  {choice.label}")
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # discard type-ahead, which is not an answer
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            if not (line := await read_input()):
                return None
            key, _, text = line.strip().partition(" ")
            for choice in question.choices:
                # A line such as "a better idea" must not select the choice `a`.
                if choice.key == key.lower() and (choice.takes_text or not text):
                    return Answer(choice.key, text)
            if key and (free_text_choice := labels.find_free_text_choice(question)):
                return Answer(free_text_choice.key, line.strip())

    def _end_reply(self, is_stored: bool) -> None:
        reply_text, self._reply_chunks = "".join(self._reply_chunks), []
        self._end_stderr_line()
        if self._is_streaming and reply_text:
            _write_stdout("\n")
            self._write_notice(None if is_stored else "The text above was discarded.")
        self._previous_reply_text = (
            reply_text.strip() if is_stored and not self._is_streaming else ""
        )

    def _write_notice(self, line: str | None) -> None:
        if line:
            self._end_stderr_line()
            sys.stderr.write(escape_control_characters(line) + "\n")

    def _end_stderr_line(self) -> None:
        if self._is_stderr_line_open:
            sys.stderr.write("\n")
            self._is_stderr_line_open = False


def _write_stdout(text: str) -> None:
    sys.stdout.write(escape_control_characters(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
