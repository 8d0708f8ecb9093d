"""Makes planning cheap for a size that has not been seen before.

Planning takes thousands of steps, of which a few hundred depend on the sizes. So a planner is run once on
`Symbol`s, which write those steps down as straight-line Python, with a guard for each decision:

    def plan(size):                         def trace(size):
        check(arguments)                        tiles = (size + 15) // 16
        tiles = ceil_divide(size, 16)           if not tiles > 4: return None, (0, None)
        return Tiled(tiles) if tiles > 4 ...    return Tiled(tiles), None

Later calls run the trace. One that fails a guard goes on to the trace recorded for that exit, or else to the
planner itself. Planners are ordinary code, and three rules keep them quick and right:

- `int`, `range`, `Fixed` and `math` tie a trace to the one value that they are given. That is right, but slow
  for a number that keeps changing.
- A symbol has no hash, so that no cache can keep one. Use `opaque` or `pinned` around a cache.
- Whatever a planner reads besides its arguments, and that may change, must go through `observed`.
"""

from flashpool._core.replay.symbols import Symbol, example, extreme, observed, opaque, pinned
from flashpool._core.replay.traces import forget_traces, replayed

__all__ = ["Symbol", "example", "extreme", "forget_traces", "observed", "opaque", "pinned", "replayed"]
