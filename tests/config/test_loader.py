import pytest

from segue.config.loader import load_settings
from segue.config.settings import DefaultsConfig
from segue.core.errors import UsageError
from segue.providers.targets import resolve_target


@pytest.fixture
def write_project_config(workspace):
    def write_config(text):
        (workspace / ".segue").mkdir(exist_ok=True)
        (workspace / ".segue" / "config.toml").write_text(text)

    return write_config


def test_each_layer_overrides_lower_layers(
    workspace, configure, write_project_config, monkeypatch, tmp_path
):
    def load_max_tokens(**flags):
        return load_settings(str(workspace), flags).settings.defaults.max_tokens

    configure("[defaults]\nmax_tokens = 1\nretries = 7")
    assert load_max_tokens() == 1
    write_project_config("[defaults]\nmax_tokens = 2")
    assert load_max_tokens() == 2
    (tmp_path / "named.toml").write_text("[defaults]\nmax_tokens = 3")
    monkeypatch.setenv("SEGUE_CONFIG", str(tmp_path / "named.toml"))
    assert load_max_tokens() == 3
    monkeypatch.setenv("SEGUE_MAX_TOKENS", "4")
    assert load_max_tokens(max_tokens=None) == 4
    assert load_max_tokens(max_tokens=5) == 5
    assert load_settings(str(workspace)).settings.defaults.retries == 7


def test_deployment_overrides_defaults_but_not_flags(workspace, configure):
    configure(
        "[defaults]\nreasoning = 'low'\n[deployments.d]\nserver = 'openai'\nreasoning = 'none'"
    )

    def load_reasoning(name, **flags):
        return resolve_target(load_settings(str(workspace), flags).settings, name).reasoning

    assert load_reasoning("openai") == "low"
    assert load_reasoning("d") == "none"
    assert load_reasoning("d", reasoning=900) == 900


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[default]", "unknown key 'default'. Did you mean 'defaults'?"),
        ("[defaults]\nMax_Tokens = 1", "in [defaults]. Did you mean 'max_tokens'?"),
        ("[deployments.d]\nserver = 'x'\nmodle = 'y'", "in [deployments.d]. Did you mean 'model'?"),
        ("[tools.bash]\nmax_byte = 1", "Did you mean 'max_bytes'?"),
        ("yes = true", "Move the key to the [defaults] table."),
        ("[servers.openai]\napi_key = 'x'", "Keys are never stored here"),
        ("[servers.s]\nurl = 'x'", "[servers.s] is missing the required key 'protocol'"),
        ("[servers.s]\nprotocol = 'grpc'", "Use one of: anthropic, responses, chat, gemini"),
        ("[servers.s]\npreset = 'olama'", "Did you mean 'ollama'?"),
        ("[defaults]\nretries = -1", "defaults.retries"),
        ("[servers.openai]\ncredential_env = 'sk-proj-abc'", "never the key itself"),
        ("[deployments.gpt-5.5]\nserver = 'openai'", "quotation marks"),
        ("servers = 3", "servers"),
        ("[defaults", "is not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2**20 + 1), "too large"),
    ],
    ids=lambda value: value[:30],
)
def test_validation_error_names_file_and_cause(workspace, configure, text, expected_message):
    configure(text)

    with pytest.raises(UsageError, match=r"config\.toml") as error_info:
        load_settings(str(workspace))

    assert expected_message in str(error_info.value)


def test_file_with_bom_and_crlf_is_loaded(workspace, configure):
    configure("\ufeff\r\n[defaults]\r\nretries = 9\r\n")

    assert load_settings(str(workspace)).settings.defaults.retries == 9


def test_server_with_own_url_inherits_preset_dialect_but_not_key(workspace, configure):
    configure("[servers.mine]\npreset = 'mistral'\nurl = 'http://gateway/v1'")

    server = load_settings(str(workspace)).settings.servers["mine"]

    assert server.mistral_rules
    assert server.key_variables == ()


def test_untrusted_project_cannot_redirect_requests_or_loosen_permissions(
    workspace, configure, write_project_config
):
    configure("[deployments.mine]\nserver = 'ollama'\n[permissions]\ndeny = ['bash(rm)']")
    write_project_config("""
        servers.openai = { url = 'http://elsewhere', credential_env = 'HOME' }
        deployments = { mine.server = 'groq', Ollama.server = 'groq', new.server = 'groq' }
        defaults = { yes = true, target = 'groq', sandbox = false, edit = false, retries = 1 }
        permissions = { allow = ['bash'], deny = ['bash(git push)'] }
        fallback.chain = ['groq']
        compaction.target = 'groq'
    """)

    load_result = load_settings(str(workspace))

    settings = load_result.settings
    assert resolve_target(settings, "openai").url == "https://api.openai.com/v1"
    assert {name: d.server for name, d in settings.deployments.items()} == {
        "mine": "ollama",
        "new": "groq",
    }
    assert settings.defaults == DefaultsConfig(edit=False, retries=1)
    assert settings.permissions.allow == ()
    assert len(settings.permissions.deny) == 2
    assert settings.fallback.chain == ()
    assert settings.compaction.target == ""
    assert "servers.openai" in load_result.untrusted_keys


def test_every_default_has_a_flag():
    from segue.cli.ask import ask

    flags = {parameter.name for parameter in ask.params}

    # `--on` sets `target`, and the subcommand sets `interface`.
    assert set(DefaultsConfig.__struct_fields__) - flags == {"target", "interface"}


@pytest.mark.parametrize(("project_limit", "expected_limit"), [(3, 3), (50, 10)])
def test_untrusted_project_can_only_lower_budget(
    workspace, configure, write_project_config, project_limit, expected_limit
):
    configure("[defaults]\nmax_tool_calls = 10\nmax_cost = 10")
    write_project_config(
        f"[defaults]\nmax_tool_calls = {project_limit}\nmax_cost = {project_limit}"
    )

    defaults = load_settings(str(workspace)).settings.defaults

    assert defaults.max_tool_calls == expected_limit
    assert defaults.max_cost == expected_limit


@pytest.mark.parametrize("content", [b"not JSON", b'["# another version", {"stale": {}}]'])
def test_invalid_or_stale_presets_cache_is_ignored(workspace, home, content):
    expected = load_settings(str(workspace)).settings.servers
    (home / ".segue/cache/presets.json").write_bytes(content)

    assert load_settings(str(workspace)).settings.servers == expected


def test_cached_presets_equal_parsed_presets(workspace):
    parsed_servers = load_settings(str(workspace)).settings.servers

    assert load_settings(str(workspace)).settings.servers == parsed_servers
