"""flashpool never imports torch unasked, and PyTorch's side is there whenever torch is."""

import pytest
from support.isolation import run_python

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def test_arrays_are_pooled_without_loading_torch():
    script = """
import sys, numpy, flashpool
print(flashpool.pool(numpy.arange(9.0).reshape(3, 3), "median", (3, 3)))
print(flashpool.segment_pool(numpy.arange(3.0), numpy.array([0, 0, 1])))
print({"torch", "dask", "xarray"} & sys.modules.keys())
"""
    assert run_python("-c", script).splitlines() == ["[[4.]]", "[0.5 2. ]", "set()"]


@pytest.mark.slow
def test_dask_and_xarray_need_no_torch():
    script = """
import xarray, flashpool.xarray
print(xarray.DataArray([1.0, 3.0, 5.0, 9.0], dims="x").chunk(1).flashpool.coarsen(x=2).mean().values)
"""
    assert run_python("-c", WITHOUT_TORCH + script) == "[2. 7.]\n"


@pytest.mark.parametrize(
    "use",
    [
        "flashpool.max_pool2d",
        "flashpool.enable()",
        "flashpool.nn",
        "import flashpool.ops",
        "from flashpool import convert",
    ],
)
def test_a_feature_of_pytorchs_says_that_it_needs_torch(use):
    script = f"import flashpool\ntry:\n    {use}\nexcept ImportError as error:\n    print(error)"
    assert "needs PyTorch" in run_python("-c", WITHOUT_TORCH + script)


def test_help_and_completion_work_without_torch():
    script = "import pydoc, flashpool; print(pydoc.render_doc(flashpool), 'max_pool2d' in dir(flashpool))"
    printed = run_python("-c", WITHOUT_TORCH + script)
    assert "Reduces each sliding window" in printed and printed.endswith("False\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import flashpool, torch",
        "import torch, flashpool",
        "import flashpool.nn, torch",
        "import importlib.util, flashpool; importlib.util.find_spec('torch'); import torch.nn.functional",
    ],
)
def test_operators_and_back_ends_are_found_in_any_order(imports):
    script = f"""{imports}
print(hasattr(torch.ops.flashpool, "pool"), flashpool.pool(torch.ones(4), "sum", (2,)).tolist())
print("flashpool_inductor" in torch.compiler.list_backends())
"""
    assert run_python("-c", script).splitlines() == ["True [2.0, 2.0]", "True"]


def test_the_command_gives_information_and_help_without_torch():
    script = "from flashpool._cli import main; main(['info']); main(['--help'])"
    printed = run_python("-c", WITHOUT_TORCH + script)
    assert "not installed" in printed and "kernel cache" in printed and "usage: flashpool" in printed
