import asyncio
import os
import shutil
import subprocess
from functools import partial

import pytest

from segue.core.actions import SandboxGrant
from segue.core.errors import ToolError
from segue.tools.builtin.search import FindFilesTool, SearchFilesTool
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool
from support.gate import GateDriver
from support.polling import async_wait_until
from support.tools import create_tool_context

GIT_EXECUTABLE = shutil.which("git")


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """An empty directory that is the only entry of PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


@pytest.fixture(params=["rg", "git"])
def search_program(request):
    program_path = shutil.which(request.param) or pytest.skip(f"{request.param} is not installed")
    (request.getfixturevalue("bin_directory") / request.param).symlink_to(program_path)


@pytest.fixture
def create_tree(workspace, search_program):
    def create_tree(files, **config_tables):
        for name, content in files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_bytes(content.encode(errors="surrogateescape"))
        context = create_tool_context(workspace, **config_tables)
        return (
            partial(run_search_tool, FindFilesTool(context)),
            partial(run_search_tool, SearchFilesTool(context)),
        )

    return create_tree


def run_search_tool(tool, pattern, **arguments):
    return call_tool(tool, pattern=pattern, **arguments).split("\n")


def run_git(directory, *arguments):
    subprocess.run(
        [GIT_EXECUTABLE or pytest.skip("git is not installed"), *arguments],
        cwd=directory,
        check=True,
    )


def format_matches(*paths):
    return "\n\n".join(f"{path}\n1:x" for path in paths).split("\n")


def test_glob_selects_matching_files(create_tree):
    names = [".ci/a.yml", "a.py", "src/b.py", "src/deep/c.ts", "src/deep/d.tsx", "x.py/e"]
    find_files, search_files = create_tree(dict.fromkeys(names, "x\n"))
    for glob, expected in {
        "*": names,
        "*.py": ["a.py", "src/b.py"],
        "./*.py": ["a.py"],
        "src/*": ["src/b.py"],
        "src/": names[2:5],
        "**/deep/*.{ts,tsx}": names[3:5],
        "[a-b].??": ["a.py", "src/b.py"],
    }.items():
        assert find_files(glob) == expected
        assert search_files("x", glob=glob) == format_matches(*expected)
    assert find_files("deep/*.ts", path="src") == ["src/deep/c.ts"]


def test_glob_with_too_many_alternatives_is_rejected(create_tree):
    find_files, _ = create_tree({})
    with pytest.raises(ToolError, match="alternatives"):
        find_files("{a,b}" * 20)


def test_ignore_files_apply_unless_path_is_itself_ignored(create_tree, workspace):
    run_git(workspace, "init", "-q")
    (workspace.parent / ".gitignore").write_text("*\n")
    files = ["s[1]/a.py", "s[1]/made.py", "s[1]/local.py", "build/lib/b.py", ".git/c.py"]
    ignore_files = {".gitignore": "made.py\nbuild/\n", ".git/info/exclude": "local.py\n"}
    find_files, search_files = create_tree(
        dict.fromkeys(files, "x\n") | ignore_files | {".ignore": "a.py\n"}
    )
    for path, expected in ((".", files[0]), ("s[1]", files[0]), ("build/lib", files[3])):
        assert find_files("*.py", path=path) == [expected]
        assert (
            search_files("x", path=path)
            == search_files("x", path=path, glob="*.py")
            == format_matches(expected)
        )
    assert search_files("x", path="s[1]/made.py") == format_matches("s[1]/made.py")


def test_ignore_files_apply_outside_a_repository(create_tree):
    find_files, search_files = create_tree({".gitignore": "b\n", "a": "x\n", "b": "x\n"})
    assert find_files("?") == ["a"]
    assert search_files("x") == format_matches("a")


def test_credentials_symlinks_and_fifos_are_skipped(create_tree, workspace, home, monkeypatch):
    monkeypatch.setenv("SEGUE_HOME", str(workspace / "state"))
    (home / "outside").write_text("x\n")
    (workspace / "to-file").symlink_to(home / "outside")
    (workspace / "to-directory").symlink_to(home)
    os.mkfifo(workspace / "pipe")
    files = [".env", "a/Server.PEM", ".env.example", "state/config", "state/scratch/s1/out"]
    find_files, search_files = create_tree(dict.fromkeys(files, "x\n"))
    assert find_files("*") == [".env.example"]
    assert search_files("x") == format_matches(".env.example")
    assert search_files("x", glob=".env")[0].startswith(
        "[No matches; glob='.env' selected 0 of 1 file."
    )
    # An explicit path is checked by the permission gate instead.
    assert search_files("x", path=".env") == format_matches(".env")
    assert search_files("x", path="state/scratch/s1") == format_matches(files[-1])


@pytest.mark.parametrize(
    ("content", "pattern", "expected_line"),
    [
        ("\ufeffab\r\n", "^ab$", "ab"),
        ("\udcff é1\n", r"\w\d", "\ufffd é1"),
        ("--files\n", "--files", "--files"),
        ("ÉA", "(?i)éa|z", "ÉA"),
        ("a:1:$(b)\n", r"\$\(b", "a:1:$(b)"),
        ("." * 100_000 + "ab" + "." * 2**21, "ab", f"…{'.' * 99}ab{'.' * 299}…"),
    ],
    ids=range(6),
)
def test_pattern_returns_matching_line_of_text_file(create_tree, content, pattern, expected_line):
    _, search_files = create_tree(
        {"f": content, "binary": "\0" + content, ".gitattributes": "f -diff\n"}
    )
    assert search_files(pattern) == ["f", f"1:{expected_line}"]


def test_file_name_with_line_break_and_colon_is_parsed(create_tree):
    find_files, search_files = create_tree({"-a\nb:1": "1\nX\n3\n4\n5\n6\nx\n", "z": "x\n"})
    assert "\n".join(find_files("-*")) == "-a\nb:1"
    text = "\n".join(search_files("x", context=1, ignore_case=True)).replace("-a\nb:1", "f")
    assert text == "f\n1-1\n2:X\n3-3\n6-6\n7:x\n\nz\n1:x"


def test_before_and_after_override_context(create_tree):
    _, search_files = create_tree({"f": "a\nb\nx\nc\nd\n"})
    assert search_files("x", after=2) == ["f", "3:x", "4-c", "5-d"]
    assert search_files("x", before=1) == ["f", "2-b", "3:x"]
    assert search_files("x", context=1, before=2) == ["f", "1-a", "2-b", "3:x", "4-c"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_files_are_searched(create_tree, workspace, encoding):
    _, search_files = create_tree({"a.sql": "SELECT 1\n", ".gitignore": "ignored.sql\n"})
    for name in ("q.sql", "ignored.sql", ".env"):
        (workspace / name).write_bytes("\ufeffSELECT é\r\nFROM t\r\n".encode(encoding))
    expected = ["q.sql", "1:SELECT é", "2-FROM t"]
    assert search_files("^SELECT", after=1) == ["a.sql", "1:SELECT 1", "", *expected]
    assert search_files("é$", path="q.sql", after=1) == expected


def test_globs_match_lookalike_names(create_tree):
    decomposed_name, screenshot_name = "re\u0301sume\u0301.md", "9.41\u202fAM.txt"
    find_files, search_files = create_tree(
        {decomposed_name: "x", screenshot_name: "x", "caf\u00e9": "x"}
    )
    assert find_files("r\u00e9sum\u00e9.md") == find_files("r?sum?.md") == [decomposed_name]
    assert find_files("cafe\u0301") == ["caf\u00e9"]
    assert search_files("x", glob="* AM.txt") == format_matches(screenshot_name)


def test_empty_result_reports_the_filter(create_tree):
    find_files, search_files = create_tree({"src/a.py": "x", "src/b.py": "y", "c.md": "z"})
    assert search_files("x", glob="*.js")[0].startswith(
        "[No matches; glob='*.js' selected 0 of 3 files."
    )
    assert search_files("z", glob="*.py")[0].startswith(
        "[No matches; glob='*.py' selected 2 of 3 files."
    )
    assert search_files("z", path="src")[0].startswith("[No matches in src. Ignored")
    assert search_files("z", path="src/a.py") == ["[No matches in src/a.py.]"]
    assert find_files("*.js")[0].startswith("[0 of 3 files match pattern='*.js'.")


@pytest.mark.parametrize("pattern", ["(", "", "a\nb", "a\0"])
def test_invalid_pattern_is_rejected(create_tree, pattern):
    with pytest.raises(ToolError, match=r"search failed|one line"):
        create_tree({"f": "x"})[1](pattern)


def test_max_results_and_max_depth_limit_results(create_tree):
    limits = {"max_results": 2, "max_depth": 2}
    files = {"many": "x\n1\n2\n3\n" * 100_000, "a/b": "y", "a/c/d": "y", "e": ""}
    find_files, search_files = create_tree(
        files, tools={"find_files": limits, "search_files": limits}
    )
    *result_lines, stop_notice, _ = search_files("x", context=1)
    assert result_lines == ["many", "1:x", "2-1", "4-3", "5:x", "6-1"]
    assert stop_notice.startswith("[Stopped at 2 results")
    assert search_files("y") == ["a/b", "1:y", "[Searched to max_depth=2.]"]
    assert find_files("?") == ["a/b", "e", "[Searched to max_depth=2.]"]
    assert find_files("*")[2] == stop_notice


def test_walk_continues_after_invalid_ignore_rules_and_non_utf8_names(create_tree, workspace):
    run_git(workspace, "init", "-q")
    find_files, search_files = create_tree(
        {".gitignore": "[z-a\n{\nb\n", "s/caf\udce9": "x\n", "s/b": "x\n", "s/z": ""}
    )
    assert find_files("?", path="s") == ["s/z"]
    assert search_files("x", path="s") == format_matches("s/caf\ufffd")


def test_truncated_line_contains_no_secret_prefix(create_tree, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    [_, line] = create_tree({"f": "x" * 385 + DUMMY_KEY}, **DUMMY_KEY_SETTINGS)[1]("x")
    assert DUMMY_KEY[:8] not in line


def test_project_configuration_and_executables_are_ignored(
    create_tree, workspace, home, monkeypatch
):
    run_git(workspace, "init", "-q")
    probe_script = workspace / "bin" / "rg"
    git_config_text = (
        f"[core]\nfsmonitor={probe_script}\npager={probe_script}\n"
        f'[diff "d"]\ntextconv={probe_script}\n[color]\nui=always\n'
    )
    files = {"bin/rg": f"#!/bin/sh\n: > {home}/ran\n", "f": "x\n", "rc": f"--pre={probe_script}\n"}
    _, search_files = create_tree(
        files | {".git/config": git_config_text, ".gitattributes": "* diff=d"}
    )
    probe_script.chmod(0o755)
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", str(workspace / "rc"))
    monkeypatch.setenv("PATH", f"{probe_script.parent}:{os.environ['PATH']}")
    assert search_files("^x") == format_matches("f")
    assert not (home / "ran").exists()


@pytest.fixture
def hanging_ripgrep(bin_directory, home):
    """Install an `rg` that hangs, and return the path to which it writes its process id."""
    (bin_directory / "rg").write_text(f"#!/bin/sh\necho $$ > {home}/pid\nexec /bin/sleep 60\n")
    (bin_directory / "rg").chmod(0o755)
    return home / "pid"


def test_cancellation_kills_search_process(workspace, hanging_ripgrep):
    async def cancel_search():
        tool = SearchFilesTool(create_tool_context(workspace))
        task = asyncio.create_task(tool.run(tool.parse_arguments({"pattern": "x"}), SandboxGrant()))
        await async_wait_until(
            lambda: task.done() or (hanging_ripgrep.exists() and hanging_ripgrep.read_text())
        )
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_search())
    with pytest.raises(ProcessLookupError):
        os.kill(int(hanging_ripgrep.read_text()), 0)


def test_timeout_is_reported_instead_of_no_matches(workspace, hanging_ripgrep):
    context = create_tool_context(workspace, tools={"find_files": {"timeout_seconds": 0.1}})
    assert call_tool(FindFilesTool(context), pattern="*").startswith("[Stopped after 0.1 seconds")


def test_empty_result_includes_hint_for_probable_mistake(create_tree):
    find_files, search_files = create_tree({"src/pkg/a.py": "one\ntwo\n"})
    assert "{a,b}" in find_files("*.py,*.ts")[0]
    assert "**/pkg/**" in find_files("pkg")[0]
    assert find_files("**/pkg/**") == ["src/pkg/a.py"]
    assert "relative to `path`" in search_files("one", path="src", glob="src/**/*.py")[0]
    assert "span lines" in search_files(r"one\ntwo")[0]


def test_negated_glob_is_rejected(create_tree):
    _, search_files = create_tree({})
    with pytest.raises(ToolError, match="is negated"):
        search_files("one", glob="!*.txt")


def test_brackets_in_glob_also_match_literally(create_tree):
    find_files, _ = create_tree({"app/[id]/[id].tsx": "", "app/i.tsx": "", "app/x.tsx": ""})
    assert find_files("[id].tsx") == ["app/[id]/[id].tsx", "app/i.tsx"]
    assert find_files("app/[id]/*") == ["app/[id]/[id].tsx"]


def test_denied_files_are_skipped(create_tree):
    rules = ["read(data/**)"]
    _, search_files = create_tree(
        {"a": "x", "data/b": "x", "DATA/c": "x"}, permissions={"deny": rules}
    )
    assert search_files("x") == [
        *format_matches("a"),
        "[Files that the user's rules deny were skipped.]",
    ]


def test_deny_rule_blocks_only_search_rooted_in_denied_path(workspace):
    rules = ["read(data/**)"]
    (workspace / "data").mkdir()

    def get_verdict(path, **permissions):
        gate_driver = GateDriver(workspace, **permissions)
        tool = SearchFilesTool(gate_driver.context)
        return gate_driver.get_verdict(
            (tool.name, tool.create_action(tool.parse_arguments({"pattern": "x", "path": path})))
        )

    assert get_verdict(".", deny=rules) == "allow"
    assert get_verdict("data", deny=rules) == "deny"
    assert get_verdict(".", ask=rules) == "ask"
