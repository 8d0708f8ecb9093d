"""The rules for a gather and a scatter: where they fire, and where they must not."""

import pytest
import torch
import torch.nn.functional as F
from support.rewriting import Model, cases, draw, rules_fired
from torch import nn

from flashpool._engine import dispatch
from flashpool._torch.models.compiling import watching
from flashpool._torch.models.reporting.steps import bytes_kept

pytestmark = pytest.mark.usefixtures("large")

SEGMENTS, MEAN, SORT = "scatter_as_segments", "count_into_mean", "one_sort_for_a_graph"


def graph(nodes=12, edges=40):
    """Features with many ties and zeros, the ends of each edge, and weights. One node gets nothing."""
    return draw(nodes, 5).round(), *torch.randint(nodes - 1, (2, edges)), draw(edges)


def spread(index, like):
    return index.view(-1, 1).expand_as(like)


def reduced(reduce, include_self=False):
    def function(x, sources, targets, weights):
        rows = x.index_select(0, sources)
        zeros = rows.new_zeros((x.size(0), rows.size(1)))
        return zeros.scatter_reduce_(0, spread(targets, rows), rows, reduce, include_self=include_self)

    return function


def weighted(x, sources, targets, weights):
    total = torch.zeros_like(x)
    total.index_add_(0, targets, weights[:, None] * x[sources])
    return total


def pygs_mean(x, sources, targets, weights, counted=None, least=1):
    rows = x.index_select(-2, sources)
    count = rows.new_zeros(x.size(0))
    count.scatter_add_(0, targets if counted is None else counted, rows.new_ones(rows.size(0)))
    total = rows.new_zeros(x.shape).scatter_add_(0, spread(targets, rows), rows)
    return total / spread(count.clamp(min=least), total)


def keeps_no_rows(function):
    """Whether what is kept for backward is less than a row for each edge."""
    x, *others = graph(edges=400)
    compiled = torch.compile(function, backend="flashpool")
    return bytes_kept(lambda: compiled(x.requires_grad_(), *others)) < 400 * x[0].nbytes


@cases(
    2,
    maximum=reduced("amax"),
    weighted=weighted,
    minimum=reduced("amin"),
    maximum_with_zero=reduced("amax", include_self=True),
    sum=reduced("sum", include_self=True),
    mean=reduced("mean"),
    from_the_end=lambda x, s, t, w: torch.zeros_like(x).index_add(0, t, x[s - 12]),
    repeated=lambda x, s, t, w: torch.scatter_add(torch.zeros_like(x), 0, t.unsqueeze(1).repeat(1, 5), x[s]),
    onto_a_tensor=lambda x, s, t, w: x.index_add(0, t, x[s]),
    in_place_onto_an_input=lambda x, s, t, w: x.index_add_(0, t, x[s]),
)
def test_a_gather_and_a_scatter_are_a_segment_pool(function):
    with dispatch.recording() as ran:
        assert rules_fired(function, *graph()) == [SEGMENTS]
    assert {(choice.function, choice.backend) for choice in ran} == {("segment_pool", "cpu")}


def summed(gathered):
    return lambda x, sources, targets, weights: torch.zeros_like(x).index_add(
        0, targets, gathered(x, sources)
    )


def makes_rows(function):
    compiled = torch.compile(function, backend="flashpool")
    compiled(*(inputs := graph()))
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    return any(
        event.name in ("aten::index", "aten::index_select", "aten::gather") for event in profile.events()
    )


@cases(
    1,
    gather=summed(lambda x, s: x.gather(0, s[:, None].expand(-1, 5))),
    with_a_colon=summed(lambda x, s: x[s, :]),
    with_dots=summed(lambda x, s: x[s - 12, ...]),
    embedding=summed(lambda x, s: F.embedding(s, x)),
)
def test_any_spelling_of_a_gather_is_spared(function):
    assert rules_fired(function, *graph()) == [SEGMENTS] and not makes_rows(function)


@cases(
    0,
    varies_along_a_row=summed(lambda x, s: x.gather(0, (s[:, None] + torch.arange(5)) % 12)),
    padding_row=summed(lambda x, s: F.embedding(s, x, padding_idx=3)),
    part_of_each_row=summed(lambda x, s: x.repeat(1, 2)[s, 3:8]),
    gather_of_a_part=summed(lambda x, s: x.repeat(1, 2).gather(0, s[:, None].expand(-1, 5))),
)
def test_a_gather_of_anything_but_plain_rows_stays(function):
    assert rules_fired(function, *graph()) == [SEGMENTS] and makes_rows(function)


def batched(reduce):
    def function(x, sources, targets, weights):
        rows = torch.stack([x, -x]).index_select(-2, sources)
        index = targets.view(1, -1, 1).expand_as(rows)
        return rows.new_zeros(2, *x.shape).scatter_reduce_(1, index, rows, reduce, include_self=False)

    return function


@cases(
    1,
    columns=lambda x, s, t, w: x.new_zeros(5, 12).index_add(1, t, x.T[:, s] * w),
    batch_of_maxima=batched("amax"),
    batch_of_means=batched("mean"),
)
def test_rows_may_lie_along_any_axis(function):
    assert rules_fired(function, *graph()) == [SEGMENTS] and not makes_rows(function)


def test_backward_keeps_no_row_for_each_edge():
    assert keeps_no_rows(reduced("amax"))


def rows_are_read(x, sources, targets, weights):
    rows = x[sources]
    return torch.zeros_like(x).index_add(0, targets, rows), rows


def source_is_written_between(x, sources, targets, weights):
    rows = x[sources]
    x[0] = 7
    return torch.zeros_like(x).index_add(0, targets, rows)


@cases(
    2,
    source_is_written_between=source_is_written_between,
    rows_are_read=rows_are_read,
    weights_in_a_maximum=lambda x, s, t, w: reduced("amax")(x[s] * w[:, None], torch.arange(40), t, w),
)
def test_the_rows_are_still_made_where_they_must_be(function):
    assert rules_fired(function, *graph()) == [SEGMENTS] and makes_rows(function)


def zeros_are_written(x, sources, targets, weights):
    base = torch.zeros_like(x)
    base[0] = 1
    return base.scatter_reduce(0, spread(targets, x[sources]), x[sources], "amax", include_self=False)


@cases(
    2,
    index_varies_along_a_row=lambda x, s, t, w: torch.zeros_like(x).scatter_add(0, t.view(8, 5), x[s[:8]]),
    zeros_are_written=zeros_are_written,
    product=reduced("prod"),
    mean_with_the_zero=reduced("mean", include_self=True),
    few_columns=lambda x, s, t, w: x.new_zeros(5, 12).index_add(1, t[:4], x.T[:, s[:4]]),
    scaled=lambda x, s, t, w: torch.zeros_like(x).index_add(0, t, x[s], alpha=2),
    shorter_index=lambda x, s, t, w: torch.zeros_like(x).scatter_add(
        0, t[:9, None].expand(9, 5), x[s].detach()
    ),
    narrower_rows=lambda x, s, t, w: x.new_zeros(12, 6).scatter_add(0, spread(t, x[s]), x[s]),
    degrees=lambda x, s, t, w: x.new_zeros(12).index_add(0, t, w),
)
def test_other_scatters_stay(function):
    assert rules_fired(function, *graph()) == []


def test_a_sum_over_its_count_is_a_mean():
    assert rules_fired(pygs_mean, *graph()) == [SEGMENTS, MEAN]


@cases(
    1,
    other_count=lambda x, s, t, w: pygs_mean(x, s, t, w, counted=s),
    other_bound=lambda x, s, t, w: pygs_mean(x, s, t, w, least=3),
)
def test_another_quotient_is_no_mean(function):
    assert rules_fired(function, *graph()) == [SEGMENTS]


def two_layers(first, second, between=lambda edges: edges):
    def function(x, sources, targets, weights):
        edges = torch.stack([sources, targets])
        hidden = first(x, edges[0], edges[1], weights).relu()
        edges = between(edges)
        return second(hidden, edges[0], edges[1], weights)

    return function


def from_the_end(x, sources, targets, weights):
    return torch.zeros_like(x).index_add(0, targets, x[sources])


@cases(
    1,
    mean_and_maximum=two_layers(pygs_mean, reduced("amax")),
    from_the_end=lambda x, s, t, w: from_the_end(from_the_end(x, back := s - 12, t, w), back, t, w),
)
def test_layers_share_a_sort(function):
    with dispatch.recording() as ran:
        assert rules_fired(function, *graph())[-2:] == [SORT, SORT]
    assert [choice.operation.value for choice in ran].count("segment_sort") == 1


def test_layers_share_a_sort_across_a_norm_in_training():
    def forward(self, x, *graph):
        return pygs_mean(self.norm(pygs_mean(x, *graph)).relu(), *graph)

    assert rules_fired(Model(forward, norm=nn.BatchNorm1d(5)).double(), *graph())[-2:] == [SORT, SORT]


def test_a_shared_sort_is_given_up_for_a_call_whose_inputs_overlap():
    """Dynamo runs one graph for both calls."""

    def function(x, sources, targets, other):
        hidden = from_the_end(x, sources, targets, None)
        other.clamp_(max=3)
        return from_the_end(hidden, sources, targets, None)

    (x, sources, targets, _), compiled = graph(), torch.compile(function, backend="flashpool")
    for other, rules in (torch.clone, [SEGMENTS, SEGMENTS, SORT, SORT]), (lambda each: each[:], []):
        ours, theirs = targets.clone(), targets.clone()
        with watching() as seen:
            found = compiled(x, sources, ours, other(ours))
        torch.testing.assert_close(found, function(x, sources, theirs, other(theirs)))
        assert [each.rule for each in seen] == rules


@cases(
    1,
    edges_are_written=two_layers(
        *[lambda x, *rest: pygs_mean(x.detach(), *rest)] * 2, lambda e: e.clamp_(max=5)
    ),
    a_row_is_written=two_layers(
        *[lambda x, *rest: pygs_mean(x.detach(), *rest)] * 2, lambda e: (e[0].zero_(), e)[1]
    ),
    reversed_edges=two_layers(pygs_mean, lambda x, s, t, w: pygs_mean(x, t, s, w)),
    more_rows=two_layers(pygs_mean, lambda x, *rest: pygs_mean(x.repeat(2, 1), *rest)),
    weighted=two_layers(weighted, weighted),
)
def test_other_layers_sort_for_themselves(function):
    rules = rules_fired(function, *graph())
    assert rules.count(SEGMENTS) == 2 and SORT not in rules


@cases(0, layers=two_layers(pygs_mean, pygs_mean), mean=pygs_mean, maximum=reduced("amax"), weighted=weighted)
def test_one_graph_serves_every_size(function):
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert SEGMENTS in rules_fired(function, *graph(), then=[graph(30, 77)], dynamic=True)


@pytest.mark.slow
def test_an_axis_that_is_a_symbol():
    def function(x, targets, axis):
        return torch.zeros_like(x).index_add(axis, targets, x[targets])

    compiled, (x, _, targets, _) = torch.compile(function, backend="flashpool", dynamic=True), graph()
    with watching() as seen:
        torch.testing.assert_close(compiled(x, targets, -2), function(x, targets, -2))
    assert [each.rule for each in seen] == [SEGMENTS]


@pytest.mark.slow
def test_a_size_that_depends_on_the_index():
    def function(x, sources, targets, weights):
        return x.new_zeros(targets.max().item() + 1, 5).index_add(0, targets, x[sources])

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert rules_fired(function, *graph()) == [SEGMENTS]


@cases(1, layers=two_layers(pygs_mean, reduced("amax")), weighted=weighted)
def test_training_on_forces(function):
    x, sources, targets, weights = graph()
    leaves, found = (x.requires_grad_(), weights.requires_grad_()), []
    with watching() as seen:
        for each in torch.compile(function, backend="flashpool"), function:
            energy = each(x, sources, targets, weights).pow(3).sum()
            (forces,) = torch.autograd.grad(energy, x, create_graph=True)
            found.append(torch.autograd.grad(forces.square().sum(), leaves, allow_unused=True))
    torch.testing.assert_close(*found)
    assert seen[0].rule == SEGMENTS


@pytest.mark.slow
def test_an_index_out_of_range_is_still_an_error():
    x, sources, targets, weights = graph()
    with pytest.raises((IndexError, RuntimeError), match="index"):
        torch.compile(weighted, backend="flashpool")(x, sources, targets + 5, weights)
