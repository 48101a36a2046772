"""Atomic writes, locks and directory transactions. This package does not depend on any model code."""
