"""Faster implementations of the model. They apply only to unmodified modules, and only int8 changes a result."""
