"""Inspection of the saved API keys in a test's SEGUE_HOME."""

import json
from pathlib import Path

from segue.host.paths import get_segue_home


def read_saved_keys():
    """Return the content of keys.json, or an empty dict if the file does not exist."""
    path = Path(get_segue_home(), "keys.json")
    return json.loads(path.read_text()) if path.exists() else {}
