"""Every page can be reached, and every link and reference to a page leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("docs", "spec", "benchmarks")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("contracts/*.md")])
PAGES += sorted(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))
SOURCES = ("tdml", "node", "client", "examples", "benchmarks", "docker", "tests", "contracts/src")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {path for path, _ in links(page) if path in PAGES} - set(reached)
    assert set(reached) == set(PAGES)


def test_the_pages_that_code_names_exist():
    files = [ROOT / name for name in ("Makefile", "Dockerfile", "docker-compose.yml")]
    for folder in SOURCES:
        files += (f for f in (ROOT / folder).rglob("*") if f.suffix in (".py", ".sol", ".sh"))
    named = {
        (file, name)
        for file in files
        for name in re.findall(r"\b(?:docs|spec)/[\w/-]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named
    assert [(file, name) for file, name in named if not (ROOT / name).exists()] == []
