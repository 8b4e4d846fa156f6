import asyncio
import os

import pytest

from support.controller import ControllerDriver


@pytest.fixture
def open_driver(fake, workspace, monkeypatch):
    """Yield a `ControllerDriver` factory; teardown removes new environment variables."""
    monkeypatch.setenv("PATH", os.defpath)  # Hides installed agents.
    original_environment, drivers = dict(os.environ), []

    def create_driver(*replies, directory=workspace, on="anthropic", **options):
        drivers.append(ControllerDriver(runner, directory, *replies, on=on, **options))
        return drivers[-1]

    with asyncio.Runner() as runner:
        yield create_driver
        for opened_driver in drivers:
            runner.run(opened_driver.controller.close())
    for name in os.environ.keys() - original_environment.keys():
        del os.environ[name]


@pytest.fixture
def driver(open_driver):
    return open_driver()


@pytest.fixture
def no_provider(fake, monkeypatch):
    """Unset all API keys and remove the models of the local servers."""
    for name in fake.environment():
        if not name.endswith("_BASE_URL"):
            monkeypatch.delenv(name)
    for name in ("ollama", "llamacpp", "lmstudio", "vllm"):
        fake.models[name] = []
