"""Evaluation metrics, and their text and HTML reports."""
