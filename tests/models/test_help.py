"""What an editor shows: every public name's docstring, and the types that a checker sees."""

import doctest
import inspect

import pytest
import torch
from support.isolation import run_python

import flashpool
from flashpool import moving, ndimage, scatter

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (flashpool, flashpool.nn, flashpool.ops, flashpool.ascend, ndimage, moving, scatter)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name)) and name != "FallbackWarning"
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_the_arguments_and_has_an_example_that_runs(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    parameters = inspect.signature(PUBLIC[name]).parameters
    assert [each for each in parameters if each not in text] == []
    if "padding" in parameters and "unpool" not in name.lower():
        assert '"same"' in text
    example = doctest.DocTestParser().get_doctest(
        text,
        {"torch": torch, "flashpool": flashpool, "ndimage": ndimage, "moving": moving, "scatter": scatter},
        name,
        None,
        0,
    )
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert outcome.attempted and not outcome.failed


USERS_SCRIPT = """
from typing import assert_type

import torch
from torch import Tensor

import flashpool

x, flag = torch.ones(1, 2, 8, 8), bool(torch.rand(()) < 0.5)
assert_type(flashpool.max_pool2d(x, 3, padding="same"), Tensor)
assert_type(flashpool.max_pool2d(x, 3, return_indices=True), tuple[Tensor, Tensor])
assert_type(flashpool.min_pool2d(x, 3, 1, 0, 1, False, True), tuple[Tensor, Tensor])
assert_type(flashpool.adaptive_max_pool2d(x, (2, None), flag), Tensor | tuple[Tensor, Tensor])
assert_type(flashpool.fractional_max_pool2d(x, 2, output_ratio=0.5), Tensor)
assert_type(flashpool.lp_pool2d(x, torch.tensor(2.0), x.shape[2:]), Tensor)
assert_type(flashpool.pool(x, "std", (None, 3), padding_mode="reflect"), Tensor)
assert_type(flashpool.convert(torch.nn.Sequential()), torch.nn.Sequential)
flashpool.nn.MaxPool2d(3, stride=2, padding="same")
flashpool.nn.AvgPool1d(3, padding=((0, 1),), dilation=2)

# An ignore that is not needed is an error too, so each of these lines must be refused.
flashpool.max_pool2d(x, 3, padding="smae")  # type: ignore[arg-type]
flashpool.avg_pool2d(x, 3, padding="smae")  # type: ignore[arg-type]
flashpool.nn.MaxPool2d(3, padding="smae")  # type: ignore[arg-type]
flashpool.pool(x, "average", (3,))  # type: ignore[arg-type]
flashpool.pool(x, "mean", 2.5)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_users_script_is_checked(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "script.py").write_text(USERS_SCRIPT)
    assert "Success" in run_python("-m", "mypy", "--warn-unused-ignores", "script.py", folder=tmp_path)
