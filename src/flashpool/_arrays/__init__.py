"""NumPy's side of the engine."""
