"""What every task's class shares: loading, saving, and predicting for one input, for many, or for a stream."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import nn

from .. import loading
from ..data.batching import TokenizedTexts
from ..data.examples import read_table_inputs, split_texts_and_pairs
from ..data.streaming import MAX_CHUNK_ROWS, iterate_chunks
from ..data.tables.headers import ColumnRequest
from ..data.tables.reader import is_table
from ..data.tables.table import TableLike
from ..devices import select_device, select_precision, translate_memory_errors
from ..filesystem.files import JsonObject, write_files
from ..options import FileOptions, select_options
from ..pretrained import BertPreTrainedModel
from ..reports.run_report import RunReport
from ..tokenization import BertTokenizer
from ..validation import drop_none_values
from ..weights.families import get_max_tokens
from ..weights.model_directory import may_write_reports, stage_model_update
from ..weights.sentence_transformers import SentenceSettings, read_auxiliary_files, read_settings
from ..weights.source import CheckpointSource, PathLike
from .backend import Backend, InvalidInputError
from .head_checks import check_caller_head, check_loaded_head
from .metadata import TaskMetadata
from .model_adapter import ModelConfig, get_config
from .onnx_backend import OnnxBackend, OnnxModel
from .serialization import CUSTOM_MODEL_REMEDY, load_into_module, save_model
from .torch_backend import TorchBackend

log = logging.getLogger("minibert")

MAX_CHUNK_LOGITS = 2**22

Device = str | torch.device
Inputs = TableLike | Iterable[object]  # a table, a text, or an iterable of texts or of (first, second) tuples
Result = TypeVar("Result")


class TextChunk(NamedTuple):
    """Consecutive inputs that are predicted together."""

    tokens: TokenizedTexts
    texts: list[str]
    pairs: list[str] | None


class Predictor:
    """A model and its tokenizer."""

    model_class: ClassVar[type[BertPreTrainedModel]]
    metadata_class: ClassVar[type[TaskMetadata]] = TaskMetadata
    prediction_options: ClassVar[tuple[str, ...]] = ()  # the keywords of `_predict_chunk`
    sentence_class_name: ClassVar[str | None] = None  # the sentence-transformers class whose settings apply
    onnx_settings_name: ClassVar[str | None] = None  # the task's entry in an ONNX file, if it can run one
    takes_pairs: bool | None = False  # None accepts both
    sentence_settings = SentenceSettings()
    metadata: TaskMetadata

    _predict_chunk: Callable[..., Any]  # from a TextChunk and the prediction options to a list or array of results
    _has_warned_of_unknown_tokens = False
    _report: RunReport | None = None  # of `fit`
    _reported_weight_sums: list[float] | None = None  # identify the weights that the report describes

    def __init__(self, model: nn.Module, tokenizer: BertTokenizer, device: Device = "auto", precision: str = "auto"):
        """Wraps a model that the caller holds. Predictions follow every later change to it.

        Args:
            model: A built-in model for the task, or any module that returns logits.
            tokenizer: The model's tokenizer.
            device: "auto", "cpu", "cuda", "cuda:1" or "mps". The model is moved there.
            precision: "auto" (fp32), "fp32", "bf16" or "fp16".
        """
        if precision == "int8":
            raise ValueError(
                "precision='int8' is not supported with a model instance: "
                "call snapshot('int8') or load(path, precision='int8')"
            )
        device = select_device(device)
        with translate_memory_errors(device):
            self._backend: Backend = TorchBackend(model.to(device), select_precision(precision, device))
        self.tokenizer = tokenizer
        self.metrics: JsonObject = {}  # filled by `fit`
        self.auxiliary_files: dict[str, bytes] = {}
        self._read_config()

    def _read_config(self) -> None:
        """Sets the attributes that follow from the model's config."""
        config = self.config
        if len(self.tokenizer) > config.vocab_size:
            raise ValueError(f"the tokenizer has {len(self.tokenizer)} tokens, but the model {config.vocab_size}")
        self.metadata = self.metadata_class.from_dict(getattr(config, "minibert", {}))
        self.max_length = self.metadata.max_length or min(self.tokenizer.model_max_length, get_max_tokens(config))

    def set_metadata(self, metadata: TaskMetadata) -> None:
        """Also stores it in the model's config, which is saved with the weights."""
        self.metadata = metadata
        vars(self.config)["minibert"] = metadata.to_dict()

    @property
    def model(self) -> nn.Module:
        """The module. After this is read, predictions run the module itself, with all its changes and hooks."""
        return self._backend.disable_optimization()

    @model.setter
    def model(self, model: nn.Module) -> None:
        has_new_config = get_config(model) is not self.config  # not if it wraps the old model, as torch.compile does
        self._backend = TorchBackend(model, "fp32" if self.precision == "int8" else self.precision)
        if has_new_config:
            self._read_config()

    @property
    def config(self) -> ModelConfig:
        return get_config(self._backend.model)

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @property
    def precision(self) -> str:
        return self._backend.precision

    @property
    def column_request(self) -> ColumnRequest:
        """The columns to select from a table."""
        return ColumnRequest(labels=False, pair=self.takes_pairs)

    def snapshot(self, precision: str | None = None) -> Self:
        """Returns a predictor with an optimized copy of the current weights, in `precision` if that is given."""
        duplicate = copy.deepcopy(self)
        if precision == "int8":
            duplicate._backend.model.cpu()
        duplicate._backend.enable_optimization(select_precision(precision or self.precision, duplicate.device))
        return duplicate

    @classmethod
    def load(
        cls,
        name: PathLike | CheckpointSource,
        device: Device = "auto",
        precision: str = "auto",
        *,
        model_class: type[BertPreTrainedModel] | None = None,
        model: nn.Module | None = None,
        **options: object,
    ) -> Self:
        """Opens a checkpoint.

        Args:
            name: Anything that `from_pretrained` opens. A classifier, embedder, reranker or tagger may also be an
                ONNX file.
            device: "auto", "cpu", "cuda", "cuda:1" or "mps".
            precision: "auto" (fp32), "fp32", "bf16", "fp16" or "int8".
            model_class: Your subclass of BertPreTrainedModel, if it saved the checkpoint.
            model: A module of yours, into which the weights are loaded.
            **options: The keywords of `from_pretrained`.
        """
        source = CheckpointSource.open(name, options)
        return source.read_consistently(lambda: cls._load(source, device, precision, model_class, model, options))

    @classmethod
    def _load(
        cls,
        source: CheckpointSource,
        device: Device,
        precision: str,
        model_class: type[BertPreTrainedModel] | None,
        model: nn.Module | None,
        options: JsonObject,
    ) -> Self:
        if source.onnx_file and cls.onnx_settings_name:
            if unused := options | drop_none_values(model_class=model_class, model=model):
                raise ValueError(f"`{min(unused)}` does not apply to an ONNX file")
            if str(device) not in ("auto", "cpu"):
                raise ValueError("an ONNX file runs on the CPU: for another `device`, load the model's directory")
            return cls._wrap_onnx_model(OnnxModel(source.onnx_file, cls.onnx_settings_name), precision)
        if model is None:
            module = cls._load_model(source, model_class, options)
        elif options or model_class:
            raise TypeError(f"{min(options, default='model_class')} does not apply to a model that is already built")
        else:
            module = load_into_module(model, source)
        if isinstance(module, BertPreTrainedModel):
            is_custom = model_class is not None or model is not None
            if is_custom and (missing := loading.find_missing_custom_modules(source, module)):
                raise ValueError(f"{source.name} was saved with {', '.join(missing[:3])}: {CUSTOM_MODEL_REMEDY}")
            check_loaded_head(module, source)
        if precision == "int8" and device == "auto":
            device = "cpu"
        initial_precision = "fp32" if precision == "int8" and model is None else precision
        predictor = cls(module, BertTokenizer.from_pretrained(source), device, initial_precision)
        if model is None:
            predictor._backend.enable_optimization(select_precision(precision, predictor.device))
        predictor._read_sentence_settings(source)
        return predictor

    @classmethod
    def _wrap_onnx_model(cls, model: OnnxModel, precision: str) -> Self:
        predictor = cls(model, model.tokenizer, "cpu")
        predictor.sentence_settings = model.sentence_settings
        predictor._backend = OnnxBackend(model)
        predictor._backend.enable_optimization(model.precision if precision == "auto" else precision)
        return predictor

    @classmethod
    def _load_model(
        cls, source: CheckpointSource, model_class: type[BertPreTrainedModel] | None, options: JsonObject
    ) -> nn.Module:
        if model_class is None:
            return loading.load_model(cls.model_class, source, remedy=CUSTOM_MODEL_REMEDY, **options)
        if not hasattr(model_class, "from_pretrained"):
            raise TypeError("model_class is for subclasses of BertPreTrainedModel: build any other, and pass model=")
        return loading.load_model(model_class, source, **options)

    def _read_sentence_settings(self, source: CheckpointSource) -> None:
        """Applies the settings of a sentence-transformers directory."""
        if self.sentence_class_name is None:
            return
        settings = read_settings(source, self.sentence_class_name)
        self.sentence_settings = settings
        self.auxiliary_files = read_auxiliary_files(source)
        self.max_length = min(settings.max_length or self.max_length, get_max_tokens(self.config))
        if settings.lower_case and not self.tokenizer.do_lower_case:
            self.tokenizer.strip_accents = bool(self.tokenizer.strip_accents)
            self.tokenizer.do_lower_case = True

    def save(self, folder: PathLike, overwrite: bool = False) -> None:
        """Writes a directory that `load` opens. transformers opens it too, if the model is a built-in BERT.

        After `fit`, its reports are saved too, unless the weights have changed or the directory has other files of
        those names.

        Args:
            folder: The output directory.
            overwrite: Whether to replace a model that is already there.
        """
        if isinstance(self._backend.model, OnnxModel):
            raise ValueError("this model is an ONNX file, which cannot become a directory again: copy the file")
        with stage_model_update(folder, overwrite) as staging_directory:
            save_model(self._backend.model, staging_directory)
            self.tokenizer.save_pretrained(staging_directory)
            write_files(staging_directory, self.auxiliary_files)
            if self._report and self._reported_weight_sums == self._sum_weights() and may_write_reports(Path(folder)):
                self._report.write(staging_directory)

    def attach_report(self, report: RunReport) -> None:
        """`save` writes it for as long as the weights stay unchanged."""
        self._report = report
        self._reported_weight_sums = self._sum_weights()

    def _sum_weights(self) -> list[float]:
        return torch.stack([weight.detach().float().sum() for weight in self._backend.model.parameters()]).tolist()

    def predict(self, texts: Inputs, **options: object) -> Any:
        """Returns a result for each input, in order. One string gives one result.

        Args:
            texts: A text, an iterable of texts or of (first, second) tuples, or a table.
            **options: The task's own options, and for a table `text_column` and `pair_column`.
        """
        results = concatenate_results(self._predict_in_chunks(texts, options))
        return results[0] if isinstance(texts, str) else results

    def stream(self, texts: Inputs, **options: object) -> Iterator[Any]:
        """Yields the results of `predict` for an iterable of any length, in bounded memory."""
        return chain.from_iterable(self._predict_in_chunks(texts, options))

    def _predict_in_chunks(self, inputs: Inputs, options: dict[str, object]) -> Iterator[Any]:
        task_options = {name: options.pop(name) for name in self.prediction_options if name in options}
        return self.map_chunks(partial(self._predict_chunk, **task_options), inputs, options)

    def map_chunks(
        self, function: Callable[[TextChunk], Result], inputs: Inputs, columns: dict[str, object] | None = None
    ) -> Iterator[Result]:
        """Tokenizes the inputs in chunks, and calls `function` on each. No inputs give one empty chunk."""
        model = self._backend.model
        if isinstance(model, BertPreTrainedModel) and model.new_parameters:
            check_caller_head(model)
        max_rows = min(MAX_CHUNK_ROWS, MAX_CHUNK_LOGITS // len(self.config.id2label))
        chunks = iterate_chunks(self._iterate_rows(inputs, columns or {}), _count_characters, max_rows)
        first_row = 0
        for rows in chain([next(chunks, [])], chunks):
            texts, pairs = split_texts_and_pairs(rows, first_row)
            try:
                yield function(TextChunk(self.tokenize(texts, pairs), texts, pairs))
            except InvalidInputError as error:
                raise type(error)(first_row + error.row, error.cause) from None
            first_row += len(rows)

    def _iterate_rows(self, inputs: Any, columns: dict[str, object]) -> Iterable[object]:
        if columns and (unknown := columns.keys() - {field.name for field in fields(FileOptions)}):
            raise TypeError(f"`{min(unknown)}` is not a prediction option")
        if is_table(inputs):
            return read_table_inputs(inputs, select_options(FileOptions, columns), self.column_request)[0]
        if columns:
            raise TypeError(f"`{min(columns)}` applies to a table only")
        if isinstance(inputs, str):
            return [inputs]
        if isinstance(inputs, dict) or hasattr(inputs, "ndim"):
            texts, pairs = split_texts_and_pairs(inputs)
            return zip(texts, pairs, strict=True) if pairs else texts
        return inputs

    def tokenize(self, texts: list[str], pairs: list[str] | None) -> TokenizedTexts:
        if texts and self.takes_pairs not in (None, bool(pairs)):
            expected = "single texts: pass only the texts' column" if pairs else "pairs of texts, as (first, second)"
            raise ValueError(f"this model takes {expected}")
        if prompt := self.sentence_settings.prompt:
            texts = [prompt + text for text in texts]
        tokens = TokenizedTexts.from_texts(self.tokenizer, texts, pairs)
        unknown_count = np.count_nonzero(tokens.ids == self.tokenizer.unk_token_id)
        if unknown_count >= 5 and unknown_count > len(tokens.ids) / 3 and not self._has_warned_of_unknown_tokens:
            percentage = 100 * unknown_count / (len(tokens.ids) - 1)
            log.warning("%.0f%% of the tokens are [UNK]: is the model for this language?", percentage)
            self._has_warned_of_unknown_tokens = True
        return tokens


def _count_characters(row: object) -> int:
    return len(row) if isinstance(row, str) else len(str(row))


def concatenate_results(chunks: Iterable[Any]) -> Any:
    """Joins lists into a list, and arrays into an array."""
    chunks = list(chunks)
    if len(chunks) == 1:
        return chunks[0]
    return np.concatenate(chunks) if isinstance(chunks[0], np.ndarray) else list(chain.from_iterable(chunks))
