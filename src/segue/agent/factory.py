"""Construction of agents, child agents and their components."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from segue.agent.agent import Agent
from segue.agent.budget import Budget
from segue.agent.compactor import Compactor
from segue.agent.failover import FailoverPolicy
from segue.agent.project import ProjectContext, create_workspace, open_project
from segue.agent.subagents import (
    ChildApprovalForwarder,
    ChildEventForwarder,
    SubagentArguments,
    SubagentTool,
)
from segue.agent.target_manager import TargetManager
from segue.agent.target_selection import ensure_target_ready, select_target
from segue.agent.turn import AgentProfile, TurnRunner
from segue.context.file_loader import ContextFileLoader
from segue.context.injector import ContextCollector, ContextInjector
from segue.context.system_prompt import SUBAGENT_PROMPT
from segue.context.workspace_summary import summarize_workspace
from segue.core.errors import StoreError, UsageError
from segue.core.events import Frontend, Notice, Result
from segue.core.messages import TextPart
from segue.core.text import truncate_to_line
from segue.host.protected_paths import is_credential, list_credential_paths
from segue.permissions.rules import ReadDenyFilter
from segue.providers.targets import Target, resolve_target
from segue.store.database import Database
from segue.store.sessions import SessionInfo, SessionLog, SessionStore
from segue.tools.base import Tool
from segue.tools.context import ToolContext
from segue.tools.executor import ToolExecutor
from segue.tools.output import sanitize_text

if TYPE_CHECKING:
    from segue.agent.structured_reply import StructuredReplyClient

_INDEX_DELAY_SECONDS, _INDEX_PAUSE_SECONDS = 3, 0.05
_MAX_LABEL_LENGTH = 40

ToolFactory = Callable[[ToolContext], Sequence[Tool[Any]]]


class AgentOptions(Struct, frozen=True, kw_only=True):
    """Selects the directory, session, target and settings that `open_agent` uses."""

    directory: str | None = None  # defaults to a resumed session's, or the current directory
    resume: str | None = None  # a session id, or a prefix of one
    latest: bool = False  # resume the project's latest session
    name: str | None = None  # the id of a new session
    on: str | None = None  # the value of --on
    model: str | None = None
    flags: Mapping[str, Any] = {}  # overrides for `load_settings`
    interactive: bool = False
    skills: tuple[str, ...] = ()
    tools: ToolFactory = lambda context: ()  # in addition to the built-in and custom tools


@contextlib.asynccontextmanager
async def open_agent(options: AgentOptions, frontend: Frontend) -> AsyncIterator[Agent]:
    """Create or resume the session that `options` selects, and yield its top-level agent."""
    with contextlib.ExitStack() as stack:
        project = initial_project = stack.enter_context(
            open_project(options.directory, options.flags)
        )
        project.store.on_damage = lambda message: frontend.show_event(Notice(message))
        info = _find_resumed_session(project, options)
        if info and not options.directory:
            directory = project.get_session_directory(info)
            if directory != project.directory:
                frontend.show_event(
                    Notice(f"Working in {directory}, the directory of this session.")
                )
                project = stack.enter_context(open_project(directory, options.flags))
        if warning := project.trust_warning:
            frontend.show_event(Notice(warning))

        project.validate_targets()
        target = await select_target(
            project.settings, options.on, options.model, info.origin if info else None
        )
        session = _open_session_log(project, info, initial_project.store, options.name)
        stack.callback(session.close)
        if info and not os.path.isdir(info.directory):
            await _relocate_session(session, info, project, frontend)

        context = _create_tool_context(project, session.store, session.info.key, frontend)
        subagent_tool = SubagentTool(context)
        agent = _create_agent(
            session,
            target,
            ToolExecutor(context, [subagent_tool, *options.tools(context)]),
            AgentProfile(is_interactive=options.interactive, skills=options.skills),
            Budget(session, project.settings.defaults),
            initial_project.metrics_database,
        )
        subagent_tool.run_subagent = ChildAgentFactory.from_agent(agent).run_subagent
        indexing_task = asyncio.create_task(_index_in_background(session.store))
        stack.callback(indexing_task.cancel)
        try:
            async with contextlib.aclosing(agent):
                yield agent
        finally:
            if session.store.directory is None:  # an in-memory store, for --no-save
                from segue.agent.undo import delete_session_files

                for session_info in session.store.list_session_tree(session.info):
                    await delete_session_files(session_info)


@contextlib.asynccontextmanager
async def open_inspection_executor(
    project: ProjectContext, frontend: Frontend
) -> AsyncIterator[ToolExecutor]:
    """Yield an executor for listing the tools that a new session in `project` would have."""
    with contextlib.closing(SessionStore(None)) as store:
        context = _create_tool_context(project, store, os.urandom(16).hex(), frontend)
        executor = ToolExecutor(context, [SubagentTool(context)])
        try:
            yield executor
        finally:
            await executor.close()


class ChildAgentFactory:
    """Creates agents that share a parent's budget, permission rules, approvals and mode."""

    def __init__(
        self,
        session: SessionLog,
        executor: ToolExecutor,
        target_manager: TargetManager,
        budget: Budget,
        metrics_database: Database,
    ) -> None:
        self._session, self._executor, self._target_manager = session, executor, target_manager
        self._budget, self._metrics_database = budget, metrics_database

    @classmethod
    def from_agent(cls, parent: Agent) -> "ChildAgentFactory":
        return cls(
            parent.session,
            parent.executor,
            parent.target_manager,
            parent.budget,
            parent.metrics_database,
        )

    @contextlib.asynccontextmanager
    async def open_child(
        self,
        *,
        target: Target | None = None,
        directory: str | None = None,
        can_edit: bool = False,
        call_id: str = "",
        label: str = "",
    ) -> AsyncIterator[Agent]:
        """Yield a child agent with a new session. `target` and `directory` default to the parent's.

        In another `directory`, the child has its own workspace, gate scope and checkpoints. It can
        edit only if both `can_edit` and the parent allow it. Its events carry `call_id`, and its
        session key as `agent_id`. Its approval prompts show `label`.
        """
        parent_context = self._executor.context
        settings, frontend = parent_context.settings, parent_context.frontend
        defaults = replace(settings.defaults, edit=can_edit and settings.defaults.edit)
        workspace = create_workspace(directory) if directory else parent_context.workspace
        session = parent_context.store.create_session(
            project=workspace.project_root,
            directory=workspace.directory,
            parent=self._session.info.key,
        )
        with contextlib.closing(session):
            agent_id = session.info.key
            context = ToolContext(
                workspace=workspace,
                session_key=session.info.key,
                store=session.store,
                settings=replace(settings, defaults=defaults),
                frontend=ChildEventForwarder(frontend, call_id, agent_id),
                parent=parent_context,
            )
            executor = ToolExecutor(
                context,
                parent=self._executor,
                approval_frontend=ChildApprovalForwarder(frontend, call_id, agent_id, label),
            )
            child = _create_agent(
                session,
                target or self._target_manager.target,
                executor,
                AgentProfile(system_prompt=SUBAGENT_PROMPT, is_child=True),
                self._budget,
                self._metrics_database,
            )
            async with contextlib.aclosing(child):
                yield child

    async def run_subagent(self, args: SubagentArguments, call_id: str) -> Result:
        """Run the `task` call `call_id` as one turn of a child in the parent's workspace."""
        settings, target = self._executor.context.settings, None
        if args.target:
            target = await ensure_target_ready(settings, resolve_target(settings, args.target))
        label = truncate_to_line(args.prompt, _MAX_LABEL_LENGTH)
        async with self.open_child(
            target=target, can_edit=args.edit, call_id=call_id, label=label
        ) as child:
            result = await child.send([TextPart(args.prompt)])
        self._executor.needs_approval |= result.stop == "needs_approval"
        return result


def _create_tool_context(
    project: ProjectContext, store: SessionStore, session_key: str, frontend: Frontend
) -> ToolContext:
    return ToolContext(
        workspace=project.workspace,
        session_key=session_key,
        store=store,
        settings=project.settings,
        frontend=frontend,
    )


def _create_agent(
    session: SessionLog,
    target: Target,
    executor: ToolExecutor,
    profile: AgentProfile,
    budget: Budget,
    metrics_database: Database,
) -> Agent:
    context = executor.context
    settings, frontend = context.settings, context.frontend
    failover = FailoverPolicy(
        settings, metrics_database, frontend, is_interactive=profile.is_interactive
    )

    def create_reply_client() -> "StructuredReplyClient":
        # Imported on use, because it loads jsonschema.
        from segue.agent.structured_reply import StructuredReplyClient

        return StructuredReplyClient(
            settings=settings,
            frontend=frontend,
            secret_masker=context.secret_masker,
            metrics_database=metrics_database,
            failover=failover,
        )

    target_manager = TargetManager(
        target,
        session=session,
        settings=settings,
        frontend=frontend,
        failover=failover,
        is_interactive=profile.is_interactive,
    )
    compactor = Compactor(
        session=session,
        settings=settings,
        frontend=frontend,
        target_manager=target_manager,
        create_reply_client=create_reply_client,
        is_interactive=profile.is_interactive,
    )
    target_manager.on_backend_change = compactor.reset_thresholds
    file_loader = ContextFileLoader(
        context.workspace, settings, notify=lambda text: frontend.show_event(Notice(text))
    )
    injector = ContextInjector(
        session,
        ContextCollector(file_loader),
        initial_skills=profile.skills,
        list_workspace=functools.partial(_list_workspace, executor),
    )
    executor.on_action = injector.inject_action_context
    turn_runner = TurnRunner(
        session=session,
        profile=profile,
        metrics_database=metrics_database,
        budget=budget,
        executor=executor,
        target_manager=target_manager,
        injector=injector,
        compactor=compactor,
    )
    return Agent(
        session=session,
        profile=profile,
        metrics_database=metrics_database,
        budget=budget,
        executor=executor,
        target_manager=target_manager,
        injector=injector,
        compactor=compactor,
        turn_runner=turn_runner,
        create_reply_client=create_reply_client,
    )


def _list_workspace(executor: ToolExecutor) -> str | None:
    """Return a workspace listing, or None if `executor` disables or restricts `list_dir`."""
    context = executor.context
    if "list_dir" not in executor.tools:
        return None
    rules = context.permission_rules
    if any(rule.effect != "allow" and rule.matches_tool("list_dir") for rule in rules):
        return None
    deny_filter = ReadDenyFilter(rules, "list_dir")
    credential_paths = list_credential_paths(context.workspace.home_directory)

    def is_hidden(path: str) -> bool:
        return deny_filter.is_denied(path) or is_credential(path, credential_paths)

    return sanitize_text(context, summarize_workspace(context.workspace.directory, is_hidden))


async def _relocate_session(
    session: SessionLog, info: SessionInfo, project: ProjectContext, frontend: Frontend
) -> None:
    """Move `session` and its checkpoints from the deleted `info.directory` to `project`."""
    message = f"{info.directory} no longer exists, so the session moves to {project.directory}."
    frontend.show_event(Notice(message))
    if project.settings.defaults.auto_save:
        from segue.agent.undo import open_checkpoint_history

        history = open_checkpoint_history(info)
        await history.relocate_workspace(project.project_root, project.directory)
        session.set_location(project.project_root, project.directory)


async def _index_in_background(store: SessionStore) -> None:
    """Update the search index of `store` in small batches, while the agent waits for the model."""
    await asyncio.sleep(_INDEX_DELAY_SECONDS)
    from segue.store.search_index import update_index_in_batches

    with contextlib.suppress(StoreError):  # the next search finishes the update or reports this
        for _ in update_index_in_batches(store):
            await asyncio.sleep(_INDEX_PAUSE_SECONDS)


def _find_resumed_session(project: ProjectContext, options: AgentOptions) -> SessionInfo | None:
    if options.name and (options.resume or options.latest):
        raise UsageError(
            f"--id {options.name} names a new session, so it cannot be used when resuming. "
            "To rename one, use `segue rename`."
        )
    if options.latest or options.resume is not None:
        return project.find_session(options.resume)
    return None


def _open_session_log(
    project: ProjectContext, info: SessionInfo | None, store: SessionStore, name: str | None
) -> SessionLog:
    """Open the session `info`, or create one. Without `auto_save`, return an in-memory copy."""
    if project.settings.defaults.auto_save:
        if info:
            return store.open_session(info)
        return store.create_session(
            project=project.project_root, directory=project.directory, name=name
        )
    unsaved_session = SessionStore(None).create_session(
        project=project.project_root, directory=project.directory, name=info.name if info else name
    )
    if info:
        unsaved_session.append(*store.read_entries(info))
    return unsaved_session
