"""Says what flashpool reaches in a model, and what that is worth."""

from typing import Any

import torch

from flashpool._core.pickling import public
from flashpool._torch.models.reporting.record import Report


@public
def report(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Runs `model(*args, **kwargs)` with and without flashpool, and says which line to add, if any.

    The result prints as two tables, in a terminal or a notebook. The first has each pooling in the model:
    which ways in reach it or why none does, its kernel, its time both ways and its share of the whole. The
    second has the whole model's time as it is, under `enable()` and with the back end of `torch.compile`.

    A model in training mode is timed forward and backward, and the bytes that it keeps for backward are
    counted. Call `model.eval()` first to time inference. The model runs about 20 times and is compiled once,
    and progress is shown on standard error. Its parameters, gradients and buffers, the arguments, the
    random state and PyTorch's dispatcher are left as they were found. Your own hooks run as usual. A model
    with lazy parameters must have run once, and one on the meta device is refused.

    A line is advised if it gains 5% in time, or 10% in memory at no cost in time. The back end is advised
    over `enable()` only if it is that much better again. If Dynamo fails, the report has all else. The
    back end gets `torch.compile`'s default options. For what `torch.compile` returned, the model inside it is
    timed.

    Returns:
        A frozen record of `poolings`, of `ways` by name, the `advice`, and the `line` to add or None. A
        pooling has `module`, `call`, `shape`, `count`, `reached_by`, `missed_by`, `rules`, `kernel`,
        `pytorch_seconds`, `flashpool_seconds` and `share`. It is timed alone, so what the back end saves
        around it shows only in a way, which has `seconds`, `bytes_kept` and `failure`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1)).eval()
        >>> found = flashpool.report(model, torch.randn(4, 16, 64, 64))
        >>> found.poolings[0].module, found.poolings[0].reached_by
        ('1', ('enable()', 'convert', 'back end'))
        >>> print(found)
        Sequential, in inference...
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"report: model must be a torch.nn.Module, not {type(model).__name__}")
    from flashpool._torch.models.reporting.survey import survey  # This imports Dynamo, which takes a second.

    return survey(model, args, kwargs)
