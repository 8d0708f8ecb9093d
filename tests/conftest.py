import os
from pathlib import Path

import pytest
import torch

# ONNX Runtime reports to its maker over the network unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Triton reads this when it is imported, which parts of PyTorch do. Without a GPU, tests/gpu interprets.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# The tests keep their kernels in the checkout, not in the user's cache. So do the processes that they start.
os.environ["FLASHPOOL_CACHE"] = str(Path(__file__).parent.parent / "build" / "test-kernels")

# These need torchvision, so they run only when named, as `make test-vision` does.
collect_ignore = ["vision"]


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the tests marked `large`")


def pytest_itemcollected(item):
    # `isolated` and `slow` cannot use a mark, as scripts/gpu_check runs some tests where there is no pytest.
    if getattr(item.function, "is_slow", False):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--large"):
        for item in items:
            if item.get_closest_marker("large"):
                item.add_marker(pytest.mark.skip(reason="runs with `make test-large`"))
