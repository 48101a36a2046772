"""`compare`: trains several settings of a classifier on one split with several seeds, and writes their table."""

import hashlib
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Unpack, cast

from ..data.examples import Examples
from ..data.labels import LabelSpace
from ..data.splits import EvaluationData, convert_to_splits
from ..filesystem.files import JsonObject, write_json
from ..inference.predictor import Inputs
from ..options import FileOptions, TrainingOptions, pop_options, select_options
from ..reports.comparison import Comparison, SettingResult
from ..reports.comparison_html import render_comparison
from ..reports.text_report import make_printable
from ..tasks.classification.finetuning import add_dev_split, remove_unlabelled_rows
from ..tasks.classification.problem_types import PROBLEM_CLASSES
from ..training.dev_split import check_dev_share
from ..training.keywords import ClassifierKeywords
from ..training.trainer import LOWER_IS_BETTER
from ..validation import drop_none_values
from ..weights.model_directory import stage_directory_update
from ..weights.source import PathLike
from .runs import Run
from .settings import Grid, Setting, list_seeds, list_settings
from .worker import train_runs


def compare(
    texts: Examples | Inputs,
    labels: Iterable[object] | None = None,
    model: PathLike | None = None,
    *,
    out: PathLike,
    runs: Sequence[Mapping[str, object]] = (),
    grid: Grid | None = None,
    seeds: int | Sequence[int] | None = None,
    dev: EvaluationData | None = None,
    test: EvaluationData | None = None,
    task: str | None = None,
    metric: str | None = None,
    **settings: Unpack[ClassifierKeywords],
) -> Comparison:
    """Train each setting with each seed, and return the table. Runs that have finished in `out` are not repeated.

    Args:
        texts: The training data. It, `labels`, `dev`, `test` and `task` are as in `Classifier.fit`.
        model: The checkpoint of the BERT runs.
        out: The directory for the tables, and for a subdirectory for each run.
        runs: The keywords of each setting, such as `[{"batch_size": 32, "lr": 5e-5}, {"arch": "textcnn"}]`.
        grid: A list of values for each keyword. Each combination is applied to each of `runs`. Without `runs`, `grid`
            and `arch`, all four architectures are compared.
        seeds: The number of consecutive seeds from `seed`, or a list of seeds. The default is `seed` alone.
        metric: The dev metric that selects each run's checkpoint, and whose mean selects the best setting.
        **settings: Keywords of `Classifier.fit` for all runs. If BERT is in the comparison, `lr` and `head_lr` here or
            in `grid` apply only to BERT.
    """
    if not isinstance(model, str | Path | None) or not isinstance(metric, str | None):
        raise TypeError("each run has its own process, so `model` and `metric` must be names, not objects")
    shared: JsonObject = drop_none_values(model=model, task=task, metric=metric, **settings)
    splits = convert_to_splits(texts, labels, dev, test, pop_options(FileOptions, shared))
    options = select_options(TrainingOptions, shared)
    grid = dict(grid or {})
    if "seed" in grid and seeds is None:  # these seeds repeat each setting, and are never compared
        seeds = cast(Sequence[int], grid.pop("seed"))
        runs = runs or [{}]  # as with any other grid, the default is BERT and not every architecture
    seed_list = None if seeds is None else list_seeds(seeds, options.seed)
    setting_list = list_settings(shared, runs, grid)

    label_space = LabelSpace.from_examples(splits["train"], task)
    splits = _prepare_splits(splits, label_space, options)
    output_directory = Path(out)
    data_hash = _compute_data_hash(splits)
    runs_by_setting = {
        setting.name: _create_runs(setting, seed_list, output_directory, data_hash) for setting in setting_list
    }
    if not options.quiet:
        _print_learning_rate_note(setting_list, {*shared, *grid})
    _train_unfinished_runs([run for setting_runs in runs_by_setting.values() for run in setting_runs], splits)

    results = [
        SettingResult(name, [run.read_result() for run in setting_runs])
        for name, setting_runs in runs_by_setting.items()
        if all(run.has_result for run in setting_runs)  # a mean of the other seeds would be too favourable
    ]
    if not results:
        raise FloatingPointError("every setting has a run that diverged: try a lower `lr`")
    metric = metric or PROBLEM_CLASSES[label_space.task].default_metric
    comparison = Comparison(
        settings=results,
        seeds=seed_list or [options.seed],
        metric=metric,
        is_lower_better=metric in LOWER_IS_BETTER,
        diverged_names=[name for name in runs_by_setting if all(result.name != name for result in results)],
    )
    _write_comparison(comparison, output_directory)
    return comparison


def _prepare_splits(
    splits: dict[str, Examples], label_space: LabelSpace, options: TrainingOptions
) -> dict[str, Examples]:
    """Hold out the dev split here, so that it is the same for every seed."""
    check_dev_share("dev" in splits, options)
    splits = add_dev_split(remove_unlabelled_rows(splits, label_space), label_space, options)
    if "dev" not in splits:
        raise ValueError("comparing needs dev data: give a dev file, or a `dev_share` above 0")
    return splits


def _compute_data_hash(splits: Mapping[str, Examples]) -> str:
    contents = [ascii((split.texts, split.pairs, split.labels)) for split in splits.values()]
    return hashlib.sha256(pickle.dumps(contents)).hexdigest()


def _create_runs(setting: Setting, seeds: list[int] | None, output_directory: Path, data_hash: str) -> list[Run]:
    """Prediction speed does not depend on the seed, so only the first run measures it."""
    runs: list[Run] = []
    for seed_keywords in [{}] if seeds is None else [{"seed": seed} for seed in seeds]:
        name = setting.name + "".join(f" seed={seed}" for seed in seed_keywords.values())
        seeded = Setting(name, setting.keywords | seed_keywords)
        run = Run(name, output_directory / seeded.directory_name, seeded.keywords, data_hash, measures_speed=not runs)
        runs.append(run.check_directory())
    return runs


def _print_learning_rate_note(settings: Sequence[Setting], shared_names: set[str]) -> None:
    names = [setting.name for setting in settings if "lr" in shared_names and "lr" not in setting.keywords]
    if names:
        note = f"The learning rate applies only to BERT. These keep their default rate: {', '.join(names)}."
        print(make_printable(note), file=sys.stderr)


def _train_unfinished_runs(runs: Sequence[Run], splits: Mapping[str, Examples]) -> None:
    unfinished_runs = []
    for run in runs:
        if run.resumes and run.has_result:
            run.print_title(": already finished")
        else:
            unfinished_runs.append(run)
    train_runs(unfinished_runs, splits)


def _write_comparison(comparison: Comparison, output_directory: Path) -> None:
    documents = {
        "compare.txt": str(comparison),
        "compare.md": comparison.to_markdown(),
        "compare.tex": comparison.to_latex(),
        "compare.html": render_comparison(comparison),
    }
    with stage_directory_update(output_directory) as staging_directory:
        write_json(staging_directory / "compare.json", comparison.to_dict())
        for file_name, text in documents.items():
            (staging_directory / file_name).write_text(text + "\n", encoding="utf-8", errors="replace")
