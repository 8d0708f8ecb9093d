"""Runs each suite of the benchmark in a process of its own, and writes the results under docs/results."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from flashpool._bench import machine
from flashpool._bench.suites import SUITES

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "docs" / "results"
PARTS = [*SUITES, "networks"]


def measure_suite(suite):
    peers = ["--peers"] if suite in ("workloads", "models") else []
    arguments = [suite, *peers, "--json", RESULTS / f"{suite}.json"]
    subprocess.run([sys.executable, "-m", "flashpool", "bench", *arguments], check=True)


def measure_networks():
    table = subprocess.check_output([sys.executable, ROOT / "examples" / "whole_models.py"], text=True)
    (RESULTS / "networks.md").write_text(f"{table}\n{machine.summary(machine.describe())}.\n")
    print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for part in parts:
        began = time.monotonic()
        if part in SUITES:
            measure_suite(part)
        else:
            measure_networks()
        print(f"{part} took {time.monotonic() - began:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()
