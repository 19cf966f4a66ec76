"""Benchmarks that run embedfit and its baselines on the same workload in the same run."""
