"""Console for subcommands that share their implementation with a slash command."""

import asyncio
import signal
import sys
from collections.abc import Sequence

from segue.cli.output import format_stdout_table, print_lines
from segue.core.events import CommandOutput, TableOutput
from segue.host.supervisor import terminate_on_exit
from segue.ui.oneshot import OneShotFrontend
from segue.ui.os_integration import read_input


class CliConsole(OneShotFrontend):
    """Prints command output to stdout, and reads answers from stdin."""

    def __init__(self) -> None:
        super().__init__(should_buffer_answer=True)

    def print_output(self, output: CommandOutput) -> None:
        if isinstance(output, TableOutput):
            print_lines(format_stdout_table(output.columns, output.rows))
        else:
            print_lines([output if isinstance(output, str) else output.text])

    async def read_text(self, title: str) -> str | None:
        print(f"{title}: ", end="", file=sys.stderr, flush=True)
        return (await read_input()).strip() or None

    async def run_program(self, argv: Sequence[str]) -> int:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, lambda: None)  # the child process handles Ctrl+C
        try:
            process = await asyncio.create_subprocess_exec(*argv)
            with terminate_on_exit(process.pid):
                return await process.wait()
        finally:
            loop.remove_signal_handler(signal.SIGINT)
