import pytest

from flashpool._backends.cpu.jit.instruction_sets import sets_of_host
from flashpool._backends.cpu.shared import job

WIDEST, *NARROWER = sets_of_host()


@pytest.fixture(
    params=[WIDEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in NARROWER)],
    ids=lambda isa: isa.name,
)
def isa(request, monkeypatch):
    """Each instruction set that this processor has. The quick suite keeps to the widest."""
    monkeypatch.setenv("FLASHPOOL_ISA", request.param.name)
    return request.param


@pytest.fixture
def tuned(monkeypatch):
    """Sends small tensors to the kernels that large ones get."""
    monkeypatch.setattr(job, "SMALL_TENSOR", 0)
