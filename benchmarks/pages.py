"""Rewrites the marked blocks of the README and the docs from the recorded results.

A block is whatever lies between `<!-- figures: NAME -->` and `<!-- /figures -->`.
"""

import re
from pathlib import Path

from benchmarks import model_tables, tables
from benchmarks.reading import results_from
from benchmarks.registry import ADDED

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
BLOCK = re.compile(r"(<!-- figures: ([\w-]+) -->\n).*?(<!-- /figures -->)", re.DOTALL)
NOT_RECORDED = "Not recorded yet.\n"

OF_ALL_SUITES = {"overview": tables.overview, "misses": tables.misses, "origin": tables.origin}
OF_MODELS = {"models-headline": model_tables.headline, "models": model_tables.both_ways}
OF_ONE_SUITE = {block: (suite, show) for suite, each in ADDED.items() for block, show in each.tables.items()}
_SUITES = *(line[1] for line in tables.OVERVIEW), *(each[0] for each in OF_ONE_SUITE.values())
SHOWN = [*dict.fromkeys(_SUITES), *model_tables.SUITES]
"""The suites that the docs show."""


def recorded():
    return {path.stem: results_from(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}


def block(name, results):
    if name in OF_ALL_SUITES:
        return OF_ALL_SUITES[name](results)
    if name in OF_MODELS:
        return OF_MODELS[name](results) if results.keys() >= set(model_tables.SUITES) else NOT_RECORDED
    suite, show = OF_ONE_SUITE[name]
    return show(results[suite]) if suite in results else NOT_RECORDED


def pages():
    return [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def rewritten(text, results):
    # Markdown needs a blank line between a comment and a table.
    return BLOCK.sub(lambda found: f"{found[1]}\n{block(found[2], results)}\n{found[3]}", text)


def main():
    results = recorded()
    for page in pages():
        page.write_text(rewritten(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()
