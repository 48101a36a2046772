"""Experiments: several classifier settings, trained on one split with several seeds, and compared."""
