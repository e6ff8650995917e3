"""Benchmarks of the radiotherapy study."""
