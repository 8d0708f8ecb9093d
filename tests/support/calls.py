"""One call of a window function, which holds all that is needed to repeat it, and its check."""

import math
import random
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

import flashpool
from flashpool import ops
from support import reference, tensors
from support.comparing import CLEAR_ERRORS, as_tuple, compare, refusal

SUM_ERROR, NORM_ERROR = 1e-5, 1e-4


class ReadyCall(NamedTuple):
    """A call with its tensors made, for any module that has a function of its name."""

    name: str
    input: torch.Tensor
    keywords: dict

    def __call__(self, module, input=None):
        return getattr(module, self.name)(self.input if input is None else input, **self.keywords)

    def __repr__(self):
        input = self.input
        return f"{self.name}({input.dtype} {tuple(input.shape)} strides {input.stride()}, {self.keywords})"


class Call(NamedTuple):
    function: str
    shape: tuple
    dtype: str
    keywords: dict
    view: str = "default"
    fill: str = "normal"
    upstream: str | None = None  # the view of the upstream gradient, if a gradient is wanted
    route: str = "function"  # or, through flashpool.ops, what forward hands to backward
    fault: tuple | None = None  # a keyword, "shape", "dtype" or "indices", and a value for it that is refused
    seed: int = 0

    @property
    def rank(self):
        return int(self.function[-2])

    @property
    def family(self):
        return self.function[: -len("pool2d")].rstrip("_")

    def check(self):
        """Raises unless flashpool is right. Returns whether the call was valid.

        A valid call must give the reference's values, indices and gradient, in PyTorch's strides, and leave
        its operands alone. The error of an invalid one must name the function, and have PyTorch's type.
        """
        rng = random.Random(self.seed)
        operands = self.operands(rng)
        if self.fault:
            self.check_fault(operands)
            return False
        before = [tensors.memory_of(operand) for operand in operands.values()]
        try:
            expected = as_tuple(getattr(reference, self.function)(**operands, **self.keywords))
        except reference.Refused:
            refusal(getattr(flashpool, self.function), operands | self.keywords)
            return False
        upstream = self.upstream and self.upstream_for(expected[0], rng)
        results, gradient = (self.run if self.route == "function" else self.run_ops)(operands, upstream, rng)
        for operand, memory in zip(operands.values(), before, strict=True):
            assert tensors.memory_of(operand).equal(memory), "an operand was changed"

        value_slack, gradient_slack = self.slack(operands, upstream)
        compare("values", results[0], expected[0], value_slack)
        if len(expected) > 1 and self.route != "mask":
            compare("indices", results[1].long(), expected[1])
        if self.upstream and gradient_slack is not None:
            compare(
                "gradient",
                gradient,
                *torch.autograd.grad(expected[0], operands["input"], upstream),
                gradient_slack,
            )
        # docs/differences.md gives the exception.
        if self.route == "function" and not (
            self.family == "lp" and self.view in ("expanded", "overlapping")
        ):
            self.check_strides(operands, results)
        return True

    def operands(self, rng):
        dtype, power = getattr(torch, self.dtype), self.keywords.get("norm_type", 2)

        def fill(count):
            data = tensors.values(
                count, dtype, self.fill, rng, extremes=self.family not in ("avg", "adaptive_avg", "lp")
            )
            # Odd powers of both signs cancel, which leaves nothing to compare but rounding.
            cancels = math.isfinite(power) and power % 2 and (power, self.fill) != (1, "ties")
            return data.abs() * (-1 if self.view == "negated" else 1) if cancels else data

        input = tensors.strided(self.shape, self.view, rng, fill)
        operands = {"input": input.detach().requires_grad_(self.upstream is not None)}
        generator = torch.Generator().manual_seed(self.seed)
        if self.family == "fractional_max":
            planes = (1, *self.shape[: -self.rank])[-2:]
            operands["_random_samples"] = torch.rand(*planes, self.rank, dtype=dtype, generator=generator)
        if self.family == "max_un":
            zeros = torch.zeros((1, *self.shape[-self.rank :]), dtype=torch.int64)
            plane = getattr(reference, self.function)(zeros, zeros, **self.keywords).numel()
            operands["indices"] = tensors.strided(
                self.shape,
                rng.choice(tensors.VIEWS),
                rng,
                lambda n: torch.randint(plane, (n,), generator=generator),
            )
        return operands

    def ready(self):
        operands = self.operands(random.Random(self.seed))
        return ReadyCall(self.function, operands.pop("input").detach(), self.keywords | operands)

    def upstream_for(self, output, rng):
        """Small whole numbers, whose sums are exact in any order, and at times an infinity or a NaN."""
        fill = "special" if self.family != "lp" and rng.random() < 0.1 else "ties"
        return tensors.strided(
            output.shape,
            self.upstream,
            rng,
            lambda count: tensors.values(count, output.dtype, fill, rng, False),
        )

    def run(self, operands, upstream, rng):
        results = as_tuple(getattr(flashpool, self.function)(**operands, **self.keywords))
        return results, self.upstream and torch.autograd.grad(results[0], operands["input"], upstream)[0]

    def run_ops(self, operands, upstream, rng):
        """Forward and backward as separate operators, often into a strided `out=`."""
        input = operands["input"].detach()
        window = {key: value for key, value in self.keywords.items() if key != "return_indices"}
        name = f"{self.function}_with_indices" if self.family == "max" else self.function

        def into_out(operator, *arguments, **keywords):
            results = as_tuple(operator(*arguments, **keywords))
            if rng.random() < 0.5:
                return results
            view = rng.choice(("default", "channels_last", "offset", "sliced", "permuted"))
            out = tuple(tensors.strided(like.shape, view, rng, like.new_ones) for like in results)
            operator(*arguments, **keywords, out=out if len(out) > 1 else out[0])
            return out

        if self.route == "nothing":
            results = as_tuple(getattr(flashpool, self.function)(input, **window))
        elif self.route == "mask":
            results = into_out(getattr(ops, f"{self.function}_with_mask"), input, **window)
        else:
            results = into_out(getattr(ops, name), input, **window, index_dtype=getattr(torch, self.route))
        if not self.upstream:
            return results, None
        window.pop("output_size", None)
        arguments = window | ({"indices": results[1]} if results[1:] else {})
        return results, into_out(getattr(ops, f"{name}_backward"), upstream, input.to("meta"), **arguments)[0]

    def slack(self, operands, upstream):
        """The error allowed in values and gradient before rounding. None leaves the gradient unchecked."""
        input, power = operands["input"].detach(), self.keywords.get("norm_type", 1)
        if self.family not in ("avg", "adaptive_avg", "lp") or not input.is_floating_point():
            return 0, 0
        error = 1e-12 if input.dtype == torch.float64 else NORM_ERROR if self.family == "lp" else SUM_ERROR
        magnitudes = input.double().abs().requires_grad_()
        scale = getattr(reference, self.function)(magnitudes, **self.keywords)
        # A norm has no derivative at an infinity, nor at a zero if its power is below one.
        singular = self.family == "lp" and not (input.isfinite().all() and (power >= 1 or input.ne(0).all()))
        if not self.upstream or singular:
            return error * scale.detach().abs(), None
        (gradient_scale,) = torch.autograd.grad(scale, magnitudes, upstream.double().abs())
        return error * scale.detach().abs(), error * gradient_scale.abs()

    def check_strides(self, operands, results):
        theirs = self.pytorch(operands | self.keywords)
        for ours, right in zip(results, theirs, strict=True) if isinstance(theirs, tuple) else ():
            assert tensors.same_strides(ours, right), (
                f"strides {ours.stride()}, where PyTorch has {right.stride()}"
            )

    def check_fault(self, operands):
        name, value = self.fault
        valid, input = operands | self.keywords, operands["input"].detach()
        if name == "shape":
            invalid = valid | {"input": input.new_zeros(value)}
        elif name == "dtype":
            invalid = valid | {"input": torch.zeros(self.shape, dtype=getattr(torch, value))}
        elif name == "indices":
            invalid = valid | {"indices": operands["indices"].clone(memory_format=torch.contiguous_format)}
            invalid["indices"].view(-1)[self.seed % input.numel()] = value
        else:
            invalid = valid | {name: value}
        if name == "norm_type":
            valid |= {name: 2}  # With a finite power, PyTorch refuses a tuple for a 1-D kernel.
        error = refusal(getattr(flashpool, self.function), invalid)
        assert self.function in str(error), f"the error does not name the function: {error}"
        if self.pytorch_has_a_rule(name, value) and isinstance(self.pytorch(valid), tuple):
            theirs = self.pytorch(invalid)
            if isinstance(theirs, CLEAR_ERRORS):
                assert isinstance(error, type(theirs)), f"raised {error!r}, where PyTorch raises {theirs!r}"

    def pytorch_has_a_rule(self, name, value):
        """It may take a string for a tuple, is unsafe with huge numbers, and ignores unpooling windows."""
        huge = isinstance(value, int) and abs(value) >= 2**31
        unchecked = self.family == "max_un" and name in ("kernel_size", "stride", "padding")
        return not (huge or unchecked or isinstance(value, str))

    def pytorch(self, arguments):
        """PyTorch's results, or its exception."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return as_tuple(getattr(F, self.function)(**arguments))
        except Exception as error:
            return error
