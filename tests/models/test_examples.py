"""The examples, without a download."""

import json
import os
import re
import runpy

import numpy as np
import pytest
import skimage
import torch
from PIL import Image
from support.isolation import ROOT, run_python


def run_without_torch(name, folder):
    (folder / "torch.py").write_text("raise ImportError('PyTorch is not installed')")
    paths = os.pathsep.join([str(folder), str(ROOT / "src")])
    return run_python(str(ROOT / "examples" / name), folder=folder, PYTHONPATH=paths)


@pytest.mark.slow
def test_morphology_agrees_with_its_peers_and_saves_a_picture(tmp_path):
    printed = run_without_torch("morphology.py", tmp_path)
    assert printed.count(" 0 pixels differ") == 3
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "morphology.png")), 2)
    assert 0 < (before != after).mean() < 0.2


@pytest.mark.slow
def test_denoise_agrees_with_its_peers_and_removes_the_noise(tmp_path):
    printed = run_without_torch("denoise.py", tmp_path)
    assert printed.count(" 0 values differ") == 3
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "denoise.png")), 2)
    assert (before == 255).all(-1).mean() > 0.1 > 0.01 > (after == 255).all(-1).mean()
    assert float(re.search(r"(\S+) dB after", printed)[1]) > 25


def test_the_gradient_of_ssim_by_hand_is_that_of_autograd():
    example = runpy.run_path(str(ROOT / "examples" / "ssim.py"))
    image, target = torch.rand(2, 3, 20, 31, dtype=torch.float64)
    image.requires_grad_()
    results = [example[name](image, target) for name in ("fast_ssim", "ssim")]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(3 * result, image) for result in results))


@pytest.mark.slow
def test_ssim_agrees_with_scikit_image_and_fits_the_photograph(tmp_path):
    Image.fromarray(skimage.data.astronaut()[:96, 160:256]).save(tmp_path / "small.png")
    printed = run_python(str(ROOT / "examples" / "ssim.py"), "small.png", folder=tmp_path)
    (first, _), _, (last, theirs) = re.findall(r"SSIM (\S+), and by scikit-image (\S+)", printed)
    assert float(first) < 0.1 and float(last) == pytest.approx(float(theirs), abs=2e-4) and float(last) > 0.9
    assert Image.open(tmp_path / "ssim.png").size == (4 * 96, 96)


@pytest.mark.slow
def test_classify_labels_photographs_with_an_unchanged_model(tmp_path):
    import transformers  # This takes seconds, which the quick suite need not spend to collect the test.

    # A folder with the model's name is found before the hub is asked, so a small untrained network serves.
    folder = tmp_path / "microsoft" / "resnet-50"
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    preprocessing = {"image_processor_type": "ConvNextImageProcessor", "size": 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))

    printed = run_python(str(ROOT / "examples" / "classify.py"), folder=tmp_path, HF_HUB_OFFLINE="1")
    assert len(re.findall(r"\.png: LABEL_\d", printed)) == 3
    assert float(re.search(r"logits: (\S+)", printed)[1]) < 1e-4
    assert printed.count("cpu kernel") == 2 and "Whole model" in printed


@pytest.mark.slow
def test_whole_models_reports_on_both_modes(tmp_path):
    printed = run_python(str(ROOT / "examples" / "whole_models.py"), folder=tmp_path)
    assert printed.count("25x64x84x84") == 2 and "kept for backward" in printed
    assert float(re.search(r"more than (\S+)\.", printed)[1]) < 1e-4
