"""The steps that every task's `fit` shares once it has a model: create the predictor, train, and save the result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, TypeVar

import numpy as np
from torch import nn

from ..acceleration.eligibility import is_unmodified
from ..data.batching import TokenizedTexts
from ..devices import get_token_budget, select_training_precision, translate_memory_errors
from ..filesystem.files import JsonObject
from ..heads import BertForSequenceClassification
from ..inference.metadata import TaskMetadata
from ..inference.model_adapter import get_config
from ..inference.predictor import Predictor
from ..inference.serialization import mark_as_trained
from ..modules import BertModel
from ..options import TrainingOptions
from ..reports.run_report import RunReport
from ..tokenization import BertTokenizer
from ..weights.families import get_max_tokens
from .checkpointing import State, compute_run_fingerprint
from .context import TrainingContext
from .hyperparameters import Hyperparameters, complete_options, describe_options
from .model_setup import ModelSetup
from .trainer import Objective, Trainer, TrainingResult

PredictorType = TypeVar("PredictorType", bound=Predictor)

if TYPE_CHECKING:
    from builtins import classmethod as class_only_method
else:

    class class_only_method(classmethod):
        """A classmethod that raises on an instance: `predictor.fit(...)` would leave that predictor untrained."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            def raise_error(*_: object, **__: object) -> NoReturn:
                call = f"{type(instance).__name__}.fit(..., model=old.model, tokenizer=old.tokenizer)"
                raise TypeError(f"fit makes a new predictor, and would leave this one as it is. Write new = {call}")

            return super().__get__(instance, owner) if instance is None else raise_error


def resolve_max_length(options: TrainingOptions, model: nn.Module, default: int = 512) -> int:
    limit = get_max_tokens(get_config(model))
    if options.max_length is not None and options.max_length > limit:
        raise ValueError(f"`max_length` is {options.max_length}, but the model's limit is {limit}")
    return options.max_length or min(default, limit)


def resolve_metric(options: TrainingOptions, default: str, valid_names: Sequence[str]) -> str:
    name = options.metric or default
    if name not in valid_names:
        raise ValueError(f"for this task, `metric` must be one of {', '.join(valid_names)}, not {name!r}")
    return name


def freeze_modules(context: TrainingContext, *modules: nn.Module) -> None:
    """Until the end of `fit`."""
    for parameter in nn.ModuleList(modules).parameters():
        if parameter.requires_grad:
            parameter.requires_grad_(False)
            context.cleanup.callback(parameter.requires_grad_, True)


def apply_dropout_option(context: TrainingContext, model: nn.Module) -> None:
    """Until the end of `fit`."""
    for module in model.modules():
        if isinstance(module, nn.Dropout) and context.options.dropout is not None:
            context.cleanup.callback(setattr, module, "p", module.p)
            module.p = context.options.dropout


def create_predictor(
    context: TrainingContext, predictor_class: type[PredictorType], setup: ModelSetup[nn.Module], metadata: TaskMetadata
) -> PredictorType:
    """Applies the options that concern the model, and wraps it for evaluation and saving."""
    model = setup.model
    apply_dropout_option(context, model)
    if (frozen_count := context.options.freeze_layers) is not None:
        encoders = _find_encoders(model)
        layers = list(encoders[0].get_submodule("encoder.layer").children()) if encoders else []
        if not encoders or frozen_count > len(layers):
            raise ValueError(f"`freeze_layers` is {frozen_count}, but there are {len(layers)} BERT layers")
        freeze_modules(context, encoders[0].get_submodule("embeddings"), *layers[:frozen_count])
    vars(get_config(model))["minibert"] = metadata.to_dict()
    mark_as_trained(model)
    return predictor_class(model, setup.tokenizer, context.device, context.prediction_precision)


def train_model(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    predictor: Predictor,
    objective: Objective,
    options: TrainingOptions,
    defaults: Hyperparameters,
    *,
    fingerprint_data: Iterable[object] = (),
    fingerprint_options: Mapping[str, object] | None = None,
    extra_state: State | None = None,
) -> TrainingResult:
    """Trains `setup.model`, and leaves it with the weights that did best on dev.

    Args:
        options: The caller's options, with `max_length` and `metric` resolved. `defaults` completes them.
        fingerprint_data: Together with `fingerprint_options`, what must be unchanged for the run to resume.
        extra_state: Saved with every training state.
    """
    model = setup.model
    hidden_size = predictor.config.hidden_size
    dev_options = sorted(context.explicit_options & {"patience", "metric"})
    if dev_options and objective.evaluate is None and not context.directory.is_resumed:
        raise ValueError(f"`{dev_options[0]}` needs dev data")
    precision = select_training_precision(options.precision, context.device, hidden_size if is_unmodified(model) else 0)
    options = complete_options(options, objective.row_count, objective.dev_row_count, defaults)
    description = describe_options(options, objective.row_count)
    context.logger.log_note(f"Training on {context.device} in {precision}: {description}.")
    if objective.evaluate:
        context.logger.log_note(f"The checkpoint with the best dev {options.metric} is saved.")

    fingerprint = {}
    if context.directory.working_directory:
        task_options = {**(fingerprint_options or {}), "model": setup.name, "starting checkpoint": setup.checksum}
        fingerprint = compute_run_fingerprint(options, fingerprint_data, task_options)
    used_ids = None
    if objective.tokens and not setup.is_caller_owned and is_unmodified(model.get_input_embeddings()):  # type: ignore[operator]
        used_ids = find_used_ids(objective.tokens, setup.tokenizer)
    head = _find_head_parameters(model) if objective.head_parameters is None else objective.head_parameters
    with translate_memory_errors(context.device):
        step = objective.step_class(
            model,
            objective.compute_loss,
            options,
            2 * get_token_budget(hidden_size, context.device) if objective.is_splittable else 2**40,
            precision,
            used_ids,
            head,
            context.distributed,
            is_private=not setup.is_caller_owned,
            is_replayable=objective.is_replayable,
        )
        trainer = Trainer(context, step, objective, options, predictor.save)
        return trainer.train({"identity": fingerprint, **(extra_state or {})})


def finish_run(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    predictor: Predictor,
    result: TrainingResult,
    scores: JsonObject,
    error_rows: Sequence[Sequence[object]] | None = None,
) -> None:
    """Sets `predictor.metrics`, and writes the final model with its reports."""
    training = {"model": setup.display_name, "task": predictor.metadata.task, **result.summary}
    predictor.metrics = scores | {"training": training | {"notes": context.logger.notes}}
    report = RunReport(predictor.metrics, result.history, error_rows)
    context.directory.commit_result(predictor.save, report)
    predictor.attach_report(report)
    if not setup.is_caller_owned:  # its weights are final
        predictor._backend.enable_optimization(predictor.precision)


def resolve_options(context: TrainingContext, predictor: Predictor, metric: str) -> TrainingOptions:
    return replace(context.options, max_length=predictor.max_length, metric=metric)


def find_used_ids(tokens: TokenizedTexts, tokenizer: BertTokenizer) -> np.ndarray:
    is_used = np.zeros(len(tokenizer), bool)
    is_used[tokens.ids] = True
    is_used[tokenizer.all_special_ids] = True
    return np.flatnonzero(is_used)


def _find_encoders(model: nn.Module) -> list[nn.Module]:
    """transformers' BertModel counts too, since it has the same submodules."""
    return [each for each in model.modules() if isinstance(each, BertModel) or type(each).__name__ == "BertModel"]


def _find_head_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Returns those that learn at `head_lr`: all outside BERT and its pooler, or without a BERT, the output layer's."""
    encoders = nn.ModuleList(_find_encoders(model))
    if not encoders:
        return {parameter for name, parameter in model.named_parameters() if name.startswith("classifier.")}
    if isinstance(model, BertForSequenceClassification):
        encoders.append(model._pooler)
    return {*model.parameters()} - {*encoders.parameters()}
