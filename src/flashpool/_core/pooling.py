"""A call on windows, once its arguments have been read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flashpool._core.geometry import Kind
from flashpool._core.reductions import Reduction


class Pooling(NamedTuple):
    """A call without its tensors. The fields are the arguments of the operators, in their order.

    Nothing here depends on the batch or the channels, so vmap may add to them and DTensor may shard them.
    """

    function: str  # as errors name it
    reduction: Reduction
    kind: Kind
    kernel: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()  # before and after the first axis, then the second...
    dilation: Sequence[int] = ()
    outputs: Sequence[int] = ()  # unless the windows slide
    ceil_mode: bool = False
    count_padding: bool = True
    divisor: int | None = None
    power: float = 2.0
    sizes: Sequence[int] = ()  # of a plane before pooling, or after unpooling
    channels_last: bool = False
    index_dtype: torch.dtype = torch.int64
    result_dtype: torch.dtype | None = None
    correction: float = 0.0
    empty: float | None = None  # None is NaN, which as part of a key would never equal itself
    masked: bool = False  # a bool operand says which elements count
    skip_nan: bool = False
    # PyTorch's habits hold: which layout a result has, which dimensions may be empty, which dtypes are taken.
    as_pytorch: bool = True

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def omits(self) -> bool:
        """Whether some real elements may not count."""
        return self.masked or self.skip_nan

    @property
    def value_if_empty(self) -> float:
        return math.nan if self.empty is None else self.empty
