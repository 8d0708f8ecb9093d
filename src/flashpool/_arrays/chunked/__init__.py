"""dask arrays: a call becomes a graph whose tasks are calls on NumPy arrays. Its modules import dask."""

import sys


def is_lazy(value: object) -> bool:
    """Whether it is a dask array. It cannot be one unless its owner has imported dask."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))
