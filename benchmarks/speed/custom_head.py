"""A custom head on BertModel, in a plain loop with texts padded to 32 tokens. Only the library and `layout` vary."""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import BASE, CHINESE, DISPLAY_NAMES, load_dataset

BATCH_SIZE = 32
MAX_LENGTH = 32
STEPS_PER_ROUND = 2


class Case(NamedTuple):
    model: str
    dataset: str
    max_words: int | None = None  # longer texts are excluded


CASES = {
    "sst2-short": Case(BASE, "sst2", max_words=10),
    "sst2": Case(BASE, "sst2"),
    "banking77": Case(BASE, "banking77"),
    "thucnews": Case(CHINESE, "thucnews"),
}


def _create_workload(library: str, model: str, texts: list[str], labels: list[int], **model_options: str) -> Workload:
    import torch

    module = import_module(library)
    tokenizer = module.BertTokenizer.from_pretrained(model)
    bert = module.BertModel.from_pretrained(model, **model_options).train()
    head = torch.nn.Linear(2 * bert.config.hidden_size, max(labels) + 1)
    parameters = [*bert.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, 2e-5, fused=True)
    batches = np.arange(len(texts)).reshape(-1, STEPS_PER_ROUND, BATCH_SIZE)

    def run_step(rows: np.ndarray) -> None:
        batch = [texts[row] for row in rows]
        inputs = tokenizer(batch, padding="max_length", truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        outputs = bert(**inputs)
        mask = inputs["attention_mask"][..., None]
        mean = (outputs.last_hidden_state * mask).sum(1) / mask.sum(1)
        logits = head(torch.cat([outputs.pooler_output, mean], 1))
        torch.nn.functional.cross_entropy(logits, torch.tensor([labels[row] for row in rows])).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return lambda round_index: list(map(run_step, batches[round_index]))


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds."""
    from minibert import BertTokenizer

    case = CASES[name]
    row_count = (round_count + 1) * STEPS_PER_ROUND * BATCH_SIZE
    texts, labels = load_dataset(case.dataset, "train", 4 * row_count if case.max_words else row_count)
    if case.max_words:
        rows = [row for row, text in enumerate(texts) if len(text.split()) <= case.max_words][:row_count]
        texts = [texts[row] for row in rows]
        labels = [labels[row] for row in rows]
    factories = {
        'minibert, layout="packed"': partial(_create_workload, "minibert", case.model, texts, labels, layout="packed"),
        "minibert": partial(_create_workload, "minibert", case.model, texts, labels),
        "transformers": partial(_create_workload, "transformers", case.model, texts, labels),
    }
    ids = BertTokenizer.from_pretrained(case.model)(texts, truncation=True, max_length=MAX_LENGTH)["input_ids"]
    lengths = f"{np.mean(list(map(len, ids))):.1f} tokens of {MAX_LENGTH}"
    title = f"Training step, {DISPLAY_NAMES[case.model]}, {name}, batch {BATCH_SIZE}, {lengths}"
    print_results(title, measure_workloads(factories, round_count), STEPS_PER_ROUND)
