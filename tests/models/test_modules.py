"""`flashpool.nn`, and how `revert` turns its modules into PyTorch's."""

import copy
import pickle

import pytest
import torch
from support.zoo import ADDED, FRACTIONAL, INTEGRAL, PYTORCHS, Zoo, assert_right, draw_inputs, pool
from torch import nn

import flashpool
from flashpool._engine import dispatch

pytestmark = pytest.mark.filterwarnings("error::flashpool.FallbackWarning")

CONVERTIBLE = PYTORCHS + FRACTIONAL


def build(pool, library=flashpool.nn):
    return getattr(library, pool.module)(**pool.arguments)


def assert_right_on_our_kernels(pools, model):
    inputs = draw_inputs(pools)
    with dispatch.recording() as ran:
        results = model(inputs)
    assert len(ran) >= len(pools)
    assert {choice.backend for choice in ran} == {"cpu"}
    assert_right(pools, inputs, results)


def test_modules_pool_as_their_functions_do():
    pools = CONVERTIBLE + ADDED + INTEGRAL + [pool("LPPool3d", norm_type=2, kernel_size=2)]
    assert {each.module for each in pools} == {
        name for name in flashpool.nn.__all__ if name[-2:] in ("1d", "2d", "3d")
    }
    assert_right_on_our_kernels(pools, Zoo(pools))


@pytest.mark.parametrize("pool", CONVERTIBLE, ids=lambda pool: pool.module)
def test_a_module_is_and_prints_as_pytorchs(pool):
    ours, pytorchs = build(pool), build(pool, nn)
    assert isinstance(ours, type(pytorchs))
    assert repr(ours) == repr(pytorchs)


def test_added_arguments_print():
    assert repr(flashpool.nn.AvgPool1d(3, padding="same", divisor_override=2, dilation=2)) == (
        "AvgPool1d(kernel_size=(3,), stride=(3,), padding=same, divisor_override=2, dilation=2)"
    )
    assert repr(flashpool.nn.MinPool2d(3, 1)) == repr(nn.MaxPool2d(3, 1)).replace("Max", "Min")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_modules_copy_and_pickle(duplicate):
    model = Zoo(ADDED + FRACTIONAL)
    twin = duplicate(model)
    assert repr(twin) == repr(model)
    assert_right_on_our_kernels(ADDED + FRACTIONAL, twin)


@pytest.mark.parametrize("base", [nn.MaxPool2d, flashpool.nn.MaxPool2d])
@pytest.mark.parametrize("swap", [flashpool.convert, flashpool.revert])
def test_a_users_subclass_is_left_alone(swap, base):
    class Mine(base):
        pass

    (module,) = swap(nn.Sequential(Mine(2)))
    assert type(module) is Mine and vars(module) == vars(Mine(2))


@pytest.mark.parametrize("converted", [True, False])
def test_a_reverted_model_pickles_as_if_it_had_never_met_flashpool(converted):
    pytorchs = nn.ModuleList(build(each, nn) for each in PYTORCHS)
    ours = flashpool.convert(copy.deepcopy(pytorchs)) if converted else nn.ModuleList(map(build, PYTORCHS))
    assert flashpool.revert(ours) is ours
    assert b"flashpool" not in pickle.dumps(ours)
    assert [(type(each), vars(each)) for each in ours] == [(type(each), vars(each)) for each in pytorchs]


def test_revert_respells_padding_that_pytorch_has():
    pools = [
        pool("MaxPool2d", kernel_size=(3, 5), stride=1, padding="same", ceil_mode=True),
        pool("MaxPool1d", kernel_size=3, padding=((1, 1),)),
        pool("AvgPool1d", kernel_size=2, padding="valid", dilation=(1,)),
    ]
    model, inputs = flashpool.revert(Zoo(pools)), draw_inputs(pools)
    assert all(type(cage.module).__module__.startswith("torch.nn") for cage in model.cages)
    assert_right(pools, inputs, model(inputs))


def test_revert_minds_the_spellings_that_pytorch_refuses_in_one_dimension():
    model = nn.Sequential(flashpool.nn.LPPool1d(2, (2,)), flashpool.nn.AdaptiveAvgPool1d((None,)))
    input = torch.rand(2, 3, 8)
    expected = model(input)
    torch.testing.assert_close(flashpool.revert(model)(input), expected)
    assert [type(module) for module in model] == [nn.LPPool1d, flashpool.nn.AdaptiveAvgPool1d]


def test_revert_keeps_what_pytorch_cannot_express():
    pools = [each for each in ADDED if each.arguments.get("norm_type") != -torch.inf]
    pools.append(pool("AvgPool1d", kernel_size=2, divisor_override=3))
    model = flashpool.revert(nn.ModuleList(map(build, pools)))
    assert {type(module).__module__ for module in model} == {"flashpool.nn"}


@pytest.mark.parametrize("swap", [flashpool.convert, flashpool.revert])
def test_only_a_module_is_a_model(swap):
    with pytest.raises(TypeError, match=f"{swap.__name__}: model must be a torch.nn.Module, not dict"):
        swap({})
