"""`make demo`: the ResNet stem's max pool, checked against PyTorch and timed beside it."""

from flashpool._bench import machine
from flashpool._bench.cases import WORKLOADS
from flashpool._bench.display import milliseconds, number
from flashpool._bench.results import OURS, PYTORCH, Setting


def main() -> None:
    case = WORKLOADS["resnet-stem"]
    print(f"{case.call} in float32 on {machine.summary(machine.describe())}\n", flush=True)
    inference, training = (case.measure(Setting(mode=mode), "cpu", ()) for mode in ("inference", "training"))

    def line(label: str, ours: str, theirs: str, gain: str, kernel: str = "") -> None:
        print(f"{label:<22}{ours:>14}{theirs:>15}{gain:>8}   {kernel}".rstrip())

    line("", OURS, PYTORCH, "gain", "kernel")
    for label, row in (("forward", inference), ("forward and backward", training)):
        ours, theirs = (f"{milliseconds(row, engine)} ms" for engine in (OURS, PYTORCH))
        line(label, ours, theirs, number(row.speedup(), "x"), row.kernel)
    ours_kept, theirs_kept = training.bytes_kept[OURS], training.bytes_kept[PYTORCH]
    line("kept for backward", f"{ours_kept:,} B", f"{theirs_kept:,} B", number(theirs_kept / ours_kept, "x"))
    print("\nThe values equal PyTorch's exactly, and the gradients within rounding.")


if __name__ == "__main__":
    main()
