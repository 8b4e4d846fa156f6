import pytest
from hypothesis import given
from hypothesis import strategies as st

from segue.context.memory.excerpts import MemoryIndex
from segue.context.memory.sections import parse_sections
from support.context_files import ContextRecorder, write_file

MEMORY_TEXT = """\
---
stack: [Python]
---
# Shop
## 📌 1. SNAPSHOT
A web shop.
## Current Work:
### Now
Refunds.
## Architecture
`parseConfig` reads the café's settings.
```sh
# Snapshot
make 数据库迁移
```
Decisions
---------
Payments go through Stripe.
"""
EXCERPTS_TOPIC = "memory excerpts"


def test_head_is_always_sent_and_matching_section_is_sent_once(workspace):
    write_file(workspace / "context.md", MEMORY_TEXT)
    recorder = ContextRecorder(workspace)
    [head] = recorder.submit_prompt("Is it the one that we have?").values()
    assert "stack: [Python]" in head
    assert "A web shop." in head
    assert head.endswith("Refunds.\n\n2 sections left out: [Architecture] [Decisions]")
    [excerpts] = recorder.submit_prompt("How is a payment made?").values()
    assert excerpts.endswith(
        ":\n\n[Decisions]\nPayments go through Stripe.\n\n[1 other part of the file left out.]"
    )
    assert recorder.submit_prompt("Stripe") == {}
    assert ContextRecorder(workspace, entries=recorder.entries).submit_prompt("Stripe") == {}
    persistent_entries = [entry for entry in recorder.entries if entry.is_persistent]
    assert ContextRecorder(workspace, entries=persistent_entries).submit_prompt("Stripe") == {
        EXCERPTS_TOPIC: excerpts
    }


@pytest.mark.parametrize(
    "prompt",
    ["parse_config", "CAFE", "数据库迁移怎么做", "the architecture?", '"setting* NEAR( OR -x ^',
     "log line\n" * 9000 + "settings?"],
    ids=lambda prompt: prompt[-12:],
)  # fmt: skip
def test_prompt_matches_across_case_accents_and_scripts(workspace, prompt):
    write_file(workspace / "context.md", MEMORY_TEXT)
    excerpts = ContextRecorder(workspace).submit_prompt(prompt)[EXCERPTS_TOPIC]
    assert "parseConfig" in excerpts
    assert "Stripe" not in excerpts


def test_memory_file_changes_are_sent(workspace):
    path = write_file(workspace / "context.md", MEMORY_TEXT)
    recorder = ContextRecorder(workspace)
    recorder.submit_prompt("payments")
    write_file(path, MEMORY_TEXT.replace("Stripe", "Adyen"))
    [excerpts] = recorder.submit_prompt("payments").values()
    assert "Adyen" in excerpts
    path.unlink()
    assert "memory is gone" in recorder.submit_prompt()["memory"]


def test_memory_settings_select_the_file_or_disable_it(workspace):
    write_file(workspace / "docs/notes.md", MEMORY_TEXT)
    assert "memory" in ContextRecorder(workspace, memory={"file": "docs/notes.md"}).submit_prompt()
    assert (
        ContextRecorder(
            workspace, memory={"file": "docs/notes.md", "enabled": False}
        ).submit_prompt()
        == {}
    )


def test_symlink_outside_project_is_not_followed(workspace):
    (workspace / "context.md").symlink_to(write_file(workspace.parent / "private.md", MEMORY_TEXT))
    recorder = ContextRecorder(workspace)
    assert recorder.submit_prompt("Stripe") == {}
    assert recorder.notices == ["context.md resolves outside the project, so it is not read."]


@pytest.mark.parametrize("context_window", [4000, 200_000])
@pytest.mark.parametrize(
    ("heading", "separator"),
    [("## Snapshot\nA shop.\n", "\n## Entry\n"), ("## Log\n", "\n- "), ("## Snapshot\n", "\n"),
     ("", " ")],
)  # fmt: skip
def test_match_at_end_of_large_file_is_retrieved(workspace, heading, separator, context_window):
    filler_lines = [
        f"The staging server got build {n} and the port check passed." for n in range(3500)
    ]
    text = heading + separator.join([*filler_lines, "The staging port for Kestrel is 7741."])
    assert len(text) > 200_000
    write_file(workspace / "context.md", text)
    recorder = ContextRecorder(workspace, window=context_window)
    injected_texts = recorder.submit_prompt("Which port does kestrel use on the staging server?")
    assert "7741" in injected_texts[EXCERPTS_TOPIC]
    assert all(
        len(text.encode()) < min(8000, context_window // 4) + 400
        for text in injected_texts.values()
    )
    assert recorder.submit_prompt("Which port does kestrel use on the staging server?") == {}


PARTS = ["# T\n", "## Snapshot\n", "## B\n", "```\n", "---\n", "===\n", "\n", "é ", "字", "x\n"]


@given(st.lists(st.sampled_from(PARTS), max_size=150))
def test_every_word_is_in_the_head_or_a_chunk(parts):
    text = "".join(f"{part}w{n}\n" if n % 3 == 0 else part for n, part in enumerate(parts))
    sections, memory_index = parse_sections(text), MemoryIndex(text, 200)
    assert "".join(section.text for section in sections) == text
    retained_text = "".join(
        "".join([memory_index.head, *(p.partition("\n")[2] for p in memory_index.chunks)]).split()
    )
    assert all(
        word in retained_text
        for section in sections
        for word in section.body.split()
        if word.isalnum()
    )
