"""Train, save and load a model with local attention: each token attends only to its neighbors and to [CLS]."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from minibert import BertConfig, BertForSequenceClassification, BertSelfAttention, Classifier, read_examples

MAX_DISTANCE = 3


class LocalAttention(BertSelfAttention):
    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)
        queries = positions[:, None]
        keys = positions[None]
        is_masked = ((queries - keys).abs() > MAX_DISTANCE) & (queries > 0) & (keys > 0)  # [seq, seq]
        mask = hidden_states.new_zeros(1, 1, 1, 1) if attention_mask is None else attention_mask  # added to the scores
        return super().forward(hidden_states, mask.masked_fill(is_masked, torch.finfo(mask.dtype).min))


class LocalBert(BertForSequenceClassification):
    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        for layer in self.bert.encoder.layer:
            layer.attention.self = LocalAttention(config)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train", default=Path(__file__).with_name("sample.tsv"))
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
parser.add_argument("--out", default="runs/local-attention")
arguments = parser.parse_args()

examples = read_examples(arguments.train)
torch.manual_seed(0)  # for the head's initial weights
model = LocalBert.from_pretrained(arguments.model, num_labels=len(set(examples.labels)))
classifier = Classifier.fit(examples, model=model, out=arguments.out)
print(f"Dev accuracy: {classifier.metrics['dev']['accuracy']:.3f}")
print(Classifier.load(arguments.out, model_class=LocalBert).predict("The keeper saved two penalties."))
