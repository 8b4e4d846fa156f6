"""The sandbox backends and their guarantees. docs/sandbox.md contains the same table."""

import os
import sys

from segue.core.errors import UsageError
from segue.sandbox.policy import SandboxBackend

PLATFORMS = {"bubblewrap": "linux", "landlock": "linux", "sandbox-exec": "darwin"}  # By preference.

# Each row has one value per backend, in the order of `PLATFORMS`.
# The row titles are keys in the output of `segue doctor --json`.
GUARANTEES = {
    "Writes only to the workspace, granted paths and a private temporary folder": (
        "yes",
        "yes, and to /dev/shm and terminals",
        "yes",
    ),
    "Modes and times of other files stay as they are": ("yes", "read-only commands only", "yes"),
    "A read-only command changes nothing": ("yes", "yes", "yes"),
    "Credential folders are hidden": ("yes", "contents, not names", "yes"),
    "Credential files in the project are hidden": (
        "yes",
        "from read-only commands; else masked in output",
        "yes",
    ),
    "Git hooks and the settings of git and segue cannot be changed": (
        "yes; new ones are removed after the command",
        "restored after the command",
        "yes",
    ),
    "No network unless granted": ("yes", "yes", "yes, but for localhost"),
    "The next command reaches a background server": ("yes", "with the network granted", "yes"),
    "The host's Unix sockets are out of reach": (
        "yes",
        "yes, but for those in writable folders",
        "yes",
    ),
    "Other processes cannot be signalled": ("yes", "from Linux 6.12", "yes"),
    "Secret variables cannot be read from segue's process": ("yes", "yes", "yes"),
    "No process outlives segue": (
        "yes",
        "unless it kills the watchdog",
        "unless it leaves its process group",
    ),
}


def list_backend_names() -> list[str]:
    """Return the backend names to try, in order, or only the one that SEGUE_SANDBOX selects."""
    backend_name = os.environ.get("SEGUE_SANDBOX", "").strip().lower()
    if backend_name and backend_name not in PLATFORMS:
        raise UsageError(f"SEGUE_SANDBOX is {backend_name!r}; use one of {', '.join(PLATFORMS)}.")
    return [backend_name] if backend_name else list(PLATFORMS)


def create_backend(backend_name: str) -> SandboxBackend | None:
    """Create the backend `backend_name`, or return None if it does not support `sys.platform`."""
    if PLATFORMS[backend_name] != sys.platform:
        return None
    if backend_name == "bubblewrap":
        from segue.sandbox.bubblewrap import BubblewrapBackend

        return BubblewrapBackend()
    if backend_name == "landlock":
        from segue.sandbox.landlock import LandlockBackend

        return LandlockBackend()
    from segue.sandbox.seatbelt import SeatbeltBackend

    return SeatbeltBackend()
