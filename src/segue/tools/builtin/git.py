"""The git tools. Each builds an argument list that runs in the sandbox like any command."""

import os
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from segue.config.settings import ToolLimits
from segue.core.actions import SandboxGrant, ToolAction
from segue.core.command_result import CommandResult
from segue.core.errors import ToolError
from segue.core.text import truncate_to_line
from segue.host.git.config import (
    LIST_CONFIG_ARGUMENTS,
    build_filter_overrides,
    build_restricted_environment,
)
from segue.host.git.repository import find_work_tree
from segue.host.protected_paths import is_credential, list_credential_paths
from segue.host.secrets import MASK
from segue.permissions.rules import FilteredReadAction, ReadDenyFilter
from segue.tools.base import A, RawToolOutput, ToolArguments
from segue.tools.builtin.bash import CommandTool, create_output
from segue.tools.output import CommandFailedError

Paths = Annotated[tuple[str, ...], Meta(min_length=1)]

# log.showSignature would run gpg.
_DISPLAY_SETTINGS = {"log.showSignature": "false", "core.quotePath": "false"}
_IGNORE_SUBMODULES_FLAG = "--ignore-submodules=dirty"  # each submodule has a separate configuration
_NO_OUTPUT_LIMITS = ToolLimits(max_bytes=0, max_lines=0)
# Defers stderr until after the last NUL, so that a warning cannot become part of a listed name.
_DEFER_STDERR_SCRIPT = (
    '{ errors=$(git "$@" 2>&1 >&3); } 3>&1; code=$?; printf %s "$errors"; exit $code'
)


class _GitTool(CommandTool[A]):
    def get_unavailable_reason(self) -> str | None:
        if find_work_tree(self.context.workspace.directory):
            return None
        return "the workspace is not in a git repository"

    async def _run_git(
        self,
        argv: list[str],
        grant: SandboxGrant,
        env: dict[str, str] | None = None,
        *,
        limits: ToolLimits | None = None,
        keep_styles: bool = False,
    ) -> CommandResult:
        """Run `argv` and return its result. Raises `CommandFailedError` on a non-zero exit code."""
        timeout_seconds = self.limits.timeout_seconds

        result = await self.runner.run(
            argv,
            grant,
            limits or self.limits,
            timeout_seconds=timeout_seconds,
            env=env,
            should_keep_styles=keep_styles,
        )
        if result.exit_code:
            raise CommandFailedError(create_output(result))
        return result


class _ReadOnlyGitTool(_GitTool[A]):
    """Base of the read-only git tools.

    They run without approval, so they must not execute programs from the repository's
    configuration.
    """

    def create_action(self, args: A) -> ToolAction:
        return ToolAction(summary="", has_side_effects=False)

    async def _run_query(
        self, git_arguments: list[str], env: dict[str, str], empty_message: str = ""
    ) -> RawToolOutput:
        result = await self._run_git(["git", *git_arguments], SandboxGrant(is_read_only=True), env)
        return create_output(result, result.format_text(empty_message))

    async def _list_names(self, git_arguments: list[str], env: dict[str, str]) -> list[str]:
        argv = ["sh", "-c", _DEFER_STDERR_SCRIPT, "git", *git_arguments]
        # Listed names are passed back to git, so an escape sequence in one must be preserved.
        result = await self._run_git(
            argv, SandboxGrant(is_read_only=True), env, limits=_NO_OUTPUT_LIMITS, keep_styles=True
        )
        return result.output.split("\0")[:-1]

    async def _create_filterless_environment(self) -> dict[str, str]:
        settings = build_filter_overrides(
            await self._list_names([*LIST_CONFIG_ARGUMENTS], _create_environment({}))
        )
        if not all(map(_is_unaltered, settings)):
            raise ToolError(
                "The repository defines a git filter that cannot be disabled; use bash."
            )
        return _create_environment(settings)


class _MutatingGitTool(_GitTool[A]):
    changes_repository = True

    def build_git_arguments(self, args: A) -> list[str]:
        raise NotImplementedError

    def create_action(self, args: A) -> ToolAction:
        import shlex

        command = shlex.join(["git", *self.build_git_arguments(args)])
        return ToolAction(summary=truncate_to_line(command), command=command)

    async def run(self, args: A, grant: SandboxGrant) -> RawToolOutput:
        result = await self._run_git(["git", *self.build_git_arguments(args)], grant)
        return create_output(result, result.format_text("Done."))


class GitStatusTool(_ReadOnlyGitTool[ToolArguments]):
    name = "git_status"
    description = "Show the branch and the staged, unstaged and untracked files."
    arguments = ToolArguments

    async def run(self, args: ToolArguments, grant: SandboxGrant) -> RawToolOutput:
        git_arguments = [
            "-c",
            "color.status=false",
            "status",
            "--short",
            "--branch",
            _IGNORE_SUBMODULES_FLAG,
        ]
        return await self._run_query(git_arguments, await self._create_filterless_environment())


class GitDiffArguments(ToolArguments, frozen=True):
    path: str = ""
    staged: bool = False


class GitDiffTool(_ReadOnlyGitTool[GitDiffArguments]):
    name = "git_diff"
    description = "Show unstaged changes, or staged ones, as a diff."
    arguments = GitDiffArguments

    def create_action(self, args: GitDiffArguments) -> ToolAction:
        read_paths = (self.context.workspace.resolve_path(args.path or os.curdir),)
        return FilteredReadAction(summary=args.path, read_paths=read_paths, has_side_effects=False)

    async def run(self, args: GitDiffArguments, grant: SandboxGrant) -> RawToolOutput:
        env = await self._create_filterless_environment()
        diff_arguments = ["diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative"]
        diff_arguments += [
            _IGNORE_SUBMODULES_FLAG,
            "--submodule=short",
            *(["--staged"] if args.staged else []),
        ]
        # `.` restricts the diff to the workspace, and prevents git's implicit --no-index mode.
        pathspec_arguments = ["--", f":(literal){args.path or os.curdir}"]
        names = await self._list_names(
            [*diff_arguments, "--name-only", "--no-renames", "-z", *pathspec_arguments], env
        )
        work_tree = find_work_tree(self.context.workspace.directory) or ""
        credential_paths = list_credential_paths(self.context.workspace.home_directory)
        deny_filter = ReadDenyFilter(self.context.permission_rules, self.name)
        absolute_paths = {name: os.path.join(work_tree, name) for name in names}
        excluded_names = [
            name
            for name, path in absolute_paths.items()
            if is_credential(path, credential_paths) or deny_filter.is_denied(path)
        ]
        if not all(map(_is_unaltered, excluded_names)):
            raise ToolError(
                "The diff has a denied or credential file that cannot be excluded; narrow `path`."
            )
        pathspec_arguments += [f":(top,literal,exclude){name}" for name in excluded_names]
        output = await self._run_query(
            [*diff_arguments, "--stat", "--patch", *pathspec_arguments], env
        )
        exclusion_notice = (
            f"[Changed but not shown, as credentials or denied: {', '.join(excluded_names[:20])}]"
        )
        text = _join_sections(str(output.value), exclusion_notice if excluded_names else "")
        return replace(output, value=text or "No changes.")


class GitLogArguments(ToolArguments, frozen=True):
    max_count: Annotated[int, Meta(ge=1, le=100)] = 10
    branch: str = ""


class GitLogTool(_ReadOnlyGitTool[GitLogArguments]):
    name = "git_log"
    description = "List recent commits (10 by default, at most 100)."
    arguments = GitLogArguments

    async def run(self, args: GitLogArguments, grant: SandboxGrant) -> RawToolOutput:
        git_arguments = [
            "log",
            f"--max-count={args.max_count}",
            "--format=%h %as %an: %s",
            "--no-color",
        ]
        git_arguments += [_validate_ref(args.branch or "HEAD"), "--"]
        return await self._run_query(git_arguments, _create_environment({}), "No commits.")


class GitAddArguments(ToolArguments, frozen=True):
    paths: Paths


class GitAddTool(_MutatingGitTool[GitAddArguments]):
    name = "git_add"
    description = "Stage files. The path . stages everything."
    arguments = GitAddArguments

    def build_git_arguments(self, args: GitAddArguments) -> list[str]:
        return [*_get_pathspec_flags(args.paths), "add", "--", *args.paths]


class GitCommitArguments(ToolArguments, frozen=True):
    message: Annotated[str, Meta(min_length=1, max_length=4096)]


class GitCommitTool(_MutatingGitTool[GitCommitArguments]):
    name = "git_commit"
    description = "Commit what is staged."
    arguments = GitCommitArguments

    def build_git_arguments(self, args: GitCommitArguments) -> list[str]:
        return ["commit", f"--message={args.message}"]


class GitCreateBranchArguments(ToolArguments, frozen=True):
    name: Annotated[str, Meta(max_length=256)]
    base: str = "HEAD"


class GitCreateBranchTool(_MutatingGitTool[GitCreateBranchArguments]):
    name = "git_create_branch"
    description = "Create a branch from base (default HEAD) and switch to it."
    arguments = GitCreateBranchArguments

    def build_git_arguments(self, args: GitCreateBranchArguments) -> list[str]:
        # Tracking would be written to the configuration, which is protected.
        base_arguments = (
            [] if args.base in ("", "HEAD") else ["--no-track", _validate_ref(args.base), "--"]
        )
        return ["checkout", "-b", _validate_ref(args.name), *base_arguments]


class GitCheckoutArguments(ToolArguments, frozen=True):
    ref: str


class GitCheckoutTool(_MutatingGitTool[GitCheckoutArguments]):
    name = "git_checkout"
    description = "Switch to a branch or commit. Given a file, discard its unstaged changes."
    arguments = GitCheckoutArguments

    def build_git_arguments(self, args: GitCheckoutArguments) -> list[str]:
        return [*_get_pathspec_flags([args.ref]), "checkout", _validate_ref(args.ref)]


class GitRestoreArguments(ToolArguments, frozen=True):
    paths: Paths
    staged: bool = False


class GitRestoreTool(_MutatingGitTool[GitRestoreArguments]):
    name = "git_restore"
    description = "Discard unstaged changes to files. With staged, only unstage them."
    arguments = GitRestoreArguments

    def build_git_arguments(self, args: GitRestoreArguments) -> list[str]:
        staged_flags = ["--staged"] if args.staged else []
        return [*_get_pathspec_flags(args.paths), "restore", *staged_flags, "--", *args.paths]


GIT_TOOLS = (
    GitStatusTool,
    GitDiffTool,
    GitLogTool,
    GitAddTool,
    GitCommitTool,
    GitCreateBranchTool,
    GitCheckoutTool,
    GitRestoreTool,
)


def _validate_ref(ref: str) -> str:
    if not ref or ref.startswith("-"):
        raise ToolError(f"Invalid branch or commit {ref!r}: it is empty or starts with '-'.")
    return ref


def _get_pathspec_flags(paths: Sequence[str]) -> list[str]:
    """Disable pathspec globbing if any of `paths` has a bracket: `[id]` would also match `i`."""
    return ["--literal-pathspecs"] if any("[" in path for path in paths) else []


def _is_unaltered(name: str) -> bool:
    """Return whether `name` from git's output is free of replacement characters and masks."""
    return "\ufffd" not in name and MASK not in name


def _create_environment(settings: dict[str, str]) -> dict[str, str]:
    return build_restricted_environment(_DISPLAY_SETTINGS | settings) | {"GIT_OPTIONAL_LOCKS": "0"}


def _join_sections(*sections: str) -> str:
    return "\n".join(section.rstrip("\n") for section in sections if section)
