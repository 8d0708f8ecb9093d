"""What each thing that a kernel does is reckoned to cost. `benchmarks/fit_prices.py` writes the table."""

from typing import NamedTuple


class Prices(NamedTuple):
    """In nanoseconds. All but the last four are for one vector."""

    load: float  # from a tensor
    store: float  # to a tensor
    partial: float  # what a store of only some lanes costs more
    scratch: float  # a load or a store in the first-level cache
    spill: float  # what that costs more if the working set has outgrown the cache
    jump: float  # to start reading or writing at a new place in a large tensor
    operation: float
    select: float
    division: float
    shuffle: float
    wait: float  # an operation that needs the result of the one before
    lane: float  # to load or store one element
    step: float  # of a loop
    loop: float  # to enter and leave one
    span: float  # to work out where a window lies along an axis
    task: float


BY_VECTOR_BYTES = {
    64: Prices(
        0.33, 0.11, 0.038, 0.21, 0.17, 0.46, 0.072, 0.13, 0.43, 0.12, 0.17, 0.27, 0.14, 0.36, 1.0, 11.0
    ),
    32: Prices(
        0.33, 0.11, 0.038, 0.21, 0.17, 0.46, 0.072, 0.13, 0.43, 0.12, 0.17, 0.27, 0.14, 0.36, 1.0, 11.0
    ),
    16: Prices(
        0.33, 0.11, 0.038, 0.21, 0.17, 0.46, 0.072, 0.13, 0.43, 0.12, 0.17, 0.27, 0.14, 0.36, 1.0, 11.0
    ),
}
