import pytest

from segue.core.entries import CompactionEntry, RewindEntry
from segue.core.messages import ReasoningPart
from segue.testing import Call, Reply
from support.cli import run_prompts
from support.session_store import (
    add_session,
    create_reply,
    create_two_turns,
    create_user_message,
    open_home_store,
)


def parse_session_ids(result):
    return [line.split()[0] for line in result.stdout.splitlines()[1:]]


@pytest.mark.slow
def test_list_shows_newest_project_sessions_from_subdirectory(segue, workspace):
    (workspace / ".git").mkdir()
    (workspace / "src").mkdir()
    with open_home_store() as store:
        for n in range(22):
            parent_session = add_session(
                store,
                f"s{n}",
                create_user_message("Hi\x1b[2J"),
                create_reply("Hello."),
                project=workspace,
            )
        add_session(
            store,
            "child",
            create_user_message("Look."),
            project=workspace,
            parent=parent_session.key,
        )
        add_session(store, "elsewhere", *create_two_turns())
    result = segue("list", cwd=workspace / "src")
    assert parse_session_ids(result) == [f"s{n}" for n in range(21, 1, -1)]
    assert "There are more" in result.stderr
    assert result.stdout.splitlines()[1].endswith("unknown  anthropic:claude-test  Hi\\x1b[2J")
    all_sessions = segue("list", "--all", "--limit", 0, "--json").json
    assert len(all_sessions) == 23
    assert {"id": "elsewhere", "messages": 5, "cost_usd": 0.75}.items() <= all_sessions[0].items()


def test_show_prints_subagent_session(segue):
    with open_home_store() as store:
        parent_session = add_session(store, "parent", *create_two_turns())
        add_session(store, "child", create_user_message("Look."), parent=parent_session.key)
    assert "Look." in segue("show", "child").stdout


@pytest.mark.slow
def test_show_numbers_live_messages_and_marks_compacted_ones(segue):
    later_entries = [
        create_user_message("Forget it."),
        RewindEntry(7),
        CompactionEntry(6, "The gist."),
        create_user_message("[9] user\x07"),
    ]
    with open_home_store() as store:
        add_session(
            store,
            "amber-heron",
            *create_two_turns(),
            *later_entries,
            create_reply(ReasoningPart("Pondering."), "Bye."),
        )
    brief_output, full_output = segue("show", "amb").stdout, segue("show", "amb", "--full").stdout
    headers = [line for line in brief_output.splitlines() if line.startswith("[")]
    assert [header[:3] for header in headers] == [f"[{n}]" for n in range(1, 8)]
    assert [header.endswith("compacted") for header in headers] == [True] * 3 + [False] * 4
    assert headers[1].startswith("[2] anthropic:claude-test")
    assert "Forget it." not in full_output
    assert "\x07" not in full_output
    for detail in ("Pondering.", "second line", "The gist."):
        assert detail not in brief_output
        assert detail in full_output
    document = segue("show", "amb", "--json").json
    assert document["format"] == "segue-session"
    assert document["version"] == 1
    assert len(document["entries"]) == 12


def test_snapshots_lists_checkpoint_of_each_turn(segue, fake, workspace):
    write_call = Call("write_file", {"path": "a.txt", "content": "a"})
    fake.script(Reply("Hello."), Reply(calls=[write_call]), Reply("Written."))
    run_prompts(workspace, "Hi.", "Write it.", flags={"yes": True}, on="anthropic")
    first_row, second_row = (
        line.split() for line in segue("show", "--snapshots").stdout.splitlines()[1:]
    )
    assert first_row[:2] + first_row[4:] == ["1", "1-2", "-", "Hi."]
    assert second_row[:2] + second_row[4:] == ["2", "3-5", "1", "file", "Write", "it."]


def test_search_prints_session_id_and_message_number(segue):
    with open_home_store() as store:
        add_session(store, "one", *create_two_turns(), create_user_message("Pass --dry-run first."))
    header, excerpt = segue("search", "--dry-run").stdout.splitlines()
    assert header.split()[:3] == ["one", "[6]", "user"]
    assert excerpt.strip() == "Pass --dry-run first."
    [hit] = segue("search", "typo", "--json").json
    assert hit["session"] == "one"
    assert hit["message"] == 3
    assert hit["excerpt"] == "A typo."
