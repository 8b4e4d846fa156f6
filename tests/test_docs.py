"""Tests that the manual matches the program."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from segue.config.loader import load_settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"])


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_generated_reference_is_up_to_date(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/reference.py", tmp_path], check=True)

    for name in ("cli.md", "config.md"):
        assert (tmp_path / name).read_text() == (ROOT / "docs/reference" / name).read_text()


def test_every_config_key_outside_defaults_is_documented():
    reference_text = (ROOT / "docs/reference/config.md").read_text()
    manual_text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    keys = re.findall(
        r"^\| `(\w+)`",
        re.sub(r"## defaults.*?##", "", reference_text, flags=re.DOTALL),
        re.MULTILINE,
    )

    assert [
        key for key in keys if not re.search(rf"`{key}\b|\b{key} =|\.{key}\]", manual_text)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", read_prose(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_configuration_example_loads(configure, workspace):
    examples = [
        e for p in PAGES for e in re.findall(r"```toml\n(\[.*?)```", p.read_text(), re.DOTALL)
    ]
    for example in examples:
        configure(example)
        load_settings(str(workspace))

    assert len(examples) > 5


@pytest.mark.slow
def test_man_page_and_shell_completion_include_verbs(segue, home):
    segue("install-man")
    completion_variables = {
        "_SEGUE_COMPLETE": "bash_complete",
        "COMP_WORDS": "segue hand",
        "COMP_CWORD": "1",
    }

    assert (home / ".local/share/man/man1/segue.1").read_text() == segue("man").stdout
    assert '.SH "SEGUE HANDOFF"' in segue("man").stdout
    assert "_SEGUE_COMPLETE" in segue("completion", "zsh").stdout
    assert "move between model providers" in segue("man").stdout.split(".SH SYNOPSIS")[0]
    assert segue("help", "ask").stdout == segue("ask", "--help").stdout
    script = segue("completion", "bash").stdout + "complete -p segue"
    assert "-o default" in subprocess.check_output(["bash", "-c", script], text=True)
    assert segue(env=completion_variables).stdout.split() == ["plain,handoff"]


def collect_source_names():
    """Return the module-level names in the source, and `Class.member` for each class member."""
    names = set()
    for path in (ROOT / "src/segue").rglob("*.py"):
        for name, node in iterate_definitions(ast.parse(path.read_text())):
            names.add(name)
            if isinstance(node, ast.ClassDef):
                names.update(f"{name}.{member}" for member, _ in iterate_definitions(node))
    return names


def iterate_definitions(parent):
    for node in parent.body:
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name, node
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                yield name, node


@pytest.mark.slow
def test_classes_and_methods_on_architecture_page_exist():
    names = re.findall(r"`([A-Z][a-z]\w*(?:\.\w+)?)`", read_prose(ROOT / "docs/architecture.md"))

    assert len(names) > 40
    assert set(names) - collect_source_names() == set()


def test_paths_on_architecture_page_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", read_prose(ROOT / "docs/architecture.md"))
    roots = (ROOT, ROOT / "src/segue")

    assert len(paths) > 10
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
