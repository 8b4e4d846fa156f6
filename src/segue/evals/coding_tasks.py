"""Coding tasks: directories with a prompt, initial files and hidden tests. See docs/evals.md."""

import ast
import asyncio
import functools
import os
import re
import shutil
import sys
from typing import Annotated

import msgspec

from segue.config.loader import parse_config, read_config_file
from segue.config.settings import ConfigSection, PositiveInt
from segue.controller.tool_access import ToolAccess
from segue.core.errors import UsageError
from segue.core.text import replace_surrogates, suggest_closest_match, truncate_to_line
from segue.evals.checks import TaskFailedError, require_condition
from segue.evals.scripted_replies import create_read_call
from segue.evals.task import EvalRun, EvalTask
from segue.host.paths import is_within
from segue.testing import Call, Reply, Request

BUILTIN_TASKS_DIRECTORY = os.path.join(os.path.dirname(__file__), "tasks")

_TASK_FILE_SUFFIX = ".eval"  # Hides task files from the repository's linters and test runners.
_IGNORED_NAMES = (".git", "__pycache__", ".DS_Store")
_TOOLS = (
    "read_file", "write_file", "edit_file", "delete_file", "list_dir", "find_files",
    "search_files", "bash",
)  # fmt: skip
# The workspace is added to sys.path after importing unittest, so no task file can shadow it.
_UNITTEST_PROGRAM = "import os, sys, unittest; sys.path.insert(0, os.getcwd()); unittest.main(None)"

_NonBlankText = Annotated[str, msgspec.Meta(pattern=r"\S")]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
TaskFiles = dict[str, str]  # Maps a workspace-relative path to its source file.


class _TaskConfig(ConfigSection, frozen=True):
    prompt: _NonBlankText
    about: str = ""
    test_command: _NonBlankText | None = None
    seconds: _Seconds = 600
    test_seconds: _Seconds = 60
    tool_calls: PositiveInt = 50


def load_tasks(directory: str) -> list[EvalTask]:
    """Load the task in `directory`, or the task in each of its subdirectories."""
    path = os.path.realpath(os.path.expanduser(directory))
    if not os.path.isdir(path):
        raise UsageError(f"Task path {directory} is not a directory.")
    if os.path.exists(os.path.join(path, "task.toml")):
        return [_load_task(path)]
    names = sorted(
        name for name in os.listdir(path) if name[0] != "." and name not in _IGNORED_NAMES
    )
    subdirectories = [p for name in names if os.path.isdir(p := os.path.join(path, name))]
    if not subdirectories:
        raise UsageError(f"{directory} contains no task. A task is a directory with a task.toml.")
    return [_load_task(subdirectory) for subdirectory in subdirectories]


def _load_task(directory: str) -> EvalTask:
    config = _read_task_config(os.path.join(directory, "task.toml"))
    initial_files, tests, solution = (
        _collect_files(directory, name) for name in ("files", "tests", "solution")
    )
    if not (config.test_command or _list_test_modules(tests)):
        raise UsageError(
            f"Task {directory} has no tests. Add tests/test_NAME.py, or set test_command."
        )
    for name in () if config.test_command else _list_test_modules(tests):
        _check_test_file(tests[name])
    task_directory = os.path.realpath(directory)
    hidden_files = {os.path.realpath(path) for path in (*tests.values(), *solution.values())}
    linked_files = sorted(path for path in hidden_files if not is_within(path, task_directory))
    script = functools.partial(_reply_with_solution, config.prompt, initial_files, solution)
    return EvalTask(
        name=replace_surrogates(os.path.basename(directory)),
        description=truncate_to_line(config.about or config.prompt, 70),
        run=functools.partial(_run_coding_task, config, initial_files, tests),
        script=script if solution else None,
        timeout_seconds=config.seconds,
        max_tool_calls=config.tool_calls,
        directory=task_directory,
        hidden_paths=(task_directory, *linked_files),
    )


def _read_task_config(path: str) -> _TaskConfig:
    if not os.path.isfile(path):
        raise UsageError(f"{os.path.dirname(path)} has no task.toml. Add one, with a prompt.")
    table = parse_config(path, read_config_file(path))
    known_keys = list(_TaskConfig.__struct_fields__)
    for key in table:
        if key not in known_keys:
            raise UsageError(
                f"{path}: unknown key '{key}'. {suggest_closest_match(key, known_keys)}"
            )
    try:
        return msgspec.convert(table, _TaskConfig)
    except msgspec.ValidationError as error:
        message = str(error).replace(r"`str` matching regex '\\S'", "non-blank text")
        raise UsageError(f"{path}: {message.replace('$.', '')}.") from None


def _collect_files(directory: str, subdirectory: str) -> TaskFiles:
    # Match case-insensitively: the task may come from a case-insensitive file system.
    names = [name for name in sorted(os.listdir(directory)) if name.lower() == subdirectory]
    root, files = os.path.join(directory, names[-1] if names else subdirectory), {}
    for parent, directories, names in os.walk(root):
        directories[:] = [name for name in directories if name not in _IGNORED_NAMES]
        links = [name for name in directories if os.path.islink(os.path.join(parent, name))]
        for name in sorted({*names, *links}.difference(_IGNORED_NAMES)):
            path = os.path.join(parent, name)
            files[os.path.relpath(path, root).removesuffix(_TASK_FILE_SUFFIX)] = path
    return files


def _list_test_modules(tests: TaskFiles) -> list[str]:
    return [name for name in tests if re.fullmatch(r"test.*\.py", os.path.basename(name))]


def _check_test_file(path: str) -> None:
    """Reject pytest-style tests in `path`, which unittest would silently skip."""
    try:
        body = ast.parse(read_config_file(path)).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not valid Python: {error}.") from None
    classes = [node for node in body if isinstance(node, ast.ClassDef)]
    mixins = {ast.unparse(base) for node in classes for base in node.bases}
    plain_classes = [c for c in classes if not c.bases and c.name not in mixins]
    for node in (*body, *(member for plain_class in plain_classes for member in plain_class.body)):
        if re.search(r"(?m)^((async )?def test|(import|from) pytest\b)", ast.unparse(node)):
            raise UsageError(
                f"{path}:{node.lineno} is a pytest-style test, which unittest does not run. Use "
                'unittest.TestCase, or set test_command = "python -m pytest".'
            )


def _copy_files(files: TaskFiles, workspace: str) -> None:
    """Copy `files` into `workspace`, replacing existing paths so that no symlink is followed."""
    for name, source in files.items():
        path = workspace
        for component in name.split(os.sep):
            os.makedirs(path, exist_ok=True)
            path = os.path.join(path, component)
            if os.path.islink(path) or (os.path.lexists(path) and not os.path.isdir(path)):
                os.remove(path)
        if os.path.isdir(path):
            shutil.rmtree(path)
        shutil.copyfile(source, path, follow_symlinks=False)
        if not os.path.islink(path) and os.access(source, os.X_OK):
            os.chmod(path, 0o755)


async def _run_coding_task(
    config: _TaskConfig, initial_files: TaskFiles, tests: TaskFiles, eval_run: EvalRun
) -> None:
    await asyncio.to_thread(_copy_files, initial_files, eval_run.directory)
    async with eval_run.open_session(_TOOLS) as controller:
        no_sandbox_message = (
            "Hidden tests require a sandbox, and none is available. Run `segue doctor`."
        )
        require_condition(await controller.tools.has_sandbox(), no_sandbox_message)
        await eval_run.send_prompt(config.prompt)
    # The session is closed, so no process started by the model is still running.
    await asyncio.to_thread(_copy_files, tests, eval_run.directory)
    await _run_hidden_tests(config, tests, controller.tools)


async def _run_hidden_tests(config: _TaskConfig, tests: TaskFiles, tools: ToolAccess) -> None:
    command, timeout_seconds = config.test_command, config.test_seconds
    unittest_argv = [
        os.path.realpath(sys.executable),
        "-ISB",
        "-c",
        _UNITTEST_PROGRAM,
        *_list_test_modules(tests),
    ]
    argv = ["bash", "-c", "--", command] if command else unittest_argv
    result = await tools.run_sandboxed(argv, (os.path.realpath(sys.base_prefix),), timeout_seconds)
    require_condition(
        not result.has_timed_out,
        f"The hidden tests timed out after test_seconds={timeout_seconds:g}.",
    )
    output = result.output.strip()
    if result.exit_code:
        failed_tests = re.findall(r"(?m)^(?:FAIL|ERROR): (\w+)", output)
        detail = ", ".join(dict.fromkeys(failed_tests)) or output.rpartition("\n")[2]
        raise TaskFailedError(
            f"Hidden tests failed: {detail or 'exit status ' + str(result.exit_code)}"
        )
    if not command and re.search(r"(?m)^OK \(.*skipped", output):
        raise TaskFailedError("Hidden tests were skipped. Each must run and pass.")
    # Code under test can exit with status 0 before any assertion has run.
    is_complete = command or re.search(r"Ran [1-9]\d* tests? in .*\n\nOK", output)
    require_condition(is_complete, "The hidden tests exited before reporting a result.")


def _reply_with_solution(
    prompt: str, initial_files: TaskFiles, solution: TaskFiles, request: Request
) -> Reply:
    """Script a model that reads the files to be replaced, then writes the `solution` files."""
    if not any(prompt.strip() in text for text in request.texts):
        return Reply("I was given no task.")
    if not request.calls and (
        read_calls := [create_read_call(name) for name in solution if name in initial_files]
    ):
        return Reply(calls=read_calls)
    if any(call.name == "write_file" for call in request.calls):
        return Reply("Done.")
    calls = []
    for name, source in solution.items():
        with open(source, encoding="utf-8", errors="replace", newline="") as file:
            calls.append(Call("write_file", {"path": name, "content": file.read()}))
    return Reply(calls=calls)
