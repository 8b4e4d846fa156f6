from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from segue.core.entries import CompactionEntry, MessageEntry
from segue.core.errors import StoreError, UsageError
from segue.core.messages import ImagePart, ModelOrigin, ReasoningPart, ToolCall
from segue.formats.export import export_session, write_export
from segue.store.sessions import SessionStore
from support.session_store import (
    add_session,
    create_reply,
    create_tool_call,
    create_tool_result,
    create_two_turns,
    create_user_message,
)

INJECTION_PAYLOADS = [
    '"><script>alert(1)</script><img src=//example.invalid onerror=alert(1)>',
    "![x](http://example.invalid/x.png) [y](javascript:alert(1))",
    "![x][far]\n\n[far]: http://example.invalid/x.png",
    "</pre></details><style>*{display:none}</style><!--",
    "````\n<iframe src=x>",
    "```\nnever closed \x1b[2J",
]


class ParsedHtmlPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def render_session(format_name, *entries, **options):
    store = SessionStore(None)
    return "".join(
        export_session(store, add_session(store, "one", *entries, **options), format_name)
    )


@pytest.mark.parametrize("text", INJECTION_PAYLOADS)
@pytest.mark.parametrize("format_name", ["html", "markdown"])
def test_injected_markup_is_neutralized_in_every_field(format_name, text):
    document = render_session(
        format_name,
        create_user_message(text),
        MessageEntry("user", (ImagePart(text, text), ImagePart("image/png", text))),
        create_reply(
            text,
            ReasoningPart(text),
            ToolCall("a", text, {text: text}),
            origin=ModelOrigin(*[text] * 3),
        ),
        create_tool_result("a", text, name=text),
        create_tool_result("orphan", text, name=text),
        CompactionEntry(2, text),
        create_reply("The end."),
        source=text,
    )
    page = ParsedHtmlPage(document if format_name == "html" else MarkdownIt().render(document))
    assert not {"script", "img", "iframe"} & set(page.tags)
    assert page.tags.count("style") == int(format_name == "html")
    assert page.tags.count("h2") == 4
    for name, value in page.attributes:
        assert not name.startswith(("on", "src"))
        assert name != "href" or value.startswith(("#m", "http://example.invalid"))
    assert "\x1b" not in document
    assert text[:3] in page.text
    assert page.text.rstrip().endswith("The end.")


def test_html_export_renders_markdown():
    page = ParsedHtmlPage(render_session("html", create_reply("**Bold**\n\n|a|\n|-|\n|b|")))
    assert {"strong", "table"} <= set(page.tags)


def test_html_export_embeds_images():
    message = MessageEntry("user", (ImagePart("image/png", "AAAA"),))
    page = ParsedHtmlPage(render_session("html", message))
    assert ("src", "data:image/png;base64,AAAA") in page.attributes


def test_html_export_renders_each_result_after_its_call():
    pending_call = create_reply(create_tool_call("c"))
    page = ParsedHtmlPage(render_session("html", *create_two_turns(), pending_call))
    expected_order = ["one.py", "second line", "two.py", "No such file", "A typo.", "no result"]
    assert sorted(expected_order, key=page.text.index) == expected_order


def test_length_stop_is_labelled_incomplete():
    reply = create_reply("Partial", stop="length")
    assert "· incomplete*" in render_session("markdown", reply)


def test_unknown_export_format_is_rejected():
    with pytest.raises(UsageError, match="Unknown export format 'pdf'"):
        render_session("pdf", create_user_message("a"))


def test_markdown_export_preserves_reply_verbatim():
    markdown = "Use `Vec<T>`:\n\n```rust\n#![allow(unused)]\nlet a = vec![1];\n```"
    assert f"*\n\n{markdown}\n\n" in render_session(
        "markdown", create_user_message("How?"), create_reply(markdown)
    )


def test_failed_export_leaves_directory_unchanged(tmp_path):
    def generate_failing_chunks():
        yield "half"
        raise StoreError("gone")

    (path := tmp_path / "out").write_text("old")
    with pytest.raises(StoreError):
        write_export(generate_failing_chunks(), str(path), should_overwrite=True)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
