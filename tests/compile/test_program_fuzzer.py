"""A seeded slice of the program fuzzer, and proof that it can fail."""

from collections import Counter

import pytest
from support.programs.run import MOST_PYTORCHS_OWN, fuzz

from flashpool._torch.models.rewrites import driver, safety


def rules_in_clean_run(seeds, backend):
    verdicts = list(fuzz(seeds, backend))
    for program, _, complaint, is_pytorchs in verdicts:
        assert is_pytorchs or not complaint, f"program {program.seed}: {complaint}\n{program}"
    assert sum(each.is_pytorchs for each in verdicts) <= MOST_PYTORCHS_OWN * len(verdicts)
    return Counter(rule for each in verdicts for rule in each.rules)


def test_a_few_programs_run_clean():
    assert rules_in_clean_run(range(6), "flashpool")


@pytest.mark.slow
def test_programs_that_reach_every_rule_run_clean():
    # The rule for regions needs torchvision, and has a single step.
    rules = {rule.name for rule in driver.RULES} - {"regions_on_kernel"}
    assert rules_in_clean_run(range(6, 300), "flashpool").keys() == rules


@pytest.mark.slow
def test_programs_run_clean_on_their_way_to_inductor():
    assert rules_in_clean_run(range(300, 330), "flashpool_aot")


@pytest.mark.slow
def test_a_missing_check_is_noticed(monkeypatch):
    monkeypatch.setattr(safety, "exposed_saves", lambda *arguments: set())
    assert any(each.complaint and not each.is_pytorchs for each in fuzz(range(1000)))
