"""The time to the first prediction, from loading a model or from starting a process."""

import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from ..harness.reference_runtimes import save_seeded_classifier
from ..harness.runner import Workload, WorkloadFactory, measure_workloads, print_results
from ..harness.workloads import BASE, DISPLAY_NAMES, MINILM

CASES = {"process-minilm": MINILM, "hub-minilm": MINILM, "load-base": BASE}
TEXT = "a charming and often affecting journey"
_CLASSIFIER_SCRIPT = """
from {library} import BertForSequenceClassification, BertTokenizer
inputs = BertTokenizer.from_pretrained({model!r})({text!r}, return_tensors="pt")
print(BertForSequenceClassification.from_pretrained({model!r})(**inputs).logits.softmax(-1).max().item())
"""
_ENCODER_SCRIPT = """
from {library} import BertModel, BertTokenizer
inputs = BertTokenizer.from_pretrained({model!r})({text!r}, return_tensors="pt")
print(BertModel.from_pretrained({model!r})(**inputs).pooler_output.max().item())
"""


def _create_process_workload(*arguments: str) -> Workload:
    return lambda _: subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def _create_modules_workload(library: str, directory: Path) -> Workload:
    """Include the first forward pass, because memory-mapped weights are not read until then."""
    module = import_module(library)

    def run_round(_: int) -> float:
        inputs = module.BertTokenizer.from_pretrained(directory)(TEXT, return_tensors="pt")
        model = module.BertForSequenceClassification.from_pretrained(directory)
        return model(**inputs).logits.softmax(-1).max().item()

    return run_round


def _create_classifier_workload(directory: Path) -> Workload:
    from minibert import Classifier

    return lambda _: Classifier.load(directory, "cpu").predict([TEXT])[0].score


def _create_pipeline_workload(directory: Path) -> Workload:
    from transformers import pipeline

    return lambda _: pipeline("text-classification", str(directory), device="cpu")(TEXT)[0]["score"]


def _create_process_factories(command: str, script: str, model: str) -> dict[str, WorkloadFactory]:
    commands = {
        f"minibert {command}": ("-m", "minibert", command, model, "--text", TEXT),
        "minibert modules": ("-c", script.format(library="minibert", model=model, text=TEXT)),
        "transformers": ("-c", script.format(library="transformers", model=model, text=TEXT)),
        "import torch, and nothing else": ("-c", "import torch"),
    }
    return {name: partial(_create_process_workload, *arguments) for name, arguments in commands.items()}


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds, and check that both libraries give the same output."""
    model = CASES[name]
    directory = save_seeded_classifier(model)
    if name.startswith("load"):
        description = "Load"
        factories = {
            "minibert modules": partial(_create_modules_workload, "minibert", directory),
            "minibert Classifier": partial(_create_classifier_workload, directory),
            "transformers": partial(_create_modules_workload, "transformers", directory),
            "transformers pipeline": partial(_create_pipeline_workload, directory),
        }
    elif name.startswith("hub"):
        description = "Process start, by hub name,"
        factories = _create_process_factories("embed", _ENCODER_SCRIPT, model)
    else:
        description = "Process start"
        factories = _create_process_factories("predict", _CLASSIFIER_SCRIPT, str(directory))
    results = measure_workloads(factories, round_count)
    assert abs(float(results["minibert modules"].output) - float(results["transformers"].output)) < 1e-4
    print_results(f"{description} to first prediction, {DISPLAY_NAMES[model]}", results)
