"""What the tests of dask arrays share. They are skipped where there is no dask."""

import numpy as np
import pytest

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def any_chunks(shape, rng):
    """Of unequal sizes, some of them 0."""
    counts = [rng.integers(0, 2 if axis else 5) for axis in range(len(shape))]
    cuts = [np.sort(rng.integers(0, size + 1, count)) for size, count in zip(shape, counts, strict=True)]
    return tuple(tuple(np.diff([0, *each, size]).tolist()) for each, size in zip(cuts, shape, strict=True))


def lazily():
    """A context in which nothing may be computed."""

    def refuse(*_, **__):
        raise AssertionError("the call was not lazy")

    return dask.config.set(scheduler=refuse)


def computed(lazy):
    """Also checks what the array promised: its dtype, and the shape of each chunk."""
    assert isinstance(lazy, da.Array)
    persisted = lazy.persist(scheduler="sync")
    for place in np.ndindex(lazy.numblocks):
        block = persisted.dask[persisted.name, *place]
        promised = [sizes[at] for sizes, at in zip(lazy.chunks, place, strict=True)]
        assert block.dtype == lazy.dtype
        assert all(np.isnan(size) or size == own for size, own in zip(promised, block.shape, strict=True))
    return persisted.compute(scheduler="sync")
