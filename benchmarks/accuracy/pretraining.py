"""Pretraining from scratch: python -m benchmarks.accuracy.pretraining CASE ... --data DIRECTORY [--minutes 20]

time-to-loss  The time in which minibert reaches the held-out loss that transformers reaches in the time budget.
long-run      The held-out loss of both recipes in minibert after --steps steps.
ablation      The held-out loss after --steps steps of the fast recipe, with each of its parts removed in turn.
downstream    The accuracy on THUCNews after pretraining for the time budget, and after no pretraining.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import numpy as np
import torch
import transformers

import minibert
from minibert.devices import tune_allocator
from minibert.tasks.pretraining.model_setup import parse_shape
from minibert.tasks.pretraining.recipes import RECIPES

from ..harness.workloads import load_dataset

DEV_REVIEWS = 200
FIRST_STEP_COUNT = 25
CALIBRATION_STEPS = 30
FINE_TUNING_ROWS = 2000


class Run(NamedTuple):
    directory: Path
    seconds: float
    step_count: int


@dataclass(frozen=True)
class Experiment:
    """The text, the vocabulary and the shape that all runs of a comparison share."""

    directory: Path  # contains text.txt and the tokenizer's files
    shape: str
    max_length: int
    clock: Callable[[], float]

    def write_inputs(self, texts: Sequence[str], vocab_size: int) -> None:
        minibert.train_tokenizer(texts, vocab_size).save_pretrained(self.directory)
        (self.directory / "text.txt").write_text("\n\n".join(texts), encoding="utf-8")

    def load_tokenizer(self) -> transformers.BertTokenizer:
        return transformers.BertTokenizer.from_pretrained(self.directory)

    def create_reference_model(self) -> transformers.BertForMaskedLM:
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=len(self.load_tokenizer()), **parse_shape(self.shape))
        return transformers.BertForMaskedLM(config)

    def save_reference_model(self, model: transformers.BertForMaskedLM) -> Path:
        output_directory = Path(mkdtemp(dir=self.directory))
        model.save_pretrained(output_directory)
        self.load_tokenizer().save_pretrained(output_directory)
        return output_directory

    def split_passages(self, texts: Sequence[str]) -> list[dict[str, list[int]]]:
        """Return the passages that `pretrain` also makes from documents of one line."""
        tokenizer = self.load_tokenizer()
        capacity = self.max_length - 2
        return [
            {"input_ids": [tokenizer.cls_token_id, *ids[start : start + capacity], tokenizer.sep_token_id]}
            for ids in tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
            for start in range(0, len(ids), capacity)
        ]

    def train_reference(self, texts: Sequence[str], seconds: float, learning_rate: float, batch_size: int) -> Run:
        """Train in transformers for `seconds`, over which the schedule is spread. Tokenization is not timed."""
        collator = transformers.DataCollatorForLanguageModeling(self.load_tokenizer())
        loader = torch.utils.data.DataLoader(self.split_passages(texts), batch_size, shuffle=True, collate_fn=collator)
        model = self.create_reference_model().train()
        matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], fused=True)

        def repeat_epochs() -> Iterator[dict[str, torch.Tensor]]:
            while True:
                yield from loader

        start_time = self.clock()
        batches = repeat_epochs()
        step_count = 0
        while (fraction := (self.clock() - start_time) / seconds) < 1:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * min(fraction / 0.1, (1 - fraction) / 0.9)
            model(**next(batches)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step_count += 1
        elapsed_seconds = self.clock() - start_time
        return Run(self.save_reference_model(model), elapsed_seconds, step_count)

    def train(self, step_count: int, **options: object) -> Run:
        """Time a complete call of `pretrain`, with its tokenization, its initialization and its files."""
        output_directory = Path(mkdtemp(dir=self.directory))
        options |= {"from_scratch": True, "shape": self.shape, "dev_share": 0, "device": "cpu", "quiet": True}
        options |= {"max_length": self.max_length, "max_steps": step_count, "eval_every": step_count}
        start_time = self.clock()
        minibert.pretrain(self.directory / "text.txt", output_directory, self.directory, **options)
        return Run(output_directory, self.clock() - start_time, step_count)

    def train_for_duration(self, seconds: float, **options: object) -> Run:
        """Train for about `seconds`. A short run first measures the time of a step, and the time outside the steps."""
        step_times = []
        run = self.train(CALIBRATION_STEPS, callbacks=[lambda _: step_times.append(self.clock())], **options)
        step_seconds = (step_times[-1] - step_times[9]) / (CALIBRATION_STEPS - 10)
        return self.train(max(CALIBRATION_STEPS + round((seconds - run.seconds) / step_seconds), 1), **options)

    @torch.no_grad()
    def compute_loss(self, run: Run, texts: Sequence[str]) -> float:
        """Evaluate a saved model in transformers, at 15% masking, with the same masks for every model."""
        model = transformers.BertForMaskedLM.from_pretrained(run.directory).eval()
        collator = transformers.DataCollatorForLanguageModeling(self.load_tokenizer())
        torch.manual_seed(0)
        loss_sum = 0.0
        label_count = 0
        for batch in torch.utils.data.DataLoader(self.split_passages(texts), 32, collate_fn=collator):
            batch_label_count = int((batch["labels"] != -100).sum())
            loss_sum += model(**batch).loss.item() * batch_label_count
            label_count += batch_label_count
        return loss_sum / label_count


def prepare_reviews(experiment: Experiment) -> tuple[list[str], list[str]]:
    """Write the IMDB text and its vocabulary, and return the training texts and the held-out texts."""
    reviews = [*load_dataset("imdb", "test", 2500)[0], *load_dataset("imdb", "train")[0]]
    reviews = list(dict.fromkeys(" ".join(review.replace("<br />", " ").split()) for review in reviews))
    experiment.write_inputs(reviews[DEV_REVIEWS:], 4096)
    print("| | Time | Steps | Held-out loss |\n|---|--:|--:|--:|")
    return reviews[DEV_REVIEWS:], reviews[:DEV_REVIEWS]


def report_loss(experiment: Experiment, name: str, run: Run, dev_texts: Sequence[str]) -> float:
    """Print a table row for `run`, and return its held-out loss."""
    loss = experiment.compute_loss(run, dev_texts)
    print(f"| {name} | {run.seconds:.1f} s | {run.step_count:,} | {loss:.3f} |", flush=True)
    return loss


def measure_time_to_loss(experiment: Experiment, arguments: argparse.Namespace) -> None:
    """Double minibert's steps until it reaches transformers' best loss. Both use the same passages and batch size."""
    texts, dev_texts = prepare_reviews(experiment)
    references = []
    for learning_rate in arguments.learning_rates:
        run = experiment.train_reference(texts, 60 * arguments.minutes, learning_rate, arguments.batch_size)
        references.append((report_loss(experiment, f"transformers, lr {learning_rate:g}", run, dev_texts), run))
    target_loss, reference = min(references)
    run = experiment.train(FIRST_STEP_COUNT, batch_size=arguments.batch_size)
    while report_loss(experiment, "minibert", run, dev_texts) > target_loss:
        if run.seconds > reference.seconds:
            print("\nminibert did not reach that loss in the time budget.")
            return
        run = experiment.train(2 * run.step_count, batch_size=arguments.batch_size)
    print(f"\nTime ratio: {reference.seconds / run.seconds:.1f}x.")
    print(f"Step ratio, which is due to the recipe alone: {reference.step_count / run.step_count:.1f}x.")


def compare_variants(
    experiment: Experiment, variants: Mapping[str, Mapping[str, object]], arguments: argparse.Namespace
) -> None:
    """Train with the options of each variant, on the same number of batches of the same size."""
    _, dev_texts = prepare_reviews(experiment)
    for name, options in variants.items():
        run = experiment.train(arguments.steps, batch_size=arguments.batch_size, **options)
        report_loss(experiment, name, run, dev_texts)


def measure_long_run(experiment: Experiment, arguments: argparse.Namespace) -> None:
    """The original recipe gets each of the learning rates, and the fast recipe only its default."""
    variants = {
        f"original recipe, lr {learning_rate:g}": {"recipe": "original", "lr": learning_rate}
        for learning_rate in arguments.learning_rates
    }
    compare_variants(experiment, variants | {"fast recipe": {}}, arguments)


def measure_ablation(experiment: Experiment, arguments: argparse.Namespace) -> None:
    """Each variant takes one part from the original recipe."""
    config = minibert.BertConfig(**parse_shape(experiment.shape))
    passage_lengths = np.array([experiment.max_length])
    fast = RECIPES["fast"]
    original = RECIPES["original"]
    fast_rate = fast.get_hyperparameters(config, passage_lengths).learning_rate
    original_rate = original.get_hyperparameters(config, passage_lengths).learning_rate
    variants = {
        "fast recipe": {},
        "random weights": {"recipe": "original", "lr": fast_rate, "mask_rate": fast.mask_rate, "dropout": fast.dropout},
        "15% masking": {"mask_rate": original.mask_rate},
        "dropout": {"dropout": config.hidden_dropout_prob},
        "original learning rate": {"lr": original_rate},
    }
    compare_variants(experiment, variants, arguments)


def report_accuracy(name: str, run: Run, arguments: argparse.Namespace) -> None:
    """Select the learning rate on dev with the first seed, and print the test accuracy of each seed."""
    train = load_dataset("thucnews", "train", FINE_TUNING_ROWS)
    dev = load_dataset("thucnews", "dev", 1000)
    test = load_dataset("thucnews", "test")

    def fine_tune(learning_rate: float, seed: int) -> minibert.Classifier:
        options = {"epochs": 6, "batch_size": 32, "few_rows": False, "device": "cpu", "quiet": True}
        return minibert.Classifier.fit(*train, run.directory, dev=dev, lr=learning_rate, seed=seed, **options)

    candidates = {learning_rate: fine_tune(learning_rate, 0) for learning_rate in arguments.fine_tuning_rates}
    best_rate = max(candidates, key=lambda learning_rate: candidates[learning_rate].metrics["dev"]["accuracy"])
    classifiers = [candidates[best_rate], *(fine_tune(best_rate, seed) for seed in range(1, arguments.seeds))]
    accuracies = [100 * classifier.score(*test) for classifier in classifiers]
    cells = [name, f"{run.seconds:.0f} s", f"{best_rate:g}", ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)]
    print(f"| {' | '.join(cells)} | {statistics.mean(accuracies):.1f} |", flush=True)


def measure_downstream(experiment: Experiment, arguments: argparse.Namespace) -> None:
    """Pretrain once with each recipe's defaults on the training titles, without their labels."""
    experiment.write_inputs(load_dataset("thucnews", "train")[0], 6000)
    print("| Start | Pretraining | Fine-tuning lr | Test accuracy by seed | Mean |\n|---|--:|--:|---|--:|")
    random_directory = experiment.save_reference_model(experiment.create_reference_model())
    report_accuracy("random weights", Run(random_directory, 0, 0), arguments)
    for recipe in ("original", "fast"):
        run = experiment.train_for_duration(60 * arguments.minutes, recipe=recipe)
        report_accuracy(f"{recipe} recipe", run, arguments)


CASES = {
    "time-to-loss": measure_time_to_loss,
    "long-run": measure_long_run,
    "ablation": measure_ablation,
    "downstream": measure_downstream,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--data", required=True, help="the directory with imdb/ and thucnews/")
    parser.add_argument("--minutes", type=float, default=20, help="the time budget in time-to-loss and downstream")
    parser.add_argument("--steps", type=int, default=250, help="of each run in long-run and ablation")
    parser.add_argument("--max-length", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--shapes", nargs="+", default=["2x128x512"], help="each case runs once for each shape")
    rates_help = "of transformers and of the original recipe, on IMDB"
    parser.add_argument("--learning-rates", nargs="+", type=float, default=[5e-4, 1e-3, 2e-3], help=rates_help)
    parser.add_argument("--batch-size", type=int, default=16, help="passages in a step, on IMDB")
    parser.add_argument("--fine-tuning-rates", nargs="+", type=float, default=[3e-4, 1e-3, 3e-3], help="on THUCNews")
    parser.add_argument("--seeds", type=int, default=3, help="the number of fine-tuning runs for each start")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, on a busy machine")
    arguments = parser.parse_args()
    os.environ["MINIBERT_DATA"] = arguments.data
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tune_allocator()  # as `minibert pretrain` does; transformers benefits too
    if arguments.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for case_name in arguments.cases:
        for shape in arguments.shapes:
            print(f"\n**{case_name}, {shape}, {torch.get_num_threads()} threads**\n")
            with TemporaryDirectory() as directory:
                CASES[case_name](Experiment(Path(directory), shape, arguments.max_length, clock), arguments)


if __name__ == "__main__":
    main()
