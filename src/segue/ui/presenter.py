"""Conversion of controller events to transcript blocks, for the chat and the full-screen app."""

from collections.abc import Callable

from msgspec.structs import replace

from segue.commands.base import Console
from segue.commands.help import create_help_table
from segue.controller import AgentOptions, SessionClient, SessionController, events
from segue.controller.channel import prompt_user
from segue.controller.input_queue import describe_error
from segue.core.events import CommandOutput, DiffOutput, Event, MarkdownOutput, TableOutput
from segue.ui import input_history, labels
from segue.ui.blocks import Block, DiffBlock, NoticeBlock, UserMessageBlock
from segue.ui.markdown import TableBlock, parse_markdown
from segue.ui.status import StatusLineData, build_status
from segue.ui.transcript import Transcript


class SessionPresenter(SessionClient):
    """Maintains the transcript and the status line of one interactive session."""

    def __init__(
        self, options: AgentOptions, console: Console, on_change: Callable[[], None]
    ) -> None:
        """`console` shows the dialogs. `on_change` is called whenever a redraw is needed."""
        self.transcript = Transcript()
        self.controller = SessionController(replace(options, interactive=True), self)
        self.resume_hint = ""  # Set when a saved session closes.
        self._console, self._on_change = console, on_change
        self._status: StatusLineData | None = None
        self._status_cache_key: object = None

    @property
    def is_busy(self) -> bool:
        return self.controller.is_busy

    async def run(self) -> None:
        """Serve input until /quit or cancellation. Only a failure to open is raised."""
        controller = self.controller
        try:
            await controller.open_session()
            self.replay_history()
            await controller.process_lines()
        finally:
            if controller.is_open and controller.settings.defaults.auto_save:
                info = controller.session_log.info
                if info.messages:
                    self.resume_hint = f"To resume: segue --resume {info.name}"
                    self.add_blocks(NoticeBlock(self.resume_hint, "quiet"))
            await controller.close()

    def submit_line(self, line: str) -> None:
        self.controller.submit_line(line)
        self._on_change()

    def interrupt_job(self) -> bool:
        return self.controller.interrupt_job()

    def cycle_mode(self) -> None:
        self.controller.cycle_mode()

    def handle_event(self, event: events.SessionEvent) -> None:
        if not isinstance(event, events.ControllerEvent):
            self.show_event(event)
            return
        match event:
            case events.InputEchoed(text):
                self.transcript.add_blocks(UserMessageBlock(text))
            case events.InputRecorded(text):
                input_history.append_to_history(text)
            case events.InputReturned(text):
                self._console.set_input(text)
            case events.InputFailed(message):
                self.transcript.add_blocks(NoticeBlock(message, "error"))
            case events.OutputPrinted(output):
                self.print_output(output)
            case events.CommandFinished("help"):
                self.print_output(create_help_table("Keys", labels.KEY_HELP))
            case events.TextCopied(text):
                self._console.copy_text(text)
            case events.SessionChanged():
                self._console.on_session_changed()
            case events.JobStarted():
                self._status_cache_key = None
            case events.JobEnded():
                self._status_cache_key = None  # The job may have changed the git branch.
                self.transcript.finish_live_blocks()
        self._on_change()

    async def get_reply(self, request: events.UserRequest) -> events.UserReply:
        return await prompt_user(self._console, request)

    def show_event(self, event: Event) -> None:
        self.transcript.show_event(event)
        self._on_change()

    def print_output(self, output: CommandOutput) -> None:
        self.add_blocks(*_create_blocks(output))

    def add_blocks(self, *blocks: Block) -> None:
        self.transcript.add_blocks(*blocks)
        self._on_change()

    def replay_history(self) -> None:
        if (controller := self.controller).is_open:
            self.transcript.should_show_reasoning = controller.settings.defaults.show_reasoning
            self.transcript.replay_entries(controller.session_log.entries)
            self._on_change()

    def get_pending_blocks(self) -> list[Block]:
        """Return a block for each submitted line that has not been delivered or run yet."""
        lines = self.controller.get_pending_lines()
        return [UserMessageBlock(line, is_pending=True) for line in lines]

    def get_status(self) -> StatusLineData | None:
        """Return the status line data, which is cached because it is requested in every frame."""
        if (controller := self.controller).is_open:
            info = controller.session_log.info
            cache_key = (info.key, info.last_seq, controller.mode, controller.target)
            if cache_key != self._status_cache_key:
                self._status, self._status_cache_key = build_status(controller), cache_key
        return self._status

    def report_error(self, error: BaseException) -> None:
        self.add_blocks(NoticeBlock(describe_error(error), "error"))


def _create_blocks(output: CommandOutput) -> list[Block]:
    match output:
        case MarkdownOutput():
            return [*parse_markdown(output.text)]
        case DiffOutput():
            return [DiffBlock(output.text)]
        case TableOutput():
            rows = tuple(map(tuple, output.rows))
            table = TableBlock(tuple(output.columns), rows, is_markdown=False)
            return [NoticeBlock(output.title, "title"), table] if output.title else [table]
        case _:
            return [NoticeBlock(output)]
