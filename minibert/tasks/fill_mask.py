"""Fill-mask."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..acceleration.device_transfer import get_cpu_tensor
from ..data.batching import Batch
from ..heads import BertForMaskedLM
from ..inference.backend import InvalidInputError
from ..inference.model_adapter import get_token_logits, run_model
from ..inference.predictor import Predictor, TextChunk


@dataclass(frozen=True, slots=True)
class Candidate:
    token: str
    score: float


class MaskFiller(Predictor):
    model_class = BertForMaskedLM
    prediction_options = ("top_k",)

    def fill(self, texts: str | Iterable[str], top_k: int = 5) -> list[Any]:
        """For one text, the best candidates for each of its [MASK]s; for many texts, a list of those."""
        return self.predict(texts, top_k=top_k)

    def _predict_chunk(self, chunk: TextChunk, top_k: int = 5) -> list[list[list[Candidate]]]:
        tokens = chunk.tokens
        tokenizer = self.tokenizer
        if not 1 <= top_k <= len(tokenizer):
            raise ValueError(f"`top_k` must be from 1 to {len(tokenizer)}, not {top_k}")
        masks_before = np.concatenate([[0], np.cumsum(tokens.ids == tokenizer.mask_token_id)])
        counts = masks_before[tokens.starts[:, 0] + tokens.lengths[:, 0]] - masks_before[tokens.starts[:, 0]]
        if not counts.all():
            raise InvalidInputError(int(counts.argmin()), f"the text has no {tokenizer.mask_token}")
        if (tokens.full_lengths > self.max_length).any():
            row = int(tokens.full_lengths.argmax())
            raise InvalidInputError(
                row, f"the text has {tokens.full_lengths[row]} tokens, over the limit of {self.max_length}"
            )

        def compute_top_k(model: nn.Module, inputs: Batch) -> Tensor:
            is_mask = get_cpu_tensor(inputs, "input_ids") == tokenizer.mask_token_id
            outputs = run_model(model, inputs, is_mask)
            logits = get_token_logits(outputs).float()
            scores, ids = logits.softmax(-1)[:, : len(tokenizer)].topk(top_k)
            return torch.stack([ids.float(), scores], -1)  # [masks, top_k, 2]

        results: list[list[list[Candidate]]] = [[] for _ in counts]
        for rows, top_tokens in self._backend.run_batches(
            tokens.create_sequences(tokenizer, self.max_length), compute_top_k
        ):
            for row, masks in zip(rows, np.split(top_tokens, counts[rows].cumsum()[:-1]), strict=True):
                results[row] = [[self._create_candidate(int(i), score) for i, score in mask] for mask in masks.tolist()]
        return results

    def _create_candidate(self, token_id: int, score: float) -> Candidate:
        tokens = self.tokenizer.convert_ids_to_tokens([token_id])
        return Candidate(self.tokenizer.convert_tokens_to_string(tokens).strip(), score)
