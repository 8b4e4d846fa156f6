"""Converts HTML on stdin to Markdown on stdout.

The converter is a subprocess, because dense markup can take minutes and a thread cannot be killed.
"""

import math
import signal
import sys
import warnings
from contextlib import suppress
from urllib.parse import urljoin

from bs4 import BeautifulSoup, ParserRejectedMarkup, UnusualUsageWarning
from markdownify import MarkdownConverter

_HIDDEN_TAGS = ("script", "style", "template", "noscript", "svg", "iframe")
# Block elements that markdownify does not separate with line breaks.
_BLOCK_TAGS = ("title", "nav", "header", "footer", "main", "aside")


def convert_html(body: bytes, charset: str, url: str) -> str:
    document = BeautifulSoup(body, "html.parser", from_encoding=charset or None)
    for tag in document.find_all(_HIDDEN_TAGS):
        tag.extract()
    for tag in document.find_all(_BLOCK_TAGS):
        tag.name = "div"
    if base_tag := document.find("base", href=True):
        with suppress(ValueError):
            url = urljoin(url, str(base_tag["href"]))
    for tag in document.find_all(("a", "img")):
        attribute_name = "href" if tag.name == "a" else "src"
        target = str(tag.attrs.pop(attribute_name, ""))
        if target and not target.startswith(("data:", "javascript:")):
            with suppress(ValueError):
                tag[attribute_name] = urljoin(url, target)
    converter = MarkdownConverter(
        heading_style="atx", escape_underscores=False, escape_asterisks=False
    )
    return str(converter.convert_soup(document)).strip()


def main(charset: str, url: str, timeout_seconds: str) -> None:
    signal.alarm(
        math.ceil(min(float(timeout_seconds), 3600))
    )  # in case the parent process has exited
    warnings.simplefilter("ignore", UnusualUsageWarning)
    try:
        markdown = convert_html(sys.stdin.buffer.read(), charset, url)
    except RecursionError:
        sys.exit(
            f"the HTML is nested too deeply for the recursion limit of {sys.getrecursionlimit():,}"
        )
    except ParserRejectedMarkup:
        sys.exit("the HTML parser rejected the markup")
    sys.stdout.buffer.write(markdown.encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
