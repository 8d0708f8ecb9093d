"""Runs each suite in a process of its own, stores its results, and redraws the chart and the docs' tables."""

import argparse
import subprocess
import sys
import time

from benchmarks import pages
from benchmarks.pages import RESULTS, ROOT
from benchmarks.registry import ADDED, EVERY_SUITE

WITH_PEERS = ("workloads", "models")
PARTS = list(EVERY_SUITE)


def record_suite(name, vision_python):
    python = vision_python if name in ADDED and ADDED[name].needs_vision else sys.executable
    arguments = [name, *["--peers"] * (name in WITH_PEERS), "--json", RESULTS / f"{name}.json"]
    succeeded = subprocess.run([python, "-m", "benchmarks", *arguments], cwd=ROOT).returncode == 0
    if name == "workloads":
        from benchmarks import chart  # Only the development environment has Matplotlib.

        chart.draw(pages.recorded()[name], RESULTS / "speed.svg")
    return succeeded


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.record", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--vision-python", default=sys.executable, help="the interpreter for the suites that need torchvision"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    failed = []
    for part in options.parts or PARTS:
        began = time.monotonic()
        if not record_suite(part, options.vision_python):
            failed.append(part)
        # The pages follow each part, so that they agree with the results if a long run is stopped.
        pages.main()
        print(f"{part} took {time.monotonic() - began:.0f} s\n", flush=True)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
