"""Static analysis of the placeholders in a command template, to prevent shell injection."""

import re
import string
from collections.abc import Mapping

import tree_sitter_bash
from msgspec.structs import replace
from tree_sitter import Language, Node, Parser

from segue.core.errors import PermissionDeniedError
from segue.permissions.shell.grammar_mismatches import has_grammar_mismatch, is_quoted_heredoc
from segue.permissions.shell.parser import parse_command
from segue.permissions.shell.syntax import SimpleCommand
from segue.tools.custom.command_rendering import TEXT_TYPES, get_shell_dialect, render_for_review
from segue.tools.custom.declarations import (
    ArgumentDeclaration,
    CommandDeclaration,
    Placeholder,
    QuotingContext,
)

_MAX_PLACEHOLDERS = 100
_SAMPLE_VALUES = {"str": "x", "list": ["x"], "int": 1, "float": 1.0, "bool": False}
_BRACE_HINT = "Write {{ and }} for braces that are not a placeholder."
_PROBE = "segueprobe"
_INJECTION_PROBES = (f"x;{_PROBE} x", f'";{_PROBE} "', f"';{_PROBE} '")

_QUOTING_BY_NODE_TYPE: dict[str, QuotingContext] = {
    "raw_string": "single",
    "ansi_c_string": "ansi",
    "string": "double",
    "heredoc_body": "heredoc",
}
_UNQUOTED_NODE_TYPES = ("command_substitution", "process_substitution", "expansion")
_COMPARISON = r"-(eq|ne|lt|le|gt|ge)\b"
# bash and zsh execute the `$(...)` in `x[$(...)]` wherever they evaluate a number or a name.
_ARITHMETIC_EVALUATION = (
    rf"\(\(|[$\w]\[|\$\{{(!|\w+:[^-=+?])|{_COMPARISON}|(\[|test|printf|!)\s+-v\b|%\d*d"
    r"|\b(let|declare|typeset|local|read|unset)\b"
)


def split_template(
    template: str, arguments: Mapping[str, ArgumentDeclaration]
) -> list[str | Placeholder]:
    """Split the format string `template` into literals and placeholders for `arguments`.

    Raises `ValueError` for an unmatched brace, an undeclared name or an invalid format.
    """
    try:
        fields = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError(f"the command has an unmatched brace. {_BRACE_HINT}") from None
    fragments: list[str | Placeholder] = []
    for text, name, spec, conversion in fields:
        fragments += [text] if text else []
        if name is None:
            continue
        if name not in arguments:
            raise ValueError(f"{{{name}}} is not declared in 'args'. {_BRACE_HINT}")
        placeholder = Placeholder(name, f"{{{f'!{conversion}' if conversion else ''}:{spec}}}")
        try:
            # Reject a width or precision of four or more digits, and the `c` (character) type.
            if re.search(r"\d{4}|c$", spec or ""):
                raise ValueError
            placeholder.format.format(_SAMPLE_VALUES[arguments[name].type.replace("list", "str")])
        except (ValueError, LookupError):
            raise ValueError(
                f"the format of {{{name}}} is invalid for type {arguments[name].type}."
            ) from None
        fragments.append(placeholder)
    return fragments


def analyze_placeholders(command: CommandDeclaration) -> CommandDeclaration:
    """Return `command` annotated with the quoting and restrictions of each text placeholder.

    Raises `ValueError` if a placeholder cannot be rendered safely.
    """
    first_word = command.words[0]
    if not command.shell and not (
        first_word and all(isinstance(fragment, str) for fragment in first_word)
    ):
        raise ValueError(
            "the first item of 'command' must name the program, with no placeholder, "
            f"in the tool {command.name!r}."
        )
    placeholder_count = sum(
        isinstance(fragment, Placeholder) for word in command.words for fragment in word
    )
    if placeholder_count > _MAX_PLACEHOLDERS:
        raise ValueError(
            f"the command exceeds the limit of {_MAX_PLACEHOLDERS} placeholders: "
            f"{command.name!r} has {placeholder_count}."
        )
    text_arguments = [argument for argument in command.arguments if argument.type in TEXT_TYPES]
    if not text_arguments:
        return command
    if command.shell:
        command = replace(
            command,
            words=[_annotate_quoting(command, {argument.name for argument in text_arguments})],
        )
    return replace(
        command,
        reparsed_arguments=tuple(
            argument.name for argument in text_arguments if _is_reparsed(command, argument)
        ),
        option_like_arguments=tuple(
            argument.name
            for argument in text_arguments
            if _can_be_parsed_as_option(command, argument)
        ),
        evaluates_arithmetic=bool(
            re.search(_ARITHMETIC_EVALUATION, command.source.replace("{{", "{"))
        ),
    )


def _annotate_quoting(
    command: CommandDeclaration, text_argument_names: set[str]
) -> list[str | Placeholder]:
    fragments, source, offsets = list(command.words[0]), b"", {}
    for index, fragment in enumerate(fragments):
        if isinstance(fragment, Placeholder) and fragment.name in text_argument_names:
            offsets[index] = (fragment, len(source))
        source += (
            fragment if isinstance(fragment, str) else "x" if index in offsets else "1"
        ).encode()
    root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
    is_parsable = get_shell_dialect(command) == "posix" and not has_grammar_mismatch(root, source)
    for index, (placeholder, offset) in offsets.items():
        if (prefix := source[:offset].decode()).endswith("$") and not prefix.endswith("\\$"):
            raise ValueError(
                f"${{{placeholder.name}}} would use the value as a variable name. "
                f"Write {{{placeholder.name}}}."
            )
        if get_shell_dialect(command) == "pwsh":
            placeholder = replace(placeholder, quoting=_detect_pwsh_quoting(prefix))
        elif is_parsable and (node := root.descendant_for_byte_range(offset, offset + 1)):
            placeholder = _annotate_placeholder(node, placeholder, is_escaped=prefix.endswith("\\"))
        else:
            placeholder = replace(placeholder, quoting="plain")
        # An unquoted value could equal the here-document delimiter.
        if placeholder.quoting == "plain" and re.search("(?<!<)<<(?!<)", prefix):
            raise ValueError(
                f"{{{placeholder.name}}} cannot be quoted safely in or after this here-document. "
                "Unquote its delimiter, and replace backticks with $(...)."
            )
        fragments[index] = placeholder
    return fragments


def _annotate_placeholder(node: Node, placeholder: Placeholder, *, is_escaped: bool) -> Placeholder:
    ancestors = [node]
    while parent := ancestors[-1].parent:
        ancestors.append(parent)
    node_types = [ancestor.type for ancestor in ancestors]
    nearest_type = next(
        (
            node_type
            for node_type in node_types
            if node_type in _QUOTING_BY_NODE_TYPE or node_type in _UNQUOTED_NODE_TYPES
        ),
        "",
    )
    quoting = _QUOTING_BY_NODE_TYPE.get(nearest_type, "bare")
    is_in_backticks = any(
        ancestor.children and ancestor.children[0].type == "`" for ancestor in ancestors
    )
    heredocs = [ancestor for ancestor in ancestors if ancestor.type == "heredoc_body"]
    if _is_arithmetic(ancestors):
        quoting = "integer"
    elif (
        (is_escaped and (quoting != "single" or is_in_backticks))
        or (quoting in ("single", "ansi") and "expansion" in node_types)
        or node_types[0] in ("variable_name", "heredoc_start", "heredoc_end")
        or any(
            b"`" in (heredoc.text or b"") or is_quoted_heredoc(heredoc.parent or heredoc)
            for heredoc in heredocs
        )
    ):
        quoting = "plain"
    is_nested = is_in_backticks or not {"heredoc_body", "expansion", "comment"}.isdisjoint(
        node_types
    )
    return replace(placeholder, quoting=quoting, is_nested=is_nested)


def _is_arithmetic(ancestors: list[Node]) -> bool:
    for node in ancestors:
        if node.type in ("command_substitution", "do_group"):
            return False
        texts = [(child.text or b"").decode() for child in node.children]
        if (
            node.type in ("arithmetic_expansion", "subscript")
            or "((" in texts
            or (node.type == "expansion" and ":" in texts)
            or (node.type == "command" and texts[0] == "let")
            or (node.type == "binary_expression" and re.fullmatch(_COMPARISON, texts[1]))
        ):
            return True
    return False


def _detect_pwsh_quoting(prefix: str) -> QuotingContext:
    """Return the quoting context after `prefix`, or "plain" if `prefix` is too complex to parse."""
    quoted_pattern = r"""(?:[^"`$]|\$(?!\())*+"""
    match = re.fullmatch(
        rf"""(?:[^'"`#@]|'[^']*+'|"{quoted_pattern}")*+("{quoted_pattern})?""", prefix
    )
    return "plain" if not (match and prefix.isascii()) else "double" if match[1] else "bare"


def _is_reparsed(command: CommandDeclaration, argument: ArgumentDeclaration) -> bool:
    """Return whether a nested shell parses the value of `argument`, as in `sh -c 'echo {x}'`.

    `sh -c {x}` does not count, since there the value is intended to be a command.
    """

    def is_probe_executed(value: str) -> bool:
        return any(
            simple_command.program == _PROBE
            for simple_command in _parse_probe_commands(command, argument, value)
        )

    return any(map(is_probe_executed, _INJECTION_PROBES)) and not is_probe_executed(_PROBE)


def _can_be_parsed_as_option(command: CommandDeclaration, argument: ArgumentDeclaration) -> bool:
    if argument.allow_dash:
        return False
    for simple_command in _parse_probe_commands(command, argument, f"-{_PROBE}"):
        words = [word.text for word in simple_command.words]
        options = (
            words[: words.index("--")] if "--" in words and not simple_command.is_wrapper else words
        )
        options = options[: {"echo": 0, "printf": 2, "test": 0, "[": 0}.get(simple_command.program)]
        if not simple_command.is_wrapper and any(word.startswith(f"-{_PROBE}") for word in options):
            return True
    return False


def _parse_probe_commands(
    command: CommandDeclaration, argument: ArgumentDeclaration, value: str
) -> list[SimpleCommand]:
    """Render `command` with `argument` set to `value`, and parse it as the gate would."""
    values = {
        other_argument.name: _SAMPLE_VALUES[other_argument.type]
        for other_argument in command.arguments
    }
    values[argument.name] = [value] if argument.type == "list" else value
    words = [[_inline_placeholder(fragment) for fragment in word] for word in command.words]
    try:
        return parse_command(render_for_review(replace(command, words=words), values), "/").commands
    except PermissionDeniedError as error:
        raise ValueError(str(error)) from None


def _inline_placeholder(fragment: str | Placeholder) -> str | Placeholder:
    """Return `fragment` adjusted to render inline, which is safe for probe values."""
    if isinstance(fragment, str):
        return fragment
    return replace(
        fragment,
        is_nested=False,
        quoting="plain" if fragment.quoting == "heredoc" else fragment.quoting,
    )
