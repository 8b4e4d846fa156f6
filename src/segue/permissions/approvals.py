"""Approvals that the user has granted, for one session or persistently for a project."""

import hashlib
import os
from collections.abc import Iterable
from typing import Literal

import msgspec

from segue.core.errors import UsageError
from segue.core.text import truncate_to_line
from segue.host.files import write_atomically
from segue.host.paths import create_private_directory

# Valid lengths of `Approval.subject` by kind. Every other kind has a subject of length 1.
_SUBJECT_LENGTHS = {"network": (0,), "edit": (2,), "prefix": range(1, 1000)}


class Approval(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Literal["prefix", "command", "edit", "tool", "read", "write", "network", "fetch"]
    subject: tuple[str, ...] = ()
    unconfined: bool = False  # True if the command was approved to run without a sandbox.

    def __str__(self) -> str:
        subject = " ".join(self.subject)
        match self.kind:
            case "prefix":
                text = f"commands that begin `{subject}`"
            case "command":
                text = f"exactly the command `{truncate_to_line(subject, 60)}`"
            case "edit":
                text = f"{self.subject[0]} in {self.subject[1]}"
            case "tool":
                text = f"every call of {subject}"
            case "read":
                text = f"reading {subject}"
            case "write":
                text = f"write access to {subject}"
            case "network":
                text = "the network for all commands"
            case "fetch":
                text = f"fetching from {subject}"
        return f"{text} with no sandbox" if self.unconfined else text


class _ApprovalFile(msgspec.Struct):
    project: str  # Informational: the file name is only a hash of this path.
    approvals: list[Approval]


class ApprovalStore:
    """Session and persistent approvals of one project.

    Persistent approvals are stored in SEGUE_HOME, so that a repository cannot supply any.
    """

    def __init__(self, home_directory: str, project_root: str) -> None:
        self._project_root = project_root
        name = hashlib.sha256(os.fsencode(project_root)).hexdigest()[:24]
        self.path = os.path.join(home_directory, "approvals", f"{name}.json")
        self.saved_approvals = self._read_file()
        self.session_approvals: list[Approval] = []

    def __contains__(self, approval: Approval) -> bool:
        return approval in self.session_approvals or approval in self.saved_approvals

    def get_approvals_by_kind(self, kind: str) -> list[Approval]:
        return [
            approval
            for approval in (*self.saved_approvals, *self.session_approvals)
            if approval.kind == kind
        ]

    def save_approvals(self, approvals: Iterable[Approval]) -> None:
        # Reload the file, because another session or the user may have modified it.
        self._write_file(list(dict.fromkeys((*self._read_file(), *approvals))))

    def revoke_approval(self, approval: Approval) -> None:
        self.session_approvals = [
            other_approval
            for other_approval in self.session_approvals
            if other_approval != approval
        ]
        if approval in self.saved_approvals:
            self._write_file(
                [
                    other_approval
                    for other_approval in self._read_file()
                    if other_approval != approval
                ]
            )

    def drop_revoked_approvals(self) -> None:
        """Drop saved approvals that the file no longer lists, or all if the file is unreadable."""
        try:
            stored_approvals = self._read_file() if self.saved_approvals else []
        except UsageError:
            stored_approvals = []
        self.saved_approvals = [
            approval for approval in self.saved_approvals if approval in stored_approvals
        ]

    def _write_file(self, approvals: list[Approval]) -> None:
        project_path = os.fsencode(self._project_root).decode(errors="replace")
        content = msgspec.json.format(msgspec.json.encode(_ApprovalFile(project_path, approvals)))
        create_private_directory(os.path.dirname(self.path))
        write_atomically(self.path, content + b"\n", mode=0o600)
        self.saved_approvals = approvals

    def _read_file(self) -> list[Approval]:
        try:
            with open(self.path, encoding="utf-8-sig") as file:
                approvals = msgspec.json.decode(file.read(), type=_ApprovalFile).approvals
            for approval in approvals:
                if len(approval.subject) not in _SUBJECT_LENGTHS.get(approval.kind, (1,)):
                    raise ValueError(
                        f"invalid subject {approval.subject} for kind '{approval.kind}'"
                    )
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise UsageError(
                f"Cannot read the saved approvals in {self.path}: {error}. "
                "Repair the file, or delete it to reset the approvals."
            ) from None
        return approvals
