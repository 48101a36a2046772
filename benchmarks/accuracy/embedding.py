"""Fine-tuning an embedder, against sentence-transformers: the score, the time of an epoch, and the peak memory.

minibert runs with its defaults, so it holds out some pairs to select a checkpoint. sentence-transformers
trains on all pairs with the same loss, batch size and epochs, and gets the best of three learning rates, with or
without dropout.

A case is named MEASUREMENT-DATA-MODEL, such as `score-stsb-tiny`. With `-sample`, it trains on a sample of the pairs.
"""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from io import StringIO
from itertools import product
from typing import NamedTuple

import numpy as np

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import DISPLAY_NAMES, MINILM, TINY, get_data_directory, list_reference_variants, load_dataset

MODELS = {"tiny": TINY, "minilm": MINILM}
_COMPARISONS = list(map("-".join, product(("score", "epoch"), ("stsb", "banking77"), MODELS)))
CASES = (*_COMPARISONS, *(f"{name}-sample" for name in _COMPARISONS), "memory")
REFERENCE_LEARNING_RATES = {
    ("stsb", TINY): (2e-4, 5e-4, 1e-3),
    ("banking77", TINY): (5e-4, 1e-3, 2e-3),
    ("stsb", MINILM): (2e-5, 5e-5, 1e-4),
    ("banking77", MINILM): (5e-5, 1e-4, 2e-4),
}
SAMPLE_PAIR_COUNTS = {TINY: 2560, MINILM: 400}
WARMUP_PAIR_COUNT = 8
LARGE_BATCH_SIZE = 1024

Encoder = Callable[[list[str]], np.ndarray]  # returns vectors of length 1


class TrainingData(NamedTuple):
    pairs: list[tuple[str, str]]
    scores: list[float] | None

    def sample_rows(self, count: int) -> "TrainingData":
        rows = random.Random(0).sample(range(len(self.pairs)), count)
        return TrainingData([self.pairs[row] for row in rows], self.scores and [self.scores[row] for row in rows])


def read_stsb(split: str) -> TrainingData:
    """Return the sentence pairs of STS-B's `split`, with their scores."""
    from minibert import read_examples

    examples = read_examples(get_data_directory() / "stsb" / f"{split}.tsv")
    return TrainingData(list(examples.keys()), list(map(float, examples.labels)))


def pair_by_intent(texts: Sequence[str], intents: Sequence[int]) -> TrainingData:
    """Pair each of `texts` with another random text of the same intent."""
    texts_by_intent = defaultdict(list)
    for text, intent in zip(texts, intents, strict=True):
        texts_by_intent[intent].append(text)
    generator = random.Random(0)
    pairs = []
    for group in texts_by_intent.values():
        generator.shuffle(group)
        pairs += zip(group, [*group[1:], group[0]], strict=True)
    return TrainingData(pairs, None)


def load_training_data(data_name: str) -> TrainingData:
    return read_stsb("train") if data_name == "stsb" else pair_by_intent(*load_dataset("banking77", "train"))


def score_similarity(encode: Encoder, data: TrainingData) -> float:
    """Return SciPy's Spearman correlation between the cosine similarities and the scores of `data`."""
    from scipy.stats import spearmanr

    first_vectors, second_vectors = (encode(list(texts)) for texts in zip(*data.pairs, strict=True))
    return spearmanr((first_vectors * second_vectors).sum(1), data.scores).statistic


def score_retrieval(encode: Encoder, texts: list[str], intents: Sequence[int]) -> float:
    """Return scikit-learn's nDCG@10 when each of `texts` searches the others for those of the same intent."""
    from sklearn.metrics import ndcg_score

    vectors = encode(texts)
    similarities = vectors @ vectors.T
    is_relevant = np.equal.outer(intents, intents)
    np.fill_diagonal(similarities, -2)
    np.fill_diagonal(is_relevant, False)
    return ndcg_score(is_relevant, similarities, k=10, ignore_ties=True)


def score_encoder(data_name: str, encode: Encoder) -> float:
    """Return the score, out of 100, on STS-B dev or on Banking77 test."""
    if data_name == "stsb":
        return 100 * score_similarity(encode, read_stsb("dev"))
    return 100 * score_retrieval(encode, *load_dataset("banking77", "test"))


def get_default_settings(model: str, data: TrainingData) -> tuple[int, int]:
    """Return minibert's default batch size and epochs."""
    from minibert import BertConfig
    from minibert.training.hyperparameters import get_embedding_defaults

    config = BertConfig.from_pretrained(model)
    defaults = get_embedding_defaults(config, len(data.pairs), bool(data.scores), is_embedder=model == MINILM)
    return defaults.batch_size, defaults.epochs


def train_minibert(model: str, data: TrainingData, **settings: float) -> tuple[Encoder, float]:
    """Return the trained encoder, and the seconds of `fit`, which include loading the model."""
    from minibert import Embedder

    start_time = time.perf_counter()
    embedder = Embedder.fit(data.pairs, data.scores, model, device="cpu", quiet=True, **settings)
    return partial(embedder.embed, normalize=True), time.perf_counter() - start_time


def train_reference(
    model: str, data: TrainingData, has_dropout: bool = True, **arguments: object
) -> tuple[Encoder, float]:
    """Return the trained encoder, and the seconds of `train` alone. `arguments` are for the training arguments."""
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses

    config = {} if has_dropout else {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    encoder = SentenceTransformer(model, device="cpu", config_kwargs=config)
    columns = dict(zip(("first", "second"), map(list, zip(*data.pairs, strict=True)), strict=True))
    dataset = Dataset.from_dict(columns | ({"score": data.scores} if data.scores else {}))
    loss = losses.CoSENTLoss(encoder) if data.scores else losses.MultipleNegativesRankingLoss(encoder)
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(StringIO()):
        training_arguments = SentenceTransformerTrainingArguments(
            output_directory,
            warmup_steps=0.1,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            batch_sampler="batch_sampler" if data.scores else "no_duplicates",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            **arguments,
        )
        trainer = SentenceTransformerTrainer(encoder, training_arguments, dataset, loss=loss)
        start_time = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start_time
    return partial(encoder.encode, normalize_embeddings=True), seconds


def select_reference_settings(
    score_settings: Callable[..., float], learning_rates: Sequence[float]
) -> dict[str, float]:
    """Return the settings with the best score for seed 0: one of `learning_rates`, and then whether to use dropout."""
    candidates = [{"learning_rate": learning_rate, "has_dropout": False} for learning_rate in learning_rates]
    best_settings = max(candidates, key=lambda settings: score_settings(seed=0, **settings))
    candidates = [best_settings, best_settings | {"has_dropout": True}]
    return max(candidates, key=lambda settings: score_settings(seed=0, **settings))


def compare_scores(data_name: str, data: TrainingData, model: str, seed_count: int) -> None:
    """Print the scores of the starting model, of minibert, and of sentence-transformers with its best settings."""
    from minibert import Embedder

    batch_size, epochs = get_default_settings(model, data)
    metric = "Spearman on dev" if data.scores else "nDCG@10 on test"
    initial_score = score_encoder(data_name, partial(Embedder.load(model, "cpu").embed, normalize=True))
    print(f"\n**{data_name}, {DISPLAY_NAMES[model]}**: {metric}, {initial_score:.2f} before training")
    print(f"{len(data.pairs):,} pairs, {epochs} epochs, batch {batch_size}\n", flush=True)

    def score_run(name: str, train: Callable[..., tuple[Encoder, float]], **settings: float) -> float:
        score = score_encoder(data_name, train(model, data, **settings)[0])
        print(f"- {name}, {settings}: {score:.2f}", flush=True)
        return score

    scores = [score_run("minibert", train_minibert, seed=seed) for seed in range(seed_count)]
    train = partial(train_reference, per_device_train_batch_size=batch_size, num_train_epochs=epochs)
    score_reference = cache(partial(score_run, "sentence-transformers", train))
    settings = select_reference_settings(score_reference, REFERENCE_LEARNING_RATES[data_name, model])
    reference_scores = [score_reference(seed=seed, **settings) for seed in range(seed_count)]
    print(f"\nMean: minibert {statistics.mean(scores):.2f}", end=", ")
    print(f"sentence-transformers {statistics.mean(reference_scores):.2f} with {settings}", flush=True)


def _create_epoch_workload(implementation: str, model: str, data: TrainingData, batch_size: int) -> Workload:
    def train_epoch(round_index: int) -> float:
        rows = data if round_index else data.sample_rows(WARMUP_PAIR_COUNT)
        if implementation == "minibert":
            return train_minibert(model, rows, epochs=1, batch_size=batch_size, dev_share=0)[1]
        arguments = {"num_train_epochs": 1, "per_device_train_batch_size": batch_size}
        has_dropout = "no dropout" not in implementation
        return train_reference(model, rows, has_dropout, bf16="bf16" in implementation, **arguments)[1]

    return train_epoch


def compare_epoch_times(data_name: str, data: TrainingData, model: str, round_count: int) -> None:
    """Print the time of one epoch without evaluation, with the default batch size for the whole training set."""
    batch_size, _ = get_default_settings(model, load_training_data(data_name))
    names = ["minibert", "sentence-transformers", "sentence-transformers, no dropout"]
    if "bf16" in list_reference_variants():
        names.append("sentence-transformers, no dropout, bf16")
    factories = {name: partial(_create_epoch_workload, name, model, data, batch_size) for name in names}
    results = measure_workloads(factories, round_count)
    for result in results.values():
        result.seconds = result.scores  # these exclude the setup of sentence-transformers
    title = f"One epoch of {len(data.pairs):,} {data_name} pairs, {DISPLAY_NAMES[model]}, batch {batch_size}"
    print_results(title, results)


def _create_large_batch_workload() -> Workload:
    data = load_training_data("banking77").sample_rows(LARGE_BATCH_SIZE)
    return lambda _: train_minibert(MINILM, data, batch_size=LARGE_BATCH_SIZE, max_steps=1, dev_share=0)[1]


def measure_memory() -> None:
    """Print the peak memory of a process that trains MiniLM for one step with a large batch."""
    result = measure_workloads({"minibert": _create_large_batch_workload}, round_count=0)["minibert"]
    print(f"\nMiniLM with a batch of {LARGE_BATCH_SIZE:,} Banking77 pairs: peak memory {result.peak_megabytes:,.0f} MB")


def run_case(name: str, round_count: int) -> None:
    """Run the case `name`. `round_count` is the number of seeds, or of timed epochs."""
    if name == "memory":
        measure_memory()
        return
    measurement, data_name, model_name = name.removesuffix("-sample").split("-")
    model = MODELS[model_name]
    data = load_training_data(data_name)
    if name.endswith("-sample"):
        data = data.sample_rows(SAMPLE_PAIR_COUNTS[model])
    compare = compare_scores if measurement == "score" else compare_epoch_times
    compare(data_name, data, model, round_count)
