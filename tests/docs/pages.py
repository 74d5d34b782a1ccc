"""The manual's pages, parsed. A new file under docs/ is found by itself."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens(page: Path) -> list[Token]:
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page: Path) -> Iterator[Token]:
    return (child for token in tokens(page) for child in token.children or ())


def blocks(page: Path, language: str) -> list[str]:
    """Each is padded to its place in the page, so that a traceback gives the page's own line numbers."""
    return [
        "\n" * (token.map[0] + 1) + token.content
        for token in tokens(page)
        if token.type == "fence" and token.info == language
    ]


def code_spans(page: Path) -> list[str]:
    return [token.content for token in inline(page) if token.type == "code_inline"]


def links(page: Path) -> list[str]:
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
