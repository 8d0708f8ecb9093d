"""Watches a model run, and notes each call that pools, however it is spelt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from flashpool._torch import private
from flashpool._torch.models.reporting.call_sites import CallSite, PoolingCall, Seen, gather_in, pooling_in
from flashpool._torch.models.rewrites.poolings import Gather
from flashpool._torch.models.rewrites.private import is_transforming
from flashpool._torch.models.rewrites.recording import record
from flashpool._torch.private import map_tensors, tensors_in


class _Unplain(private.DispatchMode):  # type: ignore[misc]
    """Under any dispatch mode, flashpool's own functions call operators, which a function mode then sees."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Watcher(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module) -> None:
        self.sites: dict[tuple[Any, ...], CallSite] = {}
        self.running = [("", model)]
        self.gathers = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_transforming():  # Its tensors could not be kept, and the back end leaves such calls alone.
            return func(*args, **kwargs)
        recording = record(func, args, kwargs)
        seen = Seen(func, args, kwargs, recording.result, recording.calls())
        if (gather := gather_in(seen)) is not None:
            self.gathers[seen.result] = gather
        elif (pooling := pooling_in(seen, self._gather_behind)) is not None:
            self._note(pooling, tuple(tensors_in(seen.result)[0].shape))
        return seen.result

    def _gather_behind(self, rows: Tensor) -> Gather | None:
        return self.gathers.get(rows)  # type: ignore[no-any-return]

    def _note(self, pooling: PoolingCall, result: tuple[int, ...]) -> None:
        path, module = self.running[-1]
        forms = [(each.shape, each.dtype, each.requires_grad) for each in tensors_in(pooling.operands)]
        key = path, pooling.call, result, *forms
        if key not in self.sites:
            kept = pooling._replace(operands=map_tensors(_snapshot, pooling.operands))
            self.sites[key] = CallSite(path, module, kept, result)
        self.sites[key].count += 1

    @contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        """Keeps track of which module is running. Hooks for all modules reach scripted ones too."""
        paths = {id(module): path for path, module in model.named_modules()}

        def enter(module: torch.nn.Module, *_: Any) -> None:
            self.running.append((paths.get(id(module), self.running[-1][0]), module))

        def leave(*_: Any) -> None:
            self.running.pop()

        hooks = torch.nn.modules.module
        with ExitStack() as undo:
            undo.enter_context(hooks.register_module_forward_pre_hook(enter))
            undo.enter_context(hooks.register_module_forward_hook(leave, always_call=True))
            yield


def _snapshot(tensor: Tensor) -> Tensor:
    """Free of the model's graph. An index is copied, since the model may go on to write over it."""
    if tensor.is_floating_point() or 0 in tensor.stride():
        return tensor.detach().requires_grad_(tensor.requires_grad)
    return tensor.clone()


def find_sites(model: torch.nn.Module, forward: Callable[[], object]) -> list[CallSite]:
    """Runs `forward` once. Parts of the model that are compiled run eagerly, so that their calls are seen."""
    watcher = _Watcher(model)
    with torch.compiler.set_stance("force_eager"), watcher.following(model), _Unplain(), watcher:
        forward()
    return list(watcher.sites.values())
