"""Derivation of a tool's JSON Schema from a function signature and Google-style docstring."""

import inspect
import typing
from typing import Any

import msgspec
from docstring_parser import google

from segue.core.messages import Json
from segue.providers.json_schema import make_schema_portable
from segue.tools.custom.decorator import Function


class FunctionSignature:
    """The parameter types, required names and description of a tool function."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._parameters = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self.types = {
            param.name: _resolve_parameter_type(param, function) for param in self._parameters
        }
        self.required_names = [
            param.name for param in self._parameters if param.default is param.empty
        ]
        self.description, self._parameter_descriptions = _parse_docstring(
            inspect.getdoc(function) or ""
        )

    def create_schema(self) -> Json:
        schemas, definitions = msgspec.json.schema_components(
            self.types.values(), schema_hook=lambda value_type: {"type": "string"}
        )
        properties = {}
        for parameter, schema in zip(self._parameters, schemas, strict=True):
            default_value = parameter.default
            is_scalar = type(default_value) in (str, int, float, bool)
            schema = schema or msgspec.json.schema(type(default_value) if is_scalar else str)
            annotations = {
                "description": self._parameter_descriptions.get(parameter.name),
                "default": is_scalar and default_value,
            }
            properties[parameter.name] = schema | {
                key: value for key, value in annotations.items() if value
            }
        return make_schema_portable(
            {"properties": properties, "required": self.required_names, "$defs": definitions}
        )

    def call_function(self, values: Json) -> Any:
        keyword_values = dict(values)
        positional_parameters = [
            param for param in self._parameters if param.kind is param.POSITIONAL_ONLY
        ]
        return self._function(
            *[keyword_values.pop(param.name, param.default) for param in positional_parameters],
            **keyword_values,
        )


def _resolve_parameter_type(parameter: inspect.Parameter, function: Function) -> Any:
    if parameter.annotation is parameter.empty:
        return Any

    def annotated_stub() -> None: ...

    annotated_stub.__annotations__ = {"value": parameter.annotation}
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(annotated_stub, namespace, include_extras=True)["value"]
    except NameError:  # The name may be imported under TYPE_CHECKING only.
        return Any


def _parse_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    try:
        # The newline preserves a first-line section's indent.
        parsed_docstring = google.parse(f"\n{docstring}")
    except google.ParseError:  # type: ignore[attr-defined]
        return docstring, {}
    descriptions = {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for parameter in parsed_docstring.params
    }
    return (parsed_docstring.description or "").strip(), descriptions
