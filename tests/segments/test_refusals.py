"""Bad input to `segment_pool` gets an error that names the entry, and reaches no memory outside a tensor."""

import pytest
import torch
from support.marks import quick_first

import flashpool


def numbers(*entries):
    return torch.tensor(entries, dtype=torch.int64)


GOOD = {"input": torch.ones(4, 19), "index": numbers(0, 2, 1, 2), "size": 3, "gather": numbers(3, 0, 1, 1)}
BY_OFFSETS = {"index": None, "size": None, "reduce": "sum", "weights": torch.ones(4)}
WRONG_ENTRIES = [
    ({"index": numbers(0, 3, 1, 2)}, r"index\[1\] is 3, .* less than 3"),
    ({"index": numbers(0, 1, -1, 2)}, r"index\[2\] is -1"),
    ({"index": numbers(0, 1, 2, 2**32)}, r"index\[3\] is 4294967296"),
    ({"index": numbers(-2, -2, -2, -2), "size": None}, r"index\[0\] is -2"),
    ({"gather": numbers(0, 1, 4, 2)}, r"gather\[2\] is 4, .* less than 4"),
    ({"gather": numbers(-(2**63), 1, 1, 2)}, r"gather\[0\] is -9223372036854775808"),
    ({"input": torch.ones(4), "index": numbers(0, 3, 1, 2)}, r"index\[1\] is 3"),
    ({"input": torch.ones(4), "gather": numbers(0, 1, 9, 2)}, r"gather\[2\] is 9"),
    ({"input": torch.ones(4, 0), "index": numbers(0, 3, 1, 2)}, r"index\[1\] is 3"),
    ({"input": torch.ones(0, 19)}, "no row"),
    ({"size": 0}, "no segment"),
    ({"index": numbers(-1, 3, 1, 2), "mask": numbers(0, 1, 1, 1).bool()}, r"index\[1\] is 3"),
    ({"size": 0, "mask": numbers(0, 0, 1, 1).bool()}, r"index\[2\] is 1"),
    ({"index": numbers(0, -1, 1, 2).view(torch.uint64)}, r"index\[1\] is 18446744073709551615"),
    (BY_OFFSETS | {"offsets": numbers(1, 2, 4)}, r"offsets\[0\] is 1, .* must be 0"),
    (BY_OFFSETS | {"offsets": numbers(0, 3, 2, 4)}, r"offsets\[2\] is 2, .* before it, 3"),
    (BY_OFFSETS | {"offsets": numbers(0, 2**62, 4)}, r"offsets\[2\] is 4"),
    (BY_OFFSETS | {"offsets": numbers(0, 2, 3)}, r"offsets\[2\] is 3, .* must be 4"),
    (BY_OFFSETS | {"offsets": numbers(0, 2, 5)}, r"offsets\[2\] is 5, .* must be 4"),
]
WRONG_ARGUMENTS = [
    ({"offsets": numbers(0, 1, 2, 4)}, ValueError, "both index and offsets"),
    ({"index": None}, ValueError, "neither index nor offsets"),
    ({"index": numbers(0, 1)}, RuntimeError, "index has 2 entries, but it must have 4"),
    ({"index": torch.zeros(4)}, RuntimeError, "index has dtype float32"),
    ({"index": torch.zeros(4), "size": None}, RuntimeError, "index has dtype float32"),
    ({"index": GOOD["index"][:, None]}, RuntimeError, r"index has shape \(4, 1\)"),
    ({"index": [0, 2, 1, 2]}, TypeError, "index"),
    ({"index": GOOD["index"].to("meta")}, RuntimeError, "index is on meta"),
    ({"gather": GOOD["gather"].bool()}, RuntimeError, "gather has dtype bool"),
    ({"mask": GOOD["index"]}, RuntimeError, "mask has dtype int64"),
    ({"mask": torch.ones(4, 19).bool()}, RuntimeError, r"mask has shape \(4, 19\)"),
    ({"mask": torch.ones(3).bool()}, RuntimeError, "mask has 3 entries, but it must have 4"),
    ({"mask": torch.ones(5).bool(), "size": None}, RuntimeError, "mask has 5 entries, but it must have 4"),
    ({"index": GOOD["index"][:, None].expand(4, 19)}, RuntimeError, r"index has shape \(4, 19\)"),
    ({"dim": 2}, IndexError, "dim is 2, .* from -2 to 1"),
    ({"dim": (0, 1)}, TypeError, "dim is"),
    ({"weights": torch.ones(4, 3)}, RuntimeError, r"weights has shape \(4, 3\)"),
    ({"weights": torch.ones(4, 19, 1)}, RuntimeError, r"weights has shape \(4, 19, 1\)"),
    ({"weights": torch.ones(())}, RuntimeError, r"weights has shape \(\)"),
    ({"reduce": "quantile"}, ValueError, "q is None"),
    ({"q": 0.5}, ValueError, "q is 0.5"),
    ({"reduce": "median", "interpolation": "cubic"}, ValueError, "interpolation is 'cubic'"),
    ({"reduce": "quantile", "q": 0.3, "return_indices": True}, ValueError, "interpolates"),
    ({"min_count": -1}, ValueError, "min_count is -1"),
    ({"index": None, "offsets": numbers(0, 4)}, RuntimeError, "offsets has 2 entries, but a size of 3"),
    (BY_OFFSETS | {"offsets": numbers()}, RuntimeError, "offsets is empty"),
    ({"weights": torch.ones(3)}, RuntimeError, "weights has 3 entries"),
    ({"weights": torch.ones(4).double()}, RuntimeError, "weights has dtype float64"),
    ({"weights": torch.ones(4), "reduce": "max"}, ValueError, "weights go with"),
    ({"weights": torch.ones(4), "reduce": "max", "return_indices": True}, ValueError, "weights go with"),
    ({"reduce": "norm"}, ValueError, "reduce is 'norm'"),
    ({"return_indices": True}, ValueError, "return_indices goes with"),
    ({"correction": 1}, ValueError, "only var and std take one"),
    ({"correction": -1, "reduce": "var"}, ValueError, "correction is -1"),
    ({"input": torch.ones(())}, RuntimeError, "input has no dimensions"),
    ({"input": torch.ones(4, 2).to_sparse()}, Exception, "input"),
    ({"input": torch.ones(4, dtype=torch.complex64), "reduce": "max"}, NotImplementedError, "complex64"),
    ({"size": 2.5}, TypeError, "size is 2.5"),
    ({"size": -1}, RuntimeError, "size is -1"),
    ({"size": 2**50}, RuntimeError, "cannot be allocated"),
    ({"size": 2**56}, RuntimeError, "allocated"),
    ({"size": None, "index": numbers(0, 1, 2**50, 2)}, RuntimeError, r"cannot be allocated.*index\[2\]"),
    ({"size": None, "index": numbers(0, 1, 2, 2**62)}, RuntimeError, "too large"),
    ({"size": None, "index": numbers(0, 1, 2, 2**63 - 1)}, RuntimeError, "too large"),
]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(("changes", "complaint"), WRONG_ENTRIES, ids=[each[1] for each in WRONG_ENTRIES])
def test_a_wrong_entry_is_named(changes, complaint, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    with pytest.raises(IndexError, match=f"segment_pool: .*{complaint}"):
        flashpool.segment_pool(**GOOD | changes)


@pytest.mark.parametrize(
    ("changes", "error", "complaint"), WRONG_ARGUMENTS, ids=[each[2] for each in WRONG_ARGUMENTS]
)
def test_a_wrong_argument_is_named(changes, error, complaint):
    with pytest.raises(error, match=f"segment_pool: .*{complaint}"):
        flashpool.segment_pool(**GOOD | changes)


@pytest.mark.parametrize("name", ["input", "index", "gather"])
def test_a_tensor_whose_storage_has_shrunk_is_refused(name):
    shrunk = GOOD[name].clone()
    shrunk.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage"):
        flashpool.segment_pool(**GOOD | {name: shrunk, "size": None})


@pytest.mark.parametrize("name", ["index", "gather", "offsets"])
@pytest.mark.parametrize(
    "case", quick_first(1, [("mean", 19), ("max", 19), ("std", 19), ("max", 3)]), ids=str
)
def test_an_entry_that_changes_before_backward_is_refused(name, case):
    input = torch.ones(4, case[1], requires_grad=True)
    guides = {"offsets": numbers(0, 1, 2, 4)} if name == "offsets" else {"index": numbers(0, 2, 1, 2)}
    guides["gather"] = numbers(3, 0, 1, 1)
    pooled = flashpool.segment_pool(input, reduce=case[0], size=3, **guides).sum()
    guides[name].numpy()[1] = -(10**12)  # Autograd does not see this.
    with pytest.raises(IndexError, match=rf"{name}\[1\] is -1000000000000"):
        pooled.backward(retain_graph=True)
    guides[name][1] = 1
    with pytest.raises(RuntimeError, match="inplace"):
        pooled.backward()
