"""The whole models that the benchmark times. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.detector import detector


class Network(NamedTuple):
    model: nn.Module
    inputs: tuple
    # Turns the model's result in training mode into the number that is differentiated.
    loss: Callable = lambda result: result.square().mean()
    # Picks the tensors to compare from the model's result in inference.
    checked: Callable = lambda result: [result]
    # For a graph network: the inputs with a CSR adjacency in place of the list of edges.
    csr_inputs: tuple = ()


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


class EdgeConv(nn.Module):
    """A layer of DGCNN: the largest response among the edges from each point to its nearest neighbours."""

    def __init__(self, given, made, neighbours=20):
        super().__init__()
        self.neighbours = neighbours
        self.respond = nn.Sequential(
            nn.Conv2d(2 * given, made, 1, bias=False), nn.BatchNorm2d(made), nn.LeakyReLU(0.2)
        )

    def forward(self, features):
        points = features.transpose(1, 2)
        nearest = torch.cdist(points, points).topk(self.neighbours, largest=False).indices
        around, centres = points[torch.arange(len(points))[:, None, None], nearest], points[:, :, None]
        edges = torch.cat([around - centres, centres.expand_as(around)], dim=3)
        return self.respond(edges.permute(0, 3, 1, 2).contiguous()).max(dim=-1)[0]


def edgeconv():
    return Network(EdgeConv(3, 64), (torch.randn(8, 3, 1024),))


def m5():
    """Tags a raw waveform: four convolutions, each with a batch norm, a ReLU and a maximum of 4."""
    blocks = [
        nn.Sequential(nn.Conv1d(*sizes), nn.BatchNorm1d(sizes[1]), nn.ReLU(), nn.MaxPool1d(4))
        for sizes in [(1, 128, 80, 4), (128, 128, 3), (128, 256, 3), (256, 512, 3)]
    ]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(512, 10)
    return Network(nn.Sequential(*blocks, *head), (torch.randn(8, 1, 32_000),))


class SpectrogramTagger(nn.Module):
    """The shape of PANNs' CNN6, with the blocks that add an average to a maximum."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(given, made, 5, padding=2, bias=False), nn.BatchNorm2d(made), nn.ReLU(True)
            )
            for given, made in [(1, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.head = nn.Linear(512, 527)

    def forward(self, features):
        for block in self.blocks:
            features = block(features)
            features = F.dropout(F.avg_pool2d(features, 2) + F.max_pool2d(features, 2), 0.2, self.training)
        frames = features.mean(dim=3)
        return self.head(frames.max(dim=2)[0] + frames.mean(dim=2))


def cnn6():
    return Network(SpectrogramTagger(), (torch.randn(2, 1, 500, 64),))


def classifier(name, batch, **options):
    import torchvision

    return Network(torchvision.models.get_model(name, **options), (torch.randn(batch, 3, 224, 224),))


def googlenet():
    return classifier("googlenet", 2, aux_logits=False, init_weights=False)


def faster_rcnn():
    model, images, targets = detector()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1  # as torchvision builds it
    return Network(
        model, (images, targets), lambda losses: sum(losses.values()), lambda found: [found[0]["scores"]]
    )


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
