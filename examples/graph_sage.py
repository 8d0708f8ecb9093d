"""Trains a small GraphSAGE twice from the same weights: with scatters, and with `flashpool.segment_pool`.

The nodes are the 1,797 handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository). Each is joined to its nearest neighbours, and a tenth of them have their labels shown.
"""

import argparse
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import flashpool

NEIGHBOURS, HIDDEN, CLASSES = 16, 128, 10


def with_scatters(nodes, source, target, reduce):
    messages = nodes.index_select(0, source)  # a row for every edge
    index, name = target[:, None].expand_as(messages), {"mean": "mean", "max": "amax"}[reduce]
    return torch.zeros_like(nodes).scatter_reduce(0, index, messages, name, include_self=False)


def with_flashpool(nodes, source, target, reduce):
    return flashpool.segment_pool(nodes, target, reduce, gather=source, size=len(nodes))


class GraphSage(nn.Module):
    def __init__(self, features, aggregate, reduce):
        super().__init__()
        self.aggregate, self.reduce = aggregate, reduce
        widths = (features, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES)
        self.own, self.neighbours = (nn.ModuleList(nn.Linear(*pair) for pair in widths) for _ in range(2))

    def forward(self, nodes, source, target):
        for own, neighbours in zip(self.own, self.neighbours, strict=True):
            scores = own(nodes) + neighbours(self.aggregate(nodes, source, target, self.reduce))
            nodes = scores.relu()
        return scores


def load_graph():
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    nodes = pixels.float() / 16
    source = torch.cdist(nodes, nodes).fill_diagonal_(torch.inf).topk(NEIGHBOURS, largest=False).indices
    return (nodes, source.flatten(), torch.arange(len(nodes)).repeat_interleave(NEIGHBOURS)), labels


def train(aggregate, reduce, graph, labels, steps):
    """The accuracy on the nodes whose labels were hidden, and the median seconds of a step."""
    torch.manual_seed(0)
    model, shown = GraphSage(graph[0].shape[1], aggregate, reduce), torch.randperm(len(labels)) % 10 == 0
    optimizer, seconds = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*graph)[shown], labels[shown]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        return (model(*graph).argmax(1) == labels)[~shown].float().mean(), torch.tensor(seconds).median()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reduce", choices=["mean", "max"], default="mean")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    graph, labels = load_graph()
    print(f"{len(labels):,} nodes and {len(graph[1]):,} edges, {options.steps} steps")
    for name, aggregate in (("scatters", with_scatters), ("segment_pool", with_flashpool)):
        accuracy, seconds = train(aggregate, options.reduce, graph, labels, options.steps)
        print(f"{name:>12}: accuracy {accuracy:.1%}, {1000 * seconds:.1f} ms a step")


if __name__ == "__main__":
    main()
