"""Runs each suite in a process of its own, stores its results, and redraws the chart and the docs' tables."""

import argparse
import subprocess
import sys
import time

from benchmarks import chart, pages
from benchmarks.pages import RESULTS, ROOT, SHOWN
from benchmarks.reading import results_from
from benchmarks.registry import ADDED, EVERY_SUITE

WITH_PEERS = ("workloads", "models")


def record_suite(name, vision_python, commit):
    python = vision_python if name in ADDED and ADDED[name].needs_vision else sys.executable
    path = RESULTS / f"{name}.json"
    arguments = [name, *["--peers"] * (name in WITH_PEERS), "--json", path]
    if subprocess.run([python, "-m", "benchmarks", *arguments], cwd=ROOT).returncode:
        return False
    results = results_from(path.read_text())
    results.machine["versions"]["commit"] = commit
    del results.machine["back end: cpu"]["kernel cache"]  # It is a path of one machine.
    path.write_text(results.to_json())
    return True


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.record", description=__doc__)
    about = f"any of {', '.join(EVERY_SUITE)} (default: those that the docs show)"
    parser.add_argument("parts", nargs="*", metavar="PART", help=about)
    parser.add_argument(
        "--vision-python", default=sys.executable, help="the interpreter for the suites that need torchvision"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(EVERY_SUITE):
        parser.error(f"there is no part {', '.join(unknown)}")
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h", "src"], cwd=ROOT, text=True).strip()
    failed = []
    for part in options.parts or SHOWN:
        began = time.monotonic()
        if not record_suite(part, options.vision_python, commit):
            failed.append(part)
        # The pages follow each part, so that they agree with the results if a long run is stopped.
        pages.main()
        print(f"{part} took {time.monotonic() - began:.0f} s\n", flush=True)
    chart.draw(pages.recorded(), ROOT / "docs" / "pictures" / "speed.svg")
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
