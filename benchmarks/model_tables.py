"""The docs' tables of whole models, which are timed with freed memory kept in the heap, and without."""

from benchmarks.suites.whole_models import BEFORE_INDUCTOR, CSR, EAGER, ENABLED, HEADLINE, INDUCTOR
from benchmarks.tables import table
from flashpool._bench.results import OURS

SUITES = "heap-kept", "whole-models"
SPELLINGS = {ENABLED: "`enable()`", OURS: "back end"}


def pairs_of(results):
    """Each model's rows in inference and in training, by its description."""
    pairs = {}
    for row in results.rows:
        pairs.setdefault(row.call, []).append(row)
    return pairs


def gain(row, way):
    return row.seconds[EAGER] / row.seconds[way]


def gains(pair, way):
    return "/".join(f"{gain(row, way):.2f}" for row in pair) if way in pair[0].seconds else "-"


def ranked(results):
    """Each pair with the way that gains most, of the two that need no C++ compiler. The best comes first."""

    def joint(pair, way):
        return gain(pair[0], way) * gain(pair[1], way)

    best = [(pair, max(SPELLINGS, key=lambda way: joint(pair, way))) for pair in pairs_of(results).values()]
    return sorted(best, key=lambda each: -joint(*each))


def kept(row, way):
    return "→".join(f"{row.bytes_kept[who] / 1e6:.0f}" for who in (EAGER, way) if row.bytes_kept) or "-"


def headline(recorded):
    shown = {model.text for model in HEADLINE}
    lines = [
        [pair[0].call.partition(";")[0], *(f"{gain(row, way):.1f}x" for row in pair)]
        for pair, way in ranked(recorded["heap-kept"])
        if pair[0].call in shown
    ]
    return table(["model", "inference", "training"], lines)


def both_ways(recorded):
    usual, others = pairs_of(recorded["whole-models"]), (CSR, INDUCTOR, BEFORE_INDUCTOR)
    lines = [
        [
            *(pair[0].call, SPELLINGS[way], gains(pair, way), gains(usual[pair[0].call], way)),
            *(kept(pair[1], way), *(gains(pair, other) for other in others)),
        ]
        for pair, way in ranked(recorded["heap-kept"])
    ]
    return table(["model", "way in", "heap kept", "default allocator", "MB kept", *others], lines, 2)
