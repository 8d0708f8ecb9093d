"""The `flashpool` command's arguments. A wrong flag is refused before torch loads, which takes seconds."""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flashpool._bench import machine

SETTINGS = {
    "dtype": "float32 float64 float16 bfloat16 bool uint8 int8 int16 int32 int64".split(),  # noqa: SIM905
    "layout": ["default", "channels_last"],
    "mode": ["inference", "training", "indices"],
}
OTHER_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    "long": "int64",
    **dict.fromkeys(("contiguous", "contiguous_format", "nchw"), "default"),
    **dict.fromkeys(("channels_last_3d", "nhwc"), "channels_last"),
    "eval": "inference",
    "train": "training",
}


def main(arguments: Sequence[str] | None = None) -> None:
    top = argparse.ArgumentParser("flashpool", description="Exact pooling for PyTorch and NumPy.")
    commands = top.add_subparsers(required=True, dest="command", parser_class=_Subcommand)
    about = "time flashpool beside PyTorch and the memory floor"
    add_bench_arguments(
        commands.add_parser("bench", help=about, add_help=False), lambda: _commands().list_names()
    )
    commands.add_parser("info", help="show versions, processor, threads and kernels")
    options = top.parse_args(arguments)
    with brief_errors():
        if options.command == "info":
            _info()
        else:
            _commands().bench(options)


def _info() -> None:
    for section, facts in machine.describe().items():
        print(section, *(f"  {name:<35} {fact}" for name, fact in facts.items()), sep="\n")


def _commands() -> Any:
    with brief_errors():
        importlib.import_module("flashpool._torch")  # Without PyTorch, this says how to get it.
    return importlib.import_module("flashpool._bench.commands")


@contextmanager
def brief_errors() -> Iterator[None]:
    """Ends the process with an error's message in place of its traceback."""
    try:
        yield
    except (ValueError, TypeError, IndexError, RuntimeError, OSError, ImportError) as error:
        sys.exit(f"flashpool: {error}")


class _Subcommand(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would leave an unknown flag to the top parser, whose usage does not list the flags."""
        options, others = super().parse_known_args(args, namespace)
        # Names that come after a flag are left over too.
        if hasattr(options, "names"):
            options.names = [*options.names, *(word for word in others if not word.startswith("-"))]
            others = [word for word in others if word.startswith("-")]
        if others:
            self.error(f"unrecognized arguments: {' '.join(others)}")
        return options, []


def add_bench_arguments(parser: argparse.ArgumentParser, list_names: Callable[[], str]) -> None:
    class Help(argparse.Action):
        def __call__(self, *_: Any, **__: Any) -> None:
            print(parser.format_help(), list_names(), sep="\n")
            parser.exit()

    parser.add_argument(
        "-h", "--help", action=Help, nargs=0, help="show this, the suites and the named cases"
    )
    about = "a suite, a named case, or a call such as 'max_pool2d(8x64x112x112, 3, stride=2)'"
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{about} (default: workloads)")
    for name, allowed in SETTINGS.items():
        parser.add_argument(f"--{name}", type=_some_of(allowed), help=f"any of {','.join(allowed)}")
    parser.add_argument("--peers", action="store_true", help="add other engines to float32 inference")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=_new_file, metavar="PATH", help="also write the results here")


def _some_of(allowed: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        values = []
        for word in text.split(","):
            plain = word.strip().lower().removeprefix("torch.").replace("-", "_")
            values.append(OTHER_SPELLINGS.get(plain, plain))
            if values[-1] not in allowed:
                raise argparse.ArgumentTypeError(f"{word!r} is not among {', '.join(allowed)}")
        return values

    return parse


def _new_file(text: str) -> Path:
    """A path is checked now, since a long run would otherwise be lost at its end."""
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder, and a file's name is needed")
    return path
