"""DTensor and DistributedDataParallel, on two gloo ranks over loopback."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed
from support.isolation import run_python
from support.zoo import Cage, pool
from torch import nn

import flashpool
from flashpool._engine import dispatch

RANKS = 2
# Two take the same input with different windows, which DTensor's cache has to tell apart.
POOLS = [
    pool("MaxPool2d", kernel_size=3, stride=2, padding=1),
    pool("MaxPool2d", kernel_size=2, return_indices=True),
    pool("MaxUnpool2d", kernel_size=2),
    pool("AvgPool2d", kernel_size=2, padding="same"),
    pool("LPPool1d", norm_type=2, kernel_size=2),
    pool("AdaptiveMaxPool3d", output_size=2),
]


def differentiate(module, input, spread=lambda weights: weights):
    input = input.detach().requires_grad_()
    results = module(input)
    weights = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1))
    results[0].backward(spread(weights))
    return [*results, input.grad]


def seeded_fractional(input):
    torch.manual_seed(2)
    return [flashpool.fractional_max_pool2d(input, 2, 4)]


def check_shards():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (RANKS,))

    def shard(tensor, dimension):
        local = tensor.chunk(RANKS, dimension)[distributed.get_rank()].contiguous()
        return DTensor.from_local(local, mesh, [Shard(dimension)], shape=tensor.shape, stride=tensor.stride())

    def check(module, input, dimension):
        with CommDebugMode() as communication, dispatch.recording() as ran:
            found = differentiate(module, shard(input, dimension), lambda weights: shard(weights, dimension))
        assert communication.get_total_counts() == 0
        assert {choice.backend for choice in ran} == {"cpu"}
        assert {tensor.placements for tensor in found} == {(Shard(dimension),)}
        torch.testing.assert_close([tensor.full_tensor() for tensor in found], differentiate(module, input))

    for each in POOLS:
        # Three channels make uneven shards.
        input = torch.randn(4, 3, *(7, 9, 11)[-each.rank :])
        for batch, dimension in [(input, 0), (input, 1), (input[0], 0)]:
            check(Cage(each, flashpool.nn).forward, batch, dimension)

    mask = torch.rand(4, 1, 11) < 0.6
    for reduce, options in [
        ("std", {"padding_mode": "reflect"}),
        ("mean", {"mask": mask[0, 0]}),
        ("max", {"skip_nan": True}),
    ]:
        for dimension in 0, 1, 2:

            def statistic(input, reduce=reduce, options=options):
                return [flashpool.pool(input, reduce, (3,), 2, 1, empty=0.0, **options)]

            check(statistic, torch.randn(4, 3, 2, 11), dimension)

    def masked(input):
        return [
            flashpool.pool(input, "var", (None,), mask=shard(mask, 0) if isinstance(input, DTensor) else mask)
        ]

    check(masked, torch.randn(4, 3, 11), 0)

    input, samples = torch.randn(4, 3, 9, 11), torch.rand(4, 3, 2)
    for dimension in 0, 1:

        def fractional(input, dimension=dimension):
            given = shard(samples, dimension) if isinstance(input, DTensor) else samples
            return flashpool.fractional_max_pool2d(input, 2, 4, return_indices=True, _random_samples=given)

        check(fractional, input, dimension)
        check(seeded_fractional, input, dimension)

    # Windows cross the borders of a spatial shard, so DTensor has to move it first.
    with CommDebugMode() as communication:
        across = flashpool.max_pool2d(shard(input, 2), 3, 2, 1)
    assert communication.get_total_counts() > 0
    torch.testing.assert_close(across.full_tensor(), nn.functional.max_pool2d(input, 3, 2, 1))


def check_data_parallel():
    untouched = nn.Sequential(nn.Conv2d(2, 4, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 1), nn.AvgPool2d(2))
    parallel = nn.parallel.DistributedDataParallel(flashpool.convert(copy.deepcopy(untouched)))
    batch = torch.randn(2 * RANKS, 2, 14, 14)
    with dispatch.recording() as ran:
        for model, input in [(untouched, batch), (parallel, batch.chunk(RANKS)[distributed.get_rank()])]:
            model(input).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad
    assert [choice.backend for choice in ran] == ["cpu"] * 4
    torch.testing.assert_close(parallel.module.state_dict(), untouched.state_dict())


@pytest.mark.slow
def test_two_ranks(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def launch(rank):
        store = (tmp_path / "store").as_uri()
        return run_python(__file__, store, str(rank), GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(RANKS) as executor:
        assert list(executor.map(launch, range(RANKS))) == ["checked\n"] * RANKS


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    torch.manual_seed(0)
    check_shards()
    check_data_parallel()
    distributed.destroy_process_group()
    print("checked")
