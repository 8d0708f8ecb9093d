"""The pooling functions of `torch.nn.functional` and torchvision, with the same arguments and defaults.

These rules hold for all the functions of windows.

**Dtypes.** Every function takes float32, float64, float16 and bfloat16. Max, min and adaptive max pooling and
unpooling also take bool, uint8, uint16 and the signed integers. An average takes int64, and truncates towards
zero. Lp pooling converts integers to the default float type, unless p is infinite. Under autocast, a 16-bit
input comes back as float32 where PyTorch's does.

**Padding.** A number may reach half the dilated kernel, and a pair may go further. Every window must hold a
real element. No padded copy is made, and `ceil_mode` changes nothing under `"same"`. With
`count_include_pad`, padding counts in a mean's divisor, but not what `ceil_mode` adds beyond it.

**Results.**

- Of equal elements the first in row-major order wins, and gets the whole gradient.
- A window that holds a NaN gives NaN, in max and in min, with the index of its last NaN.
- Indices are int64, and count the elements of one unpadded plane, row by row.
- Sums are taken in float32 or wider and rounded once, in gradients too. A sum that overflows on the way to a
  finite result is worked out again.
- Lp pooling is `(sum of x^p)^(1/p)`. A window that sums to 0 passes no gradient. A tensor as p broadcasts
  against the input, and gets a gradient. That call is composed of several operators. If a power would
  overflow, and always in a compiled graph, it takes as much memory as unfolding.
- Fractional windows are those that PyTorch picks, given the same seed or samples.
- The batch may be empty, and other dimensions may where PyTorch allows it.

**Memory.** The output has PyTorch's strides, and a gradient its input's layout. Input in the default or
channels-last layout is read in place, and on the CPU so are most views. Copy-on-write input is not copied on
torch 2.13 or later. For backward, a maximum keeps 1 byte for each output, or 4 if a window has over 256
elements. An average keeps nothing, Lp pooling its input, and unpooling its indices. So on flashpool's kernels
the output, and any input but Lp pooling's, may be changed in place before backward.

**Errors.** A bad call raises the type that PyTorch raises, before anything is written. Sparse and nested
tensors are refused. Quantized and oneDNN tensors go to PyTorch's function, with a `FallbackWarning`.

**Limits.** A kernel, stride, dilation or padding is under 2^31 along an axis, and a tensor has under 2^59
elements. The product of a kernel's sizes, and an axis's size times its outputs, are under 2^62. Cost follows
the real elements and not the padding.

`torch.profiler` shows each kernel under its function's name, such as `flashpool::max_pool2d_backward`.
"""

from flashpool._core.pickling import public
from flashpool._torch.functional.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from flashpool._torch.functional.averages import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
)
from flashpool._torch.functional.fractional import fractional_max_pool2d, fractional_max_pool3d
from flashpool._torch.functional.maxima import max_pool1d, max_pool2d, max_pool3d
from flashpool._torch.functional.minima import min_pool1d, min_pool2d, min_pool3d
from flashpool._torch.functional.regions import roi_align, roi_pool
from flashpool._torch.functional.unpooling import max_unpool1d, max_unpool2d, max_unpool3d

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "roi_align",
    "roi_pool",
]

for _name in __all__:
    public(globals()[_name])
