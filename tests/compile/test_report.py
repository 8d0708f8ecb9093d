"""`report`: what it finds, what it advises, and that it leaves everything as it was."""

import copy
import dataclasses
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.isolation import isolated
from support.rewriting import Model
from torch import nn
from torch.utils.checkpoint import checkpoint

import flashpool
from flashpool._torch import switch
from flashpool._torch.models import overrides
from flashpool._torch.models.reporting import survey
from flashpool._torch.models.reporting.finding import find_sites
from flashpool._torch.models.reporting.record import PoolingRow, Report, WayRow

EVERY_WAY = "enable()", "convert", "back end"
ENABLE_LINE, COMPILE_LINE = "flashpool.enable()", 'model = torch.compile(model, backend="flashpool")'


@pytest.fixture(autouse=True)
def fewest_rounds(monkeypatch):
    monkeypatch.setattr(survey, "SECONDS_FOR_MODEL", 0)
    monkeypatch.setattr(survey, "SECONDS_FOR_POOLING", 0)


def images():
    return torch.randn(2, 4, 64, 64)


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout())


def reach(found):
    return [(row.module, row.call, row.reached_by) for row in found.poolings]


def test_each_pooling_has_its_place_its_ways_in_and_its_times(capsys):
    def forward(self, x, *, scale):
        x = self.stem(x * scale)
        return F.max_pool2d(x, 2), F.max_pool2d(x + 1, 2), torch.max(x, 2), x.mean((2, 3))

    found = flashpool.report(Model(forward, stem=nn.Sequential(nn.MaxPool2d(2))).eval(), images(), scale=2)
    assert reach(found) == [
        ("stem.0", "max_pool2d(2, 2, 0, 1)", EVERY_WAY),
        ("", "max_pool2d(2, None, 0, 1)", ("back end",)),
        ("", "max(dim=2)", ()),
        ("", "mean(dim=(2, 3))", ()),
    ]
    first, twice, indexed, mean = found.poolings
    assert (first.shape, first.rules, twice.count) == ((2, 4, 64, 64), ("pool_on_kernel",), 2)
    assert first.kernel == flashpool.explain(flashpool.max_pool2d, images(), 2).kernel
    assert first.flashpool_seconds > 0 and mean.flashpool_seconds is None
    assert first.share == min(first.pytorch_seconds / found.as_it_is.seconds, 1)
    assert "no gain" in dict(twice.missed_by)["enable()"] and "indices" in dict(indexed.missed_by)["back end"]
    assert all(way.seconds > 0 and way.bytes_kept is None for way in found.ways.values())
    printed = capsys.readouterr()
    assert printed.out == "" and "timing pooling 4 of 4" in printed.err
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.training = True


def test_training_counts_what_is_kept_and_changes_nothing():
    def forward(self, x):
        self.steps = self.steps + random.random() + np.random.rand()
        self.cached = True
        return self.block(x.mul_(2))

    model, x = Model(forward, block=block()), images()
    model.register_buffer("steps", torch.zeros(()))
    model.block(x).sum().backward()
    pending, steps, given = model.block(x).sum(), model.steps, x.clone()
    before = copy.deepcopy([model.state_dict(), [each.grad for each in model.parameters()]])
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    with flashpool.enabled():
        found = flashpool.report(model, x)
        assert switch.devices() == ("cpu",)

    after = [model.state_dict(), [each.grad for each in model.parameters()]]
    torch.testing.assert_close(
        [after, x, torch.get_rng_state()], [before, given, generators[0]], rtol=0, atol=0
    )
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), generators[1:])
    assert model.steps is steps and not hasattr(model, "cached") and model.training
    pending.backward()
    assert found.training and found.poolings[0].rules[0] == "norm_into_maximum"
    # Enabled, a mask of 1 byte replaces indices of 8. The back end also drops the ReLU's result.
    kept = [way.bytes_kept for way in found.ways.values()]
    assert kept[0] - kept[1] == 7 * x.numel() // 4 and kept[1] - kept[2] >= x.nbytes


def test_a_model_that_cannot_be_compiled_gets_the_other_columns():
    def forward(self, x):
        if torch.compiler.is_compiling():
            raise RuntimeError("not while compiling")
        return self.pool(x)

    with torch._dynamo.error_on_graph_break(True):
        found = flashpool.report(Model(forward, pool=nn.MaxPool2d(2)).eval(), images())
    assert found.poolings[0].reached_by == ("enable()", "convert") and found.enabled.seconds > 0
    assert found.back_end.seconds is None and f"No time for back end: {found.back_end.failure}" in repr(found)
    assert found.line != COMPILE_LINE


def test_what_dynamo_skips_is_not_reached():
    model = Model(lambda self, x: torch.compiler.disable(F.max_pool2d)(x, 2)).eval()
    (row,) = flashpool.report(model, images()).poolings
    assert row.reached_by == ("enable()",) and "Dynamo" in dict(row.missed_by)["back end"]


@pytest.mark.slow
def test_a_gather_and_a_scatter_are_one_pooling():
    def forward(self, x, edges):
        rows = self.layer(x)[edges[0]]
        across = x.new_zeros(50, 8).scatter_add(1, edges[1, :400].view(50, 8) % 8, x)
        return torch.zeros_like(x).index_add_(0, edges[1], rows), across.T

    model = Model(forward, layer=nn.Linear(8, 8))
    across, along = flashpool.report(model, torch.randn(50, 8), torch.randint(50, (2, 400))).poolings
    assert (along.call, along.reached_by) == ("index_add(sum of 400 gathered rows)", ("back end",))
    assert along.kernel and along.pytorch_seconds > 0 and across.flashpool_seconds is None


@pytest.mark.slow
def test_a_converted_model_is_reached_already():
    found = flashpool.report(flashpool.convert(block()), images())
    assert reach(found) == [("3", "flashpool.max_pool2d", ("direct call", "back end"))]
    assert found.poolings[0].pytorch_seconds is None and found.line != ENABLE_LINE


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_reached_by_enable():
    (row,) = flashpool.report(nn.Sequential(torch.jit.script(block())).eval(), images()).poolings
    assert (row.module, row.reached_by) == ("0", ("enable()",))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_leaves_no_gradient(reentrant):
    model = Model(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block())
    x = images().requires_grad_()
    assert flashpool.report(model, x).poolings[0].module == "block.3"
    assert all(each.grad is None for each in (x, *model.parameters()))


@pytest.mark.slow
def test_reports_do_not_use_up_dynamos_compiles():
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in 2, 3, 4:
            found = flashpool.report(nn.Sequential(nn.MaxPool2d(size)).eval(), images())
            assert found.poolings[0].reached_by == EVERY_WAY


def dispatchers_kernels():
    """A dump lists the kernels that are hidden by others too."""
    return {name: torch._C._dispatch_dump(f"aten::{name}") for name in overrides.OVERRIDES}


@isolated()
def test_nothing_is_left_in_the_dispatcher_and_the_model_is_let_go():
    import torch._dynamo  # It registers kernels of its own.

    before, model = dispatchers_kernels(), block()
    assert "enable()" in flashpool.report(model, images()).poolings[0].reached_by
    assert dispatchers_kernels() == before
    with pytest.raises(RuntimeError, match="fourth run"):
        runs = iter(range(3))
        flashpool.report(Model(lambda self, x: F.max_pool2d(x, 2) * next_or_fail(runs)), images())
    assert dispatchers_kernels() == before
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None

    # Nor does it take away what `enable()` puts there meanwhile, or has put there before.
    for model in (
        Model(lambda self, x: F.max_pool2d(x, torch.compiler.disable(flashpool.enable)() or 2)),
        block(),
    ):
        flashpool.report(model, images())
        with flashpool.enabled():
            assert flashpool.explain(F.max_pool2d, images(), 2).backend == "cpu"


def next_or_fail(runs):
    if next(runs, None) is None:
        raise RuntimeError("the fourth run")
    return 1


@isolated()
def test_other_threads_may_pool_while_the_kernels_come_and_go():
    input, done = torch.randn(1, 2, 8, 8, requires_grad=True), threading.Event()
    expected = F.max_pool2d(input, 2)

    def keep_pooling():
        while not done.is_set():
            with torch.inference_mode():
                assert F.max_pool2d(input, 2).equal(expected)
            F.adaptive_avg_pool2d(F.max_pool2d(input, 2), 2)

    with ThreadPoolExecutor(2) as threads:
        poolers = [threads.submit(keep_pooling) for _ in range(2)]
        try:
            for _ in range(100):
                with survey._overridden():
                    assert F.max_pool2d(input, 2).equal(expected)
        finally:
            done.set()
    assert [each.exception() for each in poolers] == [None, None]


@pytest.mark.slow
def test_a_model_may_transform_branch_and_differentiate():
    def forward(self, x):
        mapped = torch.vmap(lambda each: F.max_pool2d(each, 2))(self.layer(x))
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (mapped,))
        return torch.autograd.grad(F.avg_pool2d(chosen, 2).sum(), chosen, create_graph=True)[0]

    model, x = Model(forward, layer=nn.Conv2d(4, 4, 1)), images()
    (site,) = find_sites(model, lambda: model(x))
    assert site.pooling.call.startswith("avg_pool2d") and site.pooling.operands[0].requires_grad


def test_a_model_without_pooling_has_nothing_to_gain():
    found = flashpool.report(nn.Linear(4, 2), torch.randn(3, 4))
    assert found.line is None and repr(found).endswith("Nothing is to be gained. The model ran no pooling.")


def test_the_models_own_error_is_raised_and_its_state_restored():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(100))
    with pytest.raises(RuntimeError, match="too small"):
        flashpool.report(model, images())
    assert model[0].num_batches_tracked == 0 and not torch.nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        (F.max_pool2d, TypeError, "must be a torch.nn.Module, not function"),
        (nn.LazyConv2d(3, 1), ValueError, "weight is lazy"),
        (nn.Conv2d(4, 3, 1, device="meta"), ValueError, "weight is on the meta device"),
    ],
)
def test_refusals(model, error, cause):
    with pytest.raises(error, match=cause):
        flashpool.report(model, images())


def test_a_compiled_model_is_unwrapped():
    found = flashpool.report(torch.compile(nn.MaxPool2d(2).eval(), backend="flashpool"), images())
    assert found.model == "MaxPool2d" and len(found.poolings) == 1


def test_a_way_that_reaches_nothing_shows_no_gain():
    assert "2.00x" not in str(made_up((0.5, 10**8), (0.25, 10**8), reached_by=("back end",)))


def made_up(enabled, back_end, reached_by=EVERY_WAY):
    row = PoolingRow(
        "a.<b>", "max_pool2d(2)", (2, 3, 8, 8), 1, reached_by, (), (), "direct", 0.5, 0.0125, 0.5
    )
    return Report("Net", True, (row,), WayRow(1.0, 10**8), WayRow(*enabled), WayRow(*back_end))


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (made_up((0.5, 10**8), (0.49, 10**8)), f"To run 2.00x as fast, add: {ENABLE_LINE}"),
        (made_up((0.5, 10**8), (0.25, 10**8)), f"To run 4.00x as fast, add: {COMPILE_LINE}"),
        (made_up((1.0, 10**8), (1.0, 6 * 10**7)), f"To keep 40% less for backward, add: {COMPILE_LINE}"),
        (made_up((0.5, 10**8), (0.9, 6 * 10**7)), f"To run 2.00x as fast, add: {ENABLE_LINE}"),
        (made_up((0.98, 10**8), (1.3, 6 * 10**7)), "Nothing is to be gained."),
        (made_up((0.5, 10**8), (1.0, 10**8), ("back end",)), "Nothing is to be gained."),
    ],
)
def test_the_advice(found, advice):
    assert found.advice == advice


def test_a_narrow_terminal_keeps_a_shape_in_one_piece(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    found = made_up((0.5, 10**8), (0.25, 6 * 10**7))
    row = dataclasses.replace(found.poolings[0], shape=(128, 512, 224, 224))
    assert "128x512x224x224" in str(dataclasses.replace(found, poolings=(row,)))


def test_it_prints_as_a_table_in_a_terminal_and_a_notebook(monkeypatch):
    monkeypatch.setenv("COLUMNS", "150")
    found = made_up((0.5, 10**8), (0.25, 6 * 10**7))
    lines = [" ".join(line.split()) for line in str(found).splitlines()]
    assert "a.<b> max_pool2d(2) 2x3x8x8 enable(), convert, back end direct 500 12.5 50%" in lines
    assert "back end 250 4.00x 60.0" in lines and lines[-1] == found.advice
    page = found._repr_html_()
    assert page.count("<table>") == 2 and ">a.&lt;b&gt;</td>" in page and ">4.00x</td>" in page
