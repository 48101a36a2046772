"""Converts checkpoints, and exports models to ONNX."""
