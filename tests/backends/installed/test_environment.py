import pytest

from segue.backends.installed.environment import build_agent_environment
from segue.config.loader import load_settings
from segue.core.errors import ProviderError
from support.cli import run_prompts

SECRET_VARIABLES = (
    "CLAUDE_CODE_OAUTH_TOKEN",
    "GITHUB_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "ANTHROPIC_API_KEY",
)
OAUTH_VARIABLE, GITHUB_VARIABLE, AWS_VARIABLE, API_KEY_VARIABLE = SECRET_VARIABLES


@pytest.mark.parametrize(
    ("agent_name", "setting", "expected_names"),
    [
        ("codex", "", []),
        ("opencode", "", []),
        ("claude-code", "", [OAUTH_VARIABLE]),
        ("claude-code", "env.CLAUDE_CODE_USE_BEDROCK = '1'", [OAUTH_VARIABLE, AWS_VARIABLE]),
        ("claude-code", "env.CLAUDE_CODE_USE_BEDROCK = '0'", [OAUTH_VARIABLE]),
        ("claude-code", f"pass_env = ['{GITHUB_VARIABLE}']", [OAUTH_VARIABLE, GITHUB_VARIABLE]),
        ("codex", f"[defaults]\npass_env = ['AWS_*', '{API_KEY_VARIABLE}']", [AWS_VARIABLE]),
    ],
)
def test_agent_environment_contains_only_the_required_secrets(
    agent_name, setting, expected_names, configure, workspace, monkeypatch
):
    for name in SECRET_VARIABLES:
        monkeypatch.setenv(name, f"dummy-value-of-{name}")
    configure(f"[servers.{agent_name}]\n{setting}")
    settings = load_settings(str(workspace)).settings
    environment = build_agent_environment(settings.servers[agent_name], settings)
    assert [name for name in SECRET_VARIABLES if name in environment] == expected_names


@pytest.mark.installed_agents
def test_auth_error_names_the_withheld_key(create_harness, monkeypatch):
    harness = create_harness("claude-code")
    config_path = harness.home / ".segue/config.toml"
    config_path.write_text(config_path.read_text().replace(f'env.{OAUTH_VARIABLE} = "dummy"', ""))
    monkeypatch.setenv(API_KEY_VARIABLE, "sk-dummy-0123456789abcdef")
    with pytest.raises(ProviderError, match=f"withheld {API_KEY_VARIABLE}; pass_env under"):
        run_prompts(harness.workspace, "Hello", on=harness.name)
