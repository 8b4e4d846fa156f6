"""Execution of Python tools and their lifecycle hooks."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from typing import Any

import msgspec

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.errors import ToolError
from segue.core.events import Notice
from segue.core.messages import Json
from segue.permissions.rules import UndeclaredPathAction
from segue.tools.base import RawToolOutput
from segue.tools.context import ToolContext
from segue.tools.custom.base import (
    CustomTool,
    CustomToolArguments,
    format_arguments,
    validate_arguments,
)
from segue.tools.custom.decorator import Function, ToolDefinition, tool
from segue.tools.custom.exceptions import TOOL_EXCEPTIONS, format_exception
from segue.tools.custom.path_arguments import find_path_arguments
from segue.tools.custom.signatures import FunctionSignature
from segue.tools.custom.stdout_redirect import redirect_tool_stdout

_log = logging.getLogger("segue.tools")


class PythonTool(CustomTool):
    """A tool that calls a Python function in segue's process."""

    def __init__(self, context: ToolContext, function: Function) -> None:
        """Wrap `function` as a tool, running its load hooks once per session."""
        definition = function if isinstance(function, ToolDefinition) else tool(function)
        self._definition, self._signature = definition, FunctionSignature(definition.function)
        description = definition.description or self._signature.description
        super().__init__(context, definition.name, description, self._signature.create_schema())
        load_results = context.custom_tools.load_results
        if definition not in load_results:
            load_results[definition] = self._run_load_hooks()
        self._unavailable_reason = load_results[definition]

    def get_unavailable_reason(self) -> str | None:
        return self._unavailable_reason

    def parse_arguments(self, arguments: Json) -> CustomToolArguments:
        return validate_arguments(arguments, self._signature.types, self._signature.required_names)

    def create_action(self, args: CustomToolArguments) -> ToolAction:
        paths = find_path_arguments(args.values, (self.context.workspace.directory, os.getcwd()))
        return UndeclaredPathAction(
            summary=format_arguments(args.values),
            has_side_effects=not self._definition.read_only,
            paths=paths,
        )

    async def run(self, args: CustomToolArguments, grant: SandboxGrant) -> RawToolOutput:
        timeout_seconds = self.limits.timeout_seconds
        try:
            async with asyncio.timeout(timeout_seconds):
                with redirect_tool_stdout():
                    result = await self._call_function_with_hooks(dict(args.values))
        except TimeoutError:
            raise ToolError(
                f"{self.name} timed out after timeout_seconds={timeout_seconds:g} "
                "and may still be running."
            ) from None
        if not isinstance(result, str):
            result = msgspec.to_builtins(result, str_keys=True, enc_hook=str)
        return RawToolOutput(result if isinstance(result, dict | list | str) else str(result))

    def _run_load_hooks(self) -> str | None:
        hooks, phase = self._definition.hooks, "pre_load"
        with redirect_tool_stdout():
            try:
                if any(_wait_for_result(hook()) is False for hook in hooks[phase]):
                    return "its pre_load hook returned False"
                for hook in hooks[phase := "after_load"]:
                    _wait_for_result(hook())
            except TOOL_EXCEPTIONS as error:
                _wait_for_result(self._run_error_hooks(error, phase, None, None))
                reason = f"its {phase} hook failed: {format_exception(error)}"
                self.context.frontend.show_event(Notice(f"Skipped the tool {self.name}: {reason}"))
                return reason
        return None

    async def _call_function_with_hooks(self, values: Json) -> object:
        hooks, phase = self._definition.hooks, "pre_execute"
        try:
            for hook in hooks[phase]:
                replacement = await _call_function(hook, values)
                values = values if replacement is None else replacement
            phase = "tool"
            original_result = result = await _collect_items(
                await _call_function(self._signature.call_function, values)
            )
        except TOOL_EXCEPTIONS as error:
            await self._run_error_hooks(error, phase, values, None)
            raise ToolError(format_exception(error)) from None
        try:
            for hook in hooks["after_execute"]:
                replacement = await _call_function(hook, result, values)
                result = result if replacement is None else replacement
        except TOOL_EXCEPTIONS as error:
            await self._run_error_hooks(error, "after_execute", values, original_result)
            return original_result
        return result

    async def _run_error_hooks(
        self, error: BaseException, phase: str, args: object, result: object
    ) -> None:
        _log.debug("%s failed in %s", self.name, phase, exc_info=error)
        try:
            for hook in self._definition.hooks["on_error"]:
                await _call_function(hook, error, phase, args, result)
        except TOOL_EXCEPTIONS:
            _log.debug("An on_error hook of %s failed", self.name, exc_info=True)


def create_python_tools(context: ToolContext, functions: Iterable[Function]) -> list[PythonTool]:
    """Wrap `functions`, with or without `@tool`, as tools. `sys.stdout` is not replaced."""
    return [PythonTool(context, function) for function in functions]


async def _call_function(function: Function, *arguments: object) -> Any:
    """Call the possibly blocking `function` on a thread, and await an awaitable result."""
    result = await asyncio.wrap_future(_run_function_in_thread(function, *arguments))
    return await result if inspect.isawaitable(result) else result


async def _collect_items(result: object) -> object:
    if isinstance(result, AsyncIterator):
        return [item async for item in result]
    return await _call_function(list, result) if isinstance(result, Iterator) else result


def _wait_for_result(result: object) -> object:
    """Return `result`, or the value of an awaitable `result`, awaited on a separate event loop.

    Tool loading is synchronous, so an async load hook cannot use the running loop.
    """

    async def await_result(awaitable: Awaitable[object]) -> object:
        return await awaitable

    if inspect.isawaitable(result):
        return _run_function_in_thread(asyncio.run, await_result(result)).result()
    return result


def _run_function_in_thread(
    function: Function, *arguments: object
) -> concurrent.futures.Future[Any]:
    """Run `function` on a daemon thread, so a call that never returns cannot block exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            with redirect_tool_stdout():  # The thread may outlive the tool call.
                result = function(*arguments)
            future.set_result(result)
        except StopIteration:  # An asyncio future rejects StopIteration.
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run_function,), daemon=True
    ).start()
    return future
