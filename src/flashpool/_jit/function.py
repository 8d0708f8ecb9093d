"""The text of the LLVM function that is being written. Values and control flow append to the current one.

It is text, and not `llvmlite.ir` objects, since few instructions are needed and text shortens the first call.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from flashpool._jit.instruction_sets import InstructionSet

LARGEST_STACK_ARRAY = 2048
"""In bytes. A kernel runs on its caller's stack, which may be as small as 64 KB."""

VEIL = "@veiled."
"""Stands for `@llvm.` in an intrinsic's name until the kernel has been optimised."""


class KernelText:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.declarations: set[str] = set()
        self.annex = "null"  # a pointer to scratch memory for the arrays that are too large for the stack
        self.annex_bytes = 0
        self._stack: list[str] = []
        self._body: list[str] = []
        self._numbers = itertools.count()

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def compute(self, instruction: str) -> str:
        """Appends an instruction and returns the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return name

    def reserve(self, type_name: str) -> str:
        """Stack space. It goes in the entry block, where LLVM can turn it into registers."""
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {type_name}, align {self.isa.vector_bytes}")
        return name

    def reserve_array(self, type_name: str, size: int) -> str:
        """Memory of `size` bytes that this thread has to itself."""
        if size <= LARGEST_STACK_ARRAY:
            return self.reserve(type_name)
        start = self.annex_bytes
        self.annex_bytes += -(-size // self.isa.vector_bytes) * self.isa.vector_bytes
        return self.compute(f"getelementptr i8, ptr {self.annex}, i64 {start}")

    @property
    def text(self) -> str:
        return "\n".join(self._stack + self._body)


_current: ContextVar[KernelText] = ContextVar("function")
current = _current.get


@contextmanager
def writing(isa: InstructionSet) -> Iterator[KernelText]:
    token = _current.set(KernelText(isa))
    try:
        yield current()
    finally:
        _current.reset(token)
