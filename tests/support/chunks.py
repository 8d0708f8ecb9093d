"""What the tests of dask arrays share. They are skipped where there is no dask."""

import numpy as np
import pytest

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def any_chunks(shape, rng):
    """Of unequal sizes, some of them 0."""
    cuts = [np.sort(rng.integers(0, size + 1, rng.integers(0, 5))) for size in shape]
    return tuple(tuple(np.diff([0, *each, size]).tolist()) for each, size in zip(cuts, shape, strict=True))


def lazily():
    """A context in which nothing may be computed."""

    def refuse(*_, **__):
        raise AssertionError("the call was not lazy")

    return dask.config.set(scheduler=refuse)


def computed(lazy):
    """Also checks what the array promised: its dtype, and the shape of each chunk."""
    assert isinstance(lazy, da.Array)
    found, *blocks = dask.compute(lazy, *lazy.to_delayed(optimize_graph=False).ravel(), scheduler="sync")
    for block, place in zip(blocks, np.ndindex(lazy.numblocks), strict=True):
        promised = [sizes[at] for sizes, at in zip(lazy.chunks, place, strict=True)]
        assert block.dtype == lazy.dtype
        assert all(np.isnan(size) or size == own for size, own in zip(promised, block.shape, strict=True))
    return found
