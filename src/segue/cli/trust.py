"""The `trust` subcommand, which enables a project's own tools, hooks and settings."""

import os
import sys

import click

from segue.cli import options
from segue.cli.output import print_lines
from segue.config.file_bundle import read_project_bundle
from segue.config.trust import grant_trust, is_trusted, revoke_trust
from segue.core.errors import UsageError
from segue.host.paths import find_project_root
from segue.tools.custom.trust_prompt import describe_bundle


@click.command("trust")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--revoke", is_flag=True, help="Stop trusting the project.")
@options.project
@options.diagnostics
def run_trust(yes: bool, revoke: bool, directory: str | None) -> int:
    """Let this project's tools, MCP servers, hooks and settings take effect."""
    start_directory = os.path.realpath(os.path.expanduser(directory or os.curdir))
    if not os.path.isdir(start_directory):
        raise UsageError(f"--project {directory} is not a directory.")
    project_root = find_project_root(start_directory)
    if revoke:
        revoke_trust(project_root)
        print_lines([f"{project_root} is not trusted."])
        return 0
    bundle = read_project_bundle(project_root)
    if not bundle.files:
        revoke_trust(project_root)  # the previously trusted files no longer exist
        print_lines([*bundle.errors, f"There is nothing to trust in {project_root}."])
        return 0
    print_lines([f"In {project_root}:", *describe_bundle(bundle)])
    if is_trusted(bundle):
        print_lines(["Trusted already."])
        return 0
    if not yes and not sys.stdin.isatty():
        raise UsageError(
            f"Cannot confirm trust in {project_root}: stdin is not a terminal. "
            "Review the files, then add --yes."
        )
    if not (yes or click.confirm("Trust all of this until any of it changes?")):
        return 1
    grant_trust(bundle)
    print_lines(["Trusted until any of it changes."])
    return 0
