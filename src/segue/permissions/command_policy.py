"""Permission checks for shell commands. Imported lazily, to defer loading the shell parser."""

import os
import re
from itertools import islice

from segue.core.actions import ToolAction
from segue.core.errors import CallDeniedError
from segue.host.git import objects
from segue.host.git.repository import find_work_tree
from segue.host.paths import is_within
from segue.host.protected_paths import list_protected_paths
from segue.host.secrets import MASK
from segue.permissions.approvals import Approval
from segue.permissions.denylist import find_forbidden_effect
from segue.permissions.policy import PermissionCheck
from segue.permissions.shell import file_operands, git_effects, path_resolution, programs
from segue.permissions.shell.parser import CHDIR_BUILTINS, parse_command
from segue.permissions.shell.syntax import (
    PathOperand,
    ShellScript,
    ShellWord,
    SimpleCommand,
    get_absolute_path,
)

_MAX_COMPARISONS = 16  # Each comparison starts one git process.


def check_command(
    check: PermissionCheck, action: ToolAction, command_line: str, *, is_confined: bool
) -> None:
    script = parse_command(command_line, check.workspace.directory)
    if effect := find_forbidden_effect(script):
        raise CallDeniedError(f"the command {effect}, which is denied in every mode.")
    _check_command_rules(check, script)
    if check.mode == "no_edit":
        if action.write_paths:
            raise CallDeniedError(
                "the session is read-only (plan or no-edit mode); write_paths is not allowed."
            )
        if action.has_side_effects and not is_confined:
            raise CallDeniedError(
                "in plan or no-edit mode a command needs a sandbox, and none is available."
            )
    _check_named_files(check, script)
    _check_requested_access(check, action)
    _check_whole_tree(check, script, is_confined=is_confined)
    if action.has_side_effects and check.mode != "no_edit":
        _check_approval(check, script, command_line, is_confined=is_confined)
    if MASK in command_line and not check.is_read_only:
        raise CallDeniedError(
            f"the command contains {MASK}, a masked secret, and would overwrite its value."
        )


def _check_command_rules(check: PermissionCheck, script: ShellScript) -> None:
    for rule in check.restrictive_rules:
        if rule.is_command_rule(check.tool):
            matches = {rule.match_command(command) for command in script.commands}
            if "yes" in matches:
                check.enforce_rules([rule])
            elif matches - {"no"} or script.uncertainty:
                check.require_rule_approval(
                    [rule], script.uncertainty or "some arguments are computed at run time"
                )


def _check_named_files(check: PermissionCheck, script: ShellScript) -> None:
    """Check the paths that `script` names explicitly.

    Not every sandbox backend can protect a file inside the workspace.
    """
    for path in path_resolution.resolve_operands(file_operands.find_written_operands(script)):
        check.check_path_rules(path, is_write=True)
        if not check.is_read_only and check.check_sensitive_path(path, is_write=True):
            check.write_paths.append(path)
            check.read_paths.append(path)
    read_operands = list(file_operands.find_read_operands(script))
    if check.restrictive_rules:
        _check_indirect_paths(check, script, read_operands)
    for path in path_resolution.resolve_operands(read_operands, must_exist=True):
        if path not in check.write_paths:
            check.check_path_rules(path, is_write=False)
            # A virtual environment is often named .env.
            is_virtualenv = os.path.exists(os.path.join(path, "pyvenv.cfg"))
            if not is_virtualenv and check.check_sensitive_path(path, is_write=False):
                check.read_paths.append(path)


def _check_indirect_paths(
    check: PermissionCheck, script: ShellScript, read_operands: list[PathOperand]
) -> None:
    """Apply the path rules of `check` to the paths that `script` accesses indirectly.

    These are listed directories, removed directory trees, and the glob matches of `read_operands`
    and of written operands.
    """
    for path in (
        *path_resolution.resolve_globs(read_operands),
        *path_resolution.resolve_operands(file_operands.find_listed_operands(script)),
    ):
        check.check_path_rules(path, is_write=False)
    for path in path_resolution.resolve_globs(file_operands.find_written_operands(script)):
        check.check_path_rules(path, is_write=True)
    removed_operands = list(file_operands.find_removed_operands(script))
    for path in (
        *path_resolution.resolve_operands(removed_operands),
        *path_resolution.resolve_globs(removed_operands),
    ):
        nested_rules = (
            rule for rule in check.restrictive_rules if rule.has_target_within(check.tool, path)
        )
        check.require_rule_approval(
            nested_rules, f"{check.workspace.format_path(path)} is a directory"
        )


def _check_requested_access(check: PermissionCheck, action: ToolAction) -> None:
    if action.needs_network:
        check.check_network()
    for path in action.read_paths:
        check.check_access(path, is_write=False)
    for path in action.write_paths:
        check.check_access(path, is_write=True)
    check.read_paths += (
        path for path in action.read_paths if check.scope.needs_sandbox_grant(path)
    )
    check.write_paths += (
        path for path in action.write_paths if check.scope.needs_sandbox_grant(path)
    )


def _check_whole_tree(check: PermissionCheck, script: ShellScript, *, is_confined: bool) -> None:
    """Request write access to every path that the git commands in `script` can change.

    git leaves the working tree partially updated if a write is denied.
    """
    workspace_directory = check.workspace.directory
    commands = [
        command
        for command in script.commands
        if git_effects.can_change_whole_tree(command) or git_effects.get_source_commits(command)
    ]
    if check.is_read_only or not commands or not (root := find_work_tree(workspace_directory)):
        return
    directories = (
        (command, git_effects.get_working_directory(command) or workspace_directory)
        for command in commands
    )
    commands = [
        command
        for command, directory in directories
        if find_work_tree(os.path.realpath(directory)) == root
    ]
    if root != workspace_directory and any(map(git_effects.can_change_whole_tree, commands)):
        check.check_access(root, is_write=True)
        check.write_paths.append(root)
    for protected_path in _find_changed_protected_paths(root, commands) if is_confined else ():
        if check.check_sensitive_path(protected_path, is_write=True):
            check.write_paths.append(protected_path)


def _find_changed_protected_paths(root: str, commands: list[SimpleCommand]) -> list[str]:
    """Return the protected paths in `root` that differ in the target commits of `commands`.

    Tracked hooks are an example.
    """
    protected_paths = [
        protected_path
        for protected_path in list_protected_paths(root)
        if is_within(protected_path, root)
    ]
    comparisons = dict.fromkeys(
        comparison for command in commands for comparison in _build_comparisons(root, command)
    )
    changed_paths = [
        path
        for comparison, directories in islice(comparisons, _MAX_COMPARISONS)
        for path in objects.list_changed_paths(root, comparison, protected_paths)
        if any(is_within(path, directory) for directory in directories)
    ]
    return [
        protected_path
        for protected_path in protected_paths
        if any(is_within(path, protected_path) for path in changed_paths)
    ]


def _build_comparisons(
    root: str, command: SimpleCommand
) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return pairs of `git diff-tree` arguments and the paths that `command` can change."""
    tree_comparisons = (
        git_effects.get_diff_arguments(command)
        if git_effects.can_change_whole_tree(command)
        else []
    )
    pathspecs: dict[tuple[str, ...], tuple[str, ...]] = dict.fromkeys(tree_comparisons, (root,))
    operands = (
        git_effects.find_overwritten_operands(command)
        if git_effects.get_source_commits(command)
        else []
    )
    is_literal = all(
        word.kind == "literal" and not re.search("[:*?[]", word.text) for word, _ in operands
    )
    for commit in git_effects.get_source_commits(command):
        pathspecs.setdefault(
            ("HEAD", commit),
            tuple(path_resolution.resolve_operands(operands)) if is_literal else (root,),
        )
    return list(pathspecs.items())


def _check_approval(
    check: PermissionCheck, script: ShellScript, command_line: str, *, is_confined: bool
) -> None:
    # An approval for a sandboxed command does not cover an unsandboxed one, unless the user
    # disabled the sandbox.
    is_sandbox_unavailable = not is_confined and check.settings.defaults.sandbox
    if not is_sandbox_unavailable and (check.mode == "yes" or check.is_tool_allowed):
        return
    exact_approval = Approval("command", (command_line,), unconfined=not is_confined)
    if exact_approval in check.approvals:
        return
    commands = [command for command in script.commands if not command.is_wrapper]
    preapproval_flags = [
        _is_preapproved(
            check, command, is_confined=is_confined, is_sandbox_unavailable=is_sandbox_unavailable
        )
        for command in commands
    ]
    read_only_flags = [
        is_confined and _is_read_only_in_scope(check, command) for command in commands
    ]
    unapproved_commands = [
        command
        for command, *exemptions in zip(commands, preapproval_flags, read_only_flags, strict=True)
        if not any(exemptions)
    ]
    is_simple = not (script.uncertainty or script.can_alter_shell_state) and _can_redirect(
        check, script
    )
    if is_simple and not unapproved_commands and (commands or is_confined):
        write_paths = check.write_paths or path_resolution.resolve_operands(script.outputs)
        check.is_read_only = all(read_only_flags) and not write_paths
        return
    prefixes = [programs.get_approval_prefix(command) for command in unapproved_commands]
    approvals = [Approval("prefix", words, not is_confined) for words in prefixes if words]
    if not (is_simple and approvals and all(prefixes)):
        approvals = [exact_approval]
    if is_confined:
        reason = (
            f"it runs a command, and {script.uncertainty}"
            if script.uncertainty
            else "it runs a command"
        )
    else:
        reason = "it runs a command unconfined, because no sandbox is in use"
    flags = ["--yes"] * (check.mode != "yes") + ["--no-sandbox"] * is_sandbox_unavailable
    check.require_approval(reason, " ".join(flags), *approvals)


def _is_preapproved(
    check: PermissionCheck,
    command: SimpleCommand,
    *,
    is_confined: bool,
    is_sandbox_unavailable: bool,
) -> bool:
    rules = (rule for rule in check.allow_rules if rule.is_command_rule(check.tool))
    if not is_sandbox_unavailable and any(rule.matches_prefix(command) for rule in rules):
        return True
    return any(
        command.canonical_words[: len(approval.subject)] == tuple(map(ShellWord, approval.subject))
        for approval in check.approvals.get_approvals_by_kind("prefix")
        if is_confined or approval.unconfined
    )


def _is_read_only_in_scope(check: PermissionCheck, command: SimpleCommand) -> bool:
    """Return whether `command` is read-only and all its path operands are in scope."""
    if not programs.is_read_only(command):
        return False
    if file_operands.can_read_unnamed_files(command) and any(
        rule.can_match_within(check.tool, check.workspace.project_root, is_write=False)
        for rule in check.restrictive_rules
    ):
        return False
    operands = [(word, command.directory) for word in file_operands.get_path_candidates(command)]
    paths = path_resolution.resolve_operands(
        [(word, directory) for word, directory in operands if word.kind == "glob"]
    ) + path_resolution.resolve_operands(operands, must_exist=True)
    if command.directory and command.directory != check.workspace.directory:
        paths.append(os.path.realpath(command.directory))
    return all(
        check.is_in_scope(path, is_write=False) or path in check.read_paths for path in paths
    )


def _can_redirect(check: PermissionCheck, script: ShellScript) -> bool:
    operands = script.inputs + script.outputs
    if any(
        word.kind != "literal" or not get_absolute_path(word, directory)
        for word, directory in operands
    ):
        return False
    outputs = path_resolution.resolve_operands(script.outputs)
    # A `cd` can fail or be skipped, which changes the target of a relative redirection.
    if outputs and any(command.program in CHDIR_BUILTINS for command in script.commands):
        return False
    return all(
        check.is_in_scope(path, is_write=False)
        for path in path_resolution.resolve_operands(script.inputs)
    ) and all(check.is_allowed_by_rule(path, is_write=True) for path in outputs)
