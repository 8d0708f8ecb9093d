"""Rewrites the marked blocks of the README and the docs from the recorded results.

A block is whatever lies between `<!-- figures: NAME -->` and `<!-- /figures -->`.
"""

import re
from pathlib import Path

from benchmarks import tables
from benchmarks.reading import results_from
from benchmarks.registry import ADDED, EVERY_SUITE

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- /figures -->)", re.DOTALL)

# For each block, the file of results that it shows, and how.
SOURCES = {
    "headline": ("workloads", tables.headline),
    "machine": ("workloads", tables.machine),
    "sweep": ("sweep", tables.losses),
    **{suite: (suite, tables.each_case) for suite in ("workloads", "models", "family", *ADDED)},
    **{block: (suite, show) for suite, each in ADDED.items() for block, show in each.tables.items()},
}


def recorded():
    return {path.stem: results_from(path.read_text()) for path in RESULTS.glob("*.json")}


def targets(results):
    """Every suite's targets. A suite that has not been recorded says so."""
    sections = []
    for name, suite in EVERY_SUITE.items():
        judged = [figure for figure in results[name].figures if figure.target] if name in results else []
        body = (
            tables.verdicts(judged) + tables.measured_on(results[name]) if judged else "Not recorded yet.\n"
        )
        sections.append(f"### {name}\n\n`{name}` measures {suite.about}.\n\n{body}")
    return "\n".join(sections)


def block(name, results):
    if name == "targets":
        return targets(results)
    suite, show = SOURCES[name]
    return show(results[suite]) if suite in results else "Not recorded yet.\n"


def pages():
    return [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def rewritten(text, results):
    return BLOCK.sub(lambda found: found[1] + block(found[2], results) + found[3], text)


def main():
    results = recorded()
    for page in pages():
        page.write_text(rewritten(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()
