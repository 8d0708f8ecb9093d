"""If a later PyTorch lacks a private name, only the feature that needs it is lost."""

import os
import shutil
import sys
import warnings
from functools import reduce
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.isolation import isolated
from torch.utils.checkpoint import checkpoint

REPLACEABLE = [
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "_C._dynamo.guards._empty_strided_cpu",
    "_C._profiler._RecordFunctionFast",
    "_C._data_address",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_jit_internal.boolean_dispatched",
]
OF_ONE_FEATURE = [
    "utils._python_dispatch.TorchDispatchMode",
    "utils._pytree.tree_leaves",
    "utils._pytree.tree_map_only",
    "_C._set_tracing_state",
    "autograd.Function._compiled_autograd_key",
]
OF_KERNELS = [
    "_C._dispatch_keys",
    "_C._dispatch_tls_local_include_set",
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    "_C.DispatchKeySet",
    "_C.DispatchKey",
    "_C._is_fwd_grad_enabled",
    "_C._AutoDispatchBelowAutograd",
    "_C._after_autograd_keyset",
    "_functorch.utils.enable_single_level_autograd_function",
    "autograd.forward_ad._set_fwd_grad_enabled",
    "autograd.function._SingleLevelFunction",
]


def import_without(paths):
    """PyTorch's own code still uses these names, so they are gone only while flashpool looks them up."""
    real_reduce = reduce

    def look_up(function, names, *start):
        if function is getattr and ".".join(names) in paths:
            asked.add(".".join(names))
            raise AttributeError(names[-1])
        return real_reduce(function, names, *start)

    asked = set()
    with mock.patch("functools.reduce", look_up):
        import flashpool
    assert asked == set(paths)
    return flashpool


def assert_pools_right(flashpool, backend):
    input, boxes = torch.randn(2, 8, 40, 40, requires_grad=True), torch.tensor([[0.0, 0, 0, 39, 39]])

    def step(pool):
        values = pool(input)
        return values, torch.autograd.grad(values.square().sum(), input)

    expected = step(lambda x: F.max_pool2d(x, 2))
    for pool in (
        flashpool.convert(torch.nn.MaxPool2d(2)),
        lambda x: flashpool.pool(x, "max", (2, 2)),
        lambda x: flashpool.segment_pool(flashpool.max_pool2d(x, 2), torch.arange(2), "sum"),
    ):
        torch.testing.assert_close(step(pool), expected)
        assert flashpool.explain(pool, input).backend == backend
    torch.testing.assert_close(flashpool.roi_pool(input, boxes, 20), expected[0][:1])
    torch.testing.assert_close(torch.func.vmap(flashpool.nn.MaxPool2d(2))(input), expected[0])
    out = torch.empty(0), torch.empty(0, dtype=torch.int64)
    assert flashpool.ops.max_pool2d_with_indices(input.detach(), 2, out=out)[0].equal(expected[0])
    with flashpool.enabled():
        torch.testing.assert_close(step(torch.nn.MaxPool2d(2)), expected)
        values = checkpoint(F.max_pool2d, input, 2, use_reentrant=False)
        if backend == "cpu":
            assert flashpool.explain(F.max_pool2d, input, 2).backend == backend
    torch.testing.assert_close(torch.autograd.grad(values.square().sum(), input), expected[1])


@isolated()
def test_the_kernels_run_without_the_names_that_they_do_not_need():
    with mock.patch("os.environ", dict(os.environ)):
        flashpool = import_without(REPLACEABLE + OF_ONE_FEATURE)
    with warnings.catch_warnings(action="error", category=flashpool.FallbackWarning):
        assert_pools_right(flashpool, "cpu")
    module, input = flashpool.nn.MaxPool2d(2), torch.ones(1, 2, 4, 4)
    with pytest.raises(RuntimeError, match=r"report needs torch\.utils\._py"):
        flashpool.report(module, input)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace needs torch\._C\._set_tracing_state"):
        torch.jit.trace(module, input)


@isolated()
def test_calls_go_to_pytorch_without_the_names_that_the_kernels_need():
    flashpool = import_without(OF_KERNELS)
    with pytest.warns(flashpool.FallbackWarning, match=r"this PyTorch has no torch\._C\._dispatch_keys"):
        assert_pools_right(flashpool, "torch")


@pytest.mark.parametrize("dynamo_first", [False, True])
@isolated()
def test_dynamo_loads_and_compiles_if_its_registry_is_renamed(dynamo_first):
    from importlib.machinery import SourceFileLoader

    def renaming(loader, name):
        if name != "torch._dynamo.backends.registry":
            return get_code(loader, name)
        return compile(loader.get_source(name).replace("_BACKENDS", "_RENAMED"), loader.path, "exec")

    get_code = SourceFileLoader.get_code
    with mock.patch.object(SourceFileLoader, "get_code", renaming):
        for name in ["flashpool", "torch._dynamo"][:: -1 if dynamo_first else 1]:
            __import__(name)
    assert not hasattr(sys.modules["torch._dynamo.backends.registry"], "_BACKENDS")
    model, input = sys.modules["flashpool"].nn.MaxPool2d(2), torch.randn(1, 2, 4, 4)
    assert torch.compile(model, backend="eager", fullgraph=True)(input).equal(F.max_pool2d(input, 2))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
@isolated(TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
def test_inductor_compiles_without_the_names_that_place_our_operators():
    import flashpool
    from flashpool._torch.models import inductor

    input = torch.randn(2, 4, 8, 8)
    with mock.patch.object(inductor, "V", object()):
        compiled = torch.compile(flashpool.nn.MaxPool2d(2), fullgraph=True)
        assert compiled(input).equal(F.max_pool2d(input, 2))
    assert flashpool.explain(compiled, input).backend == "cpu"
