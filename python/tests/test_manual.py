"""The manual points only at what exists."""

import re
import subprocess
import sys

import pytest

from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_map_names_real_files():
    files = [str(path) for folder in ("crates", "python") for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/.-]+\.rs|\w+/src/[\w/]+)`", (ROOT / "ARCHITECTURE.md").read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_guarantees_name_real_tests():
    code = "".join(path.read_text() for path in ROOT.glob("crates/*/tests/**/*.rs"))
    named = re.findall(r"`([a-z]+(?:_[a-z0-9]+){3,})_?…?`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 50
    assert [name for name in named if name not in code] == []


def test_the_chart_shows_the_current_figures():
    assert subprocess.run([sys.executable, ROOT / "scripts/chart.py", "--check"]).returncode == 0
