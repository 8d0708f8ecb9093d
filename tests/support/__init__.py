"""What the tests share: oracles, the generator of random calls, the catalogue of kernels and the fuzzer."""
