"""Options that several subcommands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from segue.controller import AgentOptions

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]


def _combine_decorators(*decorators: Decorator) -> Callable[[F], F]:
    def apply_decorators(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def _create_boolean_option(name: str, help_text: str) -> Decorator:
    return click.option(f"--{name}/--no-{name}", default=None, help=help_text)


def _create_value_option(name: str, value_type: Any, metavar: str, help_text: str) -> Decorator:
    return click.option(f"--{name}", type=value_type, metavar=metavar, help=help_text)


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_reasoning(text: str) -> str | int:
    return int(text) if text.isdecimal() else text.lower()


def _enable_logging_callback(ctx: click.Context, option: click.Parameter, is_enabled: bool) -> None:
    if is_enabled:
        from segue.cli.event_loop import enable_stderr_logging

        enable_stderr_logging(is_debug=option.name == "debug")


def _create_logging_option(*names: str, help_text: str) -> Decorator:
    variable = f"SEGUE_{names[-1].removeprefix('--').upper()}"
    return click.option(
        *names,
        is_flag=True,
        envvar=variable,
        expose_value=False,
        callback=_enable_logging_callback,
        help=help_text,
    )


_COUNT_RANGE, _POSITIVE_RANGE, _PERCENT_RANGE = (
    click.IntRange(0),
    click.IntRange(1),
    click.IntRange(1, 100),
)

diagnostics = _combine_decorators(
    _create_logging_option("-v", "--verbose", help_text="Show tool calls and results in full."),
    _create_logging_option("--debug", help_text="Also show HTTP exchanges and tracebacks."),
)

project = click.option(
    "--project", "directory", metavar="DIR", help="Work in DIR, not the current directory."
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

target = _combine_decorators(
    click.option("--on", metavar="TARGET", help="A deployment, a server, or SERVER:MODEL."),
    click.option(
        "-p", "--provider", metavar="SERVER", help="The server; with -m, the same as --on."
    ),
    click.option("-m", "--model", metavar="MODEL", help="The model."),
)

accept_loss = _create_value_option(
    "accept-loss",
    str.lower,
    "GRADE",
    "Refuse a worse handoff: exact, restructured, compensated or degraded (the default).",
)

tool_choice = _combine_decorators(
    _create_value_option("tools", _parse_names, "A,B", "Offer only these tools."),
    _create_boolean_option("edit", "With --no-edit nothing can be changed, whatever else is set."),
    click.option("--web", is_flag=True, default=None, help="Offer the tool that fetches pages."),
    click.option("--no-web", is_flag=True, help="Never offer it."),
    _create_value_option(
        "max-tool-calls", _COUNT_RANGE, "N", "Calls in one turn (200); 0 offers no tools."
    ),
)

# One option for each key of the [defaults] table.
defaults_overrides = _combine_decorators(
    click.option(
        "-y", "--yes/--no-yes", default=None, help="Approve changes and sandboxed commands."
    ),
    tool_choice,
    _create_boolean_option("allow-network", "Let commands reach the network."),
    click.option(
        "--allow-read-path",
        "allow_read_paths",
        multiple=True,
        metavar="PATH",
        help="Also allow reading here.",
    ),
    click.option(
        "--allow-write-path",
        "allow_write_paths",
        multiple=True,
        metavar="PATH",
        help="Also allow writing here.",
    ),
    click.option(
        "--pass-env", multiple=True, metavar="NAME", help="Give commands this secret variable."
    ),
    _create_boolean_option("sandbox", "With --no-sandbox, commands run unconfined."),
    _create_value_option("tool-output-format", str.lower, "FORMAT", "json, csv, tsv or yaml."),
    _create_boolean_option("reproducible-tools", "Leave times and absolute paths out of results."),
    _create_value_option(
        "reasoning",
        _parse_reasoning,
        "LEVEL",
        "none, minimal, low, medium, high, xhigh, max, or tokens.",
    ),
    _create_boolean_option("show-reasoning", "Show the model's reasoning."),
    _create_value_option("theme", str.lower, "THEME", "auto, dark or light."),
    _create_value_option("max-tokens", _POSITIVE_RANGE, "N", "Cap each reply."),
    _create_value_option(
        "max-cost", click.FloatRange(0), "USD", "Stop once the session has cost this much."
    ),
    accept_loss,
    _create_value_option("fallback", _parse_names, "A,B", "Targets to fail over to, in order."),
    _create_boolean_option("auto-switch", "In chat, fail over without asking."),
    _create_value_option(
        "quota-warn-percent", _PERCENT_RANGE, "N", "Warn at this percentage of a rate limit (85)."
    ),
    _create_value_option(
        "retries",
        _COUNT_RANGE,
        "N",
        "Retries of a failed request (3; an outage with no fallback: 10 minutes).",
    ),
    _create_value_option(
        "idle-timeout-seconds",
        click.FloatRange(0, min_open=True),
        "S",
        "Time out if the server sends nothing for S seconds (300).",
    ),
    _create_value_option(
        "compact-at-percent",
        _PERCENT_RANGE,
        "N",
        "Compact at this percentage of the context window (65).",
    ),
    _create_value_option(
        "keep-recent-messages", _COUNT_RANGE, "N", "Messages that a compaction keeps whole (4)."
    ),
    _create_value_option(
        "assumed-context-tokens",
        _POSITIVE_RANGE,
        "N",
        "The context window if it is unknown (200000).",
    ),
    click.option(
        "--save/--no-save",
        "auto_save",
        default=None,
        help="With --no-save, the session is not written to disk.",
    ),
    _create_value_option(
        "sessions-dir", str, "DIR", "Keep sessions here, relative to the project."
    ),
)

_skill_option = click.option(
    "--skill", "skills", multiple=True, metavar="NAME", help="Load a skill first."
)

agent = _combine_decorators(target, project, _skill_option, defaults_overrides, diagnostics)


def get_settings_flags(values: dict[str, Any]) -> dict[str, Any]:
    flags = dict(values)
    if flags.pop("no_web", False):
        flags["web"] = False
    return flags


def get_target_name(on: str | None, provider: str | None) -> str | None:
    if on and provider:
        raise click.UsageError(f"--on {on} and --provider {provider} are mutually exclusive.")
    return on or provider


def build_agent_options(values: dict[str, Any], **overrides: Any) -> "AgentOptions":
    """Build `AgentOptions` from the parsed click `values` and the additional fields `overrides`."""
    from segue.controller import AgentOptions  # deferred, so that the chat prompt appears first

    flags = get_settings_flags(values)
    return AgentOptions(
        directory=flags.pop("directory"),
        on=get_target_name(flags.pop("on"), flags.pop("provider")),
        model=flags.pop("model"),
        skills=flags.pop("skills"),
        flags=flags,
        **overrides,
    )
