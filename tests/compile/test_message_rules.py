"""The rules that fuse a graph layer's message: what they take, what they leave, and what they keep."""

import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support.rewriting import Model, cases, draw, rules_fired
from torch.utils.checkpoint import checkpoint

import flashpool
from flashpool._engine import dispatch
from flashpool._torch.models import compiling
from flashpool._torch.models.compiling import watching
from flashpool._torch.models.reporting.steps import bytes_kept
from flashpool._torch.models.rewrites import messages

MESSAGE, DROPOUT, SEGMENTS, UNSORTED = (
    "fuse_message",
    "dropout_as_product",
    "scatter_as_segments",
    "segments_without_sort",
)


def graph(nodes=12, edges=40, dtype=torch.float64):
    """Two tensors for the nodes, with ties and zeros, one for the edges, and the edges' two ends."""
    x, y, e = (draw(rows, 2, 5, dtype=dtype).round() / 2 for rows in (nodes, nodes, edges))
    return x, y, e, *torch.randint(nodes - 1, (2, edges))


def scatter(rows, index, size, reduce="sum"):
    spread = index.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
    zeros = rows.new_zeros(size, *rows.shape[1:])
    if reduce == "sum":
        return zeros.scatter_add_(0, spread, rows)
    return zeros.scatter_reduce_(0, spread, rows, reduce, include_self=False)


def softmax(scores, index, size):
    powers = (scores - scatter(scores.detach(), index, size, "amax")[index]).exp()
    return powers / (scatter(powers, index, size) + 1e-16).index_select(0, index)


def layer(message, reduce="sum"):
    """`message` takes the rows at an edge's source and target, and its own."""
    return lambda x, y, e, j, i: scatter(message(x[j], y.index_select(0, i), e), i, y.size(0), reduce)


def attention(score, dropout=0.0):
    def function(x, y, e, j, i):
        sources = x[j]
        shares = softmax(score(sources, y[i], y[0]), i, y.size(0))
        return scatter((F.dropout(shares, dropout) if dropout else shares)[..., None] * sources, i, y.size(0))

    return function


def dot(a, b, _):
    return (a * b).sum(-1) / math.sqrt(5)


def gine(x, y, e, j, i):
    return scatter((x[j] + e).relu(), i, y.size(0))


def by_degrees(reduce):
    def function(x, y, e, j, i):
        scales = (scatter(e[:, 0, 0], i, y.size(0), reduce) ** 2 + 1).rsqrt()
        return scatter((scales[j] * scales[i])[:, None, None] * x[j], i, y.size(0))

    return function


transformer = attention(dot)


@pytest.fixture(autouse=True)
def afresh():
    """Dynamo counts the compiles of a function's code, which these tests share."""
    torch.compiler.reset()


@contextmanager
def only_messages():
    with dispatch.recording() as ran:
        yield
    assert {(choice.function, choice.backend) for choice in ran} == {("message", "cpu")}


def operators_of(function, *inputs):
    compiled = torch.compile(function, backend="flashpool")
    compiled(*inputs)
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    return Counter(event.name for event in profile.events())


@cases(
    2,
    transformer=transformer,
    edge_features=gine,
    gat=attention(lambda a, b, _: F.leaky_relu(a[..., 0] + b[..., 1], 0.2)),
    gatv2=attention(lambda a, b, shared: (F.leaky_relu(a + b) * shared).sum(-1)),
    gated_mean=layer(lambda a, b, e: (a + b).sigmoid() * a, "mean"),
    maximum_with_ties=layer(lambda a, b, e: a - b, "amax"),
    minimum=layer(lambda a, b, e: torch.maximum(a, e) * b, "amin"),
    concatenated=layer(lambda a, b, e: torch.cat([b, a - b], 1)[:, 1:].transpose(1, 2).unsqueeze(1) * 2),
    distances=layer(lambda a, b, e: (a - b).norm(dim=(1, 2))[:, None, None] * e),
    masked=layer(lambda a, b, e: torch.where(a > b, a, e).masked_fill(e == 0, 3)),
    clamped=layer(lambda a, b, e: a.clamp(-0.5, 0.5) + b.clamp_min(0) * e.clamp(max=0)),
    degrees=by_degrees("sum"),
    heaviest_edges=by_degrees("amax"),
    in_place=layer(lambda a, b, e: a.sub_(b).mul_(e).relu_()),
    onto_a_tensor=lambda x, y, e, j, i: y.index_add(0, i, (x[j - 12] * e).tanh()),
)
def test_a_message_is_one_kernel(function):
    with only_messages():
        assert rules_fired(function, *graph()) == [MESSAGE]
    assert not operators_of(function, *graph()).keys() & {
        "aten::index",
        "aten::index_select",
        "aten::scatter_add_",
    }


ELEMENTWISE = {
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "rsqrt": torch.rsqrt,
    "power": lambda x: x**-3,
    "elu": F.elu,
    "selu": F.selu,
    "celu": lambda x: F.celu(x, 0.5),
    "silu": F.silu,
    "mish": F.mish,
    "softplus": lambda x: F.softplus(x, 2),
    "gelu": F.gelu,
    "gelu_by_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-6), (torch.float64, 1e-13)])
def test_each_function_is_accurate_over_its_range(dtype, tolerance):
    """One message has them all, side by side."""
    sizes = torch.cat([torch.logspace(-30, 3, 400, dtype=dtype), torch.linspace(0, 20, 400, dtype=dtype)])
    x = torch.cat([sizes, -sizes, sizes.new_tensor([math.nan, torch.finfo(dtype).tiny / 9])])[:, None].repeat(
        1, 3
    )
    index = torch.arange(len(x))

    def function(x):
        rows = x[index]
        return torch.cat([each(rows) for each in ELEMENTWISE.values()], 1)

    with only_messages():
        found = torch.compile(function, backend="flashpool")(x)
    for name, ours, right in zip(
        ELEMENTWISE, found.split(3, 1), function(x.double()).split(3, 1), strict=True
    ):
        # PyTorch's own loses what it subtracts from 1.
        floor = tolerance if name.startswith("gelu") else torch.finfo(dtype).tiny * 1e3
        torch.testing.assert_close(
            ours, right.to(dtype), rtol=tolerance, atol=floor, equal_nan=True, msg=name
        )


@pytest.mark.slow
def test_each_function_has_its_gradient():
    function = layer(lambda a, b, e: torch.cat([each(a) for each in ELEMENTWISE.values()], 1))
    x, *others = graph()
    # Where a logarithm is NaN, the sum of all the gradients is too.
    assert rules_fired(function, x.abs() + 0.25, *others) == [MESSAGE]
    activations = [*ELEMENTWISE.values()][8:]
    assert rules_fired(layer(lambda a, b, e: sum(each(a) for each in activations)), x, *others) == [MESSAGE]


@cases(
    1,
    extremes=lambda a, b, e: [
        torch.minimum(a, b),
        torch.maximum(a, e),
        a.abs(),
        F.hardtanh(b),
        F.relu6(e * 6),
    ],
    arithmetic=lambda a, b, e: [2 - a, -b / (e + 0.25), (a - 0.25).reciprocal(), a.addcmul(b, e, value=3)],
    along_a_row=lambda a, b, e: [a.mean(1, True) * b, e.sub(b, alpha=3).sum(2, True).expand_as(a)],
)
def test_gradients_of_several_rows_and_at_ties(function):
    assert rules_fired(layer(lambda *rows: torch.cat(function(*rows), 1)), *graph()) == [MESSAGE]


def test_dropout_draws_eagers_numbers():
    function = attention(dot, dropout=0.4)
    with only_messages():
        assert rules_fired(lambda *given: (function(*given), torch.rand(3)), *graph()) == [DROPOUT, MESSAGE]


@pytest.mark.slow
def test_both_sides_of_a_matrix_product_are_fused():
    def function(x, y, e, j, i):
        hidden = torch.cat([y[i], x[j] - y[i]], 2) @ y[:2].flatten(0, 1).T.repeat(2, 1)
        return scatter(hidden.sigmoid() * e[..., :4], i, 12)

    with only_messages():
        assert rules_fired(function, *graph()) == [MESSAGE, MESSAGE]


@cases(1, transformer=transformer, edge_features=gine, maximum=layer(lambda a, b, e: a * b, "amax"))
def test_training_on_forces(function):
    x, y, e, j, i = graph()
    leaves, found = [each.requires_grad_() for each in (x, y, e)], []
    with only_messages():
        for each in torch.compile(function, backend="flashpool"), function:
            (forces,) = torch.autograd.grad(each(x, y, e, j, i).pow(3).sum(), x, create_graph=True)
            found.append(torch.autograd.grad(forces.square().sum(), leaves, materialize_grads=True))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_a_batch_of_gradients():
    x, *others = graph()
    found = [
        torch.autograd.functional.jacobian(lambda x, each=each: each(x, *others), x, vectorize=True)
        for each in (torch.compile(transformer, backend="flashpool"), transformer)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_dynamo_does_not_trace_a_backward_that_the_compiled_function_calls():
    def step(x, *others):
        gine(x, *others).sum().backward()

    (x, *others), graphs = graph(), []

    def backend(module, inputs):
        graphs.append(module)
        return compiling.flashpool(module, inputs)

    with only_messages():
        torch.compile(step, backend=backend)(x.requires_grad_(), *others)
    torch.testing.assert_close(x.grad, torch.autograd.grad(gine(x, *others).sum(), x)[0])
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_report_names_the_poolings_of_a_softmax():
    rows = flashpool.report(Model(lambda _, *given: transformer(*given)).eval(), *graph()).poolings
    assert [row.rules for row in rows] == [(MESSAGE,)] * 3


@pytest.mark.slow
def test_backward_stops_at_an_operand_that_is_detached_or_compared():
    x, y, e, j, i = graph()
    spent = [each.requires_grad_().tanh() for each in (y, e)]
    sum(each.sum() for each in spent).backward()
    function, found = layer(lambda a, b, e: a * e.detach() * (b > 0)), []
    with only_messages():
        for each in torch.compile(function, backend="flashpool"), function:
            each(leaf := x.clone().requires_grad_(), *spent, j, i).sum().backward()
            found.append(leaf.grad)
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_a_checkpoint():
    assert rules_fired(lambda *given: checkpoint(gine, *given, use_reentrant=False), *graph()) == [MESSAGE]


@pytest.mark.parametrize(("function", "share"), [(transformer, 1 / 2), (gine, 2 / 5)])
def test_backward_keeps_no_row_for_each_edge(function, share):
    """The indices alone are a fifth of these rows."""
    x, y, e, j, i = graph(edges=1000)
    compiled = torch.compile(function, backend="flashpool")
    kept = bytes_kept(lambda: compiled(x.requires_grad_(), y.requires_grad_(), e, j, i))
    assert kept < share * e.nbytes


@pytest.mark.slow
def test_one_graph_serves_every_size():
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert rules_fired(transformer, *graph(), then=[graph(30, 777)], dynamic=True) == [MESSAGE]


@pytest.mark.slow
def test_a_width_that_must_vary_is_left_to_vary():
    x, y, e, j, i = graph()
    for each in x, y, e:
        torch._dynamo.mark_dynamic(each, 2)
    with watching() as seen:
        torch.testing.assert_close(
            torch.compile(gine, backend="flashpool")(x, y, e, j, i), gine(x, y, e, j, i)
        )
    assert [each.rule for each in seen] == [SEGMENTS]


@pytest.mark.slow
def test_edges_that_are_picked_by_their_data_may_be_none():
    def function(x, y, e, j, i):
        picked = (j > i).nonzero()[:, 0]
        return transformer(x, y, e, j[picked], i[picked])

    x, y, e, j, i = graph()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rules_fired(function, x, y, e, j, i, then=[(x, y, e, j, j.clone())])


@pytest.mark.slow
def test_a_very_long_message():
    def chain(a, b, e):
        for _ in range(60):
            a = a * 0.5 + b
        return a

    assert MESSAGE in rules_fired(layer(chain), *graph())


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_threads_do_not_change_a_bit(reduce):
    def function(x, y, e, j, i):
        return scatter(
            softmax((x[j] * y[i] * y[0]).sum(-1), i, y.size(0))[..., None] * e, i, y.size(0), reduce
        )

    *rows, j, i = graph(500, 20_000, torch.float32)
    inputs, found, before = [*(each.repeat(1, 1, 2) for each in rows), j, i], [], torch.get_num_threads()
    leaves, compiled = (
        [each.requires_grad_() for each in inputs[:3]],
        torch.compile(function, backend="flashpool"),
    )
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            with dispatch.recording() as ran:
                result = compiled(*inputs)
                found.append([result, *torch.autograd.grad(result, leaves, result.detach())])
            assert {"+" in choice.kernel for choice in ran} == {threads > 1}
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close(found[0][0], function(*inputs))


@pytest.mark.parametrize(("place", "entry"), [(3, 12), (3, -13), (4, 12), (4, -1)])
def test_an_index_out_of_range_is_still_an_error(place, entry):
    inputs = graph()
    inputs[place][7] = entry
    with pytest.raises(IndexError, match=f"holds {entry}, but the rows go from 0 to 11"):
        torch.compile(gine, backend="flashpool")(*inputs)


def test_a_freed_storage_is_an_error():
    inputs, compiled = graph(), torch.compile(gine, backend="flashpool")
    compiled(*inputs)
    inputs[2].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        compiled(*inputs)


@pytest.mark.slow
def test_pytorchs_operators_can_stand_in(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    with dispatch.recording() as ran:
        assert rules_fired(transformer, *graph()) == [MESSAGE]
    assert {choice.backend for choice in ran} == {"torch"}


def source_is_written_between(x, y, e, j, i):
    rows = x[j]
    x[0] = 7
    return scatter((rows + e).relu(), i, 12)


def made_in_inference_mode(x, y, e, j, i):
    with torch.inference_mode():
        offsets = e * 2
    return scatter((x[j] + offsets).tanh(), i, 12)


def rows_are_returned(x, y, e, j, i):
    rows = x[j] + e
    return scatter(rows.relu() * 2, i, 12), rows


@cases(
    0,
    source_is_written_between=source_is_written_between,
    made_in_inference_mode=made_in_inference_mode,
    rows_are_returned=rows_are_returned,
    sum_over_the_edges=layer(lambda a, b, e: a * (a + b).sum(0)),
    rows_in_another_order=layer(lambda a, b, e: (a + b).flip(0) * e),
    rows_cut_anew=layer(lambda a, b, e: (a + b).view(2, 5, 40).permute(2, 0, 1) * e),
    statistic_of_the_other_end=lambda x, y, e, j, i: scatter(scatter(x[j] * e, i, 12)[j] * e, i, 12),
)
def test_a_near_miss_is_still_right(function):
    assert rules_fired(function, *graph())


@cases(
    1,
    mean=layer(lambda a, b, e: a, "mean"),
    maximum=layer(lambda a, b, e: a, "amax"),
    weighted=layer(lambda a, b, e: a * e.amax((1, 2), True)),
    readout=layer(lambda a, b, e: e),
)
def test_few_items_are_not_sorted(function):
    with only_messages():
        assert rules_fired(function, *graph()) == [SEGMENTS, UNSORTED]


@pytest.mark.slow
def test_layers_share_the_views_of_their_edges():
    def function(x, e, edges):
        return gine(gine(x, x, e, edges[0], edges[1]), x, e, edges[0], edges[1])

    x, _, e, *ends = graph()
    assert rules_fired(function, x, e, torch.stack(ends)) == [MESSAGE] * 2
    assert operators_of(function, x, e, torch.stack(ends))["aten::select"] == 2


@pytest.mark.slow
def test_few_items_of_16_bits():
    inputs = graph(dtype=torch.bfloat16)
    assert rules_fired(layer(lambda a, b, e: a), *inputs, tolerance=0.02) == [SEGMENTS, UNSORTED]


@pytest.mark.slow
def test_a_graph_for_many_items_is_not_kept_for_few():
    compiled, fired = torch.compile(layer(lambda a, b, e: a), backend="flashpool", dynamic=True), []
    for edges in messages.SORTED_ITEMS, messages.SORTED_ITEMS // 2, 40, messages.SORTED_ITEMS:
        with watching() as seen:
            compiled(*graph(edges=edges))
        fired.append(seen[-1].rule)
    assert fired == [SEGMENTS, SEGMENTS, UNSORTED, UNSORTED]
