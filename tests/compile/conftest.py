import pytest
import torch
from support.rewriting import as_if_large


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def large():
    with as_if_large():
        yield
