"""Validates fields, names and JSON schemas for all protocols."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from segue.testing.dialects import OPENAI_DIALECTS
from segue.testing.errors import FakeApiError, reject_unless
from segue.testing.script import Json, Request

TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)} | {"null": type(None)}
NON_NULL_TYPES = (str, int, float, bool, list, dict)
PYDANTIC_MESSAGES = {
    "missing": "{path}: Field required",
    "extra_forbidden": "{path}: Extra inputs are not permitted",
    "type_error": "{path}: Input should be a valid {expected}",
}
FIELD_ERROR_MESSAGES = {
    "anthropic": PYDANTIC_MESSAGES,
    "mistral": PYDANTIC_MESSAGES,
    "google": {
        "missing": "* GenerateContentRequest.{path}: required field is not specified",
        "extra_forbidden": 'Invalid JSON payload received. Unknown name "{name}" at '
        "'{where}': Cannot find field.",
        "type_error": "Invalid value at '{path}': expected {expected}",
    },
    "groq": {
        "missing": "'{where}' : property '{name}' is missing",
        "extra_forbidden": "'{where}' : property '{name}' is unsupported",
        "type_error": "'{path}' : value must be a {expected}",
    },
    "openai": {
        "missing": "Missing required parameter: '{path}'.",
        "extra_forbidden": "Unknown parameter: '{path}'.",
        "type_error": "Invalid type for '{path}': expected {expected}.",
    },
}
STRICT_FIELD_DIALECTS = ("anthropic", "google", "mistral", "groq", *OPENAI_DIALECTS)

BOUND_KEYWORDS = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength maxItems"
)
ANTHROPIC_UNSUPPORTED_KEYWORDS = f"oneOf {BOUND_KEYWORDS}"
OPENAI_UNSUPPORTED_KEYWORDS = (
    "oneOf default minLength maxLength uniqueItems patternProperties propertyNames contains"
)
GEMINI_UNSUPPORTED_KEYWORDS = (
    "const $schema examples discriminator exclusiveMinimum exclusiveMaximum"
)
OPENAPI_UNSUPPORTED_KEYWORDS = (
    f"$ref $defs oneOf additionalProperties {GEMINI_UNSUPPORTED_KEYWORDS}"
)


@functools.cache
def _parse_field_spec(field_spec: str) -> tuple[dict[str, tuple[type, ...]], list[str]]:
    types, required_names = {}, []
    for declaration in field_spec.split():
        name, _, type_names = declaration.partition(":")
        if not name.endswith("?"):
            required_names.append(name)
        declared_types = tuple(TYPES[type_name] for type_name in type_names.split("|") if type_name)
        types[name.rstrip("?")] = declared_types or NON_NULL_TYPES
    return types, required_names


def check_fields(request: Request, value: Any, field_path: str, field_spec: str) -> None:
    """Validate the object `value` against a `field_spec` such as `role:str content:str|list name?`.

    `?` marks an optional field. A field without a type accepts any value except null. The
    `STRICT_FIELD_DIALECTS` reject unlisted fields, unless `field_spec` contains `*?`.
    """
    if not isinstance(value, dict):
        raise _create_field_error(request, "type_error", "", field_path, (dict,))
    types, required_names = _parse_field_spec(field_spec)
    for name, item in value.items():
        if name not in types and "*" not in types and request.dialect in STRICT_FIELD_DIALECTS:
            raise _create_field_error(request, "extra_forbidden", field_path, name)
        expected_types = types.get(name, NON_NULL_TYPES)
        if type(item) not in expected_types:
            raise _create_field_error(request, "type_error", field_path, name, expected_types)
    for name in required_names:
        if name not in value:
            raise _create_field_error(request, "missing", field_path, name)


def _create_field_error(
    request: Request, error_type: str, field_path: str, name: str, types: tuple[type, ...] = ()
) -> FakeApiError:
    path = f"{field_path}.{name}".lstrip(".")
    expected_description = (
        "value, not null" if types is NON_NULL_TYPES else " or ".join(t.__name__ for t in types)
    )
    template = FIELD_ERROR_MESSAGES.get(request.dialect, FIELD_ERROR_MESSAGES["openai"])[error_type]
    message = template.format(
        path=path, where=field_path or "body", name=name, expected=expected_description
    )
    if request.dialect != "mistral":
        return FakeApiError(message, param=path)
    location = ["body", *re.findall(r"[^.\[\]]+", path)]
    detail = {"type": error_type, "loc": location, "msg": message.rpartition(": ")[2]}
    return FakeApiError(f"{message} ({error_type})", 422, detail=[detail])


def check_pattern(value: str, field_path: str, max_length: int = 64) -> None:
    """Validate `value` against OpenAI's pattern for tool names and item ids."""
    check_length(value, field_path, max_length)
    reject_unless(
        re.fullmatch(r"[a-zA-Z0-9_-]+", value),
        f"Invalid '{field_path}': string does not match pattern. "
        "Expected a string that matches the pattern '^[a-zA-Z0-9_-]+$'.",
        code="invalid_value",
        param=field_path,
    )


def check_length(value: str, field_path: str, max_length: int) -> None:
    reject_unless(
        len(value) <= max_length,
        f"Invalid '{field_path}': string too long. Expected a string with maximum length "
        f"{max_length}, but got a string with length {len(value)} instead.",
        code="string_above_max_length",
        param=field_path,
    )


def walk_subschemas(schema: Any) -> Iterator[Json]:
    """Yield `schema` and its nested schemas. Property names are not treated as keywords."""
    if isinstance(schema, list):
        for member in schema:
            yield from walk_subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs", "definitions"):
            yield from walk_subschemas(list(schema.get(key, {}).values()))
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"):
            yield from walk_subschemas(schema.get(key))


def _find_keyword(node: Json, keywords: str) -> str | None:
    return next((keyword for keyword in keywords.split() if keyword in node), None)


def _has_type(node: Json, type_name: str) -> bool:
    declared_type = node.get("type")
    return type_name in (declared_type if isinstance(declared_type, list) else [declared_type])


def check_anthropic_schema(schema: Json, field_path: str) -> None:
    for node in walk_subschemas(schema):
        keyword = _find_keyword(node, ANTHROPIC_UNSUPPORTED_KEYWORDS)
        reject_unless(not keyword, f"{field_path}: property '{keyword}' is not supported")
        reject_unless(
            node.get("minItems", 0) <= 1,
            f"{field_path}: For 'array' type, 'minItems' values other than 0 or 1 are not "
            "supported",
        )
        reject_unless(
            not _has_type(node, "object") or node.get("additionalProperties") is False,
            f"{field_path}: For 'object' type, 'additionalProperties' must be explicitly set "
            "to false",
        )


def check_openai_schema(schema: Json, subject: str) -> None:
    schema_error = next(_find_openai_schema_errors(schema), None)
    reject_unless(
        not schema_error,
        f"Invalid schema for {subject}: {schema_error}.",
        code="invalid_json_schema",
    )


def _find_openai_schema_errors(schema: Json) -> Iterator[str]:
    if schema.get("type") != "object":
        yield "schema must be a JSON Schema of 'type: \"object\"'"
    for node in walk_subschemas(schema):
        if keyword := _find_keyword(node, OPENAI_UNSUPPORTED_KEYWORDS):
            yield f"'{keyword}' is not permitted"
        if "$ref" in node and len(node) > 1:
            yield "$ref cannot have keywords beside it"
        if re.search(r"\(\?<?[=!]", node.get("pattern", "")):
            yield "regex lookaround is not supported"
        if _has_type(node, "array") and not _find_keyword(node.get("items", {}), "type $ref anyOf"):
            yield "array schema missing items with a 'type' key"
        if not _has_type(node, "object"):
            continue
        if node.get("additionalProperties") is not False:
            yield "'additionalProperties' is required to be supplied and to be false"
        if "properties" not in node:
            yield "object schema missing properties"
        elif set(node["properties"]) != set(node.get("required", [])):
            yield (
                "'required' is required to be supplied and to be an array including every key "
                "in properties"
            )


def check_gemini_schema(
    schema: Json, field_path: str, unsupported_keywords: str = GEMINI_UNSUPPORTED_KEYWORDS
) -> None:
    for node in walk_subschemas(schema):
        keyword = _find_keyword(node, unsupported_keywords)
        if "$ref" in node:
            keyword = keyword or next((key for key in node if not key.startswith("$")), None)
        message = FIELD_ERROR_MESSAGES["google"]["extra_forbidden"].format(
            name=keyword, where=field_path
        )
        reject_unless(not keyword, message)
