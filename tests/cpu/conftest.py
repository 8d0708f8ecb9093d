import pytest
from support.marks import quick_first

from flashpool._cpu.shared import job
from flashpool._jit.instruction_sets import sets_of_host


@pytest.fixture(params=quick_first(1, sets_of_host()), ids=lambda isa: isa.name)
def isa(request, monkeypatch):
    """Each instruction set that this processor has. The quick suite keeps to the widest."""
    monkeypatch.setenv("FLASHPOOL_ISA", request.param.name)
    return request.param


@pytest.fixture
def tuned(monkeypatch):
    """Sends small tensors to the kernels that large ones get."""
    monkeypatch.setattr(job, "SMALL_TENSOR", 0)
