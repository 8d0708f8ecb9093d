import importlib.util

from support.marks import quick_first

# Triton is built only for Linux.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


def pytest_generate_tests(metafunc):
    if cases := getattr(metafunc.function, "cases", None):
        # Triton's interpreter is slow, so `make test` takes only the first case of each test.
        metafunc.parametrize("case", quick_first(1, cases))
