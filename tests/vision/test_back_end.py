"""The compile back end on the layers of torchvision, timm and PyG, as those packages spell them."""

import pytest
import torch
import torch_geometric.nn as geometric
import torchvision
from support.rewriting import Model, as_if_large, draw, rules_fired, trained_norm
from timm.layers.pool2d_same import AvgPool2dSame, MaxPool2dSame
from torch import nn
from torch_geometric import EdgeIndex

import flashpool

SEGMENTS, SORT, MESSAGE = "scatter_as_segments", "one_sort_for_a_graph", "fuse_message"
LAYERS = {
    "mean": (lambda: geometric.SAGEConv(6, 4), [SEGMENTS, "count_into_mean"]),
    "max": (lambda: geometric.SAGEConv(6, 4, aggr="max"), [SEGMENTS]),
    "gcn": (lambda: geometric.GCNConv(6, 4), [MESSAGE, SEGMENTS]),
    "gin": (lambda: geometric.GINConv(nn.Linear(6, 4)), [SEGMENTS]),
    "edge": (lambda: geometric.EdgeConv(nn.Sequential(nn.Linear(12, 4), nn.ReLU())), [MESSAGE, SEGMENTS]),
    "attention": (lambda: geometric.GATConv(6, 4, heads=2), ["idle_dropout", MESSAGE]),
    "gatv2": (lambda: geometric.GATv2Conv(6, 4, heads=3, dropout=0.3), ["dropout_as_product", MESSAGE]),
    "transformer": (lambda: geometric.TransformerConv(6, 4, heads=2), ["idle_dropout", MESSAGE]),
    "gated": (lambda: geometric.ResGatedGraphConv(6, 4), [MESSAGE]),
    "learned softmax": (lambda: geometric.GENConv(6, 6, learn_t=True), ["idle_dropout", MESSAGE]),
    "film": (lambda: geometric.FiLMConv(6, 4), [MESSAGE]),
}


@pytest.fixture(autouse=True)
def large():
    with as_if_large():
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_graph_layers(name):
    """The second graph makes Dynamo compile again, for any size."""
    torch.manual_seed(0)
    build, rules = LAYERS[name]
    graphs = [(draw(nodes, 6).relu(), torch.randint(nodes, (2, 3 * nodes))) for nodes in (20, 31)]
    assert rules_fired(build().double(), *graphs[0], then=graphs[1:]) == rules


def test_edge_features():
    torch.manual_seed(0)
    graph = draw(20, 6), torch.randint(20, (2, 60)), draw(60, 3)
    assert rules_fired(geometric.GINEConv(nn.Linear(6, 4), edge_dim=3).double(), *graph) == [MESSAGE]


def test_attention_under_autocast():
    torch.manual_seed(0)
    graph = torch.randn(20, 6), torch.randint(20, (2, 60))
    with torch.autocast("cpu", torch.bfloat16):
        assert rules_fired(geometric.GATConv(6, 4, heads=2), *graph, tolerance=0.05)[1:] == [MESSAGE]


@pytest.mark.parametrize("aggregation", ["mean", "max"])
def test_a_graph_network_under_autocast(aggregation):
    torch.manual_seed(0)
    model = geometric.GraphSAGE(6, 8, 2, aggr=aggregation)
    with torch.autocast("cpu", torch.bfloat16):
        rules = rules_fired(model, torch.randn(20, 6), torch.randint(20, (2, 60)), tolerance=0.05)
    assert rules.count(SEGMENTS) == 2 and rules[-1] == SORT


@pytest.mark.parametrize("size", [None, 5])
@pytest.mark.parametrize(
    ("readout", "rules"),
    [
        (geometric.global_add_pool, [SEGMENTS]),
        (geometric.global_mean_pool, [SEGMENTS, "count_into_mean"]),
        (geometric.global_max_pool, [SEGMENTS]),
    ],
)
def test_graph_readouts(readout, rules, size):
    batches = [(draw(nodes, 6).relu(), torch.randint(nodes // 7, (nodes,)).sort()[0]) for nodes in (21, 35)]
    assert rules_fired(lambda x, batch: readout(x, batch, size), *batches[0], then=batches[1:]) == rules


def test_a_mean_readout_with_dynamic_shapes():
    batch = draw(21, 6), torch.randint(3, (21,)).sort()[0]
    rules = rules_fired(lambda x, batch: geometric.global_mean_pool(x, batch), *batch, dynamic=True)
    assert rules == [SEGMENTS, "count_into_mean"]


def test_layers_with_norms_between_them_share_a_sort():
    torch.manual_seed(0)
    model = geometric.GIN(6, 8, 3, norm="batch_norm").double()
    rules = rules_fired(model, draw(20, 6), torch.randint(20, (2, 60)))
    assert rules[-6:] == [SEGMENTS] * 3 + [SORT] * 3


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("aggregation", ["mean", "max"])
def test_edges_as_an_edge_index(aggregation, is_sorted):
    torch.manual_seed(0)
    edges = EdgeIndex(torch.randint(20, (2, 60)), sparse_size=(20, 20))
    # Dynamo fails on a sorted one that makes its offsets while it is traced.
    edges = edges.sort_by("col")[0].fill_cache_() if is_sorted else edges
    network = geometric.GraphSAGE(6, 8, 2, aggr=aggregation)
    rules = rules_fired(Model(lambda self, x: self.network(x, edges), network=network).double(), draw(20, 6))
    assert rules[1:] == [SEGMENTS] * 2 + ["count_into_mean"] * 2 * (aggregation == "mean") + [SORT] * 2


def test_a_batch_of_signals_on_one_graph():
    torch.manual_seed(0)
    graph = draw(3, 20, 6), torch.randint(20, (2, 60))
    assert rules_fired(geometric.SAGEConv(6, 4).double(), *graph) == [SEGMENTS, "count_into_mean"]


def test_the_report_finds_regions_and_segments():
    boxes = torch.tensor([[0.0, 1, 2, 14, 11]])
    model = Model(lambda self, x: self.pool(x, boxes), pool=torchvision.ops.RoIAlign(3, 0.5, 2)).eval()
    (row,) = flashpool.report(model, torch.randn(1, 4, 10, 9)).poolings
    assert (row.module, row.reached_by) == ("pool", ("enable()", "back end"))
    graph = torch.randn(20, 6), torch.randint(20, (2, 60))
    rows = flashpool.report(geometric.GraphSAGE(6, 4, 2), *graph).poolings
    assert [(row.module, row.reached_by) for row in rows] == [
        (f"convs.{number}.aggr_module", ("back end",)) for number in range(2)
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_timms_same_padding(dynamic):
    model = nn.Sequential(trained_norm(2), nn.ReLU(), MaxPool2dSame(3, 2), AvgPool2dSame(3, 2)).double()
    rules = rules_fired(model, draw(2, 6, 14, 11), then=[(draw(2, 6, 19, 16),)], dynamic=dynamic)
    assert rules == ["pad_into_pool", "pad_into_pool", "norm_into_maximum"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "layer", [torchvision.ops.RoIAlign(3, 0.5, 2), torchvision.ops.RoIPool(3, 0.5)], ids=str
)
def test_torchvisions_regions(layer, channels_last):
    boxes = torch.tensor([[0, 1, 2, 14, 11], [1, 5, 0, 9, 17]], dtype=torch.float64)
    model = Model(lambda self, x: self.layer(x, boxes).view(2, -1), layer=layer)
    assert rules_fired(model, draw(2, 4, 10, 9, channels_last=channels_last)) == ["regions_on_kernel"]


def test_resnet():
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=4).double()
    assert rules_fired(model, draw(3, 3, 40, 40)) == ["norm_into_maximum", "pool_on_kernel"]
