"""Finds the vessels in a Zarr store of photographs of a retina, on a dask cluster, and saves a picture.

The photograph is scikit-image's. `--copies` makes the store as large as you like: no worker ever holds more
than a few chunks of it.
"""

import argparse
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import skimage
from distributed import Client, LocalCluster, progress
from PIL import Image

import flashpool

CHUNK = 1024


def vessels(green):
    """How much darker each pixel is than its surroundings. It takes a NumPy array or a dask array."""
    options = {"stride": 1, "padding": "same", "padding_mode": "reflect"}
    denoised = flashpool.pool(green, "median", (3, 3), **options)
    background = flashpool.pool(denoised, "median", (31, 31), **options)
    return background - np.minimum(denoised, background)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=32, help="of the photograph, in the store")
    parser.add_argument("--output", type=Path, default=Path("vessels.png"))
    arguments = parser.parse_args()
    if arguments.copies < 1:
        parser.error("--copies must be at least 1")

    green = skimage.data.retina()[..., 1]
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        source, target = Path(folder, "photographs.zarr"), Path(folder, "vessels.zarr")
        da.stack([da.from_array(green, CHUNK)] * arguments.copies).to_zarr(source)
        photographs = da.from_zarr(source)
        print(f"Filtering {photographs.nbytes / 2**20:.0f} MB in {photographs.npartitions} chunks")
        writing = client.compute(vessels(photographs).to_zarr(target, compute=False))
        progress(writing)
        writing.result()
        found = da.from_zarr(target)[-1].compute()

    print(f"\n{np.count_nonzero(found != vessels(green))} pixels differ from the result in memory")
    Image.fromarray(np.hstack([green, 255 - found.clip(0, 31) * 8])).save(arguments.output)
    print(f"See {arguments.output}")


if __name__ == "__main__":
    main()
