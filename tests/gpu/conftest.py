import importlib.util

import pytest

# Triton is built only for Linux.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


def pytest_itemcollected(item):
    # The tests here cannot mark themselves, because scripts/gpu_check runs them where there is no pytest.
    if item.path.name == "test_compile.py":
        item.add_marker(pytest.mark.slow)


def pytest_generate_tests(metafunc):
    if cases := getattr(metafunc.function, "cases", None):
        metafunc.parametrize("case", cases)
