"""From LLVM's text to machine code."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from flashpool._cpu.jit.instruction_sets import InstructionSet, Unsupported

# llvmlite serialises its calls, destructors included, with this re-entrant lock. A fork waits for it, since a
# child would inherit it as held by a thread that the child does not have.
lock = llvm.ffi.lib._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.__enter__, after_in_parent=lock.__exit__, after_in_child=lock.__exit__)


@functools.cache
def start() -> None:
    with lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise Unsupported(f"this process may not map executable memory: {error}") from error


def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    architecture = llvm.Target.from_triple(isa.triple)
    return architecture.create_target_machine(isa.cpu, isa.features, 2, "pic", "small", jit=True)


_compiling_machine = functools.cache(_machine)
"""A machine that has compiled something holds megabytes, so all kernels for an instruction set share one."""


@contextmanager
def _optimised(text: str, isa: InstructionSet) -> Iterator[llvm.ModuleRef]:
    """Kernels come vectorised and unrolled, so LLVM only tidies and hoists."""
    start()
    # A context never frees its constants, so each kernel has its own.
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _compiling_machine(isa)
        module.data_layout = str(machine.target_data)
        module.verify()
        with llvm.create_pipeline_tuning_options(speed_level=1) as options:
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = options.loop_interleaving = False
            with llvm.create_pass_builder(machine, options) as builder:
                passes = builder.getModulePassManager()
                passes.run(module, builder)
                # This class's own `close` frees nothing, which would leak 100 KB for each kernel.
                NewPassManager._dispose(passes)
                passes.detach()
        yield module


def assembly(text: str, isa: InstructionSet) -> str:
    """What `text` compiles to, for any instruction set."""
    with _optimised(text, isa) as module:
        return str(_compiling_machine(isa).emit_assembly(module))


class Code:
    """Machine code whose `entry` takes a record of bytes. It stays mapped while this object lives."""

    def __init__(self, text: str, isa: InstructionSet) -> None:
        with _optimised(text, isa) as module:
            compiled = llvm.ObjectFileRef.from_data(_compiling_machine(isa).emit_object(module))
            # An engine owns the module and the machine that it is made with. This one only links, with
            # llvmlite's memory manager, which keeps constants near their code as the small code model needs.
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa), use_lmm=True)
            self._engine.add_object_file(compiled)
            self._engine.finalize_object()
            address = self._engine.get_function_address("entry")
        # A call through CFUNCTYPE releases the GIL.
        self.entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)
