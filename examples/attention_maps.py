"""Plot the attention probabilities of each head in one layer. Requires the `plot` extra."""

import argparse
import math

import torch
from matplotlib.figure import Figure

from minibert import BertModel, BertTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="The cat did not cross the road because it was tired.")
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--layer", type=int, default=0, help="the layer index, from 0")
parser.add_argument("--out", default="attention.png")
arguments = parser.parse_args()

inputs = BertTokenizer.from_pretrained(arguments.model)(arguments.text, truncation=True, return_tensors="pt")
with torch.no_grad():
    attentions = BertModel.from_pretrained(arguments.model)(**inputs, output_attentions=True).attentions
heads = attentions[arguments.layer][0]  # [heads, queries, keys]
tokens = inputs.tokens()

column_count = min(len(heads), 4)
row_count = math.ceil(len(heads) / column_count)
figure = Figure(figsize=(3.4 * column_count, 3.4 * row_count), layout="constrained")
figure.suptitle(f"Layer {arguments.layer}: rows are queries, and columns are keys")
for head_index, probabilities in enumerate(heads):
    axes = figure.add_subplot(row_count, column_count, head_index + 1, title=f"head {head_index}")
    axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(tokens)), tokens, rotation=90)
    axes.set_yticks(range(len(tokens)), tokens)
figure.savefig(arguments.out)
print(arguments.out)
