"""From token vectors to one vector for each text. Prediction, training and the ONNX graph share these steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ...data.batching import Batch
from ...inference.model_adapter import run_model
from ...tokenization import BertTokenizer
from ...weights.sentence_transformers import SentenceSettings


@dataclass(frozen=True)
class TokenPooling:
    """Combines the token vectors of each text."""

    mode: str  # mean, cls or max
    skipped_count: int  # the leading tokens that are excluded: [CLS] and a prompt

    @classmethod
    def from_settings(cls, settings: SentenceSettings, tokenizer: BertTokenizer, mode: str | None = None) -> Self:
        """Return the pooling of a checkpoint's `settings`. `mode` overrides its mode."""
        mode = mode or settings.pooling
        if mode not in ("mean", "cls", "max"):
            raise ValueError(f"`pooling` must be mean, cls or max, not {mode!r}")
        excludes_prompt = settings.prompt and not settings.pools_prompt
        return cls(mode, len(tokenizer.encode(settings.prompt)) - 1 if excludes_prompt else 0)

    def pool_states(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        """Reduce `states` from [batch, seq, hidden] to [batch, hidden]."""
        positions = torch.arange(states.shape[1], device=states.device)
        is_selected = positions == self.skipped_count if self.mode == "cls" else positions >= self.skipped_count
        is_pooled = ((attention_mask != 0) & is_selected)[..., None]
        if self.mode == "max":
            return states.masked_fill(~is_pooled, torch.finfo(states.dtype).min).amax(1)
        return (states * is_pooled).sum(1) / is_pooled.sum(1).clamp(min=1)

    def encode_batch(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the encoder `model` on `batch`, and return [batch, hidden] in fp32."""
        reads_first_only = self.mode == "cls" and not self.skipped_count
        outputs = run_model(model, batch, "first" if reads_first_only else None)
        if "last_hidden_state" not in outputs:
            raise TypeError("the model of an Embedder must return `last_hidden_state`, as BertModel does")
        states = outputs["last_hidden_state"].float()
        return states if reads_first_only else self.pool_states(states, batch["attention_mask"])


def apply_steps(vectors: Tensor, steps: Iterable[Callable[[Tensor], Tensor]], truncate_dim: int | None) -> Tensor:
    """Apply the dense layers and the normalization in `steps` to pooled `vectors`, and keep `truncate_dim` features."""
    for step in steps:
        vectors = step(vectors)
    return vectors[:, :truncate_dim]
