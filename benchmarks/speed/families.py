"""The speed-up over transformers for BERT, DistilBERT and RoBERTa."""

from functools import partial

from ..harness.reference_runtimes import load_classifier, load_modules, save_seeded_classifier
from ..harness.runner import WorkloadFactory, format_duration, format_range, measure_workloads
from ..harness.workloads import BASE, DISPLAY_NAMES, DISTILBERT, ROBERTA, load_dataset
from . import prediction, training

CASES = ("training", "prediction")
MODELS = (BASE, DISTILBERT, ROBERTA)


def _create_training_factories(model: str, round_count: int) -> dict[str, WorkloadFactory]:
    case = training.CASES["sst2-base"]._replace(model=model)
    texts, labels = training.load_training_rows(case, round_count)
    return {
        "minibert": partial(training.create_trainer_workload, case, texts, labels),
        "transformers": partial(training.create_loop_workload, "transformers", "longest", case, texts, labels),
        "transformers, sorted": partial(training.create_loop_workload, "transformers", "grouped", case, texts, labels),
    }


def _create_prediction_factories(model: str) -> dict[str, WorkloadFactory]:
    directory = save_seeded_classifier(model)
    texts, _ = load_dataset("sst2", "dev")
    loaders = {
        "minibert": partial(load_classifier, directory),
        "transformers": partial(load_modules, "transformers", directory, False),
        "transformers, sorted": partial(load_modules, "transformers", directory, True),
    }
    return {name: partial(prediction.create_workload, load, texts[:256], False) for name, load in loaders.items()}


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` with each of `MODELS` for `round_count` rounds."""
    print(f"\n**{name}**\n\n| | minibert, a round | over transformers | over sorted transformers |\n|---|--:|--:|--:|")
    for model in MODELS:
        if name == "training":
            factories = _create_training_factories(model, round_count)
        else:
            factories = _create_prediction_factories(model)
        result, *references = measure_workloads(factories, round_count).values()
        if name == "prediction" and (error := abs(result.output - references[0].output).max()) > 1e-3:
            raise AssertionError(f"the logits of {model} differ from those of transformers by {error}")
        speedups = " | ".join(f"{reference.median / result.median:.2f}x" for reference in references)
        duration = f"{format_duration(result.median)} ({format_range(result)})"
        print(f"| {DISPLAY_NAMES[model]} | {duration} | {speedups} |", flush=True)
