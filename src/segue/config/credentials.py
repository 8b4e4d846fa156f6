"""API keys from environment variables and from keys.json, which `segue key` and /key write."""

import os
import re
from collections.abc import Iterable

import msgspec

from segue.core.errors import UsageError
from segue.host.files import write_atomically
from segue.host.locks import lock_directory
from segue.host.paths import create_private_directory, get_segue_home

MAX_KEY_LENGTH = 16_384


class Credential(msgspec.Struct, frozen=True):
    """The `key` of one `variable`, and whether it comes from keys.json."""

    variable: str
    key: str
    is_saved: bool

    def __repr__(self) -> str:
        return f"Credential(variable={self.variable!r}, is_saved={self.is_saved})"


class CredentialStore:
    """Looks up keys by variable name. Only `export_saved_keys` copies them to `os.environ`.

    The precedence is: a key entered in this process, the environment, then the file at `path`.
    Only `reload_keys`, `save_key` and `delete_key` access the file.
    """

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.saved_keys: dict[str, str] = {}  # as last read from `path`
        # Append-only, and shared with each `SecretMasker`: a deleted key must remain masked.
        self.secret_values: list[str] = []
        self._overrides: dict[str, str] = {}
        self._exported_keys: dict[str, str] | None = None  # None until `export_saved_keys` runs

    @property
    def variables(self) -> frozenset[str]:
        """The names of the variables whose keys come from this store, not the environment."""
        return frozenset((*self.saved_keys, *self._overrides))

    def reload_keys(self) -> None:
        """Reload `saved_keys` from `path`. Raise `UsageError` if it is unreadable or invalid."""
        self.saved_keys = _read_keys_file(self.path)
        self._add_secret_values(self.saved_keys.values())

    def get_value(self, variable: str) -> str:
        """Return the stripped value of `variable`, or an empty string if it is not set."""
        value = self._overrides.get(variable) or os.environ.get(variable)
        return (value or self.saved_keys.get(variable, "")).strip()

    def find_credential(self, variables: Iterable[str]) -> Credential | None:
        """Return the credential of the first of `variables` that has a value."""
        for variable in variables:
            if key := self.get_value(variable):
                return Credential(variable, key, is_saved=key == self.saved_keys.get(variable))
        return None

    def build_environment(self) -> dict[str, str]:
        """Return a copy of `os.environ` plus the keys of this store.

        Filter the result before passing it to a child process.
        """
        return dict(os.environ) | {name: self.get_value(name) for name in self.variables}

    def export_saved_keys(self) -> None:
        """Copy each saved key to `os.environ`, unless its variable already has a value.

        Afterwards, `save_key` and `delete_key` also update the exported variables.
        """
        self._exported_keys = self._exported_keys or {}
        for variable, key in self.saved_keys.items():
            if not os.environ.get(variable):
                os.environ[variable] = self._exported_keys[variable] = key

    def register_secret_variables(self, variables: Iterable[str]) -> None:
        """Add the current values of `variables` to `secret_values`."""
        self._add_secret_values(map(self.get_value, variables))

    def inherit_keys(self, source: "CredentialStore") -> None:
        """Use the saved and entered keys of `source` in this process, without saving them."""
        for variable in source.variables:
            self._override_key(variable, source.get_value(variable))

    def copy_with_key(self, variable: str, key: str) -> "CredentialStore":
        """Return an in-memory copy of this store in which `variable` has the value `key`."""
        store = CredentialStore()
        store.inherit_keys(self)
        store._override_key(variable, key)
        return store

    def save_key(self, variable: str, key: str) -> str:
        """Save `key` for `variable` and use it in this process; return a message for the user."""
        self._write_key(variable, key)
        self._override_key(variable, key)
        message = f"Saved the key in {self.path}."
        if os.environ.get(variable, "") not in ("", key):
            message += f" {variable} is set as well, and takes precedence when segue restarts."
        return message

    def delete_key(self, variable: str) -> str:
        """Delete the saved key for `variable`; return a message for the user."""
        self.reload_keys()
        if variable not in self.saved_keys:
            raise UsageError(f"No key is saved for {variable}.")
        self._write_key(variable, None)
        self._overrides.pop(variable, None)
        message = "Deleted the saved key."
        return f"{message} {variable} is still set." if os.environ.get(variable) else message

    def _override_key(self, variable: str, key: str) -> None:
        self._overrides[variable] = key
        self._add_secret_values([key])

    def _write_key(self, variable: str, key: str | None) -> None:
        with lock_directory(create_private_directory(os.path.dirname(self.path))):
            merged_keys = _read_keys_file(self.path) | {variable: key}
            keys = {name: value for name, value in merged_keys.items() if value}
            write_atomically(self.path, msgspec.json.encode(keys), mode=0o600)
        self.saved_keys = keys
        self._add_secret_values(keys.values())
        if self._exported_keys is not None:
            if os.environ.get(variable) == self._exported_keys.pop(variable, ""):
                del os.environ[variable]
            self.export_saved_keys()

    def _add_secret_values(self, values: Iterable[str]) -> None:
        for value in map(str.strip, values):
            if value and value not in self.secret_values:
                self.secret_values.append(value)


_stores_by_path: dict[str, CredentialStore] = {}


def get_credential_store() -> CredentialStore:
    """Return this process's store for the current SEGUE_HOME, without reading its file.

    All sessions of a process share it, so a key entered in one is used and masked in all.
    """
    path = os.path.join(get_segue_home(), "keys.json")
    return _stores_by_path.setdefault(path, CredentialStore(path))


def normalize_key(text: str) -> str:
    """Extract a key from `text`, which may be an assignment copied from a shell or `.env` file.

    Raise `UsageError`, without quoting `text`, if the result is not a valid key.
    """
    key = re.sub(r"^(export )?[A-Z0-9_]+_(KEY|TOKEN)=", "", text.strip()).strip("\"'")
    if not key:
        raise UsageError("The key is empty, so nothing was saved.")
    if len(key) > MAX_KEY_LENGTH or " " in key or not (key.isascii() and key.isprintable()):
        raise UsageError(
            f"Invalid key: expected at most {MAX_KEY_LENGTH:,} printable ASCII characters "
            "without spaces. Copy the key again."
        )
    return key


def _read_keys_file(path: str) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, str])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        raise UsageError(
            f"Cannot read {path} as a JSON object of keys. Delete it and run `segue key` again."
        ) from None
