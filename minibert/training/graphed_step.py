"""A bf16 training step on CUDA, which uses CUDA graphs and a copy of the model that needs no casts."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ..acceleration.cuda.graphs import GraphCache
from ..acceleration.cuda.triton_loader import get_triton_kernels
from ..acceleration.device_transfer import DeviceBatch
from ..acceleration.fusion import create_training_copy
from ..data.batching import Batch
from ..devices import use_autocast
from .optimizer import Optimizer


class GraphedStep:
    """The model's own weights stay in fp32, and are up to date after each step (Micikevicius et al., 2018)."""

    def __init__(
        self, model: nn.Module, compute_loss: Callable[[nn.Module, Batch], Tensor], optimizer: Optimizer
    ) -> None:
        self.compute_loss = compute_loss
        self.optimizer = optimizer
        self.device = optimizer.parameters[0].device
        kernels = get_triton_kernels(self.device)
        self.model: nn.Module
        self.model, self.sources = create_training_copy(model, kernels) if kernels else (model, {})
        parameters = dict.fromkeys([*self.model.parameters(), *self.sources])
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        self.copies = self._split_by_weight((bf16_weight, bf16_weight.detach()) for bf16_weight in self.sources)
        self.graphs = GraphCache(self.model)

    def _split_by_weight(self, tensors: Iterable[tuple[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
        """From a tensor for each of the copy's parameters to one for each of the model's, where Q, K, V are apart."""
        by_weight: dict[Tensor, Tensor] = {}
        for parameter, tensor in tensors:
            weights = self.sources.get(parameter, [parameter])
            by_weight.update(zip(weights, tensor.split_with_sizes(list(map(len, weights))), strict=True))
        return by_weight

    @torch.no_grad()
    def copy_weights_from_model(self) -> None:
        """After a step that did not come through here."""
        for weight, bf16_weight in self.copies.items():
            bf16_weight.copy_(weight)

    def step(self, batch: Batch, learning_rate: float, wants_graph: bool) -> Tensor:
        """Returns the loss and the gradient's norm."""
        batch = batch | {
            "rate": torch.tensor([learning_rate], dtype=torch.float32)
        }  # so that each replay reads it anew
        if wants_graph:
            result = self.graphs.run("step", self._step, batch)
        else:
            result = self._step(self.model, DeviceBatch(batch, self.device))
        self.optimizer.defer_decay(learning_rate)
        return result

    def _step(self, model: nn.Module, batch: Batch) -> Tensor:
        with use_autocast(self.device, "bf16"):
            loss = self.compute_loss(model, batch)
        gradient_pairs = zip(self.trained, torch.autograd.grad(loss, self.trained, allow_unused=True), strict=True)
        gradients = self._split_by_weight(
            (each, grad.contiguous()) for each, grad in gradient_pairs if grad is not None
        )
        return torch.stack([loss.detach(), self.optimizer.update(batch["rate"][0], gradients, self.copies)])
