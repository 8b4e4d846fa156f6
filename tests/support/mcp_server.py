"""A minimal MCP server that is independent of the SDK. Run as a script, it uses stdio."""

import json
import os
import signal
import subprocess
import sys
import time

PIXEL_PNG_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR4nGNgaPj/HwAEggJ/59habAAAAABJRU5E"
    "rkJggg=="
)
TEXT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOL_NAMES = ("echo", "reply", "pid", "env", "cwd", "hang", "die", "spawn")


def list_tools():
    default_tools = [
        {"name": name, "description": f"The {name} tool.", "inputSchema": TEXT_SCHEMA}
        | {"annotations": {"readOnlyHint": True}}
        for name in TOOL_NAMES
    ]
    if not os.path.exists(path := os.environ.get("MORE_TOOLS", "")):
        return default_tools
    with open(path) as file:
        return default_tools + json.load(file)


def call_tool(name, arguments):
    if name == "reply":
        return json.loads(arguments["text"])
    if name == "die":
        sys.exit("simulated crash")
    if name == "spawn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
        with open(arguments["text"], "w") as file:
            print(os.getpid(), daemon.pid, file=file)
        time.sleep(300)
    process_info = {
        "pid": os.getpid(),
        "env": dict(os.environ),
        "cwd": [os.getcwd(), *sys.argv[1:]],
    }
    return {
        "content": [{"type": "text", "text": json.dumps(process_info.get(name, [name, arguments]))}]
    }


def handle_message(message):
    """Return the response to `message`, or None for a notification or a call of `hang`."""
    method, params = message.get("method"), message.get("params") or {}
    if "id" not in message or params.get("name") == "hang":
        return None
    if method == "initialize":
        result = {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "test", "version": "1"},
        }
    elif method == "tools/list":
        is_first_page = not params.get("cursor")
        result = (
            {"tools": list_tools()[:3], "nextCursor": "2"}
            if is_first_page
            else {"tools": list_tools()[3:]}
        )
    elif method == "tools/call":
        result = call_tool(params["name"], params.get("arguments") or {})
    else:
        return {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "No."}}
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


if __name__ == "__main__":
    print('A banner.\n{"level": "info"}', flush=True)
    for line in sys.stdin:
        if log := os.environ.get("LOG"):
            with open(log, "a") as log_file:
                log_file.write(line)
        if reply := handle_message(json.loads(line)):
            print(json.dumps(reply), flush=True)
