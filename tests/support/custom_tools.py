"""Helpers that write tool files and call tools through a `ToolExecutor`."""

import asyncio
import textwrap
from pathlib import Path

import pytest

from segue.core.events import Notice
from segue.core.messages import ToolCall
from segue.host.paths import get_segue_home
from segue.tools.declarations import CallTool
from segue.tools.executor import ToolExecutor
from segue.tools.registry import BUILTIN_TOOLS
from support.polling import async_wait_until
from support.shell import probe_sandboxes
from support.tools import ScriptedFrontend, create_tool_context

requires_sandbox = pytest.mark.skipif(
    None not in probe_sandboxes().values(), reason="no sandbox works here"
)


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip().encode())
    return path


def write_user_tool(name, text):
    return write_text_file(Path(get_segue_home(), "tools", name), text)


class ExecutorDriver:
    """Runs a `ToolExecutor` on a persistent event loop, by default with --yes and no sandbox."""

    def __init__(
        self, directory, *answers, create_extra_tools=lambda context: (), defaults=None, **tables
    ):
        self.frontend, self.loop = ScriptedFrontend(*answers), asyncio.Runner()
        defaults = {"yes": True, "sandbox": False} | (defaults or {})
        self.context = create_tool_context(
            directory, frontend=self.frontend, defaults=defaults, **tables
        )
        self.executor = ToolExecutor(self.context, create_extra_tools(self.context))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.loop:
            self.loop.run(self.executor.end_turn())
            self.loop.run(self.executor.close())

    @property
    def custom_tool_names(self):
        built_in_names = {tool.name for tool in (*BUILTIN_TOOLS, CallTool)}
        return [name for name in self.executor.tools if name not in built_in_names]

    @property
    def notices(self):
        return [notice.text for notice in self.frontend.get_events(Notice)]

    def get_spec(self, name):
        return self.executor.tools[name].spec

    async def run_calls(self, *calls, executor=None, max_result_bytes=None):
        """Return the results of `calls`, (name, arguments) pairs whose indexes are the call ids."""
        results = []
        calls = [ToolCall(str(index), *call) for index, call in enumerate(calls)]
        await (executor or self.executor).run(calls, results.append, max_result_bytes)
        return results

    def call_tool(self, name, /, **arguments):
        return self.loop.run(self.run_calls((name, arguments)))[0]

    def wait_until(self, condition):
        """Run the event loop until `condition` returns a truthy value."""
        return self.loop.run(async_wait_until(condition))
