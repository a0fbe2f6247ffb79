"""Every link, path and file name in the README and in docs/ points to something that exists."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
FOLDERS = (
    "analysis",
    "benchmarks",
    "bpf",
    "docs",
    "gilscope",
    "scripts",
    "tests",
    "tracefile",
    "tracer",
    ".ci",
)
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./-]*")
BARE_NAME = re.compile(r"(?<![\w./-])\w+\.(?:py|h)\b")
USERS_FILES = {"analysis.py", "train.py"}  # examples, which need not be in the repository

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    """Returns a page without its blocks of code and output."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@each_page
def test_each_path_exists(page):
    paths = {path.rstrip(".") for path in PATH.findall(page.read_text())}
    assert {path for path in paths if not (CHECKOUT / path).exists()} == set()


def test_each_file_that_is_named_without_its_folder_exists():
    known = USERS_FILES | {path.name for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*")}
    named = {(page.name, name) for page in PAGES for name in BARE_NAME.findall(prose(page))}
    assert {(page, name) for page, name in named if name not in known} == set()
