"""Checks drawn programs under a compile back end against eager PyTorch. A program's number repeats it."""

import argparse
import gc
import logging
import sys
import time
import warnings
from collections import Counter

import torch
import torch._dynamo
import torch._inductor.config

from support.programs.checking import BACK_ENDS, check

RESET_EVERY, PROGRESS_EVERY = 100, 250
MOST_PYTORCHS_OWN = 0.1
"""If a larger share of programs differs without flashpool, it is the fuzzer that is broken."""


def fuzz(seeds, backend="flashpool", only_messages=False):
    """Yields a verdict on each program."""
    # The key of Inductor's cache of graphs does not depend on flashpool's code.
    afresh = torch._inductor.config.patch(fx_graph_cache=False)
    # Past that limit, Dynamo would run programs without the back end, and all would pass.
    always_compiled = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, run_gc_after_compile=False)
    with afresh, always_compiled, warnings.catch_warnings(action="ignore"):
        for count, seed in enumerate(seeds):
            if count % RESET_EVERY == 0:
                torch.compiler.reset()
            yield check(seed, BACK_ENDS[backend], only_messages)


def main():
    parser = argparse.ArgumentParser("python -m support.programs", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="programs that a failure named")
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--backend", choices=BACK_ENDS, default="flashpool")
    parser.add_argument("--messages", action="store_true", help="only graph layers with arithmetic on edges")
    options, began = parser.parse_args(), time.monotonic()
    torch._logging.set_logs(all=logging.CRITICAL)
    # Dynamo collects garbage after each compile, which need not walk through all of PyTorch's objects.
    gc.freeze()
    tally, rules = Counter(), Counter()

    def summary():
        counts = ", ".join(
            f"{tally[name]} {name}" for name in ("programs", "rewritten", "PyTorch's own", "failed")
        )
        return f"{counts}, in {time.monotonic() - began:.0f} s"

    seeds = options.numbers or range(options.first, options.first + options.programs)
    for program, fired, complaint, is_pytorchs in fuzz(seeds, options.backend, options.messages):
        rules.update(fired)
        tally.update(["programs", *["rewritten"] * bool(fired)])
        if is_pytorchs:
            tally["PyTorch's own"] += 1
            print(f"program {program.seed} differs without flashpool too: {complaint}", flush=True)
        elif complaint:
            tally["failed"] += 1
            print(
                f"FAILED program {program.seed}, after {sorted(fired)}: {complaint}\n{program}\n", flush=True
            )
        if tally["programs"] % PROGRESS_EVERY == 0:
            print(summary(), flush=True)
    gc.unfreeze()
    for rule, count in sorted(rules.items()):
        print(f"{count:>8}  {rule}")
    print(summary())
    is_broken = not options.numbers and tally["PyTorch's own"] > MOST_PYTORCHS_OWN * tally["programs"]
    sys.exit(tally["failed"] > 0 or is_broken)
