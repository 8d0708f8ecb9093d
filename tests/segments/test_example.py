"""The GraphSAGE example."""

import re

import pytest
from support.isolation import ROOT, run_python


@pytest.mark.slow
def test_graph_sage_reaches_the_accuracy_of_scatters():
    pytest.importorskip("sklearn")
    printed = run_python(str(ROOT / "examples" / "graph_sage.py"), "--steps", "30")
    scatters, ours = map(float, re.findall(r"accuracy (\S+)%, \S+ ms a step", printed))
    assert ours > 90 and abs(ours - scatters) <= 0.5
