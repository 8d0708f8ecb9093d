"""Worker processes on this machine, and stores that are larger than their memory."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from support.isolation import ROOT, isolated, run_python

import flashpool

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
zarr = pytest.importorskip("zarr")

MEMORY_LIMIT = 500 * 2**20
"""Of each worker. Python, dask, Zarr and LLVM take about half, and dask pauses a worker at 80%."""
SHAPE, CHUNKS = (200, 1024, 1024), (4, 512, 1024)


def ramp(block_info, ahead=0):
    """It grows along each axis, so the maximum of 3x3x3 elements is the one that lies a step ahead."""
    frames, rows, columns = [
        np.minimum(np.arange(first, end) + ahead, size - 1).astype(float)
        for (first, end), size in zip(block_info[None]["array-location"], SHAPE, strict=True)
    ]
    return (frames[:, None, None] * 1024 + rows[:, None]) * 1024 + columns


def lazy_ramp(ahead):
    chunks = da.core.normalize_chunks(CHUNKS, SHAPE)
    return da.map_blocks(ramp, ahead=ahead, chunks=chunks, meta=np.empty((0, 0, 0)))


def new_store(path):
    quick = zarr.codecs.BloscCodec(cname="lz4", clevel=1, shuffle="shuffle")
    return zarr.create_array(path, shape=SHAPE, chunks=CHUNKS, dtype=float, compressors=quick)


@isolated()
def test_a_store_of_three_times_the_memory_limit_is_filtered_though_a_worker_is_killed():
    with (
        tempfile.TemporaryDirectory() as name,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=name,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        folder = Path(name)
        source, target = new_store(folder / "source"), new_store(folder / "target")
        assert source.nbytes >= 3 * MEMORY_LIMIT
        da.store(lazy_ramp(0), source, lock=False)
        victim, survivor = client.run(os.getpid).values()

        filtered = flashpool.pool(da.from_zarr(source), "max", (3, 3, 3), 1, "same", padding_mode="reflect")
        writing = client.compute(da.store(filtered, target, lock=False, compute=False))
        while target.nchunks_initialized < target.nchunks // 4 and not writing.done():
            time.sleep(0.1)
        os.kill(victim, signal.SIGKILL if hasattr(signal, "SIGKILL") else signal.SIGTERM)
        assert target.nchunks_initialized < target.nchunks
        writing.result()

        assert (da.from_zarr(target) == lazy_ramp(1)).all().compute()
        workers = client.run(os.getpid).values()
        assert victim not in workers and survivor in workers  # So none has run out of memory.

        rows, index = da.arange(60.0, chunks=7), da.arange(60, chunks=11) // 20
        pooled = [flashpool.segment_pool(rows, index, name, size=3) for name in ("mean", "median")]
        assert np.allclose(da.compute(*pooled), [[9.5, 29.5, 49.5], [9, 29, 49]])
        client.run(flashpool.set_num_threads, 2)
        assert client.submit(flashpool.get_num_threads).result() == 1


@pytest.mark.slow
def test_the_example(tmp_path):
    pytest.importorskip("skimage")
    printed = run_python(str(ROOT / "examples" / "larger_than_memory.py"), "--copies", "1", folder=tmp_path)
    assert "100% Completed" in printed and "0 pixels differ" in printed
    assert (tmp_path / "vessels.png").stat().st_size > 10_000
