"""Takes a call to its result, for any array library: one cache of calls, one of plans, and one launcher."""
