"""A seeded slice of `make fuzz`, and proof that the fuzzer can fail."""

import shlex

import pytest
import torch
import torch.nn.functional as F
from support.calls import Call
from support.fuzz import blocks, run
from support.isolation import run_python

import flashpool

CALL = Call("max_pool2d", (2, 3, 9, 17), "float32", {"kernel_size": 3}, fill="ties", upstream="sliced")


@pytest.mark.slow
def test_a_slice_of_every_family_runs_clean():
    cases = run.LEAST_BLOCK * len(blocks.FAMILIES)
    printed = run_python("-m", "support.fuzz", "--cases", str(cases), FLASHPOOL_BACKEND="cpu")
    assert " 0 failed" in printed and ": backward" in printed


def last_of_a_tie(input, kernel_size):
    return F.max_pool2d(input[..., :15].flip(-1), kernel_size).flip(-1)


def drops_nan(input, kernel_size):
    return F.max_pool2d(input.nan_to_num(-torch.inf, torch.inf, -torch.inf), kernel_size)


@pytest.mark.parametrize(
    ("wrong", "call", "complaint"),
    [
        (last_of_a_tie, CALL, "gradient"),
        (drops_nan, CALL._replace(fill="special", seed=1), "values"),
        (
            lambda input, kernel_size: F.max_pool2d(input.contiguous(), 3),
            CALL._replace(view="channels_last"),
            "strides",
        ),
        (lambda input, kernel_size: input, CALL._replace(fault=("kernel_size", 0)), "accepted"),
    ],
)
def test_a_wrong_implementation_is_caught(wrong, call, complaint, monkeypatch):
    monkeypatch.setattr(flashpool, "max_pool2d", wrong)
    with pytest.raises(AssertionError, match=complaint):
        call.check()


def test_a_failure_prints_the_call_that_repeats_it(capsys):
    combinations = blocks.combinations(0)[: len(blocks.FAMILIES)]
    cases = [case for combination in combinations for case in blocks.block(0, combination, 10)]
    for case in cases:
        run.report(case, "wrong")
    commands = capsys.readouterr().out.splitlines()[1::2]
    # Their texts are compared, because a NaN equals nothing.
    assert repr([blocks.Case.parse(shlex.split(command)[-1]) for command in commands]) == repr(cases)
