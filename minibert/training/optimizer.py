"""AdamW with clipping and BERT's schedule, and an embedding table without the rows that the data never uses."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.adamw import adamw

from ..acceleration.cuda.triton_loader import get_triton_kernels
from ..acceleration.eligibility import register_builtin_modules
from ..acceleration.torch_internals import compute_total_norm

# BERT's eps, which keeps rounding noise from moving weights.
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6}
_DEFAULT_FLAGS: dict[str, Any] = {"amsgrad": False, "maximize": False}
INITIAL_LOSS_SCALE = 2.0**12
STEPS_BETWEEN_DOUBLINGS = 1000
_STATE = ("exp_avg", "exp_avg_sq", "step")


def compute_lr_factor(step: int, steps: int, warmup: float) -> float:
    """The learning rate at `step` (from 0) as a fraction of its peak: linearly up, then linearly down towards 0."""
    warmup_steps = int(steps * warmup)
    return (step + 1) / warmup_steps if step < warmup_steps else (steps - step) / (steps - warmup_steps)


class CompactEmbedding(nn.Module):
    """Replaces an embedding table while training, holding only the rows that occur in the data.

    The other rows never get a gradient, so all that AdamW would do to them is decay, and that can wait.
    """

    def __init__(self, table: nn.Embedding, used_ids: np.ndarray) -> None:
        super().__init__()
        self.table = (table,)  # in a tuple, so that it is no submodule
        self.used = torch.from_numpy(used_ids).long().to(table.weight.device)
        self.slots = torch.zeros(table.num_embeddings, dtype=torch.long, device=self.used.device)
        self.slots[self.used] = torch.arange(len(used_ids), device=self.used.device)
        self.padding_slot = int(self.slots[table.padding_idx]) if table.padding_idx in used_ids else None
        self.weight = nn.Parameter(table.weight.detach()[self.used])
        self.register_buffer("decay", torch.ones((), dtype=torch.float64))  # not yet applied to the other rows

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(self.slots[ids], self.weight, self.padding_slot)

    def create_complete_table(self) -> nn.Embedding:
        """The full table as it would be by now."""
        weight = self.table[0].weight.detach() * float(self.get_buffer("decay"))
        weight[self.used] = self.weight.detach()
        return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=self.table[0].padding_idx)


register_builtin_modules(CompactEmbedding)


class LossScale:
    """In fp16 small gradients would round to 0, so the loss is multiplied first (Micikevicius et al., 2018).

    A step that overflows is skipped, and halves the scale. This runs on the device, without synchronization.
    """

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_LOSS_SCALE, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        self.good_steps.add_(1).masked_fill_(overflowed, 0)
        doubles = self.good_steps >= STEPS_BETWEEN_DOUBLINGS
        self.scale.mul_(1 + doubles.float() - 0.5 * overflowed)
        self.good_steps.masked_fill_(doubles, 0)


class _Group(NamedTuple):
    indices: range  # of its parameters
    weight_decay: float
    lr_ratio: float


class Optimizer:
    """AdamW in one fused pass over the weights. Biases and LayerNorm do not decay.

    It calls torch's functional form, because the class takes a second to import torch's compiler.
    """

    def __init__(
        self,
        model: nn.Module,
        weight_decay: float,
        clip: float,
        head: Container[Tensor] = frozenset(),
        head_lr_ratio: float = 1.0,
        scales_loss: bool = False,
    ) -> None:
        parameters_by_group: dict[tuple[bool, float], list[nn.Parameter]] = {}
        for parameter in model.parameters():
            if parameter.requires_grad:
                lr_ratio = head_lr_ratio if parameter in head else 1.0
                parameters_by_group.setdefault((parameter.dim() > 1, lr_ratio), []).append(parameter)
        if not parameters_by_group:
            raise ValueError("the model has no parameter that requires a gradient")
        self.parameters: list[Tensor] = []
        self.groups = []
        for (decays, lr_ratio), parameters in parameters_by_group.items():
            first = len(self.parameters)
            self.parameters += parameters
            self.groups.append(_Group(range(first, len(self.parameters)), weight_decay if decays else 0.0, lr_ratio))
        self.state = {index: _create_state(parameter) for index, parameter in enumerate(self.parameters)}
        self.weight_decay = weight_decay
        self.clip = clip
        self.loss_scale = LossScale(self.parameters[0].device) if scales_loss else None
        self.deferred = [
            module.get_buffer("decay") for module in model.modules() if isinstance(module, CompactEmbedding)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.state, "loss_scale": vars(self.loss_scale) if self.loss_scale else {}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for index, tensors in saved["state"].items():
            for name, tensor in tensors.items():
                self.state[index][name].copy_(tensor)
        for name, tensor in saved.get("loss_scale", {}).items() if self.loss_scale else ():  # a run may change its GPU
            getattr(self.loss_scale, name).copy_(tensor)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """What to call `backward` on."""
        return loss * self.loss_scale.scale if self.loss_scale else loss

    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self.defer_decay(learning_rate)
        norm = self.update(
            learning_rate, {weight: weight.grad for weight in self.parameters if weight.grad is not None}, {}
        )
        self.zero_grad()
        return norm

    def defer_decay(self, learning_rate: float) -> None:
        for decay in self.deferred:
            decay *= 1 - learning_rate * self.weight_decay

    @torch.no_grad()
    def update(
        self, learning_rate: float | Tensor, gradients: Mapping[Tensor, Tensor], copies: Mapping[Tensor, Tensor]
    ) -> Tensor:
        """A weight may have a copy in bf16, which is updated with it. Its gradient is then in bf16 too."""
        lookups = enumerate(map(gradients.get, self.parameters))  # once each, because hashing a tensor is slow
        gradients_by_index = {index: gradient for index, gradient in lookups if gradient is not None}
        copied_indices = {index for index in gradients_by_index if self.parameters[index] in copies} if copies else ()
        norm = _compute_norm(list(gradients_by_index.values()))
        norm = norm / self.loss_scale.scale if self.loss_scale else norm
        clip_divisor = ((norm + 1e-6) / self.clip).clamp(min=1).float()
        settings: dict[str, Any] = _ADAM | {"grad_scale": clip_divisor}  # the kernel divides by it, as for GradScaler
        if self.loss_scale:
            overflowed = ~norm.isfinite()
            settings |= {"grad_scale": clip_divisor * self.loss_scale.scale, "found_inf": overflowed.float()}
            norm = norm.masked_fill(overflowed & (self.loss_scale.scale > 1), 0)  # unscaled, it would be divergence
            self.loss_scale.update(overflowed)
        if norm.device.type == "mps":  # its kernel has no grad_scale
            del settings["grad_scale"]
            for gradient in gradients.values():
                gradient.div_(clip_divisor)
        for group in self.groups:
            settings |= {"lr": learning_rate * group.lr_ratio, "weight_decay": group.weight_decay}
            for are_copied in (False, True) if copies else (False,):
                indices = [index for index in group.indices if index in gradients_by_index]
                indices = [index for index in indices if (index in copied_indices) == are_copied]
                weights = [self.parameters[index] for index in indices]
                grads = [gradients_by_index[index] for index in indices]
                means, squares, steps = ([self.state[index][name] for index in indices] for name in _STATE)
                if weights and are_copied:
                    bf16_weights = [copies[weight] for weight in weights]
                    get_triton_kernels(norm.device).apply_adamw_step(
                        weights, bf16_weights, grads, means, squares, steps, **settings
                    )
                elif weights:
                    adamw(weights, grads, means, squares, [], steps, fused=True, **_DEFAULT_FLAGS, **settings)
        return norm

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _create_state(parameter: Tensor) -> dict[str, Tensor]:
    steps = parameter.new_zeros((), dtype=torch.float32)
    return dict(zip(_STATE, (torch.zeros_like(parameter), torch.zeros_like(parameter), steps), strict=True))


def _compute_norm(gradients: list[Tensor]) -> Tensor:
    if not gradients[0].is_cpu:
        return compute_total_norm(gradients)
    vectors = [gradient.reshape(-1) for gradient in gradients if gradient.dim() != 1]
    if short := [gradient for gradient in gradients if gradient.dim() == 1]:
        vectors.append(torch.cat(short))
    return torch.stack([vector.dot(vector) for vector in vectors]).sum().sqrt()  # several times as quick as a norm
