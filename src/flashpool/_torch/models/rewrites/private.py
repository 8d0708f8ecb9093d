"""The private interfaces of PyTorch that only the rewrites use.

Each is looked up when it is called. If PyTorch lacks one, a graph cannot be analysed, and runs as it is.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


@contextmanager
def below_autograd() -> Iterator[Callable[[], AbstractContextManager[Any]]]:
    """Lets a dispatch mode see an operator before autograd splits it into others.

    Yields a function that makes a context in which the dispatcher is as it was before.
    """
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        yield lambda: torch._C._ForceDispatchKeyGuard(*keys)


def is_transforming() -> bool:
    """Whether one of torch.func's transforms is active."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


def with_history(tensor: Tensor) -> Tensor:
    """The tensor as one that requires grad but is no leaf, since a leaf could not be written to."""
    tensor.requires_grad = True
    with torch.enable_grad():
        return torch._C._functions.DelayedError("it has no gradient", 1)(tensor)


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(operator, "_schema", None)


def overload_of(operator: Any) -> str:
    return str(operator._overloadname)


def written_arguments(operator: Any, arguments: Mapping[str, Any]) -> list[str]:
    return _written(operator, tuple((name, each) for name, each in arguments.items() if type(each) is bool))


@functools.cache
def _written(operator: Any, flags: tuple[tuple[str, bool], ...]) -> list[str]:
    """PyTorch also knows the writes that a schema does not declare, such as a norm's in training."""
    schema = torch._C._SchemaInfo(operator._schema)
    schema.add_argument_values(dict(flags))
    return [each.name for each in operator._schema.arguments if schema.is_mutable(each.name)]


def is_view(tensor: Tensor) -> bool:
    """As autograd sees it, so not for the result of `detach`."""
    return tensor._base is not None


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The layout that PyTorch's operators take a tensor to have."""
    return torch._prims_common.suggest_memory_format(tensor)


def is_wrapper(kind: type) -> bool:
    """Whether a subclass of Tensor holds other tensors, and tells compilers which."""
    return hasattr(kind, "__tensor_flatten__")


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def map_inner_tensors(function: Callable[[Tensor], Tensor], wrapper: Tensor) -> Tensor:
    return torch.utils._python_dispatch.transform_subclass(wrapper, lambda _, inner: function(inner))  # type: ignore[no-any-return]


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def example_of(node: torch.fx.Node) -> Any:
    """The result that Dynamo traced with, in the state in which the end of the graph left it."""
    return node.meta.get("example_value")


def annotate(node: torch.fx.Node, like: torch.fx.Node, example: Any) -> None:
    """Gives a new node the place of another in the user's code."""
    kept = "nn_module_stack", "source_fn_stack", "stack_trace", "custom"
    node.meta = {key: like.meta[key] for key in kept if key in like.meta} | {"example_value": example}


def module_of(node: torch.fx.Node) -> tuple[int | None, type | None]:
    """The id and the class of the module that made a call, if Dynamo says."""
    # Dynamo keys this by a module's id, and marks a second call of the same module with a suffix.
    key, (_, kind) = next(reversed((node.meta.get("nn_module_stack") or {}).items()), ("", ("", None)))
    module = key.partition("@")[0]
    return int(module) if module.isdigit() else None, kind


def has_data_dependent_sizes(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def expression_of(number: Any) -> Any:
    """A symbolic number's formula, which can be compared without adding a guard."""
    return number.node.expr


def hint_of(size: Any) -> int | None:
    """What a size is in the call that is being compiled, without a guard. None if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if hint is None else int(hint)


def dynamic_axes(tensor: Tensor) -> set[int]:
    """Those that the caller has given to `mark_dynamic`. Dynamo raises an error if a guard fixes one."""
    return set(getattr(tensor, "_dynamo_dynamic_indices", ()))


def compiles_left() -> int:
    """How often Dynamo will still compile the function, counting this time."""
    current = torch._guards.CompileContext.current_compile_id()
    return torch._dynamo.config.recompile_limit - ((current and current.frame_compile_id) or 0)


@contextmanager
def faking(graph: torch.fx.Graph) -> Iterator[None]:
    """Runs operators as Dynamo ran them while it traced this graph."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch._subclasses.fake_tensor import maybe_get_fake_mode

    modes = (maybe_get_fake_mode(example_of(node)) for node in graph.nodes)
    mode: Any = next(filter(None, modes), None) or detect_fake_mode()
    # Dynamo has made a symbol for each size that depends on data, and Inductor objects to further ones.
    no_new_symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    with mode, enable_python_dispatcher(), no_new_symbols:
        yield
