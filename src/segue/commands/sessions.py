"""Commands that create, list, resume, rename and export sessions."""

import os

from msgspec.structs import replace

from segue.agent.project import ProjectContext, open_project
from segue.commands.base import CommandContext, Completion, Console, SlashCommand
from segue.commands.formatting import format_total_cost
from segue.commands.prompt import preserve_instructions
from segue.commands.user_input import parse_flag, select_value
from segue.core.errors import UsageError
from segue.core.events import TableOutput
from segue.core.text import format_count, truncate_to_line
from segue.formats import export
from segue.formats.blocks import format_timestamp
from segue.store.operations import rename_session
from segue.store.sessions import SessionInfo

_MAX_LISTED_SESSIONS = 20
_MAX_SELECTABLE_SESSIONS = 500
_SUFFIX_BY_FORMAT = {"markdown": ".md", "html": ".html", "json": ".json"}


async def select_session(
    console: Console, project: ProjectContext, excluded_key: str = ""
) -> SessionInfo | None:
    """Prompt for one of the sessions of `project`, omitting the one with `excluded_key`."""
    sessions = [
        info
        for info in project.store.list_recent_sessions(
            project.project_root, _MAX_SELECTABLE_SESSIONS
        )
        if info.key != excluded_key
    ]
    if not sessions:
        console.print_output("This project has no session to resume.")
        return None
    width = max(len(info.name) for info in sessions)
    options = [
        (
            f"{session_info.name:{width}}  {format_timestamp(session_info.updated)}  "
            f"{session_info.title}",
            session_info,
        )
        for session_info in sessions
    ]
    return await select_value(console, "Resume", options)


async def _start_session(context: CommandContext, name: str) -> None:
    previous_info = context.agent.session.info
    await context.reopen_session(replace(context.new_session_options, name=name or None))
    _report_session_change(context, previous_info)


async def _clear_session(context: CommandContext, _: str) -> None:
    with preserve_instructions(context):
        await _start_session(context, "")


async def _resume_session(context: CommandContext, name: str) -> None:
    project, previous_info = context.project, context.agent.session.info
    info = (
        project.find_session(name)
        if name
        else await select_session(context.console, project, previous_info.key)
    )
    if info is None:
        return
    if info.key == previous_info.key:
        raise UsageError(f"Session '{info.name}' is already the current session.")
    directory = project.get_session_directory(info)
    target_options = {"on": None, "model": None} if info.origin else {}
    await context.reopen_session(
        replace(
            context.new_session_options, resume=info.name, directory=directory, **target_options
        )
    )
    _report_session_change(context, previous_info)


async def _change_project(context: CommandContext, path: str) -> None:
    if not path:
        context.print_output(f"Working in {context.project.directory}.")
        return
    previous_info = context.agent.session.info
    options = replace(context.new_session_options, directory=_resolve_path(context, path))
    with open_project(options.directory, options.flags) as new_project:
        has_target_override = (
            new_project.settings.defaults.target != context.project.settings.defaults.target
        )
    # A deployment name may resolve differently in the new project, so pass server:model.
    await context.reopen_session(
        replace(options, on=None if has_target_override else str(context.agent.target), model=None)
    )
    _report_session_change(context, previous_info)


async def _list_sessions(context: CommandContext, argument: str) -> None:
    should_list_all = parse_flag(argument, "all")
    project, current_key = context.project, context.agent.session.info.key
    sessions = project.store.list_recent_sessions(
        None if should_list_all else project.project_root, _MAX_LISTED_SESSIONS + 1
    )
    rows = [
        (
            info.name + " (this one)" * (info.key == current_key),
            format_timestamp(info.updated),
            str(info.messages),
            format_total_cost(info.cost_usd, info.unpriced),
            *[info.project] * should_list_all,
            truncate_to_line(info.title, 60),
        )
        for info in sessions[:_MAX_LISTED_SESSIONS]
    ]
    columns = ("Session", "Updated", "Messages", "Cost", *["Project"] * should_list_all, "Title")
    context.print_output(TableOutput("", columns, rows) if rows else "There are no sessions yet.")
    if len(sessions) > _MAX_LISTED_SESSIONS:
        context.print_output(f"These are the newest {_MAX_LISTED_SESSIONS}. /resume offers more.")


async def _rename_session(context: CommandContext, name: str) -> None:
    session = context.agent.session
    if name := name or await context.console.read_text("A new id", default=session.info.name) or "":
        session.info = rename_session(session.store, session.info, name.strip())
        context.print_output(f"This session is now '{session.info.name}'.")


async def _export_session(context: CommandContext, name: str) -> None:
    store, info = context.agent.session.store, context.agent.session.info
    if suffix := _SUFFIX_BY_FORMAT.get(name.lower() or "markdown"):
        name = info.name + suffix
    path = _resolve_path(context, name)
    export.write_export(export.export_session(store, info, export.infer_format(path)), path)
    context.print_output(f"Wrote {format_count(info.messages, 'message')} to {path}.")


def _resolve_path(context: CommandContext, text: str) -> str:
    if "\0" in text:
        raise UsageError(f"Invalid path {text!r}: it contains a NUL character.")
    return os.path.join(context.project.directory, os.path.expanduser(text.strip("'\"")))


def _report_session_change(context: CommandContext, previous_info: SessionInfo) -> None:
    agent = context.agent
    message = (
        f"Session '{agent.session.info.name}', on {agent.target}, in {context.project.directory}."
    )
    is_resumable = bool(previous_info.messages) and agent.settings.defaults.auto_save
    context.print_output(message + f" /resume {previous_info.name} goes back." * is_resumable)


def _list_other_sessions(context: CommandContext) -> list[Completion]:
    sessions = context.project.store.list_recent_sessions(
        context.project.project_root, _MAX_SELECTABLE_SESSIONS
    )
    return [
        (info.name, info.title) for info in sessions if info.key != context.agent.session.info.key
    ]


def _list_export_formats(context: CommandContext) -> list[Completion]:
    return [
        (format_name, context.agent.session.info.name + suffix)
        for format_name, suffix in _SUFFIX_BY_FORMAT.items()
    ]


COMMANDS = (
    SlashCommand("new", "[ID]", "Start a new session", _start_session),
    SlashCommand(
        "clear", "", "Start a new session, keeping the session instructions", _clear_session
    ),
    SlashCommand(
        "resume",
        "[ID]",
        "Resume an earlier session",
        _resume_session,
        complete=_list_other_sessions,
    ),
    SlashCommand(
        "sessions",
        "[all]",
        "List this project's sessions, or all",
        _list_sessions,
        is_read_only=True,
    ),
    SlashCommand("rename", "[ID]", "Change this session's id", _rename_session),
    SlashCommand(
        "export",
        "[FILE]",
        "Write this session as Markdown, HTML or JSON",
        _export_session,
        complete=_list_export_formats,
    ),
    SlashCommand("project", "[DIR]", "Start a new session in another directory", _change_project),
)
