"""Files that release 0.1.0 wrote keep loading and give the same results. Never write them again."""

import pickle
from pathlib import Path

import pytest
import torch

import flashpool

STORED = Path(__file__).parent / "stored"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_a_model_that_holds_functions_as_attributes():
    model = pickle.loads((STORED / "functions.pickle").read_bytes())
    held = {name: value for name, value in vars(model).items() if callable(value)}
    assert len(held) == 44
    for name, function in held.items():
        module = flashpool.ops if name.startswith("ops_") else flashpool
        assert function is getattr(module, name.removeprefix("ops_").removeprefix("tool_"))
    assert model.max_pool1d(torch.tensor([[1.0, 3.0, 2.0, 0.0]]), 2).tolist() == [[3.0, 2.0]]
    assert model.explanation.backend == "cpu"


@pytest.mark.parametrize(
    "load",
    [
        lambda: torch.export.load(STORED / "exported.pt2").module(),
        lambda: torch.jit.load(STORED / "traced.pt"),
    ],
    ids=["exported", "traced"],
)
def test_a_graph_that_names_our_operators(load, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    expected = torch.load(STORED / "expected.pt")
    torch.testing.assert_close(load()(expected["input"]), expected["results"])


@pytest.mark.parametrize("text", (STORED / "schemas.txt").read_text().splitlines(), ids=lambda t: t[11:18])
def test_a_schema_gains_only_trailing_arguments_with_defaults(text):
    stored = torch._C.parse_schema(text)
    current = getattr(torch.ops.flashpool, stored.name.partition("::")[2]).default._schema
    assert current.is_backward_compatible_with(stored)
