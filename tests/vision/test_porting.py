"""The porting page's recipes, against the libraries that they replace."""

import pytest
import torch
import torch.nn.functional as F
from kornia.filters import median_blur

import flashpool


@pytest.mark.parametrize("side", [3, 7])
def test_kornias_median_blur(side):
    images = torch.randn(2, 3, 9, 12, generator=torch.Generator().manual_seed(0))
    filtered = flashpool.pool(images, "median", (side, side), 1, "same", padding_mode="reflect")
    assert filtered.equal(median_blur(images, (side, side)))
    for border in "replicate", "circular":
        filtered = flashpool.pool(images, "median", (side, side), 1, "same", padding_mode=border)
        assert filtered.equal(median_blur(images, (side, side), border))
    filtered = flashpool.pool(F.pad(images, [side // 2] * 4), "median", (side, side), 1)
    assert filtered.equal(median_blur(images, (side, side), "constant"))
