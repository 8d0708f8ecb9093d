"""The back ends of `torch.compile`: `flashpool` and `flashpool_inductor`.

This module loads with torch, so it must not import Dynamo, which takes a second.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from flashpool._core.pickling import stored
from flashpool._engine.importing import when_imported
from flashpool._torch import private

if TYPE_CHECKING:
    from flashpool._torch.models.rewrites import Rewrite
    from flashpool._torch.models.rewrites.driver import Outcome

_watched: ContextVar["list[Rewrite] | None"] = ContextVar("watched", default=None)


@contextmanager
def watching() -> Iterator[list["Rewrite"]]:
    """Lists the rewrites in the graphs that run, whenever they were compiled."""
    seen: list[Rewrite] = []
    token = _watched.set(seen)
    try:
        yield seen
    finally:
        _watched.reset(token)


def _finished(compiled: Callable[..., Any], graph: GraphModule, outcome: "Outcome") -> Callable[..., Any]:
    from flashpool._torch.models.rewrites.running import unless_overlapping

    if not (done := outcome.rewrites):
        return compiled

    def run(*inputs: Any) -> Any:
        if (seen := _watched.get()) is not None:
            seen += done
        return compiled(*inputs)

    return unless_overlapping(outcome.apart, run, graph, outcome.original) if outcome.apart else run


@stored
def flashpool(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Rewrites a graph, and those of its checkpoints and branches, and runs it eagerly."""
    from flashpool._torch.models.rewrites import driver, running

    if options:
        raise ValueError(
            f"the back end 'flashpool' takes no {' or '.join(options)}, since it does not run Inductor. "
            "'flashpool_inductor' does"
        )
    outcome = driver.rewrite(graph, inputs)
    return _finished(running.eagerly(graph), graph, outcome)


@stored
def flashpool_inductor(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Makes the rewrites that Inductor would not match, and hands it the graph, its `mode` and `options`."""
    from flashpool._torch.models.rewrites import driver, inductor_skips

    outcome = driver.rewrite(graph, inputs, inductor_skips.left_to_inductor)
    return _finished(private.compile_with_inductor(graph, inputs, **options), graph, outcome)


def _teach_inductor() -> None:
    # If a later Inductor lacks what this needs, it calls the operators in the layout that was traced.
    with suppress(ImportError, AttributeError):
        from flashpool._torch.models import inductor

        inductor.register()


def register() -> None:
    """An installed flashpool is also found through its entry points, without being imported first."""
    when_imported(private.BACKEND_REGISTRY, lambda: private.offer_backends(flashpool, flashpool_inductor))
    when_imported("torch._inductor.lowering", _teach_inductor)
