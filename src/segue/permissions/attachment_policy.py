"""Restrictions on the files and command output that the user attaches to a prompt."""

import os
from collections.abc import Iterable
from itertools import product

from msgspec import Struct

from segue.core.errors import PermissionDeniedError, UsageError
from segue.host.paths import is_valid_path
from segue.host.workspace import Workspace
from segue.permissions.rules import PermissionRule
from segue.permissions.scope import CredentialPathMatcher


class _PathRestriction(Struct, frozen=True):
    reason: str
    hint: str  # How the user can proceed.


class AttachmentPolicy:
    """Prevents credential files and files under a deny rule from being sent to the model.

    Such a file is rejected entirely, because masking cannot detect every secret.
    """

    def __init__(
        self, workspace: Workspace, rules: Iterable[PermissionRule], scratch_directory: str
    ) -> None:
        self._workspace = workspace
        self._deny_rules = [rule for rule in rules if rule.effect == "deny"]
        self._credentials = CredentialPathMatcher(workspace, scratch_directory)

    def find_restriction(self, *paths: str) -> str | None:
        """Return why one of the absolute `paths` must not be sent to the model, or None."""
        restriction = next(filter(None, map(self._match_path, paths)), None)
        return restriction.reason if restriction else None

    def check_attachment(self, path: str) -> None:
        """Raise `UsageError` if the file at the absolute `path` must not be sent to the model."""
        if restriction := self._match_path(path):
            raise UsageError(
                f"Nothing was sent: {restriction.reason}, so it cannot be attached. "
                f"{restriction.hint}"
            )

    def find_output_restriction(self, command: str) -> str | None:
        """Return why the output of `command` must not be sent to the model, or None."""
        from segue.permissions.shell import file_operands, parser, path_resolution

        try:
            script = parser.parse_command(command, self._workspace.directory)
        except PermissionDeniedError:
            return "the command exceeds a limit of the shell parser"
        paths = path_resolution.list_candidate_paths(
            [*file_operands.find_read_operands(script), *file_operands.find_listed_operands(script)]
        )
        return self.find_restriction(*filter(os.path.exists, paths))

    def _match_path(self, path: str) -> _PathRestriction | None:
        if not is_valid_path(path):
            return None
        variants = (os.path.normpath(path), os.path.realpath(path))
        formatted_path = self._workspace.format_path(variants[0])
        for rule, variant in product(self._deny_rules, variants):
            if rule.matches_path("read_file", variant, is_write=False):
                return _PathRestriction(
                    f"the {rule} covers {formatted_path}",
                    "Remove the attachment, or change the rule.",
                )
        if any(map(self._credentials.is_credential, variants)):
            return _PathRestriction(
                f"{formatted_path} may hold credentials",
                "Mention the path without attaching it, and the model will ask before reading it.",
            )
        return None
