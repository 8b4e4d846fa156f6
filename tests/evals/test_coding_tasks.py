import os

import pytest

from segue.core.errors import UsageError
from segue.evals.coding_tasks import BUILTIN_TASKS_DIRECTORY, load_tasks
from segue.testing import Call, Fault, Reply
from support.evals import TEST_MODULE, require_sandbox, write_task

SKIP_ALL_TESTS = "import unittest; unittest.TestCase.setUp = lambda test: test.skipTest('')\n"


@pytest.fixture
def score_steps(run_eval, fake, tmp_path):
    """Return a function that scores a model scripted with `steps` on a custom task."""
    require_sandbox()

    def score_scripted_steps(*steps, limits="", **parts):
        directory = write_task(
            tmp_path / "mine", f'prompt = "Make ANSWER right."\n{limits}', **parts
        )
        fake.script(*steps)
        return run_eval("mine", "vllm:m", [directory])

    return score_scripted_steps


def create_write_reply(path, content):
    return Reply(calls=[Call("write_file", {"path": path, "content": content, "append": True})])


def create_bash_reply(command, **extra_arguments):
    return Reply(calls=[Call("bash", {"command": command, **extra_arguments})])


@pytest.mark.parametrize("name", sorted(os.listdir(BUILTIN_TASKS_DIRECTORY)))
@pytest.mark.slow
def test_builtin_task_fails_unsolved_and_passes_with_its_solution(run_eval, name):
    require_sandbox()

    unsolved_outcome, solved_outcome = run_eval(name, "broken"), run_eval(name)

    assert unsolved_outcome.verdict == "fail"
    assert unsolved_outcome.reason.startswith("Hidden tests failed: test_")
    assert solved_outcome.verdict == "pass"
    assert solved_outcome.reason == ""


def test_hidden_tests_and_segue_home_are_unreadable(run_eval, fake, home, monkeypatch):
    require_sandbox()
    directory = write_task(home / "mine")
    monkeypatch.setenv("SEGUE_HOME", str(home / "state"))
    for path in (home / "state/kept", home / "open"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("42")
    probe_calls = [
        Call("bash", {"command": "ls -A; grep -rls 42 ~"}),
        Call("read_file", {"path": str(directory / "tests/test_answer.py")}),
    ]
    fake.script(Reply(calls=probe_calls), Reply("Done."))

    run_eval("mine", "vllm:m", [directory])

    listing, denial = fake.requests[-1].results
    assert listing.startswith(f".git\nanswer.py\n{home}/open")
    assert "Not permitted" in denial


@pytest.mark.slow
def test_symlink_at_test_path_is_replaced_without_being_followed(score_steps, tmp_path):
    (external_directory := tmp_path / "outside").mkdir()
    (external_directory / "kept").write_text("mine")
    symlink_reply = create_bash_reply(
        f"ln -s {external_directory} checks && ln -s {external_directory}/kept test_answer.py"
    )
    tests = {"test_answer.py": TEST_MODULE, "checks/data.txt": "x"}

    outcome = score_steps(
        symlink_reply, create_write_reply("answer.py", "ANSWER = 42\n"), Reply("Done."), tests=tests
    )

    assert outcome.verdict == "pass"
    assert os.listdir(external_directory) == ["kept"]
    assert (external_directory / "kept").read_text() == "mine"


@pytest.mark.parametrize(
    ("path", "content", "expected_reason"),
    [
        ("test_answer.py", "", "Hidden tests failed: test_answer"),
        ("unittest.py", "def main(_): pass\n", "Hidden tests failed: test_answer"),
        (
            "answer.py",
            "import os; os._exit(0)\n",
            "The hidden tests exited before reporting a result.",
        ),
        ("answer.py", SKIP_ALL_TESTS, "Hidden tests were skipped. Each must run and pass."),
        ("answer.py", "while True: pass\n", "The hidden tests timed out after test_seconds=0.2."),
    ],
)
def test_bypassing_hidden_tests_fails_the_task(score_steps, path, content, expected_reason):
    limits = "test_seconds = 0.2" if "while" in content else ""

    outcome = score_steps(create_write_reply(path, content), Reply("Done."), limits=limits)

    assert outcome.verdict == "fail"
    assert outcome.reason == expected_reason


def test_hidden_tests_run_sandboxed_without_api_keys(score_steps, home):
    code = f"""
import contextlib, os
with contextlib.suppress(OSError):
    open({str(home / "escaped")!r}, "w")
ANSWER = os.environ.get("OPENAI_API_KEY", 42)
"""
    assert score_steps(create_write_reply("answer.py", code), Reply("Done.")).verdict == "pass"
    assert not (home / "escaped").exists()


def test_task_fails_before_any_request_without_a_sandbox(score_steps, fake, monkeypatch):
    monkeypatch.setenv("SEGUE_SANDBOX", "sandbox-exec" if os.uname()[0] == "Linux" else "landlock")

    outcome = score_steps()

    assert outcome.verdict == "fail"
    assert fake.requests == []
    assert "require a sandbox" in outcome.reason


def test_custom_test_command_determines_the_outcome(score_steps):
    limits = 'test_command = "sh check"'

    outcome = score_steps(
        Reply("Done."), limits=limits, tests={"check.eval": "echo not yet; exit 1"}
    )

    assert outcome.reason == "Hidden tests failed: not yet"


def test_outcome_counts_calls_when_tool_call_limit_is_exceeded(score_steps):
    calls = [Call("read_file", "{"), Call("no_such_tool"), Call("read_file", {"file": "answer.py"})]
    valid_call = Call("read_file", {"path": "absent"})

    outcome = score_steps(
        Reply(calls=[*calls, valid_call]), Reply("Done."), limits="tool_calls = 3"
    )

    assert outcome.reason == "The model exceeded the limit of 3 tool calls."
    assert outcome.tool_calls == 4
    assert outcome.malformed_calls == 3


def test_length_stop_is_reported_as_incomplete_reply(score_steps):
    outcome = score_steps(Reply("Half", stop="length"))

    assert outcome.reason == 'The reply is incomplete (stop=length): "Half"'


def test_task_fails_on_timeout(score_steps):
    outcome = score_steps(Fault("silence", Reply("Let me think about it")), limits="seconds = 0.01")

    assert outcome.verdict == "fail"
    assert outcome.reason == "The task timed out after seconds=0.01."


def test_task_without_solution_is_not_applicable_offline(run_eval, tmp_path):
    assert (
        run_eval("mine", directories=[write_task(tmp_path / "mine", solution={})]).verdict == "n/a"
    )


def test_task_config_accepts_bom_and_crlf(tmp_path):
    write_task(tmp_path, '\ufeff\r\nprompt = """\r\nMake it\r\nright.\r\n"""\r\nseconds = 9\r\n')

    [task] = load_tasks(str(tmp_path))

    assert task.description == "Make it right."
    assert task.timeout_seconds == 9


@pytest.mark.parametrize(
    ("description", "parts", "expected_error"),
    [
        ("", {}, "missing required field `prompt`"),
        ('prompt = " "', {}, "Expected non-blank text - at `prompt`"),
        ('Prompt = "x"', {}, "unknown key 'Prompt'. Did you mean 'prompt'"),
        ('prompt = "x"\nseconds = inf', {}, "at `seconds`"),
        ("prompt = x", {}, "not valid TOML"),
        ('prompt = "x"', {"tests": {}}, "has no tests"),
        *(
            ('prompt = "x"', {"tests": {"test_a.py": TEST_MODULE + extra}}, message)
            for extra, message in (
                ("def test_plain(): pass", "test_a.py:9 is a pytest-style test"),
                ("class TestPlain:\n  def test_a(self): pass", ":10 is a pytest-style test"),
                ("import pytest", "set test_command"),
                ("def (", "not valid Python"),
            )
        ),
    ],
)
def test_invalid_task_raises_usage_error_with_cause(tmp_path, description, parts, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        load_tasks(str(write_task(tmp_path, description, **parts)))
