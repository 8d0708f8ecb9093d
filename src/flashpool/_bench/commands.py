"""What `flashpool bench` does, once `_cli` has read its arguments."""

import argparse
import textwrap
from collections.abc import Mapping

import torch

from flashpool._bench import cases, display, running
from flashpool._bench.results import Results, Setting
from flashpool._bench.suites import SUITES, Suite


def bench(options: argparse.Namespace) -> None:
    suites, notes = chosen(options, SUITES)
    deliver(running.run(suites, notes, options.device, options.peers), options)


def chosen(options: argparse.Namespace, known: Mapping[str, Suite]) -> tuple[list[Suite], list[str]]:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU, and this PyTorch finds none")
    choices = {name: values for name, values in vars(options).items() if name in Setting._fields and values}
    return running.choose(options.names or ["workloads"], choices, options.device, known)


def deliver(results: Results, options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(results.to_json())
    display.show(results)
    if results.failures:
        raise RuntimeError("\n".join(["these were not timed:", *results.failures]))


def list_names(known: Mapping[str, Suite] = SUITES) -> str:
    described = {name: suite.about for name, suite in known.items()} | {"all": "every suite"}
    width = max(map(len, described))
    listing = [f"  {name:<{width}}  {about}" for name, about in described.items()]
    named = textwrap.fill(", ".join(cases.NAMED), 100, break_on_hyphens=False)
    return "\n".join(["suites:", *listing, "", "named cases:", textwrap.indent(named, "  ")])
