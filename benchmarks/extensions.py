"""Time the first request with five MCP servers, 50 YAML tools and 50 skills, and with none.

Usage: python benchmarks/extensions.py "$(scripts/mcp-servers)" [RUNS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from process import enter_loopback_namespace
from segue.testing import Call, FakeProvider, Reply

SEGUE = str(Path(sys.executable).with_name("segue"))
TOOL = """\
name: job.number{n}
description: Count the lines that match a pattern, for job {n}.
command: grep -c -- {{pattern}} {{file}} | tail -n {n}
args:
  - {{name: pattern, description: What to look for.}}
  - {{name: file, description: Where to look.}}
"""
SKILL = "---\nname: skill-{n}\ndescription: Use it for task {n} of this project.\n---\n{body}"


def add_extensions(project: Path) -> None:
    everything = {"command": "mcp-server-everything"}
    filesystem = {"command": "mcp-server-filesystem", "args": ["."]}
    servers = {f"server{n}": filesystem if n % 2 else everything for n in range(5)}
    files = {".mcp.json": json.dumps({"mcpServers": servers})}
    for n in range(50):
        files[f".agents/tools/job{n}.yaml"] = TOOL.format(n=n)
        files[f".agents/skills/skill-{n}/SKILL.md"] = SKILL.format(n=n, body="A step.\n" * 200)
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)


def main(programs: str, runs: int) -> None:
    enter_loopback_namespace()
    arrivals = []

    def respond(request):
        arrivals.append(time.perf_counter())
        return Reply("Done.")

    with tempfile.TemporaryDirectory() as scratch, FakeProvider(respond) as fake:
        projects = {name: Path(scratch, name).resolve() for name in ("none", "extended")}
        env = {"HOME": scratch, "PATH": f"{programs}:{os.defpath}"} | fake.environment("anthropic")

        def run_segue(project, *arguments):
            stream_options = {"stdin": subprocess.DEVNULL, "capture_output": True}
            subprocess.run([SEGUE, *arguments], cwd=project, env=env, check=True, **stream_options)

        def measure_first_request_ms(project):
            started = time.perf_counter()
            run_segue(project, "ask", "Hello.", "--on", "anthropic")
            return 1000 * (arrivals[-1] - started)

        for project in projects.values():
            project.mkdir()
        add_extensions(projects["extended"])
        run_segue(projects["extended"], "trust", "--yes")
        fake.script(Reply(calls=[Call("mcp_find")]))
        measure_first_request_ms(projects["extended"])
        result = fake.requests[-1].results[0]
        if not all(f"server{n}." in result for n in range(5)):
            sys.exit(f"Not every server was seen: {result}")

        times = {name: [] for name in projects}
        for _ in range(runs):
            for name, project in projects.items():
                times[name].append(measure_first_request_ms(project))
        for (name, samples), request in zip(times.items(), fake.requests[-2:], strict=True):
            figures = f"median {statistics.median(samples):6.1f} ms  best {min(samples):6.1f} ms"
            print(f"{name:<9} {figures}  {len(request.tools)} tools  {request.size:,} bytes")
        for name, aggregate in (("medians", statistics.median), ("bests", min)):
            print(f"ratio of {name}: {aggregate(times['extended']) / aggregate(times['none']):.2f}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 30)
