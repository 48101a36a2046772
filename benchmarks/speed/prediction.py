"""The time from texts to logits, in bulk and for one text at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..harness.reference_runtimes import PredictFunction, create_loaders, save_seeded_classifier
from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import BASE, CHINESE, DISPLAY_NAMES, MINILM, TINY, estimate_lower_bound, load_dataset


class Case(NamedTuple):
    model: str
    dataset: str
    rows_per_round: int
    is_unbatched: bool = False


CASES = {
    "sst2-base": Case(BASE, "sst2", 256),
    "thucnews-base": Case(CHINESE, "thucnews", 128),
    "imdb-base": Case(BASE, "imdb", 8),
    "full-base": Case(BASE, "full", 4),
    "one-base": Case(BASE, "sst2", 24, is_unbatched=True),
    "sst2-minilm": Case(MINILM, "sst2", 872),
    "imdb-minilm": Case(MINILM, "imdb", 48),
    "one-minilm": Case(MINILM, "sst2", 100, is_unbatched=True),
    "sst2-tiny": Case(TINY, "sst2", 872),
    "imdb-tiny": Case(TINY, "imdb", 256),
    "one-tiny": Case(TINY, "sst2", 200, is_unbatched=True),
}


def _load_texts(case: Case) -> list[str]:
    if case.dataset == "imdb":
        return load_dataset("imdb", "test", case.rows_per_round)[0]
    if case.dataset == "full":  # every row has 512 tokens, so there is no padding to skip
        texts = [text for text in load_dataset("imdb", "test")[0] if len(text) > 3500]
    else:
        texts, _ = load_dataset(case.dataset, "dev")
    return texts[: case.rows_per_round]


def create_workload(load: Callable[[], PredictFunction], texts: list[str], is_unbatched: bool) -> Workload:
    """Call `load`, and return a workload that predicts `texts`, in one call for each if `is_unbatched`."""
    predict = load()
    return lambda _: np.concatenate([predict([text]) for text in texts]) if is_unbatched else predict(texts)


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` in every runtime for `round_count` rounds, and check that the logits agree."""
    case = CASES[name]
    texts = _load_texts(case)
    loaders = create_loaders(save_seeded_classifier(case.model))
    if case.is_unbatched:
        del loaders["transformers, sorted"]
    factories = {runtime: partial(create_workload, load, texts, case.is_unbatched) for runtime, load in loaders.items()}
    results = measure_workloads(factories, round_count)

    notes = {}
    for runtime, result in results.items():
        error = float(abs(result.output - results["transformers"].output).max())
        tolerance = 1 if runtime.endswith(("int8", "bf16")) else 1e-3
        if error > tolerance:
            raise AssertionError(f"the logits of {runtime} differ from those of transformers by {error}")
        notes[runtime] = f"logit error {error:.0e}"
    int8_ratio = results["minibert Classifier int8"].median / estimate_lower_bound(case.model, texts, precision="int8")
    notes["minibert Classifier int8"] += f"; {int8_ratio:.1f}x its lower bound"
    description = "One text at a time" if case.is_unbatched else f"Predict {len(texts)} rows"
    title = f"{description}, {DISPLAY_NAMES[case.model]}, {case.dataset}"
    items_per_round = len(texts) if case.is_unbatched else 1
    print_results(title, results, items_per_round, estimate_lower_bound(case.model, texts), notes)
