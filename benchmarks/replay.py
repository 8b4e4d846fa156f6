"""Count the input tokens that agents send while replaying upstream fixes. See README.md."""

import argparse
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import process
from agents import AgentEnvironment, load_agents
from mock_provider import MockProvider, Request, Script
from replay_calls import CALL_FACTORIES
from replay_fixes import (
    PYTHON_DEPENDENCY_DIRECTORY,
    Fix,
    download_fix,
    install_python_packages,
    load_fixes,
    stage_directory,
)
from replay_model import ReplayError, ScriptedModel
from replay_prompts import extract_segments
from wire import Json

_TOKENIZER_PACKAGE = "tokenizers==0.22.1"
_TOKENIZER_URL = "https://huggingface.co/ibm-granite/granite-4.0-350m/resolve/main/tokenizer.json"
_IGNORED_NAMES = (PYTHON_DEPENDENCY_DIRECTORY, "node_modules", "__pycache__", ".pytest_cache")
_SUBJECT, _BASELINE = "segue-anthropic", "pi"


def parse_options() -> argparse.Namespace:
    def parse_path(text: str) -> Path:
        return Path(text).absolute()

    fixes = load_fixes(Path(__file__).with_name("replay_fixes.toml"))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    peers = os.environ.get("SEGUE_BENCH_PEERS", "peers")
    add("--peers", type=parse_path, default=peers, help="one directory per peer")
    add("--path", type=parse_path, action="append", default=[], help="prepend to the agents' PATH")
    add("--cache", type=parse_path, default=".cache/replay", help="where downloads are kept")
    add("--agents", nargs="+", choices=CALL_FACTORIES, default=list(CALL_FACTORIES))
    add("--fixes", nargs="+", choices=fixes, default=list(fixes))
    add("--ranged-only", action="store_true", help="read only the needed lines, never a whole file")
    add("--download-only", action="store_true", help="fill the cache and exit")
    add("--timeout", type=float, default=300, help="seconds for one run")
    add("--json", type=Path, default="bench-results.json", help="where every run is written")
    add("--dump", type=Path, help="save the last request of each run in this directory")
    add("--no-namespace", action="store_true", help="run agents with this machine's network")
    options = parser.parse_args()
    options.fixes = [fixes[name] for name in options.fixes]
    return options


def load_token_counter(cache: Path) -> Callable[[str], int]:
    directory = cache / "tokenizer"
    if not directory.exists():
        with stage_directory(directory) as staged:
            install_python_packages(staged, "--no-deps", _TOKENIZER_PACKAGE)
            urllib.request.urlretrieve(_TOKENIZER_URL, staged / "tokenizer.json")
    sys.path.append(str(directory))
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    return functools.cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False)))


def create_project(setup: AgentEnvironment, fix: Fix, cache: Path) -> None:
    setup.create_home()
    shutil.copytree(fix.get_release_directory(cache, 0), setup.project)
    setup.commit_project()
    (setup.project / ".git/info/exclude").write_text("\n".join(_IGNORED_NAMES))
    shutil.copytree(fix.get_dependency_directory(cache), setup.project, dirs_exist_ok=True)
    setup.env["PYTHONPATH"] = os.pathsep.join([".", "src", PYTHON_DEPENDENCY_DIRECTORY])


def verify_project(setup: AgentEnvironment, expected_files: dict[str, str]) -> None:
    command = ["git", "status", "--porcelain"]
    status = subprocess.check_output(command, cwd=setup.project, env=setup.env, text=True)
    changed_paths = {line[3:] for line in status.splitlines()}
    if changed_paths != set(expected_files):
        raise ReplayError(f"changed {sorted(changed_paths)}, expected {sorted(expected_files)}")
    for path, text in expected_files.items():
        if (setup.project / path).read_bytes() != text.encode():
            raise ReplayError(f"{path} differs from the upstream fix")


def replay_fix(
    setup: AgentEnvironment, fix: Fix, options: argparse.Namespace
) -> tuple[list[Request], int]:
    """Return the requests of a verified run, and the number of extra reads."""
    agent = setup.agent
    create_project(setup, fix, options.cache)
    calls = CALL_FACTORIES[agent.name](setup.project)
    model = ScriptedModel(fix, options.cache, calls, ranged_only=options.ranged_only)
    # A request for a session title declares no tools, and is not counted.
    required_bytes = [f'"{tool["name"]}"'.encode() for tool in agent.tools.values()]
    script = Script(
        agent.protocol, agent.model, (), required_bytes, create_reply=model.create_reply
    )
    with MockProvider(script, setup.port) as mock:
        argv = setup.build_argv(agent.ask, prompt=fix.prompt)
        outcome = process.measure_command(argv, setup.env, setup.project, options.timeout)
    requests = [request for request in mock.requests if request.scripted]
    if options.dump and requests:
        options.dump.mkdir(parents=True, exist_ok=True)
        (options.dump / f"{agent.name}-{fix.name}.json").write_bytes(requests[-1].body)
    if model.error:
        raise model.error
    if outcome.status != 0 or not model.finished:
        raise ReplayError(f"stopped with status {outcome.status}: {outcome.stderr[-600:]}")
    verify_project(setup, model.get_expected_files())
    return requests, model.extra_read_count


def measure_requests(requests: Sequence[Request], count_tokens: Callable[[str], int]) -> Json:
    tokens_by_kind: Counter[str] = Counter()
    request_tokens = []
    for request in requests:
        counts = [(kind, count_tokens(text)) for kind, text in extract_segments(request.body)]
        request_tokens.append(sum(count for _, count in counts))
        for kind, count in counts:
            tokens_by_kind[kind] += count
    return {"request_tokens": request_tokens, "tokens_by_kind": tokens_by_kind}


def format_table(runs: Sequence[Json], fixes: Sequence[Fix], agents: Sequence[str]) -> str:
    """Return a Markdown table of input tokens. A cell that includes a failed run has no figure."""
    runs_by_key = {(run["fix"], run["agent"]): run for run in runs}

    def format_row(label: str, group: Sequence[Fix], request_slice: slice = slice(None)) -> str:
        cells, totals = [label], {}
        for agent in agents:
            selected = [runs_by_key[fix.name, agent] for fix in group]
            if any("error" in run for run in selected):
                cells.append("failed")
                continue
            totals[agent] = sum(sum(run["request_tokens"][request_slice]) for run in selected)
            extra_count = sum(run["extra_reads"] for run in selected)
            has_note = extra_count and request_slice.stop is None
            cells.append(f"{totals[agent]:,}" + (f" (+{extra_count})" if has_note else ""))
        has_ratio = _SUBJECT in totals and _BASELINE in totals
        cells.append(f"{totals[_SUBJECT] / totals[_BASELINE]:.2f}" if has_ratio else "")
        return f"| {' | '.join(cells)} |"

    lines = [f"| Input tokens (+ extra reads) | {' | '.join(agents)} | segue / pi |"]
    lines.append("| --- |" + " ---: |" * (len(agents) + 1))
    for label, held_out in (("Tuning set", False), ("Held-out set", True)):
        if group := [fix for fix in fixes if fix.held_out == held_out]:
            lines += [format_row(fix.name, [fix]) for fix in group]
            lines.append(format_row(f"**{label}**", group))
    lines.append(format_row("**All**", fixes))
    lines.append(format_row(f"First request of {fixes[0].name}", fixes[:1], slice(1)))
    return "\n".join(lines)


def main() -> int:
    options = parse_options()
    count_tokens = load_token_counter(options.cache)
    for fix in options.fixes:
        download_fix(fix, options.cache)
    if options.download_only:
        return 0
    if not options.no_namespace:
        process.require_loopback_namespace()
    process.adopt_orphans()
    agents = load_agents([Path(__file__).with_name("peers.toml")])
    runs: list[Json] = []
    for fix in options.fixes:
        for name in options.agents:
            run: Json = {"fix": fix.name, "agent": name}
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            with tempfile.TemporaryDirectory(prefix="replay-") as root:
                setup = AgentEnvironment(
                    agents[name], options.peers, Path(root), port, options.path
                )
                setup.require_program()
                try:
                    requests, run["extra_reads"] = replay_fix(setup, fix, options)
                    run |= measure_requests(requests, count_tokens)
                except ReplayError as error:
                    run["error"] = str(error)
            print(fix.name, name, run.get("error", "ok"), file=sys.stderr)
            runs.append(run)
            options.json.write_text(json.dumps(runs, indent=1) + "\n")
    print(format_table(runs, options.fixes, options.agents))
    return int(any("error" in run for run in runs))


if __name__ == "__main__":
    sys.exit(main())
