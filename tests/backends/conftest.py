import pytest

from support.agents import REAL_AGENTS, BackendHarness, restrict_network_to_loopback


@pytest.fixture(autouse=True)
def loopback_network(request):
    if request.node.get_closest_marker("installed_agents"):
        restrict_network_to_loopback()


@pytest.fixture
def create_harness(home, workspace, request):
    def create_backend_harness(name):
        assert name not in REAL_AGENTS or request.node.get_closest_marker("installed_agents")
        harness = BackendHarness(name, home, workspace)
        request.addfinalizer(harness.server.stop_serving)
        return harness

    return create_backend_harness


@pytest.fixture
def harness(request, create_harness):
    return create_harness(request.param)
