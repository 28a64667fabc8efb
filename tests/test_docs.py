import re

import pytest

from tests.support.server import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


def anchors(page):
    """As GitHub makes them."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_and_benchmark_commands_lead_somewhere(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)\s]+)", text)
    assert [link for link in links if not leads_somewhere(page, link)] == []
    benchmarks = {path.stem for path in (ROOT / "benchmarks").iterdir()}
    assert set(re.findall(r"-m benchmarks\.([a-z_]+)", text)) <= benchmarks


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in readme] == []
