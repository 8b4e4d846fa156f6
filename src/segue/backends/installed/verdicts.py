"""Verifies the confinement of an untested agent version once, and stores the verdict."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from segue.backends.installed.driver import AgentDriver
from segue.core.errors import ProviderError
from segue.core.text import truncate_to_line
from segue.host.files import open_regular_file, write_atomically
from segue.host.paths import create_private_directory, get_segue_home
from segue.providers.targets import Target, find_agent_program
from segue.version import __version__

# Takes the target and an empty scratch directory. Returns a description of each failed check.
ConfinementProbe = Callable[[Target, str], Awaitable[list[str]]]
_PROBE_TIMEOUT_SECONDS = 30


class _ConfinementVerdict(msgspec.Struct):
    segue_version: str  # another version may configure the agent differently
    failures: list[str]


async def verify_confinement(driver: AgentDriver, probe: ConfinementProbe) -> str | None:
    """Return the cause and remedy if the version that `driver` runs fails `probe`, else None."""
    if driver.version in driver.tested_versions or not driver.launch_config.tool_names:
        return None
    directory = os.path.join(get_segue_home(), "confinement")
    path = os.path.join(directory, f"{driver.target.server.protocol}-{driver.version}.json")
    summary = f"version {driver.version or 'unknown'} did not pass the confinement check"
    hint = f"Install version {driver.tested_versions[-1]}"
    if (failures := _load_failures(path)) is None:
        try:
            failures = await _run_probe(driver, probe, directory)
        except (ProviderError, OSError) as error:  # no verdict, so the next process probes again
            cause = str(error) or f"no result within {_PROBE_TIMEOUT_SECONDS} seconds"
            return f"{summary} ({truncate_to_line(cause, 150)}). {hint}, or try again"
        if driver.version:
            with suppress(OSError):
                write_atomically(
                    path, msgspec.json.encode(_ConfinementVerdict(__version__, failures))
                )
    if not failures:
        return None
    hint += f", or delete {path} to repeat the check" if os.path.exists(path) else ""
    return f"{summary} ({'; '.join(failures)}). {hint}"


def describe_rejection(method: str, error: Exception) -> str:
    return f"the agent rejected {method}: {truncate_to_line(str(error), 150)}"


def _load_failures(path: str) -> list[str] | None:
    with suppress(OSError, ValueError, msgspec.DecodeError), open_regular_file(path) as file:
        verdict = msgspec.json.decode(file.readall(), type=_ConfinementVerdict)
        if verdict.segue_version == __version__:
            return verdict.failures
    return None


async def _run_probe(
    driver: AgentDriver, probe: ConfinementProbe, parent_directory: str
) -> list[str]:
    # Resolved from the scratch directory, a bare name could match a program in the project.
    server = driver.target.server
    command = (
        find_agent_program(server, driver.launch_config.directory) or "",
        *server.command[1:],
    )
    target = replace(driver.target, server=replace(server, command=command))
    # Not in the temporary directory: Codex installs no sandbox helper for a home there.
    with tempfile.TemporaryDirectory(
        dir=create_private_directory(parent_directory), ignore_cleanup_errors=True
    ) as directory:
        async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
            return await probe(target, directory)
