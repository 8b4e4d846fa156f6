"""Helpers that create evaluation task directories."""

import pytest

from support.shell import probe_sandboxes

TEST_MODULE = """\
import unittest

from answer import ANSWER


class AnswerTest(unittest.TestCase):
    def test_answer(self):
        self.assertEqual(ANSWER, 42)
"""


def require_sandbox():
    if None not in probe_sandboxes().values():
        pytest.skip("no sandbox is available")


def write_task(directory, description='prompt = "Make ANSWER right."', **overrides):
    """Write a task to `directory`. `overrides` replace its `files`, `tests` or `solution`."""
    parts = {
        "files": {"answer.py": "ANSWER = 0\n"},
        "tests": {"test_answer.py": TEST_MODULE},
        "solution": {"answer.py": "ANSWER = 42\n"},
    } | overrides
    for part, files in parts.items():
        for name, text in files.items():
            (directory / part / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / part / name).write_text(text)
    (directory / "task.toml").write_text(description)
    return directory
