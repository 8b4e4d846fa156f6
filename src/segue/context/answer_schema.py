"""Validates a model's answer against a JSON Schema locally, independently of the provider."""

import contextlib
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, exceptions, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from segue.core.entries import ContextEntry
from segue.core.errors import SchemaError, UsageError
from segue.core.json_limits import MAX_DEPTH, exceeds_max_depth
from segue.core.messages import Json
from segue.core.text import truncate_to_line

_MAX_APPLIED_SCHEMAS = 10_000  # The number of subschemas that one value may be validated against.
_IN_PLACE_APPLICATORS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


class AnswerSchema:
    def __init__(self, schema: Json) -> None:
        if not isinstance(schema, dict) or exceeds_max_depth(schema):
            raise UsageError(f"A schema must be a JSON object, at most {MAX_DEPTH} levels deep.")
        if schema.keys() & {"schema", "json_schema"}:  # Such a schema would accept any value.
            raise UsageError(
                'The schema has a top-level "schema" or "json_schema" key. '
                "Pass the value of that key."
            )
        validator_class = validators.validator_for(
            {"$schema": str(schema.get("$schema"))}, Draft202012Validator
        )
        try:
            validator_class.check_schema(schema)
        except exceptions.SchemaError as error:
            raise UsageError(
                f"The schema is not valid at {error.json_path}: {error.message}."
            ) from None
        _reject_unbounded_references(schema)
        self.schema = schema
        self._validator = validator_class(
            schema,
            registry=Registry(),  # An empty registry prevents fetching a remote `$ref`.
            format_checker=validator_class.FORMAT_CHECKER,
        )

    @property
    def instruction(self) -> str:
        schema = msgspec.json.encode(self.schema).decode()
        return f"For this request, your final answer must be only JSON that follows:\n{schema}"

    def create_correction(self, error: ValueError, instruction: str) -> ContextEntry:
        """Return the entry that reports the validation `error` and repeats `instruction`."""
        return ContextEntry("answer format", f"That is not valid: {error}. {instruction}")

    def create_error(self, error: ValueError, answer: str, attempt_count: int) -> SchemaError:
        """Return the error for `answer`, the last of `attempt_count` invalid answers."""
        message = f"The answer does not match the schema after {attempt_count} attempts: {error}."
        return SchemaError(message, answer)

    def validate_answer(self, answer: str) -> str:
        """Return the JSON in `answer` without a code fence, or raise `ValueError` if invalid."""
        text = answer.strip()
        if text.startswith("```") and text.endswith("```"):
            text = text[3:-3].removeprefix("json").strip()
        try:
            validation_error = exceptions.best_match(
                self._validator.iter_errors(msgspec.json.decode(text))
            )
        except msgspec.DecodeError as error:
            raise ValueError(f"the answer is not JSON ({error})") from None
        except RecursionError:
            raise ValueError("the answer's JSON nesting exceeds the recursion limit") from None
        except Unresolvable as error:
            raise UsageError(
                f"The schema has a `$ref` to {error.ref}, which is not defined in the schema."
            ) from None
        if validation_error:
            reason = truncate_to_line(validation_error.message, 500)
            raise ValueError(f"at {validation_error.json_path}: {reason}")
        return text


def _reject_unbounded_references(schema: Json) -> None:
    """Raise `UsageError` if `schema` has a `$ref` cycle or exceeds `_MAX_APPLIED_SCHEMAS`.

    Recursion through a property or an array item is allowed, since an answer has finite depth.
    """
    counts: dict[int, int] = {}

    def count_applied_schemas(node: Any, resolver: Any) -> int:
        if isinstance(node, list):
            return sum(count_applied_schemas(child, resolver) for child in node)
        if isinstance(node, dict) and id(node) not in counts:
            count = 1 + sum(
                count_applied_schemas(node.get(key), resolver) for key in _IN_PLACE_APPLICATORS
            )
            if isinstance(reference := node.get("$ref"), str):
                with contextlib.suppress(Unresolvable):  # Reported during validation.
                    resolved_ref = resolver.lookup(reference)
                    count += count_applied_schemas(resolved_ref.contents, resolved_ref.resolver)
            counts[id(node)] = count
        return counts.get(id(node), 0)

    def visit_resource(resource: Any, resolver: Any) -> None:
        if count_applied_schemas(resource.contents, resolver) > _MAX_APPLIED_SCHEMAS:
            raise UsageError(
                f"The schema applies over {_MAX_APPLIED_SCHEMAS:,} subschemas to one value."
            )
        for child in resource.subresources():
            if isinstance(child.contents, dict):
                visit_resource(child, resolver.in_subresource(child))

    root = specification_with(str(schema.get("$schema")), DRAFT202012).create_resource(schema)
    try:
        visit_resource(root, Registry().resolver_with_root(root))
    except RecursionError:
        raise UsageError(
            "The schema has a `$ref` cycle that consumes no property or item."
        ) from None
