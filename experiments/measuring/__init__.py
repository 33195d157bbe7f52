"""What the benchmarks share: the workloads, the peers that they are timed against, and the report."""
