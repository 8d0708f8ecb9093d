"""A short tour of every kernel, in one process, for a platform on which the whole suite is too slow.

`make test-windows` and `make test-arm` run it. It runs only when named: `pytest tests/platform_checks.py`.
"""

import pytest
from support.catalogue import CATALOGUE
from support.fuzz import blocks
from support.isolation import ROOT
from test_docs import program_of

import flashpool
from flashpool._cli import main
from flashpool._cpu.shared import job
from flashpool._engine import dispatch
from flashpool._jit.instruction_sets import sets_of_host
from flashpool._torch.tensors import DTYPES

CALLS_OF_EACH_FAMILY = 25


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """With the back end forced, a call that it declines is an error."""
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")


def test_the_readmes_example():
    # The block undoes the example's `enable`.
    with flashpool.enabled([]), dispatch.recording() as ran:
        exec(program_of(ROOT / "README.md"), {})
    assert {choice.backend for choice in ran} == {"cpu"}


@pytest.mark.parametrize("isa", sets_of_host(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("entry", CATALOGUE, ids=str)
def test_catalogue(entry, isa, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_ISA", isa.name)
    monkeypatch.setattr(job, "SMALL_TENSOR", 0)
    check = entry.checker(max(entry.sizes or [4 * isa.lanes(DTYPES[entry.dtype]) + 3]))
    for special in (False, True):
        check(special=special)


@pytest.mark.parametrize(
    "combination", blocks.combinations(0)[: len(blocks.FAMILIES)], ids=lambda each: each[0][1]
)
def test_a_slice_of_the_fuzzer(combination):
    calls = blocks.block(0, combination, CALLS_OF_EACH_FAMILY)
    assert sum(call.check() for call in calls) > len(calls) / 2


def test_the_commands(capsys):
    main(["info"])
    assert "kernel cache" in capsys.readouterr().out
    main(["bench", "max_pool2d(1x8x64x64, 2)"])
    assert "direct" in capsys.readouterr().out
