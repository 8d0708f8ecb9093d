"""The README and docs work as written."""

import re

import pytest
from support.isolation import run_python
from support.marks import quick_first

from benchmarks import pages

PAGES = pages.pages()


def name_of(page):
    return page.relative_to(pages.ROOT).as_posix()


def program_of(page):
    """The page's Python blocks in order, with all else blanked so that a traceback names the page's line."""
    lines, indent = [], None
    for line in page.read_text("utf-8").splitlines():
        if line.strip().startswith("```"):
            indent, line = (line.index("`") if line.strip() == "```python" else None), ""
        lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page", quick_first(1, [page for page in PAGES if program_of(page).strip()]), ids=name_of
)
def test_code_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program_of(page))
    run_python(script, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_figures_are_those_of_the_committed_results(page):
    assert pages.rewritten(page.read_text(), pages.recorded()) == page.read_text()
