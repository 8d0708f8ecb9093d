"""Windows as a value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.geometry import Kind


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

    @property
    def rank(self) -> int:
        return len(self.sizes)
