"""What users have come to depend on: the public names and signatures, and their pickles."""

import inspect
import pickle
import pkgutil
from pathlib import Path

import torch
from support.zoo import ADDED, FRACTIONAL, PYTORCHS, Zoo, assert_right, draw_inputs

import flashpool
import flashpool.ascend
import flashpool.ops

HERE = Path(__file__).parent
MODULES = (
    flashpool,
    flashpool.nn,
    flashpool.ops,
    flashpool.ascend,
    flashpool.ndimage,
    flashpool.moving,
    flashpool.scatter,
)


def signature(function):
    """Without annotations, which may be refined."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def interface():
    for module in MODULES:
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                takes = "" if value is flashpool.FallbackWarning else signature(value)
                yield f"{module.__name__}.{name}{takes}"


def test_names_and_signatures_are_those_promised():
    assert list(interface()) == (HERE / "interface.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    modules = {module.name for module in pkgutil.iter_modules(flashpool.__path__)}
    assert {name for name in modules if not name.startswith("_")} == {
        "ascend",
        "moving",
        "ndimage",
        "nn",
        "ops",
        "scatter",
        "xarray",
    }
    assert {name for name in vars(flashpool) if not name.startswith("_")} <= {*flashpool.__all__, *modules}


def test_modules_take_pytorchs_arguments_and_add_only_keywords():
    for name in set(flashpool.nn.__all__) & set(dir(torch.nn)):
        ours, pytorchs = (
            inspect.signature(getattr(each, name)).parameters for each in (flashpool.nn, torch.nn)
        )
        positional = [
            (each.name, each.default) for each in ours.values() if each.kind is not each.KEYWORD_ONLY
        ]
        assert positional == [(each.name, each.default) for each in pytorchs.values()], name


def test_a_model_pickled_at_format_version_1_still_pools():
    """The file holds PyTorch's modules, converted, and then ours. Never write it again: add another."""
    pools = PYTORCHS + FRACTIONAL + ADDED
    model, inputs = Zoo(pools), draw_inputs(pools)
    stored = pickle.loads((HERE / "stored" / "1" / "converted.pickle").read_bytes())
    for cage, module in zip(model.cages, stored, strict=True):
        assert type(module) is type(cage.module)
        cage.module = module
    assert_right(pools, inputs, model(inputs))
