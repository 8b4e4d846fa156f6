import os

import pytest

from segue.host.processes import build_command_environment
from segue.host.secrets import extract_secrets, get_secret_values, is_secret_name

SECRET_VALUE = "dummy-0123456789"


@pytest.mark.parametrize(
    "name",
    ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "db_pass", "STRIPE_KEY", "API_KEY_2"],
)
def test_credential_variable_name_is_secret(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "TOKENIZERS_PARALLELISM",
        "SSH_AUTH_SOCK",
        "MAX_TOKENS",
        "PWD",
        "GIT_CONFIG_KEY_0",
        "PUBLIC_KEY",
    ],
)
def test_ordinary_variable_name_is_not_secret(name):
    assert not is_secret_name(name)


def test_short_values_paths_and_names_are_not_masked(monkeypatch, home):
    variables = {"A_TOKEN": f"/{SECRET_VALUE}", "B_TOKEN": "true", "CREDENTIALS": str(home)}
    for name, value in (variables | {"SECRET_NAME": "name-of-the-project"}).items():
        monkeypatch.setenv(name, value)
    assert get_secret_values(()) == [f"/{SECRET_VALUE}"]


@pytest.mark.parametrize(
    ("passed_patterns", "expected_names"),
    [
        ((), ""),
        (("GH_*",), "GH_TOKEN"),
        (("*",), "GH_TOKEN ADDRESS"),
        (("PROVIDER",), "PROVIDER"),
    ],
)
def test_command_environment_keeps_only_passed_secrets(
    monkeypatch, passed_patterns, expected_names
):
    variables = {
        "GH_TOKEN": f"a{SECRET_VALUE}",
        "ADDRESS": f"me:a{SECRET_VALUE}@host",
        "PROVIDER": f"b{SECRET_VALUE}",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    env = build_command_environment(os.environ, {"PROVIDER"}, passed_patterns)
    assert env.keys() & {*variables, "HOME"} == {*expected_names.split(), "HOME"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"export API_TOKEN={SECRET_VALUE} # mine\r\nHOST=localhost.localdomain\r\n",
            [SECRET_VALUE],
        ),
        ('DB_PASSWORD="two words # and more"', ["two words # and more"]),
        (f"DATABASE_URL=postgres://app:{SECRET_VALUE}@db/app", [SECRET_VALUE]),
        ("-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEF\n", ["MIIEvQIBADANBgkqhkiG9w0BAQEF"]),
        ("TOKEN=short\nKEY_FILE=/etc/somewhere/else", []),
    ],
)
def test_secrets_are_extracted_from_credential_file(text, expected):
    assert extract_secrets(text) == expected
