"""What a kernel has to say besides its results, as bits of one number.

The processor itself notes when arithmetic on finite numbers overflows, in a flag that stays set. Reading that
after each piece of work costs a kernel nothing for each element, and NaN or infinite inputs do not set it.
"""

from flashpool._jit.instruction_sets import InstructionSet

REPORTED = 1
"""The condition that the kernel's generator returned has held."""
OVERFLOWED = 2
"""A float has overflowed, though perhaps only in a spare lane."""

_X86_FLAGS = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal i64 @read_flags() nounwind alwaysinline {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %narrow = load i32, ptr %slot
  %flags = zext i32 %narrow to i64
  ret i64 %flags
}

define internal void @write_flags(i64 %flags) nounwind alwaysinline {
  %slot = alloca i32
  %narrow = trunc i64 %flags to i32
  store i32 %narrow, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}
"""

_ARM_FLAGS = """
declare i64 @llvm.aarch64.get.fpsr()
declare void @llvm.aarch64.set.fpsr(i64)

define internal i64 @read_flags() nounwind alwaysinline {
  %flags = call i64 @llvm.aarch64.get.fpsr()
  ret i64 %flags
}

define internal void @write_flags(i64 %flags) nounwind alwaysinline {
  call void @llvm.aarch64.set.fpsr(i64 %flags)
  ret void
}
"""

# Writing the flags is slow, so it happens only where the bit is set, before the work or after it.
_WATCH = """
define internal void @watch(i64 %piece, i64 %worker, ptr %frame) nounwind {{
start:
  %before = call i64 @read_flags()
  %old = and i64 %before, {bit}
  %was_set = icmp ne i64 %old, 0
  br i1 %was_set, label %clear, label %run
clear:
  %cleared = xor i64 %before, {bit}
  call void @write_flags(i64 %cleared)
  br label %run
run:
  call void @work(i64 %piece, i64 %worker, ptr %frame)
  %after = call i64 @read_flags()
  %new = and i64 %after, {bit}
  %is_set = icmp ne i64 %new, 0
  br i1 %is_set, label %note, label %compare
note:
  %outcome = getelementptr i64, ptr %frame, i64 1
  %earlier = atomicrmw or ptr %outcome, i64 {overflowed} monotonic
  br label %compare
compare:
  %changed = icmp ne i64 %old, %new
  br i1 %changed, label %restore, label %done
restore:
  call void @write_flags(i64 %before)
  br label %done
done:
  ret void
}}
"""


def watch(isa: InstructionSet) -> str:
    """The text of `@watch`, which calls `@work` and leaves the thread's overflow flag as it found it."""
    flags, bit = (_ARM_FLAGS, 1 << 2) if isa.is_arm else (_X86_FLAGS, 1 << 3)
    return flags + _WATCH.format(bit=bit, overflowed=OVERFLOWED)
