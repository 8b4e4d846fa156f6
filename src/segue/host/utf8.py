"""Re-execution in UTF-8 mode under a locale with another encoding."""

import os
import sys
from typing import NoReturn


def restart_in_utf8() -> NoReturn:
    """Re-execute this process in UTF-8 mode; Python sets the file system encoding at startup.

    Commands inherit LC_ALL, so that their output is also UTF-8.
    """
    argv = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    os.execve(sys.executable, [_transcode_argument(word) for word in argv], environment)


def _transcode_argument(argument: str) -> bytes:
    """Transcode `argument` to UTF-8. Valid UTF-8 and existing paths keep their original bytes."""
    raw_argument = os.fsencode(argument)
    try:
        raw_argument.decode()
    except UnicodeDecodeError:
        paths = (raw_argument.removeprefix(b"@"), raw_argument.partition(b"=")[2])
        if not any(map(os.path.lexists, paths)):
            return argument.encode(errors="surrogateescape")
    return raw_argument
