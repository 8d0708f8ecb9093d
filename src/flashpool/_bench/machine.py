"""The versions, processor and sets of kernels that a figure depends on."""

import platform
import re
from importlib import metadata
from pathlib import Path

from flashpool import _cpu
from flashpool._arrays.threads import get_num_threads
from flashpool._names import has_torch

PACKAGES = (
    "flashpool",
    "llvmlite",
    "triton",
    "onnxruntime",
    "openvino",
    "opencv-python-headless",
    "opencv-python",
)


def describe() -> dict[str, dict[str, str]]:
    versions = {"python": platform.python_version(), "torch": "not installed"}
    versions |= {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    machine = {"system": f"{platform.system()} {platform.machine()}", "processor": processor()}
    if not has_torch():
        machine["threads"] = str(get_num_threads())
        return {"versions": versions, "machine": machine, "back end: cpu": _cpu.describe()}

    import torch

    from flashpool._torch.choosing import KERNEL_SETS

    versions["torch"] = str(torch.__version__)
    machine["threads"] = str(torch.get_num_threads())
    machine["PyTorch's instruction set"] = torch.backends.cpu.get_cpu_capability()
    if torch.cuda.is_available():
        machine["gpu"] = torch.cuda.get_device_name()
    described = {f"back end: {name}": backend.describe() for name, backend in KERNEL_SETS.items()}
    return {"versions": versions, "machine": machine, **described}


def summary(description: dict[str, dict[str, str]], device: str = "cpu") -> str:
    machine = description["machine"]
    hardware = f"{machine['processor']}, {machine['threads']} threads" if device == "cpu" else machine["gpu"]
    return f"{hardware}, torch {description['versions']['torch']}"


def processor() -> str:
    """Virtual machines often hide the model's name, so its family and number come too."""
    listing = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"^(.+?)\s*: (.*)$", listing.read_text(), re.MULTILINE)) if listing.exists() else {}
    )
    if not {"model name", "cpu family", "model"} <= fields.keys():
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
