"""Checks that the Markdown files lead only to pages, headings and source files that exist."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("examples/**/*.md")), *DOCS]
PACKAGE = ROOT / "src/sartor"
SOURCE_FOLDERS = {".ci", "benchmarks", "docs", "examples", "src", "tests", "tools"} | {
    each.name for each in PACKAGE.iterdir() if each.is_dir()
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    """Yields the page's blocks, each followed by the inline tokens in it."""
    for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield block
        yield from block.children or ()


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    found, parsed = set(), list(tokens(page))
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(each.content for each in parsed[index + 1].children)
            found.add(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return found


def relative_links(page):
    """Yields the file and the anchor of each link or image that stays in the repository."""
    for token in tokens(page):
        if target := token.attrGet("href") or token.attrGet("src"):
            url = urlsplit(target)
            if not url.scheme:
                path = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield path, unquote(url.fragment)


def source_paths(page):
    """Yields the words of the page's code that are paths of source files or folders.

    A Python file without a folder counts only as a whole code span, since the commands in
    examples name scripts that are the reader's own.
    """
    for token in tokens(page):
        if token.type == "code_inline" and re.fullmatch(r"[\w/]+\.py", token.content):
            yield token.content
        elif token.type in ("code_inline", "fence"):
            words = re.findall(r"[\w./-]*/[\w./-]*", token.content)
            yield from (word for word in words if word.split("/")[0] in SOURCE_FOLDERS)


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


@each_page
def test_source_paths_exist(page):
    """A path starts at the repository's root, at the package, or at the page's own folder."""
    bases = (ROOT, PACKAGE, page.parent)
    missing = [path for path in source_paths(page) if not any((b / path).exists() for b in bases)]
    assert missing == []


def test_the_readme_lists_every_page():
    linked = {path for path, _ in relative_links(ROOT / "README.md")}
    assert [page for page in DOCS if page not in linked] == []
