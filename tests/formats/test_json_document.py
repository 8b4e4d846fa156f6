import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segue.core import entries as log
from segue.core import messages as parts
from segue.core.errors import UsageError
from segue.core.handoff import Handoff, HandoffItem
from segue.formats.export import export_session
from segue.formats.json_document import import_session
from segue.formats.json_stream import JsonStreamReader
from segue.store.operations import rename_session
from segue.store.sessions import SessionStore
from support.session_store import (
    add_session,
    append_entries,
    create_reply,
    create_tool_call,
    create_two_turns,
    create_user_message,
    read_entry_bodies,
)

OPAQUE_DATA = {"z": "c2ln\n\u2028", "a": [2**70, 1e-7, 1.0, None, {"é": "\0"}]}
IMAGE = parts.ImagePart("image/png", "AAAA")
ALL_ENTRY_TYPES = [
    log.SetupEntry("system", (parts.ToolSpec("tool", "Does it.", {"type": "object"}),)),
    log.MessageEntry("user", (parts.TextPart("Look 😀"), IMAGE), steering=True),
    create_reply(
        parts.ReasoningPart("Hm.", OPAQUE_DATA),
        parts.ServerBlock(OPAQUE_DATA),
        parts.ToolCall("a", "tool", {}, "{oops", OPAQUE_DATA),
        usage=parts.Usage(1, 2),
        cost_usd=0,
    ),
    log.MessageEntry("tool", (parts.ToolResult("a", "tool", (IMAGE,), True),)),
    log.ContextEntry("mode", "Plan.", is_persistent=True),
    log.SwitchEntry(
        Handoff("a", "b", "exact", "ok", (HandoffItem("x", 1, "exact", ""),), (), (), 1, None, "")
    ),
    log.StaleReasoningEntry("openai"),
    log.CompactionEntry(
        3, "Summary.", (parts.TextPart("Look"),), (log.ContextEntry("mode", "Plan."),)
    ),
    log.ChargeEntry("summary", parts.Usage(3), 0.1),
    log.BindingEntry("codex", "native", "key"),
    log.RewindEntry(9),
    log.DamagedEntry(b"{\xff"),
]


def export_json(*entries):
    store = SessionStore(None)
    return "".join(
        export_session(store, add_session(store, "one", *entries, source="a fork"), "json")
    )


def import_json(store, text, **options):
    return import_session(
        store, io.StringIO(text), project="/here", directory="/here/src", **options
    )


def test_all_entry_types_round_trip_byte_for_byte():
    assert {type(entry) for entry in ALL_ENTRY_TYPES} == set(log.Entry.__args__)
    store, text = SessionStore(None), export_json(*ALL_ENTRY_TYPES)
    info, is_new = import_json(store, text)
    assert is_new
    assert info.messages == 2
    assert info.live_from == 3
    assert "".join(export_session(store, info, "json")) == text


def test_manual_documents_every_entry_type_and_field(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "session-format.md").read_text()
    tagged_types = [*log.Entry.__args__, *parts.Part.__args__]
    struct_types = [
        *tagged_types,
        parts.Usage,
        parts.ModelOrigin,
        parts.ToolSpec,
        Handoff,
        HandoffItem,
    ]
    names = {struct_type.__struct_config__.tag for struct_type in tagged_types} | set(
        json.loads(export_json(create_user_message("a")))
    )
    names |= {
        field for struct_type in struct_types for field in struct_type.__struct_encode_fields__
    }
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_reformatted_document_imports_identically():
    store, document = SessionStore(None), json.loads(export_json(*ALL_ENTRY_TYPES))
    reformatted_json = json.dumps(
        document | {"folder": "/etc", "project": "/"}, indent=4, sort_keys=True
    )
    info, _ = import_json(store, reformatted_json.replace("\n", "\r\n"))
    assert info.project == "/here"
    assert info.directory == "/here/src"
    assert json.loads("".join(export_session(store, info, "json"))) == document


def test_repeated_import_creates_duplicate_only_with_new_name():
    store, text = SessionStore(None), export_json(*create_two_turns())
    imported_session, _ = import_json(store, text)
    append_entries(
        store,
        rename_session(store, imported_session, "moved-on").name,
        create_user_message("More."),
    )
    assert import_json(store, text) == (store.find_session_by_name("moved-on"), False)
    assert [import_json(store, text, name="copy")[1] for _ in range(2)] == [True, False]
    assert len(store.list_recent_sessions(None)) == 2


def test_import_rejects_id_of_different_session():
    store = SessionStore(None)
    add_session(store, "one", create_user_message("Mine."))
    original_bodies = read_entry_bodies(store, "one")
    with pytest.raises(UsageError, match="--id"):
        import_json(store, export_json(create_user_message("Theirs.")))
    assert read_entry_bodies(store, "one") == original_bodies


VALID_DOCUMENT = export_json(
    *create_two_turns(), create_reply(create_tool_call("c", depth=0)), log.RewindEntry(7)
)
INVALID_DOCUMENTS = {
    "empty": ("", "expected '{'"),
    "array": ("[]", "expected '{'"),
    "other object": ("{}", "`format` and `version` are required"),
    "truncated": (VALID_DOCUMENT[:-40], "at character"),
    "trailing": (VALID_DOCUMENT + "{}", "expected the end"),
    "format": (VALID_DOCUMENT.replace("segue-session", "other"), "`format`"),
    "version": (VALID_DOCUMENT.replace('"version": 1', '"version": 2'), "upgrade"),
    "id": (VALID_DOCUMENT.replace('"id": "one"', '"id": "../up"'), "cannot be a session id"),
    "no entries": (VALID_DOCUMENT.replace('"entries"', '"other"'), "no messages"),
    "kind": (VALID_DOCUMENT.replace('"rewind"', '"other"'), "Entry 9 is not valid"),
    "order": (VALID_DOCUMENT.replace('"seq":3', '"seq":4'), "`seq` must be 3"),
    "time": (VALID_DOCUMENT.replace('"time":', '"time":1e300,"x":'), "`time`"),
    "created": (VALID_DOCUMENT.replace('"created":', '"created":1e300,"x":'), "created"),
    "rewind": (VALID_DOCUMENT.replace('"to":7', f'"to":{2**70}'), "`to`"),
    "cost": (VALID_DOCUMENT.replace('"cost_usd":0.25', '"cost_usd":-1'), "cost"),
    "not a number": (VALID_DOCUMENT.replace('"depth":0', '"depth":NaN'), "malformed"),
    "surrogate": (VALID_DOCUMENT.replace("A typo", "\\ud800"), "malformed"),
    "deep": (
        VALID_DOCUMENT.replace('"depth":0', f'"depth":{"[" * 200}{"]" * 200}'),
        "nesting limit",
    ),
    "deeper": (VALID_DOCUMENT.replace('"depth":0', f'"depth":{"[" * 10**6}'), "nested"),
    "fields": ("{" + '"a":0,' * 1000, "limit of 100 fields"),
}


@pytest.mark.parametrize("case_name", INVALID_DOCUMENTS)
def test_invalid_document_is_rejected_without_storing_rows(case_name):
    store, (text, expected_error) = SessionStore(None), INVALID_DOCUMENTS[case_name]
    with pytest.raises(UsageError, match=expected_error):
        import_json(store, text)
    assert store.select_sessions("") == store.database.run_query("SELECT * FROM entries") == []


@pytest.mark.slow
def test_large_session_is_imported_with_bounded_memory(tmp_path):
    (path := tmp_path / "long.json").write_text(
        export_json(*[create_user_message("word " * 1000)] * 2000)
    )
    tracemalloc.start()
    with path.open() as file:
        info, _ = import_session(SessionStore(None), file, project="/p", directory="/p")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert info.messages == 2000
    assert peak_bytes < path.stat().st_size / 4


def test_stream_reader_rejects_input_over_max_characters():
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        JsonStreamReader(io.StringIO(" " * 2**21), 2**20).read_value()


class SingleCharacterStream(io.StringIO):
    def read(self, size):
        return super().read(1)


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=6
)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(JSON_VALUES, max_size=4))
def test_stream_reader_accepts_any_chunk_boundary(items):
    stream = JsonStreamReader(SingleCharacterStream(json.dumps(items, indent=1)), 10**6)
    assert [json.loads(item) for item in stream.read_items()] == items
