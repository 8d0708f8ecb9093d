"""Each module here is a suite of that name, with hyphens for underscores. It defines `BENCHMARK`."""
