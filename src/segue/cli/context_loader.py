"""Creates the `ContextFileLoader` for subcommands that do not open an agent."""

import contextlib
from collections.abc import Iterator

from segue.agent.project import open_project
from segue.cli.output import print_notice
from segue.context.file_loader import ContextFileLoader


@contextlib.contextmanager
def open_context_loader(
    directory: str | None, *, should_warn_if_untrusted: bool = True
) -> Iterator[ContextFileLoader]:
    with open_project(directory) as project:
        if should_warn_if_untrusted and project.trust_warning:
            print_notice(project.trust_warning)
        yield ContextFileLoader(project.workspace, project.settings, notify=print_notice)
