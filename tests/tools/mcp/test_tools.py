"""Tests of the declaration, routing, permissions and results of MCP tools."""

import json
import re

import pytest

from segue.core.events import ToolStarted
from segue.testing import Call, Reply
from support.cli import run_prompts
from support.custom_tools import ExecutorDriver, write_user_tool
from support.mcp_server import PIXEL_PNG_BASE64, TEXT_SCHEMA

GATEWAY_TOOLS = ["mcp_find", "mcp_call"]


def cache_tool_lists(workspace):
    with ExecutorDriver(workspace) as driver:
        driver.call_tool("mcp_find")
    return driver


def test_uncached_server_is_callable_through_gateway_tools(workspace, declare_server):
    declare_server()

    with ExecutorDriver(workspace) as driver:
        assert driver.custom_tool_names == GATEWAY_TOOLS
        best_match, other_names = driver.call_tool("mcp_find", query="echo").text.splitlines()
        result = driver.call_tool("mcp_call", tool="srv.echo", arguments='{"text": "hi"}')

        assert json.loads(best_match)["arguments"]["properties"] == TEXT_SCHEMA["properties"]
        assert "srv.pid" in other_names
        assert result.name == "srv.echo"
        assert json.loads(result.text) == ["echo", {"text": "hi"}]
        assert driver.frontend.get_events(ToolStarted)[-1].name == "srv.echo"


def test_mcp_call_rejects_unknown_tool(workspace, declare_server):
    declare_server()

    with ExecutorDriver(workspace) as driver:
        assert "has no tool 'other'" in driver.call_tool("mcp_call", tool="srv.other").text


def test_mcp_call_rejects_malformed_arguments(workspace, declare_server):
    declare_server()

    with ExecutorDriver(workspace) as driver:
        assert "not JSON" in driver.call_tool("mcp_call", tool="srv.echo", arguments="{").text


def test_cached_tool_is_callable_by_declared_name(workspace, declare_server):
    declare_server()
    cache_tool_lists(workspace)

    with ExecutorDriver(workspace) as driver:
        assert json.loads(driver.call_tool(driver.get_spec("srv.echo").name).text) == ["echo", {}]


def test_begin_turn_caches_tool_list_in_background(workspace, declare_server, home):
    declare_server()

    with ExecutorDriver(workspace) as driver:

        async def begin_turn():
            driver.executor.begin_turn(1, "")

        driver.loop.run(begin_turn())
        driver.wait_until(lambda: len(list(home.glob(".segue/cache/tools/*.json"))) == 2)
    with ExecutorDriver(workspace) as driver:
        assert "srv.echo" in driver.custom_tool_names


def test_session_tool_list_is_stable_when_server_tools_change(workspace, declare_server, fake):
    declare_server()
    fake.script(Reply(calls=[Call("mcp_find")]), *[Reply("Done.")] * 4)
    run_prompts(workspace, "One.", on="anthropic")
    run_prompts(workspace, "Two.", latest=True)
    run_prompts(workspace, "New.", on="anthropic")
    declare_server(extra_tools=[{"name": "late", "inputSchema": TEXT_SCHEMA}])
    with ExecutorDriver(workspace) as driver:
        assert not driver.call_tool("srv.late").is_error
    run_prompts(workspace, "Again.", latest=True)

    initial_tools, _, resumed_tools, new_session_tools, resumed_new_session_tools = (
        request.tools for request in fake.requests
    )
    assert resumed_tools == initial_tools
    assert new_session_tools != initial_tools
    assert resumed_new_session_tools == new_session_tools


def test_oversized_schemas_are_not_declared(workspace, declare_server):
    declare_server(
        "big",
        extra_tools=[{"name": "verbose", "description": "x " * 9000, "inputSchema": TEXT_SCHEMA}],
    )
    declare_server("small")
    cache_tool_lists(workspace)

    with ExecutorDriver(workspace) as driver:
        assert {name.partition(".")[0] for name in driver.custom_tool_names} == {
            *GATEWAY_TOOLS,
            "small",
        }
        assert not driver.call_tool("mcp_call", tool="big.verbose").is_error


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google", "mistral"])
def test_nonportable_schemas_and_names_work_with_every_provider(
    workspace, declare_server, fake, provider
):
    nonportable_schema = {"type": "object", "$defs": {"k": {"const": "a"}}, "$schema": "x"}
    nonportable_schema["properties"] = {"k": {"$ref": "#/$defs/k", "default": "a"}}
    names = ["a.b", "a_b", "a/b", "n" * 70 + "1", "n" * 70 + "2"]
    unresolvable_schema = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
    extra_tools = [{"name": name, "inputSchema": nonportable_schema} for name in names]
    extra_tools += [
        {"name": "ref", "inputSchema": unresolvable_schema},
        {"name": "list", "inputSchema": {"type": "array"}},
    ]
    declare_server(extra_tools=extra_tools)
    notices = cache_tool_lists(workspace).notices

    def call_nonportable_tools(request):
        return Reply(calls=[Call(name) for name in request.tools if re.match("srv_(a_b|nn)", name)])

    fake.script(call_nonportable_tools, Reply("Done."))
    run_prompts(workspace, "Go.", on=provider, flags={"yes": True})

    results_text = " ".join(fake.requests[1].results)
    assert [results_text.count(name) for name in names] == [1] * 5
    assert [notice.partition(":")[0] for notice in notices] == [
        "Skipped the tool srv.ref",
        "Skipped the tool srv.list",
    ]


@pytest.mark.parametrize("defaults", [{"edit": False}, {"yes": False}])
def test_read_only_comes_from_config_not_server_annotations(workspace, declare_server, defaults):
    declare_server(read_only=["p*"])

    with ExecutorDriver(workspace, defaults=defaults) as driver:
        assert not driver.call_tool("mcp_call", tool="srv.pid").is_error
        assert "Not permitted" in driver.call_tool("mcp_call", tool="srv.echo").text


def test_mcp_call_enforces_rules_and_tool_selection(workspace, declare_server):
    declare_server()
    defaults = {"tools": ["srv.echo", "srv.pid"]}

    with ExecutorDriver(workspace, defaults=defaults, permissions={"deny": ["srv.pid"]}) as driver:
        assert "srv.env" not in driver.call_tool("mcp_find").text
        assert "forbids" in driver.call_tool("mcp_call", tool="srv.pid").text
        assert "no tool" in driver.call_tool("mcp_call", tool="srv.env").text
        assert not driver.call_tool("mcp_call", tool="srv.echo").is_error
    with ExecutorDriver(workspace, defaults={"tools": ["bash"]}) as driver:
        assert "no tool" in driver.call_tool("srv.echo").text


@pytest.fixture
def call_reply_tool(workspace, declare_server):
    """Return a function that makes the test server reply with `content` and `fields`."""
    declare_server()
    with ExecutorDriver(workspace, defaults={"tool_output_format": "yaml"}) as driver:
        yield lambda *content, **fields: driver.call_tool(
            "srv.reply", text=json.dumps({"content": content, **fields})
        )


def test_image_media_type_is_detected_from_content(call_reply_tool):
    block = {"type": "image", "data": PIXEL_PNG_BASE64, "mimeType": "image/jpeg"}

    (image,) = call_reply_tool(block).images

    assert image.media_type == "image/png"
    assert image.data == PIXEL_PNG_BASE64


def test_invalid_image_is_replaced_by_note(call_reply_tool):
    result = call_reply_tool({"type": "image", "data": "AAAA", "mimeType": "image/jpeg"})

    assert not result.images
    assert "cannot be shown" in result.text


def test_structured_content_is_appended_unless_it_duplicates_text(call_reply_tool):
    for text, structured_content, expected in (
        ('{"a": 1}', {"a": 1}, "a: 1"),
        ("One.", {"a": 1}, 'One.\n{"a":1}'),
        ("One.", {"result": "One."}, "One."),
        ("3", {"result": 3}, "3"),
    ):
        block = {"type": "text", "text": text}
        assert call_reply_tool(block, structuredContent=structured_content).text == expected


def test_embedded_text_resource_is_inlined(call_reply_tool):
    block = {"type": "resource", "resource": {"uri": "x://y", "text": "Inside."}}

    assert call_reply_tool(block).text == "[Resource x://y]\nInside."


def test_server_error_becomes_error_result(call_reply_tool):
    result = call_reply_tool({"type": "text", "text": "No."}, isError=True)

    assert result.text == "No."
    assert result.is_error


def test_cached_tools_need_no_parser_or_sdk_imports(workspace, declare_server, segue, fake):
    declare_server()
    write_user_tool("t.yaml", "name: t\ncommand: echo {x}\nargs: [name: x]")
    cache_tool_lists(workspace)
    fake.script(Reply("Done."))

    process = segue("ask", "Go.", "--on", "ollama", env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "segue.tools.mcp.tools" in imported_modules
    assert not imported_modules & {"yaml", "mcp", "tree_sitter", "docstring_parser"}
    assert "t" in fake.requests[0].tools
