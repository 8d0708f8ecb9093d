"""Every private interface that flashpool uses, of PyTorch's or of Python's.

If PyTorch lacks one, `MISSING` says which, no tensor counts as plain, and calls go to PyTorch's operators.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling

MISSING: str | None = None


def _find(path: str, stand_in: Any = None) -> Any:
    global MISSING
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING = MISSING or f"this PyTorch has no torch.{path}"
        return stand_in


class SingleLevelFunction(_find("autograd.function._SingleLevelFunction", Function)):  # type: ignore[misc]
    """An autograd function that, like one of ATen's, records a single level of torch.func's nesting."""

    # Compiled autograd asks every function for this.
    _compiled_autograd_key = staticmethod(_find("autograd.Function._compiled_autograd_key"))


allow_single_level = _find("_functorch.utils.enable_single_level_autograd_function")
set_forward_grad = _find("autograd.forward_ad._set_fwd_grad_enabled")
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled")
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
"""Takes a shape, strides and a dtype, in well under half the time of `torch.empty_strided`."""
_find("autograd.profiler._is_profiler_enabled")
is_profiling = partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled")
"""It reads a flag that PyTorch's profilers keep in Python, which is quicker than asking C++."""
profiler_range = _find("_C._profiler._RecordFunctionFast", nullcontext)
storage_address = _find("_C._data_address")
"""Unlike the storage's own `data_ptr`, it leaves a copy-on-write tensor shared."""
address_to_read = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
"""Likewise for the first element, in the versions of PyTorch that can."""

DispatchMode: Any = _find("utils._python_dispatch.TorchDispatchMode", object)
_leaves, _map_leaves = _find("utils._pytree.tree_leaves"), _find("utils._pytree.tree_map_only")

_below_autograd = _find("_C._AutoDispatchBelowAutograd")
_after_autograd = _find("_C._after_autograd_keyset")
_keys_of = _find("_C._dispatch_keys")
_keys_of_thread = _find("_C._dispatch_tls_local_include_set")
_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("_C._is_torch_function_mode_enabled")
_transforms = _find("_C._are_functorch_transforms_active")
_tracing = _find("_C._is_tracing")
_tracing_state, _set_tracing_state = _find("_C._get_tracing_state"), _find("_C._set_tracing_state")
_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_skip = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_scripted_by_flag = _find("_jit_internal.boolean_dispatched", {})
_KeySet, _Key = _find("_C.DispatchKeySet"), _find("_C.DispatchKey")
_find("_C.DispatchKeySet.raw_repr")
_find("autograd.forward_ad._current_level")


def _unusual_keys() -> int:
    """All but the dispatch keys of a dense tensor with memory. Other devices go through the dispatcher."""
    devices = "CPU", "CUDA", "XPU", "MPS", "PrivateUse1"
    names = [layer + device for layer in ("", "Autograd", "Autocast") for device in devices]
    keys = [_find(f"_C.DispatchKey.{name}") for name in ("ADInplaceOrView", "BackendSelect", *names)]
    return 0 if MISSING else ~reduce(int.__or__, (_KeySet(key).raw_repr() for key in keys))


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
    state = _tracing_state()
    try:
        _set_tracing_state(None)
        yield
    finally:
        _set_tracing_state(state)


def is_checkpointing() -> bool:
    """Whether what autograd saves now must match what another run of the same code saves."""
    hooks = None if MISSING else _saving_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def redispatch(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Goes on from an operator's autograd kernel to the layers under it."""
    with _below_autograd():
        return operator.redispatch(keys & _after_autograd, *arguments)


@contextmanager
def grad_modes(backward: bool, forward: bool) -> Iterator[None]:
    with torch.set_grad_enabled(backward), set_forward_grad(forward):
        yield


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, which takes a second to import Dynamo and adds to every call."""
    if not MISSING:
        _set_strategy(function.__code__, _Strategy(_skip, _skip))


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


def environment_reader(name: str) -> Callable[[], object]:
    """Returns a function whose result changes with the variable, in a tenth of `os.environ.get`'s time."""
    return partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]
