import asyncio

import pytest

from segue.config.loader import load_settings
from segue.evals.suite import score_task, select_tasks


@pytest.fixture
def run_eval(workspace):
    """Return a function that runs one task in this process and returns its outcome."""

    def run_task(name, target="scripted", directories=()):
        [task] = select_tasks([str(directory) for directory in directories], [name])
        return asyncio.run(score_task(task, target, load_settings(str(workspace)).settings))

    return run_task
