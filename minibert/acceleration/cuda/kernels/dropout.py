# mypy: allow-untyped-defs
"""Dropout inside a kernel. The backward pass regenerates the mask from the seed, so that it is not stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def create_dropout_seed(probability: float, device: torch.device) -> Tensor | None:
    """Draw a seed on `device`, or return None if `probability` is 0.

    It comes from torch's generator, so that `manual_seed` applies and each replay of a CUDA graph gets a new one.
    """
    return torch.randint(2**62, (), device=device) if probability else None


@triton.jit
def compute_dropout_factors(seed, offsets, probability):
    """Return the factor for each of `offsets`: 0 if it is dropped, and otherwise 1 / (1 - probability)."""
    return tl.where(tl.rand(tl.load(seed), offsets) >= probability, 1 / (1 - probability), 0.0)
