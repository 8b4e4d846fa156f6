"""The `import` subcommand, which reads a session export or another agent's transcript."""

import os
import sys

import click

from segue.agent.project import ProjectContext, open_project
from segue.cli import options
from segue.cli.output import print_lines, print_notice
from segue.core.errors import UsageError
from segue.core.text import format_count
from segue.formats.blocks import format_timestamp
from segue.formats.json_document import MAX_BYTES, InvalidDocumentError, import_session
from segue.transcripts import discovery
from segue.transcripts.importer import import_transcript

_MIN_PROGRESS_BYTES = 16 * 2**20
_FORMATS_HINT = (
    "`segue import` accepts that JSON, or a .jsonl transcript from Claude Code, Codex or pi."
)
_OUTCOME_MESSAGES = {
    "new": "Imported {messages} as session '{name}'.",
    "duplicate": "Already imported as session '{name}'.",
    "extended": "The transcript has new entries; session '{name}' now has {messages}.",
    "diverged": "An earlier import has diverged from the transcript and is unchanged. "
    "Imported {messages} as session '{name}'.",
}


@click.command("import")
@click.argument("source", metavar="[FILE|ID]", required=False)
@click.option(
    "--from",
    "agent",
    type=click.Choice(["claude-code", "codex", "pi"], case_sensitive=False),
    help="Take that agent's session ID, or its latest in this project.",
)
@click.option("--list", "list_only", is_flag=True, help="List this project's sessions in agents.")
@click.option("--id", "name", metavar="NAME", help="Give the new session this id.")
@options.project
@options.diagnostics
def run_import(
    source: str | None, agent: str | None, list_only: bool, name: str | None, directory: str | None
) -> None:
    """Add a session from a file or from another agent.

    FILE is a transcript of Claude Code, Codex or pi, or JSON from `segue export`. With -, such
    JSON is read from standard input.
    """
    if list_only and (source or name):
        raise click.UsageError(
            f"--list cannot be combined with FILE, ID or --id; got {source or name!r}."
        )
    with open_project(directory) as project:
        if list_only:
            _list_transcripts(project, agent)
        elif agent:
            _import_from_agent(project, agent, source, name)
        elif source:
            _import_from_file(project, source, name)
        else:
            raise click.UsageError("Missing source: pass FILE, or --from with an agent name.")


def _list_transcripts(project: ProjectContext, agent: str | None) -> None:
    agents = [agent] if agent else discovery.FORMATS
    transcripts = [
        transcript
        for name in agents
        for transcript in discovery.list_project_transcripts(name, project.project_root)
    ]
    if not transcripts:
        print_notice(f"This project has no sessions in {', '.join(agents)}.")
    transcripts.sort(key=lambda transcript: os.path.getmtime(transcript.path), reverse=True)
    for transcript in transcripts:
        modified_time = format_timestamp(os.path.getmtime(transcript.path))
        title = "(made by segue) " * transcript.is_created_by_segue() + transcript.read_title()
        print_lines([f"{transcript.id}  {transcript.agent:11}  {modified_time}  {title}"])


def _import_from_agent(
    project: ProjectContext, agent: str, session: str | None, name: str | None
) -> None:
    if session and os.path.isfile(session):
        _import_from_file(project, session, name)
    else:
        _import_transcript(
            project, discovery.find_transcript(agent, session, project.project_root), name
        )


def _import_from_file(project: ProjectContext, path: str, name: str | None) -> None:
    try:
        file = open(0 if path == "-" else path, encoding="utf-8-sig")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise UsageError(f"{path} exceeds the import size limit of {MAX_BYTES >> 30} GiB.")
        if (
            path != "-"
            and os.path.isfile(path)
            and (transcript := discovery.detect_transcript(path))
        ):
            _import_transcript(project, transcript, name)
            return
        try:
            info, is_new = import_session(
                project.store,
                file,
                project=project.project_root,
                directory=project.directory,
                name=name,
            )
        except InvalidDocumentError as error:
            raise UsageError(f"{error} {_FORMATS_HINT}") from None
    _print_outcome("new" if is_new else "duplicate", info.name, info.messages)


def _import_transcript(
    project: ProjectContext, transcript: discovery.TranscriptFile, name: str | None
) -> None:
    result = import_transcript(
        project.store,
        transcript,
        project=project.project_root,
        directory=project.directory,
        name=name,
        progress=_ProgressPrinter(),
    )
    if result.skipped_line_count:
        print_notice(
            f"Skipped {format_count(result.skipped_line_count, 'line')} that could not be read."
        )
    _print_outcome(result.outcome, result.info.name, result.info.messages)


class _ProgressPrinter:
    """Prints read progress to stderr: in place on a terminal, otherwise one line per 10%."""

    def __init__(self) -> None:
        self._is_terminal, self._last_percent = sys.stderr.isatty(), -1

    def __call__(self, bytes_read: int, total_bytes: int) -> None:
        step = 1 if self._is_terminal else 10
        if (
            total_bytes >= _MIN_PROGRESS_BYTES
            and (percent := 100 * bytes_read // total_bytes // step * step) > self._last_percent
        ):
            self._last_percent = percent
            end = "\r" if self._is_terminal else "\n"
            print(f"Reading: {percent}%", end=end, file=sys.stderr, flush=True)


def _print_outcome(outcome: str, name: str, message_count: int) -> None:
    print_notice(
        _OUTCOME_MESSAGES[outcome].format(
            name=name, messages=format_count(message_count, "message")
        )
    )
    print_lines([name])
