"""Whole models under each way in: as they are, under `enable()`, with the back ends, and under Inductor."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import flashpool
from benchmarks import graphs, networks
from benchmarks.judging import MEGABYTES_KEPT, Quantity, Target, against, at_least, at_most
from benchmarks.kit import Benchmark
from flashpool._bench import timing, trial
from flashpool._bench.results import OURS, Row, Setting
from flashpool._bench.suites import grid
from flashpool._torch.models.reporting.steps import bytes_kept

EAGER, ENABLED, INDUCTOR = "eager", "enable()", "Inductor"
BEFORE_INDUCTOR, CONVERTED = "flashpool_inductor", "convert, Inductor"
CSR, DYNAMO = "PyG on CSR", "Dynamo alone"
INFERENCE, TRAINING = Setting(), Setting(mode="training")
TOLERANCE = 2e-2
"""Of a result's norm. Rounding moves a few winners and ReLUs, and a deep model's gradients magnify that."""
SECONDS_FOR_A_ROW = 6
"""Further rounds are timed until this is spent, since close times must be told apart."""

WAYS = {
    OURS: partial(torch.compile, backend="flashpool"),
    EAGER: lambda model: model,
    ENABLED: lambda model: model,
    CSR: lambda model: model,
    DYNAMO: partial(torch.compile, backend="eager"),
    INDUCTOR: torch.compile,
    BEFORE_INDUCTOR: partial(torch.compile, backend="flashpool_inductor"),
    CONVERTED: lambda model: torch.compile(flashpool.convert(model)),
}


def step_of(network, model, training):
    """Inference, or a forward pass, the loss and a backward pass. It returns what is checked."""

    def infer(inputs):
        with torch.no_grad():
            return network.checked(model(*inputs))

    def train(inputs):
        torch.default_generator.manual_seed(0)
        loss = network.loss(model(*inputs))
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        return [loss.detach(), gradients[first]]

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # The gradient of a bias before a norm is nothing but rounding.
    first = next(number for number, weight in enumerate(weights) if weight.ndim > 1)
    return train if training else infer


def agrees(found, expected):
    return all(
        result.shape == right.shape and (result - right).norm() <= TOLERANCE * right.norm()
        for result, right in zip(found, expected, strict=True)
    )


def check(found):
    """Inductor rounds in its own way, so a way that ends in it may agree with plain Inductor instead."""
    for who, results in found.items():
        references = (EAGER, INDUCTOR) if who in (INDUCTOR, BEFORE_INDUCTOR, CONVERTED) else (EAGER,)
        if not any(agrees(results, found[reference]) for reference in references):
            raise trial.WrongResult(f"{who} differs from eager PyTorch")


class WholeModel(NamedTuple):
    """A case that can be sent to another process."""

    name: str
    text: str
    build: Callable[[], networks.Network]
    others: tuple[str, ...] = ()  # the ways besides eager PyTorch and the back end

    def takes(self, setting):
        return setting.mode in ("inference", "training") and setting.dtype == "float32"

    def measure(self, setting, device, peers):
        torch.compiler.reset()
        torch.manual_seed(0)
        network, training, engines = self.build(), setting.mode == "training", (EAGER, OURS, *self.others)
        models = {who: WAYS[who](copy.deepcopy(network.model).train(training)) for who in engines}
        inputs = {who: network.csr_inputs if who == CSR else network.inputs for who in engines}
        steps = {who: partial(step_of(network, models[who], training), inputs[who]) for who in engines}
        switches = {who: flashpool.enable if who == ENABLED else flashpool.disable for who in engines}
        measured = Row(self.name, self.text, setting, baseline=EAGER)
        # Inductor draws other random numbers for a dropout, unless it is told not to.
        with flashpool.enabled([]), torch._inductor.config.patch(fallback_random=True):
            found = {}
            for who in engines:
                switches[who]()
                found[who] = steps[who]()
            check(found)
            for who in engines:
                if training and who in (EAGER, OURS, ENABLED):
                    switches[who]()
                    measured.bytes_kept[who] = bytes_kept(partial(models[who], *network.inputs))
            races, end = [], time.monotonic() + SECONDS_FOR_A_ROW
            while time.monotonic() < end:
                races.append(timing.race(steps, before=switches))
        measured.seconds = {who: min(race[who] for race in races) for who in engines}
        return measured


def case(name, text, build, *others):
    return WholeModel(name, text, build, (ENABLED, *others))


BOTH = INDUCTOR, BEFORE_INDUCTOR


def graph_case(name, text, model, *others, **options):
    return case(name, f"{text}; 280,000 edges", partial(graphs.graph_network, model, **options), CSR, *others)


SAGE_MAX = graph_case("sage-max", "GraphSAGE, max", "GraphSAGE", *BOTH, aggr="max")
SAGE_MEAN = graph_case("sage-mean", "GraphSAGE, mean", "GraphSAGE", *BOTH)
CONV4 = case("conv4", "Conv-4; 25x3x84x84", networks.conv4, *BOTH, CONVERTED)
POINTNET = case("pointnet", "PointNet; 16x3x1024", networks.pointnet, *BOTH)
GOOGLENET = case("googlenet", "GoogLeNet; 2x3x224x224", networks.googlenet, *BOTH, CONVERTED)
RESNET18 = case("resnet18", "ResNet-18; 4x3x224x224", partial(networks.classifier, "resnet18", 4), *BOTH)
UNET = case("unet-cldice", "3-D U-Net, soft clDice loss; 64x64x64", networks.unet_cldice)
DETECTOR = case("faster-rcnn", "MobileNet Faster R-CNN; 1,000 proposals", networks.faster_rcnn)
RESNET50 = case("resnet50", "ResNet-50; 4x3x224x224", partial(networks.classifier, "resnet50", 4))
COMPILED = [SAGE_MAX, SAGE_MEAN, CONV4, POINTNET, GOOGLENET, RESNET18]
HEADLINE = [SAGE_MAX, SAGE_MEAN, CONV4, POINTNET, UNET, GOOGLENET, DETECTOR, RESNET50]
# These have no target. They show whether the rules carry over to other models of the same kinds.
RELATIVES = [
    graph_case("gcn", "GCN", "GCN"),
    graph_case("gin", "GIN", "GIN"),
    case("edgeconv", "one EdgeConv of DGCNN; 8x3x1024", networks.edgeconv, *BOTH),
    case("m5", "M5 audio tagger; 8x1x32000", networks.m5, *BOTH),
    case("cnn6", "CNN6 audio tagger; 2x1x500x64", networks.cnn6),
]
EVERY_MODEL = [*COMPILED, UNET, DETECTOR, RESNET50, *RELATIVES]


def over(engine, other):
    def gain(row):
        return row.seconds[other] / row.seconds[engine] if {engine, other} <= row.seconds.keys() else None

    return Quantity(f"{engine} against {other}", gain)


def gains_of(model, inference, training, megabytes=None):
    kept = {MEGABYTES_KEPT: at_most(megabytes)} if megabytes else {}
    return [
        Target(model.name, grid([model], INFERENCE), each={against(EAGER): at_least(inference)}),
        Target(model.name, grid([model], TRAINING), each={against(EAGER): at_least(training), **kept}),
    ]


BENCHMARK = Benchmark(
    "whole models, under each way of bringing flashpool in",
    entries=grid(EVERY_MODEL, INFERENCE, TRAINING),
    targets=[
        *gains_of(CONV4, 1.9, 1.7, 85),
        *gains_of(POINTNET, 1.7, 1.7, 95),
        *gains_of(SAGE_MEAN, 5, 3.5),
        *gains_of(SAGE_MAX, 5, 10, 120),
        *(
            target
            for setting in (INFERENCE, TRAINING)
            for target in (
                Target(
                    "classifiers", grid([GOOGLENET, RESNET18], setting), each={against(ENABLED): at_least(1)}
                ),
                Target(DETECTOR.name, grid([DETECTOR], setting), each={over(ENABLED, EAGER): at_least(1.2)}),
                Target(
                    "before Inductor",
                    grid(COMPILED, setting),
                    mean={over(BEFORE_INDUCTOR, INDUCTOR): at_least(1.4)},
                    each={over(BEFORE_INDUCTOR, INDUCTOR): at_least(0.97)},
                ),
                Target(
                    "converted",
                    grid([CONV4, GOOGLENET], setting),
                    each={over(CONVERTED, INDUCTOR): at_least(0.97)},
                ),
            )
        ),
    ],
    needs_vision=True,
)
