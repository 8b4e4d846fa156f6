"""Compatibility with the immutable data of each release, in a directory named by its version."""

import json
import shutil
from pathlib import Path

import pytest

from segue.testing import Reply

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/export.json"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read_exported_entries(release):
    return json.loads((release / "export.json").read_text())["entries"]


def test_released_store_is_readable_and_resumable(release, fake, segue, home):
    shutil.copytree(release / "home", home / ".segue", dirs_exist_ok=True)
    fake.script(Reply("Indeed."))

    assert segue("show", "kept", "--json").json["entries"] == read_exported_entries(release)
    assert "An archived prompt." in segue("show", "cold").stdout
    assert "kept" in segue("search", "weir").stdout
    assert "+made" in segue("diff", "kept").stdout
    assert "gemini" in segue("trace").stdout
    segue("continue", "kept", "Really?", "--on", "anthropic", "--project", ".")
    assert "Notes were read." in "".join(fake.requests[0].texts)


def test_released_export_is_imported_without_loss(release, segue):
    segue("import", release / "export.json")

    assert segue("show", "kept", "--json").json["entries"] == read_exported_entries(release)
    assert len({entry["type"] for entry in read_exported_entries(release)}) >= 9
