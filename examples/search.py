"""Fine-tune an embedder on question and passage pairs, then search the passages.

Without a file, it reads the model-written pairs of questions.tsv, which are too few to improve a model.
"""

import argparse
import csv
from pathlib import Path

from minibert import Embedder, format_report

parser = argparse.ArgumentParser(description=__doc__)
sample_path = Path(__file__).with_name("questions.tsv")
parser.add_argument("pairs", nargs="?", default=sample_path, help="a TSV file with the columns question and passage")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--out", default="runs/search")
parser.add_argument("--question", default="What do I pay for a late return?")
arguments = parser.parse_args()

with open(arguments.pairs, encoding="utf-8-sig", newline="") as file:
    pairs = [(row["question"], row["passage"]) for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

embedder = Embedder.fit(pairs, model=arguments.model, out=arguments.out)
if "dev" in embedder.metrics:
    print(format_report(embedder.metrics["dev_before"], "Before training"))
    print(format_report(embedder.metrics["dev"], "After training"))

passages = list(dict.fromkeys(passage for _, passage in pairs))
passage_vectors = embedder.embed(passages, normalize=True)
similarities = passage_vectors @ embedder.embed(arguments.question, normalize=True)
print(f"\nQuestion: {arguments.question}")
for index in (-similarities).argsort()[:3]:
    print(f"{similarities[index]:.3f}  {passages[index]}")
