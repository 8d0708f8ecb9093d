"""Divides a run into blocks, each of one family, dtype and instruction set, so that calls share kernels."""

import importlib
import itertools
import math
import os
import pkgutil
import random
from typing import NamedTuple
from unittest import mock

import torch

from support.fuzz import kinds

FLOATS = ("float32", "float64", "float16", "bfloat16")
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")
KINDS = {
    module.name: importlib.import_module(f"{kinds.__name__}.{module.name}")
    for module in pkgutil.iter_modules(kinds.__path__)
}
FAMILIES = [(kind, family) for kind, module in KINDS.items() for family in module.FAMILIES]


class Case(NamedTuple):
    """A call, and the processor that it meets."""

    kind: str
    call: tuple
    isa: str = "avx512"
    threads: int = 1

    def check(self):
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with mock.patch.dict(os.environ, FLASHPOOL_ISA=self.isa):
                return self.call.check()
        finally:
            torch.set_num_threads(threads)

    def __str__(self):
        """The text that `parse` takes."""
        defaults = self.call._field_defaults
        fields = (
            f"{name}={value!r}"
            for name, value in self.call._asdict().items()
            if name not in defaults or repr(value) != repr(defaults[name])
        )
        return f"{self.kind}.Call({', '.join(fields)}), {self.isa!r}, {self.threads}".replace("'", '"')

    @classmethod
    def parse(cls, text):
        call, *processor = eval(f"{text},", {**KINDS, "inf": math.inf, "nan": math.nan})
        return cls(text.partition(".")[0].strip(), call, *processor)


def combinations(seed, families=FAMILIES):
    """Every family in each dtype and instruction set. They take turns, floats first, for short runs' sake."""
    rng = random.Random(seed)

    def shuffled(family, dtypes):
        triples = list(itertools.product([family], dtypes, INSTRUCTION_SETS))
        return rng.sample(triples, len(triples))

    queues = [
        shuffled((kind, name), FLOATS) + shuffled((kind, name), KINDS[kind].FAMILIES[name])
        for kind, name in families
    ]
    return [triple for turn in itertools.zip_longest(*queues) for triple in turn if triple]


def block(seed, combination, count):
    (kind, family), dtype, isa = combination
    rng = random.Random(f"{seed} {combination}")
    threads = rng.randint(1, 3)
    return [Case(kind, call, isa, threads) for call in KINDS[kind].block(rng, family, dtype, count)]
