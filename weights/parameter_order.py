"""The parameter order for transformers' Trainer, whose checkpoints identify optimizer state only by index.

The order differs between families, between transformers 4 and 5, and from minibert's. Trainer gets the order of
the installed transformers, or that of the checkpoint which it resumes. All other code gets the order of registration,
on which minibert's training states and users' optimizer states depend.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, nn

from .families import get_family

Order = tuple[str, ...]  # name prefixes, as in Family.parameter_orders; empty for the order of registration
NamedParameter = tuple[str, nn.Parameter]


def is_trainer_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs code of transformers' Trainer."""
    return frame.f_globals.get("__name__") == "transformers.trainer"


def _get_installed_order(model: nn.Module) -> Order:
    major_version = int(sys.modules["transformers"].__version__.partition(".")[0])
    return get_family(model.config).parameter_orders.get(min(major_version, 5), ())


def _rank_parameters(model: nn.Module, order: Order) -> dict[Tensor, int]:
    """Return the index of each parameter under `order`. A tied parameter is ranked by the first of its names."""

    def get_prefix_index(item: NamedParameter) -> int:
        return next((index for index, prefix in enumerate(order) if item[0].startswith(prefix)), len(order))

    parameters = model.named_parameters("bert" if model.base_model is model else "", remove_duplicate=False)
    ranks: dict[Tensor, int] = {}
    for _, parameter in sorted(parameters, key=get_prefix_index):
        ranks.setdefault(parameter, len(ranks))
    return ranks


def sort_for_trainer(
    model: nn.Module, parameters: Iterable[NamedParameter], order: Order | None
) -> Iterator[NamedParameter]:
    """Sort the `parameters` of `model` by `order`. None selects the order of the installed transformers."""
    ranks = _rank_parameters(model, _get_installed_order(model) if order is None else order)
    return iter(sorted(parameters, key=lambda item: ranks[item[1]]))


def match_checkpoint_order(model: nn.Module, trainer_frame: FrameType) -> Order | None:
    """Return the order of the checkpoint that Trainer loads in `trainer_frame`, or None if it resumes none.

    The candidate orders give different sequences of shapes, so the saved state identifies its order. An optimizer that
    Trainer already has is sorted in place.
    """
    checkpoint = trainer_frame.f_locals.get("resume_from_checkpoint")
    family_orders = get_family(model.config).parameter_orders.values()
    if not family_orders or not checkpoint or not Path(checkpoint, "optimizer.pt").is_file():
        return None
    saved_groups = _read_state_shapes(Path(checkpoint, "optimizer.pt"))
    trainer = trainer_frame.f_locals["self"]
    if trainer.optimizer is None:
        decay_names = set(trainer.get_decay_parameter_names(model))
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups = [
            [trainable[name] for name in trainable if (name in decay_names) == decays] for decays in (True, False)
        ]
    else:
        groups = [group["params"] for group in trainer.optimizer.param_groups]
        if _has_shapes(groups, saved_groups):
            return None
    for order in (_get_installed_order(model), *family_orders, ()):
        ranks = _rank_parameters(model, order)
        sorted_groups = [sorted(group, key=lambda parameter: ranks.get(parameter, len(ranks))) for group in groups]
        if _has_shapes(sorted_groups, saved_groups):
            for group, sorted_group in zip(groups, sorted_groups, strict=True):
                group[:] = sorted_group
            return order
    return None  # a subclass of Trainer groups the parameters in its own way


def _read_state_shapes(path: Path) -> list[list[dict[str, torch.Size]]]:
    """Return the shape of each state tensor, for each parameter of each group."""
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    shapes = {
        index: {name: value.shape for name, value in state.items() if isinstance(value, Tensor) and value.dim()}
        for index, state in saved["state"].items()
    }
    return [[shapes.get(index, {}) for index in group["params"]] for group in saved["param_groups"]]


def _has_shapes(groups: list[list[nn.Parameter]], saved_groups: list[list[dict[str, torch.Size]]]) -> bool:
    if list(map(len, groups)) != list(map(len, saved_groups)):
        return False
    return all(
        _is_state_of(parameter, shapes)
        for group, saved_group in zip(groups, saved_groups, strict=True)
        for parameter, shapes in zip(group, saved_group, strict=True)
    )


def _is_state_of(parameter: nn.Parameter, shapes: dict[str, torch.Size]) -> bool:
    if "exp_avg_sq_row" in shapes:  # Adafactor stores the factors of a matrix
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"] == parameter.shape
    return not shapes or parameter.shape in shapes.values()
