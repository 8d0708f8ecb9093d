"""Everything that PyTorch's own operators can do, checked in values and gradients."""

import math
import weakref

import pytest
import torch
from support import reference
from support.comparing import TORCH_HAS_INFINITE_NORMS, as_tuple, assert_same, differentiate
from support.tensors import channels_last
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import flashpool
from flashpool import ops
from flashpool._core.windows.operations import Operation
from flashpool._engine.dispatch import recording
from flashpool._torch.derivatives.batch_norm_pool import BatchNorm, fused_pool
from flashpool._torch.fronts.segments import sort_items
from flashpool._torch.rules import OPERATORS, SCHEMAS

SAMPLES = torch.tensor([[[0.1, 0.7], [0.9, 0.4]], [[0.5, 0.2], [0.3, 0.8]]], dtype=torch.float64)
PLACES = torch.arange(2 * 2 * 5 * 4).view(2, 2, 5, 4) * 7 % 80

POOLS = {
    "max": lambda module, x: module.max_pool2d(x, 3, 2, 1),
    "max with indices": lambda module, x: module.max_pool2d(x, 2, 1, return_indices=True)[0],
    "min": lambda module, x: module.min_pool2d(x, 2, 1, "same", 2),
    "unbatched 3-D": lambda module, x: module.max_pool3d(x, 2, 1),
    "mean": lambda module, x: module.avg_pool2d(x, 3, 2, ((0, 1), (2, 1)), count_include_pad=False),
    "norm": lambda module, x: module.lp_pool2d(x, 3, 2, ceil_mode=True),
    "infinite norm": lambda module, x: module.lp_pool2d(x, math.inf, 2),
    "adaptive max": lambda module, x: module.adaptive_max_pool2d(x, (3, 3)),
    "adaptive mean": lambda module, x: module.adaptive_avg_pool2d(x, (2, 3)),
    "fractional": lambda module, x: module.fractional_max_pool2d(x, 2, (3, 2), _random_samples=SAMPLES),
    "unpool": lambda module, x: module.max_unpool2d(x, PLACES, 2),
}


def distinct(*shape):
    return (torch.randperm(math.prod(shape), dtype=torch.float64).view(shape) + 5) / 40


@pytest.fixture(params=["default", "channels_last"])
def input(request):
    input = distinct(2, 2, 5, 4)
    return channels_last(input) if request.param == "channels_last" else input


@pytest.fixture(params=POOLS)
def pools(request):
    """Ours, and one that PyTorch differentiates by itself."""
    oracle = torch.nn.functional if request.param == "unpool" else reference
    return [lambda x, module=module: POOLS[request.param](module, x) for module in (flashpool, oracle)]


def loss(pool):
    def weighted(input):
        output = pool(input.sin() + 2).flatten()
        return (output.pow(3) * torch.arange(1, len(output) + 1)).mean()

    return weighted


def directions(input):
    return input.cos(), input.square()


def nested_jvp(function, input):
    first, second = directions(input)
    return func.jvp(lambda x: func.jvp(function, (x,), (first * x,))[1], (input,), (second,))


def dual(function, input):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(input, input.cos()))))


def forward_over_backward(function, input):
    input = input.detach().requires_grad_()
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(function(forward_ad.make_dual(input, input.cos())), input)
        return tuple(forward_ad.unpack_dual(gradient))


def third_order(function, input):
    input = input.detach().requires_grad_()
    value, gradients = function(input), []
    for _ in range(3):
        gradients += torch.autograd.grad(value, input, create_graph=True)
        value = (gradients[-1] * input.cos()).square().mean()
    return tuple(gradients)


def batched_gradients(pool, input):
    input = input.detach().requires_grad_()
    output = pool(input)
    upstream = torch.stack([output, output.cos(), -output]).detach()
    return torch.autograd.grad(output, input, upstream, is_grads_batched=True)


def stacked(input, dimension=0):
    return torch.stack([input, input.flip(-1), input * 2], dimension)


TRANSFORMS = {
    "grad": lambda pool, x: func.grad(loss(pool))(x),
    "vmap": lambda pool, x: func.vmap(pool, 2)(stacked(x, 2)),
    "nested vmap": lambda pool, x: func.vmap(func.vmap(pool))(stacked(stacked(x))),
    "vmap of grad": lambda pool, x: func.vmap(func.grad(loss(pool)))(stacked(x)),
    "autograd of vmap": lambda pool, x: differentiate(func.vmap(pool), stacked(x)),
    "jvp": lambda pool, x: func.jvp(pool, (x,), (x.cos(),)),
    "nested jvp": lambda pool, x: nested_jvp(loss(pool), x),
    "jacrev": lambda pool, x: func.jacrev(pool)(x),
    "hessian": lambda pool, x: func.hessian(loss(pool))(x),
    "jacrev of jacfwd": lambda pool, x: func.jacrev(func.jacfwd(loss(pool)))(x),
    "forward AD": dual,
    "forward over backward": lambda pool, x: forward_over_backward(loss(pool), x),
    "third order": lambda pool, x: third_order(loss(pool), x),
    "is_grads_batched": batched_gradients,
    "vectorised hessian": lambda pool, x: torch.autograd.functional.hessian(loss(pool), x, vectorize=True),
    "checkpoint": lambda pool, x: differentiate(lambda t: checkpoint(pool, t, use_reentrant=False), x),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, pools):
    input = channels_last(distinct(2, 2, 5, 4))
    with recording() as ran:
        ours = TRANSFORMS[transform](pools[0], input)
    assert {choice.backend for choice in ran} == {"cpu"}
    torch.testing.assert_close(ours, TRANSFORMS[transform](pools[1], input.contiguous()))


def test_the_fallback_differentiates_under_transforms(pools, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    input = distinct(2, 2, 5, 4)
    torch.testing.assert_close(*(func.hessian(loss(pool))(input) for pool in pools))


def test_gradcheck(pools, input):
    input.requires_grad_()
    assert torch.autograd.gradcheck(pools[0], input, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(pools[0], input, fast_mode=True, check_fwd_over_rev=True)


def test_a_window_that_sums_to_zero_passes_no_gradient_to_any_order():
    input = torch.tensor([[-1.0, 1.0, 2.0, 3.0]], requires_grad=True)
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(
            flashpool.lp_pool1d(input, 1, 2).sum(), input, create_graph=create_graph
        )
        assert gradient.tolist() == [[0, 0, 1, 1]]


def saved_by(function, input):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = function(input.detach().requires_grad_())
    return output, [(tensor.dtype, tensor.numel()) for tensor in saved]


def test_only_the_mask_is_saved(input):
    for name in ("max", "max with indices", "min", "adaptive max"):
        output, saved = saved_by(lambda x, name=name: POOLS[name](flashpool, x), input)
        assert saved == [(torch.uint8, output.numel())]
    for name in ("mean", "adaptive mean"):
        assert saved_by(lambda x, name=name: POOLS[name](flashpool, x), input)[1] == []
    assert saved_by(lambda x: flashpool.lp_pool2d(x, 2, 2), input)[1] == [(input.dtype, input.numel())]


def test_inference_computes_no_mask(input):
    for context in (torch.no_grad, torch.inference_mode):
        with context(), recording() as ran:
            flashpool.max_pool2d(input.requires_grad_(), 2)
        assert [choice.operation.value for choice in ran] == ["pool"]


def test_enable_grad_records_nothing_in_inference_mode(input):
    input.requires_grad_()
    with torch.inference_mode(), torch.enable_grad():
        results = flashpool.max_pool2d(input, 2), flashpool.pool(input * 2, "var", (2, 2))
    assert not any(result.requires_grad for result in results)


def test_the_input_can_be_freed(input):
    hidden = input.requires_grad_() * 2
    storage = weakref.ref(hidden.untyped_storage())
    output = flashpool.max_pool2d(hidden, 2)
    del hidden
    assert storage() is None and output.grad_fn is not None


def test_hooks_may_return_saved_tensors_in_another_form(pools, input):
    def scatter(tensor):
        return torch.stack([tensor, tensor], -1).detach()[..., 1] if tensor.dim() else tensor

    with torch.autograd.graph.saved_tensors_hooks(scatter, lambda tensor: tensor):
        assert_same(*(differentiate(pool, input) for pool in pools))


def test_a_hook_that_returns_too_small_a_mask_is_an_error(input):
    with torch.autograd.graph.saved_tensors_hooks(lambda mask: mask[:1], lambda mask: mask):
        output = flashpool.max_pool2d(input.requires_grad_(), 2)
    with pytest.raises(RuntimeError, match="max_pool2d: an operand is"):
        output.sum().backward()


@pytest.mark.parametrize("name", [name for name in POOLS if "norm" not in name])
def test_input_and_output_may_change_after_the_call(name, input):
    def changed(leaf):
        hidden = leaf.clone()
        output = POOLS[name](flashpool, hidden)
        hidden.neg_()
        return output.mul_(2)

    assert_same(differentiate(changed, input), differentiate(lambda x: POOLS[name](reference, x) * 2, input))


def test_a_norms_input_may_not_change_after_the_call(input):
    hidden = input.requires_grad_().clone()
    output = flashpool.lp_pool2d(hidden, 2, 2)
    hidden.neg_()
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_meta_and_fake_results_have_the_real_form(pools, input):
    def forms(tensor):
        return [(result.shape, result.stride(), result.dtype) for result in differentiate(pools[0], tensor)]

    expected = forms(input)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert forms(mode.from_tensor(input)) == expected
    values, indices = flashpool.max_pool2d(input.to("meta"), 2, return_indices=True)
    assert values.is_meta and values.stride() == indices.stride() == flashpool.max_pool2d(input, 2).stride()


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_call_and_not_its_result(pre_dispatch, pools, input):
    graph = make_fx(lambda x: pools[0](x), pre_dispatch=pre_dispatch)(input)
    assert_same(graph(input.flip(-1)), pools[1](input.flip(-1)))


def test_functionalize(pools, input):
    assert_same(func.functionalize(pools[0])(input), pools[1](input))


def test_a_subclass_is_kept(input):
    class Marked(torch.Tensor):
        pass

    output = flashpool.max_pool2d(input.as_subclass(Marked), 2)
    assert type(output) is Marked and output.equal(reference.max_pool2d(input, 2))


def test_a_default_device_does_not_move_the_result(input):
    expected = reference.max_pool2d(input, 2)
    with torch.device("meta"):
        assert flashpool.max_pool2d(input, 2).equal(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_autocast_gives_pytorchs_dtypes(rank, dtype):
    input = distinct(1, 1, *[4] * rank).to(dtype)
    indices = torch.arange(input.numel()).view(input.shape)
    calls = [(name, (2,)) for name in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")]
    calls += [("max_pool", (2, 2, 0, 1, False, True)), ("adaptive_max_pool", (2, True)), ("lp_pool", (2, 2))]
    calls += [("adaptive_avg_pool", (1,)), ("max_unpool", (indices, 2))]
    calls += [("lp_pool", (math.inf, 2))] * TORCH_HAS_INFINITE_NORMS
    calls += [("fractional_max_pool", (2, 2, None, False, torch.rand(1, 1, rank).to(dtype)))] * (rank > 1)
    for family, arguments in calls:
        with torch.autocast("cpu", torch.float16 if dtype is torch.float16 else torch.bfloat16):
            pools = [getattr(module, f"{family}{rank}d") for module in (flashpool, torch.nn.functional)]
            ours, theirs = (differentiate(lambda x, f=f, a=arguments: f(x, *a), input) for f in pools)
        torch.testing.assert_close(
            ours, theirs, rtol=0.03, atol=0.01, msg=lambda text, f=family: f"{f}: {text}"
        )


@pytest.mark.slow
def test_opcheck_passes_for_every_operator():
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "flashpool":
                calls.setdefault(operator, arguments)
            return operator(*arguments, **keywords or {})

    calls, input = {}, channels_last(distinct(2, 2, 5, 4))
    with Recorder():
        for name in ("max with indices", "mean", "unpool"):
            differentiate(lambda x, name=name: POOLS[name](flashpool, x), input)
        for forward in (ops.max_pool2d_with_mask, ops.max_pool2d_with_indices):
            values, winners = forward(input, 2)
            ops.max_pool2d_with_indices_backward(values, input, 2, 2, 0, 1, False, winners)
        rows, index = distinct(6, 3).requires_grad_(), torch.tensor([2, 0, 2, 1, 0, 2])
        weights = distinct(6).requires_grad_()
        pooled = flashpool.segment_pool(rows, index, "sum", weights=weights, size=3)
        (pooled + flashpool.segment_pool(rows, index, "max", size=3)).sum().backward()
        flashpool.segment_softmax(rows, index, size=3)
        sort_items(index, index.flip(0), 3, 6)
        boxes, maps = torch.tensor([[1, 0, 0, 3, 4]], dtype=input.dtype), input.clone().requires_grad_()
        pooled = flashpool.roi_align(maps, boxes, 2) * flashpool.roi_pool(maps, boxes, 2)
        torch.autograd.grad(pooled.sum(), maps, create_graph=True)[0].sum().backward()
        norm = BatchNorm(None, None, training=True)
        window = SCHEMAS[Operation.POOL_WITH_WINNERS].split(calls[OPERATORS[Operation.POOL_WITH_WINNERS]])[0]
        fused_pool(input, norm, True, window)
        fused_pool(maps, norm, True, window).sum().backward()
    assert set(calls) == set(OPERATORS.values())
    without_derivative = (
        torch.ops.flashpool.batch_moments.default,
        torch.ops.flashpool.normalized_backward.default,
    )
    for operator, (first, *others) in calls.items():
        others = [each.detach() if isinstance(each, torch.Tensor) else each for each in others]
        derivable = first.is_floating_point() and operator not in without_derivative
        torch.library.opcheck(operator, (first.detach().requires_grad_(derivable), *others))


def every_pool(module, input):
    values, indices = module.max_pool2d(input, 2, ceil_mode=True, return_indices=True)
    return (
        module.max_unpool2d(values, indices, 2, output_size=input.shape),
        module.min_pool2d(input, 3, 2, "same"),
        module.avg_pool2d(input, 3, 1, ((0, 1), (2, 1)), dilation=(1, 2)),
        module.lp_pool2d(input, 2, 2),
        module.adaptive_max_pool2d(input, (3, None)),
        module.adaptive_avg_pool2d(input, 1),
        module.fractional_max_pool2d(input, 2, output_ratio=0.5, _random_samples=SAMPLES),
    )


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size():
    def flat(module):
        return lambda input: torch.cat([output.flatten() for output in every_pool(module, input)])

    torch.compiler.reset()
    compiled = torch.compile(flat(flashpool), fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(11, 13), (12, 18), (17, 10)]):
        input = channels_last(distinct(2, 2, *sizes))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same(differentiate(compiled, input), differentiate(flat(reference), input))


@pytest.mark.slow
def test_inductor_runs_our_kernels_and_saves_only_the_mask():
    def block(module, input):
        return module.avg_pool2d(module.max_pool2d(input, 3, 2, 1), 2)

    compiled = torch.compile(lambda input: block(flashpool, input), fullgraph=True, dynamic=True)
    for input in (distinct(2, 3, 11, 14), distinct(4, 3, 9, 16)):
        with recording() as ran:
            assert_same(differentiate(compiled, input), differentiate(lambda x: block(reference, x), input))
        assert [choice.backend for choice in ran] == ["cpu"] * 4
        assert saved_by(compiled, input)[1] == [(torch.uint8, reference.max_pool2d(input, 3, 2, 1).numel())]


@pytest.mark.parametrize("transform", ["jvp", "vmap of grad", "forward AD"])
def test_transforms_inside_a_compiled_graph(transform):
    def run(module):
        return lambda input: TRANSFORMS[transform](lambda x: module.max_pool2d(x, 3, 2, 1), input)

    torch.compiler.reset()
    input = distinct(2, 2, 5, 4)
    ours = torch.compile(run(flashpool), fullgraph=True, backend="aot_eager")(input)
    assert_same(as_tuple(ours), run(torch.nn.functional)(input))


@pytest.mark.slow
def test_compiled_autograd(input):
    def run(module):
        return lambda x: module.lp_pool2d(module.avg_pool2d(module.max_pool2d(x, 2, 1), 2, 1), 2, 2).sum()

    torch.compiler.reset()
    output = run(flashpool)(input.requires_grad_())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        output.backward()
    assert_same(input.grad, torch.autograd.grad(run(reference)(input), input))


@pytest.mark.slow
def test_arguments_may_be_symbols():
    def run(module, input, kernel, power):
        halved = module.adaptive_avg_pool2d(input, input.shape[2] // 2)
        return module.lp_pool2d(input, power, kernel), module.avg_pool2d(input, input.shape[2:]), halved

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for arguments in [(distinct(2, 3, 8, 9), 2, 2.0), (distinct(2, 3, 11, 7), 3, 3.0)]:
        assert_same(compiled(flashpool, *arguments), run(reference, *arguments))
