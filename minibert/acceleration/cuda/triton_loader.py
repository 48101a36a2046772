"""Load the Triton kernels of kernels/ where they can run, and define the module that calls them."""

import logging
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...devices import is_fast_cuda_enabled

log = logging.getLogger("minibert")


def get_triton_kernels(device: torch.device) -> Any:
    """Return the kernels package, or None. Triton is installed with torch only on Linux, and needs a C compiler."""
    if device.type != "cuda" or not is_fast_cuda_enabled():
        return None
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return _load_kernels()


@cache
def _load_kernels() -> ModuleType | None:
    try:
        import triton

        from . import kernels

        triton.runtime.driver.active.get_current_target()  # this invokes the C compiler
    except Exception as error:
        log.info("Triton is unavailable, so torch's kernels are used: %s", error)
        return None
    return kernels


class FusedOutput(nn.Module):
    """BertSelfOutput in two kernels. The second adds the bias, which stays in fp32, and returns half precision."""

    def __init__(
        self, dense: nn.Linear, bias: Tensor, dropout: nn.Dropout | None, layer_norm: nn.LayerNorm, kernels: ModuleType
    ) -> None:
        super().__init__()
        self.dense = dense
        self.dense.register_parameter("bias", None)
        self.bias = bias
        self.dropout = dropout
        self.LayerNorm = layer_norm
        self.kernel = kernels.add_and_normalise

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        dropout_probability = self.dropout.p if self.dropout is not None and self.dropout.training else 0.0
        return self.kernel(self.dense(hidden_states), self.bias, input_tensor, self.LayerNorm, dropout_probability)
