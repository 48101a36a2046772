"""Paths, data generators and assertions that the tests share."""

import json
import os
import random
import shutil
import signal
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from minibert.cli import main
from minibert.weights.source import CheckpointSource

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
TOY = FIXTURES / "toy"
GOOGLE_TOY = FIXTURES / "google"
SIGKILL = getattr(signal, "SIGKILL", None)  # None on Windows
TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
UNCASED = "google-bert/bert-base-uncased"
CASED = "google-bert/bert-base-cased"
CHINESE = "google-bert/bert-base-chinese"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
NEUTRAL_WORDS = ["the", "a", "film", "food", "cat", "dog", "was", "is", "very", "and"]


def _skip_unless_required(variable, reason):
    """Skip the test, or fail it if the environment variable `variable` is set."""
    if os.environ.get(variable):
        pytest.fail(f"{reason}, and {variable} is set")
    pytest.skip(reason)


def get_shared_path(path):
    """Locate public data that is not in the repository. With MINIBERT_REQUIRE_SHARED=1, missing data is a failure."""
    shared_path = Path(os.environ.get("MINIBERT_SHARED", ROOT.parent / "shared")) / path
    if not shared_path.exists():
        _skip_unless_required("MINIBERT_REQUIRE_SHARED", f"{path} is not in ../shared or $MINIBERT_SHARED")
    return shared_path


@cache
def _download_files(name):
    source = CheckpointSource(name)
    try:
        for file_name in ("vocab.txt", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            source.find_file(file_name)
        return source.find_file("config.json").parent
    except OSError:
        return None


def download_model(name):
    """Return the local directory of a hub model. With MINIBERT_REQUIRE_HUB=1, a failed download is a failure."""
    directory = _download_files(name)
    if directory is None:
        _skip_unless_required("MINIBERT_REQUIRE_HUB", f"{name} cannot be downloaded")
    return directory


def load_reference(prefix):
    """Load the tensors that tests/generate_fixtures/bert_references.py recorded under `prefix`."""
    tensors = load_file(FIXTURES / "outputs.safetensors")
    return {
        name.removeprefix(prefix + "/"): tensor for name, tensor in tensors.items() if name.startswith(prefix + "/")
    }


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(
        torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0, check_dtype=False
    )


def copy_checkpoint(source, directory, without=(), **config):
    """Copy `source`, except for the file patterns in `without`, and merge `config` into each *config.json."""
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns(*without), dirs_exist_ok=True)
    if config:
        for path in directory.glob("*config.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return directory


def generate_reviews(count, seed=0):
    """Generate texts and alternating labels. One word of each text determines its label."""
    generator = random.Random(seed)
    texts = []
    labels = []
    for index in range(count):
        words = generator.choices(NEUTRAL_WORDS, k=generator.randint(2, 9))
        position = generator.randrange(len(words))
        words.insert(position, generator.choice(["good", "great"] if index % 2 else ["bad", "awful"]))
        texts.append(" ".join(words))
        labels.append("pos" if index % 2 else "neg")
    return texts, labels


def generate_unseen_reviews(count, training_texts):
    """Generate balanced reviews, none of which is among the `training_texts`."""
    texts, labels = generate_reviews(4 * count, seed=1)
    starts = [index for index in range(0, len(texts), 2) if set(training_texts).isdisjoint(texts[index : index + 2])]
    indices = [start + offset for start in starts for offset in (0, 1)][:count]
    return [texts[index] for index in indices], [labels[index] for index in indices]


def write_reviews(path, count, seed=0):
    lines = [f"{text}\t{label}\n" for text, label in zip(*generate_reviews(count, seed), strict=True)]
    path.write_text("text\tlabel\n" + "".join(lines))
    return path


def run_cli(capsys, *arguments):
    """Run a command in this process, and return its exit status, standard output and standard error."""
    capsys.readouterr()
    status = main(list(map(str, arguments)))
    output, error = capsys.readouterr()
    return status, output, error


def compute_classification_loss(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"], batch["token_type_ids"]).logits
    return (torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="none") * batch["weights"]).sum()


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def load_weights(directory):
    return load_file(Path(directory) / "model.safetensors")
