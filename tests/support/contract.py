"""Checks a `Plan` against the contract in `flashpool._core.contract`.

from support.contract import check
from support.problems import make_problem, operations, random_problem

problem = make_problem("max", (2, 19, 15, 33), 3, 2, 1, dtype=torch.float16, layout="channels_last")
problem = make_problem("mean", (1, 3, 65, 65), outputs=6)                   # adaptive
problem = make_problem("max", (1, 3, 20, 20), kernel=2, outputs=(13, 9))    # fractional
problem = random_problem(random.Random(seed), "norm", dtype=torch.float32)
for operation in operations(problem):
    check(kernels.plan(operation, problem), operation, problem, seed, special=True)
"""

import math

import torch

from flashpool._core.contract import Role
from support.oracle import Oracle, garbage
from support.problems import torch_slots

MARGIN = 256


def check(plan, operation, problem, seed=0, allocate=None, special=False, ulps=0, oracle=Oracle):
    """Runs `plan` on seeded operands and raises AssertionError unless the results are right.

    Results start as the complement of the right bits, and operands must come back unchanged. Then the plan
    must object to bad entries if its operation does so, and survive garbage in every operand but the data.

    `allocate(slot)` returns an empty tensor of the slot's shape, strides and dtype on the problem's device.
    By default each lies between margins, which must stay untouched.
    `special` adds NaN, infinities, signed zeros, integer extremes and, for norms, huge and tiny scales.
    `ulps` widens the bound on rounded sums, for an engine that truncates or loses subnormal numbers.

    `oracle(problem, generator, special)` gives an object with two methods. `case(operation)` returns the
    operands, and an `Expected` for each result; both are reshaped to their slots. `objectionable(operation,
    operands)` yields the operands with bad entries, to which the plan must object.
    """
    oracle = oracle(problem, torch.Generator().manual_seed(seed), special)
    operands, expected = oracle.case(operation)
    operand_slots, result_slots = torch_slots(operation, problem)
    fenced = []
    allocate = allocate or (lambda slot: _between_margins(slot, problem.device, fenced))
    tensors = [allocate(slot) for slot in operand_slots]
    results = [allocate(slot) for slot in result_slots]
    where = f"{plan.kernel}, {operation.value}, seed {seed}, special={special}, {problem}"

    def run(contents):
        for tensor, content in zip(tensors, contents, strict=True):
            tensor.copy_(_as_slot(content, tensor))
        for result, right in zip(results, expected, strict=True):
            _bits(result).copy_(~_bits(_as_slot(right.value, result)))
        objected = bool(plan.run(*tensors, *results))
        for tensor, content in zip(tensors, contents, strict=True):
            assert _bits(tensor.cpu()).equal(_bits(_as_slot(content, tensor))), f"operand changed: {where}"
        assert all(bool((margin == 0xA5).all()) for margin in fenced), f"stray write: {where}"
        return objected

    assert not run(operands), f"objected to valid operands: {where}"
    for number, (result, right) in enumerate(zip(results, expected, strict=True)):
        _compare(result.cpu(), right, ulps, f"result {number} of {where}")
    for bad in oracle.objectionable(operation, operands):
        assert run(bad), f"did not object to a bad entry: {where}"
    guides = [slot.operand.role is not Role.DATA for slot in operand_slots]
    if any(guides):
        generator = torch.Generator().manual_seed(seed)
        run(
            [
                garbage(each, generator) if guide else each
                for each, guide in zip(operands, guides, strict=True)
            ]
        )


def _between_margins(slot, device, fenced):
    length = math.prod(slot.shape) * slot.dtype.itemsize
    block = torch.full((length + 2 * MARGIN,), 0xA5, dtype=torch.uint8, device=device)
    fenced += [block[:MARGIN], block[-MARGIN:]]
    return block[MARGIN:-MARGIN].view(slot.dtype).as_strided(slot.shape, slot.strides)


def _bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _as_slot(content, tensor):
    return content.reshape(tensor.shape).to(tensor.dtype)


def _compare(result, right, ulps, where):
    actual, value = result.reshape(right.value.shape), right.value
    if not actual.is_floating_point():
        good = _bits(actual) == _bits(value.to(actual.dtype))
    else:
        good = (actual == value) | (actual.isnan() & value.isnan())
        if right.tolerance is not None:
            limits = torch.finfo(actual.dtype)
            slack = right.tolerance + ulps * (limits.eps * value.abs() + limits.tiny)
            low, high = (value - slack).to(actual.dtype), (value + slack).to(actual.dtype)
            good |= value.isfinite() & (low <= actual) & (actual <= high)
            good |= right.tolerance == math.inf
        for allowed, sign in ((right.negative_zero, True), (right.positive_zero, False)):
            if allowed is not None:
                good &= allowed | (actual != 0) | (actual.signbit() != sign)
    if not good.all():
        at = tuple((~good).nonzero()[0].tolist())
        raise AssertionError(
            f"{int((~good).sum())} of {good.numel()} wrong; at {at} "
            f"got {actual[at].item()}, expected {value[at].item()}: {where}"
        )
