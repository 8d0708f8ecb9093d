"""Training with flashpool follows the same path as training without."""

import contextlib

import pytest
import torch
from torch import nn

import flashpool
from flashpool._core.windows.operations import Operation
from flashpool._engine import dispatch

STEPS = 50


def train(prepare=lambda model: model, context=contextlib.nullcontext):
    """Learns which quarter of a noisy image is brighter.

    In float64, because a float32 rounding can change a window's winner, after which two runs part for good.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 4, 1), nn.Tanh(), nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(5), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(16, 4)),
    )
    model = prepare(model.double())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
    with context():
        for _ in range(STEPS):
            labels = torch.randint(4, (8,))
            bright = nn.functional.one_hot(labels, 4).view(8, 1, 2, 2).kron(torch.ones(1, 1, 16, 16))
            loss = nn.functional.cross_entropy(model((torch.randn(8, 1, 32, 32) + bright).double()), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses), model.state_dict()


@pytest.fixture(scope="module")
def untouched():
    losses, weights = train()
    assert losses[-5:].mean() < losses[:5].mean() / 2
    return losses, weights


@pytest.mark.parametrize(
    ("way", "pools"), [({"prepare": flashpool.convert}, 4), ({"context": flashpool.enabled}, 1)]
)
def test_losses_and_weights_match(untouched, way, pools):
    with dispatch.recording() as ran:
        torch.testing.assert_close(train(**way), untouched, rtol=1e-8, atol=1e-10)
    backward = [choice for choice in ran if choice.operation is Operation.BACKWARD]
    # Under `enabled`, only the first pool is large enough to gain.
    assert [choice.backend for choice in backward] == ["cpu"] * pools * STEPS
