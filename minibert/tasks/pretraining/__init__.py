"""Masked-language-model training."""
