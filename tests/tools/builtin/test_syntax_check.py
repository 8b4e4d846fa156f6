import pytest

from segue.tools.builtin.read import ReadFileTool
from segue.tools.builtin.syntax_check import MAX_CHECKED_BYTES
from segue.tools.builtin.write import EditFileTool, WriteFileTool
from support.file_tools import DUMMY_KEY, DUMMY_KEY_SETTINGS, call_tool
from support.tools import create_tool_context


def replace_content(workspace, name, old_text, new_text):
    context = create_tool_context(workspace, **DUMMY_KEY_SETTINGS)
    if old_text is not None:
        (workspace / name).write_text(old_text)
        call_tool(ReadFileTool(context), path=name)
    return call_tool(WriteFileTool(context), path=name, content=new_text)


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "expected_line"),
    [
        ("a.py", "x = 1\n", "x = 1\ndef f(:\n", 2),
        ("a.py", None, "def f():\n    pass\nreturn 1\n", 3),
        ("a.py", None, 'x = 1\nprint(f"{x}"\n', 2),
        ("tool", None, "#!/usr/bin/env python3\nif x\n", 2),
        ("a.json", "{}", '{\n"a": "{{b}}"\n"c": 2}', 3),
        ("a.json", None, '{"a": 1,}', 1),
        ("a.json", "// c\n{}", '/* c\n*/\n{"a" 1}', 3),
        ("package.json", "{}", "{\n// c\n}", 2),
        ("a.toml", "a = 1\n", "a = 1\nb = \n", 2),
        ("a.toml", None, "a = 1\nb = [1,\n", 2),
        ("a.yml", "a: 1\n", "a: ${{ x }}\n b: 2\n", 2),
        ("a.sh", "true\n", "true\nif true; then\nfi\n", 3),
        ("tool", None, "#!/bin/sh\necho 'a\n", 2),
    ],
)
def test_new_syntax_error_is_reported_with_line(workspace, name, old_text, new_text, expected_line):
    result = replace_content(workspace, name, old_text, new_text)
    assert f"{name} now has a syntax error at line {expected_line}: " in result
    assert result.endswith(f"\n{expected_line}\t{new_text.splitlines()[expected_line - 1]}")
    assert (workspace / name).read_text() == new_text


@pytest.mark.parametrize(
    ("name", "old_text", "new_text"),
    [
        ("a.py", "print 'a'\n", "x = 1\nprint 'b'\n"),
        ("a.py", None, "\ufeffx = '\\d'\r\nawait y\r\n"),
        ("a.py", None, "type X = int\n"),
        ("a.py", None, "def f[T](x: T): ...\n"),
        ("a.py", None, 'print(f"{d["k"]}")\n'),
        ("a.py", None, "import {{ cookiecutter.name }}\n"),
        ("a.json", None, '{\n// c\n"url": "http://x/*", /* d */\n}'),
        ("tsconfig.json", "{}", '{"a": [1,],}'),
        ("a.json", None, '{"port": ${PORT}}'),
        ("a.json", "{}", ""),
        ("a.yaml", "a: 1\n", "{{- if .Values.x }}\na: 1\n{{- end }}\n"),
        ("a.yaml", None, "a: !Ref b\n---\nc: *d\n"),
        ("a.toml", None, "{% if x %}\na = 1\n{% endif %}\n"),
        ("a.sh", None, "for i do echo @(a|b); done\n"),
        ("a.sh", None, "#!/bin/zsh\nfor i (a b) echo $i\n"),
        ("a.txt", None, "def f(:"),
    ],
)
def test_valid_text_templates_and_existing_errors_are_not_reported(
    workspace, name, old_text, new_text
):
    assert "syntax error" not in replace_content(workspace, name, old_text, new_text)


def test_edit_reports_new_syntax_error(workspace):
    (workspace / "a.py").write_text("if x:\n    pass\n")
    result = call_tool(
        EditFileTool(create_tool_context(workspace)), path="a.py", old_string="x:", new_string="x"
    )
    assert "syntax error at line 1: expected ':'" in result


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.py", "open('{}', 'w')"),
        ("a.sh", "touch {0}\necho $(touch {0})"),
        ("a.yaml", "!!python/object/apply:os.mkdir ['{}']"),
    ],
)
def test_the_checked_text_is_not_executed(workspace, name, template):
    replace_content(workspace, name, None, template.format(workspace / "marker"))
    assert not (workspace / "marker").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fragment", "repeat_count"),
    [
        ("a.json", "[", 100_000),
        ("a.py", "-", 100_000),
        ("a.toml", "a.", 1000),
        ("a.toml", '"=".', 1000),
        ("a.py", "{", 20_000),
        ("a.sh", "echo $(true) )\n", 1001),
        ("a.py", "(\n", MAX_CHECKED_BYTES),
    ],
)
def test_text_exceeding_parser_limit_is_written_unchecked(workspace, name, fragment, repeat_count):
    assert replace_content(workspace, name, None, fragment * repeat_count) == f"Created {name}."


def test_secrets_in_quoted_line_are_masked(workspace, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", DUMMY_KEY)
    result = replace_content(workspace, "a.py", None, f"x = ({' ' * 180}'{DUMMY_KEY}'\n")
    assert "syntax error" in result
    assert DUMMY_KEY[:8] not in result
