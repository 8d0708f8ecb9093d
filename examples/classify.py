"""Classifies photographs with a pretrained ResNet-50 that pools through flashpool.

Downloads microsoft/resnet-50 (about 100 MB) from Hugging Face on the first run.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import skimage
import torch
from PIL import Image
from timing import milliseconds
from transformers import AutoImageProcessor, AutoModelForImageClassification

import flashpool

MODEL = "microsoft/resnet-50"
SAMPLES = [Path(skimage.data_dir, name) for name in ("chelsea.png", "coffee.png", "motorcycle_left.png")]


def pooling_calls(model, pixels):
    """Each pooling module of a model, with the tensor that it is given."""
    calls = []
    pools = [module for module in model.modules() if "Pool" in type(module).__name__]
    hooks = [pool.register_forward_pre_hook(lambda pool, args: calls.append((pool, *args))) for pool in pools]
    model(pixels)
    for hook in hooks:
        hook.remove()
    return calls


def compare(label, theirs, ours):
    before, after = milliseconds(theirs, ours)
    print(f"{label}: PyTorch {before:.2f} ms, flashpool {after:.2f} ms ({before / after:.2f}x)")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, default=SAMPLES, help="default: scikit-image's")
    paths = parser.parse_args().images
    try:
        images = [Image.open(path).convert("RGB") for path in paths]
    except OSError as error:
        parser.error(str(error))
    pixels = AutoImageProcessor.from_pretrained(MODEL)(images, return_tensors="pt").pixel_values
    untouched = AutoModelForImageClassification.from_pretrained(MODEL).eval()

    model = flashpool.convert(copy.deepcopy(untouched))  # The one line.

    logits = model(pixels).logits
    for path, scores in zip(paths, logits.softmax(-1), strict=True):
        print(f"{path.name}: {model.config.id2label[int(scores.argmax())]} ({scores.max():.0%})")
    print(f"Largest difference in the logits: {(logits - untouched(pixels).logits).abs().max():.1e}\n")

    for (theirs, input), (ours, _) in zip(
        *(pooling_calls(m, pixels) for m in (untouched, model)), strict=True
    ):
        ran = flashpool.explain(ours, input)
        print(f"{ours} of {tuple(input.shape)}")
        compare(f"  {ran.backend} kernel {ran.kernel}", partial(theirs, input), partial(ours, input))
    compare("Whole model", partial(untouched, pixels), partial(model, pixels))
    print("Pooling is a small part of this network, so expect a gain of a few percent for the whole.")


if __name__ == "__main__":
    main()
