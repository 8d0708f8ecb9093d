"""A bad call raises PyTorch's exception type, and names the function, the argument and its value."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.comparing import TORCH_HAS_INFINITE_NORMS, assert_same, differentiate

import flashpool

line, image, volume = torch.zeros(1, 2, 6), torch.zeros(1, 2, 6, 6), torch.zeros(1, 2, 4, 4, 4)
indices = torch.zeros(1, 2, 6, 6, dtype=torch.int64)

LIKE_PYTORCH = [
    ("max_pool2d", (image, 0), "kernel_size is 0, but along the height it must be from 1"),
    ("max_pool2d", (image, (2, -2)), r"kernel_size is \(2, -2\), but along the width"),
    ("max_pool3d", (volume, 2, 0), "stride is 0, but along the depth"),
    ("max_pool1d", (line, 2, 1, 0, 0), "dilation is 0, but along the length"),
    ("max_pool2d", (image, 2, 2, -1), "padding is -1"),
    ("avg_pool2d", (image, 3, 2, 2), "padding is 2, but .* half the dilated kernel, 1"),
    ("max_pool2d", (image, (2, 2, 2)), r"kernel_size is \(2, 2, 2\), but .* have 2"),
    ("max_pool2d", (image, 2, 2, ()), r"padding is \(\)"),
    ("max_pool2d", (image, 7), "height of 6, kernel_size is 7.* must fit"),
    ("max_pool2d", (image, 2**31), "kernel_size is 2147483648"),
    ("max_pool2d", (image[0, 0], 2), r"input has shape \(6, 6\), but it must have 4 dimensions, or 3"),
    ("avg_pool2d", (image[0, 0], 2), "input has shape"),
    ("lp_pool2d", (image[0, 0], 2, 2), "input has shape"),
    ("avg_pool2d", (volume, 2), "input has shape"),
    ("avg_pool3d", (line, 2), "input has shape"),
    ("max_pool2d", (image, 2.0), "kernel_size is 2.0, but it takes integers"),
    ("max_pool2d", (image, True), "kernel_size is True"),
    ("max_pool2d", (image, None), "kernel_size is None"),
    ("max_pool2d", (image, numpy.array([2, 2])), "kernel_size is a ndarray"),
    ("max_pool2d", (image, 2, 2, "smae"), "padding is 'smae', but the names are valid, same, same_lower"),
    ("max_pool2d", (image, 2, 2, 0, 1, 1), "ceil_mode is 1, but it must be True or False"),
    ("avg_pool2d", (image, 2, 2, 0, False, 1), "count_include_pad is 1"),
    ("avg_pool2d", (image, 2, 2, 0, False, True, 0), "divisor_override is 0"),
    ("avg_pool2d", (image, 2, 2, 0, False, True, 2.0), "divisor_override is 2.0"),
    ("max_pool2d", (image.numpy(), 2), "input is a ndarray .* must be a tensor"),
    ("max_pool2d", (None, 2), "input is None"),
    ("max_pool2d", (image.to(torch.uint32), 2), "dtype uint32"),
    ("max_pool2d", (image.to(torch.complex64), 2), "dtype complex64"),
    ("avg_pool2d", (image.int(), 2), "dtype int32"),
    ("adaptive_avg_pool2d", (image.long(), 2), "dtype int64"),
    ("max_pool2d", (image.to_sparse(), 2), "input is of torch.sparse_coo"),
    ("max_pool2d", (image[:, :0], 2), "only the batch may be empty"),
    ("avg_pool2d", (image[0, :0], 2), "only the batch may be empty"),
    ("adaptive_max_pool2d", (image[:, :0], 2), "only the batch may be empty"),
    ("adaptive_avg_pool2d", (image[..., :0], 2), "only the batch may be empty"),
    ("adaptive_avg_pool2d", (image, -1), "output_size is -1, but a size cannot be negative"),
    ("adaptive_avg_pool2d", (image, (2,)), r"output_size is \(2,\)"),
    ("adaptive_avg_pool2d", (image, (2, 2, 2, 2)), "output_size is"),
    ("adaptive_avg_pool2d", (image[0, 0], (1, 1)), "input has shape"),
    ("adaptive_max_pool2d", (image, 2.0), "output_size is 2.0"),
    ("adaptive_max_pool2d", (image, None), "output_size is None"),
    ("adaptive_avg_pool2d", (image, 2**62), r"past 2\^59 elements"),
    *[("lp_pool2d", (image.to(torch.uint32), torch.inf, 2), "dtype uint32")] * TORCH_HAS_INFINITE_NORMS,
    *[("lp_pool2d", (image[0, 0], torch.inf, 2), "input has shape")] * TORCH_HAS_INFINITE_NORMS,
    ("lp_pool1d", (line, 2, (2, 2)), "kernel_size is"),
    ("lp_pool2d", (image, 2, (2,)), "kernel_size is"),
    ("lp_pool2d", (image, "2", 2), "norm_type is '2'"),
    ("fractional_max_pool2d", (image, 2), "both None"),
    ("fractional_max_pool2d", (image, 2, None, (0.5,) * 3), "output_ratio is"),
    ("fractional_max_pool2d", (image, 2, 6), "room for only 5"),
    ("fractional_max_pool2d", (image, 2, 3, None, False, torch.rand(2, 2)), "_random_samples has shape"),
    ("fractional_max_pool2d", (image, 2, 3, None, False, torch.rand(1, 2, 2).double()), "has dtype"),
    ("max_unpool2d", (image, indices + 144, 2), r"indices holds 144 at \(0, 0, 0, 0\).* 144 elements"),
    ("max_unpool2d", (image, indices - 1, 2), "indices holds -1"),
    ("max_unpool2d", (image, indices.int(), 2), "indices has dtype torch.int32"),
    ("max_unpool2d", (image, indices[0], 2), r"indices has shape \(2, 6, 6\)"),
    ("max_unpool2d", (image, indices, 2, 2, 0, 12), "output_size is 12"),
    ("max_unpool2d", (image, indices, 2, 2, 0, (12, 14)), "the width must be from 11 to 13"),
    ("max_unpool2d", (image, indices, 2, 2, 0, (12,)), "must list 2 sizes"),
]

OUR_OWN = [
    (
        "max_pool2d",
        (image, 2, 2, ((0, 1), (2,))),
        RuntimeError,
        r"along the width it must be \(before, after\)",
    ),
    ("avg_pool2d", (image, 2, 2, ((0, -1), (0, 0))), RuntimeError, "along the height it must be from 0"),
    ("min_pool1d", (line, 2, 2, (0, 1)), RuntimeError, "padding is .* one for each axis"),
    ("min_pool2d", (image, 2, 2, ("same", "same")), TypeError, "padding is"),
    ("avg_pool2d", (image, 2, 1, ((0, 0), (2, 0))), RuntimeError, "width of 6.* must hold a real element"),
    ("max_pool2d", (image, 2, 1, ((0, 2), (0, 0))), RuntimeError, "height of 6.* must hold a real element"),
    ("max_pool1d", (line, 2, 1, 2**30 - 1, 2**31 - 2), RuntimeError, "length of 6"),
    ("max_pool1d", (line, 2, 1, ((2**30, 2**30),), 2**30), RuntimeError, "must hold a real element"),
    ("avg_pool3d", (volume, 2**22 + 1, 1, "same"), RuntimeError, r"product must be under 2\^62"),
    ("adaptive_max_pool2d", (image, 2**27), RuntimeError, "cannot be allocated"),
    ("lp_pool2d", (image, float("nan"), 2), ValueError, "norm_type is nan"),
    ("max_unpool1d", (line, indices[:, :, 0], 2, -1), RuntimeError, "stride is -1"),
]


@pytest.mark.parametrize(("name", "arguments", "text"), LIKE_PYTORCH)
def test_the_exception_type_is_pytorchs(name, arguments, text):
    with pytest.raises(Exception) as theirs:
        getattr(F, name)(*arguments)
    with pytest.raises(theirs.type, match=f"^{name}: .*{text}"):
        getattr(flashpool, name)(*arguments)


@pytest.mark.parametrize(("name", "arguments", "error", "text"), OUR_OWN)
def test_calls_that_pytorch_cannot_express_or_lets_through(name, arguments, error, text):
    with pytest.raises(error, match=f"^{name}: .*{text}"):
        getattr(flashpool, name)(*arguments)


@pytest.mark.parametrize(("samples", "error"), [(None, IndexError), (torch.zeros(1, 1, 2), RuntimeError)])
def test_a_fractional_pool_of_too_few_dimensions(samples, error):
    for module in (F, flashpool):
        with pytest.raises(error):
            module.fractional_max_pool2d(image[0, 0], 2, (3, 3), _random_samples=samples)


def test_arguments_that_are_equal_but_differ_in_type_do_not_share_a_cache_entry():
    flashpool.max_pool2d(image, 1, ceil_mode=True)
    for keywords in (
        {"kernel_size": True},
        {"kernel_size": 1.0},
        {"ceil_mode": 1},
        {"kernel_size": (1, 1.0)},
    ):
        with pytest.raises(TypeError):
            flashpool.max_pool2d(image, **{"kernel_size": 1, "ceil_mode": True} | keywords)


@pytest.mark.parametrize(
    "arguments",
    [(2, []), ([2],), (numpy.int64(2),), (torch.tensor(2),), (torch.Size([2, 2]),), (2, 2, 0, 1, False, 1)],
)
def test_unusual_spellings_are_accepted(arguments):
    input = torch.randn(1, 2, 6, 6)
    assert_same(flashpool.max_pool2d(input, *arguments), F.max_pool2d(input, *arguments), exact=True)


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("max_pool2d", (0, 2, 6, 6), (2, 2, 0, 1, False, True)),
        ("avg_pool3d", (0, 2, 4, 4, 4), (2,)),
        ("lp_pool1d", (0, 2, 6), (2, 2)),
        ("adaptive_max_pool2d", (0, 6, 6), (4,)),
        ("adaptive_avg_pool2d", (2, 0, 6, 6), (1,)),
        ("adaptive_avg_pool2d", (2, 2, 0, 6), (1,)),
        ("adaptive_avg_pool2d", (5, 6), (1,)),
        ("adaptive_avg_pool2d", (2, 3, 2, 5, 6), ((1, 1),)),
        ("adaptive_avg_pool3d", (2, 5, 6), (1,)),
        ("fractional_max_pool2d", (0, 2, 6, 6), (2, 3)),
        ("fractional_max_pool2d", (0, 6, 6), (2, 3)),
        ("fractional_max_pool2d", (1, 2, 6, 6), (2, 0)),
        ("max_unpool2d", (0, 2, 6, 6), (indices[:0], 2)),
    ],
)
def test_empty_tensors_and_the_ranks_of_a_global_average(name, shape, arguments):
    input = torch.randn(shape)
    pools = [getattr(module, name) for module in (flashpool, F)]
    assert_same(*(differentiate(lambda x, pool=pool: pool(x, *arguments), input) for pool in pools))


@pytest.mark.parametrize(("shape", "size"), [((1, 2, 6, 6), 0), ((1, 0, 6, 6), 2)])
def test_an_empty_adaptive_output_has_no_backward(shape, size):
    input = torch.zeros(shape, requires_grad=True)
    output = flashpool.adaptive_avg_pool2d(input, size)
    assert output.shape == F.adaptive_avg_pool2d(input, size).shape
    with pytest.raises(RuntimeError, match="adaptive_avg_pool2d"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused(layout):
    with pytest.raises(NotImplementedError, match="max_pool2d: input is nested"):
        flashpool.max_pool2d(torch.nested.nested_tensor([image[0], image[0]], layout=layout), 2)


def test_an_empty_window_is_refused_when_a_compiled_graph_meets_it():
    pool = torch.compile(lambda x: flashpool.max_pool1d(x, 2, 1, 2, 4), dynamic=True, backend="eager")
    assert pool(line).shape == line.shape
    with pytest.raises(RuntimeError, match="must hold a real element"):
        pool(torch.zeros(1, 2, 3))
