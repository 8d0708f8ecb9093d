"""The example that needs no download."""

import numpy as np
from isolation import ROOT, run_python
from PIL import Image


def test_morphology_agrees_with_its_peers_and_saves_a_picture(tmp_path):
    printed = run_python(str(ROOT / "examples" / "morphology.py"), folder=tmp_path)
    assert printed.count(" 0 pixels differ") == 3
    before, after = np.hsplit(np.asarray(Image.open(tmp_path / "morphology.png")), 2)
    assert 0 < (before != after).mean() < 0.2
