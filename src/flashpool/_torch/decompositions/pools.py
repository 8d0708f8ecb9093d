"""Each family of pooling in PyTorch's own operators: a single one, wherever PyTorch has it."""

# PyTorch's stubs are narrower than what its functions, and TorchScript, accept.
# mypy: disable-error-code="arg-type, attr-defined"
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from flashpool._torch.decompositions import geometry
from flashpool._torch.decompositions.geometry import Window


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Lets a tensor's first dimension broadcast along a spatial axis."""
    for _ in range(rank - 1 - axis):
        vector = vector.unsqueeze(1)
    return vector


def _for_onnx() -> bool:
    if torch.jit.is_scripting():
        return False
    else:
        return torch.onnx.is_in_onnx_export()


def _is_native(window: Window) -> bool:
    """Whether one operator can do the padding."""
    if window.ceil_mode and _for_onnx():
        # ONNX's shape inference counts a last window that starts in the padding, which its runtime drops.
        for axis, after in enumerate(window.after):
            if after + window.stride[axis] > geometry.extent(window, axis):
                return False
    return geometry.padding_is_native(window)


def _is_proxy(input: Tensor) -> bool:
    if torch.jit.is_scripting():
        return False
    else:
        return isinstance(input, Proxy)


def _is_integral(input: Tensor) -> bool:
    """False where it cannot be known: torch.fx traces without dtypes."""
    return not (_is_proxy(input) or input.is_floating_point() or input.is_quantized)


def _widened(input: Tensor) -> Tensor:
    """In a type that holds every value, and that PyTorch and ONNX pool in every rank and layout."""
    narrow = _is_integral(input) and input.dtype not in [torch.int32, torch.int64]
    return input.float() if narrow else input


def _for_summing(input: Tensor) -> Tensor:
    narrow = not _is_proxy(input) and input.dtype in [torch.float16, torch.bfloat16]
    return input.float() if narrow else input


def _as_dtype_of(input: Tensor, result: Tensor) -> Tensor:
    return result if _is_proxy(input) or result.dtype == input.dtype else result.to(input.dtype)


def _max_pool(input: Tensor, window: Window, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    rank, ceil_mode = len(window.kernel), window.ceil_mode
    kernel, stride, padding, dilation = window.kernel, window.stride, window.before, window.dilation
    if with_indices:
        if rank == 1:
            return torch.max_pool1d_with_indices(input, kernel, stride, padding, dilation, ceil_mode)
        if rank == 2:
            return functional.max_pool2d_with_indices(input, kernel, stride, padding, dilation, ceil_mode)
        return functional.max_pool3d_with_indices(input, kernel, stride, padding, dilation, ceil_mode)
    if rank == 1:
        return torch.max_pool1d(input, kernel, stride, padding, dilation, ceil_mode), None
    if rank == 2:
        return torch.max_pool2d(input, kernel, stride, padding, dilation, ceil_mode), None
    return torch.max_pool3d(input, kernel, stride, padding, dilation, ceil_mode), None


def _avg_pool(input: Tensor, window: Window, count_padding: bool, divisor: int | None = None) -> Tensor:
    kernel, stride, padding, ceil_mode = window.kernel, window.stride, window.before, window.ceil_mode
    if len(kernel) == 1:
        return functional.avg_pool1d(input, kernel, stride, padding, ceil_mode, count_padding)
    if len(kernel) == 2:
        return functional.avg_pool2d(input, kernel, stride, padding, ceil_mode, count_padding, divisor)
    return functional.avg_pool3d(input, kernel, stride, padding, ceil_mode, count_padding, divisor)


def _unpadded(window: Window) -> Window:
    none = [0 for _ in window.kernel]
    return Window(window.kernel, window.stride, none, none, window.dilation, "", False)


def _plane_indices(input: Tensor, positions: list[Tensor]) -> Tensor:
    """The index within its plane of each combination of positions, one from every axis."""
    indices = positions[0]
    for axis in range(1, len(positions)):
        indices = indices.unsqueeze(-1) * input.size(axis - len(positions)) + positions[axis]
    return indices


def select(
    input: Tensor, positions: list[Tensor], smallest: bool, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    """For any windows and dtype. Reducing the innermost axis first finds the first in row-major order."""
    rank = len(positions)
    indices: Tensor | None = None
    if with_indices:
        ranges = [torch.arange(size, device=input.device) for size in geometry.sizes_of(input, rank)]
        indices = _plane_indices(input, ranges).expand_as(input)
    for step in range(1, rank + 1):
        taps = geometry.expose(input, -step, positions[rank - step])
        if smallest:
            input, winners = taps.min(-1)
        else:
            input, winners = taps.max(-1)
        if not _is_integral(taps) and not _for_onnx():
            # Of several NaN, pooling takes the last. That is where their count first reaches its total.
            last_nan = (taps != taps).cumsum(-1).argmax(-1)
            winners = torch.where(input != input, last_nan, winners)
            input = taps.gather(-1, winners.unsqueeze(-1)).squeeze(-1)
        if indices is not None:
            candidates = geometry.expose(indices, -step, positions[rank - step])
            indices = candidates.gather(-1, winners.unsqueeze(-1)).squeeze(-1)
    return input, indices


def _padded_max_pool(input: Tensor, window: Window, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    """Pads by repeating real elements. With -inf, padding would win a window that holds nothing larger."""
    rank = len(window.kernel)
    sizes = geometry.sizes_of(input, rank)
    window = geometry.checked(window, sizes, input.device)
    margins = geometry.margins(window, sizes)
    sources: list[Tensor] = []
    if with_indices or geometry.is_dilated(window):
        for axis, size in enumerate(sizes):
            end = size + margins[-2 * axis - 1]
            positions = torch.arange(-window.before[axis], end, device=input.device)
            # A position that no window holds may have no real element at its dilation.
            nearest = geometry.nearest_real(positions, size, window.dilation[axis])
            sources.append(nearest.clamp(min=0) % size)
    if geometry.is_dilated(window):
        padded = input
        for axis in range(rank):
            padded = padded.index_select(axis - rank, sources[axis])
    else:
        padded = functional.pad(input, margins, mode="replicate")
    values, indices = _max_pool(padded, _unpadded(window), with_indices)
    if indices is None:
        return values, None
    return values, _plane_indices(input, sources).flatten()[indices]


def extreme(
    input: Tensor, window: Window, smallest: bool, with_indices: bool
) -> tuple[Tensor, Tensor | None]:
    wide = _widened(input)
    # Only a float is sure to have a negation.
    if _is_integral(wide) or (smallest and _is_proxy(wide)):
        positions = geometry.real_positions(
            window, geometry.sizes_of(input, len(window.kernel)), input.device
        )
        values, indices = select(wide, positions, smallest, with_indices)
        return _as_dtype_of(input, values), indices
    wide = -wide if smallest else wide
    if _is_native(window):
        values, indices = _max_pool(wide, window, with_indices)
    else:
        values, indices = _padded_max_pool(wide, window, with_indices)
    return _as_dtype_of(input, -values if smallest else values), indices


def sum_taps(taps: Tensor) -> Tensor:
    """Along the last dimension. ONNX Runtime sums integers as doubles, except in a running sum."""
    return taps.cumsum(-1).select(-1, -1) if _for_onnx() and _is_integral(taps) else taps.sum(-1)


def _sums(input: Tensor, window: Window) -> Tensor:
    rank = len(window.kernel)
    sizes = geometry.sizes_of(input, rank)
    total = functional.pad(input, geometry.margins(window, sizes))
    if not _is_integral(input) and not geometry.is_dilated(window):
        return _avg_pool(total, _unpadded(window), True) * geometry.volume(window)
    for axis, size in enumerate(sizes):
        positions = geometry.sliding_positions(window, axis, size, input.device) + window.before[axis]
        total = sum_taps(geometry.expose(total, axis - rank, positions))
    return total


def _counts(input: Tensor, window: Window, count_padding: bool) -> Tensor:
    counts = input.new_ones([], dtype=torch.int64)
    for axis, size in enumerate(geometry.sizes_of(input, len(window.kernel))):
        positions = geometry.sliding_positions(window, axis, size, input.device)
        if count_padding:
            counted = positions < size + window.after[axis]
        else:
            counted = (positions >= 0) & (positions < size)
        counts = counts.unsqueeze(-1) * counted.long().sum(-1)
    return counts


def mean(input: Tensor, window: Window, count_padding: bool, divisor: int | None) -> Tensor:
    rank = len(window.kernel)
    if _is_native(window) and not geometry.is_dilated(window):
        # These have none of the arithmetic below.
        if rank > 1 and not _is_proxy(input) and (input.is_quantized or input.is_mkldnn):
            return _avg_pool(input, window, count_padding, divisor)
        # PyTorch's 3-D operator refuses an input smaller than the kernel, even where padding makes it fit.
        fits = rank < 3 or not (window.ceil_mode or any([before != 0 for before in window.before]))
        # ONNX has no divisor, and PyTorch's exporter drops one without a word.
        if fits and divisor is None and not _is_integral(input):
            wide = _for_summing(input) if rank == 3 else input
            return _as_dtype_of(input, _avg_pool(wide, window, count_padding))

    if _is_proxy(input):
        torch._assert(input.is_floating_point(), "flashpool: torch.fx recorded this average for floats")
    window = geometry.checked(window, geometry.sizes_of(input, rank), input.device)
    total = _sums(_for_summing(input), window)
    counts = _counts(input, window, count_padding) if divisor is None else total.new_full([], divisor)
    if not _is_integral(input):
        return _as_dtype_of(input, total / counts.to(total.dtype))
    # Towards zero. `torch.div` would do, but the ONNX exporter takes it through floats.
    # The lowest integer has no magnitude, so one divisor is first taken out of a negative total.
    step = counts.abs()
    taken = (total < -step).to(total.dtype)
    return ((total + taken * step).abs() // step + taken) * (total.sign() * counts.sign())


def norm(input: Tensor, window: Window, power: float) -> Tensor:
    input = input.float() if _is_integral(input) else input
    if abs(power) == float("inf"):
        return extreme(input.abs(), window, power < 0, False)[0]
    # As in PyTorch, a window that ceil mode cuts short is inflated to the whole kernel's volume.
    total = mean(_for_summing(input).pow(power), window, False, None) * geometry.volume(window)
    # No gradient flows from a window whose sum is zero.
    return _as_dtype_of(input, torch.where(total == 0, total.detach(), total).pow(1 / power))


def _even_window(sizes: list[int], counts: list[int]) -> Window | None:
    """The sliding windows that adaptive ones amount to, if the sizes are fixed and divide evenly."""
    if torch.jit.is_scripting():
        return None
    else:
        if any(type(size) is not int or size % count for size, count in zip(sizes, counts, strict=True)):
            return None
        kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
        return geometry.read_window(len(kernel), kernel, None, 0, 1, False)


def adaptive_maximum(input: Tensor, counts: list[int], with_indices: bool) -> tuple[Tensor, Tensor | None]:
    rank, wide = len(counts), _widened(input)
    indices: Tensor | None = None
    # ONNX has no adaptive pooling, and PyTorch has none for integers.
    if _for_onnx() or _is_integral(wide):
        sizes = geometry.sizes_of(input, rank)
        window = _even_window(sizes, counts)
        if window is not None:
            return extreme(input, window, False, with_indices)
        positions = [geometry.adaptive_positions(sizes[i], counts[i], input.device)[0] for i in range(rank)]
        values, indices = select(wide, positions, False, with_indices)
    elif rank == 1:
        values, indices = torch.adaptive_max_pool1d(wide, counts)
    elif rank == 2:
        values, indices = functional.adaptive_max_pool2d(wide, counts, True)
    else:
        values, indices = functional.adaptive_max_pool3d(wide, counts, True)
    return _as_dtype_of(input, values), indices


def adaptive_mean(input: Tensor, counts: list[int]) -> Tensor:
    rank = len(counts)
    if not _for_onnx() or all([isinstance(count, int) and count == 1 for count in counts]):
        if rank == 1:
            return torch.adaptive_avg_pool1d(input, counts)
        if rank == 2:
            return functional.adaptive_avg_pool2d(input, counts)
        return _as_dtype_of(input, functional.adaptive_avg_pool3d(_for_summing(input), counts))
    sizes = geometry.sizes_of(input, rank)
    window = _even_window(sizes, counts)
    if window is not None:
        return mean(input, window, True, None)
    result = _for_summing(input)
    for axis in range(rank):
        positions, real = geometry.adaptive_positions(sizes[axis], counts[axis], input.device)
        taps = geometry.expose(result, axis - rank, positions)
        real = _along(real, axis, rank)
        result = taps.masked_fill(~real, 0).sum(-1) / real.to(taps.dtype).sum(-1)
    return _as_dtype_of(input, result)


def unpool(input: Tensor, indices: Tensor, window: Window, output_size: list[int]) -> Tensor:
    """A scatter, which unlike PyTorch's unpooling has every dtype, and an operator in ONNX."""
    rank = len(window.kernel)
    sizes = output_size[-rank:]
    if len(output_size) == 0:
        for axis, count in enumerate(geometry.sizes_of(input, rank)):
            padded = (count - 1) * window.stride[axis] + geometry.extent(window, axis)
            sizes.append(padded - window.before[axis] - window.after[axis])
    if torch.jit.is_scripting():
        zeros = input.new_zeros(input.shape[:-rank] + sizes)  # type: ignore[operator]
    else:
        zeros = input.new_zeros(input.shape[:-rank] + tuple(sizes))
    return zeros.flatten(-rank).scatter(-1, indices.flatten(-rank), input.flatten(-rank)).reshape_as(zeros)
