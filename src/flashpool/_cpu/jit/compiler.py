"""From LLVM's text to machine code."""

import ctypes
import functools
import os
import threading

from llvmlite import binding as llvm

from flashpool._cpu.jit.target import Target, Unsupported

# llvmlite serialises its calls with a lock of its own, which a forked child would inherit as held if another
# thread were inside one. So every call is made under this lock, and a fork waits for it.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def start() -> None:
    with lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise Unsupported(f"this process may not map executable memory: {error}") from error


def _machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )


def _optimised(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    """Kernels come vectorised and unrolled, so LLVM only tidies and hoists."""
    module = llvm.parse_assembly(text, context)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
        passes.run(module, builder)
    return module


def assembly(text: str, target: Target) -> str:
    """What `text` compiles to, for any target."""
    start()
    with (
        lock,
        llvm.create_context() as context,
        _machine(target) as machine,
        _optimised(text, machine, context) as module,
    ):
        return str(machine.emit_assembly(module))


class Code:
    """Machine code whose `entry` takes a record of bytes. It stays mapped while this object lives."""

    def __init__(self, text: str, target: Target) -> None:
        start()
        with lock:
            # A context never frees its constants, so each kernel has its own.
            self._context = llvm.create_context()
            machine = _machine(target)
            self._engine = llvm.create_mcjit_compiler(_optimised(text, machine, self._context), machine)
            self._engine.finalize_object()
            address = self._engine.get_function_address("entry")
        # A CFUNCTYPE call releases the GIL.
        self.entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)

    def __del__(self, lock: threading.RLock = lock) -> None:
        # The engine owns the module, which must go before its context.
        with lock:
            vars(self).pop("_engine", None)
            vars(self).pop("_context", None)
