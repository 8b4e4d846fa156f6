"""Hints that tell the model which access to request after the sandbox blocked a command."""

import os
import re
from contextlib import suppress

from segue.sandbox.denials import DenialDiagnostic, extract_paths, find_denials
from segue.sandbox.policy import SandboxPolicy

_GIT_PREFIXES = ("error: ", "fatal: ", "warning: ")
_GIT_HINT = (
    "If git fails on it, pass the other files by name, as in `git diff FILE`, "
    "`git stash push FILE`, or `git add FILE` and a commit without -a."
)


def get_hint(
    policy: SandboxPolicy, workspace_directory: str, output: str, *, has_failed: bool
) -> str | None:
    """Return a hint for the model if `output` reports an access denial caused by `policy`."""
    # Writable, though its parent is hidden.
    output = output.replace(policy.command_temp_directory, workspace_directory)
    denials = list(find_denials(output))
    if not has_failed:  # git can exit with 0 after failing on a protected or hidden file.
        denials = [denial for denial in denials if denial.line.startswith(_GIT_PREFIXES)]
    file_errors = "\n".join(denial.line for denial in denials if denial.kind != "network")
    if path := _find_hidden_path(policy, file_errors):
        hint = f"The sandbox hides {path}. {_format_request('read_paths')}"
        return f"{hint} {_GIT_HINT}" if path in policy.credential_paths else hint
    write_denials = [denial for denial in denials if denial.kind in ("read_only", "permission")]
    for path in policy.protected_paths:
        if any("/".join(path.split("/")[-2:]) in denial.line for denial in write_denials):
            return f"The sandbox blocked a write to {path}. {_format_request('write_paths')}"
    if not has_failed:
        return None
    if not policy.has_network_access and any(denial.kind == "network" for denial in denials):
        return f"The sandbox blocks the network and localhost. {_format_request('network=true')}"
    if not any(
        _is_caused_by_policy(policy, workspace_directory, denial) for denial in write_denials
    ):
        return None
    if policy.is_read_only:
        return "This command ran in a read-only sandbox."
    request = _format_request("write_paths")
    return f"The sandbox may have blocked this; $TMPDIR is writable. {request}"


def _format_request(argument: str) -> str:
    """Format the hint to call `bash` again with `argument`.

    The hint mentions `call_tool`, because some providers reject undeclared arguments.
    """
    return f"To ask for access, call bash again with {argument} (through call_tool if necessary)."


def _is_caused_by_policy(
    policy: SandboxPolicy, workspace_directory: str, denial: DenialDiagnostic
) -> bool:
    """Return False if each path in `denial` is writable in `policy` or denied by its file mode."""
    names = [name for name in extract_paths(denial.line) if "\0" not in name]
    for name in names:
        path = os.path.join(workspace_directory, name)
        with suppress(OSError):  # A link in /proc can be unreadable.
            path = os.path.realpath(path)
        is_existing_path = os.path.exists(path)
        if denial.kind == "permission" and is_existing_path and not os.access(path, os.W_OK):
            continue
        # A relative name that is not in the workspace may belong to another working directory.
        is_resolved = os.path.isabs(name) or (is_existing_path and denial.kind == "permission")
        if not is_resolved or policy.get_access(path) != "write":
            return True
    return not names


def get_partial_checkout_warning(policy: SandboxPolicy, output: str) -> str | None:
    """Return a warning if `output` shows that git could not replace a protected file.

    git continues after such a failure and can exit with 0.
    """
    names = re.findall(r"(?m)^\w+: unable to (?:unlink(?: old)?|create file) '?([^':\n]+)", output)
    blocked_paths = [
        path
        for path in policy.protected_paths
        if any(f"/{os.path.basename(path)}/" in f"/{name}/" for name in names)
    ]
    if not blocked_paths:
        return None
    return (
        f"git could not change the protected {', '.join(blocked_paths)}, "
        "so the operation is incomplete. "
        "Before any commit, check `git status` and `git stash list` and repair the working tree. "
        "That command needs write access to those paths, which the model requests with write_paths."
    )


def _find_hidden_path(policy: SandboxPolicy, output: str) -> str | None:
    search_terms = {path: os.path.basename(path) for path in policy.credential_paths}
    search_terms |= {path: path for path, access in policy.rules if access == "hidden"}
    for path, search_term in search_terms.items():
        matches = re.findall(rf"(?<![\w.-]){re.escape(search_term)}(?![\w.-])[^\s:'\"]*", output)
        if any(search_term != path or policy.get_access(name) == "hidden" for name in matches):
            return path
    return None
