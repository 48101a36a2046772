"""The classic Chinese experiment: BERT with three settings, TextCNN, and LSTM with self-attention.

python examples/thucnews.py --data THUCNews --out runs/thucnews
    The layout is that of classify.py. The default sample of the rows suits two CPU cores.
    --out gets compare.html, with the table and the learning curves.
"""

import argparse
import math
import random
import sys

from minibert import Examples, compare, read_splits
from minibert.cli.parser import replace_keywords_with_flags

BERT_SETTINGS = [(128, 5e-5), (32, 5e-5), (128, 2e-5)]  # the batch size and the learning rate
BASELINES = ["textcnn", "lstm-attention"]
DEFAULT_ROW_COUNTS = {"train": 2560, "dev": 300, "test": 1000}
EVALUATIONS_PER_EPOCH = 4


def sample_rows(examples: Examples, row_count: int) -> Examples:
    """Sample at random, because the files may be sorted by label."""
    return examples.take(random.Random(0).sample(range(len(examples)), min(row_count, len(examples))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a directory with train, dev and test files")
    parser.add_argument("--out", default="runs/thucnews", help="(default: %(default)s)")
    parser.add_argument("--model", default="google-bert/bert-base-chinese", help="(default: %(default)s)")
    parser.add_argument("--epochs", type=float, default=1, help="the epochs of BERT (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds (default: %(default)s)")
    for split, row_count in DEFAULT_ROW_COUNTS.items():
        parser.add_argument(f"--{split}-rows", type=int, default=row_count, help="at most (default: %(default)s)")
    arguments = parser.parse_args()

    splits = read_splits(arguments.data)
    splits = {name: sample_rows(rows, getattr(arguments, f"{name}_rows")) for name, rows in splits.items()}
    train = splits.pop("train")
    runs = [{"batch_size": batch_size, "lr": lr} for batch_size, lr in BERT_SETTINGS]
    for run in runs:
        run["epochs"] = arguments.epochs
        run["eval_every"] = math.ceil(len(train) / run["batch_size"] / EVALUATIONS_PER_EPOCH)
    runs += [{"arch": arch} for arch in BASELINES]
    options = {"max_length": 32, "long_texts": "head", "seeds": arguments.seeds, "out": arguments.out}
    print(compare(train, model=arguments.model, runs=runs, **splits, **options).to_markdown())


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, FloatingPointError, KeyboardInterrupt) as error:
        sys.exit(f"thucnews.py: {replace_keywords_with_flags(str(error))}")
