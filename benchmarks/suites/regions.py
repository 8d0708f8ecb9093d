"""`roi_align` and `roi_pool` against torchvision's, on the maps and boxes of detectors."""

from typing import NamedTuple

import torch

import flashpool
from benchmarks.detector import PROPOSALS, detector
from benchmarks.judging import Target, against, at_least
from benchmarks.kit import Benchmark, Custom, Lineup, contest
from benchmarks.targets import CHANNELS_LAST, INFERENCE, TRAINING, TRAINING_CHANNELS_LAST
from flashpool._bench import timing
from flashpool._bench.results import OURS, Row
from flashpool._bench.suites import grid
from flashpool._bench.trial import arranged

SETTINGS = INFERENCE, CHANNELS_LAST, TRAINING, TRAINING_CHANNELS_LAST
GAIN = against("torchvision")


class Workload(NamedTuple):
    name: str
    shape: tuple[int, ...]
    boxes: int
    bins: int
    sides: tuple[int, int] = (7, 28)  # the shortest and the longest, in pixels of the map

    def draw_boxes(self):
        """They lie anywhere inside the map, and their images come in no order."""
        images, _, height, width = self.shape
        sides = torch.empty(self.boxes, 2).uniform_(*self.sides)
        lower = torch.rand(self.boxes, 2) * (torch.tensor([width, height]) - sides)
        return torch.cat([torch.randint(images, (self.boxes, 1)).float(), lower, lower + sides], 1)

    def case(self, function, suffix="", **options):
        def lineup(setting):
            import torchvision

            def engine(module):
                return lambda input, boxes: getattr(module, function)(input, boxes, self.bins, **options)

            input = arranged(torch.randn(self.shape, dtype=getattr(torch, setting.dtype)), setting.layout, 2)
            engines = {OURS: engine(flashpool), "torchvision": engine(torchvision.ops)}
            return Lineup([input, self.draw_boxes()], engines)

        arguments = ["x".join(map(str, self.shape)), f"{self.boxes}x5", str(self.bins)]
        arguments += [f"{name}={value}" for name, value in options.items()]
        return contest(self.name + suffix, f"{function}({', '.join(arguments)})", lineup)


DETECTORS = [
    Workload("box-head", (1, 256, 100, 136), 1000, 7),
    Workload("mask-head", (1, 256, 100, 136), 100, 14),
    Workload("fine-level", (2, 256, 200, 272), 512, 7),
    Workload("coarse-level", (1, 256, 25, 34), 1000, 7, (2, 20)),
]
THIN = [
    Workload("one-box", (1, 256, 100, 136), 1, 7),
    Workload("one-large-box", (1, 256, 100, 136), 1, 7, (80, 100)),
    Workload("three-channels", (1, 3, 100, 136), 1000, 7),
    Workload("crops", (1, 3, 800, 1333), 16, 112, (60, 400)),
    Workload("one-box-of-three", (1, 3, 100, 136), 1, 7),
]


def aligned(workloads):
    return [workload.case("roi_align", sampling_ratio=2) for workload in workloads]


def adaptive(workloads):
    """As detectron2 calls it."""
    return [each.case("roi_align", "-adaptive", sampling_ratio=0, aligned=True) for each in workloads]


def maxima(workloads):
    return [workload.case("roi_pool", "-max") for workload in workloads]


def whole_detector(setting):
    model, images, targets = detector()
    model.train(setting.mode == "training")

    def step():
        torch.manual_seed(0)  # Training samples its anchors and proposals.
        if model.training:
            model.zero_grad()
            return sum(model(images, targets).values()).backward()
        with torch.inference_mode():
            return model(images)

    with flashpool.enabled():
        step()
        switches = {OURS: flashpool.enable, "torchvision": flashpool.disable}
        seconds = timing.race(dict.fromkeys(switches, step), before=switches)
    call = f"fasterrcnn_mobilenet_v3_large_fpn, {PROPOSALS:,} proposals"
    return Row("detector", call, setting, seconds=seconds, baseline="torchvision")


BENCHMARK = Benchmark(
    "region pooling against torchvision",
    targets=[
        *(
            Target(group, grid(cases, setting), {GAIN: at_least(gain)})
            for group, cases, gains in (
                ("roi_align", aligned(DETECTORS), (12, 18, 15, 15)),
                ("roi_align, sampling_ratio=0", adaptive(DETECTORS), (12, 18, 15, 15)),
                ("roi_pool", maxima(DETECTORS), (5, 5, 5, 5)),
            )
            for setting, gain in zip(SETTINGS, gains, strict=True)
        ),
        Target(
            "one box, or 3 channels",
            grid(aligned(THIN) + adaptive(THIN) + maxima(THIN), *SETTINGS),
            each={GAIN: at_least(1)},
        ),
        *(
            Target("a detector", grid([Custom("detector", whole_detector)], setting), {GAIN: at_least(1.2)})
            for setting in (INFERENCE, TRAINING)
        ),
    ],
    needs_vision=True,
)
