"""Comparisons of minibert with other libraries. Run `python -m benchmarks --help` in the repository."""
