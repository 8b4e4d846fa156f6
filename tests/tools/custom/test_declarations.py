"""Tests of the cache of parsed tool declarations."""

import json

from segue.tools.custom import declarations
from support.custom_tools import ExecutorDriver, write_user_tool


def test_cache_format_matches_cached_field_names():
    """If this fails, change `CACHE_FORMAT` together with the expected fields."""
    structs = (
        declarations.FileDeclarations,
        declarations.CommandDeclaration,
        declarations.Placeholder,
    )
    expected_fields = {
        b"declarations-2\0": [
            "commands servers diagnostics",
            "name description source shell words arguments read_only network reparsed_arguments"
            " option_like_arguments evaluates_arithmetic",
            "name format quoting is_nested",
        ]
    }

    fields = [" ".join(struct.__struct_fields__) for struct in structs]

    assert fields == expected_fields[declarations.CACHE_FORMAT]


def test_cache_entry_with_old_field_names_is_parsed_again(workspace, home):
    write_user_tool("t.yaml", "name: t\ncommand: printf %s '<{v}>'\nargs: [name: v]")
    with ExecutorDriver(workspace):
        (cache_path,) = home.glob(".segue/cache/tools/*.json")
    current_entry = json.loads(cache_path.read_text())
    cache_path.write_text(cache_path.read_text().replace('"quoting"', '"place"'))
    assert json.loads(cache_path.read_text()) != current_entry

    with ExecutorDriver(workspace) as driver:
        assert driver.call_tool("t", v="a  b").text == "<a  b>"
