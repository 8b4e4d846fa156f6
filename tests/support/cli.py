"""Helpers that run segue as a subprocess, or as an in-process agent with a scripted frontend."""

import asyncio
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from segue.agent.factory import AgentOptions, open_agent
from segue.core.messages import TextPart
from support.tools import ScriptedFrontend

SEGUE_EXECUTABLE = str(Path(sys.executable).with_name("segue"))
SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"

needs_shared = pytest.mark.skipif(not SHARED_DIRECTORY.is_dir(), reason="../shared is absent")


class CliResult(subprocess.CompletedProcess):
    @property
    def events(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def json(self):
        return json.loads(self.stdout)


def run_segue(*arguments, cwd, stdin="", env=None, status=0, timeout=120):
    """Run segue with `arguments`; assert the exit `status` and that no traceback is printed."""
    process = subprocess.run(
        [SEGUE_EXECUTABLE, *map(str, arguments)],
        cwd=cwd,
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert process.returncode in (status if isinstance(status, tuple) else (status,)), (
        process.stderr
    )
    assert "--debug" in arguments or "Traceback" not in process.stderr
    return CliResult(process.args, process.returncode, process.stdout, process.stderr)


def run_prompts(directory, *prompts, user=None, flags=None, **options):
    """Send `prompts` to an in-process agent in `directory` and return the last turn's result."""

    async def send_prompts():
        agent_options = AgentOptions(directory=str(directory), flags=flags or {}, **options)
        async with open_agent(agent_options, user or ScriptedFrontend()) as agent:
            for prompt in prompts:
                result = await agent.send([TextPart(prompt)] if isinstance(prompt, str) else prompt)
            return result

    return asyncio.run(send_prompts())


def create_image(width=8, height=8, image_format="png"):
    from PIL import Image

    Image.new("RGB", (width, height), "teal").save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()
