"""The benchmark's machinery. What it measures is not asserted: targets are for a quiet machine."""

import json
import subprocess
import sys
import time
import types

import pytest
import torch
import torch.nn.functional as F
from support.isolation import ROOT, run_python

import flashpool
from benchmarks import demo
from benchmarks.reading import results_from
from flashpool._bench import cases, peers, probes, rows, sweep, timing
from flashpool._bench.results import Bound, Figure, Setting
from flashpool._bench.suites import SUITES
from flashpool._bench.trial import Trial, WindowTrial
from flashpool._cli import SETTINGS, main
from flashpool._engine import dispatch
from flashpool._jit import launch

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
    assert results_from(text).to_json() == text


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
        (["max_pool2d(1x1x4x4.neg(), 2)"], "only slices"),
    ],
)
def test_a_bad_command_says_what_is_wrong(arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["bench", *arguments])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dtpye", "float32"], "unrecognized arguments: --dtpye"),
        (["vgg", "--dtype", "float32,float8"], "'float8' is not among float32"),
        (["--json", "/no/such/folder/results.json"], "does not exist"),
        (["--json", "."], "is a folder"),
    ],
)
def test_a_wrong_flag_is_refused_with_the_right_usage_before_torch_loads(arguments, cause):
    script = "import sys; sys.modules['torch'] = None; from flashpool._cli import main; main()"
    command = [sys.executable, "-c", script, "bench", *arguments]
    finished = subprocess.run(command, cwd=ROOT / "src", capture_output=True, text=True)
    assert finished.returncode == 2
    assert finished.stderr.startswith("usage: flashpool bench") and cause in finished.stderr


def test_help_lists_the_suites_and_the_named_cases(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("--dtype", *SUITES, *cases.NAMED))


@pytest.mark.parametrize(
    "shape", ["(2, 8, 32, 32)", "[2, 8, 32, 32]", "torch.Size([2, 8, 32, 32])", " (2,8,32,32,)"]
)
def test_a_shape_may_be_pasted_as_python_prints_it(shape):
    assert cases.Case.parse(f"F.max_pool2d({shape}, (2, 3))").call == "max_pool2d(2x8x32x32, (2, 3))"


def test_other_spellings_and_names_after_flags(tmp_path):
    flags = "--dtype", "bf16,torch.float32", "--layout", "channels-last", "--mode", "eval"
    measured = bench(tmp_path, "tiny-max", *flags, "tiny-avg")["rows"]
    assert [(row["case"], Setting(**row["setting"])) for row in measured] == [
        (name, Setting(dtype, "channels_last"))
        for name in ("tiny-max", "tiny-avg")
        for dtype in ("bfloat16", "float32")
    ]


@pytest.mark.parametrize(
    ("written", "strides"),
    [
        ("2x8x4x6[:, 1:5]", (192, 24, 6, 1)),
        ("2x4x6x4.transpose(-2, -1)", (96, 24, 1, 4)),
        ("1x4x4x8[..., 1:-1].expand(2, -1, -1, -1)", (0, 32, 8, 1)),
    ],
)
def test_a_view_reaches_the_function_as_a_view(written, strides):
    case = cases.Case.parse(f"avg_pool2d({written}, 2)")
    (input,) = WindowTrial(case, Setting(mode="training")).operands
    assert (input.shape, input.stride()) == ((2, 4, 4, 6), strides)
    assert case.measure(Setting(mode="training"), "cpu", ()).over_floor > 0


def stored_results(version):
    return (ROOT / "tests" / "models" / "stored" / version / "bench.json").read_text()


def test_results_of_format_version_1_still_open():
    results = results_from(stored_results("1"))
    row = results.rows[0]
    assert (row.case, row.setting, row.speedup()) == ("tiny-max", Setting(), pytest.approx(3.855 / 5.408))
    assert results.figures[-1] == Figure(
        "one window on 300 new sizes", "compiles", 6, Bound("at most", 8), ""
    )


def test_results_of_format_version_2_still_open_whole():
    stored = json.loads(stored_results("2"))
    again = json.loads(results_from(stored_results("2")).to_json())
    assert again["machine"] == stored["machine"] and (len(again["rows"]), len(again["figures"])) == (2, 4)
    for section in ("rows", "figures"):
        for now, then in zip(again[section], stored[section], strict=True):
            assert now.items() >= then.items()


def test_every_documented_suite_is_known():
    names = "workloads dtypes avx2 indices models sweep family features windows scaling threads calls"
    assert all(SUITES[name].entries or SUITES[name].probes for name in names.split())


def test_every_case_is_valid_and_can_be_typed_back():
    for case in [*cases.NAMED.values(), *(case for case, _ in SUITES["sweep"].entries)]:
        assert cases.Case.parse(case.call, case.name) == case
        input = case.viewed(torch.empty(case.shape, device="meta"))
        operands = [input, input.long()] if case.family == "max_un" else [input]
        assert getattr(flashpool, case.operator)(*operands, *case.arguments, **dict(case.keywords)).numel()


def test_the_sweep_has_every_dtype_and_the_awkward_shapes():
    entries = SUITES["sweep"].entries
    assert len(entries) == 1000 and entries == sweep.entries()
    assert {setting.dtype for _, setting in entries} == set(SETTINGS["dtype"])
    kinds = [
        lambda case, _: case.view,
        lambda case, _: case.rank == 1 and case.shape[0] * case.shape[1] == 1 and case.shape[2] > 2**16,
        lambda case, setting: case.shape[1] in (2, 3) and setting.layout == "channels_last",
        lambda case, _: set(case.shape[2:]) == {1},
    ]
    assert all(sum(bool(kind(*entry)) for entry in entries) >= 15 for kind in kinds)


def test_compiles_are_counted(monkeypatch):
    monkeypatch.setattr(probes, "NEW_SIZES", 1)
    monkeypatch.setattr(launch, "_compile", launch._compile.__wrapped__)
    dispatch.forget()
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
    row = cases.Case.parse(SMALL).measure(Setting(mode="training"), "cpu:0", ())
    assert row.call == "max_pool2d(2x1x24x24, 3, 1, 1)"
    assert row.seconds["floor"] == pytest.approx(4 * (2 * 24 * 24 * 4) / timing.copy_rate("cpu:0"))
    assert 0 < row.seconds["flashpool"] < 1


def test_the_demo_names_the_kernel_and_the_bytes_kept(capsys):
    demo.main()
    printed = capsys.readouterr().out
    assert "cpu: " in printed and f"{8 * 64 * 56 * 56:,} B" in printed and "equal SciPy's" in printed


@pytest.mark.slow
def test_info_runs_as_a_module():
    printed = run_python("-m", "flashpool", "info")
    assert torch.__version__ in printed and "back end: cpu" in printed and "threads" in printed
