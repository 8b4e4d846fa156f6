"""Tests of the task benchmark's graders, sandbox, proxy and summary, without a model."""

import collections
import contextlib
import http.client
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tasks import Result, format_summary
from tasks_server import BenchmarkProxy, ForwardingHandler, Limits, Proxy, Recording
from tasks_suite import SPLITS, Workspace, load_tasks, normalize_content, verify_task

TASKS = [task for split in SPLITS for task in load_tasks(split)]

needs_programs = pytest.mark.skipif(
    not all(map(shutil.which, ("bwrap", "git", "node"))), reason="bwrap, git or node is missing"
)


def get_search_path():
    return os.pathsep.join([str(Path(sys.executable).resolve().parent), *os.get_exec_path()])


class EchoHandler(ForwardingHandler):
    """Streams a reply whose text is the request body."""

    def handle_completion(self, request):
        self.send_response(200)
        self.end_headers()
        for chunk in (
            {"choices": [{"delta": {"content": json.dumps(request)}}]},
            {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 5}},
        ):
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def post_prompt(port, prompt):
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 1, "seed": 9}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        response = connection.getresponse()
        response.read()
        return response.status


def test_the_splits_are_disjoint_and_balanced_by_kind():
    tuning_counts, held_out_counts = (
        collections.Counter(t.kind for t in load_tasks(split)) for split in SPLITS
    )

    assert tuning_counts == held_out_counts
    assert len({task.name for task in TASKS}) == len({task.prompt for task in TASKS}) == len(TASKS)


@pytest.mark.slow
@needs_programs
@pytest.mark.parametrize("index", range(len(TASKS)))
def test_grader_accepts_only_the_reference_solution(index):
    assert verify_task(TASKS[index], get_search_path()) == []


@needs_programs
def test_a_script_can_write_only_inside_its_workspace(tmp_path):
    workspace = Workspace(TASKS[0], tmp_path, get_search_path())

    process = workspace.run_script("touch created; test ! -w /var/tmp; test ! -w /")

    assert process.returncode == 0, process.stderr
    assert (workspace.project / "created").exists()


@pytest.mark.parametrize(
    ("path", "content", "reformatted_content", "modified_content"),
    [
        ("a.json", '{"a": true, "b": 2}', '{\n"b":2,"a":true}', '{"a": 1, "b": 2}'),
        ("a.toml", 'a = "x"', "a='x'\n", 'a = "x'),
        ("a.ini", "[s]\na = 1", "[s]\na=1\n", "a = 1"),
        ("a.py", "if a:\n    b\n", "if a: \n\n    b", "if a:\nb\n"),
    ],
)
def test_only_formatting_is_ignored_in_a_comparison(
    path, content, reformatted_content, modified_content
):
    assert normalize_content(path, content) == normalize_content(path, reformatted_content)
    assert normalize_content(path, content) != normalize_content(path, modified_content)


@pytest.mark.parametrize(
    ("second_prompt", "request_limit", "expected_stop_reason"),
    [("Again.", 1, "request_limit"), ("x" * 101, 2, "prompt_limit")],
)
def test_the_proxy_overrides_sampling_and_enforces_its_limits(
    second_prompt, request_limit, expected_stop_reason
):
    renderer = SimpleNamespace(render_prompt=lambda request: request["messages"][0]["content"])
    limits = Limits(requests=request_limit, output_tokens=7, prompt_characters=100)
    with (
        Proxy(EchoHandler, 0) as upstream_server,
        BenchmarkProxy(upstream_server.server_port, renderer, limits, 0.25) as proxy,
    ):
        recording = proxy.recording = Recording(seed=3)

        assert post_prompt(proxy.server_port, "Hello.") == 200
        assert post_prompt(proxy.server_port, second_prompt) == 400

    (exchange,) = recording.exchanges
    forwarded_request = json.loads(exchange.text)
    assert (
        forwarded_request["max_tokens"],
        forwarded_request["temperature"],
        forwarded_request["seed"],
    ) == (7, 0.25, 3)
    assert (exchange.input_tokens, exchange.output_tokens) == (11, 5)
    assert recording.stop_reason == expected_stop_reason


def test_summary_reports_totals_per_seed():
    results = [
        Result("pi", task, "fix", seed, is_solved, None, "exit_0", 2, 1000, 50, 1.0)
        for task, outcomes in {"a": (True, True), "b": (True, False)}.items()
        for seed, is_solved in enumerate(outcomes)
    ]

    assert format_summary(results).splitlines()[-1] == (
        "| pi | 2 | 1.5 (2 / 1) | 0.4 | 4.0 (4 / 4) | 2,000.0 (2,000 / 2,000) |"
    )
