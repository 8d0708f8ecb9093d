"""The public functions on the Triton back end, and the calls that it leaves to others."""

import os
import random
import sys
from pathlib import Path
from unittest import SkipTest, TestCase, mock

import torch
import triton
from support import reference
from support.comparing import assert_same, differentiate
from support.draw import draw_call
from support.gpu import DEVICE, cases, on_triton, slow
from support.isolation import run_python
from support.problems import make_problem
from support.tensors import FLOATS, INTEGERS

import flashpool
from flashpool import ops
from flashpool._core.contract import Declined
from flashpool._core.windows.operations import Operation
from flashpool._torch import gpu as _gpu
from flashpool._torch.gpu import direct

raises = TestCase().assertRaisesRegex


def strategies(ran):
    assert {choice.backend for choice in ran} == {"triton"}
    return [choice.kernel for choice in ran]


def on_device(name, **keywords):
    """A public function that takes and returns host tensors, so that the oracle's tools serve."""
    keywords = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in keywords.items()}

    def call(input):
        results = getattr(flashpool, name)(input.to(DEVICE), **keywords)
        return tuple(each.cpu() for each in results) if isinstance(results, tuple) else results.cpu()

    return call


@cases(["max", "min", "avg", "lp", "adaptive_max", "adaptive_avg", "fractional_max"])
def test_random_calls_agree_with_plain_loops(case):
    rng = random.Random(case)
    torch.manual_seed(0)
    integers = rng.sample(INTEGERS, 3) if case in ("max", "min", "adaptive_max") else []
    dtypes = [*FLOATS, *integers]
    while dtypes:
        call = draw_call(rng, case, dtypes[-1], added=True)
        try:
            expected = differentiate(lambda input, call=call: call(reference, input), call.input)
        except reference.Refused:
            continue
        with on_triton() as ran:
            assert_same(differentiate(on_device(call.name, **call.keywords), call.input), expected, call)
        assert strategies(ran)
        dtypes.pop()


def test_unpooling_keeps_the_last_value_in_deterministic_mode():
    values = torch.arange(1.0, 7.0, device=DEVICE).view(1, 1, 6)
    indices = torch.tensor([[[3, 0, 3, 11, 0, 3]]], device=DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        with on_triton() as ran:
            unpooled = flashpool.max_unpool1d(values, indices, 2)
            with raises(RuntimeError, "12"):
                flashpool.max_unpool1d(values, indices + 1, 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert unpooled.flatten().tolist() == [5, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 4]
    assert strategies(ran) == ["indices", "indices"]


@cases([7, 17])
def test_indices_that_no_pooling_could_give(case):
    """Windows over the same columns name different winners in a row, which separable passes cannot sum."""
    torch.manual_seed(0)
    rows, columns = torch.arange(9)[:, None], torch.arange(10)
    near = [(at + torch.randint(-3, 4, (1, 2, 9, 10))).clamp(0, len(at) - 1) for at in (rows, columns)]
    indices, upstream = near[0] * 10 + near[1], torch.randint(-8, 9, (1, 2, 9, 10)).float()
    expected = torch.zeros(1, 2, 90).scatter_add(2, indices.flatten(2), upstream.flatten(2))
    with on_triton() as ran:
        upstream, indices = upstream.to(DEVICE), indices.to(DEVICE)
        gradient = ops.max_pool2d_with_indices_backward(
            upstream, upstream, case, 1, case // 2, 1, False, indices
        )
    assert strategies(ran) == ["indices", "separable"]
    assert gradient.cpu().flatten(2).equal(expected)


def test_the_mean_of_equal_numbers_is_that_number():
    if DEVICE == "cpu" and torch.torch_version.TorchVersion(triton.__version__) < "3.9":
        raise SkipTest("this interpreter rounds twice in a fused multiply-add")
    for kernel in (3, 5, 7):
        with on_triton() as ran:
            means = flashpool.avg_pool2d(
                torch.ones(1, 1, 9, 9, device=DEVICE), kernel, 1, 1, count_include_pad=False
            )
        assert strategies(ran) and means.unique().tolist() == [1]


@slow
def test_a_long_sum_loses_no_small_terms():
    """Each term after the first is under half a float32 step of the total, as is each group of four."""
    input = torch.full((1, 1201, 2), 2.0**-27).index_fill(1, torch.tensor(0), 1).transpose(1, 2)
    with on_triton() as ran:
        total = flashpool.avg_pool1d(input.to(DEVICE), 1200, 1, divisor_override=1)[0, 0, 0].item()
    assert strategies(ran) == ["windows"]
    assert abs(total - (1 + 1199 * 2.0**-27)) < 2.0**-22


@cases([torch.float32, torch.float64, torch.bfloat16])
def test_a_mean_whose_sum_overflows(case):
    huge = 2.0**1023 if case == torch.float64 else 2.0**127
    seen = []
    for shape, window in (
        ((8, 8), (2, 2)),
        ((16, 16), (8, 8)),
        ((9, 9), (7, 1)),
        ((1, 17000), ((1, 17000), 1)),
    ):
        input = torch.full((1, 2, *shape), huge, dtype=case, device=DEVICE)
        input[0, 1] = 3
        with on_triton() as ran:
            means = flashpool.avg_pool2d(input, *window)
        # Triton's interpreter truncates to bfloat16.
        torch.testing.assert_close(
            means, input[..., :1, :1].expand_as(means), rtol=2 * torch.finfo(case).eps, atol=0
        )
        seen += strategies(ran)
    assert seen == ["patches", "windows", "separable", "split-planes"]


def test_uint16_keeps_its_order():
    input = torch.tensor([[1, 2**16 - 1, 2**15, 2**15 - 1]], dtype=torch.uint16, device=DEVICE)
    with on_triton() as ran:
        assert flashpool.max_pool1d(input, 2).tolist() == [[2**16 - 1, 2**15]]
    assert strategies(ran) == ["patches"]


def test_offsets_past_2_to_the_31():
    """Only the last program runs, so that a host never touches the rest of the memory."""
    launcher = direct.launcher

    def last_program(kernel, programs, arguments, **options):
        return launcher(kernel, 1, (arguments[0] + programs - 1, *arguments[1:]), **options)

    input = torch.empty(1, 1, 2**31 + 1024, dtype=torch.uint8, device=DEVICE)
    tail = input[..., -1024:].random_()
    with on_triton() as ran, mock.patch.object(direct, "launcher", last_program):
        values = flashpool.max_pool1d(input, 4)
    assert strategies(ran) == ["patches"]
    assert values[..., -256:].equal(tail.view(1, 1, 256, 4).amax(3))


@slow
def test_anyone_can_interpret_the_kernels():
    script = """if True:
        import sys, torch, flashpool
        assert "triton" not in sys.modules
        input = torch.tensor([[3.0, 1, 4, 1, 5, 9]])
        explained = flashpool.explain(flashpool.max_pool1d, input, 2)
        print(explained.backend, flashpool.max_pool1d(input, 2).tolist())
    """
    printed = run_python("-c", script, TRITON_INTERPRET="1", FLASHPOOL_BACKEND="triton")
    assert printed.strip() == "triton [[3.0, 4.0, 9.0]]"


def plan_for(device, dtype=torch.float32):
    problem = make_problem("max", (1, 1, 8), 2, dtype=dtype)
    # PyTorch knows the name "npu" only once Ascend's plug-in is loaded.
    return _gpu.plan(Operation.POOL, problem._replace(device=mock.Mock(type=device, index=0)))


def test_ascend_takes_all_but_the_dtypes_that_it_lacks():
    assert plan_for("npu").kernel == "patches"
    for dtype in (torch.float64, torch.uint16):
        with raises(Declined, str(dtype).removeprefix("torch.")):
            plan_for("npu", dtype)


def test_ascend_is_asked_for_no_unsigned_type_and_no_relaxed_atomic():
    """Triton-Ascend documents neither for the A2 and A3."""
    folder = Path(_gpu.__file__).parent
    assert not [path.name for path in folder.rglob("*.py") if "tl.uint" in path.read_text()]
    problem = make_problem("max", (1, 1, 8), 2)._replace(device=mock.Mock(type="npu", index=0))
    with mock.patch.object(direct, "launcher") as launcher:
        _gpu.plan(Operation.UNPOOL, problem)
    (claim,) = (call.args for call in launcher.call_args_list if call.args[0].__name__ == "claim")
    assert claim[2][-1] == "acq_rel"


def test_other_devices_are_declined():
    with raises(Declined, "mps"):
        plan_for("mps")
    for interpret, backend in (("1", ""), ("0", "triton")):
        environment = mock.patch.dict(os.environ, TRITON_INTERPRET=interpret, FLASHPOOL_BACKEND=backend)
        with environment, raises(Declined, "CPU tensors"):
            plan_for("cpu")


def test_a_missing_or_old_triton_is_a_reason():
    for module, reason in ((None, "cannot be imported"), (mock.Mock(__version__="3.2.0"), "3.6 or later")):
        with mock.patch.dict(sys.modules, triton=module):
            assert reason in _gpu.describe()["status"]
            with raises(Declined, reason):
                plan_for("cuda")
