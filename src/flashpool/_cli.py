"""The `flashpool` command."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from flashpool._bench import cases, display, machine, suites
from flashpool._bench.trial import LAYOUTS, MODES

DTYPES = ("float32", "float64", "float16", "bfloat16", "bool", "uint8", "int8", "int16", "int32", "int64")
SETTINGS = {"dtype": DTYPES, "layout": LAYOUTS, "mode": MODES}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser().parse_args(arguments)
    try:
        options.command(options)
    except (ValueError, TypeError, IndexError, RuntimeError, OSError) as error:
        sys.exit(f"flashpool: {error}")


def info(_: argparse.Namespace) -> None:
    for section, facts in machine.describe().items():
        print(section, *(f"  {name:<35} {fact}" for name, fact in facts.items()), sep="\n")


def bench(options: argparse.Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU, and this PyTorch finds none")
    if options.json and not options.json.parent.is_dir():
        raise OSError(f"--json needs the folder {options.json.parent}, which does not exist")
    choices = {name: chosen for name in SETTINGS if (chosen := getattr(options, name))}
    report = suites.run(options.names or ["workloads"], choices, options.device, options.peers)
    if options.json:
        options.json.write_text(report.to_json())
    display.show(report)
    if report.failures:
        raise RuntimeError("\n".join(["these were not timed:", *report.failures]))


def some_of(allowed: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(allowed):
            raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(allowed)}")
        return text.split(",")

    return parse


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("flashpool", description="Exact pooling operators for PyTorch.")
    commands = top.add_subparsers(required=True, metavar="{bench,info}")
    listing = [f"  {name:<10} {about}" for name, about in (suites.SUITES | {"all": "every suite"}).items()]
    named = textwrap.fill(", ".join(cases.NAMED), 100, break_on_hyphens=False)
    command = commands.add_parser(
        "bench",
        help="time flashpool beside PyTorch and the memory floor",
        epilog="\n".join(["suites:", *listing, "", "named cases:", textwrap.indent(named, "  ")]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.set_defaults(command=bench)
    about = f"a suite, a named case, or a call such as '{cases.EXAMPLE}' (default: workloads)"
    command.add_argument("names", nargs="*", metavar="NAME", help=about)
    for name, allowed in SETTINGS.items():
        command.add_argument(f"--{name}", type=some_of(allowed), help=f"any of {','.join(allowed)}")
    command.add_argument("--peers", action="store_true", help="add other engines to float32 inference")
    command.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    command.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    commands.add_parser("info", help="show versions, processor, threads and back ends").set_defaults(
        command=info
    )
    return top
