"""The benchmarks of `nq bench`, which time nq against ggml, NumPy and the hardware's limits."""
