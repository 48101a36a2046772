"""Fine-tune BERT to classify text.

python examples/classify.py
    A one-minute demo on sample.tsv, which is model-written and is not a benchmark.
python examples/classify.py --data THUCNews --model google-bert/bert-base-chinese
    The classic layout: data/{train,dev,test}.txt of `text<TAB>class index`, and the class names in data/class.txt.
python examples/classify.py --data THUCNews --arch textcnn
    A baseline model, which is trained from scratch with its own learning rate, batch size and epochs.
"""

import argparse
import sys
from pathlib import Path

from minibert import Classifier, format_report, read_examples, read_splits
from minibert.cli.parser import replace_keywords_with_flags
from minibert.options import ARCHITECTURES

CLASSIC_OPTIONS = {"batch_size": 64, "max_length": 32, "lr": 5e-5, "epochs": 3.0, "patience": 1000}
NEW_TEXTS = [
    "The keeper saved two penalties in the shoot-out.",
    "Shares slid after the bank cut its profit forecast.",
    "Let the dough rest overnight for a better crust.",
    "My laptop no longer finds the printer since the update.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a directory with train, dev and test files")
    parser.add_argument("--model", help="a Hugging Face Hub name or a model directory")
    parser.add_argument("--arch", default="bert", choices=ARCHITECTURES, help="the architecture (default: bert)")
    parser.add_argument("--out", help="the output directory for the model and its report")
    parser.add_argument("--resume", action="store_true", help="continue the interrupted run in --out")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in --out")
    parser.add_argument("--encoding", default="utf-8", help="the encoding of the data files")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps")
    parser.add_argument("--seed", type=int, default=0, help="the random seed")
    for name, value in CLASSIC_OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), help=f"(BERT with --data: {value:g})")
    explicit_options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    data_directory = explicit_options.pop("data", None)
    encoding = explicit_options.pop("encoding")

    if data_directory:
        splits = read_splits(data_directory, encoding=encoding)
        default_options = {"max_length": CLASSIC_OPTIONS["max_length"], "long_texts": "head"}
        bert_options = {**CLASSIC_OPTIONS, "label_smoothing": 0.0}
    else:
        splits = {"train": read_examples(Path(__file__).with_name("sample.tsv"))}
        default_options = {"dev_share": 0.2}
        bert_options = {"model": "sentence-transformers/all-MiniLM-L6-v2"}
    if explicit_options["arch"] == "bert":
        default_options |= bert_options
    classifier = Classifier.fit(splits.pop("train"), **splits, **default_options | explicit_options)

    for split in ("dev", "test"):
        if split in classifier.metrics:
            print(format_report(classifier.metrics[split], split), end="\n\n")
    print(f"Training took {classifier.metrics['training']['seconds']:.0f} s.")
    if not data_directory:
        for text, prediction in zip(NEW_TEXTS, classifier.predict(NEW_TEXTS), strict=True):
            print(f"{prediction.label:<11} {prediction.score:.2f}  {text}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, FloatingPointError, KeyboardInterrupt) as error:
        sys.exit(f"classify.py: {replace_keywords_with_flags(str(error))}")
