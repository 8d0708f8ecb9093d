"""What is pooled. A case is written as a call, with a shape in place of the input."""

import ast
import inspect
import math
import random
import re
from typing import Any, NamedTuple

import flashpool

CALL = re.compile(r"(\w+pool[123]d)\(\s*(\d+(?:x\d+)+)\s*(?:,(.*))?\)")
EXAMPLE = "max_pool2d(8x64x112x112, 3, stride=2, padding=1)"


class Case(NamedTuple):
    name: str
    operator: str
    shape: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def parse(cls, call: str, name: str | None = None) -> "Case":
        match = CALL.fullmatch(call.strip())
        if not match or not hasattr(flashpool, match[1]):
            raise ValueError(f"{call!r} is not a suite, a named case, or a call such as {EXAMPLE!r}")
        try:
            node: Any = ast.parse(f"call({match[3] or ''})", mode="eval").body
            arguments = tuple(ast.literal_eval(argument) for argument in node.args)
            keywords = tuple((keyword.arg, ast.literal_eval(keyword.value)) for keyword in node.keywords)
        except (SyntaxError, ValueError, AttributeError):
            raise ValueError(f"the arguments in {call!r} must be Python literals") from None
        return cls(name or call, match[1], tuple(map(int, match[2].split("x"))), arguments, keywords)

    @property
    def call(self) -> str:
        """The text that `parse` takes."""
        parts = ["x".join(map(str, self.shape)), *map(repr, self.arguments)]
        return f"{self.operator}({', '.join(parts + [f'{key}={value!r}' for key, value in self.keywords])})"

    @property
    def rank(self) -> int:
        return int(self.operator[-2])

    @property
    def family(self) -> str:
        """The operator's name up to its rank: "max", "adaptive_avg", "max_un" and so on."""
        return self.operator[: -len("pool2d")].rstrip("_")

    @property
    def selects(self) -> bool:
        """Whether one element of each window wins."""
        return self.family.endswith(("max", "min"))

    @property
    def settings(self) -> dict[str, Any]:
        """Every parameter of the operator by name, defaults included. Tensors are None."""
        tensors = [None] * (2 if self.family == "max_un" else 1)
        signature = inspect.signature(getattr(flashpool, self.operator))
        bound = signature.bind(*tensors, *self.arguments, **dict(self.keywords))
        bound.apply_defaults()
        return bound.arguments


def named(table: str) -> dict[str, Case]:
    lines = (line.split(maxsplit=1) for line in table.strip().splitlines())
    return {name: Case.parse(call, name) for name, call in lines}


WORKLOADS = named("""
resnet-stem     max_pool2d(8x64x112x112, 3, 2, 1)
resnet-stem-b1  max_pool2d(1x64x112x112, 3, 2, 1)
bev-stem        max_pool2d(1x64x464x800, 3, 2, 1)
vgg             max_pool2d(4x128x112x112, 2, 2)
yolo-sppf       max_pool2d(8x256x20x20, 5, 1, 2)
yolo-spp        max_pool2d(4x512x19x19, 13, 1, 6)
inception       max_pool2d(8x256x28x28, 3, 1, 1)
dilate-31       max_pool2d(1x1x512x512, 31, 1, 15)
unet3d          max_pool3d(1x32x48x64x64, 2, 2)
audio           max_pool1d(8x128x4000, 4, 4)
densenet        avg_pool2d(8x128x56x56, 2, 2)
poolformer      avg_pool2d(8x64x56x56, 3, 1, 1)
global-avg      adaptive_avg_pool2d(32x2048x7x7, 1)
psp             adaptive_avg_pool2d(2x512x65x65, 6)
roi-max         adaptive_max_pool2d(8x256x37x50, 7)
global-max      adaptive_max_pool2d(8x256x56x56, 1)
video-max       adaptive_max_pool3d(2x64x15x56x56, (4, 7, 7))
""")

# Shapes from other models, which show whether the speed holds away from the workloads.
MODELS = named("""
alexnet         max_pool2d(16x64x55x55, 3, 2)
squeezenet      max_pool2d(4x96x109x109, 3, 2, ceil_mode=True)
inception-stem  max_pool2d(4x64x147x147, 3, 2)
inception-35    avg_pool2d(8x288x35x35, 3, 1, 1)
inception-8     avg_pool2d(16x1280x8x8, 3, 1, 1)
inception-aux   avg_pool2d(8x768x17x17, 5, 3)
cifar-vgg       max_pool2d(128x256x8x8, 2)
darts           avg_pool2d(64x144x8x8, 3, 1, 1, count_include_pad=False)
crnn            max_pool2d(16x256x8x100, (2, 2), (2, 1), (0, 1))
spectrogram     max_pool2d(4x64x96x431, (2, 4))
centernet       max_pool2d(2x80x128x128, 3, 1, 1)
superpoint      max_pool2d(1x1x480x640, 9, 1, 4)
resnet3d-stem   max_pool3d(1x64x16x56x56, 3, 2, 1)
i3d-mixed       max_pool3d(1x192x16x28x28, 3, 1, 1)
slowfast-stem   max_pool3d(1x64x8x112x112, (1, 3, 3), (1, 2, 2), (0, 1, 1))
ecg-stem        max_pool1d(16x64x2500, 3, 2, 1)
autoformer      avg_pool1d(32x321x360, 25, 1)
speaker-mean    adaptive_avg_pool1d(8x1536x301, 1)
strip-rows      adaptive_avg_pool2d(4x256x60x60, (None, 1))
strip-columns   adaptive_avg_pool2d(4x256x60x60, (1, None))
vgg-head        adaptive_avg_pool2d(16x512x12x16, 7)
spp-net         adaptive_max_pool2d(32x256x13x13, 6)
""")

FAMILY = named("""
lp-stem         lp_pool2d(8x64x112x112, 2, 3, 2)
lp-audio        lp_pool1d(8x128x4000, 4, 4)
lp-volume       lp_pool3d(1x32x32x48x48, 2, 2)
fractional      fractional_max_pool2d(8x64x56x56, 2, 40)
fractional-3d   fractional_max_pool3d(1x32x24x48x48, 2, (16, 32, 32))
unpool-segnet   max_unpool2d(4x64x90x120, 2)
unpool-audio    max_unpool1d(8x128x1000, 4)
unpool-volume   max_unpool3d(1x32x24x32x32, 2)
""")

TINY = named("""
tiny-max        max_pool2d(1x2x4x4, 2)
tiny-avg        avg_pool2d(1x2x4x4, 2)
tiny-adaptive   adaptive_max_pool2d(1x2x4x4, 3)
tiny-global     adaptive_avg_pool2d(1x2x4x4, 1)
""")

NAMED = WORKLOADS | MODELS | FAMILY | TINY


def random_case(rng: random.Random) -> Case:
    """A call that PyTorch accepts, large enough for the kernel to matter and small enough to time."""
    while True:
        rank = rng.choice((1, 2, 2, 2, 3))
        planes = [rng.choice((1, 2, 3, 8, 32)), rng.choice((1, 3, 8, 17, 32, 64, 100, 256))]
        sizes = [round(2 ** rng.uniform(2, (14, 9, 6)[rank - 1])) for _ in range(rank)]
        reduction = rng.choice(("max", "avg"))
        if rng.random() < 0.3:
            outputs = [rng.choice((1, min(7, size), rng.randint(1, size))) for size in sizes]
            operator, arguments, taps_per_input = f"adaptive_{reduction}", [outputs], 1.0
        else:
            kernel = [min(size, rng.choice((1, 2, 2, 3, 3, 3, 4, 5, 7, 11))) for size in sizes]
            stride = [rng.choice((1, 2, 3, taps)) for taps in kernel]
            arguments = [kernel, stride, [rng.choice((0, taps // 2)) for taps in kernel]]
            if reduction == "max" and 2 * max(kernel) < min(sizes) and rng.random() < 0.15:
                arguments.append([2] * rank)
            operator, taps_per_input = reduction, math.prod(kernel) / math.prod(stride)
        elements = math.prod(planes + sizes)
        if 2e4 <= elements <= 4e6 and elements * taps_per_input <= 3e7:
            case = Case("", f"{operator}_pool{rank}d", (*planes, *sizes), tuple(map(tuple, arguments)))
            return case._replace(name=case.call)
