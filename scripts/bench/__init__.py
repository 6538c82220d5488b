"""What the benchmarks, the experiments and the tests share."""
