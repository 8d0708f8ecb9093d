"""One model that holds many pooling modules, so that one slow export or compile tests them all."""

from typing import NamedTuple

import torch

import flashpool
from support import reference


class Pool(NamedTuple):
    module: str
    arguments: dict
    dtype: torch.dtype = torch.float32

    @property
    def rank(self):
        return int(self.module[-2])

    @property
    def function(self):
        words = self.module.replace("LP", "Lp")
        return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in words)[1:]


def pool(module, dtype=torch.float32, **arguments):
    return Pool(module, arguments, dtype)


PYTORCHS = [
    pool("MaxPool1d", kernel_size=3, stride=2, ceil_mode=True),
    pool("MaxPool2d", kernel_size=3, stride=2, padding=1),
    pool("MaxPool2d", kernel_size=(2, 3), stride=(2, 1), dilation=(2, 1), return_indices=True),
    pool("MaxPool3d", kernel_size=2),
    pool("AvgPool1d", kernel_size=3, padding=1, count_include_pad=False),
    pool("AvgPool2d", kernel_size=2, padding=1, ceil_mode=True),
    pool("AvgPool2d", kernel_size=[3, 2], divisor_override=5),
    pool("AvgPool3d", kernel_size=3, stride=2, padding=1, ceil_mode=True),
    pool("LPPool1d", norm_type=2, kernel_size=3, ceil_mode=True),
    pool("LPPool2d", norm_type=4.0, kernel_size=2, stride=1),
    pool("AdaptiveMaxPool1d", output_size=4),
    pool("AdaptiveMaxPool2d", output_size=(4, 5), return_indices=True),
    pool("AdaptiveMaxPool2d", output_size=1),
    pool("AdaptiveMaxPool3d", output_size=(2, None, 3)),
    pool("AdaptiveAvgPool1d", output_size=20),
    pool("AdaptiveAvgPool2d", output_size=(3, None)),
    pool("AdaptiveAvgPool2d", output_size=(4, 5)),
    pool("AdaptiveAvgPool2d", output_size=1),
    pool("AdaptiveAvgPool3d", output_size=(2, 4, 3)),
    pool("MaxUnpool1d", kernel_size=2),
    pool("MaxUnpool2d", kernel_size=3, stride=2, padding=1),
    pool("MaxUnpool3d", kernel_size=2),
]
ADDED = [
    pool("MaxPool1d", kernel_size=3, stride=1, padding=2, dilation=2, return_indices=True),
    pool("MaxPool2d", kernel_size=3, stride=2, padding="same"),
    pool("MaxPool2d", kernel_size=3, stride=2, padding=((0, 1), (2, 1)), ceil_mode=True, return_indices=True),
    pool("MinPool1d", kernel_size=2, padding="valid"),
    pool("MinPool2d", kernel_size=(2, 3), stride=2, dilation=2, padding="same_lower", return_indices=True),
    pool("MinPool3d", kernel_size=2, stride=1, padding="same"),
    pool("AvgPool1d", kernel_size=4, stride=3, padding=((1, 2),), divisor_override=-3),
    pool("AvgPool2d", kernel_size=3, stride=2, padding="same", count_include_pad=False),
    pool("AvgPool3d", kernel_size=2, padding=1, ceil_mode=True, dilation=(1, 2, 2)),
    pool("LPPool2d", norm_type=2, kernel_size=2, ceil_mode=True, dilation=2),
    pool("LPPool3d", norm_type=float("-inf"), kernel_size=2),
    pool("MaxUnpool2d", kernel_size=2, stride=3, dilation=2),
]
INTEGRAL = [
    pool("MaxPool2d", torch.bool, kernel_size=2, padding="same"),
    pool("MinPool2d", torch.uint8, kernel_size=3, stride=1, padding=1, return_indices=True),
    pool("MinPool1d", torch.int64, kernel_size=2, padding="same_lower"),
    pool("AdaptiveMaxPool2d", torch.int32, output_size=(4, 5), return_indices=True),
    pool("AvgPool1d", torch.int64, kernel_size=3, padding=1, count_include_pad=False),
]
FRACTIONAL = [
    pool(
        "FractionalMaxPool2d", kernel_size=2, output_size=(4, 5), _random_samples=torch.full((2, 3, 2), 0.3)
    ),
    pool(
        "FractionalMaxPool3d",
        kernel_size=2,
        output_size=(2, 3, 4),
        return_indices=True,
        _random_samples=torch.full((2, 3, 3), 0.7),
    ),
]


class Cage(torch.nn.Module):
    """Gives every module the same signature. Unpooling undoes a max pool: in 1-D, to the default size."""

    __constants__ = ("unpools", "with_indices")

    def __init__(self, pool, library):
        super().__init__()
        self.module = getattr(library, pool.module)(**pool.arguments)
        self.rank = pool.rank
        self.unpools = "Unpool" in pool.module
        self.with_indices = pool.arguments.get("return_indices", False)
        if self.unpools:
            self.before = getattr(library, f"MaxPool{pool.rank}d")(**pool.arguments, return_indices=True)

    def forward(self, input):
        if self.unpools:
            values, indices = self.before(input)
            sizes = [input.size(axis - self.rank) for axis in range(self.rank)]
            return [self.module(values, indices, sizes if self.rank > 1 else None)]
        elif self.with_indices:
            values, indices = self.module(input)
            return [values, indices]
        else:
            return [self.module(input)]


class Zoo(torch.nn.Module):
    """Takes an input for each pool, and returns all their results."""

    def __init__(self, pools, library=flashpool.nn):
        super().__init__()
        self.cages = torch.nn.ModuleList(Cage(pool, library) for pool in pools)

    def forward(self, inputs: list[torch.Tensor]):
        results: list[torch.Tensor] = []
        for index, cage in enumerate(self.cages):
            results += cage(inputs[index])
        return results


def draw_inputs(pools, sizes=(7, 9, 11)):
    """Floats take few values, so that windows hold ties. Integers span their type."""
    generator = torch.Generator().manual_seed(sum(sizes))
    inputs = []
    for pool in pools:
        shape = (2, 3, *sizes[-pool.rank :])
        if pool.dtype.is_floating_point:
            input = torch.randint(1, 12, shape, generator=generator).sub(5.5).to(pool.dtype).requires_grad_()
        elif pool.dtype == torch.bool:
            input = torch.rand(shape, generator=generator) < 0.3
        else:
            limits = torch.iinfo(pool.dtype)
            room = 4 if "Avg" in pool.module else 1  # A window's sum must fit.
            input = torch.randint(limits.min // room, limits.max // room, shape, generator=generator)
        inputs.append(input.to(pool.dtype))
    return inputs


def expected_results(pools, inputs):
    """For each result of a zoo, the pool that it comes from and the oracle's value."""
    found = []
    for pool, input in zip(pools, inputs, strict=True):
        operands, options = [input], {}
        if "Unpool" in pool.module:
            before = getattr(reference, f"max_pool{pool.rank}d")
            operands = before(input, **pool.arguments, return_indices=True)
            options = {"output_size": input.shape[2:] if pool.rank > 1 else None}
        result = getattr(reference, pool.function)(*operands, **pool.arguments, **options)
        found += [(pool, tensor) for tensor in (result if isinstance(result, tuple) else [result])]
    return found


def assert_right(pools, inputs, results, gradients=True):
    """Compares a zoo's results, and their gradients for uneven weights, with the oracle's."""
    expected = expected_results(pools, inputs)
    for result, (pool, wanted) in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted, msg=lambda text, pool=pool: f"{pool}: {text}")
    if gradients:
        pairs = [(result, wanted) for result, (_, wanted) in zip(results, expected, strict=True)]
        pairs = [pair for pair in pairs if pair[1].requires_grad]
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(wanted.shape, generator=generator) for _, wanted in pairs]
        leaves = [input for input in inputs if input.requires_grad]
        ours, oracles = (torch.autograd.grad(side, leaves, weights) for side in zip(*pairs, strict=True))
        torch.testing.assert_close(ours, oracles)


def run_onnx(serialized, inputs):
    import onnxruntime  # The runs on Windows and Arm do without it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    names = [slot.name for slot in session.get_inputs()]
    feed = {name: input.detach().numpy() for name, input in zip(names, inputs, strict=True)}
    return [torch.from_numpy(result) for result in session.run(None, feed)]
