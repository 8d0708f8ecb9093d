"""PyTorch's side of the engine. It loads when torch does, so that saved graphs find their operators."""

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        "This part of flashpool needs PyTorch, which is not installed. Install flashpool with its extra "
        "`torch`, as in `pip install '.[torch]'`. `pool` and `segment_pool` take NumPy arrays without it."
    ) from error

# 2.10 is not supported, but it is the newest that `make test-arm` can load. This compares versions, not text.
if torch.__version__ < "2.10":
    raise ImportError(f"This part of flashpool needs PyTorch 2.11 or later, and this is {torch.__version__}.")

from flashpool._torch import derivatives, functional, library  # noqa: F401
from flashpool._torch.decompositions.recording import make_scriptable
from flashpool._torch.models import compiling

make_scriptable(functional)
compiling.register()
