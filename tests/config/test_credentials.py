"""Key lookup, persistence and masking in `CredentialStore`."""

import asyncio
import json
import os

import pytest

from segue import open_session
from segue.config.credentials import CredentialStore
from segue.config.loader import load_settings
from segue.core.errors import UsageError
from segue.host.secrets import MASK
from segue.testing import Call, Reply
from support.cli import run_prompts
from support.custom_tools import write_user_tool

KEY_VARIABLE = "GROQ_API_KEY"
SAVED_KEY = "saved-key-0123456789"
ENVIRONMENT_KEY = "environment-key-0123456789"
ENTERED_KEY = "entered-key-0123456789"


@pytest.fixture
def keys_path(home):
    (home / ".segue").mkdir()
    path = home / ".segue" / "keys.json"
    path.write_text(json.dumps({KEY_VARIABLE: SAVED_KEY}))
    return path


@pytest.fixture
def settings(keys_path, workspace):
    return load_settings(str(workspace)).settings


def test_saved_key_is_used_if_variable_is_unset(settings):
    assert settings.credentials.get_value(KEY_VARIABLE) == SAVED_KEY


def test_environment_overrides_saved_key(settings, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, ENVIRONMENT_KEY)

    assert settings.credentials.get_value(KEY_VARIABLE) == ENVIRONMENT_KEY


def test_entered_key_overrides_environment(settings, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, ENVIRONMENT_KEY)

    settings.credentials.save_key(KEY_VARIABLE, ENTERED_KEY)

    assert settings.credentials.get_value(KEY_VARIABLE) == ENTERED_KEY


def test_loading_and_saving_keys_leave_os_environ_unchanged(settings):
    settings.credentials.save_key("MISTRAL_API_KEY", ENTERED_KEY)

    assert not {SAVED_KEY, ENTERED_KEY} & set(os.environ.values())


def test_saving_key_preserves_keys_written_by_another_process(settings, keys_path):
    CredentialStore(str(keys_path)).save_key("OTHER_API_KEY", ENVIRONMENT_KEY)

    settings.credentials.save_key(KEY_VARIABLE, ENTERED_KEY)

    expected = {KEY_VARIABLE: ENTERED_KEY, "OTHER_API_KEY": ENVIRONMENT_KEY}
    assert json.loads(keys_path.read_text()) == expected


def test_entered_key_is_visible_to_other_sessions(settings, workspace):
    load_settings(str(workspace)).settings.credentials.save_key(KEY_VARIABLE, ENTERED_KEY)

    assert settings.credentials.get_value(KEY_VARIABLE) == ENTERED_KEY


def test_secret_variables_does_not_read_keys_file(settings, keys_path):
    keys_path.write_text("not JSON")

    assert KEY_VARIABLE in settings.secret_variables


def test_existing_masker_masks_key_saved_later(settings):
    masker = settings.create_secret_masker()
    assert masker.mask_text(ENTERED_KEY) == ENTERED_KEY

    settings.credentials.save_key(KEY_VARIABLE, ENTERED_KEY)

    assert masker.mask_text(ENTERED_KEY) == MASK


def test_deleted_key_remains_masked(settings):
    settings.credentials.delete_key(KEY_VARIABLE)

    assert settings.create_secret_masker().mask_text(SAVED_KEY) == MASK


def test_copy_with_key_leaves_original_unchanged(settings):
    settings.credentials.copy_with_key(KEY_VARIABLE, ENTERED_KEY)

    assert settings.credentials.get_value(KEY_VARIABLE) == SAVED_KEY


def test_repr_contains_no_key(settings):
    assert SAVED_KEY not in repr((settings, settings.credentials.find_credential([KEY_VARIABLE])))


def test_invalid_keys_file_raises_usage_error(keys_path, workspace):
    keys_path.write_text("[]")

    with pytest.raises(UsageError, match=r"Cannot read .*keys\.json"):
        load_settings(str(workspace))


def test_credentials_table_in_config_file_is_rejected(workspace, configure):
    configure("[credentials]\ngroq = 'x'")

    with pytest.raises(UsageError, match="unknown key 'credentials'"):
        load_settings(str(workspace))


@pytest.fixture
def saved_provider_key(fake, home, monkeypatch):
    """The fake provider's key, saved in keys.json and absent from the environment."""
    for name in [name for name, value in os.environ.items() if value == fake.key]:
        monkeypatch.delenv(name)
    (home / ".segue" / "keys.json").write_text(json.dumps({KEY_VARIABLE: fake.key}))
    return fake.key


def test_turn_uses_saved_key_without_exporting_it(fake, workspace, saved_provider_key):
    fake.script(Reply("Fine."))

    assert run_prompts(workspace, "Go", on="groq").text == "Fine."
    assert saved_provider_key not in os.environ.values()


def test_open_session_exports_saved_key(workspace, saved_provider_key):
    async def read_variable():
        async with open_session(workspace, on="groq"):
            return os.environ.get(KEY_VARIABLE)

    assert asyncio.run(read_variable()) == saved_provider_key


@pytest.mark.slow
@pytest.mark.usefixtures("saved_provider_key")
@pytest.mark.parametrize(
    ("pass_env", "expected"), [([], "key="), (["*"], "key="), ([KEY_VARIABLE], f"key={MASK}")]
)
def test_command_receives_saved_key_only_by_exact_name(fake, workspace, pass_env, expected):
    fake.script(
        Reply(calls=[Call("bash", {"command": f"echo key=${KEY_VARIABLE}"})]), Reply("Done.")
    )
    flags = {"pass_env": pass_env, "yes": True, "sandbox": False}

    run_prompts(workspace, "Go", on="groq", flags=flags)

    assert fake.requests[-1].results[0].strip() == expected


def test_python_tool_receives_saved_key(fake, workspace, saved_provider_key):
    source = f'''
import os
from segue import tool

KEY = os.environ.get("{KEY_VARIABLE}")

@tool(read_only=True)
def get_key() -> str:
    """Return the key."""
    return f"key={{KEY}}"
'''
    write_user_tool("get_key.py", source)
    fake.script(Reply(calls=[Call("get_key", {})]), Reply("Done."))

    run_prompts(workspace, "Go", on="groq")

    assert fake.requests[-1].results[0] == f"key={MASK}"


def test_saving_key_replaces_exported_value(settings):
    settings.credentials.export_saved_keys()

    message = settings.credentials.save_key(KEY_VARIABLE, ENTERED_KEY)

    assert os.environ[KEY_VARIABLE] == ENTERED_KEY
    assert "takes precedence" not in message


def test_deleting_key_removes_exported_value(settings):
    settings.credentials.export_saved_keys()

    assert settings.credentials.delete_key(KEY_VARIABLE) == "Deleted the saved key."
    assert KEY_VARIABLE not in os.environ


def test_deleting_key_keeps_variable_that_was_not_exported(settings, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, ENVIRONMENT_KEY)
    settings.credentials.export_saved_keys()

    assert "is still set" in settings.credentials.delete_key(KEY_VARIABLE)
    assert os.environ[KEY_VARIABLE] == ENVIRONMENT_KEY
