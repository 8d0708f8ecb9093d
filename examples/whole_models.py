"""Asks flashpool what it would gain in a small network, and takes its advice. Downloads nothing."""

import torch
from torch import nn

import flashpool


def main():
    blocks = [
        nn.Sequential(nn.Conv2d(given, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        for given in (3, 64, 64, 64)
    ]
    model, images = nn.Sequential(*blocks, nn.Flatten()), torch.randn(25, 3, 84, 84)
    print(flashpool.report(model.train(), images), end="\n\n")
    print(flashpool.report(model.eval(), images), end="\n\n")

    compiled = torch.compile(model, backend="flashpool")
    with torch.no_grad():
        print(
            f"The back end moves no result by more than {(compiled(images) - model(images)).abs().max():.1g}."
        )


if __name__ == "__main__":
    main()
