"""Measures four networks with and without flashpool, and prints a Markdown table. Downloads nothing."""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import milliseconds
from torch import nn
from transformers import ResNetConfig, ResNetModel

import flashpool


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = ResNetModel(ResNetConfig())

    def forward(self, input):
        return self.network(input).pooler_output


def vgg():
    """The convolutions of VGG-11, under a global average."""
    layers, channels = [], 3
    for widths in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in widths:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


class SPPF(nn.Module):
    """YOLO's pyramid: one max pool applied three times, between two 1x1 convolutions."""

    def __init__(self, channels=512):
        super().__init__()
        self.narrow, self.merge = (
            nn.Sequential(nn.Conv2d(given, made, 1, bias=False), nn.BatchNorm2d(made), nn.SiLU())
            for given, made in [(channels, channels // 2), (channels * 2, channels)]
        )
        self.pool = nn.MaxPool2d(5, stride=1, padding=2)

    def forward(self, input):
        levels = [self.narrow(input)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.merge(torch.cat(levels, dim=1))


def convolutions(given, made):
    return nn.Sequential(
        nn.Conv3d(given, made, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv3d(made, made, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class UNet3d(nn.Module):
    """One level of a U-Net, and below it the rest."""

    def __init__(self, given=1, widths=(16, 32, 64)):
        super().__init__()
        width, *deeper = widths
        below = UNet3d(width, deeper) if len(deeper) > 1 else convolutions(width, deeper[0])
        self.down = convolutions(given, width)
        self.below = nn.Sequential(nn.MaxPool3d(2), below, nn.ConvTranspose3d(deeper[0], width, 2, stride=2))
        self.up = convolutions(2 * width, width)

    def forward(self, input):
        skip = self.down(input)
        return self.up(torch.cat([skip, self.below(skip)], dim=1))


NETWORKS = {
    "ResNet-50": (ResNet50, (4, 3, 224, 224)),
    "VGG-like": (vgg, (2, 3, 224, 224)),
    "YOLO SPPF block": (SPPF, (8, 512, 20, 20)),
    "3-D U-Net": (UNet3d, (2, 1, 32, 64, 64)),
}


@torch.inference_mode()
def infer(model, input):
    model.eval()(input)


def train(model, input):
    model.train()(input).square().mean().backward()
    model.zero_grad()


def peak_megabytes(step):
    """The most that a step holds at once from PyTorch's allocator, beyond the weights and the input."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]")
    return torch.tensor([change for _, change in changes]).cumsum(0).max().item() / 1e6


def cell(before, after):
    return f"{before:.0f} → {after:.0f} ({after / before - 1:+.0%})"


def row(name, network, shape):
    torch.manual_seed(0)
    untouched, input = network(), torch.randn(shape)
    models = untouched, flashpool.convert(copy.deepcopy(untouched))
    inferences, steps = ([partial(run, model, input) for model in models] for run in (infer, train))
    figures = milliseconds(*inferences), milliseconds(*steps), map(peak_megabytes, steps)
    return f"| {name} | {'x'.join(map(str, shape))} | {' | '.join(cell(*pair) for pair in figures)} |"


def main():
    print("| Network | Input | Inference, ms | Training step, ms | Peak training memory, MB |")
    print("| --- | --- | --- | --- | --- |")
    for name, (network, shape) in NETWORKS.items():
        print(row(name, network, shape), flush=True)


if __name__ == "__main__":
    main()
