"""Workloads, benchmarks and a simulated engine, whose figures are not a real engine's."""
