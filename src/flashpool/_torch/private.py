"""Every private interface of PyTorch's that flashpool's calls use.

What the lack of one costs depends on how it is looked up:

- `_or_else`: only time or a convenience, since something else stands in for it.
- `_for_one_feature`: that feature, which raises an error that names what is lacking.
- `_for_kernels`: the kernels. `MISSING` says what is lacking, no tensor counts as plain, and calls go to
  PyTorch's operators.

Any other is looked up by the one feature that needs it, when that is used.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling

MISSING: str | None = None


def _or_else(path: str, stand_in: Any) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return stand_in


def _for_one_feature(path: str, feature: str) -> Any:
    class Lacking:
        """Stands in for a function or a base class."""

        def __init__(self, *_: Any) -> None:
            raise RuntimeError(f"flashpool: {feature} needs torch.{path}, which this PyTorch lacks")

    return _or_else(path, Lacking)


def _for_kernels(path: str, stand_in: Any = None) -> Any:
    global MISSING
    if _or_else(path, None) is None:
        MISSING = MISSING or f"this PyTorch has no torch.{path}"
    return _or_else(path, stand_in)


# A kernel must know whether a tensor is plain.
_keys_of = _for_kernels("_C._dispatch_keys")
_keys_of_thread = _for_kernels("_C._dispatch_tls_local_include_set")
_dispatch_modes = _for_kernels("_C._len_torch_dispatch_stack")
_transforms = _for_kernels("_C._are_functorch_transforms_active")
_KeySet, _Key = _for_kernels("_C.DispatchKeySet"), _for_kernels("_C.DispatchKey")
_for_kernels("_C.DispatchKeySet.raw_repr")
_for_kernels("autograd.forward_ad._current_level")
_function_modes = _or_else("_C._is_torch_function_mode_enabled", lambda: True)
_tracing = _or_else("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]

# Its backward pass may run under any transform, and then goes through the operators' own autograd.
allow_single_level = _for_kernels("_functorch.utils.enable_single_level_autograd_function")
set_forward_grad = _for_kernels("autograd.forward_ad._set_fwd_grad_enabled")
is_forward_grad_enabled = _for_kernels("_C._is_fwd_grad_enabled")
_below_autograd = _for_kernels("_C._AutoDispatchBelowAutograd")
_after_autograd = _for_kernels("_C._after_autograd_keyset")


class SingleLevelFunction(_for_kernels("autograd.function._SingleLevelFunction", Function)):  # type: ignore[misc]
    """An autograd function that, like one of ATen's, records a single level of torch.func's nesting."""

    # Compiled autograd asks every function for this.
    _compiled_autograd_key = staticmethod(
        _for_one_feature("autograd.Function._compiled_autograd_key", "compiled autograd")
    )


empty_on_cpu = _or_else(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
"""Takes a shape, strides and a dtype, in well under half the time of `torch.empty_strided`."""
is_profiling = partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled")
"""It reads a flag that PyTorch's profilers keep in Python, which is quicker than asking C++."""
profiler_range = _or_else("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
storage_address = _or_else("_C._data_address", lambda tensor: tensor.untyped_storage().data_ptr())
"""Unlike the storage's own `data_ptr`, it leaves a copy-on-write tensor shared."""
address_to_read = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
"""Likewise for the first element, in the versions of PyTorch that can."""
_saving_hooks = _or_else("_C._autograd._top_saved_tensors_default_hooks", None)
_set_strategy = _or_else("_C._dynamo.eval_frame.set_code_exec_strategy", None)
_Strategy = _or_else("_C._dynamo.eval_frame._FrameExecStrategy", None)
_skip = _or_else("_C._dynamo.eval_frame._FrameAction.SKIP", None)
# Without it, TorchScript compiles the function that returns no indices, and so cannot unpack two results.
_scripted_by_flag = _or_else("_jit_internal.boolean_dispatched", {})

DispatchMode = _for_one_feature("utils._python_dispatch.TorchDispatchMode", "report")
_leaves = _for_one_feature("utils._pytree.tree_leaves", "report")
_map_leaves = _for_one_feature("utils._pytree.tree_map_only", "report")
_tracing_state = _for_one_feature("_C._get_tracing_state", "torch.jit.trace")
_set_tracing_state = _for_one_feature("_C._set_tracing_state", "torch.jit.trace")


def _unusual_keys() -> int:
    """All but the dispatch keys of a dense tensor with memory. Other devices go through the dispatcher."""
    devices = "CPU", "CUDA", "XPU", "MPS", "PrivateUse1"
    names = [layer + device for layer in ("", "Autograd", "Autocast") for device in devices]
    keys = [
        getattr(_Key, name) for name in ("ADInplaceOrView", "BackendSelect", *names) if hasattr(_Key, name)
    ]
    return 0 if MISSING else ~reduce(int.__or__, (_KeySet(key).raw_repr() for key in keys), 0)


_UNUSUAL = _unusual_keys()
_PLAIN_TYPES = () if MISSING else (Tensor, torch.nn.Parameter)


def is_plain(tensor: object) -> bool:
    """Whether a kernel may read this tensor's memory, with nothing but eager autograd looking on."""
    return not (
        is_dynamo_compiling()
        or type(tensor) not in _PLAIN_TYPES
        or _keys_of(tensor).raw_repr() & _UNUSUAL
        or _dispatch_modes()
        or _transforms()
        or _tracing()
        or forward_ad._current_level >= 0
        # A default device is a function mode, and harmless. Tracing before dispatch is not.
        or (_function_modes() and _keys_of_thread().raw_repr() & _UNUSUAL)
    )


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """What holds for the whole thread is asked only once."""
    if not is_plain(tensors[0]):
        return False
    for tensor in tensors[1:]:
        if type(tensor) not in _PLAIN_TYPES or _keys_of(tensor).raw_repr() & _UNUSUAL:
            return False
    return True


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is under vmap, forward-mode differentiation or another of torch.func's transforms."""
    return (
        _transforms() or forward_ad._current_level >= 0 or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def is_plain_dispatch(keys: Any) -> bool:
    """As `is_plain`, in a tenth of the time, for a kernel that the dispatcher has handed its keys."""
    return not (MISSING or keys.raw_repr() & _UNUSUAL or forward_ad._current_level >= 0)


def is_exporting() -> bool:
    """In torch 2.11, Dynamo answers the public question with True under `torch.compile` as well."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_saving_graph() -> bool:
    """Whether this call is being written into a graph that may be loaded where flashpool is not."""
    return bool(torch.jit.is_tracing()) or is_exporting()  # type: ignore[attr-defined]


@contextmanager
def paused_trace() -> Iterator[None]:
    """Under `torch.jit.trace` sizes are tensors. In this block they are numbers, which checks need."""
    state = _tracing_state()
    try:
        _set_tracing_state(None)
        yield
    finally:
        _set_tracing_state(state)


def is_checkpointing() -> bool:
    """Whether what autograd saves now must match what another run of the same code saves, or may have to."""
    if _saving_hooks is None:
        return True
    hooks = _saving_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def redispatch(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Goes on from an operator's autograd kernel to the layers under it."""
    with _below_autograd():
        return operator.redispatch(keys & _after_autograd, *arguments)


@contextmanager
def grad_modes(backward: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(backward), set_forward_grad(forward):
        yield


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which takes a second to import Dynamo and adds to every call."""
    if _set_strategy is None or _Strategy is None or _skip is None:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    _set_strategy(function.__code__, _Strategy(_skip, _skip))
    return function


def script_by_flag(function: Any, flag: str, position: int, if_true: Any, if_false: Any) -> None:
    """Has TorchScript compile one of two functions in place of `function`, by a constant argument."""
    _scripted_by_flag[function] = dict(
        arg_name=flag, index=position, default=False, if_true=if_true, if_false=if_false
    )


def key_sharding_on_every_argument(operator: Any) -> None:
    """DTensor's cache otherwise skips the arguments before the first integer, such as the window."""
    from torch.distributed.tensor import DTensor

    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.op_to_schema_info[operator].static_argnum = 1


BACKEND_REGISTRY = "torch._dynamo.backends.registry"


def offer_backends(*backends: Callable[..., Any]) -> None:
    """Lets `torch.compile` find functions by their names, as it finds those of a package's entry points.

    `register_backend` will not do. When Dynamo loads an entry point, and so imports flashpool, it goes on to
    register that function itself, and refuses a name that is taken.
    """
    known = sys.modules[BACKEND_REGISTRY]._BACKENDS
    for backend in backends:
        known.setdefault(backend.__name__, SimpleNamespace(load=lambda backend=backend: backend))


def compile_with_inductor(graph: Any, inputs: Any, mode: Any = None, options: Any = None) -> Any:
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)


def is_plain_fake(tensor: Tensor) -> bool:
    """Whether a tensor that Dynamo traces with stands for an ordinary one, and for no subclass."""
    return type(tensor) is torch._subclasses.FakeTensor and getattr(tensor, "pytype", None) in (
        None,
        *_PLAIN_TYPES,
    )


def tensors_in(nest: object) -> list[Tensor]:
    return [leaf for leaf in _leaves(nest) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], nest: object) -> Any:
    """A like nest of containers, with the function's result in the place of each tensor."""
    return _map_leaves(Tensor, function, nest)
