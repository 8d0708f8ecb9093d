"""Runs a model under each way in, and fills in a report."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from flashpool._core.contract import Purpose
from flashpool._engine import dispatch
from flashpool._torch import switch
from flashpool._torch.models import overrides, region_overrides, registration
from flashpool._torch.models.compiling import watching
from flashpool._torch.models.convert import is_convertible
from flashpool._torch.models.reporting.call_sites import CallSite
from flashpool._torch.models.reporting.finding import find_sites
from flashpool._torch.models.reporting.record import (
    AS_IT_IS,
    BACK_END,
    CONVERT,
    DIRECT,
    ENABLE,
    PoolingRow,
    Report,
    WayRow,
)
from flashpool._torch.models.reporting.state import preserved
from flashpool._torch.models.reporting.steps import TimedCall, best_seconds, bytes_kept
from flashpool._torch.models.rewrites import Rewrite, windows
from flashpool._torch.private import tensors_in

SECONDS_FOR_MODEL, SECONDS_FOR_POOLING = 2.0, 0.05
"""After the fewest rounds, more are timed while this lasts."""

_numbers = itertools.count()


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """One line that is written over, which a notebook shows as a terminal does."""

    def show(text: str) -> None:
        print(f"\r{text and f'flashpool.report: {text}':<70}\r", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


def _overridden() -> AbstractContextManager[None]:
    """The kernels of `enable()`, which would otherwise stay and slow the process's later calls."""
    has_torchvision = hasattr(torch.ops.torchvision, "roi_align")
    regions = region_overrides.registrations() if has_torchvision else []
    return registration.registered([*overrides.registrations("cpu"), *regions])


def _enabled() -> AbstractContextManager[None]:
    return switch.held_at(("cpu",))


def _compiled(model: torch.nn.Module) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # Dynamo counts compiles and remembers sizes for each function's code and name. With its own, a report
    # does not use up the few compiles that the user's model, or the next report, is allowed.
    run.__code__ = run.__code__.replace(co_name=f"report_{next(_numbers)}")
    return torch.compile(run, backend="flashpool")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _is_at(rewrite: Rewrite, site: CallSite) -> bool:
    sizes = len(rewrite.result) == len(site.result) and all(
        ours in (None, theirs) for ours, theirs in zip(rewrite.result, site.result, strict=True)
    )
    return (
        sizes and rewrite.kind in (None, type(site.module)) and rewrite.rule != windows.idle_dropout.__name__
    )


def _rules_at(site: CallSite, rewrites: Sequence[Rewrite]) -> tuple[str, ...]:
    """After a graph break, one graph may serve several modules of a class, and names only the first."""
    fitting = [each for outer in rewrites for each in (outer, *outer.inner) if _is_at(each, site)]
    own = [each for each in fitting if each.module == id(site.module)]
    return tuple(dict.fromkeys(each.rule for each in own or fitting))


def _kernel_of(step: TimedCall) -> str | None:
    """Runs a step, and names the kernel of flashpool's that pooled. None if there was none."""
    with dispatch.explaining() as ran:
        step.seconds()
    forward = (each for each in ran if each.operation.purpose is Purpose.FORWARD)
    return next((each.kernel for each in forward if each.backend != "torch"), None)


def _obstacles(site: CallSite, has_kernel: bool, is_compiled: bool) -> dict[str, str]:
    """For each way in, the reason to give if it turns out not to reach this call."""
    pooling, input = site.pooling, site.pooling.operands[0]
    if input.device.type != "cpu":
        return dict.fromkeys((ENABLE, CONVERT, BACK_END), "is proven only on the CPU")
    is_small = pooling.is_overridden and has_kernel
    return {
        ENABLE: "expects no gain" if is_small else "does not take such a call",
        CONVERT: "takes only PyTorch's pooling modules",
        BACK_END: (pooling.obstacle or "did not see it in Dynamo's graph") if is_compiled else "failed",
    }


def _pooling_row(
    site: CallSite, training: bool, rewrites: Sequence[Rewrite] | None, whole: float
) -> PoolingRow:
    pooling = site.pooling
    functions = {"pytorch": pooling.pytorch, "flashpool": pooling.flashpool}
    steps = {
        name: TimedCall(call, pooling.operands, {}, training) for name, call in functions.items() if call
    }
    try:
        kernel = _kernel_of(steps["flashpool"]) if "flashpool" in steps else None
    except overrides.REFUSALS:
        kernel = None
        del steps["flashpool"]
    with dispatch.explaining():  # This keeps a fallback from warning.
        seconds = {name: each * site.count for name, each in best_seconds(steps, SECONDS_FOR_POOLING).items()}
    rules = _rules_at(site, rewrites or ())
    reaches = {DIRECT: True, BACK_END: bool(rules)}
    if pooling.pytorch:
        is_enabled = _kernel_of(steps["pytorch"]._replace(context=_enabled)) is not None
        reaches = {ENABLE: is_enabled, CONVERT: is_convertible(site.module), BACK_END: bool(rules)}
    obstacles = _obstacles(site, kernel is not None, rewrites is not None)
    spent = seconds.get("pytorch", seconds.get("flashpool"))
    return PoolingRow(
        site.path,
        pooling.call,
        tuple(pooling.operands[0].shape),
        site.count,
        tuple(way for way in reaches if reaches[way]),
        tuple((way, obstacles[way]) for way in reaches if not reaches[way]),
        rules,
        kernel,
        seconds.get("pytorch"),
        seconds.get("flashpool"),
        # A call is timed apart from the model, so noise can put one that is all of it above the whole.
        None if spent is None else min(spent / whole, 1.0),
    )


def _check(model: torch.nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"report: {name} is lazy, and running the model would make it. Run it once first"
            )
        if tensor.is_meta:
            raise ValueError(f"report: {name} is on the meta device, where nothing can be timed")


def survey(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    model = getattr(model, "_orig_mod", model)  # `torch.compile` wraps a module, and keeps it there.
    _check(model)
    weights = list(model.parameters())
    varies = any(each.requires_grad for each in (*weights, *tensors_in((args, kwargs))))
    training = model.training and torch.is_grad_enabled() and varies
    plain = TimedCall(model, args, kwargs, training, weights)
    steps = {AS_IT_IS: plain, ENABLE: plain._replace(context=_enabled)}
    failure = None
    # The baseline is PyTorch's, even if the caller has enabled flashpool already.
    with _progress() as show, preserved(model), switch.held_at(()), ExitStack() as later:
        show("looking for poolings")
        sites = find_sites(model, plain.forward)
        # Not earlier, as the model's first run may import torchvision.
        later.enter_context(_overridden())
        show("compiling kernels")
        for step in steps.values():
            step.seconds()
        show("tracing the model")
        try:
            with watching() as rewrites:
                compiled = plain._replace(function=_compiled(model))
                compiled.seconds()
            steps[BACK_END] = compiled
        except Exception as error:  # Dynamo has many of its own, and passes on those of what it traces.
            failure = _first_line(error)
        show("timing the whole model")
        seconds = best_seconds(steps, SECONDS_FOR_MODEL)
        ways = {
            name: WayRow(seconds[name], bytes_kept(step.forward) if training else None)
            for name, step in steps.items()
        }
        rows = []
        for number, site in enumerate(sites, 1):
            show(f"timing pooling {number} of {len(sites)}")
            rows.append(_pooling_row(site, training, None if failure else rewrites, seconds[AS_IT_IS]))
    back_end = ways.get(BACK_END, WayRow(None, failure=failure))
    return Report(type(model).__name__, training, tuple(rows), ways[AS_IT_IS], ways[ENABLE], back_end)
