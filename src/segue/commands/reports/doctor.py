"""Diagnostics of the configuration, targets, session store and sandbox."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from segue.agent.project import ProjectContext, open_project
from segue.agent.target_selection import NoTargetError, list_ready_targets, select_target
from segue.commands.reports.tools import list_project_tools
from segue.config.loader import get_user_config_path
from segue.core.errors import SegueError
from segue.core.events import NullFrontend, TableOutput
from segue.core.text import format_count, replace_surrogates
from segue.host.paths import find_project_root, get_segue_home
from segue.host.processes import find_program
from segue.host.secrets import SecretMasker
from segue.providers.targets import get_readiness_error, resolve_target
from segue.sandbox import registry
from segue.sandbox.manager import probe_backends
from segue.store.sessions import SessionStore

FindingState = Literal["ok", "note", "problem"]

_PROGRAMS: tuple[tuple[str, FindingState, str], ...] = (
    ("bash", "problem", "The model cannot run commands. Install bash."),
    ("git", "note", "The git tools and worktrees need it, and so does search without rg."),
    ("rg", "note", "Search is slower without it. Install ripgrep."),
)


class DiagnosticFinding(Struct, frozen=True):
    subject: str
    state: FindingState
    detail: str


class DiagnosticReport(Struct):
    findings: list[DiagnosticFinding] = []
    sandbox: str | None = None  # The sandbox backend in use.
    guarantees: dict[str, dict[str, str]] = {}  # Keyed by guarantee, then by sandbox backend.

    def add_finding(self, subject: str, state: FindingState, detail: str) -> None:
        self.findings.append(DiagnosticFinding(subject, state, detail))

    @contextlib.contextmanager
    def record_errors(self, subject: str) -> Iterator[None]:
        """Record an error raised in the block as a problem of `subject`, and suppress it."""
        try:
            yield
        except (SegueError, OSError) as error:
            self.add_finding(subject, "problem", str(error))


async def run_diagnostics(directory: str) -> DiagnosticReport:
    """Run all checks for `directory`, a resolved path, and return the report.

    No request is sent to a hosted provider; local servers are queried for their models.
    """
    report, project = DiagnosticReport(), None
    with contextlib.ExitStack() as stack:
        with report.record_errors("configuration"):
            project = stack.enter_context(open_project(directory))
        if project:
            await _check_configuration(report, project)
            await _check_targets(report, project)
        else:
            report.add_finding(
                "targets", "note", "Not checked until the configuration can be read."
            )
        with report.record_errors("store"):
            store = (
                project.store
                if project
                else stack.enter_context(contextlib.closing(SessionStore(get_segue_home())))
            )
            _check_store(report, store)
    with report.record_errors("sandbox"):
        await _check_sandbox(
            report, directory, is_enabled=not project or project.settings.defaults.sandbox
        )
    for name, state, missing_hint in _PROGRAMS:
        path = find_program(name, excluded_directory=find_project_root(directory))
        report.add_finding(name, "ok" if path else state, path or f"Not found. {missing_hint}")
    # An API key pasted into the wrong setting is echoed in that setting's error message.
    masker = project.settings.create_secret_masker() if project else SecretMasker()
    report.findings = [
        DiagnosticFinding(
            finding.subject, finding.state, replace_surrogates(masker.redact_text(finding.detail))
        )
        for finding in report.findings
    ]
    return report


def format_diagnostics(report: DiagnosticReport) -> list[str | TableOutput]:
    rows = [(finding.subject, finding.state, finding.detail) for finding in report.findings]
    names = [
        f"{backend_name} (in use)" if backend_name == report.sandbox else backend_name
        for backend_name in registry.PLATFORMS
    ]
    guarantees = [
        (text, *support_by_backend.values())
        for text, support_by_backend in report.guarantees.items()
    ]
    problems = [finding.subject for finding in report.findings if finding.state == "problem"]
    return [
        TableOutput("Diagnostics", ("Subject", "State", "Detail"), rows),
        TableOutput("What each sandbox guarantees", ("Guarantee", *names), guarantees),
        f"To fix: {', '.join(dict.fromkeys(problems))}." if problems else "Nothing to fix.",
    ]


async def _check_configuration(report: DiagnosticReport, project: ProjectContext) -> None:
    file_list_text = (
        ", ".join(project.loaded_config.files)
        or f"No configuration file; the default path is {get_user_config_path()}"
    )
    report.add_finding("configuration", "ok", file_list_text)
    if variables := sorted(name for name in os.environ if name.startswith("SEGUE_")):
        report.add_finding("environment", "ok", ", ".join(variables))
    if project.trust_warning:
        report.add_finding("project", "note", project.trust_warning)
    credentials = project.settings.credentials
    if credentials.saved_keys and os.stat(credentials.path).st_mode & 0o077:
        report.add_finding(
            "keys", "problem", f"{credentials.path} is accessible to other users. Set mode 600."
        )
    with report.record_errors("configuration"):
        # Listing the tools validates the permission rules and the tool selection.
        await list_project_tools(project, NullFrontend())


async def _check_targets(report: DiagnosticReport, project: ProjectContext) -> None:
    settings = project.settings
    with report.record_errors("default target"):
        try:
            report.add_finding("default target", "ok", (await select_target(settings, None)).name)
        except NoTargetError:
            hint = "Run `segue` or `segue key SERVER` to configure one, or start a local server."
            report.add_finding("default target", "problem", f"No target is available. {hint}")
    with report.record_errors("targets"):
        for target in await list_ready_targets(settings):
            detail = target.name
            if credential := settings.credentials.find_credential(target.server.key_variables):
                source = settings.credentials.path if credential.is_saved else credential.variable
                detail += f", with the key in {source}"
            report.add_finding("ready", "ok", detail)
    with report.record_errors("standby"):
        for name in filter(None, (*settings.fallback.chain, settings.compaction.target)):
            if reason := get_readiness_error(settings, resolve_target(settings, name)):
                report.add_finding("standby", "problem", reason)


def _check_store(report: DiagnosticReport, store: SessionStore) -> None:
    database = store.database
    if (check_result := database.run_query("PRAGMA quick_check(1)")[0][0]) != "ok":
        hint = "Export the sessions that you need, then rename the file."
        report.add_finding(
            "store", "problem", f"{database.path} is corrupt: {check_result}. {hint}"
        )
    elif not os.access(database.path, os.W_OK):
        report.add_finding("store", "problem", f"{database.path} is not writable. Check its owner.")
    else:
        session_count_text = format_count(len(store.list_recent_sessions(None)), "session")
        megabytes = os.path.getsize(database.path) / 1e6
        report.add_finding(
            "store", "ok", f"{database.path}: {session_count_text}, {megabytes:,.1f} MB"
        )


async def _check_sandbox(report: DiagnosticReport, directory: str, *, is_enabled: bool) -> None:
    report.guarantees = {
        text: dict(zip(registry.PLATFORMS, support_by_backend, strict=True))
        for text, support_by_backend in registry.GUARANTEES.items()
    }
    candidates = [
        backend_name
        for backend_name in registry.list_backend_names()
        if registry.create_backend(backend_name)
    ]
    failures = await probe_backends(directory, get_segue_home())
    working_backend = next(
        (backend_name for backend_name in candidates if not failures[backend_name]), None
    )
    if not is_enabled:
        report.add_finding(
            "sandbox", "note", "Disabled by `sandbox = false`: commands run unconfined."
        )
    elif working_backend:
        report.sandbox = working_backend
        report.add_finding("sandbox", "ok", f"{working_backend}, probe succeeded")
    else:
        hint = "On Linux, install bubblewrap."
        report.add_finding(
            "sandbox", "problem", f"No backend is usable, so every command needs approval. {hint}"
        )
    for backend_name in candidates:
        if failures[backend_name]:
            report.add_finding(
                "sandbox", "note", f"{backend_name} probe failed: {failures[backend_name]}"
            )
