"""Every reference to a page leads somewhere."""

import re
import subprocess

import pytest

from tests.manual import pages
from tests.support.paths import ROOT


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", pages.prose(page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in pages.anchors(target.read_text())):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = pages.read("README.md")
    names = [str(page.relative_to(ROOT)) for page in pages.PAGES]
    assert [name for name in names if f"]({name})" not in readme] == ["README.md"]


def test_every_page_that_a_tracked_file_names_exists():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    command = "git", "grep", "-IoE", r"docs/[A-Za-z0-9_/-]+\.md"
    mentions = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [each for each in mentions if not (ROOT / each.rpartition(":")[2]).exists()] == []
