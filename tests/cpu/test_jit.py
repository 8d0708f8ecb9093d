"""The arithmetic that kernels build from simpler instructions."""

import math
import random

import pytest
import torch

from flashpool._jit import floats
from flashpool._jit.control import loop
from flashpool._jit.launch import Launch, prepare
from flashpool._jit.memory import Buffer
from flashpool._jit.threads import THIS_THREAD
from flashpool._jit.values import Width
from flashpool._torch.tensors import DTYPES, HALVES


def elementwise(arguments, worker):
    function, source, result, vector, parameter = arguments
    for task in loop(worker.first, worker.end):
        value = Buffer(worker.tensors[0], source).load(task * vector.lanes, vector)
        Buffer(worker.tensors[1], result).store(task * vector.lanes, function(value, parameter))


def compute(isa, function, source, parameter, dtype=None, lanes=4):
    result = torch.empty_like(source, dtype=dtype)
    arguments = (
        function,
        DTYPES[source.dtype],
        DTYPES[result.dtype],
        Width(lanes),
        DTYPES.get(parameter, parameter),
    )
    prepare(Launch(elementwise, arguments, 2, len(source) // lanes, 0), isa, THIS_THREAD)(
        source.data_ptr(), result.data_ptr()
    )
    return result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_float_widens_and_every_tie_rounds(dtype, isa):
    halves = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_same(compute(isa, floats.convert, halves, torch.float32, torch.float32), halves.float())
    ties = ((halves.double() + halves.roll(1).double()) / 2).float()
    bits = torch.cat([halves.float(), ties, torch.tensor([65519.99, 65520.0, 3.4e38, 1e-45])]).view(
        torch.int32
    )
    singles = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    assert_same(compute(isa, floats.convert, singles, dtype, dtype), singles.to(dtype))


def divide(value, divisor):
    return value // divisor


@pytest.mark.parametrize(("dtype", "lanes"), [(torch.int32, 4), (torch.int64, 4), (torch.int64, 1)])
def test_division_by_a_parameter_is_exact(dtype, lanes, isa):
    rng, top = random.Random(0), torch.iinfo(dtype).max
    divisors = [1, 2, 3, 7, 64, 641, top // 2 + 1, top // 2 + 2, top] + [
        rng.randint(1, top >> bits) for bits in range(30)
    ]
    for divisor in divisors:
        multiples = [rng.randint(1, top // divisor) * divisor for _ in range(20)] + [top // divisor * divisor]
        numerators = torch.tensor(
            [0, top, *multiples, *(multiple - 1 for multiple in multiples)], dtype=dtype
        )
        assert compute(isa, divide, numerators, divisor, lanes=lanes).equal(numerators // divisor), divisor


def precise_power(value, exponent):
    return floats.power(value, exponent, precise=True)


@pytest.mark.parametrize("exponent", [0.3, 2.5, -0.7, 9.0, 10.0, -11.0, 1e3])
def test_power_follows_c(exponent, isa):
    special = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 5e-324, 1e-310, 1e308, -2.0, 2.0]
    ordinary = torch.randn(500, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).mul(5).exp()
    bases = torch.cat([torch.tensor(special, dtype=torch.float64), ordinary, -ordinary])
    actual = compute(isa, precise_power, bases, exponent)
    torch.testing.assert_close(actual, bases.pow(exponent), rtol=1e-12, atol=1e-320, equal_nan=True)
