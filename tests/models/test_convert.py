"""`convert` moves a module to our kernels, and leaves its class as it is."""

import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from support.marks import quick_first
from support.zoo import FRACTIONAL, PYTORCHS, Zoo, assert_right, draw_inputs, pool
from torch import nn

import flashpool
from flashpool._engine import dispatch

pytestmark = pytest.mark.filterwarnings(
    "error::flashpool.FallbackWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

CONVERTIBLE = [*PYTORCHS, *FRACTIONAL, pool("LPPool3d", norm_type=2, kernel_size=2)]


def backends(function, *arguments):
    with dispatch.recording() as ran:
        function(*arguments)
    return {choice.backend for choice in ran}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


DUPLICATES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": saved_and_loaded,
    "DataParallel": lambda module: module._replicate_for_data_parallel(),
}


def test_every_module_keeps_its_class_and_signature_and_pools_on_our_kernels():
    def described(model):
        return [(type(each), [*inspect.signature(each.forward).parameters]) for each in model.modules()]

    model, inputs = flashpool.convert(Zoo(CONVERTIBLE, nn)), draw_inputs(CONVERTIBLE)
    assert described(model) == described(Zoo(CONVERTIBLE, nn))
    for cage, input in zip(model.cages, inputs, strict=True):
        assert backends(cage, input) == {"cpu"}
    assert_right(CONVERTIBLE, inputs, model(inputs))


def test_convert_keeps_hooks_modes_sharing_and_state():
    shared, seen = nn.MaxPool2d(2), []
    fractional = nn.FractionalMaxPool2d(2, 2, _random_samples=torch.rand(1, 3, 2))
    model = nn.Sequential(nn.Conv2d(3, 3, 1), shared, nn.Sequential(shared, fractional.eval()))
    handle = shared.register_forward_hook(lambda module, args, output: seen.append(output.shape[-1]))
    shared.register_full_backward_hook(lambda *_: seen.append("backward"))
    state = copy.deepcopy(model.state_dict())

    assert flashpool.convert(flashpool.convert(model)) is model
    assert model[1] is model[2][0] is shared
    assert (type(shared), type(fractional)) == (nn.MaxPool2d, nn.FractionalMaxPool2d)
    assert (shared.training, fractional.training) == (True, False)
    torch.testing.assert_close(model.state_dict(), state)
    model(torch.rand(1, 3, 16, 16)).sum().backward()
    handle.remove()
    model(torch.rand(1, 3, 16, 16))
    assert seen == [8, 4, "backward", "backward"]


@pytest.mark.parametrize("duplicate", DUPLICATES.values(), ids=DUPLICATES)
def test_a_duplicate_is_converted_and_reads_its_own_attributes(duplicate):
    samples, input = torch.full((2, 3, 2), 0.1), torch.randn(2, 3, 9, 11)
    original = flashpool.convert(nn.FractionalMaxPool2d(2, (4, 5), _random_samples=samples))
    before, twin = original(input), duplicate(duplicate(original))
    twin.output_size, twin._buffers = (3, 4), {"_random_samples": samples + 0.8}
    assert type(twin) is nn.FractionalMaxPool2d and backends(twin, input) == {"cpu"}
    assert twin(input).equal(nn.FractionalMaxPool2d(2, (3, 4), _random_samples=samples + 0.8)(input))
    assert not backends(flashpool.revert(twin), input)
    assert original(input).equal(before) and backends(original, input) == {"cpu"}


def call_wrapped(module, input):
    return module.wrapped(input) + 1


def wrap(module):
    """As libraries do that move a module's arguments between devices."""
    module.wrapped, module.forward = module.forward, functools.partial(call_wrapped, module)
    return module


@pytest.mark.parametrize("duplicate", ["deepcopy", "pickle"])
def test_a_forward_that_wraps_ours_is_copied_with_it(duplicate):
    twin, input = DUPLICATES[duplicate](wrap(flashpool.convert(nn.MaxPool2d(2)))), torch.randn(1, 2, 8, 8)
    twin.stride = 1
    assert twin(input).equal(nn.MaxPool2d(2, 1)(input) + 1) and backends(twin, input) == {"cpu"}


def test_a_forward_that_wraps_ours_survives_revert():
    module, input = flashpool.revert(wrap(flashpool.convert(nn.MaxPool2d(2)))), torch.randn(1, 2, 8, 8)
    assert module(input).equal(nn.MaxPool2d(2)(input) + 1) and not backends(module, input)
    assert b"flashpool" not in pickle.dumps(module)


def test_a_forward_that_was_replaced_is_left_alone():
    module, input = flashpool.convert(wrap(nn.MaxPool2d(2))), torch.randn(1, 2, 8, 8)
    assert module(input).equal(nn.MaxPool2d(2)(input) + 1) and not backends(module, input)


def test_torch_fx_keeps_the_module_and_so_our_kernels():
    plain, input = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), torch.randn(1, 2, 8, 8)
    graph = torch.fx.symbolic_trace(flashpool.convert(copy.deepcopy(plain)))
    assert graph.code == torch.fx.symbolic_trace(plain).code
    assert backends(graph, input) == backends(copy.deepcopy(graph), input) == {"cpu"}
    assert b"flashpool" not in pickle.dumps(flashpool.revert(graph))


def test_every_module_can_be_scripted_and_stays_converted():
    model, inputs = flashpool.convert(Zoo(CONVERTIBLE, nn)), draw_inputs(CONVERTIBLE)
    with torch.jit.optimized_execution(False):
        assert_right(CONVERTIBLE, inputs, torch.jit.script(model)(inputs))
    assert backends(model, inputs) == {"cpu"}


RECORDERS = {
    "script": lambda module, input: torch.jit.script(module),
    "trace": torch.jit.trace,
    "export": lambda module, input: torch.export.export(module, (input,)).module(),
    "strict export": lambda module, input: torch.export.export(module, (input,), strict=True).module(),
}


@pytest.mark.parametrize("recorder", quick_first(2, RECORDERS))
def test_a_module_that_is_the_whole_model_is_saved_as_pytorchs_operators(recorder):
    module, input = flashpool.convert(nn.MaxPool2d(3, 2, 1)), torch.randn(2, 3, 8, 8)
    recorded = RECORDERS[recorder](module, input)
    assert recorded(input).equal(module(input)) and not backends(recorded, input)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [lambda module: module, nn.Sequential], ids=["alone", "inside"])
def test_a_compiled_model_follows_convert_and_revert(whole):
    torch.compiler.reset()
    model, input = whole(nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change, expected in (
        (flashpool.revert, set()),
        (flashpool.convert, {"cpu"}),
        (flashpool.revert, set()),
    ):
        change(model)
        assert backends(compiled, input) == expected
        assert compiled(input).equal(nn.MaxPool2d(2)(input))


@pytest.mark.slow
def test_blocks_that_are_alike_share_one_compile():
    torch.compiler.reset()
    graphs, input = [], torch.randn(2, 3, 8, 8)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(3):
        block = flashpool.convert(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
        assert backends(torch.compile(block, backend=backend, fullgraph=True), input) == {"cpu"}
    assert len(graphs) == 1
