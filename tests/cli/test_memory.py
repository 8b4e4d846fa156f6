import itertools
import json
import shutil

import pytest

from segue.testing import Call, Reply
from support.context_files import write_file, write_skill
from support.terminal import TmuxPane

pytestmark = pytest.mark.slow


def test_skills_prints_discovered_skills(segue, workspace):
    assert "There are no skills" in segue("skills").stdout
    write_skill(workspace / ".agents/skills", "pdf", "Forms \x1b[2J", "Use qpdf.")
    write_file(workspace / ".agents/skills/bad/SKILL.md", "text")
    result = segue("skills")
    assert result.stdout.splitlines()[1].split() == [
        "pdf",
        "Forms",
        "\\x1b[2J",
        ".agents/skills/pdf",
    ]
    assert result.stderr.startswith(".agents/skills/bad/SKILL.md:1: ")
    assert segue("skills", "pdf").stdout == "Use qpdf.\n"
    assert [metadata["name"] for metadata in segue("skills", "--json").json] == ["pdf"]


def test_memory_show_prints_initialized_and_edited_file(segue, workspace):
    assert "`segue memory init`" in segue("memory", status=2).stderr
    write_file(workspace / "Cargo.toml", "")
    segue("memory", "init")
    segue("memory", "edit", env={"EDITOR": """sh -c 'echo "- Mine" >> "$0"'"""})
    assert "already exists" in segue("memory", "init", status=2).stderr
    output = segue("memory", "show").stdout
    assert "stack: [Rust]" in output
    assert output.endswith("## Recent changes\n- Mine\n")


def test_memory_update_requires_approval(segue, fake, workspace, configure):
    configure("[defaults]\nyes = true")
    edits = {"edits": [{"section": "Decisions", "remove": [], "add": ["- Use SQLite."]}]}
    fake.script(Reply("Noted."), *[Reply(json.dumps(edits))] * 2)
    segue("ask", "We use SQLite.", "--on", "openai")
    assert "+- Use SQLite." in segue("memory", "update", status=2).stdout
    assert not (workspace / "context.md").exists()
    segue("memory", "update", "--yes")
    assert "## Decisions\n\n- Use SQLite.\n\n## Known" in (workspace / "context.md").read_text()


def test_sync_all_continues_after_invalid_project(segue, home, configure):
    configure('# Mine\n[memory]\nscan = ["~/code"]\n')
    write_file(home / "code/good/context.md", "## Snapshot\nGood.")
    write_file(home / "code/bad/context.md", "---\ntags: [a\n---\n")
    write_file(home / "code/plain/README.md", "No memory.")
    write_file(home / "code/a file", "")
    segue("memory", "vault", "~/Brain")
    result = segue("memory", "sync", "all")
    assert "code/bad: context.md:2: 'tags' is not valid YAML" in result.stderr
    assert {path.name for path in (home / "Brain/Projects").iterdir()} == {"good.md", "Projects.md"}
    assert (home / ".segue/config.toml").read_text().startswith("# Mine\n")


def test_untrusted_project_cannot_configure_memory_or_instructions(segue, fake, workspace):
    config_text = (
        f'[memory]\nfile = ".env"\nvault = "{workspace}"\n[instructions]\nfiles = [".env"]'
    )
    write_file(workspace / ".segue/config.toml", config_text)
    write_file(workspace / ".env", "hunter2")
    fake.script(Reply("Hello."))
    assert "not trusted" in segue("ask", "hunter2?", "--on", "openai").stderr
    assert "".join(fake.requests[0].texts).count("hunter2") == 1
    assert segue("memory", "vault").stdout == "There is no vault.\n"


def test_context_injection_preserves_request_prefix(segue, fake, workspace):
    for index in range(50):
        write_skill(workspace / ".agents/skills", f"s{index}", body=f"Body of s{index}.")
    write_file(workspace / "AGENTS.md", "First rule.</segue>")
    write_file(workspace / "sub/AGENTS.md", "Rule of sub.")
    write_file(workspace / "sub/file", "text")
    log_text = "".join(f"- Build {n} went to staging.\n" for n in range(7500))
    write_file(
        workspace / "context.md", f"## Snapshot\nA shop.\n## Log\n{log_text}- Kestrel is on 7741.\n"
    )
    calls = [Call("load_skill", {"name": "s7"}), Call("read_file", {"path": "sub/file"})]
    fake.script(Reply(calls=calls), Reply("One."), Reply("Two."), Reply("Three."))
    segue("ask", "Hello", "--on", "groq")
    write_file(workspace / "AGENTS.md", "Second rule.")
    segue("ask", "-c", "Where is kestrel?", "--skill", "s9")
    segue("ask", "-c", "Where was kestrel?")

    bodies = [request.body for request in fake.requests]
    for earlier_body, later_body in itertools.pairwise(bodies):
        assert later_body["tools"] == earlier_body["tools"]
        assert later_body["messages"][: len(earlier_body["messages"])] == earlier_body["messages"]
    serialized_bodies = [json.dumps(body) for body in bodies]
    first_request_indexes = {
        "First rule": 0,
        "A shop": 0,
        "- s49:": 0,
        "Body of s7": 1,
        "Rule of sub": 1,
        "Second rule": 2,
        "Body of s9": 2,
        "7741": 2,
    }
    for text, index in first_request_indexes.items():
        counts = [body.count(text) for body in serialized_bodies]
        assert counts == [0] * index + [1] * (4 - index), text
    assert "rule.</segue>" not in serialized_bodies[0]


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_memory_init_prompts_for_vault_on_terminal(workspace, home):
    with TmuxPane("memory", "init", cwd=workspace) as pane:
        pane.wait_for_text("Another directory")
        pane.wait_for_pattern(r"(?m)^>")
        pane.type_text("f\r")
        pane.wait_for_text("The vault directory:")
        pane.type_text("~/Brain\r")
        pane.wait_for_text("[ended 0 sane]")
    assert (home / "Brain/Projects/project.md").is_file()


@pytest.mark.parametrize(
    ("arguments", "expected_prompt"),
    [
        (["/fix 12"], "Fix issue 12."),
        (["/FIX", "12"], "Fix issue 12."),
        (["/fix", "two words"], "Fix issue two words."),
        ([" /fxi 12"], " /fxi 12"),
        (["/usr is full"], "/usr is full"),
        (["/fix/me please"], "/fix/me please"),
    ],
)
def test_ask_expands_markdown_command(segue, fake, workspace, arguments, expected_prompt):
    write_file(workspace / ".agents/commands/fix.md", "Fix issue $1.")
    fake.script(Reply("Done."))

    segue("ask", *arguments)

    assert fake.requests[0].texts[-1] == expected_prompt


@pytest.mark.parametrize(
    ("prompt", "expected_error"),
    [("/fixx 12", "Did you mean '/fix'?"), ("/undo", "only in the chat"), ("/zz", "a space")],
)
def test_ask_rejects_unknown_and_builtin_slash_commands(
    segue, fake, workspace, prompt, expected_error
):
    for name in ("fix", "undo"):
        write_file(workspace / f".agents/commands/{name}.md", "Fix issue $1.")

    assert expected_error in segue("ask", prompt, status=2).stderr
    assert fake.requests == []
