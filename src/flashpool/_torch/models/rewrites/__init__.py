"""Rewrites Dynamo's graph around its poolings.

- `recording`, `steps` and `program` observe what each node does: its operator, reads, writes and memory.
- `windows`, `segments`, `messages` and `regions` hold the rules: a match and a replacement. See `matching`.
- `safety` decides whether a replacement could be noticed, and `replacing` makes it.
- `driver` takes the rules over a graph, and `running` makes a function of it.
"""

from typing import NamedTuple


class Rewrite(NamedTuple):
    """A rule that fired, and where."""

    rule: str
    # The shape of the pooling's first result, with None for a size that varies.
    result: tuple[int | None, ...]
    # The id and the class of the module that made the call, if Dynamo says.
    module: int | None
    kind: type | None
    # The other poolings that it took in, as a message does those of a softmax.
    inner: tuple["Rewrite", ...] = ()
