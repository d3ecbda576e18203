"""Basalt against its peers. `python -m benchmarks` runs it all; docs/benchmarks.md has the method."""
