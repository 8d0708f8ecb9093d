"""Seeded operands for each operation, and the results that they must give.

The oracle works one axis at a time in float64 and int64, from lists of each window's positions. It shares no
formula with `flashpool._core.geometry`. Every tensor here is (planes, depth, height, width).
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import torch

from flashpool._core.geometry import Kind
from flashpool._core.windows.operations import Operation
from flashpool._torch.tensors import TORCH_DTYPES
from support.problems import spans


class Expected(NamedTuple):
    """With a `tolerance`, the value before rounding; an infinite one leaves the element free."""

    value: torch.Tensor
    tolerance: torch.Tensor | None = None
    negative_zero: torch.Tensor | None = None  # where the result may be -0.0; None means anywhere
    positive_zero: torch.Tensor | None = None


def garbage(like, generator):
    """Entries of every magnitude, for an operand that says where to look."""

    def integers(low, high):
        return torch.randint(low, high, like.shape, generator=generator)

    if like.dtype is torch.uint8:
        return integers(0, 256).byte()
    wild = integers(-(2**63), 2**63 - 1) >> integers(0, 64)
    if not like.is_floating_point():
        return wild
    odd = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30], dtype=torch.float64)
    return (wild / 4).double().where(integers(0, 4) > 0, odd[integers(0, len(odd))])


class Windows:
    """The windows of one axis as tables, each of shape (1 or planes, outputs, ...)."""

    def __init__(self, axis, starts):
        whole = spans(axis)
        real = [span[bisect_left(span, 0) : bisect_left(span, axis.size)] for span in whole]
        self.axis = axis
        self.start = starts + torch.tensor([span.start for span in whole])
        self.count = torch.tensor([len(span) for span in real])
        self.padded_count = torch.tensor([bisect_left(span, axis.size + axis.after) for span in whole])
        steps = torch.arange(int(self.count.max()))
        first = starts + torch.tensor([span.start for span in real])
        # A short window's spare entries name one element past the axis.
        self.positions = (first[..., None] + steps * axis.dilation).where(
            steps < self.count[:, None], axis.size
        )

    def _index(self, rows):
        return self.positions.flatten(1)[:, None, None].expand(*rows.shape[:3], -1)

    def reduce(self, rows, reduce, neutral):
        rows = torch.nn.functional.pad(rows, (0, 1), value=neutral)
        return reduce(rows.gather(3, self._index(rows)).unflatten(3, (self.axis.outputs, -1)), 4)

    def spread(self, rows):
        sources = rows.repeat_interleave(self.positions.shape[2], 3)
        total = rows.new_zeros(*rows.shape[:3], self.axis.size + 1)
        return total.scatter_add_(3, self._index(rows), sources)[..., :-1]


class Oracle:
    def __init__(self, problem, generator, special):
        self.problem, self.generator, self.special = problem, generator, special
        dtypes = problem.dtype, problem.index_dtype, problem.winners.dtype
        self.dtype, self.index_dtype, self.entry_dtype = map(TORCH_DTYPES.get, dtypes)
        planes = problem.batch * problem.channels
        self.large = (planes, *(axis.size for axis in problem.axes))
        self.small = (planes, *(axis.outputs for axis in problem.axes))
        self.precision = 1e-12 if self.dtype is torch.float64 else 1e-5
        starts = [self._draw_starts(axis, planes if problem.fractional else 1) for axis in problem.axes]
        self.starts = [torch.cat(starts, 1)] if problem.fractional else []
        self.windows = [Windows(*pair) for pair in zip(problem.axes, starts, strict=True)]

    def case(self, operation):
        """Valid operands, and what is expected of each result."""
        problem = self.problem
        if operation in (Operation.UNPOOL, Operation.TAKE):
            return self._unpool() if operation is Operation.UNPOOL else self._take()
        if problem.reduction.name == "norm":
            return self._norm(operation)
        if problem.reduction.name == "mean":
            return self._mean(operation)
        data = self._data(self.large)
        indices = self._winners(data)
        mask = self._mask(indices)
        match operation:
            case Operation.POOL:
                return [data, *self.starts], [self._selected(data, indices)]
            case Operation.POOL_WITH_WINNERS:
                return [data, *self.starts], [self._selected(data, indices), Expected(mask)]
            case Operation.BACKWARD:
                gradient = self._gradient()
                total, size = (self._route(x, indices) for x in (gradient.double(), gradient.double().abs()))
                return [gradient, mask, *self.starts], [self._sum(total, size)]
            case Operation.LOCATE:
                return [mask, *self.starts], [Expected(indices)]
            case Operation.CHECK_WINNERS:
                return [mask], []
            case Operation.ENCODE:
                return [indices], [Expected(mask)]

    def objectionable(self, operation, operands):
        """Copies of the operands, each with one bad entry."""
        if operation not in (Operation.CHECK_WINNERS, Operation.ENCODE, Operation.UNPOOL):
            return
        plane = self.problem.input_plane
        is_mask = operation is Operation.CHECK_WINNERS
        dtype = self.entry_dtype if is_mask else self.index_dtype
        entries = operands[-1].view(dtype).squeeze(-1) if is_mask else operands[-1]
        for corner in ([0] * 4, [size - 1 for size in self.small], [self._below(n) for n in self.small]):
            rows = [w.positions[0, at] for w, at in zip(self.windows, corner[1:], strict=True)]
            rows = [row[row < size] for row, size in zip(rows, self.large[1:], strict=True)]
            if dtype is torch.uint8:
                starts = [w.start[0, at] for w, at in zip(self.windows, corner[1:], strict=True)]
                candidates, valid = range(256), self._taps(torch.meshgrid(rows, indexing="ij"), starts)
            else:
                valid = self._flatten(torch.meshgrid(rows, indexing="ij"), self.large[1:])
                near = int(entries[tuple(corner)])
                steps = (1, self.large[3], self.large[2] * self.large[3])
                candidates = [-1, plane, near - plane, near + plane, torch.iinfo(dtype).min]
                candidates += [near + 2**32] if dtype is torch.int64 else []
                candidates += [int(valid.min()) + step for step in (*steps, -1)] + [int(valid.max()) + 1]
                candidates += [self._below(plane) for _ in range(4)]
            valid = range(plane) if operation is Operation.UNPOOL else set(valid.flatten().tolist())
            bad = [entry for entry in candidates if entry not in valid]
            if bad:
                changed = entries.clone()
                changed[tuple(corner)] = bad[self._below(min(len(bad), 12))]
                yield [*operands[:-1], changed[..., None].view(torch.uint8) if is_mask else changed]

    # Operands

    def _integers(self, low, high, shape):
        return torch.randint(low, high, tuple(shape), generator=self.generator)

    def _below(self, limit):
        return int(self._integers(0, limit, ()))

    def _chance(self, probability, shape):
        return torch.rand(tuple(shape), generator=self.generator) < probability

    def _draw_starts(self, axis, planes):
        if axis.kind is not Kind.FRACTIONAL:
            return torch.zeros(planes, axis.outputs, dtype=torch.int64)
        last = axis.size - axis.kernel
        phase = torch.rand(planes, 1, generator=self.generator, dtype=torch.float64)
        step = last / max(axis.outputs - 1, 1)
        starts = ((torch.arange(axis.outputs) + phase) * step).long() - (phase * step).long()
        starts[:, -1] = last
        return starts

    def _sprinkle(self, data, values):
        """Puts each value in a few places: most windows stay ordinary, some hold one and some several."""
        taps = math.prod(int(windows.count.max()) for windows in self.windows)
        for value in values:
            data[self._chance(0.1 / taps, data.shape)] = value
        flat = data.view(-1)
        for value in values:
            start = self._below(len(flat))
            flat[start : start + self._below(max(2, len(flat) // 12))] = value
        return data

    def _data(self, shape):
        """Some planes have few distinct values, and so many ties."""
        dtype, planes = self.dtype, (shape[0], 1, 1, 1)
        if dtype is torch.bool:
            return self._chance(torch.rand(planes, generator=self.generator) ** 3, shape) ^ self._chance(
                0.5, planes
            )
        coarse, tied = self._integers(-3, 4, shape), self._chance(0.5, planes) | self._chance(0.3, shape)
        if not dtype.is_floating_point:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            data = coarse.where(tied, self._integers(low, high, shape) >> (0 if self.special else 4)).to(
                dtype
            )
            return self._sprinkle(data, (low, high, low)) if self.special else data
        data = coarse.double().where(
            tied, torch.randn(shape, generator=self.generator, dtype=torch.float64) * 2
        )
        data = (data + 3 * self._integers(-2, 2, planes)).to(dtype)
        if not self.special:
            return data
        data = self._sprinkle(data, (math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0))
        flat = self._below(4 * shape[0])
        data[flat : flat + 1] = (-math.inf, math.inf, -0.0)[self._below(3)]
        return data

    def _gradient(self):
        gradient = torch.randn(self.small, generator=self.generator, dtype=torch.float64)
        if self.special and self.problem.reduction.name != "norm":
            for value in (math.nan, math.inf):
                gradient.view(-1)[self._below(gradient.numel())] = value
        return gradient.to(self.dtype)

    # Windows

    def _reduce(self, data, reduce=torch.sum, neutral=0):
        for windows in reversed(self.windows):
            data = windows.reduce(data, reduce, neutral).permute(0, 3, 1, 2)
        return data.contiguous()

    def _spread(self, data):
        for windows in reversed(self.windows):
            data = windows.spread(data).permute(0, 3, 1, 2)
        return data.contiguous()

    def _counts(self, padded):
        depth, height, width = (w.padded_count if padded else w.count for w in self.windows)
        return depth[:, None, None] * height[:, None] * width

    @staticmethod
    def _flatten(coordinates, sizes):
        return (coordinates[0] * sizes[1] + coordinates[1]) * sizes[2] + coordinates[2]

    def _taps(self, coordinates, starts):
        axes = self.problem.axes
        taps = [
            (at - start) // axis.dilation for at, start, axis in zip(coordinates, starts, axes, strict=True)
        ]
        return self._flatten(taps, [axis.kernel for axis in axes])

    def _sum(self, total, size, **zeros):
        return Expected(total, (self.precision * size).nan_to_num(0, 0), **zeros)

    # Max and min

    def _winners(self, data):
        """Gives each element a distinct key, in the order in which elements win."""
        plane = self.problem.input_plane
        index = torch.arange(plane).view(self.large[1:])
        nan = data != data
        wide = data.double().masked_fill(nan, 0) if data.is_floating_point() else data.long()
        distinct, rank = wide.unique(return_inverse=True)
        rank = rank if self.problem.reduction.name == "max" else len(distinct) - 1 - rank
        keys = torch.where(nan, len(distinct) * plane + index, rank * plane + plane - 1 - index)
        best = self._reduce(keys, torch.amax, -1)
        return torch.where(best // plane == len(distinct), best % plane, plane - 1 - best % plane)

    def _selected(self, data, indices):
        values = data.flatten(1).gather(1, indices.flatten(1)).view(self.small)
        if not data.is_floating_point():
            return Expected(values)
        zeros = [(data == 0) & (data.signbit() == sign) for sign in (True, False)]
        return Expected(values, None, *(self._reduce(zero.long()) > 0 for zero in zeros))

    def _mask(self, indices):
        dtype, entries = self.entry_dtype, indices
        if dtype is torch.uint8:
            depth, height, width = (windows.start for windows in self.windows)
            starts = depth[:, :, None, None], height[:, None, :, None], width[:, None, None, :]
            rows, columns = self.large[2:]
            entries = self._taps(
                (indices // (rows * columns), indices // columns % rows, indices % columns), starts
            )
        return entries.to(dtype).flatten().view(torch.uint8).view(*self.small, -1)

    def _route(self, gradient, indices):
        total = gradient.new_zeros(self.large)
        total.flatten(1).scatter_add_(1, indices.flatten(1), gradient.flatten(1))
        return total

    def _unpool(self):
        values, indices = self._data(self.small), self._integers(0, self.problem.input_plane, self.small)
        order = torch.arange(self.problem.output_plane).expand(self.small[0], -1)
        last = torch.full(self.large, -1).flatten(1).scatter_reduce(1, indices.flatten(1), order, "amax")
        return [values, indices], [self._taken(values, last, self.large)]

    def _take(self):
        data, indices = self._data(self.large), self._integers(0, self.problem.input_plane, self.small)
        indices = indices.where(self._chance(0.9, self.small), garbage(indices, self.generator))
        indices = indices.to(self.index_dtype).long()
        return [data, indices], [self._taken(data, indices.flatten(1), self.small)]

    @staticmethod
    def _taken(data, indices, shape):
        inside = (indices >= 0) & (indices < data[0].numel())
        values = data.flatten(1).gather(1, indices * inside).masked_fill(~inside, 0).view(shape)
        return (
            Expected(values, None, values.signbit(), ~values.signbit())
            if values.is_floating_point()
            else Expected(values)
        )

    # Means and norms

    def _mean(self, operation):
        problem = self.problem
        divisor = (
            torch.tensor(problem.reduction.divisor)
            if problem.reduction.divisor
            else self._counts(problem.reduction.count_padding)
        )
        if operation is Operation.BACKWARD:
            gradient = self._gradient()
            share = gradient.double() / divisor
            return [gradient], [self._sum(self._spread(share), self._spread(share.abs()))]
        data = self._data(self.large)
        if not data.is_floating_point():
            # Dividing the lowest integer by -1 would trap.
            total = self._reduce(data) * divisor.sign().where(divisor == -1, 1)
            return [data], [Expected(total.div(divisor.where(divisor != -1, 1), rounding_mode="trunc"))]
        total, size = self._reduce(data.double()), self._reduce(data.double().abs())
        return [data], [
            self._sum(total / divisor, size / divisor.abs(), negative_zero=(size != 0) | (divisor < 0))
        ]

    def _norm_data(self):
        """Sixteenths, so that a sum that cancels at p = 1 is exactly zero, times a scale for each plane."""
        problem, planes = self.problem, (self.large[0], 1, 1, 1)
        data = self._integers(1, 64, self.large).double() / 16
        data = data.where(self._chance(0.7, planes), data.ceil())
        if problem.reduction.power.is_integer():
            data = data.where(self._chance(0.7, self.large), -data)
        if problem.reduction.power >= 1 or self.special:
            data = self._sprinkle(data, (0.0, 0.0))
        scale = torch.ones(planes, dtype=torch.float64)
        if self.special:
            data = self._sprinkle(data, (math.nan, math.inf, -1.0, -0.0))
            reach = int(0.6 * math.log2(torch.finfo(self.dtype).max))
            scale = torch.ldexp(scale, reach * self._integers(-1, 2, planes))
            # Within a plane too, so that no one scale serves all of its windows.
            half = data.view(len(data), -1)[:, : problem.input_plane // 2]
            half *= torch.ldexp(torch.ones_like(scale), -min(reach, 80) * scale.log2().sign().long()).flatten(
                1
            )
        return (data * scale).to(self.dtype), scale

    def _norm(self, operation):
        power = self.problem.reduction.power
        data, scale = self._norm_data()
        unit = data.double() / scale
        inflation = self.problem.taps / self._counts(padded=False).double()
        total, size = self._reduce(unit.pow(power)), self._reduce(unit.abs().pow(power))
        norm = (total * inflation).pow(1 / power)
        # An error in the sum grows by this much in the norm. Where it all but cancels, even its sign is free.
        growth = (size / total.abs()).nan_to_num(1, math.inf) * max(1, 1 / abs(power))
        growth = growth.where(growth < 1e3, 1 if power == 1 else math.inf)
        if operation is Operation.POOL:
            bound = self.precision * (size * inflation if power == 1 else growth * norm.abs()) * scale
            return [data], [Expected(norm * scale, bound.nan_to_num(0, 0).where(growth.isfinite(), math.inf))]
        gradient = self._gradient()
        weight = (gradient.double() * inflation * norm.pow(1 - power)).where(total != 0, 0)
        slope = unit.pow(power - 1)
        value = self._spread(weight) * slope
        bound = self.precision * self._spread(weight.abs() * growth) * slope.abs() * (1 + abs(power - 1))
        # Beside NaN, an infinity or a pole, the derivative is whatever IEEE arithmetic makes of it.
        regular = self._spread((~(total.isfinite() & norm.isfinite())).double()) == 0
        # Whether a sum of very unlike terms cancels to exactly zero depends on the order of addition.
        least = self._reduce(unit.abs().pow(power).where(unit != 0, math.inf), torch.amin, math.inf)
        regular &= self._spread((torch.maximum(least, total.abs()) < 1e-12 * size).double()) == 0
        regular &= value.isfinite() & bound.isfinite()
        uncovered = self._spread(torch.ones(self.small)) == 0
        return [gradient, data], [
            Expected(
                value.masked_fill(uncovered, 0), bound.where(regular, math.inf).masked_fill(uncovered, 0)
            )
        ]
