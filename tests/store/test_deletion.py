import random

import pytest

from segue.store import search_index
from segue.store.deletion import delete_sessions
from segue.store.operations import fork_session
from segue.store.search import search_messages
from support.session_store import (
    add_session,
    append_entries,
    create_user_message,
    find_files_containing,
    open_home_store,
    read_entry_bodies,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_deletion_removes_text_from_all_files_while_a_reader_is_connected(home, seed):
    generator = random.Random(seed)
    # FTS5 prefix-compresses adjacent tokens, so the markers share no prefix.
    markers = {name: name * 6 for name in ("q", "x", "z", "j")}
    with open_home_store() as store, open_home_store() as reader_store:
        for name, marker in markers.items():
            add_session(store, name, create_user_message(f"Title{marker.upper()}"))
        for _ in range(80):
            name = generator.choice(list(markers))
            secret = f"common {generator.randbytes(6).hex()}{markers[name].upper()} "
            append_entries(
                store, name, create_user_message(secret * generator.choice([1, 10, 400]))
            )
            if generator.random() < 0.5:
                search_index.update_index(store)
        for name, marker in markers.items():
            assert find_files_containing(home, marker)
            remaining_count = (
                len(search_messages(store, "common", limit=None))
                - store.find_session_by_name(name).messages
                + 1
            )
            delete_sessions(store, [store.find_session_by_name(name)])
            assert find_files_containing(home, marker) == []
            assert len(search_messages(reader_store, "common", limit=None)) == remaining_count


def test_deleting_a_session_preserves_its_fork():
    with open_home_store() as store:
        fork_session(
            store, info := add_session(store, "one", create_user_message("apple")), name="two"
        )
        original_bodies = read_entry_bodies(store, "one")
        search_index.update_index(store)
        delete_sessions(store, [info])
        assert read_entry_bodies(store, "two") == original_bodies
        assert [hit.session.name for hit in search_messages(store, "apple")] == ["two"]
