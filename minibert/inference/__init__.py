"""Runs a model on texts. It imports nothing from training."""
