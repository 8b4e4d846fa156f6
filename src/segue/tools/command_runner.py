"""Execution of sandboxed commands and background jobs for tools and hooks."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from segue.config.settings import Settings, ToolLimits
from segue.core.actions import SandboxGrant
from segue.core.command_result import CommandResult
from segue.core.errors import ToolError
from segue.core.events import Frontend, Notice, ToolOutput
from segue.core.text import replace_surrogates
from segue.host.processes import build_command_environment
from segue.host.secrets import SecretMasker
from segue.host.workspace import Workspace
from segue.sandbox import registry
from segue.sandbox.hints import get_hint, get_partial_checkout_warning
from segue.sandbox.manager import SandboxedProcess, SandboxManager
from segue.sandbox.policy import SandboxError
from segue.sandbox.resident_shell import KILLED_EXIT_CODE
from segue.tools.output_capture import OutputCapture

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # MAX_ARG_STRLEN on Linux, less the terminator.
MAX_JOBS = 16

_EXIT_GRACE_SECONDS = 0.03  # Lets a process substitution exit just after its shell.
_MAX_POLL_INTERVAL_SECONDS = 0.2
_HINT_WINDOW_LENGTH = 4000  # Trailing characters of the output searched for sandbox denials.


class CommandJob:
    """A command and all its descendant processes, tracked until the last one exits."""

    def __init__(
        self,
        label: str,
        process: SandboxedProcess,
        output: OutputCapture,
        workspace: Workspace,
        frontend: Frontend,
    ) -> None:
        self.label = label
        self.output = output
        self.policy = process.policy
        self.exit_code: int | None = None
        self.notes: list[str] = []  # Sent to the model with the job's next output.
        self.exit_event = asyncio.Event()
        self.has_ended = False
        self.is_in_background = False
        self.is_exit_code_hidden = False  # `make 2>&1 | tail` has the exit code of `tail`.
        self._workspace = workspace
        self._frontend = frontend
        self._process = process

    def start_process(self, argv: Sequence[str], env: Mapping[str, str] | None) -> None:
        self.is_exit_code_hidden = re.search(r"2>&1\s*+\||\|&", argv[-1]) is not None
        self.task = asyncio.create_task(self._supervise_process(argv, env))

    async def stop_processes(self) -> None:
        if self.has_ended:
            return
        await asyncio.sleep(0)  # A task cancelled before its first step skips its cleanup.
        if not self.task.cancelling():
            self.task.cancel()
        await asyncio.wait([self.task])

    def restore_protected_files(self) -> None:
        try:
            changes = self._process.restore_protected_files(
                allow_safe_changes=self.is_in_background
            )
        except OSError as error:
            self.report_note(f"Protected files may have changed and could not be restored: {error}")
            return
        if changes.reverted_paths:
            path_list = self._format_paths(changes.reverted_paths)
            self.report_note(
                f"Restored protected paths: {path_list}. "
                f"The modified versions are in {self._process.quarantine_directory}."
            )
        if changes.accepted_paths:
            path_list = self._format_paths(changes.accepted_paths)
            self.report_note(
                f"Protected paths changed during a job, not restored: {path_list}. Review them."
            )

    def report_note(self, note: str) -> None:
        """Show `note` to the user and add it to the job's next result."""
        self.notes.append(replace_surrogates(note))
        self._frontend.show_event(Notice(replace_surrogates(note)))

    def _format_paths(self, paths: list[str]) -> str:
        return ", ".join(map(self._workspace.format_path, paths[:10]))

    async def _supervise_process(self, argv: Sequence[str], env: Mapping[str, str] | None) -> None:
        shell = self._process.shell
        try:
            self.exit_code = await self._process.run(argv, self.output.feed_chunk, env)
            self.exit_event.set()
            poll_interval = 0.002
            while shell.has_running_processes:
                await asyncio.sleep(poll_interval)
                poll_interval = min(poll_interval * 2, _MAX_POLL_INTERVAL_SECONDS)
        except BaseException:
            await shell.terminate_processes()
            raise
        finally:
            self._process.release_shell()
            self.restore_protected_files()
            self.exit_code = KILLED_EXIT_CODE if self.exit_code is None else self.exit_code
            self.has_ended = True
            self.exit_event.set()


class CommandRunner:
    """Runs commands in one sandbox, which starts on first use, and tracks background jobs."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        frontend: Frontend,
        *,
        secret_masker: SecretMasker,
        scratch_directory: str,
        get_call_id: Callable[[], str],
        should_sandbox: bool,
    ) -> None:
        self.jobs: dict[int, CommandJob] = {}  # Background jobs by job number.
        self._workspace = workspace
        self._settings = settings
        self._frontend = frontend
        self._secret_masker = secret_masker
        self._scratch_directory = scratch_directory
        self._get_call_id = get_call_id
        self._should_sandbox = should_sandbox
        self._running_jobs: set[CommandJob] = set()
        self._sandbox_lock = asyncio.Lock()
        self._sandbox: SandboxManager | None = None
        self._reported_missing_paths: set[str] = set()

    async def get_sandbox(self) -> SandboxManager:
        async with self._sandbox_lock:
            self._sandbox = self._sandbox or await self._create_sandbox()
            return self._sandbox

    async def is_sandboxed(self) -> bool:
        """Return whether a sandbox backend confines commands. Starts the sandbox if necessary."""
        return bool((await self.get_sandbox()).kind)

    async def run(
        self,
        argv: Sequence[str],
        grant: SandboxGrant,
        limits: ToolLimits,
        *,
        timeout_seconds: float | None = None,
        env: Mapping[str, str] | None = None,
        label: str = "",
        should_keep_styles: bool = False,
    ) -> CommandResult:
        """Run `argv` in the workspace. Descendants that outlive `argv` become a background job."""
        job = await self._start_job(
            argv, grant, limits, env, label, should_keep_styles=should_keep_styles
        )
        call_id = self._get_call_id()
        job.output.on_output = lambda text: self._frontend.show_event(ToolOutput(text, call_id))
        timeout_seconds, has_timed_out = timeout_seconds or limits.timeout_seconds, False
        try:
            async with asyncio.timeout(timeout_seconds):
                await job.exit_event.wait()
        except TimeoutError:
            has_timed_out = True
        finally:
            job.output.on_output = None
            if not job.exit_event.is_set():
                await job.stop_processes()
        if not job.has_ended:
            await asyncio.wait([job.task], timeout=_EXIT_GRACE_SECONDS)
        if not job.has_ended:
            await self._move_to_background(job)
        return replace(
            self.read_result(job), has_timed_out=has_timed_out, timeout_seconds=timeout_seconds
        )

    async def start_background_job(
        self, argv: Sequence[str], grant: SandboxGrant, limits: ToolLimits, label: str
    ) -> int:
        """Start `argv` with `grant` as a background job named `label`, and return its number."""
        if self._is_at_job_limit:
            raise ToolError(f"The limit of {MAX_JOBS} running jobs is reached; stop one first.")
        return self._register_background_job(
            await self._start_job(argv, grant, limits, None, label)
        )

    def read_result(self, job: CommandJob) -> CommandResult:
        """Return the status of `job`, with the output and notes since the previous call."""
        if job.has_ended:
            job.output.feed_chunk(b"", is_final=True)
        output, is_truncated = job.output.drain_text(self._scratch_directory, "output")
        if self._sandbox and self._sandbox.kind:
            output_tail, has_failed = (
                output[-_HINT_WINDOW_LENGTH:],
                bool(job.exit_code) or job.is_exit_code_hidden,
            )
            if warning := get_partial_checkout_warning(job.policy, output_tail):
                job.report_note(warning)
            elif hint := get_hint(
                job.policy, self._workspace.directory, output_tail, has_failed=has_failed
            ):
                job.notes.append(replace_surrogates(hint))
        notes, job.notes = tuple(job.notes), []
        return CommandResult(
            output=output, exit_code=job.exit_code, is_truncated=is_truncated, notes=notes
        )

    async def close(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            try:
                await asyncio.gather(*(job.stop_processes() for job in self._running_jobs))
            finally:
                await sandbox.close()

    @property
    def _is_at_job_limit(self) -> bool:
        return sum(not job.has_ended for job in self.jobs.values()) >= MAX_JOBS

    def _register_background_job(self, job: CommandJob) -> int:
        job_number = max(self.jobs, default=0) + 1
        ended_numbers = [key for key, other_job in self.jobs.items() if other_job.has_ended]
        for old_job_number in ended_numbers[:-MAX_JOBS]:
            del self.jobs[old_job_number]
        self.jobs[job_number] = job
        job.is_in_background = True
        return job_number

    async def _move_to_background(self, job: CommandJob) -> None:
        if self._is_at_job_limit:
            await job.stop_processes()
            job.notes.append(
                f"Stopped the command's remaining processes: the limit of {MAX_JOBS} running jobs"
                " is reached."
            )
        else:
            job.restore_protected_files()
            job_number = self._register_background_job(job)
            job.notes.append(f"Its remaining processes are job {job_number}; see the jobs tool.")

    async def _create_sandbox(self) -> SandboxManager:
        pass_env = self._settings.defaults.pass_env
        backend_names = registry.list_backend_names() if self._should_sandbox else []
        passed_variables = pass_env if self._should_sandbox else (*pass_env, "*")
        try:
            sandbox = SandboxManager(
                self._workspace,
                scratch_directory=self._scratch_directory,
                env=build_command_environment(
                    self._settings.credentials.build_environment(),
                    self._settings.secret_variables,
                    passed_variables,
                ),
            )
        except OSError as error:
            raise ToolError(f"Commands require a writable SEGUE_HOME: {error}") from None
        try:
            await sandbox.select_backend(backend_names)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def _start_job(
        self,
        argv: Sequence[str],
        grant: SandboxGrant,
        limits: ToolLimits,
        env: Mapping[str, str] | None,
        label: str,
        *,
        should_keep_styles: bool = False,
    ) -> CommandJob:
        argv = [_validate_argument(argument) for argument in argv]
        sandbox = await self.get_sandbox()
        self._running_jobs = {job for job in self._running_jobs if not job.has_ended}
        for job in self._running_jobs:  # Otherwise the next snapshot would include a job's changes.
            job.restore_protected_files()
        try:
            process = await sandbox.open_process(grant)
        except (SandboxError, OSError) as error:
            raise ToolError(
                f"The command was not run because sandbox setup failed: {error}"
            ) from None
        secrets = [
            *self._secret_masker.values,
            *sandbox.read_exposed_secrets(process.policy),
        ]
        output = OutputCapture(secrets, limits, should_keep_styles=should_keep_styles)
        job = CommandJob(label or argv[0], process, output, self._workspace, self._frontend)
        self._running_jobs.add(job)
        job.start_process(argv, env)
        self._report_missing_paths(job, grant)
        return job

    def _report_missing_paths(self, job: CommandJob, grant: SandboxGrant) -> None:
        """Report each nonexistent path in `grant.write_paths` that `job` cannot write.

        The sandbox cannot create the path, since `grant` does not specify its file type.
        """
        for path in set(grant.write_paths) - self._reported_missing_paths:
            if job.policy.get_access(path) != "write" and not os.path.exists(path):
                self._reported_missing_paths.add(path)
                job.report_note(
                    f"Commands cannot write to {path} until it exists. Create it first."
                )


def _validate_argument(argument: str) -> str:
    if "\0" in argument:
        nul_index = argument.index("\0")
        raise ToolError(
            f"The command must not contain a NUL character; found one at index {nul_index}."
        )
    argument = argument if argument.isascii() else _sanitize_argument_encoding(argument)
    if (byte_count := len(os.fsencode(argument))) > MAX_ARGUMENT_BYTES:
        raise ToolError(
            f"The command has {byte_count:,} bytes, which exceeds the limit of 128 KiB; "
            "write it to a file and run that."
        )
    return argument


def _sanitize_argument_encoding(argument: str) -> str:
    """Return `argument` in a form that `os.fsencode` accepts.

    Surrogate escapes of file name bytes are preserved; other unpaired surrogates are replaced.
    """
    try:
        os.fsencode(argument)
    except UnicodeEncodeError:
        return replace_surrogates(argument)
    return argument
