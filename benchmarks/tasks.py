"""Run coding agents on easy tasks with a small local model. README.md describes the method."""

import argparse
import dataclasses
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tasks_server
from agents import AgentDefinition, AgentEnvironment, load_agents
from process import enter_loopback_namespace
from tasks_server import BenchmarkProxy, Limits, Recording, get_message_text, render_tool_call
from tasks_suite import (
    DATA_DIRECTORY,
    MOUNT_POINT,
    SPLITS,
    Grader,
    Task,
    Workspace,
    load_tasks,
    verify_task,
)

# Seconds without a request in progress, after which a command is assumed never to exit.
IDLE_TIMEOUT = 180
REQUIRED_PROGRAMS = {"node": ["node"], "rg": ["rg"], "fd": ["fd", "fdfind"]}
# Not /tmp, which the sandbox replaces.
LINK_PARENT_DIRECTORY = "/var/tmp"


@dataclass(frozen=True)
class Job:
    agent: AgentDefinition
    task: Task
    seed: int


@dataclass(frozen=True)
class Result:
    agent: str
    task: str
    kind: str
    seed: int
    solved: bool
    failure: str | None
    stop_reason: str
    requests: int
    input_tokens: int
    output_tokens: int
    seconds: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_option = parser.add_argument
    add_option("--split", choices=SPLITS, default="tuning", help="which half of the tasks to run")
    add_option("--agents", default="segue,pi", help="comma-separated agent names")
    add_option("--tasks", help="comma-separated task names or kinds to select from the split")
    add_option("--segue", default="segue", help="path of the segue program")
    add_option("--path", type=Path, action="append", default=[], help="has pi, node, rg or fd")
    add_option("--repeats", type=int, default=1, help="runs per task, with consecutive seeds")
    add_option("--seed", type=int, default=1, help="sampling seed of the first repeat")
    add_option("--temperature", type=float, default=0.2, help="sampling temperature")
    add_option("--max-requests", type=int, default=Limits.requests, help="per task")
    add_option("--max-tokens", type=int, default=Limits.output_tokens, help="per reply")
    add_option("--workers", type=int, default=1, help="parallel runs, each with its own server")
    add_option("--threads", type=int, default=1, help="inference threads per server")
    add_option(
        "--servers",
        type=Path,
        default=tasks_server.SERVERS_DIRECTORY,
        help="output directory of scripts/local-servers",
    )
    add_option("--json", type=Path, default=Path("bench-results.json"), help="results file")
    add_option("--dump", type=Path, help="directory for one transcript per run")
    add_option("--self-check", action="store_true", help="verify the graders; run no agent")
    return parser.parse_args()


def find_program(names: Sequence[str], directories: Sequence[Path]) -> str:
    search_path = os.pathsep.join([*map(str, directories), *os.get_exec_path()])
    for name in names:
        if path := shutil.which(name, path=search_path):
            return os.path.abspath(path)
    sys.exit(f"{names[0]} was not found: install it, or pass its directory as --path")


def format_transcript(job: Job, recording: Recording, result: Result, agent_output: str) -> str:
    """Show each request's messages that the previous request lacked, and the model's reply."""
    sections = [json.dumps(dataclasses.asdict(result))]
    previous_messages, previous_tools = [], None
    for number, exchange in enumerate(recording.exchanges, 1):
        messages, tools = exchange.request["messages"], exchange.request.get("tools")
        if tools != previous_tools:
            sections.append("--- tools\n" + "\n".join(map(json.dumps, tools or ())))
        sections += [
            f"--- {message['role']}\n{get_message_text(message)}"
            for index, message in enumerate(messages)
            if message["role"] != "assistant" and [message] != previous_messages[index : index + 1]
        ]
        reply = "\n".join([exchange.text, *map(render_tool_call, exchange.tool_calls)]).strip()
        usage = f"{exchange.input_tokens} input tokens, {exchange.output_tokens} output tokens"
        sections.append(f"--- reply {number} ({usage})\n{reply}")
        previous_messages, previous_tools = messages, tools
    sections.append(f"--- output of {job.agent.name}\n{agent_output}")
    return "\n".join(sections)


def run_agent(argv: Sequence[str], env: dict[str, str], recording: Recording) -> tuple[str, str]:
    """Run `argv` until it exits or reaches a limit. Return the stop reason and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process:
            while process.poll() is None and not recording.stop_reason:
                idle_since = recording.idle_since
                if idle_since and time.monotonic() - idle_since > IDLE_TIMEOUT:
                    recording.stop_reason = "idle_timeout"
                time.sleep(0.05)
            process.kill()
        output.seek(0)
        return recording.stop_reason or f"exit_{process.returncode}", output.read()


def run_job(job: Job, proxy: BenchmarkProxy, link_directory: Path) -> tuple[Result, str]:
    """Return the result of `job` and its transcript."""
    start_time = time.monotonic()
    setup = AgentEnvironment(
        job.agent, link_directory, MOUNT_POINT, proxy.server_port, [link_directory]
    )
    grader = Grader(job.task, setup.env["PATH"])
    with tempfile.TemporaryDirectory() as root:
        workspace = Workspace(job.task, Path(root), setup.env["PATH"])
        workspace.write_files(workspace.root / "home", setup.expand_template(job.agent.files))
        recording = proxy.recording = Recording(job.seed)
        argv = workspace.confine_command(setup.build_argv(job.agent.ask, prompt=job.task.prompt))
        stop_reason, agent_output = run_agent(argv, setup.env, recording)
        exchanges = recording.exchanges
        if not exchanges:
            raise RuntimeError(f"{job.agent.name} sent no request ({stop_reason}):\n{agent_output}")
        failure = grader.find_failure(workspace, exchanges[-1].text)
    result = Result(
        agent=job.agent.name,
        task=job.task.name,
        kind=job.task.kind,
        seed=job.seed,
        solved=failure is None,
        failure=failure,
        stop_reason=stop_reason,
        requests=len(exchanges),
        input_tokens=sum(exchange.input_tokens for exchange in exchanges),
        output_tokens=sum(exchange.output_tokens for exchange in exchanges),
        seconds=round(time.monotonic() - start_time, 1),
    )
    return result, format_transcript(job, recording, result, agent_output)


def drain_queue(jobs: deque[Job]) -> Iterator[Job]:
    while True:
        try:
            yield jobs.popleft()
        except IndexError:
            return


def run_worker(
    jobs: deque[Job], results: list[Result], link_directory: Path, options: argparse.Namespace
) -> None:
    """Start one server and run `jobs` on it, recording each result as soon as it exists."""
    renderer = tasks_server.PromptRenderer(options.servers / "granite/chat_template.jinja")
    limits = Limits(options.max_requests, options.max_tokens)
    with (
        tempfile.TemporaryDirectory() as home,
        tasks_server.run_ollama(
            options.servers.resolve(),
            Path(home),
            tasks_server.PASS_THROUGH_TEMPLATE,
            options.threads,
            tasks_server.CONTEXT_WINDOW,
        ) as port,
        BenchmarkProxy(port, renderer, limits, options.temperature) as proxy,
    ):
        for job in drain_queue(jobs):
            result, transcript = run_job(job, proxy, link_directory)
            results.append(result)
            if options.dump:
                (options.dump / f"{result.agent}-{result.task}-{result.seed}.txt").write_text(
                    transcript
                )
            # Only the tuning split is named, so that progress reveals nothing of the other.
            label = result.task if options.split == "tuning" else f"run {len(results)}"
            print(
                f"{result.agent} {label} seed {result.seed}: "
                f"{'solved' if result.solved else 'FAILED'}, {result.requests} requests, "
                f"{result.input_tokens} input tokens, {result.stop_reason}, {result.seconds} s",
                file=sys.stderr,
            )


def format_summary(results: Sequence[Result]) -> str:
    """Return one table row per agent, with the totals of each seed and their mean."""
    rows = [
        "| agent | tasks | solved | standard error | requests | input tokens |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for agent in dict.fromkeys(result.agent for result in results):
        runs = [result for result in results if result.agent == agent]
        seeds, task_names = sorted({run.seed for run in runs}), {run.task for run in runs}
        cells = []
        for metric in ("solved", "requests", "input_tokens"):
            totals = [sum(getattr(run, metric) for run in runs if run.seed == s) for s in seeds]
            per_seed = " / ".join(f"{total:,}" for total in totals)
            cells.append(f"{statistics.mean(totals):,.1f} ({per_seed})" if seeds[1:] else per_seed)
        rates = [statistics.mean(r.solved for r in runs if r.task == name) for name in task_names]
        error = statistics.pstdev(rates) * math.sqrt(len(rates))
        cells.insert(1, f"{error:.1f}")
        rows.append(f"| {agent} | {len(task_names)} | {' | '.join(cells)} |")
    return "\n".join(rows)


def create_jobs(options: argparse.Namespace) -> deque[Job]:
    """Order the jobs so that consecutive prompts share a prefix, which the server caches."""
    # An agent may declare more tools in a Git repository.
    tasks = sorted(load_tasks(options.split), key=lambda task: "git init" in task.setup)
    if options.tasks:
        selectors = set(options.tasks.split(","))
        if unknown := selectors - {label for task in tasks for label in (task.name, task.kind)}:
            sys.exit(f"--tasks: no task or kind in {options.split} is named {min(unknown)}")
        tasks = [task for task in tasks if selectors & {task.name, task.kind}]
    definitions, agents = load_agents([DATA_DIRECTORY / "agents.toml"]), []
    for name in options.agents.split(","):
        if name not in definitions:
            sys.exit(f"--agents: expected {' or '.join(definitions)}, not {name}")
        program = options.segue if name == "segue" else definitions[name].program
        program = find_program([program], options.path)
        agents.append(dataclasses.replace(definitions[name], program=program))
    seeds = range(options.seed, options.seed + options.repeats)
    return deque(Job(agent, task, seed) for agent in agents for task in tasks for seed in seeds)


def run_benchmark(link_directory: Path, options: argparse.Namespace) -> None:
    if not (options.servers / f"{tasks_server.MODEL}.gguf").is_file():
        sys.exit(f"{options.servers} has no model: run scripts/local-servers")
    jobs, results = create_jobs(options), []
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
    with options.json.open("w") as json_file, ThreadPoolExecutor(options.workers) as pool:
        try:
            workers = [
                pool.submit(run_worker, jobs, results, link_directory, options)
                for _ in range(options.workers)
            ]
            for worker in workers:
                worker.result()
        finally:
            jobs.clear()
            report = {"options": vars(options), "runs": list(map(dataclasses.asdict, results))}
            json.dump(report, json_file, indent=1, default=str)
    print(format_summary(results))


def run_self_check(link_directory: Path) -> None:
    tasks = [task for split in SPLITS for task in load_tasks(split)]
    search_path = os.pathsep.join([str(link_directory), "/usr/bin", "/bin"])
    errors = [f"{t.name}: {error}" for t in tasks for error in verify_task(t, search_path)]
    if errors:
        sys.exit("\n".join(errors))
    print(f"The graders of {len(tasks)} tasks are correct.")


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=LINK_PARENT_DIRECTORY) as directory:
        link_directory = Path(directory)
        for name in ("python", "python3"):
            (link_directory / name).symlink_to(Path(sys.executable).resolve())
        for name, candidates in REQUIRED_PROGRAMS.items():
            if name == "node" or not options.self_check:
                (link_directory / name).symlink_to(find_program(candidates, options.path))
        if options.self_check:
            run_self_check(link_directory)
        elif os.geteuid() == 0:
            sys.exit("The agents run model-generated commands: run this as a non-root user")
        else:
            enter_loopback_namespace()
            run_benchmark(link_directory, options)


if __name__ == "__main__":
    main()
