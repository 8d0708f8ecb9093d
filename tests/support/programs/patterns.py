"""What the rules look for, in many spellings, and what only looks like it.

Values are small multiples of a half, so that ties are common and sums exact. Rounding could break a tie one
way in PyTorch and another in flashpool, so no maximum follows a step that rounds tied elements differently.
"""

import random
from typing import NamedTuple

from support.programs.writing import Settings, Writer

EXACT_ACTIVATIONS = (
    "{t}.relu()",
    "F.relu({t})",
    "torch.relu(input={t})",
    "{t}.relu_()",
    "{t}[...].relu_()",
    "F.relu({t}, True)",
    "F.relu(input={t}, inplace=True)",
    "torch.ops.aten.relu.default({t})",
    "F.leaky_relu({t}, 0.5)",
    "F.leaky_relu_({t}, 0.25)",
    "F.leaky_relu({t}, negative_slope=-0.5)",
    "{t}.abs()",
)
ROUNDING_ACTIVATIONS = "{t}.sigmoid()", "torch.tanh({t})", "F.hardsigmoid({t})", "F.silu({t})"
# PyTorch's own gradient of these at a NaN depends on where in a vector the element falls.
FINITE_ACTIVATIONS = (
    "F.relu6({t})",
    "F.hardtanh({t}, inplace=True)",
    "F.elu({t})",
    "F.selu({t})",
    "F.celu({t}, 2.0)",
)


class Program(NamedTuple):
    seed: int
    settings: Settings
    text: str

    def __str__(self):
        return f"{self.text}\n# {self.settings}"


def draw(seed, attempt=0, only_messages=False):
    rng = random.Random(f"{seed} {attempt}")

    def weighted(**weights):
        return rng.choices(list(weights), list(weights.values()))[0]

    pattern = attending if only_messages else rng.choices([block, network, attending], [9, 7, 4])[0]
    if pattern is attending:
        shape, axis = rng.choices([(5, 3), (5, 2, 3), (5, 2, 2), (5, 1), (5, 2, 18)], [4, 4, 1, 1, 1])[0], 0
    elif pattern is network:
        shape, axis = rng.choices([((5, 3), 0), ((5, 2, 3), 0), ((3, 5), 1), ((2, 5, 3), 1)], [7, 1, 1, 1])[0]
    else:
        shape, axis = (
            rng.choices([(2, 2, 9), (2, 2, 5, 4), (2, 2, 3, 4, 3), (1, 2, 4, 4)], [3, 6, 1, 1])[0],
            0,
        )
    context = weighted(grad=15, no_grad=1, inference_mode=1, autocast=3)
    settings = Settings(
        shape,
        axis,
        dtype=weighted(bfloat16=2, float32=1) if context == "autocast" else weighted(float64=9, float32=1),
        values=weighted(ties=7, nan=1.5, infinite=1.5),
        layout=weighted(default=8, channels_last=1.5, transposed=0.5),
        overlap=rng.random() < 0.15,
        varying=weighted(xywp=6, xp=2, p=1, w=0.5, y=0.5),
        context=context,
        precision=weighted(highest=19, medium=1),
        dynamic=rng.random() < 0.015,
        exported=rng.random() < 0.003,
        overwritten=rng.random() < 0.2,
        twice=rng.random() < 0.1,
        has_message=pattern is attending,
        many_edges=rng.random() < 0.6,
    )
    writer = Writer(rng, settings)
    source = writer.step("x * 2") if writer.chance(0.7) else "x"
    for _ in range(500 * writer.chance(0.0003)):
        writer.say(f"{source} += 0")
    return Program(seed, settings, writer.finish(pattern(writer, source)))


# Windows


def block(writer, t):
    """Some of: a convolution, a norm, an activation, a negation, a pad. Then a pool."""
    rank = len(writer.settings.shape) - 2
    if writer.chance(0.2):
        options = writer.pick("", "", ", self.shift", ", bias=self.shift", ", padding='same'", ", stride=2")
        t = writer.step(f"F.conv{rank}d({t}, self.kernel{options})")
    if writer.chance(0.35):
        t = writer.step(norm(writer, t))
    if writer.chance(0.65):
        t = writer.step(activation(writer).format(t=t))
    negation = writer.chance(0.15) and writer.pick(
        "-{t}", "{t}.neg()", "torch.negative(input={t})", "{t}.neg_()"
    )
    if negation:
        t = writer.step(negation.format(t=t))
    is_padded = writer.chance(0.3)
    if is_padded:
        amounts = writer.pick((1, 1) * rank, (1, 1) * rank, (0, 1) * rank, (1, 0), (2, 0), (-1, 1))
        value = writer.pick("", "", ", value=-math.inf", ", value=-math.inf", ", 'constant', 1.0")
        t = writer.step(f"F.pad({t}, {amounts}{value})")
    is_along_axes = not (is_padded or negation) and writer.chance(0.4)
    t = writer.step(along_axes(writer, t, rank) if is_along_axes else pool(writer, t, rank, is_padded))
    return writer.step(negation.format(t=t)) if negation else t


def norm(writer, t):
    training = writer.chance(0.6)
    statistics = "None, None" if training and writer.chance(0.2) else "self.mean, self.variance"
    if writer.chance(writer.mischief):
        writer.say("self.mean.data.add_(0.25)")
    # PyTorch's second derivative is wrong for a norm that has a bias and no weight.
    affine = "weight=self.scale, bias=self.shift" if writer.settings.twice else "bias=self.shift"
    return writer.pick(
        f"F.batch_norm({t}, {statistics}, self.scale, self.shift, {training})",
        f"F.batch_norm({t}, {statistics}, {affine}, training={training}, momentum=0.5, eps=0.1)",
        f"torch.batch_norm({t}, self.scale, self.shift, {statistics}, {training}, 0.1, 1e-5, False)",
    )


def activation(writer):
    options, settings = [*EXACT_ACTIVATIONS], writer.settings
    if settings.dtype == "float64":
        options += [*ROUNDING_ACTIVATIONS, *FINITE_ACTIVATIONS * (settings.values == "ties")]
    return writer.pick(*options)


def along_axes(writer, t, rank):
    axis = writer.pick(1, 2, -1, -1)
    if writer.chance(writer.mischief / 2):
        writer.results.append(f"{(pair := writer.name(f'{t}.max({axis})'))}[1]")
        return f"{pair}[0]"
    return writer.pick(
        f"{t}.max({axis})[0]",
        f"torch.max({t}, dim={axis}, keepdim=True).values",
        f"torch.max(input={t}, axis={axis}, keepdims=True)[0]",
        f"{t}.amax({axis}, True)",
        f"torch.amax({t}, {tuple(range(2, 2 + rank))})",
    )


def pool(writer, t, rank, is_padded):
    window = (
        writer.pick("2", "2", "3, 2") if is_padded else writer.pick("2", "2", "3, 2, 1", "2, ceil_mode=True")
    )
    if writer.chance(writer.mischief / 2):
        pair = writer.name(f"F.max_pool{rank}d({t}, {window}, return_indices=True)")
        writer.results += [f"{pair}[1]"] * writer.chance(0.5)
        return f"{pair}[0]"
    maxima = [
        f"F.max_pool{rank}d({t}, {window})",
        f"F.max_pool{rank}d(input={t}, kernel_size=2)",
        f"torch.max_pool{rank}d({t}, {window})",
        f"torch.ops.aten.max_pool{rank}d({t}, {[2] * rank})",
        # Dynamo takes long to trace this one.
        f"{writer.pick('flashpool', 'F', 'F')}.max_pool{rank}d({t}, {window})",
    ]
    others = [f"F.avg_pool{rank}d({t}, {window})", f"F.avg_pool{rank}d({t}, 2, count_include_pad=False)"]
    if not is_padded:
        others = [others[0], f"F.adaptive_max_pool{rank}d({t}, 2)", f"F.adaptive_avg_pool{rank}d({t}, 1)"]
    return writer.pick(*maxima, *others)


# Segments


def network(writer, t):
    """Layers that gather rows and scatter them, over the same edges or nearly."""
    is_exact, count = True, writer.pick(1, 1, 1, 2, 2, 3)
    picks = gather(writer)
    for number in range(count):
        picks = gather(writer) if writer.chance(0.2) else picks
        if number and writer.chance(0.2):
            if writer.settings.shape[1] == 2:
                t, is_exact = writer.step(norm(writer, t)), False
            writer.say(writer.pick("f.clamp_(max=2)", "f.clamp_(max=2)", "e[0].clamp_(max=3)"))
        reduce = writer.pick("sum", "sum", "mean", "count", *["amax", "amax", "amin"] * is_exact)
        if number < count - 1 and writer.chance(0.15):
            writer.say(f"with {writer.pick('torch.inference_mode()', 'torch.no_grad()')}:")
            writer.indent += 1
            writer.results.append(layer(writer, t, picks, reduce))
            writer.indent -= 1
        else:
            t, is_exact = layer(writer, t, picks, reduce), is_exact and reduce not in ("mean", "count")
    return t


def spread(writer, vector, like):
    """A vector, repeated along every axis of a tensor but that of the rows."""
    axis, rank = writer.settings.axis, len(writer.settings.shape)
    shape = tuple(-1 if each == axis else 1 for each in range(rank))
    subscripts = ", ".join(":" if each == axis else "None" for each in range(rank))
    column = writer.pick(f"{vector}.view{shape}", f"{vector}[{subscripts}]", f"{vector}.reshape({shape})")
    if like is None:
        return column
    repeats = ", ".join("1" if each == axis else f"{like}.size({each})" for each in range(rank))
    return writer.pick(
        f"{column}.expand_as({like})", f"{column}.expand({like}.shape)", f"{column}.repeat({repeats})"
    )


def gather(writer):
    t, axis, rank = "{t}", writer.settings.axis, len(writer.settings.shape)
    sources, before = writer.pick("e[0]", "e[0]", "e[0]", "e[1]", "e.unbind()[0]"), ":, " * axis
    sizes = ", ".join("-1" if each == axis else f"{t}.size({each})" for each in range(rank))
    options = [
        f"{t}[{before}{sources}]",
        f"{t}[{before}{sources} - {t}.size({axis}), ...]",
        f"{t}.index_select({axis - rank}, {sources})",
        f"torch.index_select(input={t}, dim={axis}, index={sources}.int())",
        f"{t}.gather({axis}, {spread(writer, sources, None)}.expand({sizes}))",
    ]
    if (axis, rank) == (0, 2):
        options.append(f"F.embedding({sources}, {t}{writer.pick('', '', ', padding_idx=1')})")
    return writer.pick(*options)


def layer(writer, t, picks, reduce):
    rows = writer.step(picks.format(t=t))
    if writer.chance(0.25):
        weights = writer.name(spread(writer, "w", rows if writer.chance(0.2) else None))
        writer.tensors += [weights] * writer.chance(0.5)
        rows = writer.step(
            writer.pick(
                f"{rows} * {weights}", f"torch.mul({weights}, other={rows})", f"{rows}.mul_({weights})"
            )
        )
    elif writer.chance(0.1):
        rows = writer.step(writer.pick(f"{rows} * {rows}", f"{rows} + 1"))
    return scatter(writer, t, rows, reduce)


def scatter(writer, t, rows, reduce):
    axis, rank = writer.settings.axis, len(writer.settings.shape)
    sizes = ", ".join(f"{t if each == axis else rows}.size({each})" for each in range(rank))
    zeros = (
        f"torch.zeros_like({t})",
        f"{rows}.new_zeros({sizes})",
        f"torch.zeros({t}.shape, dtype={rows}.dtype)",
    )
    if writer.chance(0.75):
        base = writer.step(writer.pick(*zeros))
    else:
        base = writer.pick(t, "y", rows, writer.step(writer.pick(f"{t} + 1", f"{t}.mT.contiguous().mT")))
    targets, in_place = writer.name("e[1]"), writer.pick("", "_")
    if reduce in ("sum", "count"):
        call = writer.pick(
            f"{base}.index_add{in_place}({axis}, {targets}, {rows})",
            f"torch.index_add({base}, dim={axis - rank}, index={targets}, source={rows}"
            f", alpha={writer.pick(1, 1, 2)})",
            f"{base}.scatter_add{in_place}({axis}, {spread(writer, targets, rows)}, {rows})",
            f"{base}.scatter_add{in_place}({axis}, src={rows}, index={spread(writer, targets, rows)})",
        )
    else:
        option = writer.pick("", ", include_self=False", ", include_self=False")
        index = spread(writer, targets, rows)
        call = f"{base}.scatter_reduce{in_place}({axis}, {index}, {rows}, '{reduce}'{option})"
    total = writer.step(call)
    return over_count(writer, total, targets) if reduce == "count" else total


def over_count(writer, total, targets):
    counted = "e[0]" if writer.chance(writer.mischief) else writer.pick(targets, "e[1]")
    zeros = writer.name(f"{total}.new_zeros({total}.size({writer.settings.axis}))")
    counts = writer.name(f"{zeros}.scatter_add_(0, {counted}, {total}.new_ones(e.size(1)))")
    if writer.chance(writer.mischief):
        writer.say(writer.pick(f"{zeros}[0] += 1", f"{counts}.mul_(2)"))
    writer.results += [counts] * writer.chance(writer.mischief / 2)
    bound = writer.pick("clamp(min=1)", "clamp(1)", "clamp_(min=1)", "clamp_min(1)", "clamp(min=2)")
    bounded = writer.name(f"{counts}.{bound}")
    divisor = spread(writer, bounded, total if writer.chance(0.5) else None)
    return writer.step(
        writer.pick(
            f"{total} / {divisor}", f"{total}.div_({divisor})", f"torch.true_divide({total}, {divisor})"
        )
    )


# Messages

# In these, {a} and {b} have a row for each edge, and {w} a number. The results have the shape of {a}.
EXACT_TERMS = (
    "{a} + {b}",
    "{a} * {b}",
    "torch.sub({a}, {b}, alpha=2)",
    "{a}.add_({b})",
    "{a}.mul_({w})",
    "1 - {a} * {w}",
    "-{a} / 2",
    "{a}.square()",
    "torch.addcmul({a}, {b}, {w}, value=0.5)",
    "{a} * self.scale[0]",
    "{a} + y[0]",
    "{a} * y[:1]",
    "{a} * {a}.size(0)",
    "{a} + e[0].view_as({w})",
    "{a} * ({w} > 0)",
    "{a} * {b}.detach()",
    "{a} * {b}.sum(-1, keepdim=True)",
    "{a} - {b}.sum(1).unsqueeze(1)",
    "{a} + {b}[..., -1:]",
    "{a} * {b}[..., 0].unsqueeze(-1).expand_as({a})",
    "{a} * {b}.transpose(1, -1)[:, 0].view(*{a}.shape[:-1], 1)",
    "torch.cat([{a}[..., 1:], {b}[..., :1]], -1)",
    "{a} * torch.cat([{b}, {a}], 1).chunk(2, 1)[0]",
    "{a} @ y.new_ones({a}.size(-1), {a}.size(-1))",
    "F.dropout({a}, 0.5)",
    "{a} * F.dropout({b}.sum(-1), 0.75)[..., None]",
)
# These turn on a comparison, so only what is exact may come before them.
KINKED_TERMS = (
    "({a} + {b}).relu()",
    "{a}.relu_()",
    "F.leaky_relu({a}, 0.25)",
    "{a}.abs()",
    "torch.maximum({a}, {b})",
    "torch.min({a}, {w})",
    "torch.where({a} > {b}, {a}, 0.5)",
    "{a}.masked_fill({w} <= 0, 2)",
    "{a}.clamp(min=0)",
    "{a}.clamp(-1, 0.5)",
)
ROUNDING_TERMS = (
    "{a}.sigmoid() * {b}",
    "{a}.tanh()",
    "F.silu({a})",
    "(-{a}.square()).exp()",
    "({a}.square() + 1).log()",
    "{a} / ({b} ** 2 + 1).sqrt()",
    "{a} * ({b} * {b} + 2).rsqrt()",
    "{a} - {b}.mean(-1, True)",
)
# PyTorch's own gradients of these at a NaN are accidents of its formulas.
FINITE_TERMS = (
    "F.elu({a})",
    "F.softplus({a})",
    "{a} * ({b} + 0.3).norm(dim=-1, keepdim=True)",
    "F.relu6({a})",
    "F.gelu({a})",
)


def attending(writer, t):
    """A layer with any arithmetic between its gathers and its scatter, and perhaps a softmax."""
    settings, is_exact = writer.settings, True
    ends = [gather(writer).format(t=t), writer.pick("y[e[1]]", f"{t}.index_select(0, e[1])", "y[f]")]
    made = [writer.step(each) for each in ends[: writer.pick(1, 2, 2)]]
    weights = writer.name(spread(writer, "w", None))
    for _ in range(writer.pick(1, 2, 2, 3, 4)):
        rounding = ROUNDING_TERMS + FINITE_TERMS * (is_exact and settings.values == "ties")
        term = writer.pick(*EXACT_TERMS, *KINKED_TERMS * is_exact, *rounding)
        made.append(writer.step(term.format(a=made[-1], b=writer.pick(*made), w=weights)))
        # 16 bits hold few products exactly.
        is_exact = is_exact and term not in rounding and settings.dtype != "bfloat16"
    rows = made[-1]
    if writer.chance(0.15):
        rows, is_exact = writer.step(f"{rows} * {spread(writer, by_degrees(writer, t), None)}"), False
    if writer.chance(0.4):
        rows, is_exact = writer.step(f"{softmax(writer, t, rows)} * {writer.pick(*made)}"), False
    if writer.chance(0.1):
        return rows
    return scatter(writer, t, rows, writer.pick("sum", "sum", "mean", "count", *["amax", "amin"] * is_exact))


def softmax(writer, t, rows):
    """Over each node's edges, as PyG spells it, or nearly."""
    scores = writer.step(writer.pick(f"{rows}.mean(-1, keepdim=True)", f"{rows}[..., :1]", f"{rows} / 4"))
    zeros = f"{scores}.new_zeros({t}.size(0), *{scores}.shape[1:])"

    def ends():
        return writer.pick("e[0]", "f") if writer.chance(writer.mischief) else "e[1]"

    index, given = (
        spread(writer, ends(), scores),
        writer.pick(*[f"{scores}.detach()"] * 3, f"{scores}.detach() + 1"),
    )
    largest = writer.step(f"{zeros}.scatter_reduce_(0, {index}, {given}, 'amax', include_self=False)")
    powers = writer.step(f"({scores} - {largest}.index_select(0, {ends()})).exp()")
    total = writer.step(f"{zeros}.index_add_(0, {ends()}, {powers}) + {writer.pick(1e-16, 1)}")
    return writer.step(f"{powers} / {total}[{ends()}]")


def by_degrees(writer, t):
    """A weight for each edge, from a number for each of its ends, as in a graph convolution."""
    given, reduce = writer.pick("w", "w", "torch.ones_like(w)"), writer.pick("sum", "sum", "mean", "amax")
    zeros = f"w.new_zeros({t}.size(0))"
    degrees = writer.name(f"{zeros}.scatter_reduce_(0, e[1], {given}, '{reduce}', include_self=False)")
    scales = writer.name(f"({degrees}.square() + 1).pow_(-0.5)")
    if writer.chance(0.3):
        writer.say(f"{scales}.masked_fill_({scales} == 1, 0)")
    writer.results += [degrees] * writer.chance(writer.mischief)
    return writer.name(f"{scales}[e[0]] * w * {scales}[{writer.pick('e[1]', 'f')}]")
