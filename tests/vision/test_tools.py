"""Tools that look a layer up by its class treat a converted model as they treat the plain one."""

import copy

import pytest
import torch
from captum import attr
from torch import nn
from torchvision.models import feature_extraction, resnet18

import flashpool
from flashpool._engine import dispatch

pytestmark = pytest.mark.filterwarnings("error::flashpool.FallbackWarning", "ignore:Setting .*hooks")


@pytest.mark.parametrize("method", [attr.DeepLift, attr.LRP, attr.IntegratedGradients, attr.GuidedBackprop])
@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(4)], ids=str
)
def test_captum_gives_the_same_attributions(method, pool):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), pool, nn.ReLU(), nn.Conv2d(4, 2, 4)).eval()
    converted, input = flashpool.convert(copy.deepcopy(plain)), torch.randn(2, 3, 10, 10, requires_grad=True)
    expected = method(plain).attribute(input, target=(1, 0, 0))
    with dispatch.recording() as ran:
        torch.testing.assert_close(method(converted).attribute(input, target=(1, 0, 0)), expected)
    assert {choice.backend for choice in ran} == {"cpu"} and expected.any()


def test_the_feature_extractor_has_the_same_nodes_and_runs_our_kernels():
    plain, images = resnet18().eval(), torch.randn(1, 3, 64, 64)
    converted = flashpool.convert(copy.deepcopy(plain))
    names = feature_extraction.get_graph_node_names
    assert names(converted) == names(plain)
    theirs, ours = (
        feature_extraction.create_feature_extractor(model, ["maxpool", "avgpool"])
        for model in (plain, converted)
    )
    with dispatch.recording() as ran:
        torch.testing.assert_close(ours(images), theirs(images))
    assert [choice.backend for choice in ran] == ["cpu", "cpu"]
