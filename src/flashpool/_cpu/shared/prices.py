"""What each thing that a kernel does is reckoned to cost. `benchmarks/fit_prices.py` writes the table."""

from typing import NamedTuple


class Prices(NamedTuple):
    """In nanoseconds. Those before `lane` are for one vector."""

    load: float  # from a tensor
    store: float  # to a tensor
    partial: float  # what a store of only some lanes costs more
    scratch: float  # a load or a store in the first-level cache
    spill: float  # what that costs more if the working set has outgrown the cache
    jump: float  # to start reading or writing at a new place in a large tensor
    stream: float  # what a load costs more if many others lie a page or more apart
    operation: float
    select: float
    division: float
    shuffle: float
    wait: float  # an operation that needs the result of the one before
    lane: float  # to load or store one element
    step: float  # of a loop
    loop: float  # to enter and leave one
    span: float  # to work out where a window lies along an axis
    walk: float  # to set up the masks and addresses of a strip
    task: float
    borrowing: float  # scratch memory, once for a launch


VECTOR_BYTES = 64, 32, 16
_TABLE = {
    "load": (0.19, 0.27, 0.14),
    "store": (0.27, 0.46, 0.16),
    "partial": (0.005, 0.028, 0.012),
    "scratch": (0.13, 0.1, 0.075),
    "spill": (0.21, 0.19, 0.098),
    "jump": (0.12, 0.21, 0.072),
    "stream": (0.012, 0.0072, 0.0096),
    "operation": (0.075, 0.075, 0.077),
    "select": (0.042, 0.12, 0.088),
    "division": (0.13, 0.29, 0.19),
    "shuffle": (0.054, 0.17, 0.068),
    "wait": (0.2, 0.23, 0.13),
    "lane": (0.16, 0.21, 0.15),
    "step": (0.039, 0.1, 0.17),
    "loop": (0.083, 0.18, 0.015),
    "span": (0.67, 0.77, 0.65),
    "walk": (0.52, 0.15, 0.18),
    "task": (6.6, 8.8, 6.7),
    "borrowing": (490.0, 900.0, 580.0),
}
BY_VECTOR_BYTES = {
    size: Prices(**{name: row[column] for name, row in _TABLE.items()})
    for column, size in enumerate(VECTOR_BYTES)
}
