"""Trains smaller students of a classifier."""
