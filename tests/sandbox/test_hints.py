"""Tests that a hint is produced for denial diagnostics and not for other text."""

import pytest

from segue.sandbox.hints import get_hint
from segue.sandbox.policy import SandboxPolicy


@pytest.fixture
def compute_hint(workspace):
    def compute_hint(output, *, has_failed=True, has_network=False):
        policy = SandboxPolicy(
            rules=(("/granted", "write"), (str(workspace), "write")),
            credential_paths=(f"{workspace}/.env",),
            has_network_access=has_network,
            command_temp_directory="/run/own",
        )
        return get_hint(policy, str(workspace), output, has_failed=has_failed)

    return compute_hint


NETWORK_DENIALS = [
    "curl: (6) Could not resolve host: example.invalid",
    "curl: (7) Failed to connect to localhost port 80 after 0 ms: Couldn't connect to server",
    "fatal: unable to access 'https://example.invalid/': Could not resolve host: example.invalid",
    "socket.gaierror: [Errno -3] Temporary failure in name resolution",
    "E   ConnectionRefusedError: [Errno 111] Connection refused",
    "WARNING: Retrying after 'NewConnectionError('<c>: [Errno 101] Network is unreachable')'",
    "Error: getaddrinfo ENOTFOUND example.invalid",
    "npm error code EAI_AGAIN",
    "dial tcp 127.0.0.1:80: connect: connection refused",
]
WRITE_DENIALS = [
    "touch: cannot touch '/outside/a': Read-only file system",
    "mkdir: cannot create directory \u2018/outside/a\u2019: Permission denied",
    "bash: line 1: /outside/a: Permission denied",
    "PermissionError: [Errno 13] Permission denied: '/outside/a'",
    "Error: EACCES: permission denied, open '/outside/a'",
    "open /outside/a: read-only file system",
    "Caused by:\n  Permission denied (os error 13)",
    "java.io.FileNotFoundException: /outside/a (Permission denied)",
    "touch: cannot touch 'in-another-directory': Permission denied",
]


@pytest.mark.parametrize("output", NETWORK_DENIALS)
def test_network_denial_gets_hint_unless_network_is_granted(compute_hint, output):
    assert "network=true" in compute_hint(output)
    assert compute_hint(output, has_network=True) is None


@pytest.mark.parametrize("output", WRITE_DENIALS)
def test_write_denial_gets_hint_unless_path_is_granted(compute_hint, output):
    assert "write_paths" in compute_hint(output)
    if "/outside" in output:
        assert compute_hint(output.replace("/outside", "/granted")) is None


@pytest.mark.parametrize("output", NETWORK_DENIALS + WRITE_DENIALS)
def test_successful_command_gets_no_hint(compute_hint, output):
    assert compute_hint(output, has_failed=False) is None


@pytest.mark.parametrize(
    "output",
    [
        "ModuleNotFoundError: No module named 'yaml'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'a'",
        "django.core.exceptions.PermissionDenied",
        '    raise PermissionDenied("Permission denied")',
        "    self.assertEqual(message, 'open: Permission denied')",
        "AssertionError: '[Errno 13] Permission denied' != ''",
        "views.py:12:    # on failure: Permission denied",
        "docs/errors.txt:7:cat: a: Permission denied",
        "+    error: Connection refused",
        "    if error.errno in (errno.EACCES, errno.EROFS):",
        "    if (error.code === 'ENOTFOUND') retry();  // Error: ECONNREFUSED",
        "FAILED test_permission_denied - deleting is not permitted",
        "Could not resolve dependencies for project a",
        "git@example.invalid: Permission denied (publickey).",
        "    load_dotenv('.env')\nKeyError: 'HOST'",
    ],
)
def test_text_mentioning_denial_gets_no_hint(compute_hint, output):
    assert compute_hint(output) is None
