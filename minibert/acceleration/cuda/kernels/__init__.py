"""Triton kernels for half precision on CUDA. They require Triton: import them with `get_triton_kernels`."""

from .adamw import apply_adamw_step
from .layer_norm import add_and_normalise
from .short_attention import attend_short_rows, supports_short_rows

__all__ = ["add_and_normalise", "apply_adamw_step", "attend_short_rows", "supports_short_rows"]
