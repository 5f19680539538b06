"""Benchmarks. Each module prints its table; `docs/benchmarks.md` holds the current ones."""
