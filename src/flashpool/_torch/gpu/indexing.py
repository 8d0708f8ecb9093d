"""Plans for the operations on indices and winners."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from flashpool._core.dtypes import DType
from flashpool._core.geometry import UNIT
from flashpool._core.reductions import Max
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.gpu.forward import Tensor
from flashpool._torch.gpu.kernels import indices as kernels
from flashpool._torch.gpu.launch import (
    NARROW_LIMIT,
    THREADS,
    Grid,
    GridPass,
    Volume,
    hide,
    identity,
    style_of,
)

LANES = 4 * THREADS


def plan(operation: Operation, problem: WindowProblem) -> Callable[..., bool | None]:
    """The result takes the operation's tensors, with None for starts that the problem lacks."""
    volume = Volume.of(problem)
    # Neither the reduction nor the dtype matters here, so they cause no compile.
    style = replace(style_of(problem._replace(reduction=Max(), dtype=DType.float32)), lanes=LANES)
    result_style = replace(
        style, transposed=volume.channels > 1 and problem.result_layout is not problem.layout
    )
    whole = GridPass.over(problem.axes, style.by_tap)

    def by_window(kernel: object, transposes: bool = False) -> Grid:
        chosen = result_style if transposes else style
        return Grid(kernel, volume, whole.outputs, (whole,), (whole.numbers(style),), chosen)

    def by_element(kernel: object, own: int, other: int, *constants: object, **transposition: Any) -> Grid:
        passes = [GridPass.over((UNIT, UNIT, identity(plane)), by_tap=False) for plane in (own, other)]
        chosen = replace(style, by_tap=False, **transposition)
        return Grid(kernel, volume, (1, 1, own), passes, ((hide(own), hide(other)),), chosen, *constants)

    small, large = problem.output_plane, problem.input_plane
    match operation:
        case Operation.LOCATE:
            locate = by_window(kernels.decode, transposes=True)
            return lambda winners, starts, indices: locate(winners, starts, indices, None)
        case Operation.CHECK_WINNERS:
            check = by_window(kernels.decode)
            return _objecting(volume, lambda winners, flag: check(winners, None, None, flag))
        case Operation.ENCODE:
            return _objecting(volume, by_window(kernels.encode))
        case Operation.TAKE:
            return by_element(kernels.take, small, large, source_transposed=result_style.transposed)
    # Claims need no order among themselves, but Ascend's atomics have only the default one.
    ordering = "acq_rel" if problem.device.type == "npu" else "relaxed"
    claim, take = (
        by_element(kernels.claim, small, large, ordering),
        by_element(kernels.take, large, small, transposed=result_style.transposed),
    )
    new_claims = volume.scratch((large,), DType.int32 if small < NARROW_LIMIT else DType.int64)

    def unpool(values: Tensor, indices: Tensor, result: Tensor, flag: Tensor) -> None:
        claims = new_claims().fill_(-1)
        claim(indices, claims, flag)
        take(values, claims, result)

    return _objecting(volume, unpool)


def _objecting(volume: Volume, launch: Callable[..., None]) -> Callable[..., bool]:
    """Gives a launch a flag to raise, and waits for it. These are the only waits for the device."""

    def run(*tensors: Tensor) -> bool:
        flag = volume.flag()
        launch(*tensors, flag)
        # A graph being captured cannot be waited for. Its kernels ignore a bad index.
        capturing = flag.is_cuda and torch.cuda.is_current_stream_capturing()
        return not capturing and bool(flag.item())

    return run
