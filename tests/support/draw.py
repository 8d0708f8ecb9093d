"""The one generator of random calls of the window functions.

`block` feeds the fuzzer, `draw_call` the tests that compare with another implementation, and `draw_geometry`
the random problems that are given straight to a back end.
"""

import math

from support import reference
from support.calls import Call
from support.tensors import FILLS, VIEWS, channels_last

INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
# Each family, with the dtypes that it takes besides the floats.
FAMILIES = {
    "max": INTEGERS,
    "min": INTEGERS,
    "avg": ("int64",),
    "lp": (),
    "adaptive_max": INTEGERS,
    "adaptive_avg": (),
    "fractional_max": (),
    "max_un": INTEGERS,
}
CALLS_FOR_EACH_WINDOW = 200
POWERS = (1, 2, 2, 2, 3, 4, 0.5, 2.5, -1, -2, math.inf, -math.inf)
LARGE_SHARE, FAULT_SHARE = 0.3, 0.1
TINY, SMALL, LARGE = (1, 600), (1, 4000), (4096, 200_000)  # bounds on the input's elements
# These two bound the reference's time.
MOST_TAPS_READ, LONGEST_AXIS = 500_000, 9000

COUNTS = (0, -1, 2.0, True, "3", (1, 1, 1, 1), 2**62, 2**64)
FAULTS = {
    "kernel_size": (*COUNTS, None),
    "stride": COUNTS,
    "dilation": COUNTS,
    "padding": (-1, 1.0, "alike", "full", (0, 0, 0, 0), 2**62),
    "ceil_mode": (1, "yes"),
    "divisor_override": (0, 1.5, 2**64),
    "norm_type": (0, "2"),
    "output_size": (-1, 2.0, 2**62),
    "dtype": ("uint32", "float8_e4m3fn"),
    "indices": (-1, 2**31, 2**40, -(2**63)),
}


def function_of(family, rank):
    return f"{family}{'' if family == 'max_un' else '_'}pool{rank}d"


def block(rng, family, dtype, count):
    """Each window of a large tensor has kernels of its own, so these keep to a few. Small ones draw any."""
    calls = []
    while len(calls) < count:
        power = {"norm_type": rng.choice(POWERS)} if family == "lp" else {}
        large_window, end = window(rng, family), min(count, len(calls) + CALLS_FOR_EACH_WINDOW)
        while len(calls) < end:
            large = rng.random() < LARGE_SHARE
            rank, keywords = large_window if large else window(rng, family)
            if geometry := fit(rng, family, rank, keywords | power, LARGE if large else SMALL):
                calls.append(vary(rng, Call(function_of(family, rank), geometry[0], dtype, geometry[1])))
    return calls


def draw_geometry(rng, family, elements, added=True):
    """A rank, a shape that is not empty, and the arguments. A few are invalid.

    With `added`, the arguments that PyTorch lacks are drawn too.
    """
    while True:
        rank, keywords = window(rng, family, added)
        power = {"norm_type": rng.choice(POWERS)} if family == "lp" else {}
        geometry = fit(rng, family, rank, keywords | power, elements)
        if geometry and 0 not in geometry[0]:
            return rank, *geometry


def draw_call(rng, family, dtype, added=False):
    """A tiny call on small whole numbers, so that there are ties and sums are exact. It may be invalid."""
    rank, shape, keywords = draw_geometry(rng, family, TINY, added)
    selects = family.endswith(("max", "min"))
    keywords |= {"return_indices": rng.random() < 0.5} if selects else {}
    if family == "lp" and rank == 1 and not added:
        keywords["kernel_size"] = keywords["kernel_size"][0]
    name, fill = str(dtype).removeprefix("torch."), rng.choice(("ties", "special")) if selects else "ties"
    call = Call(function_of(family, rank), shape, name, keywords, fill=fill, seed=rng.getrandbits(24)).ready()
    input = call.input.abs() + 1 if family == "lp" else call.input
    return call._replace(input=channels_last(input, rank) if rng.random() < 0.5 else input)


def window(rng, family, added=True):
    """A rank, and the arguments that kernels are specialised on."""
    rank = rng.choice((2, 2, 3) if family == "fractional_max" else (1, 2, 2, 2, 3))
    square = rng.random() < 0.5

    def each(draw, *axes):
        values = (
            [draw(*arguments) for arguments in zip(*axes, strict=True)]
            if axes
            else [draw() for _ in range(rank)]
        )
        return tuple(values[:1] * rank if square else values)

    if family.startswith("adaptive"):
        # For each axis: a count of outputs, or minus a window that is to divide the size, or 0 for any.
        return rank, {
            "output_size": each(lambda: rng.choice((1, 1, rng.randint(2, 8), -rng.randint(1, 4), 0)))
        }
    longest = (300, 33, 7)[rank - 1]
    kernel = each(lambda: rng.choice((1, 2, 2, 3, 3, 3, 4, 5, 7, rng.randint(1, longest))))
    if family == "fractional_max":
        return rank, {"kernel_size": kernel}
    keywords = {
        "kernel_size": kernel,
        "stride": each(lambda taps: rng.choice((1, 1, 2, 2, 3, taps, taps + 1)), kernel),
    }
    gaps = (1,) * rank
    if (added or family == "max") and rng.random() < 0.2:
        keywords["dilation"] = gaps = each(lambda: rng.randint(1, 3))
    # PyTorch's padding stops at half the kernel, and flashpool's at half of what the dilated kernel spans.
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)] if added else kernel
    if family != "lp":
        keywords["padding"] = each(lambda span: rng.choice((0, span // 2, rng.randint(0, span // 2))), spans)
    if added and family in ("max", "min", "avg") and rng.random() < 0.3:
        pairs = each(lambda span: (rng.randrange(span), rng.randrange(span)), spans)
        keywords["padding"] = rng.choice(("same", "same_lower", "valid", pairs, pairs))
    if family == "avg":
        keywords |= {"count_include_pad": rng.random() < 0.5} if rng.random() < 0.7 else {}
        if (added or rank > 1) and rng.random() < 0.2:
            keywords["divisor_override"] = rng.choice((1, 3, 7, -2))
    return rank, keywords


def fit(rng, family, rank, keywords, elements):
    """A shape for a window and the arguments that depend on it, or None if this draw is of no use."""
    budget = math.exp(rng.uniform(math.log(max(elements[0], 40)), math.log(elements[1])))
    planes = [rng.choice((1, 1, 2, 3, 9)), rng.choice((1, 1, 2, 3, 4, 8, 16, 32, rng.randint(1, 70), 130))]
    # Many planes would leave a small tensor no room for windows, so most such draws are dropped.
    if budget < 4**rank * math.prod(planes) and rng.random() < 0.9:
        return None
    room, shares = max(budget / math.prod(planes), 1), [rng.uniform(0.3, 1) for _ in range(rank)]
    sizes = [
        max(1, round(min(room ** (share / sum(shares)), LONGEST_AXIS)) + rng.randint(-1, 2))
        for share in shares
    ]
    fitter = {"fractional_max": fit_fractional, "max_un": fit_unpooling}.get(family, fit_sliding)
    sizes, added, reads = (fit_adaptive if family.startswith("adaptive") else fitter)(rng, sizes, keywords)
    shape = (*planes, *sizes)
    if reads * math.prod(planes) > MOST_TAPS_READ or not elements[0] <= math.prod(shape) <= elements[1]:
        return None
    if rng.random() < 0.01 and family != "fractional_max":
        shape = (0, *shape[1:])
    elif planes[0] == 1 and rng.random() < 0.2:
        shape = shape[1:]
    return shape, keywords | added


# Each fitter returns the sizes, the arguments to add, and the taps that the reference reads in one plane.


def fit_adaptive(rng, sizes, keywords):
    def axis(size, wish):
        if wish < 0:
            return size - size % -wish, size // -wish
        return size, wish or rng.randint(1, size + 3)

    sizes, counts = zip(*map(axis, sizes, keywords["output_size"]), strict=True)
    reads = math.prod(size + 2 * count for size, count in zip(sizes, counts, strict=True))
    return sizes, {"output_size": counts}, reads


def fit_fractional(rng, sizes, keywords):
    kernel = keywords["kernel_size"]
    sizes = list(map(max, sizes, kernel))
    counts = tuple(rng.randint(1, size - taps + 1) for size, taps in zip(sizes, kernel, strict=True))
    # The reference takes these planes one at a time, so there can be few.
    return sizes, {"output_size": counts}, max(math.prod(counts + kernel), MOST_TAPS_READ // 40)


def fit_unpooling(rng, sizes, keywords):
    axes = sliding_axes(sizes, keywords)
    unpooled = [(size - 1) * step + (taps - 1) * gap + 1 - 2 * pad for size, taps, step, pad, gap in axes]
    nudges = (rng.randint(1 - step, step - 1) for step in keywords["stride"])
    chosen = tuple(max(1, size + nudge) for size, nudge in zip(unpooled, nudges, strict=True))
    added = {"output_size": chosen} if rng.random() < 0.4 else {}
    return sizes, added, math.prod(unpooled) if min(unpooled) > 0 else math.inf


def fit_sliding(rng, sizes, keywords):
    axes, ceil_mode = sliding_axes(sizes, keywords), rng.random() < 0.3
    reads = math.prod((size + taps) * taps / step for size, taps, step, _, _ in axes)
    try:
        for axis in axes if reads <= MOST_TAPS_READ else ():
            reference.sliding_windows(*axis, ceil_mode)
    except reference.Refused:
        reads = reads if rng.random() < 0.05 else math.inf
    return sizes, {"ceil_mode": ceil_mode}, reads


def sliding_axes(sizes, keywords):
    settings = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1}
    values = (reference.each_axis(keywords.get(name, usual), len(sizes)) for name, usual in settings.items())
    return list(zip(sizes, *values, strict=True))


def vary(rng, call):
    """Adds what costs no compile: views, values, a route through `ops`, a shorter spelling, a fault."""
    keywords, family = dict(call.keywords), call.family
    if family.endswith(("max", "min")) and rng.random() < 0.5:
        keywords["return_indices"] = True
    route = "function"
    if call.rank > 1 and rng.random() < 0.25:
        if family == "max":
            route, keywords = rng.choice(("mask", "int32", "int64")), {"dilation": 1} | keywords
        elif family == "adaptive_max":
            route = rng.choice(("int32", "int64"))
        elif family == "adaptive_avg":
            route = "nothing"
        elif family == "avg" and "dilation" not in keywords:
            route, keywords = "nothing", {"count_include_pad": True, "divisor_override": None} | keywords
        keywords |= {"return_indices": True} if route.startswith("int") else {}
    if (
        route == "function"
        and keywords.get("stride", ()) == keywords.get("kernel_size")
        and rng.random() < 0.5
    ):
        keywords["stride"] = None
    for key, value in keywords.items():
        uniform = isinstance(value, tuple) and isinstance(value[0], int) and len(set(value)) == 1
        if uniform and (family, key) != ("max_un", "output_size") and rng.random() < 0.5:
            keywords[key] = value[0]
    trains = "float" in call.dtype and rng.random() < 0.6
    call = call._replace(
        keywords=keywords,
        view=rng.choice(VIEWS[:2] * 4 + VIEWS),
        fill=rng.choice(FILLS[:4] * 4 + FILLS),
        upstream=rng.choice((*VIEWS[:2] * 3, *VIEWS, "scalar")) if trains else None,
        route=route,
        seed=rng.getrandbits(24),
    )
    if rng.random() < FAULT_SHARE and call.shape[0]:
        names = (
            [name for name in keywords if name in FAULTS]
            + ["dtype", "shape"]
            + ["indices"] * (family == "max_un")
        )
        name = rng.choice(names)
        shapes = call.shape[-call.rank :], (1, 1, 1, 1, *call.shape[-call.rank :]), (*call.shape[:-1], 0)
        # A mean over all of nothing is NaN in PyTorch, which also takes any rank for it.
        if name != "shape" or family != "adaptive_avg":
            fault = name, rng.choice(FAULTS.get(name, shapes))
            if family != "lp" or fault != ("dtype", "uint32"):  # A power makes a float of any integer.
                return call._replace(route="function", fault=fault)
    return call
