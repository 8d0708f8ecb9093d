import warnings

import pytest
import torch

import flashpool


@pytest.fixture(autouse=True)
def own_kernels_only():
    """A call that falls back is an error here, unless its test asks for the warning."""
    torch.manual_seed(0)
    flashpool._engine.dispatch._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", flashpool.FallbackWarning)
        yield


@pytest.fixture(params=["cpu", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", request.param)
    return request.param
