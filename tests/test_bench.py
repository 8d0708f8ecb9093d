"""The benchmark's machinery. What it measures is not asserted: targets are for a quiet machine."""

import json
import random
import runpy
import time
import types

import pytest
import torch
import torch.nn.functional as F
from isolation import ROOT, run_python

import flashpool
from flashpool import _dispatch
from flashpool._bench import cases, demo, peers, probes, rows, suites, targets, timing
from flashpool._bench.trial import Setting, Trial
from flashpool._cli import main
from flashpool._cpu.jit import launch

SMALL = "max_pool2d(1x1x24x24, 3, 1, 1)"


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(rows, "PAUSE_BETWEEN_ENGINES", 0)
    monkeypatch.delitem(peers.PEERS, peers.COMPILE)


def bench(tmp_path, *arguments):
    main(["bench", *arguments, "--json", str(tmp_path / "results.json")])
    return json.loads((tmp_path / "results.json").read_text())


def made_up_rows(ours=1.0):
    seconds = {"flashpool": ours, "PyTorch": 20.0, "OpenVINO": 4.0, "floor": 0.5}
    return [
        rows.Row(case.name, case.call, setting, "cpu: any", 100, dict(seconds), {"flashpool": 100})
        for case, setting in suites.vary(suites.entries_of("workloads", "cpu"), {})
    ]


def test_a_call_is_timed_in_both_layouts_and_modes(tmp_path, capsys):
    results = bench(tmp_path, "max_pool2d(2x3x16x16, 3, stride=2)")
    assert results["format"] == 1
    assert [(row["setting"]["mode"], row["setting"]["layout"]) for row in results["rows"]] == [
        (mode, layout) for mode in ("inference", "training") for layout in ("default", "channels_last")
    ]
    for row in results["rows"]:
        assert row["kernel"].startswith("cpu: ")
        assert row["seconds"].keys() == {"flashpool", "PyTorch", "floor"}
    outputs = 2 * 3 * 7 * 7
    assert results["rows"][-1]["bytes_kept"] == {
        "flashpool": outputs,
        "PyTorch": 4 * 2 * 3 * 16 * 16 + 8 * outputs,
    }
    assert "training, float32, channels-last" in capsys.readouterr().out
    text = (tmp_path / "results.json").read_text()
    assert suites.Report.from_json(text).to_json() == text


def test_every_kind_of_call_passes_its_check(tmp_path):
    calls = [
        "max_unpool1d(2x3x9, 2)",
        "fractional_max_pool2d(1x2x9x9, 2, 5)",
        "min_pool2d(3x9x9, 2, 2, 'same')",
    ]
    results = bench(tmp_path, *calls, "--layout", "default", "--mode", "training", "--dtype", "bfloat16")
    assert ["PyTorch" in row["seconds"] for row in results["rows"]] == [True, True, False]


def test_peers_are_checked_timed_or_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(peers.PEERS, "Absent", peers.Peer(None, ("not_a_module",)))
    monkeypatch.setitem(peers.PEERS, "Wrong", peers.Peer(lambda trial: [torch.neg]))
    calls = SMALL, "avg_pool2d(1x1x24x24, (3, 5), 1, (1, 2))", "adaptive_max_pool1d(2x3x40, 1)"
    plane, mean, row = bench(tmp_path, *calls, "--peers", "--layout", "default", "--mode", "inference")[
        "rows"
    ]
    assert {"ONNX Runtime", "OpenCV"} <= plane["seconds"].keys() & mean["seconds"].keys()
    assert "ONNX Runtime" in row["seconds"] and "OpenCV" in row["excused"]
    assert "Wrong" not in plane["seconds"] and "differs" in plane["excused"]["Wrong"]
    assert "Absent is left out" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["inference", "training"])
def test_a_wrong_result_is_never_timed(mode, monkeypatch, tmp_path):
    def wrong(input, *arguments):
        right = F.max_pool2d(input, *arguments)
        return 2 * right - right.detach() if mode == "training" else right.nextafter(right + 1)

    monkeypatch.setattr(flashpool, "max_pool2d", wrong)
    monkeypatch.setattr(Trial, "kernels", str)
    with pytest.raises(SystemExit, match="flashpool differs from PyTorch"):
        bench(tmp_path, SMALL, "tiny-avg", "--mode", mode, "--layout", "default")
    assert [row["case"] for row in json.loads((tmp_path / "results.json").read_text())["rows"]] == [
        "tiny-avg"
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet"], "is not a suite"),
        (["max_pool2d(1x1x4x4, two)"], "must be Python literals"),
        (["max_pool2d(1x1x4x4, 0)"], "kernel_size"),
        (["densenet", "--mode", "indices"], "nothing to measure"),
        (["--json", "/no/such/folder/results.json"], "does not exist"),
    ],
)
def test_a_bad_command_says_what_is_wrong(arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["bench", *arguments])


def test_targets_need_all_their_rows():
    measured = made_up_rows()
    measured[1].seconds["OpenVINO"] = 0.9
    subject = "workloads: inference, float32, default layout"
    figures = [figure for figure in targets.judge(measured, targets.CPU_TARGETS) if figure.subject == subject]
    assert [(figure.quantity, figure.value, figure.met, figure.worst) for figure in figures] == [
        ("against PyTorch, mean", pytest.approx(20), True, ""),
        ("against the best peer, mean", pytest.approx((4**16 * 0.9) ** (1 / 17)), True, ""),
        ("time over the floor, mean", pytest.approx(2), False, ""),
        ("against PyTorch, worst", 20, True, "resnet-stem"),
        ("against the best peer, worst", 0.9, False, "resnet-stem-b1"),
    ]
    assert subject not in [figure.subject for figure in targets.judge(measured[1:], targets.CPU_TARGETS)]


def test_every_case_is_valid_and_can_be_typed_back():
    rng = random.Random(0)
    assert suites.SUITES.keys() == {"sweep", *targets.CPU_TARGETS, *probes.PROBES}
    for case in [*cases.NAMED.values(), *(cases.random_case(rng) for _ in range(50))]:
        assert cases.Case.parse(case.call, case.name) == case
        input = torch.empty(case.shape, device="meta")
        operands = [input, input.long()] if case.family == "max_un" else [input]
        assert getattr(flashpool, case.operator)(*operands, *case.arguments, **dict(case.keywords)).numel()


def test_compiles_are_counted(monkeypatch):
    monkeypatch.setattr(probes, "NEW_SIZES", 1)
    monkeypatch.setattr(launch, "_compile", launch._compile.__wrapped__)
    _dispatch.forget()
    assert probes.count_compiles() > 0


def test_the_gpu_method_on_stand_ins_for_cuda(monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(L2_cache_size=500)
    )
    monkeypatch.setattr(timing, "GPU_LEAST_BYTES", 0)
    # Any name but "cpu" takes the GPU's path, and this one keeps the tensors here.
    row = rows.measure(cases.Case.parse(SMALL), Setting(mode="training"), "cpu:0")
    assert row.call == "max_pool2d(2x1x24x24, 3, 1, 1)"
    assert row.seconds["floor"] == pytest.approx(4 * (2 * 24 * 24 * 4) / timing.copy_rate("cpu:0"))
    assert 0 < row.seconds["flashpool"] < 1


def test_the_docs_tables_come_from_a_report():
    script = runpy.run_path(str(ROOT / "scripts" / "report.py"))
    report = suites.Report("cpu", suites.machine.describe(), rows=made_up_rows())
    report.figures = targets.judge(report.rows, targets.CPU_TARGETS)
    page = "".join(
        f"<!-- figures: {name} -->\nstale\n<!-- /figures -->\n"
        for name in ("headline", "workloads", "missed")
    )
    text = script["rewritten"](page, {"workloads": report})
    assert "stale" not in text and report.machine["machine"]["processor"] in text
    assert "| inference, default layout | 20x | 4x | 2x |" in text
    assert "| time over the floor, mean | 2x | at most 1.5x | **missed** |" in text


def test_the_demo_names_the_kernel_and_the_bytes_kept(capsys):
    demo.main()
    printed = capsys.readouterr().out
    assert "cpu: " in printed and f"{8 * 64 * 56 * 56:,} B" in printed


def test_info_runs_as_a_module():
    printed = run_python("-m", "flashpool", "info")
    assert torch.__version__ in printed and "back end: cpu" in printed and "threads" in printed
