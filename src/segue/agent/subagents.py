"""The `task` tool, and the frontends that attribute a child agent's events to its call."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import SegueError, ToolError
from segue.core.events import (
    Answer,
    Event,
    Frontend,
    Notice,
    NullFrontend,
    Question,
    Result,
    ToolOutput,
    ToolStarted,
)
from segue.core.messages import ToolSpec
from segue.core.text import truncate_to_line
from segue.tools.base import RawToolOutput, Tool, ToolArguments


class SubagentArguments(ToolArguments, frozen=True):
    prompt: str
    target: str | None = None
    edit: bool = False


class SubagentTool(Tool[SubagentArguments]):
    name = "task"
    description = (
        "Hand a self-contained job, such as a wide search or a review, to a subagent that sees "
        "only your prompt, and get its report. It is read-only. Several calls run at once."
    )
    arguments = SubagentArguments
    # Takes the arguments and the call id. The factory sets it once the parent executor exists.
    run_subagent: Callable[[SubagentArguments, str], Awaitable[Result]]

    @property
    def spec(self) -> ToolSpec:
        """The declaration, which omits `target` and `edit` unless the settings enable them."""
        spec, config = super().spec, self.context.settings.subagents
        properties = spec.parameters["properties"]
        properties["target"] |= {"enum": list(config.targets), "description": "Another model"}
        properties["edit"] |= {"description": "Let it change things"}
        for name, is_enabled in (("target", config.targets), ("edit", config.edit)):
            if not is_enabled:
                del properties[name]
        description = self.description.replace("read-only", "read-only unless given `edit`")
        return replace(spec, description=description) if config.edit else spec

    def create_action(self, args: SubagentArguments) -> ToolAction:
        config = self.context.settings.subagents
        if args.target and args.target not in config.targets:
            raise ToolError(
                f"The user has not enabled `target` '{truncate_to_line(args.target)}'. Omit it, "
                f"or use one of: {', '.join(config.targets) or 'none'}."
            )
        if args.edit and not config.edit:
            raise ToolError("The user has not enabled `edit` for subagents. Omit it.")
        # The child's gate checks each of its calls separately.
        return ToolAction(summary=truncate_to_line(args.prompt, 80), has_side_effects=False)

    async def run(self, args: SubagentArguments, grant: SandboxGrant) -> RawToolOutput:
        try:
            result = await self.run_subagent(args, self.context.call_id)
        except SegueError as error:
            raise ToolError(f"The subagent failed: {error}") from None
        suffix = "" if result.stop == "end" else f"\n[The subagent ended early: {result.stop}.]"
        return RawToolOutput(result.text + suffix)


class ChildEventForwarder(NullFrontend):
    """Forwards a child's notices, and its tool calls as the output of the call `call_id`."""

    def __init__(self, frontend: Frontend, call_id: str, agent_id: str) -> None:
        self._frontend, self._call_id, self._agent_id = frontend, call_id, agent_id

    def show_event(self, event: Event) -> None:
        if isinstance(event, ToolStarted):
            line = f"{event.name} {truncate_to_line(event.summary)}\n"
            self._frontend.show_event(ToolOutput(line, self._call_id, self._agent_id))
        elif isinstance(event, Notice):
            text = f"Subagent: {event.text}"
            self._frontend.show_event(replace(event, text=text, agent_id=self._agent_id))


class ChildApprovalForwarder:
    """Forwards the prompts of a child's permission gate, labelled with `call_id` and `agent_id`."""

    def __init__(self, frontend: Frontend, call_id: str, agent_id: str, label: str) -> None:
        """`label`, if not empty, is appended to each title to distinguish concurrent children."""
        self.can_ask = frontend.can_ask
        self._title_suffix = f" [subagent: {label}]" if label else ""
        self._frontend, self._call_id, self._agent_id = frontend, call_id, agent_id

    def show_event(self, event: Event) -> None:
        if isinstance(event, Notice):
            event = replace(event, agent_id=self._agent_id)
        self._frontend.show_event(event)

    async def ask_question(self, question: Question) -> Answer | None:
        question = replace(
            question,
            title=question.title + self._title_suffix,
            short_title=question.short_title and question.short_title + self._title_suffix,
            call_id=self._call_id,
            agent_id=self._agent_id,
        )
        return await self._frontend.ask_question(question)
