import importlib.util

# Triton is built only for Linux.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


def pytest_generate_tests(metafunc):
    if cases := getattr(metafunc.function, "cases", None):
        metafunc.parametrize("case", cases)
