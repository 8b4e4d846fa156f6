"""A lenient parser for the YAML front matter of a Markdown file.

Each field is parsed separately and on demand. Hand-written front matter is often invalid YAML
(`description: Use when: ...`), and importing a YAML parser would slow every start-up.
"""

import re

from segue.core.errors import UsageError
from segue.core.text import replace_surrogates

_BLOCK = r"(?:[ \t]*\n)*+---+[ \t]*\n((?:.*\n)*?)(?:---+|\.\.\.)[ \t]*(?:\n|\Z)"
_KEY = r"""["']?([\w-]+)["']?[ \t]*:(.*)"""
_COMMENT = r"(?:^|(?<=[ \t]))#(?: .*)?$"  # The `#` in `issue #12` does not start a comment.


class FrontMatter:
    def __init__(self, text: str, source: str) -> None:
        """Split `text` into front matter fields and body. `source` is the file name for errors."""
        self._source = source
        self._fields: dict[str, tuple[int, list[str]]] = {}  # Key to (line number, lines).
        self._duplicate_line_numbers: dict[str, int] = {}
        block_match = re.match(_BLOCK, text)
        if block_match:
            self._parse_fields(block_match[1], text.count("\n", 0, block_match.start(1)) + 1)
        self.is_present = bool(self._fields)  # Without a field, the `---` are horizontal rules.
        self.body = text[block_match.end() :] if block_match and self.is_present else text

    def create_error(self, key: str, reason: str) -> UsageError:
        line_number = self._duplicate_line_numbers.get(key) or self._fields.get(key, (1,))[0]
        return UsageError(f"{self._source}:{line_number}: {reason}")

    def get_text(self, key: str) -> str:
        """Return the value of `key` as a single line, or an empty string if it is missing."""
        if key not in self._fields:
            return ""
        first_line, *continuation_lines = lines = self._get_field_lines(key)
        if re.fullmatch(r"[|>][-+\d]{0,2}(\s+#.*)?", first_line.strip()):
            return " ".join(" ".join(continuation_lines).split())
        value = " ".join(" ".join(lines).split())
        if value[:1] in ("'", '"'):
            return self._parse_quoted_value(key, value)
        if "#" not in value:
            return value
        return " ".join(" ".join(re.sub(_COMMENT, "", line) for line in lines).split())

    def get_list(self, key: str) -> list[str]:
        """Return the unique items of `key`: a YAML flow or block list, or comma-separated text."""
        if re.match(r"\s*+(#.*+\s*+)?(\[|-\s)", "\n".join(self._get_field_lines(key))):
            items = self._parse_yaml_field(key)
            if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
                raise self.create_error(key, f"'{key}' must be a list of strings, as in [a, b].")
        else:
            items = self.get_text(key).split(",")
        return list(dict.fromkeys(" ".join(item.split()) for item in items if item.strip()))

    def _parse_fields(self, block: str, first_line_number: int) -> None:
        lines: list[str] = []
        indentation = block.removesuffix(block.lstrip()).rpartition("\n")[2]
        for line_number, line in enumerate(block.split("\n"), first_line_number):
            if field_match := re.match(_KEY, line.removeprefix(indentation)):
                if (key := field_match[1].lower()) in self._fields:
                    self._duplicate_line_numbers[key] = line_number
                self._fields[key] = (line_number, lines := [field_match[2]])
            elif not line.startswith("#"):
                lines.append(line)

    def _get_field_lines(self, key: str) -> list[str]:
        if key in self._duplicate_line_numbers:
            raise self.create_error(key, f"'{key}' is defined twice. Remove one definition.")
        return self._fields[key][1] if key in self._fields else [""]

    def _parse_quoted_value(self, key: str, value: str) -> str:
        if value[0] == '"' and "\\" in value:
            return " ".join(replace_surrogates(str(self._parse_yaml_field(key))).split())
        if match := re.fullmatch(r"""(?:"([^"]*+)"|'((?:[^']|'')*+)')(?: #.*)?""", value):
            return (match[1] or (match[2] or "").replace("''", "'")).strip()
        if value.count(value[0]) == 1:
            raise self.create_error(key, f"the quotation mark in '{key}' is unterminated.")
        return value  # An unquoted value that starts with a quotation.

    def _parse_yaml_field(self, key: str) -> object:
        import yaml

        try:
            # `BaseLoader` constructs only strings, lists and dicts, never arbitrary objects.
            return yaml.load("\n".join(self._get_field_lines(key)), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            reason = getattr(error, "problem", None) or "parsing failed"
            raise self.create_error(key, f"'{key}' is not valid YAML: {reason}.") from None
