"""Expands the shared keywords, the runs, the grid and the seeds of an experiment into the keywords of each run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ..filesystem.files import JsonObject
from ..options import (
    ARCHITECTURES,
    BaselineOptions,
    ClassifierOptions,
    TrainingOptions,
    check_option_names,
    select_options,
)
from ..tasks.classification.baseline_setup import get_baseline_config, get_inapplicable_options
from ..training.context import CHECKPOINT_OPTIONS

OPTIONS_CLASSES = (TrainingOptions, ClassifierOptions, BaselineOptions)
# A baseline model does not have these options.
_BERT_OPTIONS = {"freeze_layers", "hidden_act", "few_rows", "new_head"}
# A baseline model has these, but gets them only from its own entry of `runs`.
_CHECKPOINT_NAME_OPTIONS = {"model", "revision"}
# BERT's learning rates are about 100 times lower than those of a baseline model.
_LEARNING_RATE_OPTIONS = {"lr", "head_lr"}
_EXPERIMENT_OPTIONS = {"task", "dev_share", "metric", "resume", "overwrite", "quiet"}

Grid = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Setting:
    """One row of the table: the keywords of `Classifier.fit` that all its seeds share."""

    name: str
    keywords: JsonObject

    @property
    def directory_name(self) -> str:
        return re.sub(r"[^\w.=-]+", "_", self.name).strip("._") or "bert"


def list_seeds(seeds: int | Sequence[int], first_seed: int) -> list[int]:
    """Return `seeds` as a list. A count becomes consecutive seeds from `first_seed`."""
    seed_list = list(range(first_seed, first_seed + seeds) if isinstance(seeds, int) else seeds)
    if not seed_list:
        raise ValueError(f"`seeds` must be at least 1, not {seeds}")
    if len(set(seed_list)) < len(seed_list):
        raise ValueError(f"the seeds must all be different, but they are {seed_list}")
    return [TrainingOptions(seed=seed).seed for seed in seed_list]


def list_settings(shared: JsonObject, runs: Sequence[Mapping[str, object]], grid: Grid) -> list[Setting]:
    """Combine each of `runs` with each combination of the values in `grid`. Raise for an invalid or unused keyword.

    A run's own keywords override those of `grid`, which override the `shared` ones.
    """
    _check_names(shared, runs, grid)
    if not runs and not grid and "arch" not in shared:
        grid = {"arch": ARCHITECTURES}
    grid_points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    combinations = [(run, shared | point) for run, point in product(runs or [{}], grid_points)]
    architectures = [str(run.get("arch", common.get("arch", "bert"))) for run, common in combinations]

    settings: dict[str, Setting] = {}
    unused_names = set(shared).union(grid, *runs) - {"arch"}
    for (run, common), arch in zip(combinations, architectures, strict=True):
        excluded_names = _get_excluded_options(arch, has_bert="bert" in architectures)
        if "arch" in run or "arch" not in grid:  # the run is for one architecture, so all its keywords apply
            excluded_names -= run.keys()
        keywords = {name: value for name, value in {**common, **run}.items() if name not in excluded_names}
        keywords["arch"] = arch
        unused_names -= keywords.keys()
        _check_keywords(keywords)
        setting = Setting(_create_name(keywords, [*run, *grid]), keywords)
        if settings.setdefault(setting.directory_name.casefold(), setting).keywords != keywords:
            raise ValueError(f"two different settings would have the directory {setting.directory_name}")
    if unused_names:
        raise ValueError(f"`{min(unused_names)}` applies to none of the architectures in this comparison")
    return list(settings.values())


def _check_names(shared: JsonObject, runs: Sequence[Mapping[str, object]], grid: Grid) -> None:
    if not all(isinstance(run, Mapping) for run in runs):
        raise TypeError("`runs` must be a list of dictionaries, such as [{'lr': 5e-5}, {'arch': 'textcnn'}]")
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise TypeError(f"`grid` must have a list of values for {name!r}, not {values!r}")
    varied_names = set(grid).union(*runs)
    if "seed" in varied_names:
        raise ValueError("a seed is not a setting: use `seeds` to repeat every setting")
    if fixed_names := varied_names & _EXPERIMENT_OPTIONS:
        raise ValueError(f"`{min(fixed_names)}` must be the same for all runs, so it cannot be in a run or the grid")
    names = {*shared, *varied_names}
    if "distributed" in names:
        raise ValueError("`distributed` does not apply to a comparison: each run trains in one process")
    check_option_names(names - {"model", "task", *CHECKPOINT_OPTIONS}, OPTIONS_CLASSES)


def _get_excluded_options(arch: str, has_bert: bool) -> set[str]:
    """Return the options that `arch` does not inherit from the shared keywords and the grid."""
    names = get_inapplicable_options(arch)
    if arch != "bert":
        names |= _BERT_OPTIONS | _CHECKPOINT_NAME_OPTIONS
    if arch != "bert" and has_bert:
        names |= _LEARNING_RATE_OPTIONS
    return names


def _check_keywords(keywords: JsonObject) -> None:
    """Raise now for a value that would fail only when its run starts, perhaps hours later."""
    select_options(TrainingOptions, keywords)
    arch = select_options(ClassifierOptions, keywords).arch
    inapplicable_names = get_inapplicable_options(arch) | (set() if arch == "bert" else _BERT_OPTIONS)
    if names := inapplicable_names & keywords.keys():
        raise ValueError(f"`{min(names)}` does not apply to {arch}")
    get_baseline_config(arch, select_options(BaselineOptions, keywords))


def _create_name(keywords: JsonObject, varied_names: Sequence[str]) -> str:
    """Join the checkpoint of a BERT, or else the architecture, with the values of `varied_names`."""
    title_name = "model" if keywords["arch"] == "bert" and "model" in keywords else "arch"
    names = [name for name in dict.fromkeys(varied_names) if name in keywords and name not in ("arch", title_name)]
    return " ".join([str(keywords[title_name]), *(f"{name}={keywords[name]}" for name in names)])
