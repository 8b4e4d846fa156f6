import base64
import os

import pytest

from segue.testing import Reply
from support.cli import create_image, run_prompts
from support.transcripts import (
    SAMPLE_BUILDERS,
    ClaudeTranscriptBuilder,
    CodexTranscriptBuilder,
    PiTranscriptBuilder,
    format_entries,
    import_entries,
    read_stored_entries,
)

pytestmark = pytest.mark.slow

TARGETS = ["anthropic", "openai", "google", "mistral", "deepseek:deepseek-chat", "ollama:m"]


def create_transcript(agent, cwd, prompt):
    builder = {
        "claude-code": ClaudeTranscriptBuilder,
        "codex": CodexTranscriptBuilder,
        "pi": PiTranscriptBuilder,
    }[agent](cwd)
    if agent == "claude-code":
        builder.add_user_message(prompt)
    else:
        builder.add_message("user", prompt)
    return builder


@pytest.mark.parametrize("agent", SAMPLE_BUILDERS)
def test_imported_session_resumes_on_every_provider(agent, fake, segue, home, workspace):
    source_path = SAMPLE_BUILDERS[agent](
        workspace, base64.b64encode(create_image()).decode()
    ).save_to_home(home)
    initial_state = source_path.read_bytes(), sorted(source_path.parent.iterdir())
    name = segue("import", "--from", agent).stdout.strip()
    for target in TARGETS:
        fake.script(Reply("Going on."))
        run_prompts(workspace, "And now?", resume=name, on=target, flags={"auto_save": False})
        assert any("ZEBRA" in result for result in fake.requests[-1].results)
    assert (source_path.read_bytes(), sorted(source_path.parent.iterdir())) == initial_state


@pytest.mark.parametrize("agent", SAMPLE_BUILDERS)
def test_import_defaults_to_latest_transcript_of_project(agent, segue, home, workspace):
    (workspace / ".git").mkdir()
    (workspace / "sub").mkdir()
    directories = {"Old": workspace, "New": workspace / "sub", "Lookalike": f"{workspace}-sub"}
    builders = {
        prompt: create_transcript(agent, directory, prompt)
        for prompt, directory in directories.items()
    }
    builders["Empty"] = type(builders["Old"])(workspace)
    for modified_time, builder in enumerate(builders.values(), 1):
        os.utime(path := builder.save_to_home(home), (modified_time, modified_time))
    os.mkfifo(path.with_name(path.name.replace(builder.id, "0" * 36)))

    rows = [line.split() for line in segue("import", "--list").stdout.splitlines()]
    expected = [(builders[prompt].id, agent, prompt) for prompt in ("New", "Old")]
    assert [(row[0], row[1], row[-1]) for row in rows] == expected
    assert format_entries(read_stored_entries(segue("import", "--from", agent).stdout)) == [
        "user: New"
    ]
    assert segue("list", "--json").json[0]["folder"] == str(workspace / "sub")
    prefix = builders["Lookalike"].id[:13].upper()
    assert format_entries(read_stored_entries(segue("import", "--from", agent, prefix).stdout)) == [
        "user: Lookalike"
    ]


def test_codex_listing_omits_superseded_and_subagent_rollouts(segue, home, workspace):
    base_rollout = create_transcript("codex", workspace, "One")
    rewound_rollout = CodexTranscriptBuilder(
        workspace, base_rollout, base_rollout.ordinal, is_rewind=True
    )
    base_rollout.add_message("assistant", "Taken back")
    subagent_rollout = CodexTranscriptBuilder(workspace, source={"subagent": "review"})
    subagent_rollout.add_message("user", "Review")
    for builder in (rewound_rollout, base_rollout, subagent_rollout):
        builder.save_to_home(home)
    assert len(segue("import", "--from", "codex", "--list").stdout.splitlines()) == 1
    assert format_entries(read_stored_entries(segue("import", "--from", "codex").stdout)) == [
        "user: One"
    ]


def test_repeated_import_returns_existing_session(segue, home, workspace):
    builder = create_transcript("claude-code", workspace, "One")
    session_id = segue("import", builder.save_to_home(home)).stdout

    result = segue("import", "--from", "claude-code")

    assert result.stdout == session_id
    assert "Already imported" in result.stderr


def test_import_of_extended_transcript_appends_to_session(segue, home, workspace):
    builder = create_transcript("claude-code", workspace, "One")
    session_id = segue("import", builder.save_to_home(home)).stdout
    builder.add_compaction("Summary")
    builder.add_user_message("Two")

    result = segue("import", path := builder.save_to_home(home))

    assert result.stdout == session_id
    assert "has new entries" in result.stderr
    assert read_stored_entries(session_id) == import_entries(path)


def test_import_creates_new_session_only_if_histories_diverge(fake, segue, home, workspace):
    builder = create_transcript("claude-code", workspace, "One")
    session_id = segue("import", path := builder.save_to_home(home)).stdout
    fake.script(Reply("From segue"))
    run_prompts(workspace, "Two", latest=True, on="anthropic")
    assert segue("import", path).stdout == session_id
    builder.add_reply("From Claude Code")

    result = segue("import", builder.save_to_home(home))

    assert "has diverged" in result.stderr
    assert format_entries(read_stored_entries(result.stdout))[-1] == "assistant: From Claude Code"
    assert format_entries(read_stored_entries(session_id))[-1] == "assistant: From segue"
    assert len(segue("list", "--json").json) == 2


def test_fork_is_imported_as_separate_session(segue, home, workspace):
    builder = create_transcript("claude-code", workspace, "One")
    original_path = builder.save_to_home(home)
    builder.id = builder.records[0]["sessionId"] = "fork"
    builder.add_reply("Two")
    assert (
        segue("import", builder.save_to_home(home)).stdout != segue("import", original_path).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([], "Missing source: pass FILE"),
        (["--from", "codex"], "codex has no session of"),
        (["--from", "pi", "../*"], "segue import --from pi --list"),
        (["empty.jsonl"], "contains no messages"),
        (["/dev/null"], "Claude Code, Codex or pi"),
    ],
)
def test_rejected_import_stores_no_session(arguments, expected_error, segue, workspace):
    PiTranscriptBuilder(workspace).write_transcript(workspace / "empty.jsonl")
    assert expected_error in segue("import", *arguments, status=2).stderr
    assert segue("list", "--all", "--json").json == []
