"""Checks many drawn calls, or repeats one, in worker processes so that a crash still names its call."""

import argparse
import faulthandler
import math
import multiprocessing
import os
import shlex
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from flashpool._engine import dispatch
from support.fuzz import blocks

ENVIRONMENT = {
    "FLASHPOOL_BACKEND": "cpu",  # a declined call is then an error, where it would pass through PyTorch
    "MALLOC_PERTURB_": "165",  # glibc fills fresh memory, so an unwritten element cannot be right by luck
    "OMP_WAIT_POLICY": "passive",
}
LEAST_BLOCK = 25
LEAST_VALID_SHARE = 0.8
PROGRESS_EVERY = 5000
HANG_SECONDS = 120
MEMORY_CAP = 8 * 10**9
IDLE = -1

running = None  # for each block, the position of the call in progress


def start_worker(shared):
    global running
    running = shared
    faulthandler.enable()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def check_block(number, block):
    """Returns a tally of the calls, how many reached each kernel, and the failures."""
    tally, kernels, failures = Counter(), Counter(), []
    for position, call in enumerate(block()):
        running[number] = position
        tally["cases"] += 1
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            with dispatch.recording() as ran:
                tally["valid"] += call.check()
        except Exception as error:
            failures.append((call, f"{type(error).__name__}: {error}"))
        kernels.update({(choice.kernel, choice.operation.value) for choice in ran})
    faulthandler.cancel_dump_traceback_later()
    running[number] = IDLE
    return tally + Counter(failed=len(failures)), kernels, failures


def report(case, reason):
    command = f"PYTHONPATH=tests {sys.executable} -m support.fuzz {shlex.quote(str(case))}"
    print(f"FAILED {reason}\n    {command}", flush=True)


def divide(options):
    """Each block of the run, as a function that draws it."""
    if options.call:
        return [partial(list, [blocks.Case.parse(options.call)])]
    families = [each for each in blocks.FAMILIES if not options.only or options.only in each]
    combinations = blocks.combinations(options.seed, families)
    size = max(LEAST_BLOCK, math.ceil(options.cases / len(combinations)))
    counts = [min(size, options.cases - start) for start in range(0, options.cases, size)]
    return [partial(blocks.block, options.seed, *pair) for pair in zip(combinations, counts, strict=False)]


def main():
    parser = argparse.ArgumentParser("python -m support.fuzz", description=__doc__)
    parser.add_argument("call", nargs="?", help="a call that a failure printed")
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    names = sorted({name for family in blocks.FAMILIES for name in family})
    parser.add_argument("--only", choices=names, help="one kind or family of functions")
    options, began = parser.parse_args(), time.monotonic()
    work = divide(options)

    os.environ.update(ENVIRONMENT | os.environ)
    context = multiprocessing.get_context("spawn")
    shared = context.Array("i", [IDLE] * len(work), lock=False)
    total, reached = Counter(), Counter()
    with ProcessPoolExecutor(min(os.cpu_count(), len(work)), context, start_worker, (shared,)) as workers:
        try:
            for tally, kernels, failures in workers.map(check_block, range(len(work)), work):
                total, reached = total + tally, reached + kernels
                for failure in failures:
                    report(*failure)
                if total["cases"] % PROGRESS_EVERY < tally["cases"]:
                    print(f"{total['cases']} cases so far, {total['failed']} failed", flush=True)
        except BrokenProcessPool:
            for block, position in zip(work, shared, strict=True):
                if position != IDLE:
                    report(block()[position], "a worker crashed or hung while this call was in progress")
            sys.exit(1)

    for (kernel, operation), count in sorted(reached.items()):
        print(f"{count:>8}  {kernel}: {operation}")
    cases, valid, failed = total["cases"], total["valid"], total["failed"]
    print(f"{cases} cases, {valid} valid calls, {failed} failed, in {time.monotonic() - began:.0f} s")
    sys.exit(failed > 0 or (cases > 1 and valid < LEAST_VALID_SHARE * cases))
