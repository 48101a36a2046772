"""Adapt a checkpoint to your own plain text, which has blank lines between its documents.

Without a file, it reads the model-written sentences of sample.tsv, which are too few to improve a model.
"""

import argparse
import tempfile
from pathlib import Path

from minibert import pretrain, read_examples

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path)
parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
parser.add_argument("--out", default="runs/adapted")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch_directory:
    sample_path = Path(scratch_directory, "sample.txt")
    sample_texts = read_examples(Path(__file__).with_name("sample.tsv")).texts
    sample_path.write_text("\n\n".join(sample_texts), encoding="utf-8")
    metrics = pretrain(arguments.text or sample_path, arguments.out, arguments.model).metrics

print(f"Held-out loss: {metrics['dev_before']['loss']:.3f} before, {metrics['dev']['loss']:.3f} after.")
print(f"Next: minibert train --model {arguments.out} --train YOUR_FILE --out runs/classifier")
