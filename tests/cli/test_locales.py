"""Commands and file names are UTF-8 under a locale with another encoding."""

import os
import shutil
import subprocess
import sys

import pytest

from segue.testing import Call, Reply

pytestmark = pytest.mark.slow

LOCALES = {"en_US.ISO-8859-1": "café", "ru_RU.KOI8-R": "привет"}  # values are encodable words


@pytest.fixture(scope="module", params=LOCALES)
def legacy_locale(request, tmp_path_factory):
    """Build the locale `request.param` and return its name and its LOCPATH directory."""
    name, directory = request.param, tmp_path_factory.mktemp("locales")
    language, charmap = name.split(".")
    if not shutil.which("localedef"):
        pytest.skip("localedef is not installed")
    argv = ["localedef", "-i", language, "-f", charmap, directory / name]
    if (localedef_result := subprocess.run(argv, capture_output=True, text=True)).returncode:
        pytest.skip(f"localedef cannot build {name}: {localedef_result.stderr}")
    probe_command = [sys.executable, "-c", "import sys; print(sys.getfilesystemencoding(), end='')"]
    if subprocess.check_output(probe_command, env={"LANG": name, "LOCPATH": directory}) == b"utf-8":
        pytest.skip(f"the C library does not load {name} from LOCPATH")
    return name, str(directory)


@pytest.mark.parametrize("variable", ["LANG", "LC_ALL"])
def test_commands_and_file_names_are_utf8(fake, segue, workspace, legacy_locale, variable):
    name, locale_path = legacy_locale
    (workspace / "résumé✓.md").write_text("content")
    calls = [
        Call("bash", {"command": f"echo ✓; {sys.executable} -c 'print(chr(0x2713))'"}),
        Call("read_file", {"path": "résumé✓.md"}),
        Call("list_dir"),
    ]
    fake.script(Reply(calls=calls), Reply("Done."))
    legacy_word = os.fsdecode(LOCALES[name].encode(name.split(".")[1]))

    env = {variable: name, "LOCPATH": locale_path}
    segue("ask", legacy_word, "naïve ✓", "--yes", "--no-sandbox", env=env)

    output, content, listing = fake.requests[-1].results
    assert output == "✓\n✓"
    assert "content" in content
    assert "résumé✓.md" in listing
    assert f"{LOCALES[name]} naïve ✓" in "".join(fake.requests[-1].texts)
