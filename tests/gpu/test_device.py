"""What only a real GPU can show."""

import warnings
from unittest import SkipTest

import torch
from support.gpu import cases, need_gpu, on_triton

import flashpool

# A function for each strategy, by the name of its forward one.
POOLS = {
    "patches": lambda input: flashpool.max_pool2d(input, 3, 2, 1),
    "separable": lambda input: flashpool.max_pool2d(input, 9, 1, 4),
    "windows": lambda input: flashpool.adaptive_avg_pool2d(input, 7),
    "split-planes": lambda input: flashpool.lp_pool2d(input, 2, (100, 100)),
}


def draw(device="cuda"):
    return torch.randn(2, 16, 100, 100, device=device)


def train(pool, input):
    leaf = input.detach().requires_grad_()
    output = pool(leaf)
    return output.detach(), *torch.autograd.grad(output, leaf, output.detach().sin())


def same(results, expected):
    return all(result.equal(right.to(result.device)) for result, right in zip(results, expected, strict=True))


@cases(POOLS)
def test_results_repeat_in_deterministic_mode(case):
    need_gpu()
    input = draw()
    torch.use_deterministic_algorithms(True)
    try:
        with on_triton() as ran:
            first, *others = (train(POOLS[case], input) for _ in range(10))
    finally:
        torch.use_deterministic_algorithms(False)
    assert ran[0].kernel == case and all(same(other, first) for other in others)


@cases(POOLS)
def test_the_host_never_waits(case):
    need_gpu()
    input = draw()
    with on_triton() as ran, warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            train(POOLS[case], input)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert ran[0].kernel == case


@cases([*POOLS, "indices"])
def test_a_captured_graph_follows_its_input(case):
    need_gpu()

    def round_trip(input):
        return flashpool.max_unpool2d(*flashpool.max_pool2d(input, 2, return_indices=True), 2)

    pool, input, graph = POOLS.get(case, round_trip), draw(), torch.cuda.CUDAGraph()
    with on_triton() as ran:
        train(pool, input)
        with torch.cuda.graph(graph):
            captured = train(pool, input)
        input.copy_(draw())
        graph.replay()
        assert same(captured, train(pool, input))
    assert case in {choice.kernel for choice in ran}


@cases(POOLS)
def test_launches_follow_the_current_stream(case):
    need_gpu()
    input, late, stream = draw(), torch.zeros_like(draw()), torch.cuda.Stream()
    with on_triton() as ran:
        expected = train(POOLS[case], input)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Once before, so that no allocation below waits for the device.
            train(POOLS[case], late)
            # A launch on any other stream would read the zeros during this delay.
            torch.cuda._sleep(200_000_000)
            results = train(POOLS[case], late.copy_(input))
        torch.cuda.synchronize()
    assert ran[0].kernel == case and same(results, expected)


def test_launches_follow_the_tensors_device():
    if torch.cuda.device_count() < 2:
        raise SkipTest("needs two GPUs")
    input = draw("cuda:1")
    with on_triton() as ran:
        assert same(train(POOLS["patches"], input), train(POOLS["patches"], input.to("cuda:0")))
    assert ran[0].kernel == "patches" and torch.cuda.current_device() == 0


def test_a_tensor_and_a_plane_past_2_to_the_31():
    need_gpu(gigabytes=24)
    length = 2**31 + 2**20
    input = torch.zeros(1, 1, length, dtype=torch.float16, device="cuda")
    input[..., -4096:].normal_()
    input[..., -3] = 100
    with on_triton() as ran:
        for shape in ((1, 1, length), (length // 4096, 1, 4096)):
            results = train(lambda input: flashpool.max_pool1d(input, 4), input.view(shape))
            expected = train(lambda input: torch.max_pool1d(input, 4), input[..., -4096:])
            assert same(
                [
                    result.view(1, 1, -1)[..., -right.numel() :]
                    for result, right in zip(results, expected, strict=True)
                ],
                expected,
            )
            del results
        value, index = flashpool.adaptive_max_pool1d(input, 1, return_indices=True)
    assert (value.item(), index.item()) == (100, length - 3)
    assert {choice.kernel for choice in ran} == {"patches", "split-planes", "indices"}
