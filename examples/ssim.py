"""Fits an image to a photograph under an SSIM loss that is made from `pool`, and saves a picture.

The structural similarity is that of Wang, Bovik, Sheikh and Simoncelli (2004), under their 11-tap Gaussian.
`ssim` leaves its gradient to autograd. `fast_ssim` works it out by hand, in fewer passes over memory.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage
import torch
from PIL import Image
from torch.utils.checkpoint import checkpoint

import flashpool

SIGMA = 1.5
GAUSSIAN = np.exp(-(np.arange(-5, 6) ** 2) / (2 * SIGMA**2))
GAUSSIAN /= GAUSSIAN.sum()
C1, C2 = 0.01**2, 0.03**2


def blurred(image, padding=0):
    return flashpool.pool(
        image, "sum", stride=1, padding=[(padding, padding)] * 2, weights=(GAUSSIAN, GAUSSIAN)
    )


def products(first, second, constant):
    """Half of `2 * first * second + constant`, and `first**2 + second**2 + constant`, in three passes."""
    constant = first.new_tensor(constant)
    return (constant / 2).addcmul(first, second), constant.addcmul(second, second).addcmul(first, first)


def from_moments(mean, target_mean, mixed, squares):
    alike, total = products(mean, target_mean, C1)
    return 4 * (alike * (mixed - alike) / (total * (squares - total))).mean()


def ssim(image, target):
    """Of two tensors (..., height, width) with values from 0 to 1."""
    planes = image, target, *products(image, target, C1 + C2)
    # A blur keeps nothing for backward. The formula would keep six tensors more, so it is worked out again.
    return checkpoint(from_moments, *map(blurred, planes), use_reentrant=False)


class FastSSIM(torch.autograd.Function):
    @staticmethod
    def forward(ctx, image, target):
        mixed, squares = map(blurred, products(image, target, C1 + C2))
        mean, target_mean = blurred(image), blurred(target)
        alike, total = products(mean, target_mean, C1)
        covariance, variances = mixed.sub_(alike), squares.sub_(total)
        luminance, structure = alike.div_(total), covariance.div_(variances)  # half of each
        ctx.scale = 4 / mean.numel()
        similarity = ctx.scale * luminance.flatten().dot(structure.flatten())

        # `by_x` is the derivative of `luminance * structure` by x, and `against_x` is minus that.
        # Each overwrites a tensor that is no longer needed.
        by_mixed = torch.div(luminance, variances, out=variances)
        by_alike = torch.div(structure, total, out=total)  # so far only through the luminance
        against_squares = structure.mul_(by_mixed)
        by_total = torch.addcmul(against_squares, by_alike, luminance, value=-1, out=luminance)
        by_mean = by_alike.sub_(by_mixed).mul_(target_mean).addcmul_(by_total, mean, value=2)
        ctx.save_for_backward(image, target, by_mean, by_mixed, against_squares)
        return similarity

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        image, target, *derivatives = ctx.saved_tensors
        # The gradient of a symmetric blur is the same blur, with all the padding that it can take.
        by_mean, by_mixed, against_squares = (blurred(each, len(GAUSSIAN) - 1) for each in derivatives)
        by_image = by_mean.addcmul_(by_mixed, target).addcmul_(against_squares, image, value=-2)
        return by_image.mul_(gradient * ctx.scale), None


def fast_ssim(image, target):
    """As `ssim`, but it has a first derivative only."""
    return ssim(image, target) if target.requires_grad else FastSSIM.apply(image, target)


def with_scikit_image(image, target):
    return skimage.metrics.structural_similarity(
        image.numpy(), target.numpy(), data_range=1, channel_axis=0,
        gaussian_weights=True, sigma=SIGMA, use_sample_covariance=False,
    )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(skimage.data_dir, "astronaut.png"))
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output", type=Path, default=Path("ssim.png"))
    arguments = parser.parse_args()
    try:
        pixels = np.array(Image.open(arguments.image).convert("RGB"))
    except OSError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    target = torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255
    image = torch.rand_like(target).requires_grad_()
    optimizer, stages = torch.optim.Adam([image], lr=0.02), []
    for step in range(arguments.steps + 1):
        similarity = fast_ssim(image, target)
        if step in (0, arguments.steps // 8, arguments.steps):
            stages.append(image.detach().clone())
            theirs = with_scikit_image(stages[-1], target)
            print(f"step {step:4}: SSIM {similarity.item():.4f}, and by scikit-image {theirs:.4f}")
            torch.testing.assert_close(similarity.item(), float(theirs), rtol=0, atol=1e-4)
        optimizer.zero_grad()
        (1 - similarity).backward()
        optimizer.step()

    picture = torch.cat([*stages, target], -1).clamp(0, 1).mul(255).round().byte().permute(1, 2, 0)
    Image.fromarray(picture.numpy()).save(arguments.output)
    print(f"From noise to the photograph, which is last: see {arguments.output}")


if __name__ == "__main__":
    main()
