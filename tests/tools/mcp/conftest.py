import json
import sys

import pytest

from support import mcp_server
from support.custom_tools import write_text_file, write_user_tool


@pytest.fixture
def declare_server(tmp_path):
    """Return a function that declares the test server, with `extra_tools`, in a user tool file."""

    def declare_server(name="srv", extra_tools=(), env=None, args=(), **overrides):
        tools_path = write_text_file(tmp_path / f"{name}-tools.json", json.dumps(list(extra_tools)))
        server = {"type": "mcp.stdio", "command": sys.executable}
        server["args"] = ["-IS", mcp_server.__file__, *args]
        server["env"] = {"MORE_TOOLS": str(tools_path)} | (env or {})
        write_user_tool(f"{name}.yaml", json.dumps(server | overrides))

    return declare_server
