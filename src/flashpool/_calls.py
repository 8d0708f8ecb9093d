"""Takes a call of a public function to its result.

A call on plain tensors is worked out once, and its `Prepared` found again by one look-up. Every other
call is read afresh and handed to `_operators`, or to `_export` for a saved graph.
"""

import marshal
import math
import warnings
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual

from flashpool import _dispatch, _export, _private, _validation
from flashpool._arguments import Pooling, Reader
from flashpool._dispatch import Launcher, backend_setting, isa_setting
from flashpool._fractional import Spacing, samples_for
from flashpool._operators import apply
from flashpool._private import is_plain
from flashpool._problem import Operation
from flashpool._validation import HALVES, bind, check_operand, check_storage, resolve, span

Arguments = tuple[Any, ...]
"""A public function's arguments after the input, in its own order."""


def call(name: str, input: Tensor, arguments: Arguments) -> Any:
    prepared = _find(name, input, arguments)
    return call_afresh(name, input, arguments) if prepared is None else prepared.run(input)


def call_fractional(name: str, input: Tensor, arguments: Arguments) -> Any:
    given = arguments[-1]
    prepared = _find(name, input, (*arguments[:-1], None)) if given is None or is_plain(given) else None
    if prepared is None:
        return call_afresh(name, input, arguments)
    return prepared.run_fractional(input, samples_for(prepared.pooling, input, given))


def call_unpool(name: str, input: Tensor, arguments: Arguments) -> Any:
    indices = arguments[0]
    prepared = _find(name, input, (None, *arguments[1:])) if is_plain(indices) else None
    return call_afresh(name, input, arguments) if prepared is None else prepared.run_unpool(input, indices)


def _find(name: str, input: Tensor, arguments: Arguments) -> "Prepared | None":
    """None unless the call is valid, and nothing but eager autograd looks on."""
    if not is_plain(input):
        return None
    try:
        prepared = _prepare(
            name, marshal.dumps(arguments, 2), input.shape, input.stride(), input.dtype, input.device,
            backend_setting(), isa_setting(),
        )  # fmt: skip
    except (TypeError, ValueError, RuntimeError, IndexError):
        # The call is wrong, and will be refused again, or it is unusual: a NumPy integer, say.
        if torch.Size not in map(type, arguments):
            return None
        return _find(name, input, tuple([tuple(a) if type(a) is torch.Size else a for a in arguments]))
    return None if prepared.autocasts and torch.is_autocast_enabled(input.device.type) else prepared


def prepare(name: str, input: Tensor, arguments: Arguments) -> "Prepared":
    """For a plain input, and arguments of built-in types."""
    key = marshal.dumps(arguments, 2), input.shape, input.stride(), input.dtype, input.device
    return _prepare(name, *key, backend_setting(), isa_setting())


@_dispatch.cached
def _prepare(
    name: str,
    arguments: bytes,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *settings: object,
) -> "Prepared":
    """The arguments come marshalled because, as keys, True equals 1 and a list has no hash."""
    form = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    restored = marshal.loads(arguments)
    if bytes in map(type, restored):
        raise TypeError(f"{name}: marshalling has turned a NumPy value into its bytes")
    return Prepared(*read(name, form, restored), form, device)


class _Planned:
    """A launcher that is looked up once. `cached_property` would hold a lock as it compiles."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    def __get__(self, prepared: "Prepared", owner: type) -> Launcher:
        problem = prepared.problem
        dtype = torch.float32 if self.operation is Operation.LOCATE else problem.dtype
        found = _dispatch.launcher(self.operation, prepared.pooling, prepared.planes, dtype, problem.device)
        setattr(prepared, self.operation.value, found)
        return found


class Prepared:
    """A validated call on plain tensors of one shape, strides, dtype and device. It plans on first use."""

    def __init__(self, pooling: Pooling, with_indices: bool, form: Tensor, device: torch.device) -> None:
        if abs(pooling.power) == math.inf:
            raise ValueError(f"{pooling.function}: an infinite norm takes more than one operation")
        self.pooling, self.with_indices = bind(pooling, form), with_indices
        self.planes = tuple(form.shape[: -len(pooling.sizes)])
        self.problem = resolve(Operation.POOL, self.pooling, self.planes, form.dtype, device)
        self.selects = self.problem.reduction.selects
        self.autocasts = _autocasts(pooling, with_indices, form.dtype, device)
        slot = self.problem.input_slot(self.problem.layout)
        self.in_place, self.span = _dispatch.fits(form, slot), span(form)
        self._ours: dict[bool, bool] = {}
        self._spacing: Spacing | None = None

    def run(self, input: Tensor) -> Any:
        if input.storage_offset() or input.untyped_storage().nbytes() < self.span:
            check_storage(self.pooling.function, "input", input)
        if input.requires_grad and is_grad_enabled():
            return FlashPoolDirect.apply(input, self)
        if not self.in_place:
            input = self.conform(input)
        if not self.with_indices:
            return self.pool.one(input)
        values, mask = self.pool_with_mask.two(input)
        return values, self.locate.one(mask)

    def run_fractional(self, input: Tensor, samples: Tensor) -> Any:
        if self._spacing is None:
            self._spacing = Spacing.of(self.pooling, input.dtype, input.device)
        starts = self._spacing.starts(samples)
        if self.with_indices or (input.requires_grad and is_grad_enabled()):
            return pool(self.pooling, input, starts if self.problem.batched else starts[0], self.with_indices)
        return self.pool(input, starts)[0]

    def run_unpool(self, input: Tensor, indices: Tensor) -> Any:
        if indices.dtype is not torch.int64 or indices.shape != input.shape or indices.device != input.device:
            check_operand(self.pooling.function, "indices", indices, input.shape, [torch.int64], input.device)
        if input.requires_grad and is_grad_enabled():
            return apply(Operation.UNPOOL, self.pooling, input, indices)
        return self.unpool(input, indices)[0]

    def conform(self, input: Tensor) -> Tensor:
        shape, strides, _ = self.problem.input_slot(self.problem.layout)
        return input.new_empty_strided(shape, strides).copy_(input.detach())

    def is_ours(self, training: bool) -> bool:
        """Whether flashpool's own kernels take every operation of the call."""
        if training not in self._ours:
            try:
                needed = [
                    self.pool_with_mask if self.selects and (training or self.with_indices) else self.pool
                ]
                needed += [self.locate] if self.with_indices else []
                needed += [self.backward] if training else []
                self._ours[training] = all(launcher.choice.backend != "torch" for launcher in needed)
            except _dispatch.ForcedBackendDeclined:
                self._ours[training] = False
        return self._ours[training]

    pool = _Planned(Operation.POOL)
    pool_with_mask = _Planned(Operation.POOL_WITH_MASK)
    backward = _Planned(Operation.BACKWARD)
    locate = _Planned(Operation.LOCATE)
    unpool = _Planned(Operation.UNPOOL)


class FlashPoolDirect(_private.SingleLevelFunction):
    """A training step without a look-up. Anything beyond a plain first derivative goes to `apply`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, prepared: Prepared) -> Any:
        ctx.prepared, dense = prepared, input if prepared.in_place else prepared.conform(input)
        if not prepared.selects:
            if prepared.pooling.reduction == "norm":
                ctx.save_for_backward(input)
            return prepared.pool.one(dense)
        values, mask = prepared.pool_with_mask.two(dense)
        ctx.save_for_backward(mask)
        if not prepared.with_indices:
            return values
        ctx.set_materialize_grads(False)
        return values, prepared.locate.one(mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None = None) -> tuple[Tensor | None, None]:
        prepared, saved = ctx.prepared, ctx.saved_tensors
        if gradient is None:
            return None, None
        if is_grad_enabled() or not is_plain(gradient) or (saved and not is_plain(saved[0])):
            return apply(Operation.BACKWARD, prepared.pooling, gradient, *(saved or [None]), None), None
        backward = prepared.backward
        return backward.one(*map(backward.conform, (gradient, *saved), backward.operand_slots)), None


def read(name: str, input: Tensor, arguments: Arguments) -> tuple[Pooling, bool]:
    """The call's pooling, and whether it asks for indices."""
    family, rank = name[:-2], int(name[-2])
    # These exception types are PyTorch's, which differ with where its code first trips.
    error: type[Exception] = RuntimeError
    if input.dim() <= rank and rank > 1:
        averages = name == "avg_pool2d" or (name == "lp_pool2d" and not _is_infinite(arguments[0]))
        if family.startswith("adaptive") and isinstance(arguments[0], (tuple, list)):
            error = ValueError
        elif averages or ("fractional" in name and arguments[-1] is None):
            error = IndexError
    _validation.check_rank(name, input, rank, error)
    reader = Reader(name, input.shape[-rank:])
    if family in ("max_pool", "min_pool"):
        return reader.sliding(family[:3], *arguments[:5]), bool(arguments[5])
    if family == "avg_pool":
        return reader.average(*arguments), False
    if family == "lp_pool":
        return reader.norm(*arguments), False
    if family == "fractional_max_pool":
        return reader.fractional(*arguments[:3]), bool(arguments[3])
    if family == "max_unpool":
        return reader.unpool(*arguments[1:]), False
    if rank > 1 and isinstance(arguments[0], (tuple, list)) and len(arguments[0]) >= input.dim():
        reader.entries("output_size", arguments[0], exact=True, error=ValueError)
    if family == "adaptive_max_pool":
        return reader.adaptive("max", arguments[0]), bool(arguments[1])
    return reader.adaptive("mean", arguments[0]), False


def call_afresh(name: str, input: Tensor, arguments: Arguments) -> Any:
    if name.startswith(("adaptive", "fractional")):
        arguments = tuple([_listed(argument) for argument in arguments[:3]]) + arguments[3:]
    if isinstance(input, torch.fx.Proxy):
        return _export.record(name, input, arguments)
    _validation.check_tensor(name, "input", input)
    if not _validation.is_dense(input):
        return _pool_in_own_format(name, input, arguments)
    check_storage(name, "input", input)
    if name.startswith("lp") and _is_learned(arguments[0]):
        return _norm_of_learned_power(name, input, *arguments)
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        with warnings.catch_warnings():
            # The trace keeps none of the sizes that the checks read.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            form = torch.empty([int(size) for size in input.shape], dtype=input.dtype, device="meta")
            _check(name, form, arguments)
        return _export.record(name, input, arguments)
    if _private.is_exporting():
        _check(name, input, arguments)
        return _export.record(name, input, arguments)
    if _private.MISSING:
        _check(name, input, arguments)
        _dispatch.leave_to_pytorch(name, _private.MISSING)
        return _export.record(name, input, arguments)
    if _is_global_of_other_rank(name, input, arguments):
        rank = int(name[-2])
        planes = input.reshape(math.prod(input.shape[:-rank]), *input.shape[-rank:])
        return call(name, planes, arguments).view(*input.shape[:-rank], *[1] * rank)
    return _compute(*read(name, input, arguments), input, arguments)


def _listed(value: Any) -> Any:
    """PyTorch iterates over an output's sizes and ratios, so they may come in an array or a range."""
    if isinstance(value, range):
        return list(value)
    is_array = isinstance(value, Tensor) or type(value).__name__ == "ndarray"
    return value.tolist() if is_array and value.ndim == 1 and len(value) > 1 else value


def _is_infinite(power: Any) -> bool:
    return isinstance(power, float) and abs(power) == math.inf


def _is_learned(power: Any) -> bool:
    return isinstance(power, Tensor) and (power.requires_grad or unpack_dual(power).tangent is not None)


def _norm_of_learned_power(name: str, input: Tensor, power: Tensor, *window: Any) -> Any:
    """The fused kernels have no derivative in the power, which generalised-mean pooling trains."""
    pooling, _ = read(name, input, (2, *window))
    kernel, stride, ceil_mode, dilation = window
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean = call(f"avg{name[2:]}", wide.pow(power), (kernel, stride, 0, ceil_mode, False, None, dilation))
    total = mean * math.prod(pooling.kernel)
    # No gradient flows from a window whose sum is zero.
    norms = torch.where(total == 0, total.detach(), total).pow(1 / power)
    return norms.to(input.dtype) if input.is_floating_point() else norms


def _is_global_of_other_rank(name: str, input: Tensor, arguments: Arguments) -> bool:
    """PyTorch's global average in 2-D and 3-D takes any number of leading dimensions."""
    rank = int(name[-2])
    if not name.startswith("adaptive_avg") or rank == 1 or input.dim() in (*range(rank), rank + 1, rank + 2):
        return False
    if input.dim() == rank and isinstance(arguments[0], (tuple, list)):
        return False
    return _validation.is_global_mean(Reader(name, input.shape[-rank:]).adaptive("mean", arguments[0]))


def _check(name: str, input: Tensor, arguments: Arguments) -> None:
    if not _is_global_of_other_rank(name, input, arguments):
        pooling, _ = read(name, input, arguments)
        dtype = torch.float32 if pooling.reduction == "norm" or input.is_quantized else input.dtype
        resolve(Operation.POOL, pooling, tuple(input.shape[: -len(pooling.sizes)]), dtype, input.device)


def _pool_in_own_format(name: str, input: Tensor, arguments: Arguments) -> Any:
    """PyTorch pools quantized and oneDNN tensors, but has little else to build the added features from."""
    added = {"avg_pool1d": (None, 1), "avg_pool2d": (1,), "avg_pool3d": (1,)}.get(name, ())
    standard = arguments[: len(arguments) - len(added)]
    known = name.startswith(("max_pool", "avg_pool", "adaptive")) and (input.is_quantized or input.is_mkldnn)
    if not known or arguments[len(standard) :] != added:
        _validation.check_dense(name, "input", input)
    _check(name, input, arguments)
    _dispatch.leave_to_pytorch(name, "the input is quantized or in oneDNN's format")
    return getattr(torch.nn.functional, name)(input, *standard)


def _autocasts(pooling: Pooling, with_indices: bool, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether PyTorch's autocast, when it is on, runs this call in float32."""
    if dtype not in HALVES:
        return False
    if device.type != "cpu":
        return (
            device.type in ("cuda", "xpu") and pooling.reduction == "norm" and abs(pooling.power) != math.inf
        )
    if pooling.kind in ("fractional", "unpool"):
        return True
    return len(pooling.sizes) == 3 and not (with_indices and pooling.kind == "sliding")


def _compute(pooling: Pooling, with_indices: bool, input: Tensor, arguments: Arguments) -> Any:
    samples = None
    if pooling.kind == "fractional":
        # A call that is refused should neither use up random numbers nor allocate its starts.
        _check(pooling.function, input, arguments)
        samples = samples_for(pooling, input, arguments[-1])
    if _autocasts(pooling, with_indices, input.dtype, input.device) and torch.is_autocast_enabled(
        input.device.type
    ):
        input, samples = input.float(), None if samples is None else samples.float()
    if pooling.reduction == "norm" and abs(pooling.power) == math.inf:
        pooling = pooling._replace(reduction="max" if pooling.power > 0 else "min", power=2.0)
        _validation.check_dtype(Operation.POOL, pooling, torch.float32 if input.is_complex() else input.dtype)
        input = input if input.dtype == torch.bool else input.abs()
    elif pooling.reduction == "norm" and input.dtype in _validation.INTEGERS:
        input = input.to(torch.get_default_dtype())
    pooling = bind(pooling, input)
    if pooling.kind == "unpool":
        check_operand(pooling.function, "indices", arguments[0], input.shape, [torch.int64], input.device)
        return apply(Operation.UNPOOL, pooling, input, arguments[0])
    if samples is None:
        return pool(pooling, input, None, with_indices)
    spacing = Spacing.of(pooling, samples.dtype, samples.device)
    if hasattr(input, "device_mesh"):
        from flashpool._sharding import for_each_plane

        starts = for_each_plane(spacing.starts, samples, input.device_mesh)
    else:
        starts = spacing.starts(samples)
    return pool(pooling, input, starts if input.dim() == len(pooling.sizes) + 2 else starts[0], with_indices)


def pool(pooling: Pooling, input: Tensor, starts: Tensor | None, with_indices: bool) -> Any:
    if not with_indices:
        return apply(Operation.POOL, pooling, input, starts)
    values, mask = apply(Operation.POOL_WITH_MASK, pooling, input, starts)
    return values, apply(Operation.LOCATE, pooling, mask, starts)
