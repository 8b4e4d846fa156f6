"""A test driver for `SessionController`, with a scripted console."""

from segue.controller import AgentOptions, SessionClient, SessionController, events
from segue.controller.channel import prompt_user
from segue.core.events import Answer, Notice, TableOutput
from segue.core.messages import TextPart


class ScriptedConsole(SessionClient):
    """A console that answers each prompt with the next of `replies`: a key, text or label."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.events, self.printed_outputs, self.questions, self.menus, self.text_prompts = (
            [],
            [],
            [],
            [],
            [],
        )
        self.clipboard = self.input = None
        self.session_change_count = 0

    def handle_event(self, event):
        self.events.append(event)
        match event:
            case Notice(output) | events.OutputPrinted(output):
                self.printed_outputs.append(output)
            case events.TextCopied(text):
                self.clipboard = text
            case events.InputReturned(text):
                self.input = text
            case events.SessionChanged():
                self.session_change_count += 1

    async def get_reply(self, request):
        return await prompt_user(self, request)

    async def ask_question(self, question):
        self.questions.append(question)
        return Answer(self.replies.pop(0))

    async def select_option(self, title, options):
        self.menus.append(list(options))
        if (expected_label := self.replies.pop(0)) is None:
            return None
        return next(index for index, option in enumerate(options) if expected_label in option)

    async def read_text(self, title, *, is_secret=False, default=""):
        self.text_prompts.append((title, is_secret))
        return self.replies.pop(0)


class ControllerDriver:
    """An open controller. Calling the driver submits a line and returns the resulting output."""

    def __init__(self, runner, directory, *replies, **options):
        self.run_async, self.console = runner.run, ScriptedConsole(*replies)
        self.controller = SessionController(
            AgentOptions(directory=str(directory), interactive=True, **options), self.console
        )
        self.run_async(self.controller.open_session())

    @property
    def agent(self):
        return self.controller._session.agent

    @property
    def session_name(self):
        return self.agent.session.info.name

    def __call__(self, line, *replies):
        self.console.replies, self.console.printed_outputs = list(replies), []
        self.run_async(self.submit_line(line))
        assert self.console.replies == []
        return self.output

    async def submit_line(self, line):
        if line.startswith("!"):
            await self.controller._dispatcher.run_shell_command(line[1:])
        elif prompt := await self.controller.run_command(line):
            await self.controller.send_prompt([TextPart(prompt)])

    @property
    def output(self):
        return "\n".join(map(_to_plain_text, self.console.printed_outputs))


def _to_plain_text(output):
    if isinstance(output, TableOutput):
        assert all(len(row) == len(output.columns) for row in output.rows)
        return "\n".join([output.title, *(" | ".join(row) for row in output.rows)])
    return output if isinstance(output, str) else output.text
