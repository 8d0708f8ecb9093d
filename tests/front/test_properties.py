"""Seeded random calls against PyTorch, the plain oracle, ONNX Runtime and SciPy."""

import itertools
import math
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import reference, tensors
from support.comparing import TORCH_HAS_INFINITE_NORMS, as_tuple, assert_same, differentiate
from support.draw import draw_call
from support.marks import quick_first
from support.tensors import FLOATS, INTEGERS

import flashpool
from flashpool._core.geometry import sliding
from flashpool._core.windows.validation import _has_empty_window

FAMILIES = ["max", "avg", "lp", "adaptive_max", "adaptive_avg", "fractional_max"]


def valid_calls(family, dtypes, count, added):
    """Every call that the oracle refuses on the way must be refused."""
    rng = random.Random(family)
    for dtype in itertools.islice(itertools.cycle(dtypes), count):
        call = draw_call(rng, family, dtype, added)
        try:
            call(reference)
        except reference.Refused:
            with pytest.raises(RuntimeError, match=call.name):
                call(flashpool)
        else:
            yield call


def pytorchs_calls(family, dtype, count):
    for call in valid_calls(family, [dtype], count, added=False):
        if TORCH_HAS_INFINITE_NORMS or abs(call.keywords.get("norm_type", 1)) < torch.inf:
            yield call


@pytest.mark.parametrize("family", quick_first(1, FAMILIES))
def test_pytorch_agrees_in_float64(family):
    compared = 0
    for call in pytorchs_calls(family, torch.float64, 150):
        contiguous = call.input.contiguous()
        try:
            expected = differentiate(lambda input, call=call: call(F, input), contiguous)
        except RuntimeError:
            assert call.name.endswith("3d"), call  # See docs/differences.md.
            continue
        assert_same(
            differentiate(lambda input, call=call: call(flashpool, input), call.input), expected, call
        )
        compared += 1
    assert compared > 50


def views(tensor):
    yield tensor
    yield torch.cat([tensor, tensor], -1)[..., ::2]
    yield tensor.transpose(-1, -2).contiguous().transpose(-1, -2)
    yield tensor[:1].expand_as(tensor)


@pytest.mark.parametrize("family", quick_first(1, FAMILIES))
def test_strides_are_pytorchs(family):
    compared = 0
    for call in pytorchs_calls(family, torch.float32, 100):
        if call.keywords.get("norm_type") == -torch.inf:
            continue  # PyTorch's final negation rewrites the strides of dimensions of size 1.
        for view, wants_grad in itertools.product(views(call.input), (False, True)):
            input = view.detach().requires_grad_(wants_grad)
            try:
                expected = as_tuple(call(F, input))
            except RuntimeError:
                continue
            for ours, theirs in zip(as_tuple(call(flashpool, input)), expected, strict=True):
                assert ours.stride() == theirs.stride(), (call._replace(input=input), wants_grad)
            compared += 1
    assert compared > 200


@pytest.mark.parametrize("family", quick_first(2, [*FAMILIES, "min"]))
def test_the_oracle_agrees_in_every_dtype(family, backend):
    selects = family in ("max", "min", "adaptive_max")
    dtypes = FLOATS + (INTEGERS if selects else (torch.int64,) if family == "avg" else ())
    # Nearly every early draw compiles a kernel, and a norm has one for each power. `make fuzz` goes further.
    count = 160 if backend == "torch" else max(2 * len(dtypes), 12)
    for call in valid_calls(family, dtypes, count, added=True):
        expected = differentiate(lambda input, call=call: call(reference, input), call.input)
        with flashpool._engine.dispatch.recording() as ran:
            actual = differentiate(lambda input, call=call: call(flashpool, input), call.input)
            plain = call(flashpool)
        assert {choice.backend for choice in ran} == {backend}
        assert actual[0].dtype == call.input.dtype
        assert_same(actual, expected, call)
        assert_same(plain, expected[: len(as_tuple(plain))], call, exact=selects)
        if call.input.is_floating_point() and 1 not in call.input.shape and "lp" not in family:
            assert actual[-1].stride() == call.input.stride(), call


def test_unpooling_agrees_with_the_oracle(backend):
    rng = random.Random(0)
    for call in valid_calls("max", FLOATS + INTEGERS, 50, added=True):
        keywords = {
            name: value
            for name, value in call.keywords.items()
            if name not in ("ceil_mode", "return_indices")
        }
        values, indices = call._replace(keywords=call.keywords | {"return_indices": True})(flashpool)
        if isinstance(keywords["padding"], str):
            continue
        rank = int(call.name[-2])
        keywords["output_size"] = call.input.shape[-rank:]
        if rng.random() < 0.5:
            indices = torch.randint(call.input.shape[-rank:].numel(), indices.shape)
        unpool = call._replace(
            name=f"max_unpool{rank}d", input=values, keywords=keywords | {"indices": indices}
        )
        results = (differentiate(lambda x, m=m, c=unpool: c(m, x), values) for m in (flashpool, reference))
        assert_same(*results, unpool, exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2, 3, 71, 13), (3, 17, 40), (2, 2, 9, 11, 13)])
def test_fractional_windows_are_pytorchs_under_the_same_seed(dtype, shape):
    name, input = f"fractional_max_pool{max(len(shape) - 2, 2)}d", torch.randn(shape).to(dtype)
    results = []
    for module in (flashpool, F):
        torch.manual_seed(1)
        pool = getattr(module, name)
        results.append(
            (*pool(input, 2, output_ratio=(0.6,) * int(name[-2]), return_indices=True), torch.rand(1))
        )
    assert_same(*results, exact=True)


def test_the_closed_form_finds_exactly_the_empty_windows():
    found = 0
    for size, kernel, stride, before, after, dilation in itertools.product(
        (1, 2, 3), (1, 2, 4), range(1, 8), range(12), (0, 3, 7, 11), range(1, 8)
    ):
        axis = sliding(size, kernel, stride, before, after, dilation, ceil_mode=size == 2)
        if axis.outputs > 0:
            taps = [range(axis.start(o), axis.start(o) + axis.extent, dilation) for o in range(axis.outputs)]
            empty = not all(any(0 <= tap < size for tap in window) for window in taps)
            assert _has_empty_window(axis) == empty, axis
            found += empty
    assert found > 1000


def run_onnx_runtime(call):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    keywords, rank = call.keywords, int(call.name[-2])
    kernel, padding = keywords["kernel_size"], keywords["padding"]
    attributes = {
        "kernel_shape": kernel,
        "strides": keywords["stride"],
        "dilations": reference.each_axis(keywords.get("dilation", 1), rank),
    }
    if padding in ("same", "same_lower"):
        attributes["auto_pad"] = "SAME_UPPER" if padding == "same" else "SAME_LOWER"
    else:
        entries = reference.each_axis(0 if padding == "valid" else padding, rank)
        pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
        attributes |= {
            "pads": [p[side] for side in (0, 1) for p in pairs],
            "ceil_mode": keywords["ceil_mode"],
        }
    if "avg" in call.name:
        attributes["count_include_pad"] = keywords.get("count_include_pad", True)
    node = onnx.helper.make_node(
        "AveragePool" if "avg" in call.name else "MaxPool", ["x"], ["y"], **attributes
    )
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph, opsets = onnx.helper.make_graph([node], "pool", [x], [y]), [onnx.helper.make_opsetid("", 19)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return torch.from_numpy(session.run(None, {"x": call.input.contiguous().numpy()})[0])


def onnx_runtime_is_wrong(call):
    """It refuses padding as large as the kernel, and its "same" ignores dilation or goes negative."""
    keywords, rank = call.keywords, int(call.name[-2])
    kernel, padding = keywords["kernel_size"], keywords["padding"]
    if padding in ("same", "same_lower"):
        skips = any(step > taps for step, taps in zip(keywords["stride"], kernel, strict=True))
        return skips or max(keywords.get("dilation", [1])) > 1
    amounts = reference.each_axis(0 if padding == "valid" else padding, rank)
    return any(numpy.max(amount) >= taps for amount, taps in zip(amounts, kernel, strict=True))


@pytest.mark.parametrize("family", ["max", "avg"])
def test_onnx_runtime_agrees(family):
    compared = 0
    for call in valid_calls(family, [torch.float32], 400, added=True):
        if call.input.dim() == int(call.name[-2]) + 2 and not onnx_runtime_is_wrong(call):
            keywords = {
                k: v for k, v in call.keywords.items() if k not in ("return_indices", "divisor_override")
            }
            call = call._replace(input=call.input.nan_to_num(0, 9, -9), keywords=keywords)
            assert_same(call(flashpool), run_onnx_runtime(call), call)
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("dtype", INTEGERS)
def test_scipy_agrees_on_integers(dtype):
    ndimage, rng = pytest.importorskip("scipy.ndimage"), random.Random(str(dtype))
    for _, (extreme, theirs) in itertools.product(
        range(12), (("max", ndimage.maximum_filter), ("min", ndimage.minimum_filter))
    ):
        rank = rng.randint(1, 3)
        shape = [2] + [rng.randint(1, 9) for _ in range(rank)]
        # SciPy computes in float64, which does not hold the ends of int64.
        input = tensors.values(math.prod(shape), dtype, "ties" if dtype is torch.int64 else "special", rng)
        input = input.view(shape)
        kernel = [rng.randint(1, 6) for _ in range(rank)]
        ours = getattr(flashpool, f"{extreme}_pool{rank}d")(input, kernel, 1, "same_lower")
        assert_same(ours, torch.from_numpy(theirs(input.numpy(), [1, *kernel], mode="nearest")), kernel)
