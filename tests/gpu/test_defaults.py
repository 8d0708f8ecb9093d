"""Which devices get the Triton kernels unasked, and what the others get."""

import os
import warnings
from contextlib import contextmanager
from unittest import TestCase, mock

import torch
from support.gpu import DEVICE, cases, need_gpu, on_triton
from support.problems import make_problem
from torch.nn import functional

import flashpool
from flashpool._core.windows.operations import Operation
from flashpool._engine import dispatch
from flashpool._torch import choosing, gpu, switch
from flashpool._torch.gpu import direct

raises = TestCase().assertRaisesRegex


def choice_on(device, capability=None):
    # PyTorch knows the name "npu" only once Ascend's plug-in is loaded.
    problem = make_problem("max", (1, 1, 8), 2)._replace(device=mock.Mock(type=device, index=0))
    with mock.patch.object(gpu, "_capability", return_value=capability):
        return choosing.choose("max_pool1d", Operation.POOL, problem)[0]


@mock.patch.object(gpu, "PROVEN_CAPABILITIES", ((9, 0),))
def test_only_a_proven_kind_of_device_gets_the_kernels_unasked():
    assert choice_on("cuda", (9, 0)).backend == "triton"
    for device, capability in (
        ("cuda", (8, 6)),
        ("cuda", (10, 0)),
        ("cuda", None),
        ("npu", None),
        ("mps", None),
    ):
        choice = choice_on(device, capability)
        assert (choice.backend, choice.warns) == ("torch", False)
        assert "not been tested" in choice.declined["triton"]


def test_both_ways_to_opt_in_still_mind_the_compute_capability():
    with switch.held_at(("cuda", "npu")):
        assert choice_on("cuda", (8, 6)).backend == choice_on("npu").backend == "triton"
        old = choice_on("cuda", (6, 1))
        assert (old.backend, old.warns) == ("torch", True) and "6.1" in old.declined["triton"]
    with mock.patch.dict(os.environ, FLASHPOOL_BACKEND="triton"):
        assert choice_on("cuda", (8, 6)).backend == "triton"
        with raises(RuntimeError, "capability 7.0"):
            choice_on("cuda", (6, 1))


@contextmanager
def unproven():
    """Without a GPU, the CPU stands in for one."""
    patch = (
        mock.patch.object(choosing, "is_left_to_pytorch", return_value=True)
        if DEVICE == "cpu"
        else mock.patch.object(gpu, "PROVEN_CAPABILITIES", ())
    )
    dispatch.forget()
    try:
        with patch, warnings.catch_warnings(action="error", category=flashpool.FallbackWarning):
            yield
    finally:
        dispatch.forget()


def operators_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events() if "::" in event.name]


STANDARD_CALLS = {
    "max": lambda module, input: module.max_pool2d(input, 3, 2, 1),
    "average": lambda module, input: module.avg_pool1d(input[0], 3),
    "norm": lambda module, input: module.lp_pool2d(input, 3, 2),
    "adaptive": lambda module, input: module.adaptive_avg_pool2d(input, 5),
    "fractional": lambda module, input: module.fractional_max_pool2d(input, 2, 5),
    "unpool": lambda module, input: module.max_unpool2d(*module.max_pool2d(input, 2, return_indices=True), 2),
}


@cases(STANDARD_CALLS)
def test_an_unproven_device_runs_the_very_operators_of_pytorchs_call(case):
    input = torch.rand(2, 3, 12, 12, device=DEVICE, requires_grad=True)

    def train(module):
        return lambda: torch.autograd.grad(STANDARD_CALLS[case](module, input).sum(), input)

    with unproven():
        train(flashpool)()
        assert operators_of(train(flashpool)) == operators_of(train(functional))
        assert flashpool.explain(STANDARD_CALLS[case], flashpool, input).backend == "torch"


def test_an_unproven_device_composes_the_other_calls_in_silence():
    input, index = torch.rand(2, 3, 12, 12), torch.tensor([1, 1])
    calls = [
        lambda input: flashpool.min_pool2d(input, 3, 2, "same"),
        lambda input: flashpool.pool(input, "median", (3, 3)),
        lambda input: flashpool.segment_pool(input, index.to(input.device)),
        lambda input: flashpool.ops.max_pool2d_with_indices(input, 3, 2, 1)[1],
    ]
    expected = [call(input) for call in calls]
    with unproven(), dispatch.recording() as ran:
        torch.testing.assert_close([call(input.to(DEVICE)).cpu() for call in calls], expected)
    assert len(ran) == len(calls) and {choice.backend for choice in ran} == {"torch"}


def test_a_compiled_graph_follows_the_same_rule():
    need_gpu()
    input, targets = torch.rand(2, 3, 12, 12, device=DEVICE), []

    def backend(graph, _):
        targets.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph.forward

    for capabilities in ((), (torch.cuda.get_device_capability(),)):
        torch.compiler.reset()
        with mock.patch.object(gpu, "PROVEN_CAPABILITIES", capabilities):
            compiled = torch.compile(lambda x: flashpool.max_pool2d(x, 2), backend=backend, fullgraph=True)
            assert compiled(input).equal(functional.max_pool2d(input, 2))
    assert ["flashpool" in each for each in targets] == [False, True]


def test_enable_opts_in_for_as_long_as_it_lasts():
    need_gpu()
    input = torch.rand(64, 64, 56, 56, device=DEVICE)
    with unproven():
        with flashpool.enabled(["cuda"]):
            for module in (flashpool, functional):
                assert flashpool.explain(module.max_pool2d, input, 2).backend == "triton"
        assert flashpool.explain(flashpool.max_pool2d, input, 2).backend == "torch"


def test_a_kernel_that_does_not_compile_is_declined():
    input, launcher = torch.rand(1, 2, 8, 8, device=DEVICE), direct.launcher

    def broken(kernel, *arguments, **options):
        kernel = mock.MagicMock(
            __name__=kernel.__name__, **{"run.side_effect": RuntimeError("no such atomic")}
        )
        return launcher(kernel, *arguments, **options)

    dispatch.forget()
    try:
        with mock.patch.object(direct, "launcher", broken):
            with on_triton(), raises(RuntimeError, "declines the call: Triton cannot compile pool_patches"):
                flashpool.max_pool2d(input, 2)
            with (
                switch.held_at(("cuda",)),
                mock.patch.object(gpu, "_takes_cpu_tensors", return_value=True),
                mock.patch("flashpool._cpu._planner", return_value="not here"),
                warnings.catch_warnings(record=True, action="always") as caught,
            ):
                for _ in range(2):
                    assert flashpool.max_pool2d(input, 2).equal(functional.max_pool2d(input, 2))
    finally:
        dispatch.forget()
    assert [warning.category for warning in caught] == [flashpool.FallbackWarning]
    assert "no such atomic" in str(caught[0].message)
