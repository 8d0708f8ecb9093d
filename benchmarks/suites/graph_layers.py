"""Graph layers under the back end: attention and edge features, and batches with new sizes at every step."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks import graphs, model_tables, tables
from benchmarks.judging import MEGABYTES_KEPT, Target, against, at_least, at_most
from benchmarks.kit import Benchmark
from benchmarks.networks import Network
from benchmarks.suites.heap_kept import HEAP_KEPT
from benchmarks.suites.whole_models import (
    DYNAMO,
    EAGER,
    INFERENCE,
    SECONDS_FOR_A_ROW,
    TRAINING,
    WAYS,
    WholeModel,
    check,
    step_of,
)
from flashpool._bench.results import OURS, Row, Setting
from flashpool._bench.suites import grid

ON_ONE_THREAD = Setting(one_thread=True), Setting(mode="training", one_thread=True)
WARMING_STEPS, STEPS_IN_A_TURN = 4, 5


class Batches(NamedTuple):
    """A model that never meets the same inputs twice. The engines take turns on each few batches."""

    name: str
    text: str
    build: Callable  # It returns the model, and a function that draws its inputs.

    takes = WholeModel.takes

    def measure(self, setting, device, peers):
        torch.compiler.reset()
        torch.manual_seed(0)
        (model, draw), training = self.build(), setting.mode == "training"
        steps = {
            who: step_of(Network(model, ()), WAYS[who](copy.deepcopy(model).train(training)), training)
            for who in (EAGER, DYNAMO, OURS)
        }

        def turn(step, batches):
            start = time.perf_counter()
            for inputs in batches:
                step(inputs)
            return (time.perf_counter() - start) / len(batches)

        # Both back ends keep their graphs with the same code, and Dynamo limits their number together.
        with torch._dynamo.config.patch(recompile_limit=2 * torch._dynamo.config.recompile_limit):
            for inputs in [draw() for _ in range(WARMING_STEPS)]:
                check({who: step(inputs) for who, step in steps.items()})
            rounds, end = [], time.monotonic() + SECONDS_FOR_A_ROW
            while time.monotonic() < end:
                torch.manual_seed(len(rounds) + 1)
                batches, first = [draw() for _ in range(STEPS_IN_A_TURN)], len(rounds) % len(steps)
                order = [*steps][first:] + [*steps][:first]
                rounds.append({who: turn(steps[who], batches) for who in order})
        # Sizes and the machine's speed differ between the rounds, so only ratios within one are compared.
        eager = statistics.median(each[EAGER] for each in rounds)
        seconds = {
            who: eager * statistics.median(each[who] / each[EAGER] for each in rounds) for who in steps
        }
        return Row(self.name, self.text, setting, seconds=seconds, baseline=EAGER)


def layers(kind, depth, width, nodes, edges):
    text = f"{kind}; {depth} layers of {width}, {edges:,} edges"
    return WholeModel(f"{kind}-{edges}", text, partial(graphs.stack, kind, depth, width, nodes, edges))


def molecules(count, text):
    return [
        Batches(f"{kind}-{count}", f"{kind}; {text}", partial(graphs.molecule_batches, kind, count))
        for kind in ("GINConv", "GINEConv", "GCNConv", "GATConv")
    ]


GAINS = {"GATConv": (2.8, 2.5), "TransformerConv": (3.5, 3), "GATv2Conv": (3, 2.5), "GINEConv": (3, 2.1)}
MEGABYTES = {"GATConv": 160, "TransformerConv": 200}
SAMPLED = Batches("sage-sampled", "GraphSAGE; 15 and 10 neighbours of 512 nodes", graphs.sampled_batches)


def gains(results):
    lines = [
        [call, model_tables.gains(rows, OURS), model_tables.kept(rows[-1], OURS)]
        for call, rows in model_tables.pairs_of(results).items()
    ]
    return tables.table(["model", "gain", "MB kept"], lines)


def target_of(model, setting, bounds):
    return Target(model.name, grid([model], setting), each=bounds)


BENCHMARK = Benchmark(
    "graph layers with attention or edge features, and batches of changing sizes",
    environment=HEAP_KEPT,
    targets=[
        *(
            target_of(layers(kind, 2, 64, 4_000, 48_000), setting, {against(EAGER): at_least(gain)})
            for kind, pair in GAINS.items()
            for setting, gain in zip(ON_ONE_THREAD, pair, strict=True)
        ),
        *(
            target_of(layers(kind, 3, 128, 20_000, 280_000), TRAINING, {MEGABYTES_KEPT: at_most(most)})
            for kind, most in MEGABYTES.items()
        ),
        *(
            target_of(model, setting, {against(EAGER): at_least(1)})
            for model in [*molecules(32, "32 molecules"), SAMPLED]
            for setting in (INFERENCE, TRAINING)
        ),
        *(
            target_of(model, setting, {against(DYNAMO): at_least(1)})
            for model in molecules(1, "one molecule")
            for setting in (INFERENCE, TRAINING)
        ),
    ],
    tables={"graph-layers": gains},
    needs_vision=True,
)
