"""Data, modules and callbacks for the tests that train a model, all through the public API."""

import json
import random
import signal
import subprocess
import sys

import pytest
from torch import nn

from minibert import BertModel, Classifier
from tests.support.helpers import NEUTRAL_WORDS, TOY, generate_reviews, generate_unseen_reviews, parse_json_lines

TEXTS, LABELS = generate_reviews(200)
UNSEEN_TEXTS, UNSEEN_LABELS = generate_unseen_reviews(60, TEXTS)
UNSEEN = (UNSEEN_TEXTS, UNSEEN_LABELS)
TOPICS = ["cat", "dog", "film", "food"]
QUIET_CPU = {"device": "cpu", "quiet": True}


class MeanPoolingClassifier(nn.Module):
    """A custom module that is not a subclass of BertPreTrainedModel."""

    def __init__(self, output_count=2):
        super().__init__()
        self.encoder = BertModel.from_pretrained(TOY, layout="packed")
        self.out = nn.Linear(32, output_count)

    def forward(self, ids, mask):
        return self.out(self.encoder(ids, mask).last_hidden_state.sum(1) / mask.sum(1, keepdim=True))


def fit_classifier(texts=TEXTS, labels=LABELS, model=TOY, **options):
    """Run standard fine-tuning, with defaults that let the toy model learn the reviews."""
    return Classifier.fit(texts, labels, model, **{"lr": 3e-3, "epochs": 8, "dropout": 0.0} | QUIET_CPU | options)


def count_training_rows(texts, labels, model=TOY, **options):
    """Return the number of rows that `Classifier.fit` trains on, which is the steps per epoch at batch size 1."""

    def stop_training(entry):
        raise InterruptedError(round(entry["step"] / entry["epoch"]))

    with pytest.raises(InterruptedError) as error:
        Classifier.fit(texts, labels, model, batch_size=1, callbacks=[stop_training], **QUIET_CPU | options)
    return error.value.args[0]


def generate_topic_rows(rows_per_class, class_names=TOPICS, seed=0):
    """Generate texts that end with their label. The labels cycle through `class_names`."""
    generator = random.Random(seed)
    labels = list(class_names) * rows_per_class
    words = ["the", "a", "was", "is", "very", "and"]
    return [" ".join([*generator.choices(words, k=3), label]) for label in labels], labels


def generate_imbalanced_rows(count, seed):
    """Generate texts of which 10% contain the word "bad". 40% of those have the label "rare"."""
    generator = random.Random(seed)
    texts = [" ".join(generator.choices(NEUTRAL_WORDS, k=6)) + " bad" * (index % 10 == 0) for index in range(count)]
    return texts, ["rare" if index % 50 in (0, 10) else "common" for index in range(count)]


def create_interrupt_callback(step):
    """Create a callback that raises SIGINT after `step`. The run completes one more step and saves its state."""

    def send_interrupt(entry):
        if entry["step"] == step and "loss" in entry:
            signal.raise_signal(signal.SIGINT)

    return send_interrupt


def run_two_processes(port, *arguments):
    """Run `arguments` under torchrun, and raise if a process fails."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command = [*launcher, "--master-addr", "127.0.0.1", "--master-port", port, *arguments]
    subprocess.run(list(map(str, command)), check=True, timeout=200)


def get_notes(predictor):
    return "\n".join(predictor.metrics["training"]["notes"])


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text(encoding="utf-8"))


def read_log(directory):
    return parse_json_lines((directory / "log.jsonl").read_text(encoding="utf-8"))


def read_metadata(directory):
    return json.loads((directory / "config.json").read_text(encoding="utf-8"))["minibert"]


def update_metadata(directory, **changes):
    path = directory / "config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    config["minibert"] |= changes
    path.write_text(json.dumps(config), encoding="utf-8")
