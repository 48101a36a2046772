"""Run benchmark suites: python -m benchmarks --data DIRECTORY [SUITE or SUITE:CASE ...]"""

import argparse
import os
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

# The modules of each suite. Each module defines `CASES`, and `run_case(name, round_count)`.
SUITES = {
    "training": ["speed.training"],
    "own_head": ["speed.custom_head"],
    "prediction": ["speed.prediction"],
    "families": ["speed.families"],
    "tokenizing": ["speed.tokenization"],
    "vocabulary": ["speed.vocabulary"],
    "starting": ["speed.startup"],
    "tasks": ["speed.tasks"],
    "light": ["speed.baselines"],
    "trainer": ["accuracy.transformers_trainer", "accuracy.glue"],
    "quality": ["accuracy.classification"],
    "defaults": ["accuracy.defaults"],
    "embedding": ["accuracy.embedding"],
    "students": ["speed.distillation"],
    "checks": ["accuracy.tfidf", "accuracy.quantization", "speed.scaling"],
}


def load_cases(suite_name: str) -> dict[str, ModuleType]:
    """Return the name of each case in the suite `suite_name`, with the module that runs it."""
    modules = [import_module(f"benchmarks.{module_name}") for module_name in SUITES[suite_name]]
    return {case_name: module for module in modules for case_name in module.CASES}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="See docs/speed.md.")
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"from {', '.join(SUITES)}; SUITE:CASE runs one case")
    parser.add_argument("--data", required=True, help="the directory with sst2/, thucnews/, imdb/ and the other data")
    parser.add_argument("--runs", default="runs/benchmarks", help="the directory that caches teachers and students")
    parser.add_argument("--rounds", type=int, default=3, help="the number of timed rounds after the warm-up")
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile, which takes minutes per case")
    arguments = parser.parse_args()
    os.environ |= {
        "MINIBERT_DATA": arguments.data,
        "MINIBERT_COMPILE_REFERENCE": "1" if arguments.compiled else "",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "MINIBERT_RUNS": arguments.runs,
    }

    import torch

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads; {versions}")
    for selection in arguments.suites:
        suite_name, _, selected_case = selection.partition(":")
        if suite_name not in SUITES:
            parser.error(f"there is no suite {suite_name!r}")
        cases = load_cases(suite_name)
        if selected_case and selected_case not in cases:
            parser.error(f"{suite_name} has no case {selected_case!r}. Its cases are {', '.join(cases)}")
        for case_name in [selected_case] if selected_case else cases:
            cases[case_name].run_case(case_name, arguments.rounds)


if __name__ == "__main__":
    main()
