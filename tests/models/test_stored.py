"""Files that users have stored keep loading, and give the same results.

Each folder of stored/ holds what flashpool wrote at one format version. Never write those files again: add a
folder. tests/test_bench.py opens the benchmark's results, and test_interface.py version 1's modules.
"""

import dataclasses
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from support.isolation import run_python

import flashpool

STORED = Path(__file__).parent / "stored"
# Between them these name every operator of format version 2. Most return their gradients too.
GRAPHS = sorted(path.stem for path in (STORED / "2" / "exported").iterdir())

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def on_the_cpu_kernels(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")


def load(name):
    path = STORED / name
    return (
        pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else torch.load(path, weights_only=False)
    )


def schemas(version):
    return map(torch._C.parse_schema, (STORED / version / "schemas.txt").read_text().splitlines())


def operators_in(graph):
    names = (str(node.target).split(".") for node in graph.graph.nodes if node.op == "call_function")
    return {f"flashpool::{name[1]}" for name in names if name[0] == "flashpool"}


# Format version 1


def test_a_model_that_holds_functions_as_attributes():
    model = load("1/functions.pickle")
    held = {name: value for name, value in vars(model).items() if callable(value)}
    assert len(held) == 44
    for name, function in held.items():
        module = flashpool.ops if name.startswith("ops_") else flashpool
        assert function is getattr(module, name.removeprefix("ops_").removeprefix("tool_"))
    assert model.max_pool1d(torch.tensor([[1.0, 3.0, 2.0, 0.0]]), 2).tolist() == [[3.0, 2.0]]
    assert model.explanation.backend == "cpu"


@pytest.mark.parametrize(
    "open_graph",
    [
        lambda: torch.export.load(STORED / "1" / "exported.pt2").module(),
        lambda: torch.jit.load(STORED / "1" / "traced.pt"),
    ],
    ids=["exported", "traced"],
)
def test_a_graph_that_names_our_operators(open_graph):
    expected = load("1/expected.pt")
    torch.testing.assert_close(open_graph()(expected["input"]), expected["results"])


# Format version 2


def test_every_function_is_the_public_one():
    held = load("2/functions.pickle")
    assert len(held) == 52
    for name, value in held.items():
        assert value is pkgutil.resolve_name(name), name


def test_the_back_ends_are_those_that_torch_compile_finds():
    held = load("2/backends.pickle")
    assert held == {name: torch._dynamo.lookup_backend(name) for name in ("flashpool", "flashpool_inductor")}


def test_an_explanation_keeps_its_fields():
    stored = load("2/records.pickle")
    explanation = stored["explanation"]
    assert type(explanation) is type(flashpool.explain(flashpool.max_pool2d, torch.ones(1, 1, 2, 2), 2))
    assert dataclasses.asdict(explanation).items() >= stored["fields"]["explanation"].items()
    assert "separable" in repr(explanation) and explanation.saved_bytes == 36


def test_a_report_keeps_its_fields_and_prints():
    stored = load("2/records.pickle")
    report, fields = stored["report"], stored["fields"]["report"]
    assert (report.model, report.training, report.line) == ("Sequential", True, stored["line"])
    rows = [*report.poolings, *report.ways.values()]
    expected = [*fields["poolings"], fields["as_it_is"], fields["enabled"], fields["back_end"]]
    for row, values in zip(rows, expected, strict=True):
        assert {name: getattr(row, name) for name in values} == values
    assert report.advice == stored["advice"] and "4x16x64x64" in str(report)


def test_a_warning_keeps_its_class_and_text():
    warning = load("2/records.pickle")["warning"]
    assert type(warning) is flashpool.FallbackWarning
    assert str(warning) == "max_pool2d ran on PyTorch's operators"


def test_every_class_of_module_keeps_its_attributes():
    modules = {each["text"]: each["module"] for each in load("2/modules.pt")}
    assert len({type(module) for module in modules.values()}) == 27
    for text, module in modules.items():
        assert type(module) is getattr(flashpool.nn, text.partition("(")[0])
        assert repr(module) == text


@pytest.mark.parametrize(
    "kind", ["Max", "Min", "Avg", "LP", "Adaptive", "Fractional", "Pool", "Segment", "RoI"]
)
def test_modules_give_their_results(kind):
    calls = [each for each in load("2/modules.pt") if each["text"].startswith(kind)]
    results = {each["text"]: each["module"](*each["arguments"]) for each in calls}
    assert results
    torch.testing.assert_close(results, {each["text"]: each["results"] for each in calls})


def test_a_converted_model_pools_and_reverts():
    stored = load("2/converted.pt")
    model, input = stored["model"], stored["input"]
    assert all(type(pool) is getattr(flashpool.nn, type(pool).__name__) for pool in model[3:])
    torch.testing.assert_close(model(input), stored["result"])
    flashpool.revert(model)
    assert all(type(module) is getattr(torch.nn, type(module).__name__) for module in model)
    torch.testing.assert_close(model(input), stored["result"])


@pytest.fixture(scope="module")
def graphs():
    return load("2/graphs.pt")


def test_the_graphs_name_every_operator(graphs):
    assert sorted(graphs) == GRAPHS
    named = set().union(*(operators_in(each["graph"]) for each in graphs.values()))
    assert named == {schema.name for schema in schemas("2")}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_pickled_graph_gives_its_results(graphs, name):
    stored = graphs[name]
    torch.testing.assert_close(stored["graph"](*stored["inputs"]), stored["results"])


@pytest.mark.parametrize("name", GRAPHS)
def test_an_exported_graph_gives_its_results(graphs, name):
    stored, program = graphs[name], torch.export.load(STORED / "2" / "exported" / f"{name}.pt2")
    assert operators_in(program) == operators_in(stored["graph"])
    torch.testing.assert_close(program.module()(*stored["inputs"]), stored["results"])


# Both versions


@pytest.mark.parametrize(
    "stored",
    [pytest.param(schema, id=f"{version}-{schema.name}") for version in "12" for schema in schemas(version)],
)
def test_a_schema_gains_only_trailing_arguments_with_defaults(stored):
    current = getattr(torch.ops.flashpool, stored.name.partition("::")[2]).default._schema
    assert current.is_backward_compatible_with(stored)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expression", "printed"),
    [
        ("1/functions.pickle", "stored.explanation.backend", "cpu"),
        ("1/converted.pickle", "stored[0].kernel_size", "3"),
        ("2/functions.pickle", "stored['flashpool.segment_pool'].__name__", "segment_pool"),
        ("2/backends.pickle", "stored['flashpool_inductor'].__name__", "flashpool_inductor"),
        ("2/records.pickle", "stored['report'].poolings[0].kernel", "strips"),
        ("2/modules.pt", "stored[-1]['module'](*stored[-1]['arguments']).shape", "torch.Size([3, 2, 3, 2])"),
    ],
)
def test_a_pickle_opens_where_flashpool_has_not_been_imported(name, expression, printed):
    """A plain pickle opens without torch having been imported either."""
    reader = (
        "import pickle; stored = pickle.load(file)"
        if name.endswith(".pickle")
        else "import torch; stored = torch.load(file, weights_only=False)"
    )
    script = f"file = open({name!r}, 'rb'); {reader}; print({expression})"
    assert run_python("-c", script, folder=STORED).strip() == printed
