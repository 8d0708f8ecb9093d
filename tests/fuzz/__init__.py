"""The fuzzer: `draw` makes calls, `call` checks one against the reference, and `python -m fuzz` runs many."""
