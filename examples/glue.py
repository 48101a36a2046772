"""Fine-tune BERT-Tiny on three GLUE tasks with five seeds each, and print the table for a paper.

python examples/glue.py --data GLUE --out runs/glue
    GLUE has the directories SST-2, MRPC and STS-B (or sst2, mrpc and stsb), each with train.tsv and dev.tsv.
    The directory of each task in --out has compare.html, with the learning curves.
"""

import argparse
import math
import sys
from pathlib import Path

from minibert import Comparison, compare, read_examples
from minibert.cli.parser import replace_keywords_with_flags

MODEL = "google/bert_uncased_L-2_H-128_A-2"
OPTIONS = {"lr": 3e-4, "batch_size": 32, "max_length": 128}
EPOCHS = {"SST-2": 1, "MRPC": 3, "STS-B": 3}
# The first metric of a task selects the checkpoint.
METRICS = {"SST-2": ["accuracy"], "MRPC": ["f1", "accuracy"], "STS-B": ["spearman", "pearson"]}


def find_task_directory(data_directory: Path, task: str) -> Path:
    directory = data_directory / task
    return directory if directory.exists() else data_directory / task.lower().replace("-", "")


def run_task(task: str, arguments: argparse.Namespace) -> Comparison:
    directory = find_task_directory(arguments.data, task)
    train = read_examples(directory / "train.tsv")
    return compare(
        train,
        dev=read_examples(directory / "dev.tsv"),
        model=arguments.model,
        arch="bert",
        seeds=arguments.seeds,
        metric=METRICS[task][0],
        epochs=EPOCHS[task],
        eval_every=math.ceil(len(train) / OPTIONS["batch_size"]),  # once in each epoch
        out=arguments.out / task,
        **OPTIONS,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the directory with a directory for each task")
    parser.add_argument("--out", type=Path, default=Path("runs/glue"), help="(default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="a hub name or a model directory (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds (default: %(default)s)")
    arguments = parser.parse_args()

    results = {task: run_task(task, arguments).settings[0] for task in METRICS}
    print("| Task | Dev metric | Score |\n|---|---|--:|")
    for task, result in results.items():
        for metric in METRICS[task]:
            print(f"| {task} | {metric} | {result.format_cell(f'dev {metric}')} |")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, FloatingPointError, KeyboardInterrupt) as error:
        sys.exit(f"glue.py: {replace_keywords_with_flags(str(error))}")
