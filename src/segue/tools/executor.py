"""Execution of tool calls: argument parsing, hooks, permissions, checkpoints and results."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from segue.config.settings import HooksConfig
from segue.config.trust import check_blocking_hooks
from segue.core.actions import SandboxGrant, ToolAction, ToolSubcall
from segue.core.arguments import parse_arguments
from segue.core.errors import PermissionDeniedError, ToolError
from segue.core.events import Frontend, ToolFinished, ToolStarted
from segue.core.messages import Json, TextPart, ToolCall, ToolResult, ToolSpec, create_error_result
from segue.core.text import replace_surrogates
from segue.permissions import PermissionGate
from segue.tools.base import RawToolOutput, Tool
from segue.tools.checkpoint_scope import CheckpointScope
from segue.tools.context import ToolContext, current_call_id
from segue.tools.declarations import CallTool, find_tool, get_declaration, is_deferred
from segue.tools.output import CommandFailedError, render_output, sanitize_text
from segue.tools.registry import ENVIRONMENT_DEPENDENT_TOOLS, discover_tools
from segue.tools.repetition import RepetitionDetector

if TYPE_CHECKING:
    from segue.tools.hooks import HookRunner

_MAX_CONCURRENT_CALLS = 16

_log = logging.getLogger("segue.tools")


class _ResolvedCall(Struct):
    """A call after normalization and routing, as hooks, the gate and the frontend receive it."""

    tool: Tool[Any]
    arguments: Json


class _PreparedCall(_ResolvedCall):
    args: Any
    action: ToolAction


def create_permission_gate(context: ToolContext) -> PermissionGate:
    """Create the gate of a top-level agent, which detects the sandbox through `context`."""
    return PermissionGate(
        workspace=context.workspace,
        settings=context.settings,
        frontend=context.frontend,
        rules=context.permission_rules,
        scratch_directory=context.scratch_directory,
        is_sandboxed=context.is_sandboxed,
    )


class ToolExecutor:
    """Runs one agent's tool calls through hooks, the permission gate and checkpoints."""

    def __init__(
        self,
        context: ToolContext,
        extra_tools: Sequence[Tool[Any]] = (),
        *,
        parent: "ToolExecutor | None" = None,
        approval_frontend: Frontend | None = None,
    ) -> None:
        """Create the executor of a top-level agent, or of a subagent of `parent`.

        A subagent's gate follows its parent's mode and approvals. In the parent's workspace its
        changes belong to the parent's turn; in another workspace it has its own checkpoints. Its
        gate prompts through `approval_frontend`, by default the frontend of the parent's gate.
        """
        if context.is_child != (parent is not None):
            raise ValueError(
                "`parent` must be set if and only if `context` has a parent; "
                f"got parent={parent!r} and context.is_child={context.is_child}"
            )
        self.context = context
        defaults = context.settings.defaults
        is_unattended = defaults.yes or not context.frontend.can_ask
        if not parent and defaults.max_tool_calls and is_unattended:
            check_blocking_hooks(context.workspace.project_root)
        self._checkpoint_scope: CheckpointScope = CheckpointScope(context)
        self._track_changes = self._checkpoint_scope.track_changes
        if parent is None:
            self.gate: PermissionGate = create_permission_gate(context)
        elif context.workspace == parent.context.workspace:
            self.gate = parent.gate.create_child(
                context.workspace, defaults.edit, frontend=approval_frontend
            )
            self._track_changes = parent._checkpoint_scope.track_child_changes
        else:
            self.gate = parent.gate.create_child(
                context.workspace,
                defaults.edit,
                frontend=approval_frontend,
                is_sandboxed=context.is_sandboxed,
            )
        self.tool_availability = discover_tools(context, extra_tools)
        self.tools = {
            tool.name: tool
            for tool, unavailable_reason in self.tool_availability
            if unavailable_reason is None
        }
        if self.tools and defaults.tools is None:
            self.tools.setdefault(CallTool.name, CallTool(context, self.tools))
        self.repetition_detector = RepetitionDetector()
        # Called after a successful call.
        self.on_action: Callable[[ToolAction], None] = lambda action: None
        self.needs_approval = False  # A call in this turn needed approval and could not prompt.
        self._hook_runner: HookRunner | None = None
        if self.tools and context.settings.hooks != HooksConfig():
            from segue.tools import hooks

            gate = self.gate
            self._hook_runner = hooks.HookRunner(context, self._track_changes, lambda: gate.mode)

    def get_declared_specs(self, stored_specs: tuple[ToolSpec, ...] | None) -> tuple[ToolSpec, ...]:
        """Return the specs to declare: `stored_specs` if they still cover every required tool.

        Changing the specs invalidates the prompt cache and all signed reasoning.
        """
        if self.context.settings.defaults.tools is not None or not self.tools:
            return tuple(tool.spec for tool in self.tools.values())
        tools = (tool for tool in self.tools.values() if not is_deferred(tool))
        declarations = [(tool, get_declaration(tool)) for tool in tools]
        required_specs = (
            spec
            for tool, spec in declarations
            if not (tool.is_optional or spec.name in ENVIRONMENT_DEPENDENT_TOOLS)
        )
        if stored_specs and all(spec in stored_specs for spec in required_specs):
            return stored_specs
        return tuple(spec for _, spec in declarations)

    def resolve_call(self, call: ToolCall) -> _ResolvedCall | str:
        """Return the tool and arguments that `call` resolves to, or an error message."""
        try:
            tool, arguments = find_tool(self.tools, call.name), call.arguments
            if call.malformed is not None:
                arguments = _parse_malformed_arguments(call.malformed)
            while True:
                routed_tool, arguments = tool.route_call(tool.normalize_arguments(arguments))
                if routed_tool is tool:
                    return _ResolvedCall(tool, arguments)
                tool = routed_tool
        except Exception as error:
            return self._format_error(error)

    def begin_turn(self, number: int, label: str) -> None:
        self._checkpoint_scope.begin_turn(number, label)
        self.needs_approval = False
        self.repetition_detector = RepetitionDetector()
        if "mcp_call" in self.tools:
            self.context.custom_tools.schedule_preconnect()

    async def end_turn(self) -> None:
        is_interrupted = (task := asyncio.current_task()) and task.cancelling()
        try:
            if self._hook_runner and not (self.context.is_child or is_interrupted):
                await self._hook_runner.run_turn_end_hooks()
        finally:
            await self._checkpoint_scope.end_turn()

    async def run(
        self,
        calls: Sequence[ToolCall],
        deliver_result: Callable[[ToolResult], None],
        max_result_bytes: int | None = None,
    ) -> None:
        """Execute `calls` and pass each result to `deliver_result`, in call order.

        Read-only calls run concurrently. A mutating call runs exclusively. `max_result_bytes`
        lowers each tool's configured `max_bytes`.
        """
        self.context.max_result_bytes = max_result_bytes
        batch: list[tuple[ToolCall, _PreparedCall | str]] = []
        resolved_calls = [(call, self.resolve_call(call)) for call in calls]
        edit_calls = [
            call
            for call, resolved_call in resolved_calls
            if self._is_file_edit(call, resolved_call)
        ]
        last_edit_call = edit_calls[-1] if edit_calls else None
        self.repetition_detector.begin_round()
        for call, resolved_call in resolved_calls:
            prepared_call = self._prepare_call(resolved_call)
            is_exclusive = call is last_edit_call or (
                isinstance(prepared_call, _PreparedCall) and prepared_call.action.has_side_effects
            )
            if is_exclusive or len(batch) == _MAX_CONCURRENT_CALLS:
                await self._run_calls_concurrently(batch, deliver_result)
                batch = []
            if is_exclusive:
                deliver_result(
                    await self._run_call(
                        call, prepared_call, should_run_check=call is last_edit_call
                    )
                )
            else:
                batch.append((call, prepared_call))
        await self._run_calls_concurrently(batch, deliver_result)

    def track_changes(
        self, action: ToolAction, grant: SandboxGrant
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context manager that records the file changes of `action`, for undo."""
        return self._track_changes(action, grant)

    async def authorize_action(
        self, tool_name: str, action: ToolAction, call_id: str = ""
    ) -> SandboxGrant:
        """Return the gate's grant for `action`, or raise `PermissionDeniedError`."""
        try:
            return await self.gate.authorize_call(tool_name, action, call_id)
        except PermissionDeniedError as error:
            self.needs_approval |= error.needs_approval
            raise

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.context.aclose)
            if self._hook_runner:
                stack.push_async_callback(self._hook_runner.close)

    def _is_file_edit(self, call: ToolCall, resolved_call: _ResolvedCall | str) -> bool:
        tool = self.tools.get(call.name) if isinstance(resolved_call, str) else resolved_call.tool
        return tool is not None and tool.edits_files

    def _prepare_call(self, resolved_call: _ResolvedCall | str) -> _PreparedCall | str:
        """Parse the arguments of `resolved_call` and create its action, or return error text."""
        if isinstance(resolved_call, str):
            return resolved_call
        try:
            args = resolved_call.tool.parse_arguments(resolved_call.arguments)
            return _PreparedCall(
                resolved_call.tool,
                resolved_call.arguments,
                args,
                resolved_call.tool.create_action(args),
            )
        except Exception as error:
            return self._format_error(error)

    async def _run_calls_concurrently(
        self,
        batch: Sequence[tuple[ToolCall, _PreparedCall | str]],
        deliver_result: Callable[[ToolResult], None],
    ) -> None:
        if len(batch) == 1:
            deliver_result(await self._run_call(*batch[0]))
            return
        tasks = [asyncio.create_task(self._run_call(*item)) for item in batch]
        try:
            for task in tasks:
                deliver_result(await task)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_call(
        self, call: ToolCall, prepared_call: _PreparedCall | str, *, should_run_check: bool = False
    ) -> ToolResult:
        show_event = self.context.frontend.show_event
        started_event = ToolStarted(call.id, call.name, call.arguments, "")
        if isinstance(prepared_call, _PreparedCall):
            summary = replace_surrogates(prepared_call.action.summary)
            started_event = ToolStarted(
                call.id, prepared_call.tool.name, prepared_call.arguments, summary
            )
        show_event(started_event)
        _log.info("→ %s %s", started_event.name, started_event.arguments)
        token = current_call_id.set(call.id)
        try:
            result, output = await self._try_execute_call(call, prepared_call)
            if self._hook_runner and should_run_check:
                result = _append_notes(result, await self._hook_runner.run_check_hook())
        finally:
            current_call_id.reset(token)
        if output.is_polling:
            self.repetition_detector.record_progress()
        elif warning := self.repetition_detector.record_call(started_event, result):
            result = _append_notes(result, [warning])
        _log.info("← %s", result.text)
        show_event(
            ToolFinished(
                call.id,
                started_event.name,
                result.text,
                result.is_error,
                sanitize_text(self.context, output.diff),
                output.exit_code,
                output.has_timed_out,
                output.is_truncated,
            )
        )
        return result

    async def _try_execute_call(
        self, call: ToolCall, prepared_call: _PreparedCall | str
    ) -> tuple[ToolResult, RawToolOutput]:
        """Execute `prepared_call` and return `(result, raw_output)`.

        A failure becomes an error result for `call`, so that the turn continues.
        """
        if isinstance(prepared_call, str):
            return create_error_result(call, prepared_call), RawToolOutput("")
        try:
            return await self._execute_call(call, prepared_call)
        except Exception as error:
            output = error.output if isinstance(error, CommandFailedError) else RawToolOutput("")
            return create_error_result(call, self._format_error(error)), output

    async def _execute_call(
        self, call: ToolCall, prepared_call: _PreparedCall
    ) -> tuple[ToolResult, RawToolOutput]:
        tool, action = prepared_call.tool, prepared_call.action
        hooked_calls = (ToolSubcall(tool.name, prepared_call.arguments, action), *action.subcalls)
        if self._hook_runner:
            for hooked_call in hooked_calls:
                await self._hook_runner.run_before_hooks(
                    hooked_call.tool, hooked_call.arguments, hooked_call.action
                )
        grant = await self.authorize_action(tool.name, action, call.id)
        async with self.track_changes(action, grant):
            output = await tool.run(prepared_call.args, grant)
        result = ToolResult(
            call.id, tool.name, (TextPart(render_output(output, tool)), *output.images)
        )
        self.on_action(action)
        if self._hook_runner:
            notes: list[str] = []
            for hooked_call in hooked_calls:
                notes += await self._hook_runner.run_after_hooks(
                    hooked_call.tool, hooked_call.arguments, hooked_call.action, result.text, output
                )
            result = _append_notes(result, notes)
        return result, output

    def _format_error(self, error: Exception) -> str:
        """Format `error` as the text of an error result, with secrets masked."""
        if isinstance(error, ToolError):
            message = str(error)
        elif isinstance(error, OSError) and error.strerror:
            path = (
                self.context.workspace.format_path(error.filename)
                if isinstance(error.filename, str)
                else ""
            )
            message = f"{error.strerror}: {path}".removesuffix(": ")
        else:
            _log.debug("Unexpected exception in a tool", exc_info=error)
            message = f"The tool failed: {type(error).__name__}: {error}"
        return sanitize_text(self.context, message)[:20_000]


def _parse_malformed_arguments(text: str) -> Json:
    try:
        return parse_arguments(text)
    except ValueError as error:
        message = f"The arguments must be one JSON object: {error}. Received: {text[:500]}"
        raise ToolError(message) from None


def _append_notes(result: ToolResult, notes: list[str]) -> ToolResult:
    text = TextPart("\n".join([result.text, *notes]))
    return ToolResult(result.call_id, result.name, (text, *result.images), result.is_error)
