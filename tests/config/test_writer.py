import tomllib

import pytest

from segue.config import writer
from segue.core.errors import UsageError

USER_CONFIG = """\
# My settings.
[servers.old]
protocol = "chat"
url = "http://127.0.0.1/v1"

# How it behaves.
[defaults]
retries = 1  # is enough
"""
SERVER_TABLE = {"preset": "vllm", "url": "http://127.0.0.1/v1"}


@pytest.fixture
def config_path(home):
    (home / ".segue").mkdir()
    return home / ".segue" / "config.toml"


def test_dict_value_is_written_as_table(config_path):
    writer.set_value("servers", "box", SERVER_TABLE)
    assert (
        config_path.read_text() == '[servers.box]\npreset = "vllm"\nurl = "http://127.0.0.1/v1"\n'
    )


def test_new_config_file_has_mode_600(config_path):
    writer.set_value("servers", "box", SERVER_TABLE)
    assert config_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("byte_order_mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_edit_preserves_comments_and_line_endings(config_path, byte_order_mark, newline):
    config_path.write_bytes((byte_order_mark + USER_CONFIG).replace("\n", newline).encode())
    writer.remove_value("servers", "old")
    writer.set_value("defaults", "target", 'a"\n[b')
    text = config_path.read_bytes().decode()
    assert f"# How it behaves.{newline}[defaults]{newline}retries = 1  # is enough" in text
    assert text.count("# My settings.") == text.count("# How it behaves.") == 1
    assert text.count("\n") == text.count(newline)
    assert tomllib.loads(text) == {"defaults": {"retries": 1, "target": 'a"\n[b'}}


@pytest.mark.parametrize(
    "config_text",
    [
        USER_CONFIG,
        'servers = { old = { protocol = "chat" } }',
        '[servers.old]\nprotocol = "chat"\n[defaults]\n[servers.old.headers]\na = "b"',
    ],
)
def test_server_is_added_and_removed_in_any_toml_layout(config_path, config_text):
    config_path.write_text(config_text)
    writer.set_value("servers", "box", SERVER_TABLE)
    writer.remove_value("servers", "old")
    assert tomllib.loads(config_path.read_text()) == tomllib.loads(config_text) | {
        "servers": {"box": SERVER_TABLE}
    }


@pytest.mark.parametrize(
    ("content", "server_table", "expected_error"),
    [
        (USER_CONFIG, {"protocol": "smoke"}, "cannot be 'smoke'"),
        (USER_CONFIG, SERVER_TABLE | {"api_key": "x"}, "never stored here"),
        ("[broken", SERVER_TABLE, "not valid TOML"),
        ("servers = 3", SERVER_TABLE, "servers"),
        # tomlkit would move the second key into the new table.
        ('servers.old.protocol = "chat"\ndefaults.retries = 1', SERVER_TABLE, "manually"),
    ],
)
def test_invalid_edit_leaves_file_unchanged(config_path, content, server_table, expected_error):
    config_path.write_text(content)
    with pytest.raises(UsageError, match=expected_error):
        writer.set_value("servers", "box", server_table)
    assert config_path.read_text() == content
