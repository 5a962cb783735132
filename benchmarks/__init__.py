"""Measurements of speed, memory and quality. Run each from the repository's root as `python -m benchmarks.NAME`."""
