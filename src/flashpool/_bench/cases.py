"""The named cases, and how a case is measured beside PyTorch and the peers."""

import math
from collections.abc import Sequence

import torch

from flashpool._bench import rows, timing
from flashpool._bench.notation import WrittenCall
from flashpool._bench.peers import PEERS
from flashpool._bench.results import Row, Setting
from flashpool._bench.trial import WindowTrial


class Case(WrittenCall):
    def takes(self, setting: Setting) -> bool:
        differentiable: bool = getattr(torch, setting.dtype).is_floating_point
        return {"training": differentiable, "indices": self.selects}.get(setting.mode, True)

    def measure(self, setting: Setting, device: str, peers: Sequence[str]) -> Row:
        case = self
        if device != "cpu":
            sample_bytes = math.prod(self.shape[1:]) * getattr(torch, setting.dtype).itemsize
            batch = max(self.shape[0], math.ceil(timing.bytes_beyond_cache(device) / sample_bytes))
            case = self if self.view else self._replace(shape=(batch, *self.shape[1:]))
        elif setting != Setting() or self.view:
            peers = ()  # On the CPU they are inference engines, which take dense float32 in one layout.
        trial = WindowTrial(case, setting, device)
        return rows.measure(self.name, trial, {peer: PEERS[peer].ways(trial) for peer in peers}, device)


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
