"""`flashpool bench` with the targets beside the figures, and with the suites in benchmarks/suites."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from flashpool._cli import add_bench_arguments, brief_errors


def list_names():
    from benchmarks.registry import EVERY_SUITE
    from flashpool._bench import commands

    return commands.list_names(EVERY_SUITE)


def part(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part such as 3/10")
    return slice(int(match[1]) - 1, None, int(match[2]))


def narrowed(suite, options):
    """What the flags leave of a suite. Any of them leaves out its probes."""
    from benchmarks.reading import results_from

    entries = suite.entries
    if options.part:
        entries = entries[options.part]
    if options.match:
        entries = [(case, setting) for case, setting in entries if options.match in f"{case.name}: {setting}"]
    if options.lost_in:
        earlier = results_from(options.lost_in.read_text())
        lost = {(row.case, row.setting) for row in earlier.rows + earlier.sweep if row.lost}
        entries = [(case, setting) for case, setting in entries if (case.name, setting) in lost]
    if entries is suite.entries:
        return suite
    return replace(suite, entries=entries, probes=())


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, add_help=False)
    add_bench_arguments(parser, list_names)
    parser.add_argument("--part", type=part, metavar="K/N", help="only every Nth row, from the Kth on")
    parser.add_argument("--match", metavar="TEXT", help="only the rows whose name or setting holds this")
    parser.add_argument(
        "--lost-in", type=Path, metavar="JSON", help="only the rows that were lost in that run"
    )
    options = parser.parse_intermixed_args(arguments)

    from benchmarks import registry
    from flashpool._bench import commands, running

    with brief_errors():
        suites, notes = commands.chosen(options, registry.EVERY_SUITE)
        results = running.run(
            [narrowed(suite, options) for suite in suites], notes, options.device, options.peers
        )
        registry.judge(results)
        commands.deliver(results, options)


if __name__ == "__main__":
    main()
