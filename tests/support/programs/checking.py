"""Runs a program under a back end and as it is, and compares all that a user could see.

That is results, dtypes, strides, gradients, second derivatives, buffers and the inputs afterwards. A program
that differs in the same way under Dynamo with no rewrite is counted as PyTorch's own.
"""

import itertools
import linecache
import math
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import flashpool
from flashpool._torch import private
from flashpool._torch.models.compiling import watching
from support.programs import patterns
from support.programs.writing import PREAMBLE
from support.rewriting import as_if_large, failures, strides_of

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "bfloat16": 0.06}
"""As a part of a tensor's largest finite magnitude."""
CONTEXTS = {
    "grad": nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
}
_numbers = itertools.count()


def interpret(graph, inputs):
    """Dynamo with no rewrite. Its own eager back end would not do, as that gets `@=` wrong."""
    return lambda *given: torch.fx.Interpreter(graph).run(*given)


@contextmanager
def aot_for_inductor():
    """All of Inductor's work but the writing and compiling of C++."""
    with mock.patch.object(private, "compile_with_inductor", torch._dynamo.lookup_backend("aot_eager")):
        yield


class BackEnd(NamedTuple):
    name: str
    without_flashpool: object  # what differs from eager PyTorch under this one is not flashpool's doing
    context: object = nullcontext

    @property
    def keeps_autograd(self):
        """AOTAutograd has no double backward, chooses what to save, and cuts intermediates off the graph."""
        return self.name == "flashpool"


BACK_ENDS = {
    "flashpool": BackEnd("flashpool", interpret),
    "flashpool_inductor": BackEnd("flashpool_inductor", "inductor"),
    "flashpool_aot": BackEnd("flashpool_inductor", "aot_eager", aot_for_inductor),
}


def halves(generator, *shape):
    return torch.randint(-3, 4, shape, generator=generator, dtype=torch.float64) / 2


def model_of(program):
    """With code and a name of its own, for which Dynamo remembers no sizes and has counted no compiles."""
    names, settings = {"torch": torch, "F": F, "math": math, "flashpool": flashpool}, program.settings
    text, file = f"{PREAMBLE}\n{program.text}", f"program_{next(_numbers)}.py"
    # Dynamo wraps a function without a source in one that all programs would share.
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    model, generator = type("Program", (nn.Module,), {"forward": names["forward"]})(), torch.Generator()
    dtype = torch.float64 if settings.dtype == "float64" else torch.float32
    generator.manual_seed(program.seed)
    taps = [1] * (len(settings.shape) - 2)
    shift, mean, variance = torch.rand(3, 2, generator=generator)
    parameters = {
        "scale": halves(generator, 2),
        "shift": shift - 0.5,
        "kernel": halves(generator, 2, 2, *taps),
    }
    for name, values in parameters.items():
        model.register_parameter(name, nn.Parameter(values.to(dtype), "p" in settings.varying))
    model.register_buffer("mean", mean.to(dtype))
    model.register_buffer("variance", variance.to(dtype) + 0.5)
    return model


def inputs_of(program, growth):
    """The leaves, and the arguments. These are copies, so that the program may write to them."""
    settings, generator = program.settings, torch.Generator().manual_seed(program.seed + growth)
    shape = [size + growth * (size > 3) for size in settings.shape]
    edges = torch.randint(shape[settings.axis], (2, 7 + 3 * growth), generator=generator)
    x, y, w = halves(generator, *shape), halves(generator, *shape), halves(generator, edges.size(1))
    if settings.values != "ties":
        value, share = (math.nan, 0.08) if settings.values == "nan" else (-math.inf, 0.4)
        x[torch.rand(shape, generator=generator) < share] = value
    first = {"default": -1, "channels_last": 1, "transposed": 0}[settings.layout]
    x = x.movedim(first, -1).contiguous().movedim(-1, first)
    pairs = zip("xyw", (x, y, w), strict=True)
    leaves = [
        each.to(getattr(torch, settings.dtype)).requires_grad_(name in settings.varying)
        for name, each in pairs
    ]
    x, y, w = (leaf.clone() for leaf in leaves)
    return leaves, (x, x[...], edges, edges[0], w) if settings.overlap else (x, y, edges, edges[0].clone(), w)


def gradients_of(results, wanted, generator, **options):
    """With zeros for those that autograd leaves out."""
    pairs = [(each, halves(generator, *each.shape).to(each.dtype)) for each in results]
    varying, found = [pair for pair in pairs if pair[0].requires_grad], [None] * len(wanted)
    if varying and wanted:
        outputs, upstream = zip(*varying, strict=True)
        found = torch.autograd.grad(outputs, wanted, upstream, allow_unused=True, **options)
    return [
        torch.zeros_like(like) if each is None else each for each, like in zip(found, wanted, strict=True)
    ]


def observe(program, function, model, growth, keeps_autograd, differentiates=True):
    """Each thing that a user could see, by its name. An error in backward is returned under "backward"."""
    settings, (leaves, inputs) = program.settings, inputs_of(program, growth)
    torch.manual_seed(program.seed)
    with CONTEXTS[settings.context]():
        results = function(*inputs)
    seen = {
        "dtypes": [each.dtype for each in results],
        "shapes": [each.shape for each in results],
        "strides": [strides_of(each) for each in results],
        "results": [each.detach().clone() for each in results],
        "inputs": [each.detach().clone() for each in inputs],
        # The mean of a channel that holds an infinity may be that or NaN. Its variance is NaN in any case.
        "buffers": [each.nan_to_num(math.nan, math.nan, math.nan) for each in model.buffers()],
        "requires_grad": [each.requires_grad for each in results] * keeps_autograd,
    }
    if settings.overwritten and keeps_autograd:
        for tensor in (*inputs[:2], *results):
            if not (tensor.is_inference() or 0 in tensor.stride()):
                tensor.detach().add_(1)
        seen["shared memory"] = [each.detach().clone() for each in (*inputs, *results)]
    if not differentiates:
        return seen
    wanted = [
        each for each in (*leaves, *model.parameters(), *results[1:] * keeps_autograd) if each.requires_grad
    ]
    generator = torch.Generator().manual_seed(0)
    twice = settings.twice and keeps_autograd and settings.values == "ties"
    try:
        seen["gradients"] = gradients_of(results, wanted, generator, create_graph=twice)
        if twice:
            # Whether a slope is written in terms of the result, as that of exp is, shows only at that result.
            sources = [each for each in wanted if each.is_leaf or not settings.has_message]
            seen["second derivatives"] = gradients_of(seen["gradients"], sources, generator)
    except RuntimeError as error:
        seen["backward"] = error
    return seen


def are_close(found, expected, tolerance):
    if not isinstance(expected, torch.Tensor):
        return found == expected
    if found.shape != expected.shape:
        return False
    found, expected = found.detach().double(), expected.detach().double()
    scale = 1 + float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, tolerance * scale, equal_nan=True)


def first_line(error):
    error = getattr(error, "inner_exception", error)  # Dynamo's own names the back end.
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def difference(program, backend, expected, keeps_autograd):
    """What differs under a back end, or None."""
    settings, model = program.settings, model_of(program)
    tolerance = TOLERANCES["bfloat16" if settings.context == "autocast" else settings.dtype]
    try:
        compiled = compile_model(program, model, backend)
        for growth, right in enumerate(expected):
            found = observe(program, compiled, model, growth, keeps_autograd, "backward" not in right)
            if "backward" in found:
                return f"backward raises {first_line(found['backward'])}"
            for name, values in found.items():
                if not all(are_close(*pair, tolerance) for pair in zip(values, right[name], strict=True)):
                    return f"other {name}"
    except Exception as error:
        return f"raises {first_line(error)}"
    return None


def compile_model(program, model, backend):
    compiler = torch.compile(backend=backend, dynamic=program.settings.dynamic)
    if program.settings.exported:
        return compiler(torch.export.export(model, inputs_of(program, 0)[1]).module())
    return compiler(model.forward)


def valid_program(seed, keeps_autograd, only_messages):
    """A program that eager PyTorch runs, and what each call of it shows. Backward may still refuse a few."""
    for attempt in itertools.count():
        program = patterns.draw(seed, attempt, only_messages)
        # AOTAutograd fails on a view in such a block, and leaves the dispatcher broken for later programs.
        if "inference_mode" in program.text and not keeps_autograd:
            continue
        # A write through `data` spoils what autograd has saved. Through `detach`, autograd says so.
        checked = program._replace(text=program.text.replace(".data.", ".detach()."))
        model, calls = (
            model_of(checked),
            range(1 + (program.settings.dynamic and not program.settings.exported)),
        )
        try:
            expected = [observe(program, model.forward, model, growth, keeps_autograd) for growth in calls]
        except (RuntimeError, IndexError, ValueError):
            continue
        if ((seed + attempt) % 4 == 0 and keeps_autograd) or not any("backward" in each for each in expected):
            return program, expected


class Verdict(NamedTuple):
    program: patterns.Program
    rules: set[str]
    complaint: str | None
    is_pytorchs: bool  # it differs without flashpool too


def check(seed, back_end=BACK_ENDS["flashpool"], only_messages=False):
    program, expected = valid_program(seed, back_end.keeps_autograd, only_messages)
    size = as_if_large() if program.settings.many_edges else nullcontext()
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(program.settings.precision)
    try:
        with watching() as rewrites, failures() as errors, back_end.context(), size:
            complaint = difference(program, back_end.name, expected, back_end.keeps_autograd)
        theirs = complaint and difference(
            program, back_end.without_flashpool, expected, back_end.keeps_autograd
        )
    finally:
        torch.set_float32_matmul_precision(precision)
    if errors and not complaint:
        complaint = f"the back end gave up: {first_line(errors[0])}"
    return Verdict(program, {each.rule for each in rewrites}, complaint, bool(theirs) and theirs == complaint)
