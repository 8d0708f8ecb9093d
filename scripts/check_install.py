"""Installs flashpool as users do, from a wheel and from a git URL, and runs it outside the checkout.

Each is tried without PyTorch, and then with the extra `torch` unless `--without-torch` is given. Both take
the last commit, so what has not been committed is not tested.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GIT_URL = f"git+file://localhost{ROOT}"


def run(*command, folder):
    print("+", *command, flush=True)
    subprocess.run(command, cwd=folder, check=True)


def build_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", GIT_URL, folder=folder)
    (wheel,) = folder.glob("flashpool-*.whl")
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = subprocess.check_output(
        ["git", "ls-tree", "-r", "--name-only", "HEAD"], cwd=ROOT / "src", text=True
    )
    if differing := shipped ^ set(tracked.split()):
        sys.exit(f"the wheel and src differ in {sorted(differing)}")
    not_python = {name for name in shipped if not name.endswith(".py")}
    if not wheel.name.endswith("-py3-none-any.whl") or not_python != {"flashpool/py.typed"}:
        sys.exit(f"{wheel.name} should hold only Python and py.typed, but has {sorted(not_python)}")
    return wheel


def install_and_use(source, environment, folder, with_torch):
    python, flashpool = environment / "bin" / "python", environment / "bin" / "flashpool"
    install = python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt"
    run(sys.executable, "-m", "venv", environment, folder=folder)
    run(*install, f"flashpool @ {source}", "pytest", folder=folder)
    run(python, "-c", "from importlib.util import find_spec; assert not find_spec('torch')", folder=folder)
    run(python, "-m", "pytest", "-q", shutil.copy(ROOT / "tests" / "test_arrays.py", folder), folder=folder)
    if not with_torch:
        return
    run(*install, f"flashpool[torch] @ {source}", folder=folder)
    run(flashpool, "info", folder=folder)
    run(flashpool, "bench", folder=folder)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    if not blocks:
        sys.exit("the README has no example")
    # Without this an installation whose kernels cannot load would pass, through PyTorch.
    strict = "import warnings, flashpool\nwarnings.simplefilter('error', flashpool.FallbackWarning)\n"
    (folder / "readme.py").write_text("\n".join([strict, *blocks]))
    run(python, "readme.py", folder=folder)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["FLASHPOOL_CACHE"] = str(folder / "kernels")
        for kind, source in {"wheel": build_wheel(folder).as_uri(), "git": GIT_URL}.items():
            install_and_use(source, folder / f"from-{kind}", folder, "--without-torch" not in sys.argv)
    print("Both installations work.")


if __name__ == "__main__":
    main()
