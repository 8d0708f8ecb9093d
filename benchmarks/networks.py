"""The whole models that the benchmark times. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Network(NamedTuple):
    model: nn.Module
    inputs: tuple
    # Turns the model's result in training mode into the number that is differentiated.
    loss: Callable = lambda result: result.square().mean()


def conv4():
    """The usual embedding of few-shot learning."""
    blocks = [
        nn.Sequential(nn.Conv2d(given, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        for given in (3, 64, 64, 64)
    ]
    return Network(nn.Sequential(*blocks, nn.Flatten()), (torch.randn(25, 3, 84, 84),))


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [
            nn.Sequential(nn.Conv1d(given, made, 1), nn.BatchNorm1d(made), nn.ReLU())
            for given, made in [(3, 64), (64, 128), (128, 1024)]
        ]
        self.features = nn.Sequential(*layers)

    def forward(self, points):
        return torch.max(self.features(points), 2)[0]


def pointnet():
    return Network(PointNet(), (torch.randn(16, 3, 1024),))


def graphsage(aggregation):
    from torch_geometric.nn import GraphSAGE

    graph = torch.randn(20_000, 128), torch.randint(20_000, (2, 280_000))
    return Network(GraphSAGE(128, 128, 3, aggr=aggregation), graph)


def classifier(name, batch, **options):
    import torchvision

    return Network(torchvision.models.get_model(name, **options), (torch.randn(batch, 3, 224, 224),))


def googlenet():
    return classifier("googlenet", 2, aux_logits=False, init_weights=False)


def convolutions(given, made):
    return nn.Sequential(
        nn.Conv3d(given, made, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv3d(made, made, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class UNet3d(nn.Module):
    """One level of a U-Net, and below it the rest."""

    def __init__(self, given, widths):
        super().__init__()
        width, *deeper = widths
        below = UNet3d(width, deeper) if len(deeper) > 1 else convolutions(width, deeper[0])
        self.down = convolutions(given, width)
        self.below = nn.Sequential(nn.MaxPool3d(2), below, nn.ConvTranspose3d(deeper[0], width, 2, stride=2))
        self.up = convolutions(2 * width, width)

    def forward(self, input):
        skip = self.down(input)
        return self.up(torch.cat([skip, self.below(skip)], dim=1))


def eroded(volume):
    """The least of each voxel and its six neighbours."""
    lines = [
        -F.max_pool3d(-volume, window, 1, [length // 2 for length in window])
        for window in [(3, 1, 1), (1, 3, 1), (1, 1, 3)]
    ]
    return torch.min(torch.min(lines[0], lines[1]), lines[2])


def soft_skeleton(volume, iterations=10):
    """The centre lines of a volume: what an opening removes, after each of several erosions."""

    def ridges(volume):
        return F.relu(volume - F.max_pool3d(eroded(volume), 3, 1, 1))

    skeleton = ridges(volume)
    for _ in range(iterations):
        volume = eroded(volume)
        found = ridges(volume)
        skeleton = skeleton + F.relu(found - skeleton * found)
    return skeleton


class VesselSegmenter(nn.Module):
    """A small U-Net. In training it returns the soft clDice loss, which compares centre lines."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(UNet3d(1, (8, 16, 32)), nn.Conv3d(8, 2, 1), nn.Softmax(1))

    def forward(self, volume, truth):
        predicted = self.network(volume)
        if not self.training:
            return predicted
        precision, sensitivity = (
            ((lines * whole)[:, 1:].sum() + 1) / (lines[:, 1:].sum() + 1)
            for lines, whole in [(soft_skeleton(predicted), truth), (soft_skeleton(truth), predicted)]
        )
        return 1 - 2 * precision * sensitivity / (precision + sensitivity)


def unet_cldice():
    vessels = (F.avg_pool3d(torch.randn(1, 1, 68, 68, 68), 5, 1) > 0.1).float()
    inputs = vessels + torch.randn_like(vessels), torch.cat([1 - vessels, vessels], dim=1)
    return Network(VesselSegmenter(), inputs, loss=lambda loss: loss)
