"""Windows as a value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core import geometry
from flashpool._core.dtypes import DType
from flashpool._core.geometry import Axis, Kind


class Windows(NamedTuple):
    """Nothing here depends on the batch or the channels, so vmap may add to them and DTensor shard them."""

    kind: Kind
    sizes: Sequence[int]  # of a plane before pooling, or after unpooling
    kernel: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()  # before and after the first axis, then the second...
    dilation: Sequence[int] = ()
    outputs: Sequence[int] = ()  # unless the windows slide
    ceil_mode: bool = False
    # An operator is told this, and does not read it off its operands. A compiler may change their strides
    # after tracing, and the results must still have those that were traced.
    channels_last: bool = False
    index_dtype: DType = DType.int64
    # PyTorch's habits hold: which layout a result has, which dimensions may be empty.
    as_pytorch: bool = True
    footprint: Any = None  # whether each tap counts, in row-major order: see `taps`
    weights: Any = None  # for the taps along the first axis, then the second...
    # For each axis, what its padding holds, or None if that never counts. Empty if no axis has a mode.
    padding_modes: Sequence[str | None] = ()
    fill: float = 0  # what constant padding holds

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def sliding_axis(self, axis: int) -> Axis:
        before, after = self.padding[2 * axis], self.padding[2 * axis + 1]
        steps = self.kernel[axis], self.stride[axis], before, after, self.dilation[axis]
        return geometry.sliding(self.sizes[axis], *steps, self.ceil_mode)
