"""A plugin of pytest's that runs a peer's installed tests with flashpool's functions in place of its own.

pytest -p support.stand_in --stand-in-for scipy.ndimage --pyargs scipy.ndimage.tests.test_filters
"""

import collections
import functools
import importlib
import inspect
import itertools
import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from flashpool import moving, ndimage


def in_byte_order(function):
    """bottleneck's main test would stop at this difference, and never reach most of its arrays."""

    @functools.wraps(function)
    def move(a, *arguments, **keywords):
        result = function(a, *arguments, **keywords)
        assert result.dtype.isnative
        return result if np.asarray(a).dtype.isnative else result.astype(a.dtype)

    return move


OURS = {
    "scipy.ndimage": {name: getattr(ndimage, name) for name in ndimage.__all__} | {"sum": ndimage.sum_labels},
    "bottleneck": {
        name: in_byte_order(getattr(moving, name)) for name in moving.__all__ if name != "move_quantile"
    },
}
SAMPLED_CASES = 10
SKIPS = pytest.skip.Exception, pytest.xfail.Exception


def pytest_addoption(parser):
    parser.addoption("--stand-in-for", choices=list(OURS))
    parser.addoption("--sample", action="store_true", help="run every test, but only some of its cases")
    parser.addoption("--outcomes", help="a file for each test's error and the functions that it called")


def pytest_configure(config):
    config.pluginmanager.register(StandIn(config.getoption("stand_in_for"), config.getoption("outcomes")))


def raises_any_text(*arguments, match=None, raises=pytest.raises, **keywords):
    """An error must have the peer's type, but its words are flashpool's own."""
    return raises(*arguments, **keywords)


class StandIn:
    def __init__(self, peer, path):
        self.path, self.called, self.outcomes = path, set(), {}
        self.names = re.compile(rf"(ndimage\.|bn\.|[\[-])({'|'.join(OURS[peer])})\b")
        module = importlib.import_module(peer)
        for name, function in OURS[peer].items():
            theirs, ours = getattr(module, name), self.noting(function)
            setattr(module, name, ours)
            if peer == "scipy.ndimage":  # Its tests look up which array libraries a function takes.
                table = importlib.import_module("scipy._lib._array_api").xp_capabilities_table
                table[ours] = table[theirs]
        pytest.raises = raises_any_text

    def noting(self, function):
        @functools.wraps(function)
        def noted(*arguments, **keywords):
            self.called.add(function.__name__)
            return function(*arguments, **keywords)

        return noted

    def pytest_collection_modifyitems(self, config, items):
        """Only the tests that name one of the functions, themselves or in their parameters."""
        source, cases = functools.cache(inspect.getsource), collections.defaultdict(list)
        for item in items:
            if found := self.names.search(item.name) or self.names.search(source(item.function)):
                cases[item.function, found[2]].append(item)
        for group in cases.values():
            random.Random(0).shuffle(group)
        most = SAMPLED_CASES if config.getoption("sample") else None
        items[:] = [item for group in cases.values() for item in group[:most]]
        if most and (module := sys.modules.get("bottleneck.tests.move_test")):  # It loops over its cases.
            arrays = module.arrays
            module.arrays = lambda name: itertools.islice(arrays(name), len(name) % 3, None, 3)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        if call.when == "call" and self.called and not (call.excinfo and call.excinfo.errisinstance(SKIPS)):
            error = call.excinfo and f"{call.excinfo.typename}: {call.excinfo.value}"
            self.outcomes[f"{item.parent.name}::{item.name}"] = error, sorted(self.called)
        self.called.clear()
        return (yield)

    def pytest_sessionfinish(self):
        if self.path:
            Path(self.path).write_text(json.dumps(self.outcomes))
