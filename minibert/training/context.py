"""The resources of one call of `fit`: options, device, processes, output directory and logger."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..devices import select_device, select_precision, select_training_precision
from ..filesystem.files import JsonObject
from ..migrations import LegacyRules
from ..options import TrainingOptions, check_option_names, select_options
from ..weights.source import HUB_OPTIONS, CheckpointSource, PathLike
from .checkpointing import RunDirectory
from .distributed import DistributedContext, is_launched_by_torchrun
from .run_logger import Callback, RunLogger

CHECKPOINT_OPTIONS = (*HUB_OPTIONS, "hidden_act")


@dataclass(frozen=True)
class TrainingContext:
    options: TrainingOptions  # as the caller gave them
    explicit_options: frozenset[str]  # the names of the keywords that the caller gave
    checkpoint_options: Mapping[str, object]  # for opening the starting checkpoint
    device: torch.device
    distributed: DistributedContext
    directory: RunDirectory
    logger: RunLogger
    cleanup: ExitStack  # closes at the end of `fit`, before the directory is unlocked

    @property
    def prediction_precision(self) -> str:
        """It applies to dev scores too."""
        return select_precision(self.options.precision, self.device)

    @property
    def legacy_rules(self) -> LegacyRules | None:
        return self.directory.legacy_rules

    @property
    def config_overrides(self) -> JsonObject:
        return {name: value for name, value in self.checkpoint_options.items() if name not in HUB_OPTIONS}

    def open_source(self, name: PathLike | CheckpointSource) -> CheckpointSource:
        return CheckpointSource.open(name, dict(self.checkpoint_options))

    def check_checkpoint_options(self, applicable: Collection[str] = ()) -> None:
        """For a run that opens no BERT checkpoint."""
        if names := [name for name in self.checkpoint_options if name not in applicable]:
            raise ValueError(f"`{names[0]}` does not apply here: it is for opening a BERT checkpoint")


@contextmanager
def open_training_context(
    output_directory: PathLike | None,
    keywords: Mapping[str, object],
    callbacks: Sequence[Callback] = (),
    task_option_classes: Sequence[type] = (),
) -> Iterator[TrainingContext]:
    """`keywords` may hold the fields of TrainingOptions and of the `task_option_classes`, and checkpoint options."""
    check_option_names(keywords.keys() - CHECKPOINT_OPTIONS, [TrainingOptions, *task_option_classes])
    options = select_options(TrainingOptions, keywords)
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise TypeError("callbacks must be a list of functions, each of which takes an entry of the log")
    device = select_device(options.device)
    if device.type == "mps" and is_launched_by_torchrun():  # processes cannot share gradients there
        device = torch.device("cpu")
    select_training_precision(options.precision, device)  # raises early if the device lacks that precision

    with ExitStack() as cleanup:
        distributed = DistributedContext(device, options.distributed)
        cleanup.callback(distributed.close)
        path = None if output_directory is None else Path(output_directory)
        directory = RunDirectory(path, options, distributed, cleanup)
        is_rank_zero = distributed.rank == 0
        logger = RunLogger(
            directory.writable_directory, callbacks if is_rank_zero else (), is_rank_zero and not options.quiet
        )
        yield TrainingContext(
            options=options,
            explicit_options=frozenset(name for name, value in keywords.items() if value is not None),
            checkpoint_options={name: keywords[name] for name in CHECKPOINT_OPTIONS if name in keywords},
            device=device,
            distributed=distributed,
            directory=directory,
            logger=logger,
            cleanup=cleanup,
        )
