"""A fine-tuning step with dropout: tokenization, the forward and backward passes, gradient clipping and AdamW."""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import (
    BASE,
    CHINESE,
    DISPLAY_NAMES,
    MINILM,
    TINY,
    estimate_lower_bound,
    list_reference_variants,
    load_dataset,
)


class Case(NamedTuple):
    model: str
    dataset: str
    batch_size: int
    max_length: int
    steps_per_round: int
    device: str = "cpu"


CASES = {
    "sst2-base": Case(BASE, "sst2", 32, 128, 3),
    "thucnews-base": Case(CHINESE, "thucnews", 64, 32, 2),
    "sst2-tiny": Case(TINY, "sst2", 32, 128, 100),
    "sst2-minilm": Case(MINILM, "sst2", 32, 128, 10),
    "imdb-base": Case(BASE, "imdb", 4, 512, 1),
    "imdb-tiny": Case(TINY, "imdb", 16, 512, 5),
}


def load_training_rows(case: Case, round_count: int) -> tuple[list[str], list[int]]:
    """Return the texts and labels of `case` for the warm-up and `round_count` timed rounds."""
    return load_dataset(case.dataset, "train", (round_count + 1) * case.steps_per_round * case.batch_size)


def _get_round_batches(case: Case, round_index: int) -> np.ndarray:
    """Return row indices of shape [steps, batch]. Each round has different rows."""
    row_count = case.steps_per_round * case.batch_size
    return np.arange(round_index * row_count, (round_index + 1) * row_count).reshape(-1, case.batch_size)


def create_trainer_workload(case: Case, texts: list[str], labels: list[int], precision: str = "fp32") -> Workload:
    """Return a workload that runs the training step of `Classifier.fit` on `texts` and `labels` in `precision`."""
    import torch

    from minibert import BertForSequenceClassification, BertTokenizer
    from minibert.data.batching import TokenizedTexts
    from minibert.diagnostics.model_checks import create_training_step
    from minibert.training.pipeline import find_used_ids

    tokenizer = BertTokenizer.from_pretrained(case.model)
    model = BertForSequenceClassification.from_pretrained(case.model, num_labels=max(labels) + 1)
    all_training_texts, _ = load_dataset(case.dataset, "train")
    used_ids = find_used_ids(TokenizedTexts.from_texts(tokenizer, all_training_texts), tokenizer)
    tokenizer = BertTokenizer.from_pretrained(case.model)  # a new one, with an empty cache
    training_step = create_training_step(model.to(case.device), precision, used_ids)

    def run_round(round_index: int) -> None:
        for rows in _get_round_batches(case, round_index):
            tokens = TokenizedTexts.from_texts(tokenizer, [texts[row] for row in rows])
            sequences = tokens.create_sequences(tokenizer, case.max_length)
            targets = {
                "targets": torch.tensor([labels[row] for row in rows]),
                "weights": torch.full([len(rows)], 1 / len(rows)),
            }
            training_step.step(sequences.create_batch(np.arange(len(rows))) | targets, 2e-5)

    return run_round


def create_loop_workload(
    library: str, padding: str, case: Case, texts: list[str], labels: list[int], variant: str = ""
) -> Workload:
    """Return a workload that trains in a plain PyTorch loop.

    Args:
        library: "minibert" or "transformers".
        padding: "longest", "max_length", or "grouped" for batches of similar lengths.
        case: The model and the batch shape.
        texts, labels: The rows of all rounds.
        variant: May contain "bf16" and "compiled".
    """
    import torch

    module = import_module(library)
    tokenizer = module.AutoTokenizer.from_pretrained(case.model)
    model = module.AutoModelForSequenceClassification.from_pretrained(case.model, num_labels=max(labels) + 1)
    model.to(case.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    compile_options = {"dynamic": True} if case.device == "cpu" else {"mode": "reduce-overhead"}  # with CUDA graphs
    forward = torch.compile(model, **compile_options) if "compiled" in variant else model
    lengths = np.array([len(ids) for ids in tokenizer(texts, truncation=True, max_length=case.max_length)["input_ids"]])
    padding_options = {"padding": "longest" if padding == "grouped" else padding, "max_length": case.max_length}

    def run_round(round_index: int) -> None:
        batches = _get_round_batches(case, round_index)
        if padding == "grouped":  # batches from all rows sorted by length, which is the best case for transformers
            sorted_batches = np.argsort(lengths, kind="stable").reshape(-1, case.batch_size)
            batches = sorted_batches[round_index :: len(sorted_batches) // case.steps_per_round]
        for rows in batches:
            inputs = tokenizer([texts[row] for row in rows], truncation=True, return_tensors="pt", **padding_options)
            inputs["labels"] = torch.tensor([labels[row] for row in rows])
            with torch.autocast(case.device, torch.bfloat16, enabled="bf16" in variant):
                loss = forward(**inputs.to(case.device)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return run_round


def _check_output_parity(case: Case, texts: list[str]) -> None:
    import torch
    import transformers

    import minibert

    tokenizer = minibert.BertTokenizer.from_pretrained(case.model)
    inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        actual = minibert.BertModel.from_pretrained(case.model)(**inputs, wanted="first").pooler_output
        expected = transformers.BertModel.from_pretrained(case.model)(**inputs).pooler_output
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds."""
    case = CASES[name]
    texts, labels = load_training_rows(case, round_count)
    _check_output_parity(case, texts[:4])
    create_trainer = partial(create_trainer_workload, case, texts, labels)
    create_loop = partial(create_loop_workload, case=case, texts=texts, labels=labels)
    factories = {
        "minibert trainer": create_trainer,
        "minibert modules, plain loop": partial(create_loop, "minibert", "longest"),
        "transformers, padded to longest": partial(create_loop, "transformers", "longest"),
        "transformers, length-grouped": partial(create_loop, "transformers", "grouped"),
    }
    if case.dataset == "thucnews":
        factories["transformers, padded to 32"] = partial(create_loop, "transformers", "max_length")
    lower_bound = 3 * estimate_lower_bound(case.model, texts, case.max_length) / (round_count + 1)
    title = f"Training step, {DISPLAY_NAMES[case.model]}, {case.dataset}, batch {case.batch_size}"
    print_results(title, measure_workloads(factories, round_count), case.steps_per_round, lower_bound)

    if variants := list_reference_variants():  # measured separately, because all processes would not fit in memory
        factories = {"minibert trainer": create_trainer}
        if "bf16" in variants:
            factories["minibert trainer, bf16"] = partial(create_trainer, "bf16")
        for variant in variants:
            create_variant = partial(create_loop, "transformers", "grouped", variant=variant)
            factories[f"transformers, length-grouped, {variant}"] = create_variant
        print_results(f"{title}, in other settings", measure_workloads(factories, round_count), case.steps_per_round)
