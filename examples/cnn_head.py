"""A custom head: convolutions over BERT's token vectors, trained, saved and loaded by Classifier."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from minibert import BertModel, Classifier, read_examples


class BertCNN(nn.Module):
    def __init__(self, checkpoint: str, class_count: int, filter_count: int = 64) -> None:
        super().__init__()
        # The packed layout outputs zeros at padding positions.
        self.bert = BertModel.from_pretrained(checkpoint, add_pooling_layer=False, layout="packed")
        hidden_size = self.bert.config.hidden_size
        self.convolutions = nn.ModuleList(
            nn.Conv1d(hidden_size, filter_count, width, padding="same") for width in (1, 3, 5)
        )
        self.classifier = nn.Linear(3 * filter_count, class_count)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids, attention_mask).last_hidden_state.mT  # [batch, hidden, seq]
        features = torch.cat([convolution(states) for convolution in self.convolutions], 1).relu()
        return self.classifier((features * attention_mask[:, None]).amax(2))  # max pooling, excluding padding


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train", default=Path(__file__).with_name("sample.tsv"))
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
parser.add_argument("--out", default="runs/cnn-head")
arguments = parser.parse_args()

examples = read_examples(arguments.train)
class_count = len(set(examples.labels))
torch.manual_seed(0)  # for the head's initial weights
trained = Classifier.fit(examples, model=BertCNN(arguments.model, class_count), out=arguments.out, metric="macro_f1")
print(f"Dev macro F1: {trained.metrics['dev']['macro_f1']:.3f}")

loaded = Classifier.load(arguments.out, model=BertCNN(arguments.model, class_count))
print(loaded.predict("The keeper saved two penalties."))
