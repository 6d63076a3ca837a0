"""GPU benchmarks. `pytest tests/benchmarks/gpu --benchmark-quiet` ends with one table."""
