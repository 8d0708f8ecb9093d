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
    "load": (0.19, 0.14, 0.14),
    "store": (0.27, 0.14, 0.14),
    "partial": (0.0069, 0.016, 0.016),
    "scratch": (0.13, 0.12, 0.12),
    "spill": (0.21, 0.18, 0.18),
    "jump": (0.13, 0.3, 0.3),
    "stream": (0.023, 0.2, 0.2),
    "operation": (0.073, 0.082, 0.082),
    "select": (0.04, 0.051, 0.051),
    "division": (0.13, 0.22, 0.22),
    "shuffle": (0.053, 0.081, 0.081),
    "wait": (0.22, 0.071, 0.071),
    "lane": (0.16, 0.19, 0.19),
    "step": (0.025, 0.092, 0.092),
    "loop": (0.098, 0.16, 0.16),
    "span": (0.67, 0.68, 0.68),
    "walk": (0.51, 2.0, 2.0),
    "task": (6.9, 8.3, 8.3),
    "borrowing": (490.0, 400.0, 400.0),
}
BY_VECTOR_BYTES = {
    size: Prices(**{name: row[column] for name, row in _TABLE.items()})
    for column, size in enumerate(VECTOR_BYTES)
}
