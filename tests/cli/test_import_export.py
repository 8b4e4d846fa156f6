import os
import stat

import pytest

from support.session_store import add_session, create_two_turns, open_home_store


@pytest.mark.slow
def test_export_and_import_round_trip_between_homes(segue, workspace, tmp_path):
    with open_home_store() as store:
        add_session(store, "one", *create_two_turns())
    segue("export", "one", "-o", "one.json")
    text = (file := workspace / "one.json").read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    other_env = {"SEGUE_HOME": str(tmp_path / "other")}
    assert segue("import", file, env=other_env).stdout == "one\n"
    assert "Already imported" in segue("import", "-", stdin=text, env=other_env).stderr
    assert segue("export", env=other_env).stdout == text
    changed_text = text.replace('"text":"', '"text":"now ', 1)
    assert "Pass --id" in segue("import", "-", stdin=changed_text, env=other_env, status=2).stderr


def test_export_overwrites_file_only_with_force(segue, workspace):
    with open_home_store() as store:
        add_session(store, "one", *create_two_turns())
    (html_path := workspace / "page.HTML").write_text("mine")
    assert "exists" in segue("export", "one", "-o", html_path, status=2).stderr
    assert html_path.read_text() == "mine"
    segue("export", "one", "-o", html_path, "--force")
    assert html_path.read_text().startswith("<!doctype html>")


@pytest.mark.slow
def test_import_rejects_missing_binary_and_oversized_files(segue, workspace):
    (workspace / "binary").write_bytes(b"\xff\xfe{\0")
    (workspace / "huge").touch()
    os.truncate(workspace / "huge", 2**31 + 1)
    for name, expected_error in [
        ("absent", "No such file"),
        ("binary", "UTF-8"),
        ("huge", "2 GiB"),
    ]:
        assert expected_error in segue("import", name, status=2).stderr
