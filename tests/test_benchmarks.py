"""The maintainers' side of the benchmark: targets, added suites and the docs' tables."""

import json
from dataclasses import replace

import pytest
import torch

import flashpool
from benchmarks import pages, registry
from benchmarks.__main__ import main
from benchmarks.judging import Target, against, at_least
from benchmarks.kit import Benchmark, Lineup, contest
from flashpool._bench import machine, rows, timing
from flashpool._bench.results import OURS, Results, Row, Setting
from flashpool._bench.suites import SUITES, grid


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(rows, "PAUSE_BETWEEN_ENGINES", 0)


def bench(tmp_path, *arguments):
    main([*arguments, "--json", str(tmp_path / "results.json")])
    return json.loads((tmp_path / "results.json").read_text())


def made_up(suite):
    seconds = {"flashpool": 1.0, "PyTorch": 20.0, "OpenVINO": 4.0, "floor": 0.5}
    measured = [
        Row(case.name, case.call, setting, "cpu: any", 100, dict(seconds), {"flashpool": 100})
        for case, setting in SUITES[suite].entries
    ]
    return Results("cpu", machine.describe(), rows=measured)


def judged(results, subject):
    registry.judge(results)
    figures = [figure for figure in results.figures if figure.subject == subject]
    return [(figure.quantity, figure.value, figure.met, figure.worst) for figure in figures]


def test_targets_need_all_their_rows():
    results, subject = made_up("workloads"), "workloads: inference, float32, default layout"
    results.rows[1].seconds["OpenVINO"] = 0.9
    assert judged(replace(results, rows=results.rows[1:], figures=[]), subject) == []
    assert judged(results, subject) == [
        ("against PyTorch, mean", pytest.approx(20), True, ""),
        ("against the best peer, mean", pytest.approx((4**16 * 0.9) ** (1 / 17)), True, ""),
        ("time over the floor, mean", pytest.approx(2), False, ""),
        ("against PyTorch, worst", 20, True, "resnet-stem"),
        ("against the best peer, worst", 0.9, False, "resnet-stem-b1"),
    ]


def test_the_sweep_is_judged_on_its_long_calls():
    results = made_up("sweep")
    results.rows[3].seconds |= {"flashpool": 500e-6, "PyTorch": 99e-6}
    results.rows[7].seconds |= {"flashpool": 110e-6, "PyTorch": 100e-6}
    assert judged(results, "sweep: calls of 100 µs or more") == [
        ("time over PyTorch's, worst", pytest.approx(1.1), False, results.rows[7].case)
    ]


def test_the_recorded_targets_of_the_packages_suites_are_those_in_the_table():
    for name in SUITES.keys() & pages.SHOWN:
        stored = pages.recorded()[name]
        of_rows = replace(stored, figures=[])
        registry.judge(of_rows)
        probed = [replace(figure, target=None) for figure in stored.figures[len(of_rows.figures) :]]
        again = replace(stored, figures=probed)
        registry.judge(again)
        assert [each.target for each in again.figures] == [each.target for each in stored.figures], name


def test_every_target_is_measured_by_a_suite():
    measured = {(case.name, each) for suite in SUITES.values() for case, each in suite.entries}
    for target in registry.targets.CPU_TARGETS:
        assert {(case.name, setting) for case, setting in target.entries} <= measured, target.group


def test_the_docs_tables_come_from_the_results():
    results = made_up("workloads")
    results.rows[0].seconds["PyTorch"] = 20.0 * 2**17
    registry.judge(results)
    names = "overview", "misses", "origin"
    page = "".join(f"<!-- figures: {name} -->\nstale\n<!-- /figures -->\n" for name in names)
    text = pages.rewritten(page, {"workloads": results})
    assert "stale" not in text and results.machine["machine"]["processor"] in text
    assert "| 17 | **40x** (20 to 2621440) | **4x** (4 to 4) | **2x** (2 to 2) |" in text
    assert "| time over the floor, mean | 2x | at most 1.5x |" in text


def add_erosion(monkeypatch, peer):
    engines = {
        OURS: lambda image: flashpool.min_pool1d(image, 2),
        "negation": lambda image: -torch.max_pool1d(-image, 2),
        "peer": peer,
    }
    case = contest("erode", "minimum of 2", lambda _: Lineup([torch.randn(2, 3, 8)], engines))
    entries = grid([case], Setting(mode="training"))
    benchmark = Benchmark(
        "erosion", targets=[Target("erosion", entries, each={against("peer"): at_least(0)})]
    )
    monkeypatch.setitem(registry.ADDED, "erosion", benchmark)
    monkeypatch.setitem(registry.EVERY_SUITE, "erosion", benchmark)


def test_an_added_suite_is_checked_timed_and_judged(monkeypatch, tmp_path):
    add_erosion(monkeypatch, lambda image: image.unflatten(-1, (4, 2)).amin(-1))
    results = bench(tmp_path, "erosion")
    (row,), (figure,) = results["rows"], results["figures"]
    assert row["seconds"].keys() == {OURS, "negation", "peer", "floor"} and row["baseline"] == "negation"
    assert row["kernel"].startswith("cpu: ") and row["bytes_kept"][OURS] == 2 * 3 * 4
    assert figure["value"] == row["seconds"]["peer"] / row["seconds"][OURS] and figure["met"]
    (row,) = bench(tmp_path, "erosion", "--mode", "inference")["rows"]
    assert row["setting"]["mode"] == "inference"


def test_a_wrong_peer_fails_an_added_suite(monkeypatch, tmp_path):
    add_erosion(monkeypatch, lambda image: image[..., ::2])
    with pytest.raises(SystemExit, match="peer differs"):
        bench(tmp_path, "erosion")


def test_flags_narrow_a_suite(tmp_path):
    results = bench(tmp_path, "calls", "--part", "2/2")
    assert [row["case"] for row in results["rows"]] == ["tiny-avg", "tiny-global"] and not results["figures"]
    assert [row["case"] for row in bench(tmp_path, "calls", "--match", "global")["rows"]] == ["tiny-global"]
    for row, seconds in zip(results["rows"], (0.0, 1.0), strict=True):
        row["seconds"]["flashpool"] = seconds + 1e-9
    (tmp_path / "earlier.json").write_text(json.dumps(results))
    (row,) = bench(tmp_path, "calls", "--lost-in", str(tmp_path / "earlier.json"))["rows"]
    assert row["case"] == "tiny-global"


@pytest.mark.slow
def test_calls_are_timed_under_enable_in_a_process_of_their_own(tmp_path):
    measured = bench(tmp_path, "sweep-enabled", "--part", "1/200")["sweep"]
    assert len(measured) == 5 and any(row["kernel"].startswith("cpu: ") for row in measured)
    assert all(row["seconds"].keys() == {OURS, "PyTorch"} or row["excused"] for row in measured)
