"""The instruction sets that code is generated for, and which of them this processor has."""

import functools
from typing import NamedTuple

from llvmlite import binding as llvm

from flashpool._core.contract import Declined
from flashpool._core.dtypes import DType
from flashpool._jit.compile_thread import on_compile_thread


class InstructionSet(NamedTuple):
    name: str
    triple: str
    cpu: str
    vector_bytes: int
    registers: int
    features: str = ""

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_masks(self) -> bool:
        """Whether loads and stores of every lane size take a mask at no cost."""
        return self.name == "avx512"

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.name != "baseline"

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


class Unsupported(Declined):
    """Generated code cannot run in this process."""


_LEVEL_2 = {"cx16", "popcnt", "sahf", "sse4.1", "sse4.2", "ssse3"}
_LEVEL_3 = _LEVEL_2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_LEVEL_4 = _LEVEL_3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}


def sets_for(triple: str, features: set[str]) -> list[InstructionSet]:
    """What a processor with these features can run, widest first."""
    if triple.startswith(("aarch64", "arm64")):
        return [InstructionSet("baseline", triple, "generic", 16, 32, "+neon")]
    if not triple.startswith("x86_64"):
        raise Unsupported(f"kernels are generated for x86-64 and aarch64, not for {triple}")
    byte_shuffles = "+avx512vbmi" if "avx512vbmi" in features else ""
    levels = [
        (_LEVEL_4, InstructionSet("avx512", triple, "x86-64-v4", 64, 32, byte_shuffles)),
        (_LEVEL_3, InstructionSet("avx2", triple, "x86-64-v3", 32, 16)),
        (
            set(),
            InstructionSet("baseline", triple, "x86-64-v2" if features >= _LEVEL_2 else "x86-64", 16, 16),
        ),
    ]
    return [isa for needed, isa in levels if needed <= features]


@functools.cache
@on_compile_thread
def sets_of_host() -> list[InstructionSet]:
    triple = llvm.get_process_triple()
    if not triple.startswith("x86_64"):
        return sets_for(triple, set())
    return sets_for(triple, {name for name, present in llvm.get_host_cpu_features().items() if present})
