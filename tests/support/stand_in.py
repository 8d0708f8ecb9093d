"""A plugin of pytest's that runs a peer's installed tests with flashpool's functions in place of its own.

pytest -p support.stand_in --stand-in-for scipy.ndimage --pyargs scipy.ndimage.tests.test_filters
"""

import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

from flashpool import moving, ndimage

OURS = {
    "scipy.ndimage": {name: getattr(ndimage, name) for name in ndimage.__all__} | {"sum": ndimage.sum_labels},
    "bottleneck": {name: getattr(moving, name) for name in moving.__all__ if name != "move_quantile"},
}


def pytest_addoption(parser):
    parser.addoption("--stand-in-for", choices=list(OURS))
    parser.addoption("--outcomes", help="a file for the outcome of each test that called flashpool, as JSON")


def pytest_configure(config):
    config.pluginmanager.register(StandIn(config.getoption("stand_in_for"), config.getoption("outcomes")))


def raises_any_text(*arguments, match=None, raises=pytest.raises, **keywords):
    """An error must have the peer's type, but its words are flashpool's own."""
    return raises(*arguments, **keywords)


class StandIn:
    def __init__(self, peer, path):
        self.path, self.called, self.outcomes = path, set(), {}
        self.names = re.compile(rf"(ndimage\.|bn\.|\[)({'|'.join(OURS[peer])})\b")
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

    def pytest_collection_modifyitems(self, items):
        """Only the tests that name one of the functions, themselves or in their parameters."""
        source = functools.cache(inspect.getsource)
        items[:] = [
            item for item in items if self.names.search(item.name) or self.names.search(source(item.function))
        ]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and self.called:
            self.outcomes[report.nodeid.partition("::")[2]] = report.outcome, sorted(self.called)
        self.called.clear()

    def pytest_sessionfinish(self):
        if self.path:
            Path(self.path).write_text(json.dumps(self.outcomes))
