"""The config and the base class of the baseline classifiers."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..acceleration.cpu_kernels import run_accelerated, run_without_autocast
from ..acceleration.layers import create_embedding, create_linear
from ..acceleration.packing import PackedLayout
from ..outputs import LogitsOutput
from ..weights import checkpoint
from ..weights.source import PathLike


@dataclass
class LightConfig:
    """The architecture and the sizes of a baseline classifier."""

    model_type: str  # textcnn, lstm-attention or gru-attention
    vocab_size: int
    id2label: dict[int, str]
    problem_type: str | None = None
    embedding_size: int = 256
    hidden_size: int = 256  # filters of each width, or recurrent units per direction
    filter_widths: tuple[int, ...] = (1, 2, 3, 4)
    bidirectional: bool = True
    pooling: str = "mean"
    attention_dropout: float = 0.5
    embedding_dropout: float = 0.3
    token_dropout: float = 0.0  # drops a token's complete embedding
    dropout: float = 0.5
    max_position_embeddings: int = 4096  # only limits the memory of attention
    minibert: dict[str, Any] = field(default_factory=dict)


class BaselineModel(nn.Module):
    """Subclasses reduce the embedded tokens to one vector of size `feature_count` for each text."""

    def __init__(self, config: LightConfig, feature_count: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = create_embedding(config.vocab_size, config.embedding_size, std=0.1)
        self.embedding_dropout = nn.Dropout(config.embedding_dropout)
        self.token_dropout = nn.Dropout(config.token_dropout)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = create_linear(feature_count, len(config.id2label))

    def encode_texts(self, embedded: Tensor, layout: PackedLayout) -> Tensor:
        """Reduce [tokens, embedding] to [batch, features]."""
        raise NotImplementedError

    def forward(
        self,
        input_ids: Tensor,  # [batch, seq]
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,  # unused: only [SEP] separates the texts of a pair
        *,
        return_dict: bool = True,
    ) -> LogitsOutput:
        token_mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool().cpu().numpy()
        if not token_mask.any(1).all():
            raise ValueError("attention_mask masks every token of a row")
        layout = PackedLayout(token_mask, input_ids.device, self.training)
        embedded = run_accelerated(self.embedding_dropout, self.embedding(layout.pack(input_ids)))
        if self.training:
            embedded = embedded * run_accelerated(self.token_dropout, embedded.new_ones(len(embedded), 1))
        features = run_accelerated(self.dropout, self.encode_texts(embedded, layout))
        return LogitsOutput.from_values(return_dict, logits=run_without_autocast(self.classifier, features))

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def save_pretrained(self, folder: PathLike) -> None:
        checkpoint.save_checkpoint(folder, asdict(self.config), self.state_dict())


def apply_max_pooling(states: Tensor, layout: PackedLayout) -> Tensor:
    """Reduce [tokens, features] to [batch, features]."""
    padded = layout.unpack(states, fill_value=float("-inf"))
    if not padded.is_cpu:  # on MPS, pooling gives wrong gradients for this layout (pytorch#175190)
        return padded.amax(1)
    channels_last = padded[:, :, None].permute(0, 3, 1, 2)  # the fastest memory format for pooling
    return F.max_pool2d(channels_last, (padded.shape[1], 1)).flatten(1)
