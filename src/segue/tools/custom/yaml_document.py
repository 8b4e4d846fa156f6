"""Parsing of YAML and JSON files into lists, dicts and strings, with line numbers for errors."""

import json
import re
from typing import Any, TypeVar

import msgspec
import yaml

from segue.core.text import replace_surrogates, suggest_closest_match

T = TypeVar("T")

MAX_FILE_BYTES = 256 * 1024
_MAX_DEPTH = 16
_DEPTH_ERROR = f"the nesting depth exceeds the limit of {_MAX_DEPTH}."

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOOLEAN_KEYS = ("required", "allow_dash", "read_only", "network", "pin", "disabled")


class ToolFileError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class YamlDocument:
    """A parsed tool file. Scalars remain strings, so `0755`, `1.10` and `no` are preserved."""

    def __init__(self, content: bytes, *, is_json: bool) -> None:
        if len(content) > MAX_FILE_BYTES:
            raise ToolFileError(
                1,
                f"the file has {len(content):,} bytes, which exceeds the limit of "
                f"{MAX_FILE_BYTES // 1024} KiB. Split it.",
            )
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line_number = content.count(b"\n", 0, error.start) + 1
            raise ToolFileError(
                line_number,
                f"the byte at offset {error.start} is not UTF-8. Save the file as UTF-8.",
            ) from None
        self._line_numbers: dict[str, int] = {}  # Keyed by path, such as `$.args[0].type`.
        self._remaining_size = 2 * MAX_FILE_BYTES
        root = _compose_root_node(_convert_json_to_yaml(text) if is_json else text)
        self.value = self._read_node(root, "$", 0) if root else None

    def create_error(self, path: str, message: str) -> ToolFileError:
        while path and path not in self._line_numbers:
            path = path[:-1]
        return ToolFileError(self._line_numbers.get(path, 1), message)

    def convert_value(self, value: object, target_type: type[T], path: str) -> T:
        try:
            return msgspec.convert(value, target_type, strict=False)
        except msgspec.ValidationError as error:
            detail, _, subpath = str(error).partition(" - at `$")
        path += subpath.removesuffix("`")
        key = re.split(r"[.$]", path)[-1].removesuffix("[...]")
        if unknown_match := re.search(r"unknown field `(.*)`", detail, re.DOTALL):
            hint = suggest_closest_match(unknown_match[1], [*target_type.__struct_fields__])  # type: ignore[attr-defined]
            raise self.create_error(
                f"{path}.{unknown_match[1]}", f"unknown key '{unknown_match[1]}'. {hint}"
            )
        if missing_match := re.search(r"missing required field `(\w+)`", detail):
            raise self.create_error(path, f"the key '{missing_match[1]}' is missing.")
        if detail.startswith("Invalid enum value"):
            choices = ", ".join(target_type.__annotations__[key].__args__)
            raise self.create_error(
                path, f"{key} has the invalid value {detail[19:]}. Use one of: {choices}."
            )
        hint = " Put it in quotes." if detail == "Expected `str`, got `object`" else ""
        detail = detail.replace("`object`", "a mapping").replace("`array`", "a list")
        raise self.create_error(path, f"{key or 'the file'}: {detail.replace('`', '')}.{hint}")

    def _read_node(self, node: yaml.Node, path: str, depth: int) -> Any:
        line_number = node.start_mark.line + 1
        self._line_numbers.setdefault(path, line_number)
        self._remaining_size -= len(node.value) + 1
        if depth > _MAX_DEPTH or self._remaining_size < 0:
            raise ToolFileError(
                line_number,
                f"YAML aliases expand beyond the limit of {2 * MAX_FILE_BYTES:,} characters "
                f"or {_MAX_DEPTH} nesting levels.",
            )
        if isinstance(node, yaml.SequenceNode):
            return [
                self._read_node(item, f"{path}[{index}]", depth + 1)
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, path, depth)
        if "\0" in node.value:
            raise ToolFileError(line_number, f"the value at {path} contains a NUL character.")
        return replace_surrogates(node.value)

    def _read_mapping(self, node: yaml.MappingNode, path: str, depth: int) -> dict[str, Any]:
        merged_entries: dict[str, Any] = {}
        explicit_entries: dict[str, Any] = {}
        is_user_mapping = path.endswith((".env", ".headers"))
        for key_node, value_node in node.value:
            key, line_number = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise ToolFileError(
                    line_number, f"the value at {path} starts with {{ and must be quoted."
                )
            if key in explicit_entries:
                raise ToolFileError(line_number, f"duplicate key '{key}'. Remove one occurrence.")
            self._line_numbers[f"{path}.{key}"] = line_number
            value = self._read_node(value_node, f"{path}.{key}", depth + 1)
            if key == "<<":
                for merge_source in value if isinstance(value, list) else [value]:
                    merged_entries = (
                        self.convert_value(merge_source, dict, f"{path}.{key}") | merged_entries
                    )
            elif key in _BOOLEAN_KEYS and value_node.tag.endswith(":bool") and not is_user_mapping:
                explicit_entries[key] = value.lower() in ("true", "yes", "on")
            else:
                explicit_entries[key] = None if value_node.tag.endswith(":null") else value
        return {
            key: value
            for key, value in (merged_entries | explicit_entries).items()
            if value is not None
        }


def _compose_root_node(text: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # Deep recursion can crash the C composer.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            line_number = event.start_mark.line + 1 if event.start_mark else 1
            if depth > _MAX_DEPTH:
                raise ToolFileError(line_number, _DEPTH_ERROR)
            if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
                raise ToolFileError(
                    line_number,
                    "a leading ! starts an unsupported YAML tag. Put the value in quotes.",
                )
        roots = [root for root in yaml.compose_all(text, _LOADER) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        whitespace_match = re.search(
            "^ *\t|\xa0", "".join(text.split("\n")[line_number - 1 : line_number + 1])
        )
        hint = " Use plain spaces, not tabs or no-break spaces." if whitespace_match else ""
        raise ToolFileError(
            line_number, f"the file is not valid YAML: {error.problem}.{hint}"
        ) from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise ToolFileError(
            line_number,
            f"the file contains the control character U+{error.character:04X}. "
            "Remove it, or save the file as UTF-8.",
        ) from None
    if len(roots) > 1:
        line_number = roots[1].start_mark.line + 1
        raise ToolFileError(
            line_number,
            f"the file has a second document ({len(roots)} in total; the limit is 1). "
            "List several tools under `tools:`.",
        )
    return roots[0] if roots else None


def _convert_json_to_yaml(text: str) -> str:
    """Validate JSON `text` and re-escape its strings for YAML, preserving line numbers."""

    def convert_string(match: re.Match[str]) -> str:
        value = json.loads(match[1]).encode("unicode_escape").decode().replace('"', '\\"')
        return f'"{value}"' + (match[2] and ": " + "\n" * match[2].count("\n"))

    try:
        json.loads(text if text.strip() else "{}")
    except json.JSONDecodeError as error:
        raise ToolFileError(error.lineno, f"the file is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise ToolFileError(1, _DEPTH_ERROR) from None
    return re.sub(r'("(?:[^"\\]|\\.)*")((?:\s*:)?)', convert_string, text.replace("\t", " "))
