"""SciPy's and bottleneck's own tests, from their installed packages, with flashpool's functions in place.

Each must pass, or fail for a reason in `DIFFERENCES`. Two more differences hold throughout, so `stand_in`
looks past them: an error has the peer's type but not its words, and a result has the machine's byte order.
"""

import json
import re

import pytest
from support.isolation import run_python
from support.stand_in import OURS

MODULES = {
    "scipy.ndimage": ["test_filters", "test_morphology", "test_measurements", "test_datatypes"],
    "bottleneck": ["move_test", "list_input_test", "input_modification_test"],
}
# For each reason, patterns for the names of the tests and for their errors.
DIFFERENCES = {
    "a structure that is not flat is refused": (".*", "NotImplementedError: .*only a flat one"),
    "each axis may have its own mode, whatever the window": (
        r"test_((minimum|maximum)_filter07|rank08)\[",
        "Failed: DID NOT RAISE",
    ),
    "float16 is filtered, and not refused": (r"test_gaussian_filter_float16\[", "Failed: DID NOT RAISE"),
    "integers are rounded once, to nearest, and not truncated after each axis": (
        r"test_uniform_filter1d_roundoff_errors\["
        r"|test_(gaussian_laplace0[12]|generic_laplace01|gaussian_gradient_magnitude0[12])\[.*int",
        "AssertionError",
    ),
    "floats are summed in another order, and float32 in float32, so the last bits differ": (
        r"test_multiple_modes_sequentially\[|test_gaussian_laplace0[12]\[.*(float32|complex64)",
        "AssertionError",
    ),
}
RUN = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]) not in (0, 1))"


def is_listed(test, error):
    return any(re.search(name, test) and re.match(text, error) for name, text in DIFFERENCES.values())


@pytest.mark.parametrize("peer", MODULES)
@pytest.mark.parametrize(
    "extent",
    [
        pytest.param(["--sample"], marks=pytest.mark.slow, id="sample"),
        pytest.param([], marks=pytest.mark.large, id="all"),
    ],
)
def test_the_peers_own_tests(peer, extent, tmp_path):
    options = [
        "-p",
        "support.stand_in",
        "--stand-in-for",
        peer,
        "--outcomes",
        "outcomes.json",
        "--tb=no",
        *extent,
    ]
    run_python(
        "-c", RUN, *options, "--pyargs", *[f"{peer}.tests.{name}" for name in MODULES[peer]], folder=tmp_path
    )
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert {
        test: error for test, (error, _) in outcomes.items() if error and not is_listed(test, error)
    } == {}
    passed = {name for error, called in outcomes.values() if not error for name in called}
    assert passed == {function.__name__ for function in OURS[peer].values()}
