"""torchvision's own classifiers, unchanged, under `enable()`."""

import pytest
import torch
import torchvision

import flashpool

pytestmark = pytest.mark.filterwarnings("error::flashpool.FallbackWarning")


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1"])
def test_a_classifier_gives_the_same_scores_on_our_kernels(name):
    torch.manual_seed(0)
    model, images = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 64, 64)
    wanted = model(images)
    with flashpool.enabled():
        torch.testing.assert_close(model(images), wanted)
        assert flashpool.explain(model, images).backend == "cpu"
