import pytest


@pytest.mark.slow
def test_agents_reports_installation_state(segue, home):
    (home / "aider").touch(0o755)
    rows = {row["name"]: row for row in segue("agents", "--json", env={"PATH": str(home)}).json}
    assert rows["aider"]["state"] == "installed"
    assert rows["aider"]["drivable"] is False
    assert rows["codex"]["state"] == "not installed"
    assert rows["codex"]["drivable"] is True
    assert "usage windows" in segue("agents", env={"PATH": str(home)}).stdout
