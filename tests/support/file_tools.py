import asyncio

from segue.core.actions import SandboxGrant
from segue.tools.output import render_output


def prepare_call(tool, **arguments):
    """Return the action of `tool` for `arguments`, and a function that runs the call.

    The function bypasses the permission gate.
    """
    args = tool.parse_arguments(arguments)
    return tool.create_action(args), lambda: asyncio.run(tool.run(args, SandboxGrant()))


def call_tool(tool, **arguments):
    """Run `tool` with `arguments`, and return the result text for the model."""
    _, run_call = prepare_call(tool, **arguments)
    return render_output(run_call(), tool)


DUMMY_KEY = "sk-dummy-0123456789abcdefghij"
DUMMY_KEY_SETTINGS = {"servers": {"s": {"protocol": "chat", "credential_env": "DUMMY_KEY"}}}
