"""The maintainers' side of the benchmark: targets, further suites, recorded results and the docs' figures."""
