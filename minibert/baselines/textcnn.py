"""TextCNN (Kim, 2014)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..acceleration.cpu_kernels import run_accelerated
from ..acceleration.layers import create_linear
from ..acceleration.packing import PackedLayout
from .base import BaselineModel, LightConfig, apply_max_pooling


class TextCNN(BaselineModel):
    """Convolutions of several widths, max over time, dropout, linear.

    A window starts at every token and reads zeros past its text's end, so a text may be shorter than a filter.
    """

    def __init__(self, config: LightConfig) -> None:
        if not config.filter_widths or not all(1 <= width <= 100 for width in config.filter_widths):
            raise ValueError(f"filter widths must be from 1 to 100, not {config.filter_widths}")
        super().__init__(config, config.hidden_size * len(config.filter_widths))
        # A convolution is a linear layer over windows, and in that form it needs no padding.
        sizes = [width * config.embedding_size for width in config.filter_widths]
        self.filters = nn.ModuleList(create_linear(size, config.hidden_size, std=size**-0.5) for size in sizes)

    def encode_texts(self, embedded: Tensor, layout: PackedLayout) -> Tensor:
        lengths = layout.token_mask.sum(1)
        ends = np.zeros(len(embedded), np.int64)  # of each token's text
        ends[: lengths.sum()] = np.repeat(np.cumsum(lengths), lengths)
        with_zero_row = F.pad(embedded, (0, 0, 0, 1))
        indices = np.arange(len(embedded))[:, None] + np.arange(max(self.config.filter_widths))  # [tokens, width]
        window_indices = layout.transfers.add(np.where(indices < ends[:, None], indices, len(embedded)))()
        features = []
        for width, convolution in zip(self.config.filter_widths, self.filters, strict=True):
            windows = F.embedding(window_indices[:, :width], with_zero_row).flatten(1)
            features.append(apply_max_pooling(run_accelerated(convolution, windows), layout))
        return torch.cat(features, 1).relu()
