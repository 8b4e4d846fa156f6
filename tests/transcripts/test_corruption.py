import base64
import contextlib
import json
import random
import subprocess
import sys

import pytest

from segue.backends import history_formats
from segue.core.entries import get_active_entries
from segue.core.errors import UsageError
from segue.transcripts.discovery import detect_transcript
from segue.transcripts.jsonl_reader import MAX_LINE_BYTES
from support.cli import SEGUE_EXECUTABLE, create_image
from support.transcripts import (
    SAMPLE_BUILDERS,
    ClaudeTranscriptBuilder,
    format_entries,
    import_entries,
    read_stored_entries,
)

INVALID_VALUES = [
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "\0",
    "x",
    "\ud83d",
    [],
    {},
    [[]],
    [{}],
    {"type": {}},
    "0001-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59Z",
    json.loads("[" * 300 + "]" * 300),
]


def create_record_lines():
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_user_message("One")
    builder.add_reply("Two")
    builder.add_user_message("Three")
    return [json.dumps(record).encode() for record in builder.records]


@pytest.mark.slow
def test_unreadable_lines_are_skipped_and_counted(segue, workspace):
    first_line, second_line, third_line = create_record_lines()
    nested_line = b'{"a":' * 100_000 + b"1" + b"}" * 100_000
    oversized_line = b'{"a":"' + b"x" * MAX_LINE_BYTES + b'"}'
    lines = [
        first_line,
        b"\xff\xfe",
        b"[]",
        nested_line,
        oversized_line,
        second_line[:-9],
        third_line,
        b'{"type":"us',
    ]
    (workspace / "t.jsonl").write_bytes(b"\n".join(lines))
    result = segue("import", "t.jsonl")
    assert "Skipped 6 lines" in result.stderr
    assert format_entries(read_stored_entries(result.stdout)) == ["user: One", "user: Three"]


def test_bom_crlf_and_blank_lines_are_ignored(tmp_path):
    (clean_path := tmp_path / "a").write_bytes(b"\n".join(create_record_lines()))
    (crlf_path := tmp_path / "b").write_bytes(
        b"\xef\xbb\xbf" + b"\r\n\r\n".join(create_record_lines())
    )
    assert import_entries(crlf_path) == import_entries(clean_path)


def test_lone_surrogate_becomes_replacement_character(home):
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_user_message("Cut at \ud83d, whole \U0001f600")
    assert import_entries(builder.save_to_home(home))[0].text == "Cut at \ufffd, whole \U0001f600"


def test_file_with_too_many_invalid_lines_is_rejected(tmp_path):
    (path := tmp_path / "t").write_bytes(create_record_lines()[0] + b"\nx" * 10**7)
    with pytest.raises(UsageError, match="over 10,000 lines are not JSON objects"):
        import_entries(path)


def mutate_record(value, random_source):
    container, key = value, None
    while (
        isinstance(value, dict | list) and value and (key is None or random_source.random() < 0.75)
    ):
        container, key = (
            value,
            random_source.choice(list(value) if isinstance(value, dict) else range(len(value))),
        )
        value = container[key]
    if random_source.random() < 0.2:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(random_source.choice(INVALID_VALUES)))


@pytest.mark.parametrize("agent", SAMPLE_BUILDERS)
@pytest.mark.slow
def test_corrupt_transcript_is_rejected_or_yields_valid_history(agent, tmp_path):
    random_source, valid_count = random.Random(7), 0
    image_data = base64.b64encode(create_image()).decode()
    for _ in range(150):
        builder = SAMPLE_BUILDERS[agent]("/p", image_data)
        for _ in range(random_source.randint(1, 6)):
            mutate_record(random_source.choice(builder.records), random_source)
        if random_source.random() < 0.3:
            builder.records += random_source.sample(builder.records, 2)
            random_source.shuffle(builder.records)
        path = builder.write_transcript(tmp_path / "t.jsonl")
        if transcript := detect_transcript(str(path)):
            transcript.read_title()
            with contextlib.suppress(UsageError):
                valid_count += bool(
                    history_formats.to_claude_messages(
                        history_formats.project_history(get_active_entries(import_entries(path)))
                    )
                )
    assert valid_count > 90


def measure_import_memory(path, cwd):
    """Import `path` in a subprocess; return the subprocess's peak memory in MiB and stderr."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, SEGUE_EXECUTABLE, "import", path]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True)
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return int(result.stdout.split()[-1]) / units_per_mib, result.stderr


@pytest.mark.slow
def test_large_transcript_imports_in_constant_memory_with_progress(workspace):
    builder = ClaudeTranscriptBuilder("/p")
    builder.add_user_message("Go")
    small_peak_mib, small_stderr = measure_import_memory(
        builder.write_transcript(workspace / "small"), workspace
    )
    builder.id = "large"
    builder.records[0]["sessionId"] = builder.id
    for number in range(2000):
        builder.add_tool_call(str(number))
        builder.add_tool_result(str(number), "word " * 4000)
    large_peak_mib, large_stderr = measure_import_memory(
        builder.write_transcript(workspace / "large"), workspace
    )
    assert (workspace / "large").stat().st_size > 40e6
    assert large_peak_mib - small_peak_mib < 15
    assert "Reading" not in small_stderr
    assert "Reading: 50%" in large_stderr
    assert "Imported 2,001 messages" in large_stderr
