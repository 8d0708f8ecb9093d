"""Each kernel at sizes around its vectors, with all of its memory against protected pages.

A stray access ends the test run with a segmentation fault, and pytest's fault handler names the test.
"""

import pkgutil

import pytest
from support.catalogue import CATALOGUE
from support.pages import guarded_memory

from flashpool._cpu import strategies
from flashpool._jit.instruction_sets import sets_of_host

# The quick suite takes one entry for each kernel.
QUICK = {entry.kernel: entry for entry in CATALOGUE}
ENTRIES = [
    pytest.param(entry, marks=[pytest.mark.slow] * (entry is not QUICK[entry.kernel])) for entry in CATALOGUE
]


@pytest.mark.parametrize("entry", ENTRIES, ids=str)
def test_kernel_stays_inside_its_memory(entry, isa, tuned):
    for size in entry.sizes_around(isa.lanes(entry.dtype)):
        check = entry.checker(size)
        for at_end in (False, True):
            with guarded_memory(at_end) as allocate:
                check(allocate=allocate, special=at_end and size % 2 == 1)


def test_catalogue_reaches_every_strategy(tuned):
    modules = {f"{strategies.__name__}.{module.name}" for module in pkgutil.iter_modules(strategies.__path__)}
    launchers = {name for name in modules if hasattr(pkgutil.resolve_name(name), "launch")}
    steps = [step for entry in CATALOGUE for step in entry.steps(sets_of_host()[0])]
    assert launchers and launchers <= {step.launch.generator.__module__ for step in steps}
