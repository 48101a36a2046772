"""The model and the tokenizer that a run starts from."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from .. import loading
from ..acceleration.layers import initialize_weights, select_features
from ..config import BertConfig
from ..data.batching import TokenizedTexts
from ..filesystem.files import JsonObject
from ..inference.model_adapter import compute_logits, get_config
from ..inference.serialization import unshare_config
from ..inference.torch_backend import TorchBackend
from ..pretrained import BertPreTrainedModel
from ..tokenization import BasicTokenizer, BertTokenizer
from ..tokenization.serialization import has_capitals
from ..weights.families import get_max_tokens
from ..weights.source import CheckpointSource, PathLike
from .context import TrainingContext
from .hyperparameters import ENGLISH, select_default_model
from .process_state import use_seed

StartingModel = PathLike | CheckpointSource | nn.Module | None  # None selects a checkpoint by the text's language
Model = TypeVar("Model", bound=nn.Module, covariant=True)
BertClass = TypeVar("BertClass", bound=BertPreTrainedModel)


@dataclass(frozen=True)
class ModelSetup(Generic[Model]):
    model: Model
    tokenizer: BertTokenizer
    source_name: str = ""  # the hub name or path of the checkpoint
    name_prefix: str = ""  # describes a model that is not that checkpoint itself
    checksum: int = 0  # of the starting weights, if they come from files
    is_caller_owned: bool = False

    @property
    def name(self) -> str:
        return f"{self.name_prefix} {self.source_name}".strip()

    @property
    def display_name(self) -> str:
        """The name for notes and reports, which are saved with the model and so must hold no absolute path."""
        return f"{self.name_prefix} {hide_directories(self.source_name)}".strip()


def hide_directories(name: str) -> str:
    """Shortens an absolute path to its last component."""
    return Path(name).name if Path(name).is_absolute() else name


def set_up_model(
    context: TrainingContext,
    model_class: type[BertPreTrainedModel],
    model: StartingModel,
    tokenizer: BertTokenizer | None,
    texts: Sequence[str],
    labels: Sequence[str] = (),
    *,
    problem_type: str | None = None,
    english_model: str = ENGLISH,
    keeps_head: bool = True,
) -> ModelSetup[nn.Module]:
    """Takes the caller's module, or loads a checkpoint as `model_class`. `texts` select the default checkpoint."""
    if tokenizer is not None and not isinstance(tokenizer, BertTokenizer):
        raise TypeError(f"tokenizer must be minibert's BertTokenizer, not a {type(tokenizer).__module__} one")
    overrides: dict[str, object] = {"id2label": dict(enumerate(labels))} if labels else {}
    if problem_type:
        overrides["problem_type"] = problem_type
    if isinstance(model, nn.Module):
        return _adopt_module(context, model, tokenizer, labels, overrides)
    source = context.open_source(model or select_default_model(texts, context.logger.log_note, english_model))
    return source.read_consistently(
        lambda: load_checkpoint(context, model_class, source, tokenizer, overrides, keeps_head)
    )


def _adopt_module(
    context: TrainingContext,
    model: nn.Module,
    tokenizer: BertTokenizer | None,
    labels: Sequence[str],
    overrides: Mapping[str, object],
) -> ModelSetup[nn.Module]:
    context.check_checkpoint_options(applicable=["token"])
    source_name = getattr(_find_loaded_module(model), "name_or_path", "")
    if tokenizer is None:
        if (source := reopen_source(context, model)) is None:
            raise TypeError("the module did not come from a checkpoint, so pass its tokenizer as tokenizer=")
        tokenizer = load_tokenizer(context, source)
    if labels:
        if (logit_count := _count_logits(model, tokenizer)) != len(labels):
            raise ValueError(f"the model gives {logit_count} logits, but there are {len(labels)} classes")
        _reorder_head(model, list(get_config(model).id2label.values()), list(labels))
    vars(unshare_config(model)).update(overrides)
    return ModelSetup(model, tokenizer, source_name, type(model).__name__, is_caller_owned=True)


def _find_loaded_module(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if getattr(module, "name_or_path", "")), None)


def reopen_source(context: TrainingContext, model: nn.Module) -> CheckpointSource | None:
    """Returns the checkpoint from which `model` or its encoder was loaded, if there is one."""
    if (loaded_module := _find_loaded_module(model)) is None:
        return None
    hub_options = getattr(loaded_module, "hub_options", {}) | {"token": context.checkpoint_options.get("token")}
    return CheckpointSource(str(loaded_module.name_or_path), **hub_options)


def load_checkpoint(
    context: TrainingContext,
    model_class: type[BertClass],
    source: CheckpointSource,
    tokenizer: BertTokenizer | None = None,
    overrides: Mapping[str, object] | None = None,
    keeps_head: bool = True,
) -> ModelSetup[BertClass]:
    """With `keeps_head`, a head for the same labels is retained. Any other head is replaced."""
    tokenizer = tokenizer or load_tokenizer(context, source)
    saved_config = BertConfig.from_pretrained(source)
    saved_labels = list(saved_config.id2label.values())
    options: JsonObject = {**(overrides or {}), **_read_resumed_activation(context), **context.config_overrides}
    with use_seed(context.options.seed):
        model = loading.load_model(model_class, source, ignore_mismatched_sizes=True, **options)
        new_modules = model.find_untrained_modules()
        labels = list(model.config.id2label.values())
        has_loaded_head = "id2label" in options and "classifier" not in new_modules
        if has_loaded_head and not (keeps_head and _reorder_head(model, saved_labels, labels)):
            initialize_weights(model.classifier, saved_config.initializer_range)
            new_modules.append("classifier")

    loaded = (tensor for name, tensor in get_saved_tensors(model).items() if name.rpartition(".")[0] not in new_modules)
    checksum = compute_checksum(context, [source.read_config(), model.config.hidden_act, *loaded])
    setup = ModelSetup(model, tokenizer, source.name, checksum=checksum)
    if "classifier" in new_modules and "Classification" in str(getattr(saved_config, "architectures", "")):
        context.logger.log_note(f"Replacing the head of {setup.display_name}, and its {len(saved_labels)} classes.")
        if len(saved_labels) == 1 and len(labels) == 2:
            context.logger.log_note("To keep a reranker's head, use minibert train --task reranking (PairScorer.fit).")
    elif new_modules:
        context.logger.log_note(f"Starting from {setup.display_name}, with a new {' and '.join(new_modules)}.")
    return setup


def _read_resumed_activation(context: TrainingContext) -> dict[str, object]:
    """A resumed run keeps the GELU that it began with, even if the checkpoint's default has changed."""
    config = context.directory.resumed_config
    return {"hidden_act": config["hidden_act"]} if "hidden_act" in config else {}


def load_tokenizer(context: TrainingContext, source: CheckpointSource) -> BertTokenizer:
    """Enables lower-casing for a WordPiece vocabulary that has no capitals."""
    tokenizer = BertTokenizer.from_pretrained(source)
    if not (tokenizer.do_lower_case or tokenizer.foreign) and not has_capitals(tokenizer.vocab):
        if tokenizer.strip_accents is None and _has_accents(list(tokenizer.vocab)):
            tokenizer.strip_accents = False
        tokenizer.do_lower_case = True
        context.logger.log_note(
            "Lower-casing the text, though the checkpoint does not: its vocabulary has no capitals."
        )
    return tokenizer


def _has_accents(tokens: list[str]) -> bool:
    """Whether the vocabulary was made without stripping accents, which also decomposes Hangul."""
    strip_accents = BasicTokenizer(False, strip_accents=True).normalize
    keep_accents = BasicTokenizer(False).normalize
    return sum(strip_accents(token) != keep_accents(token) for token in tokens) > len(tokens) / 1000


def compute_checksum(context: TrainingContext, parts: Iterable[object]) -> int:
    """A resumed run reloads the weights that it never trains, so they must be unchanged. 0 if it cannot resume."""
    return compute_crc32(parts) if context.directory.working_directory else 0


def compute_crc32(parts: Iterable[object]) -> int:
    """Covers the bytes of each tensor in `parts`, and the repr of any other object."""
    checksum = 0
    for part in parts:
        if isinstance(part, Tensor):
            checksum = zlib.crc32(part.cpu().flatten().view(torch.uint8).numpy().data, checksum)
        else:
            checksum = zlib.crc32(ascii(part).encode(), checksum)
    return checksum


def get_saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict with a few-shot classifier's pooling layer in its position, for a checksum."""
    tensors = model.state_dict()
    if not isinstance(model, BertPreTrainedModel) or not (pooling_layer := model._create_pooling_layer()):
        return tensors
    encoder_names = [name for name in tensors if name.startswith(("bert.embeddings.", "bert.encoder."))]
    return {name: tensors[name] for name in encoder_names} | pooling_layer | tensors


def _count_logits(model: nn.Module, tokenizer: BertTokenizer) -> int:
    sequences = TokenizedTexts.from_texts(tokenizer, ["a " * 14]).create_sequences(
        tokenizer, get_max_tokens(get_config(model))
    )
    _, logits = next(TorchBackend(model, "fp32").run_batches(sequences, compute_logits))
    return logits.shape[-1]


def _reorder_head(model: nn.Module, saved_labels: list[str], labels: list[str]) -> bool:
    """Returns whether the head is for these labels. If so, it puts its outputs in their order."""
    if sorted(labels) != sorted(saved_labels):
        return False
    if labels != saved_labels:
        head = getattr(model, "classifier", None)
        if not isinstance(head, nn.Linear) or head.out_features != len(labels):
            raise ValueError(f"the model's config.id2label must list the classes in this order: {labels}")
        select_features(head, outputs=[saved_labels.index(label) for label in labels])
    return True
