"""Approximate static expansion of shell words that contain braces or variables.

An expansion can be wrong, so it may cause a prompt or a denial but must never allow a command.
"""

import glob
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

from msgspec.structs import replace

from segue.core.globs import expand_braces
from segue.host.paths import MAX_PATH
from segue.permissions.shell.syntax import ShellWord, ShellWords

_MAX_EXPANSIONS_PER_WORD, _MAX_TOTAL_EXPANSIONS, _MAX_VARIABLES = 64, 2000, 8
_VARIABLE = r"\$\{(\w+)(?:\[[@*]\])?\}|\$(\w+)"


class StaticExpander:
    def __init__(self) -> None:
        self._values: dict[str, list[str]] = {}
        self._remaining_expansions = _MAX_TOTAL_EXPANSIONS

    def bind_variable(self, name: str, words: ShellWords) -> None:
        """Set the possible values of variable `name` to `words`, replacing earlier values."""
        texts = (variant.text for word in words for variant in word.variants)
        self._values[name] = [text for text in texts if len(text) < MAX_PATH]

    def expand_word(self, word: ShellWord, directories: Iterable[str | None]) -> ShellWord:
        if word.kind != "computed" or len(word.text) > MAX_PATH:
            return word
        self._values["PWD"] = list(filter(None, directories))
        texts = list(
            islice(
                self._expand_text(word.text),
                min(_MAX_EXPANSIONS_PER_WORD, self._remaining_expansions),
            )
        )
        self._remaining_expansions -= len(texts)
        expansions = (
            # An unresolved variable stays in the path, so that rules still match its parents.
            ShellWord(text, "glob" if "$" in text or glob.has_magic(text) else "literal")
            for text in texts
            if text[:1] not in ("", "$", "~")
        )
        return replace(word, expansions=tuple(expansions))

    def _expand_text(self, text: str) -> Iterator[str]:
        text = re.sub(r"(?s)(\$\(|`).*", "$", re.sub(r"\$\(pwd\)|`pwd`", "${PWD}", text))
        variable_names = list(map("".join, re.findall(_VARIABLE, text)))
        if len(variable_names) > _MAX_VARIABLES:
            return
        values = {name: texts for name in variable_names if (texts := self._values.get(name))}
        for combination in product(*values.values()):
            substituted_text = _substitute_variables(
                text, dict(zip(values, combination, strict=True))
            )
            yield from expand_braces(substituted_text) if len(substituted_text) < MAX_PATH else [""]


def _substitute_variables(text: str, values: dict[str, str]) -> str:
    return re.sub(_VARIABLE, lambda match: values.get(match[1] or match[2], match[0]), text)
