import pytest

from flashpool._cpu import job
from flashpool._cpu.jit.target import host_targets


@pytest.fixture(params=host_targets(), ids=lambda target: target.name)
def target(request, monkeypatch):
    """Each instruction set that this processor has."""
    monkeypatch.setenv("FLASHPOOL_ISA", request.param.name)
    return request.param


@pytest.fixture
def tuned(monkeypatch):
    """Sends small tensors to the kernels that large ones get."""
    monkeypatch.setattr(job, "SMALL_TENSOR", 0)
