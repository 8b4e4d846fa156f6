"""`eager_tool_streaming` applies only at the URL for which it was enabled."""

import pytest

from segue.config.loader import load_settings
from segue.providers.targets import resolve_target

GATEWAY_TOML = 'url = "http://127.0.0.1:9"\n'


@pytest.mark.parametrize(
    ("name", "table_toml", "base_url", "expected"),
    [
        ("anthropic", "", "", True),
        ("anthropic", "", "https://api.anthropic.com/", True),
        ("anthropic", "", "http://127.0.0.1:9", False),
        ("anthropic", GATEWAY_TOML, "", False),
        ("gateway", f'preset = "anthropic"\n{GATEWAY_TOML}', "", False),
        ("anthropic", f"{GATEWAY_TOML}eager_tool_streaming = true", "", True),
    ],
)
def test_overridden_url_disables_eager_tool_streaming(
    tmp_path, monkeypatch, name, table_toml, base_url, expected
):
    (config_path := tmp_path / "config.toml").write_text(f"[servers.{name}]\n{table_toml}")
    monkeypatch.setenv("SEGUE_CONFIG", str(config_path))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", base_url)
    assert (
        resolve_target(load_settings(str(tmp_path)).settings, name).server.eager_tool_streaming
        is expected
    )
