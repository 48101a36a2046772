"""Train a vocabulary and a small BERT on plain text, fill a mask with it, and fine-tune it as a classifier.

    python examples/pretrain_from_scratch.py --train reviews.csv [--text corpus.txt ...]

It pretrains on the texts of --train and on the files of --text. Without --train, it reads the model-written
sentences of sample.tsv, which are too few for a useful model. Nothing is downloaded.
"""

import argparse
import tempfile
from pathlib import Path

from minibert import Classifier, pretrain, read_examples

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--train", type=Path, default=Path(__file__).with_name("sample.tsv"), help="texts and labels")
parser.add_argument("--text", type=Path, nargs="+", help="more text, with blank lines between its documents")
parser.add_argument("--vocab-size", type=int, default=6000)
parser.add_argument("--shape", default="2x128x512")
parser.add_argument("--max-steps", type=int, default=1000)
parser.add_argument("--out", type=Path, default=Path("runs/from-scratch"))
arguments = parser.parse_args()

# The test rows are excluded from pretraining too.
examples = read_examples(arguments.train)
rows = list(zip(examples.texts, examples.labels, strict=True))
test_texts, test_labels = zip(*rows[::10], strict=True)
train_texts, train_labels = zip(*(row for index, row in enumerate(rows) if index % 10), strict=True)

with tempfile.TemporaryDirectory() as scratch_directory:
    text_path = Path(scratch_directory, "train.txt")
    text_path.write_text("\n\n".join(train_texts), encoding="utf-8")
    mask_filler = pretrain(
        [text_path, *(arguments.text or [])],
        arguments.out / "bert",
        from_scratch=True,
        vocab_size=arguments.vocab_size,
        shape=arguments.shape,
        max_steps=arguments.max_steps,
        epochs=40,  # ends a run on a short text before max_steps
    )
metrics = mask_filler.metrics
print(f"Held-out loss: {metrics['dev_before']['loss']:.3f} before, {metrics['dev']['loss']:.3f} after.")

tokens = mask_filler.tokenizer.tokenize(test_texts[0])[:20]
tokens[len(tokens) // 2] = "[MASK]"
masked_text = mask_filler.tokenizer.convert_tokens_to_string(tokens)
print(masked_text)
print(", ".join(f"{candidate.token} {candidate.score:.2f}" for candidate in mask_filler.fill(masked_text)[0]))

classifier = Classifier.fit(
    train_texts, train_labels, arguments.out / "bert", out=arguments.out / "classifier", max_length=128
)
print(f"Test accuracy: {classifier.score(test_texts, test_labels):.3f}. The models are in {arguments.out}.")
