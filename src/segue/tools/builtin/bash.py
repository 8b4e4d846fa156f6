"""The `bash` and `jobs` tools, and the base class of tools that run commands."""

import os
import re
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from segue.core.actions import SandboxGrant, ToolAction
from segue.core.command_result import CommandResult
from segue.core.errors import ToolError
from segue.core.messages import Json
from segue.core.text import truncate_to_line
from segue.tools.base import A, RawToolOutput, Tool, ToolArguments
from segue.tools.builtin.patch.tool import ApplyPatchTool

if TYPE_CHECKING:
    from segue.tools.command_runner import CommandJob, CommandRunner


def create_output(result: CommandResult, text: str | None = None) -> RawToolOutput:
    """Convert `result` to a tool's output. `text` overrides the default text form."""
    return RawToolOutput(
        result.format_text() if text is None else text,
        is_bounded=True,
        exit_code=result.exit_code,
        has_timed_out=result.has_timed_out,
        is_truncated=result.is_truncated,
    )


class CommandTool(Tool[A]):
    """Base of the tools that run programs in the session's sandbox."""

    @property
    def runner(self) -> "CommandRunner":
        return self.context.command_runner

    def has_running_job(self) -> bool:
        return any(not job.has_ended for job in self.runner.jobs.values())


class BashArguments(ToolArguments, frozen=True):
    command: str
    timeout_seconds: Annotated[float, Meta(gt=0, le=86400)] | None = None
    background: bool = False
    network: bool = False
    read_paths: tuple[str, ...] = ()
    write_paths: tuple[str, ...] = ()


class BashTool(CommandTool[BashArguments]):
    name = "bash"
    description = "Run a shell command: scripts, tests, git, find, cp, rm. End a server with &."
    arguments = BashArguments

    def route_call(self, arguments: Json) -> tuple[Tool[Any], Json]:
        """Route the call to `apply_patch` if `arguments["command"]` only invokes that tool."""
        command = arguments.get("command")
        if not (isinstance(command, str) and re.search("apply_?patch", command)):
            return self, arguments
        from segue.tools.builtin.patch.invocation import convert_patch_command

        tool = ApplyPatchTool(self.context)
        if tool.is_selected() and (patch := convert_patch_command(command)) is not None:
            # Rejects an unknown argument, such as workdir, which could change the paths.
            self.parse_arguments(arguments)
            return tool, {"input": patch}
        return self, arguments

    def create_action(self, args: BashArguments) -> ToolAction:
        if not args.command.strip():
            raise ToolError("The argument `command` is empty.")
        return ToolAction(
            summary=truncate_to_line(args.command),
            command=args.command,
            needs_network=args.network,
            read_paths=self._resolve_existing_paths(args.read_paths),
            write_paths=self._resolve_existing_paths(args.write_paths),
        )

    async def run(self, args: BashArguments, grant: SandboxGrant) -> RawToolOutput:
        argv, label = ["bash", "-c", "--", args.command], truncate_to_line(args.command)
        if args.background:
            job_number = await self.runner.start_background_job(argv, grant, self.limits, label)
            return RawToolOutput(
                f"[started job {job_number}; read or stop it with the jobs tool, through call_tool]"
            )
        timeout_seconds, start_time = args.timeout_seconds, time.monotonic()
        result = await self.runner.run(
            argv, grant, self.limits, timeout_seconds=timeout_seconds, label=label
        )
        is_polling = _has_slept(args.command, time.monotonic() - start_time) or (
            result.exit_code == 0 and self.has_running_job()
        )
        return replace(create_output(result), is_polling=is_polling)

    def _resolve_existing_paths(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        resolved_paths = tuple(map(self.context.workspace.resolve_path, paths))
        for path in resolved_paths:
            if not os.path.exists(path):
                raise ToolError(
                    f"{path} does not exist. In read_paths and write_paths, use an existing parent."
                )
        return resolved_paths


def _has_slept(command: str, elapsed_seconds: float) -> bool:
    """Return whether `command` contains a `sleep` that fits within `elapsed_seconds`."""
    match = re.search(r"\bsleep\s++(0\.\d{1,9}\b)?", command)
    return match is not None and elapsed_seconds >= float(match[1] or 1)


class JobsArguments(ToolArguments, frozen=True):
    action: Literal["list", "read", "stop"] = "list"
    job: int | None = None


class JobsTool(CommandTool[JobsArguments]):
    name = "jobs"
    description = "List background jobs, read a job's new output, or stop it."
    arguments = JobsArguments

    def create_action(self, args: JobsArguments) -> ToolAction:
        return ToolAction(summary=f"{args.action} {args.job or ''}".strip(), has_side_effects=False)

    async def run(self, args: JobsArguments, grant: SandboxGrant) -> RawToolOutput:
        return replace(await self._perform_action(args), is_polling=self.has_running_job())

    async def _perform_action(self, args: JobsArguments) -> RawToolOutput:
        jobs = self.runner.jobs
        if args.action == "list":
            rows = (
                f"{number} [{_format_job_status(job)}] {job.label}" for number, job in jobs.items()
            )
            return RawToolOutput("\n".join(rows) or "No jobs.")
        if args.job not in jobs:
            job_numbers = ", ".join(map(str, jobs)) or "none"
            raise ToolError(f"job={args.job} is not a job number. Existing jobs: {job_numbers}.")
        job = jobs[args.job]
        if args.action == "stop":
            await job.stop_processes()
        result = self.runner.read_result(job)
        if not job.has_ended:  # the shell may have exited while its children run
            result = replace(result, exit_code=None)
        if result.exit_code == 0:  # explicit, since the model polls for the end of a job
            result = replace(result, notes=(*result.notes, _format_job_status(job)))
        return create_output(result)


def _format_job_status(job: "CommandJob") -> str:
    return f"exit code {job.exit_code}" if job.has_ended else "running"
