"""Command-line entry point. Only the module of the requested subcommand is imported."""

import gc
import io
import os
import sys
import time

from segue.version import __version__


def main() -> None:
    # Imports allocate many objects and little garbage. `run_coroutine` re-enables collection.
    gc.disable()
    if sys.argv[1:] == ["--version"]:
        print(f"segue {__version__}")
        return
    if sys.getfilesystemencoding() != "utf-8":
        from segue.host.utf8 import restart_in_utf8

        restart_in_utf8()
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # the parent process closed the descriptor
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):  # JSON and files must not depend on the locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    if os.environ.get("SEGUE_PROFILE_STARTUP"):
        start_ns = time.perf_counter_ns()
        from segue.cli.startup_profile import StartupProfiler

        StartupProfiler(start_ns).start_profiling()
    try:
        from segue.cli.root import root_group

        root_group(prog_name="segue")
    except KeyboardInterrupt:
        sys.exit(130)
