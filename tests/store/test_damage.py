"""Tests that a damaged row fails no operation, is reported once and is preserved."""

import base64
import contextlib
import io
import json
import sqlite3
import tempfile
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from segue.core.entries import CompactionEntry, ContextEntry, MessageEntry, RewindEntry, SetupEntry
from segue.core.errors import StoreError
from segue.core.messages import ToolCall, ToolResult
from segue.core.traces import RequestTrace
from segue.formats import json_document, text
from segue.providers.handoff import build_handoff_report
from segue.store import archive, entry_writer, metrics, operations, search_index
from segue.store.deletion import delete_sessions
from segue.store.search import search_messages
from segue.store.sessions import SessionStore
from segue.testing import Call, Reply
from support.cli import run_prompts
from support.session_store import (
    add_session,
    append_entries,
    create_reply,
    create_two_turns,
    create_user_message,
    find_files_containing,
    open_home_store,
)
from support.tools import ScriptedFrontend
from support.wire import build_body, build_view, create_target

ENTRIES = [
    SetupEntry("Be brief."),
    ContextEntry("rules", "No tabs.", is_persistent=True),
    *create_two_turns(),  # seq 3 to 9
    create_user_message("Retracted prompt."),
    create_reply("Retracted reply."),
    RewindEntry(9),
    CompactionEntry(8, "The summary."),
    *create_two_turns(),  # seq 14 to 20
]
REWIND_SEQ, COMPACTION_SEQ = 12, 13
TARGET_NAMES = ("anthropic", "openai", "google", "mistral")
BAD_VALUES = (
    "''",
    "'{\"type\":'",
    "x'00ff80'",
    "CAST(x'7bff0a80' AS TEXT)",
    "-7",
    "1e300",
    "4000000000",
    "NULL",
)
BODY_DAMAGE_EXPRESSIONS = (
    *BAD_VALUES[:-1],
    "substr(body, 1, length(body) / 2)",
    "body || char(10) || ']'",
    "json_set(body, '$.type', 'future')",
    "json_set(body, '$.seq', 999)",
    "json_set(body, '$.time', 1e18)",
    "printf('%.5000c', '[')",
)


@contextlib.contextmanager
def open_store():
    """Yield a store with the sessions `victim` and `other`, and the list of its damage reports."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(SessionStore(directory)) as store,
    ):
        add_session(store, "victim", *ENTRIES)
        add_session(store, "other", create_user_message("An unrelated zebra."))
        reports = []
        store.on_damage = reports.append
        yield store, reports


def damage_entry(store, seq, expression="substr(body, 1, 20)"):
    """Set the body of entry `seq` to the SQL `expression` and return the resulting bytes."""
    where_clause = "WHERE session = 1 AND seq = ?"
    store.database.run_query(f"UPDATE entries SET body = {expression} {where_clause}", seq)
    return read_body(store, seq)


def read_body(store, seq):
    statement = "SELECT CAST(body AS BLOB) FROM entries WHERE session = 1 AND seq = ?"
    return store.database.run_query(statement, seq)[0][0]


def export_json(store, name):
    return "".join(json_document.render_json(store, store.find_session_by_name(name)))


def assert_calls_have_results(entries, target_name):
    destination, pending_call_ids = create_target(target_name), []
    for message in build_view(entries, destination).messages:
        assert [p.call_id for p in message.parts if isinstance(p, ToolResult)] == pending_call_ids
        pending_call_ids = [part.id for part in message.parts if isinstance(part, ToolCall)]
    assert pending_call_ids == []
    assert "Retracted" not in str(build_body(entries, destination))
    assert build_handoff_report(entries, destination, None, None).grade != "refused"


def run_every_operation(store):
    [name] = {info.name for info in store.list_recent_sessions(None)} - {"other"}
    assert [hit.session.name for hit in search_messages(store, "zebra")] == ["other"]
    assert search_messages(store, "typo")
    for target_name in TARGET_NAMES:
        assert_calls_have_results(
            store.read_live_entries(store.find_session_by_name(name)), target_name
        )
    assert "A typo." in "\n".join(
        text.render_lines(store, store.find_session_by_name(name), is_full=True)
    )
    forked_session = operations.fork_session(store, store.find_session_by_name(name), name="copy")
    assert_calls_have_results(store.read_live_entries(forked_session), "anthropic")
    exported_json = export_json(store, name)
    with contextlib.closing(SessionStore(None)) as other_store:
        json_document.import_session(
            other_store, io.StringIO(exported_json), project="/p", directory="/p", name="new"
        )
        assert (
            json.loads(export_json(other_store, "new"))["entries"]
            == json.loads(exported_json)["entries"]
        )
    archive.archive_sessions(store, [store.find_session_by_name(name)])
    assert export_json(store, name) == exported_json
    with contextlib.closing(store.open_session(store.find_session_by_name(name))) as session:
        assert operations.rewind_session(session) > 0
        session.append(create_user_message("Next."))
        assert_calls_have_results(session.entries, "anthropic")


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(1, len(ENTRIES)), st.sampled_from(BODY_DAMAGE_EXPRESSIONS), st.booleans())
def test_operations_tolerate_a_damaged_entry_body(seq, damage_expression, is_indexed):
    with open_store() as (store, reports):
        if is_indexed:
            search_index.update_index(store)
        damaged_bytes = damage_entry(store, seq, damage_expression)

        run_every_operation(store)

        assert [report.split(" is ")[0] for report in reports] == [
            f"Entry {seq} of session 'victim'"
        ]
        assert read_body(store, seq) == damaged_bytes
        copied_entry = json.loads(export_json(store, "copy"))["entries"][seq - 1]
        assert base64.b64decode(copied_entry["data"]) == damaged_bytes


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.integers(1, len(ENTRIES)),
    st.sampled_from(["DELETE FROM entries", "UPDATE entries SET seq = 'x'"])
    | st.sampled_from(BAD_VALUES[:-1]).map("UPDATE entries SET number = {}".format),
)
@example(5, "UPDATE entries SET seq = 15.5")
@example(3, "UPDATE entries SET number = 1e300")
@example(REWIND_SEQ, "DELETE FROM entries")
def test_operations_tolerate_a_missing_or_misnumbered_entry(seq, statement):
    with open_store() as (store, reports):
        store.database.run_query(f"{statement} WHERE session = 1 AND seq = ?", seq)

        if "number" in statement and 10 <= seq <= REWIND_SEQ:  # `show` then includes a rewound row
            assert_calls_have_results(
                store.read_live_entries(store.find_session_by_name("victim")), "anthropic"
            )
        else:
            run_every_operation(store)
        assert len(reports) == ("number" not in statement)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sampled_from(
        sorted({*entry_writer.COLUMNS, "indexed"} - {"id", "key", "archive", "parent"})
    ),
    st.sampled_from(BAD_VALUES[:-1]),
)
@example("name", "''")
def test_operations_tolerate_a_damaged_session_column(column, value):
    with open_store() as (store, reports):
        store.database.run_query(f"UPDATE sessions SET {column} = {value} WHERE id = 1")

        run_every_operation(store)

        assert len(reports) <= 1


@pytest.mark.parametrize(
    "assignment", ["origin = '{'", "last_seq = 15", "updated = 'x'", "title = CAST(x'ff' AS TEXT)"]
)
@pytest.mark.parametrize("is_archived", [False, True])
def test_damaged_session_record_is_recomputed_from_entries(assignment, is_archived):
    with open_store() as (store, reports):
        if is_archived:
            archive.archive_sessions(store, [store.find_session_by_name("victim")])
        expected = store.find_session_by_name("victim")
        store.database.run_query(f"UPDATE sessions SET {assignment} WHERE id = 1")

        assert store.find_latest_session("/project").name == "other"
        with contextlib.closing(
            store.open_session(store.find_session_by_name("victim"))
        ) as session:
            assert session.info == store.find_session_by_name("victim")
        assert json_document.get_session_metadata(
            session.info
        ) == json_document.get_session_metadata(expected)
        assert session.info.last_seq == len(ENTRIES)
        assert len(reports) == 1


def test_session_with_unsafe_key_is_excluded_from_list_and_search():
    with open_store() as (store, reports):
        store.database.run_query("UPDATE sessions SET key = '../x' WHERE id = 1")

        assert [info.name for info in store.list_recent_sessions(None)] == ["other"]
        assert len(search_messages(store, "zebra")) == 1
        assert len(reports) == 1
        with pytest.raises(StoreError, match="not stored by segue"):
            store.find_session_by_name("victim")


def test_damaged_compaction_falls_back_to_the_original_messages():
    with open_store() as (store, _):
        damage_entry(store, COMPACTION_SEQ)

        request = str(
            build_body(
                store.read_live_entries(store.find_session_by_name("victim")),
                create_target("anthropic"),
            )
        )

        assert request.count("Why does it fail?") == 2
        assert request.count("No tabs.") == 1


def test_damaged_message_retains_its_number_after_rewind():
    with open_store() as (store, _):
        damage_entry(store, 7)

        with contextlib.closing(
            store.open_session(store.find_session_by_name("victim"))
        ) as session:
            assert operations.rewind_session(session) == 2
            assert session.info.messages == 8


def test_deeply_nested_call_arguments_are_reported_as_damage():
    with open_store() as (store, reports):
        nested_json = "[" * 900 + "]" * 900
        damage_entry(store, 15, f"""replace(body, '"one.py"', '{nested_json}')""")

        run_every_operation(store)

        assert len(reports) == 1


def test_corrupt_database_page_loses_only_its_entries(tmp_path):
    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        add_session(
            store,
            "victim",
            *(create_user_message(f"marker{n:02} " + "x" * 3000) for n in range(20)),
        )
    content = bytearray((path := tmp_path / "segue.db").read_bytes())
    page_start = content.rindex(b"marker10") // 4096 * 4096
    content[page_start : page_start + 8] = b"\xff" * 8
    path.write_bytes(content)

    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        entries = store.read_live_entries(
            append_entries(store, "victim", create_user_message("Next."))
        )

        assert [entry.seq for entry in entries if not isinstance(entry, MessageEntry)] == [11]
        assert len(search_messages(store, "marker19")) == 1


def test_a_damaged_entry_that_was_archived_unescaped_is_skipped():
    with open_store() as (store, reports):
        archive.archive_sessions(store, [store.find_session_by_name("victim")])
        info = store.find_session_by_name("victim")
        path = f"{store.directory}/sessions.archive/{info.archive}"
        with zipfile.ZipFile(path) as file:
            lines = file.read(f"{info.key}.jsonl").splitlines()
        lines[13] = b"[14,6,not JSON]"
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(f"{info.key}.jsonl", b"\n".join(lines))

        assert (
            append_entries(store, "victim", create_user_message("Next.")).last_seq
            == len(ENTRIES) + 1
        )
        assert len(reports) == 1


INDEX_DAMAGE_STATEMENTS = [
    "UPDATE words_data SET block = x'ffffffffffffffffffff'",
    "UPDATE words_data SET block = substr(block, 1, 5) WHERE id > 10",
    "DELETE FROM words_data WHERE id > 10",
    "DELETE FROM words_data",
    "DELETE FROM words_docsize",
    "UPDATE words_config SET v = 99",
    "DROP TABLE words_data",
    "DROP TABLE words",
    "UPDATE facts SET value = CAST(x'ff' AS TEXT)",
    "UPDATE words_data SET block = zeroblob(length(block)) WHERE id > 10",
    "UPDATE words_data SET block = zeroblob(length(block)) WHERE id = 10",
]


@pytest.mark.parametrize("statement", INDEX_DAMAGE_STATEMENTS)
@pytest.mark.parametrize("should_delete_first", [False, True])
def test_a_damaged_search_index_is_rebuilt(tmp_path, statement, should_delete_first):
    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        add_session(store, "victim", create_user_message("A secret aardvark."))
        add_session(store, "other", create_user_message("An unrelated zebra."))
        search_index.update_index(store)
    with contextlib.closing(
        sqlite3.connect(tmp_path / "segue.db", isolation_level=None)
    ) as connection:
        connection.execute(statement)

    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        if not should_delete_first:
            assert len(search_messages(store, "aardvark")) == 1
        delete_sessions(store, [store.find_session_by_name("victim")])

        assert [hit.session.name for hit in search_messages(store, "zebra")] == ["other"]
        assert store.database.run_query("PRAGMA integrity_check") == [("ok",)]
        assert find_files_containing(tmp_path, "aardvark") == []


def test_deletion_removes_the_text_of_damaged_rows(tmp_path):
    with contextlib.closing(SessionStore(str(tmp_path))) as store:
        add_session(
            store,
            "victim",
            create_user_message("A secret aardvark."),
            create_user_message("A secret okapi."),
        )
        search_index.update_index(store)
        damage_entry(store, 2)
        store.database.run_query("UPDATE sessions SET origin = '{'")

        delete_sessions(store, [store.find_session_by_name("victim")])

        assert find_files_containing(tmp_path, "aardvark", "okapi") == []


@pytest.mark.parametrize("value", BAD_VALUES[:4])
def test_a_damaged_trace_or_deadline_is_ignored(value):
    with contextlib.closing(SessionStore(None)) as store:
        database = store.database
        for server in ("lost", "kept"):
            metrics.add_trace(
                database, RequestTrace(time=5, server=server, model="m", latency_ms=1)
            )
        database.run_query(f"UPDATE traces SET body = {value}, time = {value} WHERE id = 1")
        database.run_query(f"INSERT INTO deadlines VALUES ('limit', {value})")

        assert [trace.server for trace in metrics.get_recent_traces(database)] == ["kept"]
        assert metrics.get_deadline(database, "limit") is None


@pytest.mark.parametrize("target_name", TARGET_NAMES)
@pytest.mark.parametrize("damaged_part", ["tool_call", "tool_result"])
def test_session_with_a_damaged_tool_round_can_be_resumed(
    fake, workspace, target_name, damaged_part
):
    fake.script(Reply(calls=[Call("list_dir")], reasoning="Look."), *[Reply("Done.")] * 3)
    run_prompts(workspace, "List it.", on=target_name)
    with open_home_store() as store:
        store.database.run_query(
            "UPDATE entries SET body = substr(body, 1, 30) WHERE instr(body, ?)",
            f'"type":"{damaged_part}"',
        )
    frontend = ScriptedFrontend()

    for _ in range(2):
        assert run_prompts(workspace, "Go on.", latest=True, user=frontend).text == "Done."

    assert str(frontend.events).count("is skipped") == 1


@pytest.mark.slow
def test_cli_commands_tolerate_damaged_entries_and_checkpoints(fake, segue, workspace, home):
    write_reply = Reply(calls=[Call("write_file", {"path": "a", "content": "x"})])
    fake.script(write_reply, Reply("Written."), Reply("Yes."))
    segue("ask", "--id", "victim", "--yes", "Write it.")
    segue("ask", "--id", "other", "Anything?")
    with open_home_store() as store:
        store.database.run_query("UPDATE entries SET body = '{' WHERE instr(body, 'Written.')")
    with (
        contextlib.closing(sqlite3.connect(home / ".segue/undo/checkpoints.db")) as connection,
        connection,
    ):
        connection.execute("UPDATE changes SET change = 'junk'")

    show_result = segue("show", "victim")

    assert "is skipped" in show_result.stderr
    assert "cannot be read" in show_result.stdout
    assert "1 damaged record" in segue("handoff", "victim", "--on", "google").stdout
    assert "Write it." in segue("show", "victim", "--snapshots").stdout
    for export_format in ("markdown", "html"):
        assert segue("export", "victim", "--format", export_format).stderr == ""
    segue("delete", "other", "victim", "--yes")
