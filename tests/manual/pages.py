"""Reads the manual's Markdown."""

import re

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def read(name):
    return (ROOT / name).read_text()


def blocks(text):
    """Each fenced block's language and content."""
    return FENCE.findall(text)


def prose(text):
    return FENCE.sub("", text)


def section(text, heading):
    """From that heading to the next one of the second level."""
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", text, re.M | re.S)[1]


def tables(text):
    """Each table as a list of rows, with the header first, and each row as a list of cells."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, _rule, *rows = table.splitlines()
        split = (re.split(r"(?<!\\)\|", line)[1:-1] for line in (header, *rows))
        found.append([[cell.strip() for cell in cells] for cells in split])
    return found


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def anchors(text):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
