"""From LLVM's text to machine code. llvmlite is used only on the compile thread, which nothing interrupts."""

import ctypes
import functools
import pkgutil
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import llvmlite
from llvmlite import binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from flashpool._jit import disk_cache
from flashpool._jit.compile_thread import locks, on_compile_thread
from flashpool._jit.function import VEIL
from flashpool._jit.instruction_sets import InstructionSet, Unsupported

# Another user of llvmlite, such as Numba, may be holding its lock when the process forks.
with suppress(AttributeError):
    locks.append(llvm.ffi.lib._lock)


def _own_source() -> bytes | None:
    """The files that decide what code a kernel's text becomes. A frozen program may have none."""
    try:
        files = ("compiler.py", "instruction_sets.py")
        return b"".join(pkgutil.get_data(__package__, name) or b"" for name in files)
    except OSError:
        return None


# It is read now, since the files may be replaced while this code still runs.
_SOURCE = _own_source()


@functools.cache
@on_compile_thread
def start() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Unsupported(f"this process may not map executable memory: {error}") from error


def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    # LLVM's loader for Windows aborts on some of the small model's references to constants.
    relocation, model = ("default", "large") if isa.is_windows else ("pic", "small")
    architecture = llvm.Target.from_triple(isa.triple)
    return architecture.create_target_machine(isa.cpu, isa.features, 2, relocation, model, jit=True)


_compiling_machine = functools.cache(_machine)
"""A machine that has compiled something holds megabytes, so all kernels for an instruction set share one."""


@contextmanager
def _optimised(text: str, isa: InstructionSet) -> Iterator[llvm.ModuleRef]:
    """Kernels come vectorised and unrolled, so LLVM only tidies and hoists."""
    # A context never frees its constants, so each kernel has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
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
                with suppress(AttributeError):
                    NewPassManager._dispose(passes)
                    passes.detach()
        if VEIL not in text:
            yield module
            return
        # LLVM declares an intrinsic by itself.
        undeclared = re.sub(f"^declare .*{VEIL}.*$", "", str(module), flags=re.MULTILINE)
        with llvm.parse_assembly(undeclared.replace(VEIL, "@llvm."), context) as unveiled:
            yield unveiled


@on_compile_thread
def assembly(text: str, isa: InstructionSet) -> str:
    """What `text` compiles to, for any instruction set."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with _optimised(text, isa) as module:
        return str(_compiling_machine(isa).emit_assembly(module))


def _object_file(text: str, isa: InstructionSet) -> bytes:
    def compile_it() -> bytes:
        with _optimised(text, isa) as module:
            return _compiling_machine(isa).emit_object(module)

    if not _SOURCE:
        return compile_it()
    # Code is generated for the instruction set's features, never for others that this processor has.
    key = (_SOURCE, llvmlite.__version__, llvm.llvm_version_info, tuple(isa), text)
    return disk_cache.fetch(repr(key), compile_it)


_engines: dict[weakref.ref["Code"], llvm.ExecutionEngine] = {}
"""What keeps each `Code` mapped. If it held its engine, the destructor would run on the caller's thread."""


class Code:
    """Machine code that stays mapped while this object lives. `threads.ENTRY` describes its `entry`."""

    @on_compile_thread
    def __init__(self, text: str, isa: InstructionSet) -> None:
        start()
        for dead in [owner for owner in _engines if owner() is None]:
            _engines.pop(dead).close()
        compiled = _object_file(text, isa)
        # An engine owns the module and the machine that it is made with. This one only links, with
        # llvmlite's memory manager, which keeps constants near their code as the small code model needs.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa), use_lmm=True)
        _engines[weakref.ref(self)] = engine
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        address = engine.get_function_address("entry")
        if not address:
            raise Unsupported("LLVM compiled a kernel, but could not load it")
        # A call through CFUNCTYPE releases the GIL.
        self.entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)
