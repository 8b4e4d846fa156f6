"""Conversion of JSON Schemas to the subsets that providers accept.

Answers and tool arguments are still validated against the original schema.
"""

import re
from collections.abc import Callable
from typing import Any

from segue.core.messages import Json

_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties")
_STRUCTURAL_KEYWORDS = {
    "type", "description", "enum", "required", "anyOf", "$ref", "items", *_MAP_KEYWORDS,
}  # fmt: skip

_ANTHROPIC_KEYWORDS = _STRUCTURAL_KEYWORDS | {"const", "allOf", "additionalProperties"}
_GEMINI_KEYWORDS = _STRUCTURAL_KEYWORDS | {
    "additionalProperties", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "format",
}  # fmt: skip
_OPENAI_STRICT_KEYWORDS = _STRUCTURAL_KEYWORDS | {
    "$schema", "additionalProperties", "const", "title", "minimum", "maximum", "minItems",
    "maxItems",
}  # fmt: skip

_MAX_NODES = 2000
_MAX_DEPTH = 20
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_JSON_TYPES = (*_TYPE_NAMES.values(), "object", "array", "null")
# Each is rejected by at least one provider, so it is moved into `description`. Tools still validate
# their arguments.
_DESCRIBED_KEYWORDS = (
    "default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "minLength", "maxLength", "minItems", "maxItems",
)  # fmt: skip


def to_anthropic_schema(schema: Json) -> Json | None:
    """Convert `schema` to Anthropic's subset of JSON Schema.

    Return None if that subset, which forbids additional properties, cannot represent `schema`.
    """
    if schema.get("type") != "object" or any(key in schema for key in _LIST_KEYWORDS):
        return None
    if any(_is_open_map(node) or not _is_typed(node) for node in _collect_nodes(schema)):
        return None

    def restrict_object_node(node: Json) -> Json:
        closing_keywords = {"additionalProperties": False} if "properties" in node else {}
        return _filter_keywords(node, _ANTHROPIC_KEYWORDS) | closing_keywords

    return _transform_schema(schema, restrict_object_node)


def to_gemini_schema(schema: Json) -> Json:
    def adapt_node(node: Json) -> Json:
        if "$ref" in node:
            return {key: value for key, value in node.items() if key in ("$ref", "$defs")}
        return _filter_keywords(
            node | ({"enum": [node["const"]]} if "const" in node else {}), _GEMINI_KEYWORDS
        )

    return _transform_schema(schema, adapt_node)


def to_openai_format(schema: Json) -> Json | None:
    """Return the `json_schema` format for `schema`; `strict` is set if all nodes support it."""
    if schema.get("type") != "object":
        return None
    return {
        "name": "answer",
        "schema": schema,
        "strict": all(map(_is_strict, _collect_nodes(schema))),
    }


def _is_strict(node: Json) -> bool:
    if "$ref" in node:
        return len(node) == 1
    if _has_type(node, "object") and (
        node.get("additionalProperties") is not False
        or "properties" not in node
        or set(node.get("required", ())) != set(node["properties"])
    ):
        return False
    return _is_typed(node) and node.keys() <= _OPENAI_STRICT_KEYWORDS


def _is_typed(node: Json) -> bool:
    if _has_type(node, "array"):
        return "items" in node
    return any(key in node for key in ("type", "$ref", *_LIST_KEYWORDS))


def _is_open_map(node: Json) -> bool:
    return _has_type(node, "object") and (
        "properties" not in node
        or "patternProperties" in node
        or bool(node.get("additionalProperties"))
    )


def _has_type(node: Json, type_name: str) -> bool:
    declared_type = node.get("type")
    return declared_type == type_name or (
        isinstance(declared_type, list) and type_name in declared_type
    )


def _filter_keywords(node: Json, keywords: set[str]) -> Json:
    renamed_node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    return {key: value for key, value in renamed_node.items() if key in keywords}


def _transform_schema(node: Json, transform: Callable[[Json], Json]) -> Json:
    """Apply `transform` to `node` and its subschemas, bottom-up. Literal values are skipped."""
    if not isinstance(node, dict):  # true and false are schemas too
        return node
    node = dict(node)
    for key, value in node.items():
        if key in _MAP_KEYWORDS and isinstance(value, dict):
            node[key] = {
                name: _transform_schema(subschema, transform) for name, subschema in value.items()
            }
        elif key in _LIST_KEYWORDS and isinstance(value, list):
            node[key] = [_transform_schema(subschema, transform) for subschema in value]
        elif key in _SUBSCHEMA_KEYWORDS:
            node[key] = _transform_schema(value, transform)
    return transform(node)


def _collect_nodes(schema: Json) -> list[Json]:
    nodes: list[Json] = []

    def collect_node(node: Json) -> Json:
        nodes.append(node)
        return node

    _transform_schema(schema, collect_node)
    return nodes


def simplify_derived_schema(schema: Json, definitions: Json) -> Json:
    """Inline `definitions` into msgspec's `schema`, retaining only the portable keywords.

    Unlike `make_schema_portable`, this drops constraints and orders keys differently. The result is
    hashed into stored replies, so changing it invalidates their signed reasoning.
    """
    if "$ref" in schema:
        description = {key: schema[key] for key in ("description",) if key in schema}
        target = simplify_derived_schema(
            definitions[schema["$ref"].rpartition("/")[2]], definitions
        )
        target.pop("description", None)  # The class docstring is not written for the model.
        return target | description
    if "anyOf" in schema:  # Occurs only for `X | None`.
        schema = next(s for s in schema["anyOf"] if s.get("type") != "null") | {
            key: value for key, value in schema.items() if key != "anyOf"
        }
        return simplify_derived_schema(schema, definitions)
    simplified_schema = {
        key: schema[key] for key in ("type", "description", "enum", "required") if schema.get(key)
    }
    if "enum" in simplified_schema:
        simplified_schema["type"] = "string"
    if "items" in schema:
        simplified_schema["items"] = simplify_derived_schema(schema["items"], definitions)
    if "properties" in schema:
        simplified_schema["properties"] = {
            n: simplify_derived_schema(s, definitions) for n, s in schema["properties"].items()
        }
    return simplified_schema


def make_schema_portable(schema: object) -> Json:
    """Return `schema` in the portable subset, or raise `ValueError` if it cannot be converted."""
    try:
        root = _SchemaRewriter(schema).rewrite_node(schema, ("#",), 0)
    except (TypeError, AttributeError, LookupError):
        raise ValueError(
            "the schema is malformed: a keyword has a value of the wrong type"
        ) from None
    properties: Json = root.get("properties", {})
    for alternative in root.pop("anyOf", ()):  # No provider accepts `anyOf` at the root.
        properties = alternative.get("properties", {}) | properties
    if root.get("type", "object") != "object":
        raise ValueError(f"the schema must describe an object, not {root['type']!r}")
    if invalid_names := [
        name for name in properties if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)
    ]:
        raise ValueError(
            f"the argument name {invalid_names[0]!r} is invalid; providers require "
            "1 to 64 letters, digits, '_', '.' or '-'"
        )
    root.pop("description", None)
    root.pop("enum", None)
    return root | {"type": "object", "properties": properties}


class _SchemaRewriter:
    def __init__(self, root: object) -> None:
        self._root, self._remaining_nodes = root, _MAX_NODES

    def rewrite_node(self, node: Any, active_references: tuple[str, ...], depth: int) -> Json:
        """Return `node` in portable form. `active_references` are the `$ref`s being inlined."""
        self._remaining_nodes -= 1
        if self._remaining_nodes < 0 or depth > _MAX_DEPTH:
            raise ValueError(
                f"the inlined schema exceeds {_MAX_NODES} nodes or a depth of {_MAX_DEPTH}"
            )
        if isinstance(node, bool):
            return {}

        def rewrite_child(schema: Any) -> Json:
            return self.rewrite_node(schema, active_references, depth + 1)

        parts = [rewrite_child(part) for part in node.get("allOf", ())]
        if reference := node.get("$ref"):
            target = self._resolve_reference(reference)
            if reference in active_references:  # End the recursion by keeping only the type.
                target = {"type": target.get("type", "object")}
            parts.append(self.rewrite_node(target, (*active_references, reference), depth + 1))
        keywords = _extract_scalar_keywords(node)
        if alternatives := [
            rewrite_child(alternative)
            for alternative in node.get("anyOf") or node.get("oneOf") or ()
        ]:
            alternatives = [
                alternative for alternative in alternatives if alternative.get("type") != "null"
            ] or alternatives
            parts.append(alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives})
        if "properties" in node:
            keywords["properties"] = {
                name: rewrite_child(s) for name, s in node["properties"].items()
            }
        if isinstance(node.get("additionalProperties"), dict):
            keywords["additionalProperties"] = rewrite_child(node["additionalProperties"])
        if items := node.get("prefixItems") or node.get("items"):
            keywords["items"] = rewrite_child(
                {"anyOf": items} if isinstance(items, list) else items
            )
        return _add_implied_keywords(_merge_schemas([*parts, keywords]))

    def _resolve_reference(self, reference: str) -> Any:
        from urllib.parse import unquote  # deferred: slow to import, and rarely needed

        node: Any = self._root
        try:
            start, *tokens = unquote(reference).split("/")
            if start != "#":
                raise LookupError
            for token in tokens:
                token = token.replace("~1", "/").replace("~0", "~")
                node = node[int(token) if isinstance(node, list) else token]
        except (LookupError, ValueError):
            raise ValueError(f"the schema has an unresolvable $ref: {reference}") from None
        return node


def _extract_scalar_keywords(node: Json) -> Json:
    keywords: Json = {}
    notes = [f"{key}: {node[key]!r}" for key in _DESCRIBED_KEYWORDS if node.get(key) is not None]
    values = [
        v for v in ([node["const"]] if "const" in node else node.get("enum", ())) if v is not None
    ]
    declared_type = node.get("type") or [_TYPE_NAMES.get(type(value)) for value in values]
    declared_types = [declared_type] if isinstance(declared_type, str) else declared_type
    type_names = [type_name for type_name in _JSON_TYPES if type_name in declared_types]
    type_names = [type_name for type_name in type_names if type_name != "null"] or type_names
    if type_names:
        keywords["type"] = type_names[0] if len(type_names) == 1 else type_names
    if values and all(isinstance(value, str) for value in values):
        keywords["enum"] = values
    elif values:
        notes.append(f"one of: {values!r}")
    if isinstance(node.get("required"), list):
        keywords["required"] = list(map(str, node["required"]))
    description_parts = [
        str(node.get("description") or ""),
        f"({'; '.join(notes)})" if notes else "",
    ]
    if description := " ".join(description_parts).strip():
        keywords["description"] = description
    return keywords


def _merge_schemas(parts: list[Json]) -> Json:
    merged_schema: Json = {}
    for part in parts:
        combined_keywords = {
            "properties": merged_schema.get("properties", {}) | part.get("properties", {}),
            "required": list(
                dict.fromkeys(merged_schema.get("required", []) + part.get("required", []))
            ),
        }
        merged_schema |= part | {
            key: value for key, value in combined_keywords.items() if key in part
        }
    return merged_schema


def _add_implied_keywords(node: Json) -> Json:
    if "properties" in node:
        node.setdefault("type", "object")
        node["required"] = [name for name in node.get("required", ()) if name in node["properties"]]
    if "array" in node.get("type", ()):
        node.setdefault("items", {})
    return node
