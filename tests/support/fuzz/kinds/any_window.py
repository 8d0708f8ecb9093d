"""`pool` with all its arguments, on arrays as people hold them. `support.any_window` draws and checks."""

from typing import NamedTuple

from support import any_window

WHOLE = ("uint8", "int16", "uint32", "int64", "uint64", "bool")
FAMILIES = {"any_window": WHOLE, "any_rank": WHOLE}
REDUCTIONS = {"any_window": any_window.ASSOCIATIVE, "any_rank": any_window.RANKS}


class Call(NamedTuple):
    family: str
    dtype: str
    seed: int

    def check(self):
        dtype = "float32" if self.dtype == "bfloat16" else self.dtype  # which NumPy lacks
        drawn = any_window.draw(self.seed, REDUCTIONS[self.family], [dtype])
        any_window.check(*drawn)
        if dtype == "float64":
            any_window.check_gradient(*drawn)
        return True


def block(rng, family, dtype, count):
    return [Call(family, dtype, rng.getrandbits(24)) for _ in range(count)]
