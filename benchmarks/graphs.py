"""PyG's models, unchanged, and the graphs on which the benchmark times them."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import Network

HEADS = 4


def random_edges(nodes, edges):
    """In no order, and without loops or repeats, which an adjacency matrix would treat in its own way."""
    pairs = torch.tensor(random.Random(0).sample(range(nodes * (nodes - 1)), edges))
    return torch.stack([sources := pairs % nodes, (sources + 1 + pairs // nodes) % nodes])


def graph_network(name, **options):
    """One of PyG's models, with three layers of 128 features."""
    from torch_geometric.nn import models
    from torch_geometric.utils import to_torch_csr_tensor

    features, edges = torch.randn(20_000, 128), random_edges(20_000, 280_000)
    adjacency = to_torch_csr_tensor(edges.flip(0), size=len(features))
    model = getattr(models, name)(128, 128, 3, **options)
    return Network(model, (features, edges), csr_inputs=(features, adjacency))


def layer(kind, width):
    """A layer by its name in PyG. Its result is as wide as its input."""
    import torch_geometric.nn

    build = getattr(torch_geometric.nn, kind)
    if kind in ("GINConv", "GINEConv"):
        return build(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)))
    return build(width, width) if kind == "GCNConv" else build(width, width // HEADS, heads=HEADS)


def edge_features(kind, edges, width):
    return [torch.randn(edges, width)] if kind == "GINEConv" else []


class Stack(nn.Module):
    def __init__(self, kind, depth, width):
        super().__init__()
        self.layers = nn.ModuleList(layer(kind, width) for _ in range(depth))

    def forward(self, features, *edges):
        for each in self.layers:
            features = F.elu(each(features, *edges))
        return features


def stack(kind, depth, width, nodes, edges):
    graph = torch.randn(nodes, width), random_edges(nodes, edges), *edge_features(kind, edges, width)
    return Network(Stack(kind, depth, width), graph)


class PropertyPredictor(nn.Module):
    """Four layers with batch norms, and the mean over each molecule's atoms."""

    def __init__(self, kind, width):
        from torch_geometric.nn import global_mean_pool

        super().__init__()
        self.layers = nn.ModuleList(layer(kind, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(4))
        self.readout, self.head = global_mean_pool, nn.Linear(width, 1)

    def forward(self, features, molecules, count, *edges):
        for each, norm in zip(self.layers, self.norms, strict=True):
            features = norm(each(features, *edges)).relu()
        return self.head(self.readout(features, molecules, count))


def molecules(kind, count, width):
    """The inputs for so many molecules. Each is a chain of about 22 atoms, with up to five rings."""
    bonds, owners = [], []
    for number in range(count):
        atoms = range(len(owners), len(owners) + int(torch.randint(12, 33, ())))
        rings = atoms[5 : 5 + int(torch.randint(6, ()))]
        bonds += [(atom - 1, atom) for atom in atoms[1:]] + [(atom - 5, atom) for atom in rings]
        owners += [number] * len(atoms)
    edges = torch.tensor([pair for bond in bonds for pair in (bond, bond[::-1])]).T.contiguous()
    features = torch.randn(len(owners), width)
    return features, torch.tensor(owners), count, edges, *edge_features(kind, edges.size(1), width)


def molecule_batches(kind, count, width=64):
    """A model, and a function that draws its next inputs."""
    return PropertyPredictor(kind, width), partial(molecules, kind, count, width)


def neighbourhood(features, neighbours, seeds=512, fan_outs=(15, 10)):
    """Some nodes, with a sample of their neighbours and of those nodes' neighbours."""
    reached = frontier = torch.randperm(len(features))[:seeds]
    hops = []
    for fan_out in fan_outs:
        sources = neighbours[frontier][:, torch.randperm(neighbours.size(1))[:fan_out]].flatten()
        hops.append(torch.stack([sources, frontier.repeat_interleave(fan_out)]))
        frontier = sources[~torch.isin(sources, reached)].unique()
        reached = torch.cat([reached, frontier])
    numbers = torch.empty(len(features), dtype=torch.int64).index_put_([reached], torch.arange(len(reached)))
    return features[reached], numbers[torch.cat(hops, 1)]


def sampled_batches(nodes=100_000):
    from torch_geometric.nn import GraphSAGE

    graph = torch.randn(nodes, 128), torch.randint(nodes, (nodes, 25))
    return GraphSAGE(128, 128, 2), partial(neighbourhood, *graph)
