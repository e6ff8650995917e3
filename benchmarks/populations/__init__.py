"""Benchmarks of equations that users write."""
