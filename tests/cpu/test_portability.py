"""Every kernel compiles to vector code for the architecture that this machine is not."""

import re

import pytest
from support.catalogue import CATALOGUE

from flashpool._jit import compiler, instruction_sets, launch

if instruction_sets.sets_of_host()[0].is_arm:
    FOREIGN = instruction_sets.sets_for("x86_64-unknown-linux-gnu", instruction_sets._LEVEL_4)
else:
    FOREIGN = instruction_sets.sets_for("aarch64-unknown-linux-gnu", set())

VECTOR_INSTRUCTION = re.compile(
    r"\bv\d+\.(16b|8h|4s|2d)\b|\b(ld|st)u?[rp]\s+q\d|%[yz]mm|\t(p\w+|\w+p[sd]|movdq\w)\t.*%xmm"
)
BRANCH = re.compile(r"\t(?:j\w+|b|b\.\w+|cbn?z|tbn?z)\t.*?(\.LBB\w+)$")


def innermost_loops(assembly):
    lines = assembly.splitlines()
    labels = {line.partition(":")[0]: number for number, line in enumerate(lines) if line.startswith(".LBB")}
    jumps = [(labels[found[1]], number) for number, line in enumerate(lines) if (found := BRANCH.match(line))]
    loops = [(start, end) for start, end in jumps if start < end]
    inner = [loop for loop in loops if not any(loop[0] < start and end < loop[1] for start, end in loops)]
    return ["\n".join(lines[start:end]) for start, end in inner]


@pytest.mark.slow
@pytest.mark.parametrize("foreign", FOREIGN, ids=lambda foreign: foreign.name)
@pytest.mark.parametrize("entry", CATALOGUE, ids=str)
def test_inner_loop_is_vector_code(entry, foreign, tuned):
    steps = entry.steps(foreign)
    assert "+".join(step.strategy for step in steps) == entry.kernel
    for step in steps:
        assembly = compiler.assembly(launch.text_of(step.launch, foreign), foreign)
        if step.strategy not in entry.scalar_steps:
            assert any(VECTOR_INSTRUCTION.search(loop) for loop in innermost_loops(assembly))
        # Generated code is linked against nothing.
        named = set(
            re.findall(r"\t(?:bl|callq?)\t([\w.]+)|#?:abs_g0\w*:(\w+)|movabsq\t\$([A-Za-z_]\w+)", assembly)
        )
        assert {name for names in named for name in names} <= {"", "work", "watch", "share", "copy_near"}


def test_processors_get_the_sets_that_they_have():
    def names(features):
        return [each.name for each in instruction_sets.sets_for("x86_64-unknown-linux-gnu", features)]

    assert names(instruction_sets._LEVEL_4) == ["avx512", "avx2", "baseline"]
    assert names(instruction_sets._LEVEL_4 - {"avx512bw"}) == ["avx2", "baseline"]
    assert names(instruction_sets._LEVEL_3 - {"f16c"}) == ["baseline"]
    with pytest.raises(instruction_sets.Unsupported, match="riscv64"):
        instruction_sets.sets_for("riscv64-unknown-linux-gnu", set())
