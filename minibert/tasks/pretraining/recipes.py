"""The recipes of pretraining. Each selects the initial weights and the defaults, and none changes the architecture."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from ...inference.model_adapter import ModelConfig
from ...migrations import PretrainingRules
from ...options import PretrainOptions, TrainingOptions
from ...training.hyperparameters import (
    Hyperparameters,
    get_continued_pretraining_defaults,
    get_fast_recipe_defaults,
    get_original_recipe_defaults,
)
from .batches import MaskedBatches
from .initialization import initialize_from_text
from .masking import STANDARD_MASK_RATE

DEFAULT_RECIPE = "fast"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    get_hyperparameters: Callable[[ModelConfig, np.ndarray], Hyperparameters]  # from the lengths of the passages
    mask_rate: float = STANDARD_MASK_RATE
    dropout: float | None = None  # None keeps the rates of the config
    initialize_weights: Callable[[nn.Module, MaskedBatches], None] | None = None  # changes BERT's random weights

    def complete_options(self, options: TrainingOptions) -> TrainingOptions:
        """Return `options` with the recipe's dropout, unless the caller has set one."""
        return replace(options, dropout=self.dropout) if options.dropout is None else options


# By the value of the option `recipe`, which is None for a run that continues a checkpoint.
RECIPES: dict[str | None, Recipe] = {
    None: Recipe(get_hyperparameters=get_continued_pretraining_defaults),
    "original": Recipe(get_hyperparameters=get_original_recipe_defaults),
    "fast": Recipe(
        get_hyperparameters=get_fast_recipe_defaults,
        mask_rate=0.3,
        dropout=0.0,
        initialize_weights=initialize_from_text,
    ),
}


def resolve_recipe_options(options: PretrainOptions, rules: PretrainingRules) -> PretrainOptions:
    """Return `options` with `recipe` and `mask_rate` set. `rules` has the recipe of an interrupted run."""
    if not options.from_scratch:
        if names := [name for name in ("vocab_size", "shape", "recipe") if getattr(options, name)]:
            raise ValueError(f"`{names[0]}` applies only to new weights: also pass `from_scratch=True`")
        recipe = None
    else:
        recipe = options.recipe or rules.recipe or DEFAULT_RECIPE
        if rules.recipe not in (None, recipe):
            raise ValueError(f"cannot resume with `recipe='{recipe}'`: the run began with the {rules.recipe} recipe")
    return replace(options, recipe=recipe, mask_rate=options.mask_rate or RECIPES[recipe].mask_rate)
