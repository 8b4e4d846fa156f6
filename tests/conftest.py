import functools
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from segue.config.loader import load_settings
from segue.providers import model_catalog
from segue.testing import FakeProvider
from support.cli import run_segue

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

INHERITED_VARIABLE_PREFIXES = ("PATH", "TMPDIR", "PYTEST_", "SEGUE_TEST_")
UNUSED_ROOT_CERTIFICATE = str(Path(__file__).parent / "support" / "unused-root.pem")


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full garbage collection traverses all test items.


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Set a temporary HOME and remove API keys from the environment, so that no test uses a real
    account.
    """
    for name in list(os.environ):
        if not name.startswith(INHERITED_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    # `mktemp` would list thousands of sibling directories to select a numeric suffix.
    directory = Path(tempfile.mkdtemp(prefix="home", dir=tmp_path_factory.getbasetemp())).resolve()
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("LANG", "C.UTF-8")
    # Loading the system certificates would add 10 ms to each HTTP client.
    monkeypatch.setenv("SSL_CERT_FILE", UNUSED_ROOT_CERTIFICATE)
    # The sandbox hides /tmp, which may contain the checkout, except for the directories on PATH.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return directory


@pytest.fixture
def workspace(tmp_path):
    directory = tmp_path.resolve() / "project"
    directory.mkdir()
    return directory


@pytest.fixture(scope="session")
def prices(tmp_path_factory):
    """Build the price cache once per test session, because each build takes 0.5 s."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGUE_HOME", str(directory := tmp_path_factory.mktemp("prices")))
        for server in load_settings(str(directory)).settings.servers.values():
            if server.prices:
                model_catalog.look_up_metadata(server.prices, [server.default_model])
    return directory


@pytest.fixture
def fake(monkeypatch, home, prices):
    """Point every preset at a `FakeProvider`; fail the test if any request is rejected."""
    shutil.copytree(prices, home / ".segue", dirs_exist_ok=True)
    with FakeProvider([]) as provider:
        for name, value in provider.environment().items():
            monkeypatch.setenv(name, value)
        yield provider
        assert provider.rejections == []


@pytest.fixture
def segue(workspace):
    """Return a function that runs the installed command in the workspace."""
    return functools.partial(run_segue, cwd=workspace)


@pytest.fixture
def configure(home):
    """Return a function that writes the user's configuration file."""

    def write_config(text):
        (home / ".segue").mkdir(exist_ok=True)
        (home / ".segue" / "config.toml").write_text(text)

    return write_config
