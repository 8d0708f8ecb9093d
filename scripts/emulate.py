"""Runs tests with Windows' Python under Wine, or with aarch64 Linux's under QEMU, on x86-64 Debian.

    python3 scripts/emulate.py windows                          # the checks of `make test-windows`
    python3 scripts/emulate.py arm -- -m flashpool info         # any other arguments for that Python

The first run downloads the platform's Python from conda-forge and its wheels from PyPI.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"
# torch is installed without its dependencies, because pip would choose them for the host. These are they.
TORCH_NEEDS = ["filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions"]
PACKAGES = ["colorama", "llvmlite", "numpy", "platformdirs", "pytest", "rich", "scipy", *TORCH_NEEDS]
CHECKS = [
    "tests/platform_checks.py",
    "tests/cpu/test_compile_thread.py",
    "tests/cpu/test_jit.py",
    "tests/cpu/test_sharing.py",
]
SMALL_STACK_TEST = "test_a_small_stack_survives_the_first_compile_and_the_calls"


class Platform(NamedTuple):
    emulator: str
    debian_packages: list[str]
    conda_platform: str
    wheel_platforms: list[str]
    torch: str
    site_packages: str
    tests: list[str]


PLATFORMS = {
    "windows": Platform(
        "wine",
        ["wine", "wine64"],
        "win-64",
        ["win_amd64"],
        "2.13.0",
        "Lib/site-packages",
        [*CHECKS, "tests/cpu/test_disk_cache.py", "tests/cpu/test_stack.py::" + SMALL_STACK_TEST],
    ),
    # On PyPI, later builds of torch for aarch64 do not load without gigabytes of CUDA's libraries.
    # A process under QEMU cannot start another, which rules out the tests that need a new one.
    "arm": Platform(
        "qemu-aarch64",
        ["qemu-user", "libc6-arm64-cross"],
        "linux-aarch64",
        ["manylinux_2_28_aarch64", "manylinux2014_aarch64"],
        "2.10.0",
        f"lib/python{PYTHON}/site-packages",
        CHECKS,
    ),
}


def run(*command, **environment):
    print("+", *command, flush=True)
    subprocess.run(command, check=True, env=os.environ | environment)


def install_emulator(platform):
    if shutil.which(platform.emulator):
        return
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *platform.debian_packages]
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"{platform.emulator} is not installed. On Debian: sudo {' '.join(install)}")
    run("apt-get", "update")
    run(*install, DEBIAN_FRONTEND="noninteractive")


def install_python(platform, folder):
    """The folder ends up with `python` and `packages`, and a note of what they were made from."""
    constraints = ROOT / "constraints.txt"
    pins = [line for line in constraints.read_text().splitlines() if line.partition("=")[0] in PACKAGES]
    note, wanted = folder / "installed", repr((platform[2:5], PYTHON, PACKAGES, pins))
    if note.exists() and note.read_text() == wanted:
        return
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not installed. It fetches the other platform's Python from conda-forge.")
    shutil.rmtree(folder, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--channel", "conda-forge"]
    run(*create, "--prefix", folder / "python", "--platform", platform.conda_platform, f"python={PYTHON}")
    if platform.emulator == "wine":
        # micromamba makes this folder for the host's sake, and under Wine it would hide `Lib`.
        shutil.rmtree(folder / "python" / "lib", ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    pip += ["--target", folder / "packages", "--python-version", PYTHON]
    pip += [f"--platform={name}" for name in platform.wheel_platforms]
    run(*pip, "--constraint", constraints, *PACKAGES)
    run(*pip, "--no-deps", f"torch=={platform.torch}")
    site = folder / "python" / platform.site_packages
    (site / "packages.pth").write_text(os.path.relpath(folder / "packages", site))
    note.write_text(wanted)


def under_wine(folder, paths):
    def windows(path):
        return "Z:" + str(path).replace("/", "\\")

    return ["wine", folder / "python" / "python.exe"], {
        "PYTHONPATH": ";".join(map(windows, paths)),
        "PYTHONPYCACHEPREFIX": windows(folder / "bytecode"),
        "WINEPATH": windows(folder / "python" / "Library" / "bin"),
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # No offers to download .NET or a browser, and no debugger. Wine's C library is not enough for NumPy.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP cannot read Wine's account of the processors.
        "KMP_BLOCKTIME": "0",
    }


def under_qemu(folder, paths):
    libraries = ["-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={folder / 'python' / 'lib'}"]
    return ["qemu-aarch64", "-cpu", "neoverse-n1", *libraries, folder / "python" / "bin" / "python3"], {
        "PYTHONPATH": ":".join(map(str, paths)),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "OMP_WAIT_POLICY": "passive",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--environments", type=Path, default="/tmp/flashpool-environments")
    parser.add_argument("platform", choices=PLATFORMS)
    parser.add_argument("arguments", nargs="*", help="for Python, in place of the tests")
    options = parser.parse_args()
    platform, folder = PLATFORMS[options.platform], options.environments.resolve() / options.platform
    install_emulator(platform)
    install_python(platform, folder)

    launcher = under_wine if platform.emulator == "wine" else under_qemu
    python, settings = launcher(folder, [ROOT / "src", ROOT / "tests"])
    # Without its bytecode, importing torch takes minutes every time.
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": "1"}
    command = [*python, *(options.arguments or ["-m", "pytest", "-p", "no:cacheprovider", *platform.tests])]
    # Windows' Python cannot start under Wine unless its standard streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        while text := process.stdout.read1():
            print(text.decode(errors="replace"), end="", flush=True)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
