"""The back ends of `torch.compile`: `flashpool` and `flashpool_inductor`.

`import flashpool` imports this module, so it must not import Dynamo, which takes a second.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from flashpool._core import private
from flashpool._models.importing import when_imported
from flashpool._runtime import normalized  # noqa: F401  (a cached graph of Inductor's may name its operators)

if TYPE_CHECKING:
    from flashpool._models.rewrites import Rewrite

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


def _announcing(compiled: Callable[..., Any], done: Sequence["Rewrite"]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if (seen := _watched.get()) is not None:
            seen += done
        return compiled(*inputs)

    return run


def _call_operator(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


def _keep_names_bound(module: GraphModule) -> None:
    """torch.fx writes `operator.imatmul(a, b)` as `a @= b`, so that later nodes read the result for `a`.

    That is wrong whenever the result is a new object, as it is for `@=` and for numbers.
    """
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        is_augmented = name.startswith("i") and hasattr(operator, f"__{name[1:]}__")
        if is_augmented and node.target is getattr(operator, name, None):
            node.target, node.args = _call_operator, (name, *node.args)
    module.recompile()


def flashpool(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Rewrites a graph, and those of its checkpoints and branches, and runs it eagerly."""
    from flashpool._models.rewrites import rewrite

    if options:
        raise ValueError(
            f"the back end 'flashpool' takes no {' or '.join(options)}, since it does not run Inductor. "
            "'flashpool_inductor' does"
        )
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    done = [] if private.MISSING else [each for part in parts for each in rewrite(part)]
    for part in parts:
        _keep_names_bound(part)
    return _announcing(graph.forward, done)


def flashpool_inductor(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Makes the rewrites that Inductor would not match, and hands it the graph, its `mode` and `options`."""
    from flashpool._models.rewrites import rewrite, sparing

    done = [] if private.MISSING else rewrite(graph, sparing.left_to_inductor(graph.graph))
    return _announcing(private.compile_with_inductor(graph, inputs, **options), done)


def _teach_inductor() -> None:
    # If a later Inductor lacks what this needs, it calls the operators in the layout that was traced.
    with suppress(ImportError, AttributeError):
        from flashpool._models import inductor

        inductor.register()


def register() -> None:
    """An installed flashpool is also found through its entry points, without being imported first."""
    when_imported(private.BACKEND_REGISTRY, lambda: private.offer_backends(flashpool, flashpool_inductor))
    when_imported("torch._inductor.lowering", _teach_inductor)
