import json
import re

import pytest
import yaml

from segue.context.memory.vault import NoteVault, find_obsidian_vaults
from segue.context.memory.vault_notes import create_project_card
from segue.core.errors import UsageError
from support.context_files import write_file


def create_card(path, front_matter="stack: [Python]", body="## Snapshot\nA tool."):
    return create_project_card(path, f"---\n{front_matter}\n---\n{body}", "context.md")


@pytest.fixture
def root(workspace):
    return workspace


def sync_cards(root, *cards, cards_dir="Projects"):
    return NoteVault(str(root), cards_dir).sync_cards(cards)


def read_notes(root):
    return {str(p.relative_to(root))[:-3]: p.read_text() for p in root.rglob("*.md") if p.is_file()}


def extract_links(text):
    return re.findall(r"(?<!\\)\[\[(.*?)\|", text)


def test_cards_hubs_and_dashboard_are_linked_across_syncs(root):
    work_section = "## Current work\n### Now\n- [ ] Refunds\n- Tax\n### Next\n- Later"
    sync_cards(
        root,
        create_card("/x/shop", "stack: [Python]\narea: web", work_section),
        cards_dir="P/segue",
    )
    sync_cards(
        root,
        create_card("/x/cli", "stack: python\ntags: ['#fun']"),
        create_card("/x/far", "stack: Go"),
        cards_dir="P/segue",
    )
    notes = {name.removeprefix("P/segue/"): text for name, text in read_notes(root).items()}
    assert set(notes) == {
        "shop", "cli", "far", "Projects", "Stack/python", "Stack/Go", "Areas/web", "Tags/fun",
    }  # fmt: skip
    assert extract_links(notes["shop"].partition("## Related projects")[2]) == ["P/segue/cli"]
    assert extract_links(notes["Stack/python"]) == ["P/segue/cli", "P/segue/shop"]
    assert "Related" not in notes["far"]
    assert "- Now: Refunds; Tax\n" in notes["Projects"]
    assert {link for text in notes.values() for link in extract_links(text)} <= set(
        read_notes(root)
    )


def test_renamed_project_retains_its_note_name(root):
    sync_cards(root, create_card("/a/app"), create_card("/b/App"), create_card("/c/projects"))
    original_inodes = {path: path.stat().st_ino for path in root.rglob("*.md")}
    sync_cards(root, create_card("/b/App"))
    assert original_inodes == {path: path.stat().st_ino for path in root.rglob("*.md")}
    sync_cards(
        root, *(create_card(path, "name: new") for path in ("/a/app", "/b/App", "/c/projects"))
    )
    names = ("app", "App (2)", "projects (2)", "Projects")
    assert set(read_notes(root)) == {f"Projects/{name}" for name in names}


def test_user_notes_and_symlinks_are_not_modified(root):
    sync_cards(root, create_card("/x/other"), cards_dir="Elsewhere")
    write_file(root / "Projects/Projects.md", "---\ngenerated_by: another\n---\nMine")
    write_file(root / "Projects/Stack/python.md", "Mine\ngenerated_by: segue\n")
    (root / "Projects/app.md").symlink_to("../Elsewhere/other.md")
    (root / "Projects/app (2).md").symlink_to("../dangling.md")
    original_notes = read_notes(root)
    assert sync_cards(root, create_card("/x/app")) == []
    synced_notes = read_notes(root)
    assert synced_notes.items() > original_notes.items()
    added_names = {"Projects/app (3)", "Projects/Projects (2)", "Projects/Stack/Python (2)"}
    assert synced_notes.keys() - original_notes.keys() == added_names


def test_edited_or_copied_note_is_not_overwritten(root):
    sync_cards(root, create_card("/x/app"))
    card_path, hub_path = root / "Projects/app.md", root / "Projects/Stack/Python.md"
    copy_path = write_file(root / "Projects/a copy.md", card_path.read_text())
    edited_paths = [
        write_file(path, path.read_text() + "My remark.\n") for path in (card_path, hub_path)
    ]
    original_texts = [path.read_text() for path in (copy_path, *edited_paths)]
    assert sync_cards(root, create_card("/x/app", "stack: Go")) == ["app"]
    assert [path.read_text() for path in (copy_path, *edited_paths)] == original_texts


def test_note_with_crlf_line_endings_is_still_regenerated(root):
    sync_cards(root, create_card("/x/app"))
    card_path = root / "Projects/app.md"
    write_file(card_path, card_path.read_text().replace("\n", "\r\n"))
    assert sync_cards(root, create_card("/x/app", "stack: Go")) == []
    assert "Stack/Go" in card_path.read_text()


@pytest.mark.parametrize("cards_dir", ["../out", "/tmp", "a|b", "linked", "linked/sub", "hubs"])
def test_cards_dir_outside_vault_or_through_symlink_is_rejected(root, cards_dir):
    (external_directory := root.parent / "out").mkdir()
    (root / "linked").symlink_to(external_directory)
    (root / "hubs").mkdir()
    (root / "hubs/Stack").symlink_to(external_directory)
    with pytest.raises(UsageError, match="cards_dir"):
        sync_cards(root, create_card("/x/app"), cards_dir=cards_dir)
    assert list(external_directory.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["../../escape", "a]] ![[b|c#d", "x\n---\ngenerated_by: me", "..", "é" * 300, "yes", "a\0\x1b",
     "`$=dv.x()` <img src=x> <% tp %>", "a: 'b' #c"],
)  # fmt: skip
def test_project_metadata_is_escaped_in_notes(root, name):
    name_json = json.dumps(name)
    sync_cards(
        root,
        create_card("/x/app", f"name: {name_json}\ntags: [{name_json}]", f"## Snapshot\n{name}"),
    )
    notes = read_notes(root)
    assert sync_cards(root) == []
    assert read_notes(root) == notes
    assert sorted(name.count("/") for name in notes) == [1, 1, 2]
    for text in notes.values():
        _, block, body = re.split(r"(?m)^---\n", text)
        fields = yaml.safe_load(block)
        assert fields["generated_by"] == "segue"
        assert isinstance(fields.get("name", ""), str)
        assert set(extract_links(body)) <= set(notes)
        assert not re.search(r"(?<!\\)[`<$]|!\[", body)


def test_vaults_are_read_from_obsidian_settings(home, root):
    assert find_obsidian_vaults() == []
    settings = {"vaults": {"1": {"path": str(root), "ts": 1}, "2": {"path": str(root / "gone")}}}
    write_file(home / ".config/obsidian/obsidian.json", json.dumps(settings))
    write_file(home / "Library/Application Support/obsidian/obsidian.json", "[broken")
    assert find_obsidian_vaults() == [str(root)]
