"""A program's text, and the near misses that may come between any two of its lines."""

import random
from typing import NamedTuple

# In these, {t} is a tensor of floats.
SAME_VALUES = (
    "{t}[:, :]",
    "{t}[...]",
    "{t}.view_as({t})",
    "{t}.reshape({t}.shape)",
    "{t}.contiguous()",
    "{t}.clone()",
    "{t}.to({t}.dtype)",
    "{t}.detach()",
    "{t}.transpose(0, -1).contiguous().transpose(0, -1)",
    "{t}.movedim(1, -1).contiguous().movedim(-1, 1)",
    "F.dropout({t}, 0.5, False)",
    "F.dropout(input={t}, p=0.0, inplace=True)",
)
WRITES = (
    "{t} += 1",
    "{t}.mul_(-2)",
    "{t}[0] = 1",
    "{t}[..., 1:].neg_()",
    "{t}.data.sub_(1)",
    "{t}.detach().flatten(0, 0).zero_()",
    "F.relu(input={t}, inplace=True)",
    "torch.neg({t}.detach(), out={t}.detach())",
    "torch.ops.aten.add_.Scalar({t}, 1)",
    "torch._foreach_add_([{t}], 1)",
)
READS = (
    "{t}",
    "{t}",
    "{t} + 1",
    "{t}[0]",
    "{t}.new_ones({t}.shape[:2])",
    "torch.ones_like({t})",
    "{t} + augmented_product({t})",
)
CONTEXTS = (
    "torch.no_grad()",
    "torch.inference_mode()",
    "torch.enable_grad()",
    'torch.autocast("cpu", enabled=False)',
)

PREAMBLE = """\
def augmented_product(a):
    a @= a.new_ones(a.size(-1), a.size(-1))
    return a
"""


class Settings(NamedTuple):
    """How a program is called."""

    shape: tuple[int, ...]  # of the inputs `x` and `y`
    axis: int  # along which the edges `e` pick
    dtype: str
    values: str  # "ties", "nan" or "infinite"
    layout: str
    overlap: bool  # `y` is a view of `x`, and `f` one of `e`
    varying: str  # the letters of the inputs that need gradients, with "p" for the parameters
    context: str
    precision: str  # of products of float32
    dynamic: bool
    exported: bool
    overwritten: bool  # the caller writes to the inputs and results before backward
    twice: bool  # the gradients are differentiated again
    has_message: bool
    many_edges: bool  # the back end takes the graph for a large one


class Writer:
    """Writes the body of `forward(self, x, y, e, f, w)`."""

    def __init__(self, rng: random.Random, settings: Settings):
        self.rng, self.settings = rng, settings
        self.lines, self.results = [], []
        self.tensors = ["x", "y"]
        self.indent = 1
        # Most programs are nearly a pattern, so that rules fire.
        self.mischief = rng.choice([0, 0.08, 0.15, 0.3])

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def say(self, line, context=None):
        margin = "    " * self.indent
        self.lines += [f"{margin}with {context}:", f"{margin}    {line}"] if context else [margin + line]

    def name(self, expression, context=None):
        name = f"t{len(self.lines)}"
        self.say(f"{name} = {expression}", context)
        return name

    def step(self, expression):
        """A step of a pattern that makes a tensor of floats. Returns a name for its values."""
        name = self.name(expression, self.pick(*CONTEXTS) if self.chance(self.mischief / 6) else None)
        self.tensors.append(name)
        self.disturb()
        if self.chance(self.mischief):
            name = self.name(self.pick(*SAME_VALUES).format(t=name))
            self.tensors.append(name)
        return name

    def recent(self):
        return self.pick(*self.tensors[-3:] if self.chance(0.6) else self.tensors)

    def disturb(self):
        if self.chance(self.mischief / 2):
            self.tensors.append(self.name(self.pick(*SAME_VALUES).format(t=self.recent())))
        if self.chance(self.mischief / 2):
            self.write()
        if self.chance(self.mischief / 2):
            self.results.append(self.name(self.pick(*READS).format(t=self.recent())))
        if self.chance(self.mischief / 10) and self.indent == 1 and not self.settings.exported:
            self.say("torch._dynamo.graph_break()")

    def write(self):
        self.say(self.pick(*WRITES).format(t=self.recent()), "torch.no_grad()" if self.chance(0.2) else None)

    def finish(self, result):
        self.results.insert(0, result)
        if self.chance(1.5 * self.mischief):
            self.write()
        if self.chance(2 * self.mischief):
            self.results.append(self.name(self.pick(*READS).format(t=self.pick(*self.tensors))))
        if self.chance(0.15):  # as the hook of Grad-CAM does
            self.results.append(self.pick(*self.tensors[-3:]))
        self.say(f"return {', '.join(self.results)},")
        return "\n".join(["def forward(self, x, y, e, f, w):", *self.lines])
