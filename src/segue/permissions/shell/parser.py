"""Parsing of a shell command line into its simple commands and redirections."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace
from tree_sitter import Node

from segue.core.errors import PermissionDeniedError
from segue.permissions.shell.expansion import StaticExpander
from segue.permissions.shell.grammar import parse_syntax_tree
from segue.permissions.shell.grammar_mismatches import (
    get_test_words,
    has_grammar_mismatch,
    is_quoted_heredoc,
)
from segue.permissions.shell.quoting import get_node_text, unquote_word
from segue.permissions.shell.syntax import (
    ShellScript,
    ShellWord,
    ShellWords,
    SimpleCommand,
    get_absolute_path,
    get_operands,
    get_program_name,
)
from segue.permissions.shell.wrappers import (
    NestedExecution,
    filter_significant_assignments,
    find_nested_execution,
)

MAX_BYTES = 128 * 1024  # Includes nested scripts, such as the argument of `sh -c`.
MAX_DEPTH = 100
MAX_WORDS = 5000
MAX_NODES = 20_000  # One word can contain any number of quotes and expansions.
_MAX_DIRECTORY_DEPTH = 32  # Path resolution takes one system call per component.
_MAX_CANDIDATE_DIRECTORIES = 4

CHDIR_BUILTINS = ("cd", "pushd", "popd")
_DOWNLOADERS = ("curl", "wget", "fetch", "http", "https", "xh", "aria2c")
_KEYWORDS = ("{", "}", "!", "[[", "if", "then", "for", "while", "until", "do", "case", "function")
_COMMANDS = ("command", "declaration_command", "unset_command")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_SUBSHELL_NODES = ("subshell", "command_substitution", "process_substitution")
# Arithmetic, subscripts and `${x@P}` evaluate a variable's value, and that can run a command.
_STATE_DEPENDENT_NODES = ("arithmetic_expansion", "((", "[[", "subscript", "function_definition")


class _VisitState(Struct, frozen=True):
    """State that a syntax node inherits from its ancestors."""

    depth: int = 0
    prefix: ShellWords = ()
    is_stdin_download: bool = False  # Standard input is the output of a download.
    stdin_text: ShellWord | None = None  # The heredoc or here-string on standard input.


def parse_command(command: str, directory: str) -> ShellScript:
    visitor = _ScriptVisitor(directory)
    visitor.visit_source(command, _VisitState())
    return visitor.script


class _ScriptVisitor:
    def __init__(self, directory: str) -> None:
        self.script = ShellScript()
        # The working directory, or None followed by candidates if it is unknown. A command is
        # recorded once per entry, which can only make the permission check stricter.
        self._directories: tuple[str | None, ...] = (directory,)
        self._remaining_bytes = MAX_BYTES
        self._remaining_words = MAX_WORDS
        self._remaining_nodes = MAX_NODES
        self._download_count = 0
        self._expander = StaticExpander()

    def visit_source(self, text: str, state: _VisitState) -> None:
        source = text.encode(errors="replace")
        self._remaining_bytes -= len(source)
        if self._remaining_bytes < 0 or b"\0" in source:
            raise PermissionDeniedError(
                f"The command exceeds {MAX_BYTES // 1024} KiB or contains a NUL byte. "
                "Write long content with a file tool."
            )
        root, directories = self._parse_tree(source), self._directories
        self._visit_node(root, state)
        if has_grammar_mismatch(root, source):
            self._mark_uncertain("its syntax could not be parsed with certainty")
            # Parse each fragment separately, so that the denylist sees misparsed commands.
            self._directories = directories
            for fragment in dict.fromkeys(re.split(rb"[\n`]|\$\(", source.replace(b"\\\n", b""))):
                self._visit_node(self._parse_tree(fragment), state)

    def _parse_tree(self, source: bytes) -> Node:
        root = parse_syntax_tree(source)
        self._remaining_nodes -= root.descendant_count
        if self._remaining_nodes < 0:
            raise PermissionDeniedError(
                f"The command exceeds {MAX_NODES:,} syntax nodes. Split it."
            )
        return root

    def _mark_uncertain(self, reason: str) -> None:
        self.script.uncertainty = self.script.uncertainty or reason

    def _consume_word_budget(self, word_count: int) -> None:
        self._remaining_words -= word_count
        if self._remaining_words < 0:
            raise PermissionDeniedError(f"The command exceeds {MAX_WORDS:,} words. Split it.")

    def _visit_node(self, node: Node, state: _VisitState, redirects: Sequence[Node] = ()) -> None:
        """Visit `node`. `redirects` are the trailing redirections of the last command in `node`."""
        node_type, state = node.type, _increment_depth(state)
        self._track_shell_state(node)
        self._consume_word_budget(node.child_count if node_type == "ERROR" else 0)
        if node_type in _COMMANDS or (
            node_type == "test_command" and get_node_text(node).startswith("[ ")
        ):
            self._visit_command(node, state, redirects)
        elif node_type == "redirected_statement" and (body := node.child_by_field_name("body")):
            self._visit_node(
                body, state, [*(child for child in node.children if child != body), *redirects]
            )
        elif node_type in ("list", "pipeline", "negated_command") and node.named_child_count:
            self._visit_sequence(node, state, redirects)
        elif node_type in _REDIRECTS:
            self._visit_redirects([node, *redirects], state)
        else:
            directories, download_count, start_index = (
                self._directories,
                self._download_count,
                len(self.script.commands),
            )
            state, _ = self._visit_redirects(redirects, state)
            for child in node.children:
                self._visit_node(child, state)
            if node_type in _SUBSHELL_NODES:
                self._directories = directories
            elif node_type == "function_definition":
                self.script.has_fork_bomb |= _is_fork_bomb(node, self.script.commands[start_index:])
            self._visit_trailing_commands(redirects, state, download_count)

    def _track_shell_state(self, node: Node) -> None:
        node_type = node.type
        if node_type in ("variable_assignment", "for_statement"):
            # By convention, programs read upper-case variables; lower-case ones are local.
            name = get_node_text(node.named_children[0]) if node.named_child_count else ""
            self.script.can_alter_shell_state |= not name.islower()
            self._bind_variable(node)
        elif node_type == "expansion":
            self.script.can_alter_shell_state |= not re.fullmatch(r"\$\{\w+\}", get_node_text(node))
        elif node_type in _STATE_DEPENDENT_NODES:
            self.script.can_alter_shell_state = True

    def _bind_variable(self, node: Node) -> None:
        """Record the values that the assignment or `for` loop `node` assigns to its variable."""
        is_append = any(child.type == "+=" for child in node.children)
        value_nodes = [] if is_append else node.children_by_field_name("value")
        values = [
            value
            for value_node in value_nodes
            for value in (value_node.named_children if value_node.type == "array" else [value_node])
        ]
        for name in node.named_children[:1]:
            self._expander.bind_variable(
                get_node_text(name), tuple(self._build_word([value]) for value in values)
            )

    def _visit_sequence(self, node: Node, state: _VisitState, redirects: Sequence[Node]) -> None:
        # `a && b && c` is left-associative, so flatten it to avoid one recursion per operator.
        steps: list[Node] = []
        while node.type == "list" and node.children[0].type == "list":
            steps += reversed(node.named_children[1:])
            node = node.children[0]
        steps += reversed(node.named_children)
        download_count = self._download_count
        for step in reversed(steps):
            self._visit_node(step, state, redirects if step is steps[0] else ())
            if node.type == "pipeline":
                state = self._derive_pipe_state(state, download_count)

    def _derive_pipe_state(self, state: _VisitState, download_count: int) -> _VisitState:
        is_stdin_download = state.is_stdin_download or self._download_count > download_count
        return replace(state, is_stdin_download=is_stdin_download, stdin_text=None)

    def _visit_command(self, node: Node, state: _VisitState, redirects: Sequence[Node]) -> None:
        download_count = self._download_count
        nodes = get_test_words(node) if node.type == "test_command" else node.children
        redirects = [*(child for child in nodes if child.type in _REDIRECTS), *redirects]
        nodes = [child for child in nodes if child.type not in _REDIRECTS]
        program_index = next(
            (index for index, child in enumerate(nodes) if child.type != "variable_assignment"),
            len(nodes),
        )
        assignments = self._visit_words(nodes[:program_index], state)
        words = self._visit_words(nodes[program_index:], state)
        redirected_state, extra_words = self._visit_redirects(redirects, state)
        for child in nodes if node.type == "declaration_command" else ():
            if child.type == "variable_assignment":
                self._bind_variable(child)
        self.script.can_alter_shell_state |= not words
        if words:
            self._record_command(
                (*words, *extra_words),
                replace(
                    redirected_state,
                    prefix=redirected_state.prefix + filter_significant_assignments(assignments),
                ),
            )
        self._visit_trailing_commands(redirects, state, download_count)

    def _visit_words(self, nodes: Sequence[Node], state: _VisitState) -> ShellWords:
        groups: list[list[Node]] = []
        for node in nodes:
            if groups and groups[-1][-1].end_byte == node.start_byte:
                groups[-1].append(node)
            elif node.type != "comment":
                groups.append([node])
        self._consume_word_budget(len(groups))
        words = []
        for group in groups:
            download_count = self._download_count
            for node in group:
                for child in node.children if node.type == "variable_assignment" else (node,):
                    if child.child_count:
                        self._visit_node(child, state)
            words.append(
                self._build_word(group, has_download=self._download_count > download_count)
            )
        return tuple(words)

    def _build_word(self, nodes: Sequence[Node], *, has_download: bool = False) -> ShellWord:
        return self._expander.expand_word(
            unquote_word(nodes, has_download=has_download), self._directories
        )

    def _visit_redirects(
        self, redirects: Sequence[Node], state: _VisitState
    ) -> tuple[_VisitState, ShellWords]:
        """Record the files of `redirects`.

        Return the resulting state and the trailing arguments, which the grammar attaches to the
        redirection node.
        """
        download_count, text, extra_words = (
            self._download_count,
            state.stdin_text,
            list[ShellWord](),
        )
        for node in redirects:
            if node.type == "heredoc_redirect":
                text = self._visit_heredoc(node, state)
                extra_words += self._visit_words(node.children_by_field_name("argument"), state)
                extra_words += self._visit_redirects(
                    node.children_by_field_name("redirect"), state
                )[1]
                continue
            nodes = [child for child in node.children if child.type != "file_descriptor"]
            if node.type not in _REDIRECTS or not nodes:
                self._visit_node(node, state)
                continue
            operator = nodes[0].type
            if _is_output_substitution(node):
                continue  # It consumes the command's output, so it is visited afterwards.
            words = self._visit_words(nodes[1:], state)
            if operator.endswith("-") or not words:
                extra_words += words
                continue
            extra_words += words[1:]
            if operator == "<<<":
                text = words[0]
            elif not (operator.endswith("&") and words[0].text.isdigit()):
                files = self.script.outputs if ">" in operator else self.script.inputs
                files += ((words[0], directory) for directory in self._directories)
                text = text if ">" in operator else None
        is_stdin_download = state.is_stdin_download or self._download_count > download_count
        return _VisitState(state.depth, state.prefix, is_stdin_download, text), tuple(extra_words)

    def _visit_heredoc(self, node: Node, state: _VisitState) -> ShellWord:
        bodies = [child for child in node.children if child.type == "heredoc_body"]
        text = "".join(map(get_node_text, bodies))
        if is_quoted_heredoc(node):
            return ShellWord(text)
        for body in bodies:
            self._visit_node(body, state)
        return ShellWord(text, "computed" if re.search(r"[$`\\]", text) else "literal")

    def _visit_trailing_commands(
        self, redirects: Sequence[Node], state: _VisitState, download_count: int
    ) -> None:
        """Visit the commands that follow a command but are parsed as children of `redirects`."""
        for node in redirects:
            pipe_state = self._derive_pipe_state(state, download_count)
            if node.type == "heredoc_redirect":
                self._visit_trailing_commands(
                    node.children_by_field_name("redirect"), state, download_count
                )
                for index, child in enumerate(node.children):
                    if child.type in ("pipeline", "ERROR"):
                        self._visit_node(child, pipe_state)
                    elif node.field_name_for_child(index) == "right":
                        self._visit_node(child, state)
            elif _is_output_substitution(node):
                target, *extra_nodes = node.children_by_field_name("destination")
                self._visit_node(target, pipe_state)
                if extra_nodes:
                    self._mark_uncertain("arguments follow a process substitution")

    def _record_command(self, words: ShellWords, state: _VisitState) -> None:
        program, nested_execution = (
            get_program_name(words[0]),
            find_nested_execution(words) or NestedExecution(),
        )
        if words[0].kind != "literal" or program in _KEYWORDS:
            self._mark_uncertain("a program name is computed at run time")
        self.script.commands.extend(
            SimpleCommand(
                words=words,
                prefix=state.prefix,
                directory=directory,
                is_wrapper=nested_execution.is_pure_wrapper
                and "/" not in SimpleCommand(words=words).canonical_words[0].text,
                is_download_execution=(
                    nested_execution.is_code_from_stdin and state.is_stdin_download
                )
                or any(word.has_download for word in (words[0], *nested_execution.code)),
            )
            for directory in self._directories
        )
        self._download_count += program in _DOWNLOADERS
        if program in CHDIR_BUILTINS:
            self._change_directory(program, get_operands(words[1:]))
        if nested_execution.is_ambiguous:
            self._mark_uncertain(f"the command that `{program}` executes is ambiguous")
        state = replace(_increment_depth(state), prefix=state.prefix + nested_execution.prefix)
        for command in nested_execution.commands:
            self._record_command(command, state)
        if nested_execution.is_shell_code:
            self._visit_nested_script(program, nested_execution, state)

    def _visit_nested_script(
        self, program: str, nested_execution: NestedExecution, state: _VisitState
    ) -> None:
        code = nested_execution.code
        if nested_execution.is_code_from_stdin:
            code = (state.stdin_text or ShellWord("", "computed"),)
            state = replace(state, stdin_text=None)
        if any(word.kind != "literal" for word in code):
            self._mark_uncertain(f"the script that `{program}` executes is computed at run time")
        directories = self._directories
        self.visit_source(" ".join(word.text for word in code), state)
        if program != "eval":
            self._directories = directories

    def _change_directory(self, program: str, targets: list[ShellWord]) -> None:
        home = ShellWord(os.path.expanduser("~") if program == "cd" else "")
        target = targets[0] if targets else home
        variants = (target, *target.expansions)
        candidates = dict.fromkeys(
            _resolve_cd_target(variant, directory)
            for variant in variants
            for directory in self._directories
        )
        self._directories = tuple(candidates)[: _MAX_CANDIDATE_DIRECTORIES + 1]


def _resolve_cd_target(target: ShellWord, directory: str | None) -> str | None:
    path = get_absolute_path(target, directory) if target.kind == "literal" else None
    return os.path.normpath(path) if path and path.count("/") < _MAX_DIRECTORY_DEPTH else None


def _increment_depth(state: _VisitState) -> _VisitState:
    if state.depth >= MAX_DEPTH:
        raise PermissionDeniedError(
            f"The command exceeds the nesting depth of {MAX_DEPTH}. Split it."
        )
    return _VisitState(state.depth + 1, state.prefix, state.is_stdin_download, state.stdin_text)


def _is_output_substitution(redirect: Node) -> bool:
    target = redirect.child_by_field_name("destination")
    return bool(
        target and target.type == "process_substitution" and get_node_text(target)[0] == ">"
    )


def _is_fork_bomb(function: Node, commands: list[SimpleCommand]) -> bool:
    name = get_node_text(function.child_by_field_name("name") or function)
    call_count = sum(command.words[0].text == name for command in commands)
    fork_match = re.search(
        rf"(?<!\w){re.escape(name)}\s*(\|(?!\|)|&(?![&>]))", get_node_text(function)
    )
    return call_count > 1 and bool(fork_match)
