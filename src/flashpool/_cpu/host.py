"""What an array library lends the kernels: its memory and its threads."""

from collections.abc import Callable
from typing import NamedTuple

from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._jit.threads import ThreadPool


class Host(NamedTuple):
    address: Callable[[Array], int]  # of the first element
    # Given a shape, strides in elements and a dtype, it returns a function that makes such an array.
    allocator: Callable[[tuple[int, ...], tuple[int, ...], DType], Callable[[], Array]]
    threads: ThreadPool
