import pytest

from segue.providers.json_schema import make_schema_portable

RECURSIVE_SCHEMA = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}


@pytest.mark.parametrize(
    ("property_schema", "expected"),
    [
        ({"const": "a"}, {"type": "string", "enum": ["a"]}),
        ({"enum": [1, 2]}, {"type": "integer", "description": "(one of: [1, 2])"}),
        ({"type": ["string", "null"], "title": "T", "x-more": 1}, {"type": "string"}),
        ({"oneOf": [{"type": "null"}, {"type": "array"}]}, {"type": "array", "items": {}}),
        ({"type": "number", "minimum": 0}, {"type": "number", "description": "(minimum: 0)"}),
        (
            {"$ref": "#/$defs/node", "description": "Mine."},
            {
                "type": "object",
                "description": "Mine.",
                "properties": {"next": {"type": "object"}},
                "required": [],
            },
        ),
        (True, {}),
    ],
)
def test_property_schema_is_converted_to_portable_form(property_schema, expected):
    schema = {
        "type": "object",
        "properties": {"const": property_schema},
        "$defs": {"node": RECURSIVE_SCHEMA},
    }

    assert make_schema_portable(schema)["properties"] == {"const": expected}


def test_root_alternatives_are_merged_into_one_object():
    schema_a, schema_b, schema_c = (
        {"properties": {n: {"type": "string"}}, "required": [n]} for n in "abc"
    )

    schema = make_schema_portable({"allOf": [schema_a], "oneOf": [schema_b, schema_c]})

    assert schema.keys() == {"type", "properties", "required"}
    assert schema["type"] == "object"
    assert sorted(schema["properties"]) == ["a", "b", "c"]
    assert schema["required"] == ["a"]


EXPONENTIAL_DEFINITIONS = {
    str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 9} for n in range(9)
} | {"9": {}}


@pytest.mark.parametrize(
    ("schema", "expected_reason"),
    [
        ({"properties": {"a": {"$ref": "other.json#/a"}}}, "unresolvable"),
        (
            {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": EXPONENTIAL_DEFINITIONS},
            "exceeds 2000 nodes",
        ),
        ({"type": "array"}, "an object"),
        ({"properties": ["a"]}, "malformed"),
        ({"properties": {"$top": {}}}, "argument name"),
    ],
)
def test_nonportable_schema_raises_with_reason(schema, expected_reason):
    with pytest.raises(ValueError, match=expected_reason):
        make_schema_portable(schema)
