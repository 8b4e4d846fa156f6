"""Tests of Python tools: the decorator, lifecycle hooks and file loading."""

import asyncio
import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import pytest

from segue import tool
from segue.testing import Call, Reply
from segue.tools.custom.python_tool import create_python_tools
from support.custom_tools import ExecutorDriver, write_user_tool


@pytest.fixture(autouse=True)
def _restore_stdout(capfd, monkeypatch):
    """Restore `sys.stdout`, which loading a tool file replaces."""
    monkeypatch.setattr(sys, "stdout", sys.stdout)


def create_driver(workspace, *functions, **options):
    return ExecutorDriver(
        workspace,
        create_extra_tools=lambda context: create_python_tools(context, functions),
        **options,
    )


def test_decorator_forms_derive_spec_from_function(workspace):
    @tool
    def format_greeting(
        name: str, is_formal: bool = False, times: "int | None" = 2, *, weight=0.5
    ) -> str:
        """Greet someone by name.

        Args:
            name: The person
                to greet.
            is_formal (bool): If true, be formal.

        Returns:
            Words.
        """
        return f"{name} {is_formal} {times}"

    @tool("a.path")
    async def describe_path(path: Path, /, kinds: list[Literal["a", "b"]] = ()):
        return {"path": path, "kinds": kinds, "is_path": isinstance(path, Path)}

    @tool(name="other", description="Explicit.")
    def do_nothing():
        """Overridden by the `description` argument."""

    with create_driver(workspace, format_greeting, describe_path, do_nothing) as driver:
        assert driver.custom_tool_names == ["format_greeting", "a.path", "other"]
        assert driver.get_spec("format_greeting").description == "Greet someone by name."
        assert driver.get_spec("other").description == "Explicit."
        assert driver.get_spec("format_greeting").parameters == {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": "The person to greet."},
                "is_formal": {"type": "boolean", "description": "If true, be formal."},
                "times": {"type": "integer", "description": "(default: 2)"},
                "weight": {"type": "number", "description": "(default: 0.5)"},
            },
            "required": ["name"],
        }
        assert (
            driver.call_tool("format_greeting", name="Al", is_formal="true", times="3").text
            == "Al True 3"
        )
        result = json.loads(driver.call_tool("a.path", path="x", kinds=["a"]).text)
        assert result == {"path": "x", "kinds": ["a"], "is_path": True}
        assert "Invalid enum value" in driver.call_tool("a.path", path="x", kinds=["c"]).text
    assert format_greeting("Bo") == "Bo False 2"


def test_output_format_applies_only_to_structured_results(workspace):
    def get_rows(is_text: bool):
        return "[1]" if is_text else [{"a": {"b": 1}}]

    with create_driver(workspace, get_rows, defaults={"tool_output_format": "csv"}) as driver:
        assert driver.call_tool("get_rows", is_text=False).text == "a.b\n1"
        assert driver.call_tool("get_rows", is_text=True).text == "[1]"


def create_tool_with_hooks(failing_phase=None):
    """Return a tool with two hooks per phase, and the list in which each step is recorded.

    The first hook of `failing_phase` raises `ValueError`.
    """
    log = []

    def record_step(name, value=None):
        log.append(name)
        if name in (f"{failing_phase} 1", failing_phase):
            raise ValueError("broken")
        return value

    def register_hooks(suffix):
        definition.pre_load()(lambda: record_step(f"pre_load {suffix}"))
        definition.after_load()(lambda: record_step(f"after_load {suffix}"))
        definition.pre_execute()(
            lambda args: record_step(f"pre_execute {suffix}", {"x": args["x"] + suffix})
        )
        definition.after_execute()(
            lambda result, args: record_step(f"after_execute {suffix}", f"{result}>{suffix}")
        )
        definition.on_error()(lambda error, *details: log.append((str(error), *details)))

    definition = tool("t")(lambda x: record_step("tool", x))
    register_hooks("1")
    register_hooks("2")
    return definition, log


def test_hooks_chain_in_order(workspace):
    definition, log = create_tool_with_hooks()

    with create_driver(workspace, definition) as driver:
        assert driver.call_tool("t", x="0").text == "012>1>2"

    hook_names = [
        f"{phase} {suffix}" for phase in definition.hooks if phase != "on_error" for suffix in "12"
    ]
    assert log == [*hook_names[:6], "tool", *hook_names[6:]]


@pytest.mark.parametrize("phase", ["pre_load", "after_load"])
def test_failing_load_hook_skips_tool(workspace, phase):
    definition, log = create_tool_with_hooks(phase)

    with create_driver(workspace, definition) as driver:
        assert driver.custom_tool_names == []

    assert log[-3:] == [f"{phase} 1", *[("broken", phase, None, None)] * 2]
    assert driver.notices == [f"Skipped the tool t: its {phase} hook failed: ValueError: broken"]


@pytest.mark.parametrize(
    ("phase", "text", "expected_hook_arguments"),
    [
        ("pre_execute", "ValueError: broken", ({"x": "0"}, None)),
        ("tool", "ValueError: broken", ({"x": "012"}, None)),
        ("after_execute", "012", ({"x": "012"}, "012")),
    ],
)
def test_execution_failure_is_passed_to_error_hooks(
    workspace, phase, text, expected_hook_arguments
):
    definition, log = create_tool_with_hooks(phase)

    with create_driver(workspace, definition) as driver:
        result = driver.call_tool("t", x="0")

    assert result.text == text
    assert result.is_error == (phase != "after_execute")
    assert log[-3].startswith(phase)
    assert log[-2:] == [("broken", phase, *expected_hook_arguments)] * 2


def test_pre_load_returning_false_disables_tool_silently(workspace):
    definition, log = tool("t")(lambda: ""), []

    @definition.pre_load()
    async def disable_tool():
        return False

    definition.pre_load()(lambda: log.append("second"))
    definition.after_load()(lambda: log.append("after"))

    with create_driver(workspace, definition) as driver:
        assert driver.custom_tool_names == []
        assert driver.notices == []
        assert log == []


def test_failing_error_hook_does_not_replace_tool_error(workspace):
    definition, log = tool("t")(lambda: sys.exit(3)), []
    definition.on_error()(lambda *_: 1 / 0)
    definition.on_error()(lambda *_: log.append("second"))

    with create_driver(workspace, definition) as driver:
        assert driver.call_tool("t").text == "SystemExit: 3"
        assert log == []


def test_blocking_tool_times_out(workspace):
    release_event = threading.Event()
    blocking_tool = tool("wait")(lambda: release_event.wait(30))

    with create_driver(
        workspace, blocking_tool, tools={"wait": {"timeout_seconds": 0.05}}
    ) as driver:
        result = driver.call_tool("wait")
    release_event.set()

    assert "timed out after timeout_seconds=0.05" in result.text


def test_blocking_tool_does_not_block_event_loop(workspace):
    release_event = threading.Event()

    @tool(read_only=True)
    def wait_for_event():
        return release_event.wait(30)

    @tool(read_only=True)
    async def set_event():
        await asyncio.sleep(0.01)
        release_event.set()

    with create_driver(workspace, wait_for_event, set_event) as driver:
        assert (
            driver.loop.run(driver.run_calls(("wait_for_event", {}), ("set_event", {})))[0].text
            == "True"
        )


@pytest.mark.parametrize("defaults", [{"edit": False}, {"yes": False}])
def test_only_read_only_tool_runs_without_approval(workspace, defaults):
    tools = tool("plain")(lambda: "ran"), tool("marked", read_only=True)(lambda: "ran")

    with create_driver(workspace, *tools, defaults=defaults) as driver:
        assert "Not permitted" in driver.call_tool("plain").text
        assert driver.call_tool("marked").text == "ran"


def test_tool_file_imports_resolve_to_bundle_helpers(workspace):
    write_user_tool("shared.py", "WORD = 'above'")
    write_user_tool("server.py", "raise SystemExit('a script')")
    write_user_tool("yaml/pack/__init__.py", "from .inner import WORD")
    write_user_tool("yaml/pack/inner.py", "WORD = 'inner'")
    write_user_tool("yaml/json.py", "raise SystemExit('must not shadow the standard library')")
    write_user_tool(
        "yaml/my-tool.v2.py",
        """
        import dataclasses, json, yaml
        import shared
        from segue import tool

        @dataclasses.dataclass
        class Found:
            words: list

        @tool
        def words():
            import pack.inner
            return Found([shared.WORD, pack.WORD, json.dumps(1), yaml.safe_load("2")])
        """,
    )

    with ExecutorDriver(workspace) as driver:
        assert driver.notices == []
        assert json.loads(driver.call_tool("words").text) == {"words": ["above", "inner", "1", 2]}
    assert "shared" not in sys.modules


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("from segue import tool\n\ndef (", ":3: SyntaxError"),
        ("import segue\nimport no_such_module", ":2: ModuleNotFoundError"),
        ("from cothis import tool", ":1: ImportError: import `segue`"),
        ("import segue, sys\n\nsys.exit(1)", ":3: SystemExit"),
    ],
)
def test_invalid_python_file_is_skipped_with_one_notice(workspace, source, expected_message):
    path = write_user_tool("bad.py", source)
    write_user_tool(
        "good.py", b"\xef\xbb\xbffrom segue import tool\r\n@tool\r\ndef good(): pass\r\n"
    )

    with ExecutorDriver(workspace) as driver:
        assert len(driver.notices) == 1
        assert driver.notices[0].startswith(f"{path}{expected_message}")
        assert driver.custom_tool_names == ["good"]


@pytest.mark.slow
def test_tool_output_is_redirected_to_stderr(segue, fake):
    write_user_tool(
        "noisy.py",
        """
        import asyncio, atexit, os, subprocess, sys, threading
        from segue import tool

        print("noise")
        atexit.register(print, "noise")

        @tool
        def blocking():
            print("noise")
            sys.stdout.buffer.write(b"noise\\n")
            print("noise", file=sys.__stdout__, flush=True)
            os.write(1, b"noise\\n")
            subprocess.run(["echo", "noise"])
            threading.Timer(0.01, print, ["noise"]).start()

        @tool
        async def waiting():
            print("noise")
            asyncio.get_running_loop().call_soon(print, "noise")
        """,
    )
    fake.script(Reply(calls=[Call("blocking"), Call("waiting")]), Reply("Done."))

    process = segue("ask", "Go.", "--on", "anthropic", "--yes")

    assert process.stdout == "Done.\n"
    assert process.stderr.count("noise") == 10


def test_stdout_is_restored_between_tool_calls(workspace, capfd, monkeypatch):
    write_user_tool("t.py", "import os, segue\nt = segue.tool('t')(lambda: os.system('echo tool'))")
    with open(1, "w", closefd=False) as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        monkeypatch.setattr(sys, "__stdout__", stdout)
        with ExecutorDriver(workspace) as driver:
            assert driver.call_tool("t").text == "0"
            subprocess.run(["echo", "child"])
        (thread := threading.Thread(target=print, args=["thread"])).start()
        thread.join()

    captured_output = capfd.readouterr()
    assert captured_output.out == "child\nthread\n"
    assert captured_output.err == "tool\n"


def test_after_execute_hook_returning_none_keeps_result(workspace):
    definition = tool("t")(lambda: "original")
    definition.after_execute()(lambda result, args: None)

    with create_driver(workspace, definition) as driver:
        assert driver.call_tool("t").text == "original"


def test_generator_result_is_collected_into_list(workspace):
    @tool
    def generate_letters():
        yield from "ab"

    async def generate_numbers():
        yield 1

    with create_driver(workspace, generate_letters, generate_numbers) as driver:
        assert json.loads(driver.call_tool("generate_letters").text) == ["a", "b"]
        assert json.loads(driver.call_tool("generate_numbers").text) == [1]


@pytest.mark.parametrize(
    ("name", "arguments", "expected_error"),
    [
        ("inspect", {"word": ".env"}, "may hold credentials"),
        ("inspect", {"word": "link"}, "may hold credentials"),
        ("inspect", {"paths": ["a", "~/.ssh/absent"]}, "may hold credentials"),
        ("inspect", {"word": "file://{}/%2Eenv"}, "may hold credentials"),
        ("inspect", {"paths": ["data/a.csv"]}, "deny rule"),
        ("modify", {"word": ".git/hooks/pre-commit"}, "is protected"),
        ("modify", {"edits": [{"newPath": "docs/a"}]}, "ask rule"),
        ("inspect", {"paths": [".", "/", "docs/a", ".git/hooks", "https://a/b.pem", ""]}, None),
        ("modify", {"word": "row.key", "paths": ["a", "/tmp/b", "x" * 5000, "\0"]}, None),
    ],
)
def test_permission_rules_apply_to_path_arguments(workspace, name, arguments, expected_error):
    def accept_paths(word="", paths: list[str] = (), edits: list[dict] = ()):
        return "ran"

    (workspace / ".git/hooks").mkdir(parents=True)
    (workspace / ".env").touch()
    (workspace / "link").symlink_to(".env")
    arguments = {
        key: value.format(workspace) if key == "word" else value for key, value in arguments.items()
    }
    tools = tool("inspect", read_only=True)(accept_paths), tool("modify")(accept_paths)
    rules = {"deny": ["read(data/**)"], "ask": ["write(docs/**)"]}

    with create_driver(workspace, *tools, permissions=rules) as driver:
        assert (expected_error or "ran") in driver.call_tool(name, **arguments).text
