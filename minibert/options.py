"""Every setting that Python takes as a keyword and the command line as a flag. None selects an automatic value.

An error message names a setting in backquotes, as `max_length` or `task='regression'`. The command line shows a flag.
"""

import math
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar, get_args

Options = TypeVar("Options", bound="_ValidatedOptions")
Column = str | int | Sequence[str | int]  # a name, a number from 1, or several of these

BASELINE_ARCHITECTURES = ("lstm-attention", "gru-attention", "textcnn")
ARCHITECTURES = ("bert", *BASELINE_ARCHITECTURES)
LONG_TEXTS = ("head", "head-tail", "windows")
INPUT_FORMATS = ("csv", "tsv", "jsonl", "excel", "parquet", "fasttext", "lines")
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
FILE_FORMATS = ("csv", "tsv", "xlsx", "parquet", "jsonl")  # of an output table, which are also its suffixes


def option(default: Any, help: str, repr: bool = True, **limits: Any) -> Any:
    """`limits` are `choices`, `at_least`, `above` and `below`. --help adds the default, unless `help` states one."""
    return field(default=default, repr=repr, metadata={"help": help, **limits})


def _convert_value(spec: Field[object], value: object) -> object:
    """Turns a NumPy scalar into a Python one, and checks the type of a numeric or boolean option."""
    if getattr(value, "shape", None) == ():
        value = value.item()  # type: ignore[attr-defined]
    expected_type: Any = (get_args(spec.type) or [spec.type])[0]
    valid_types = {int: (int,), float: (int, float), bool: (bool, int)}.get(expected_type)
    if valid_types and type(value) not in valid_types:
        raise TypeError(f"`{spec.name}` must be of type {expected_type.__name__}, not {value!r}")
    return value


@dataclass(frozen=True, kw_only=True)
class _ValidatedOptions:
    def __post_init__(self) -> None:
        for spec in fields(self):
            value: Any = getattr(self, spec.name)
            limits = spec.metadata
            if value is None:
                continue
            value = _convert_value(spec, value)
            object.__setattr__(self, spec.name, value)
            if "choices" in limits and value not in limits["choices"]:
                raise ValueError(f"`{spec.name}` must be one of {', '.join(limits['choices'])}, not {value!r}")
            if bounds := {name: limits[name] for name in ("at_least", "above", "below") if name in limits}:
                low = bounds.get("at_least", bounds.get("above"))
                high = bounds.get("below", math.inf)
                if not low <= value < high or value == bounds.get("above"):
                    rule = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
                    raise ValueError(f"`{spec.name}` must be {rule}, not {value}")


def select_options(options_class: type[Options], keywords: Mapping[str, object]) -> Options:
    """Builds `options_class` from those keywords that are its fields."""
    values: dict[str, Any] = {spec.name: keywords[spec.name] for spec in fields(options_class) if spec.name in keywords}
    return options_class(**values)


def pop_options(options_class: type[Options], keywords: MutableMapping[str, Any]) -> Options:
    """As `select_options`, and removes those keywords."""
    options = select_options(options_class, keywords)
    for spec in fields(options_class):
        keywords.pop(spec.name, None)
    return options


def check_option_names(names: Iterable[str], options_classes: Iterable[type]) -> None:
    valid_names = [spec.name for options_class in options_classes for spec in fields(options_class)]
    if unknown := set(names).difference(valid_names):
        raise TypeError(f"there is no setting {min(unknown)!r}. The settings are {', '.join(valid_names)}")


@dataclass(frozen=True, kw_only=True)
class FileOptions(_ValidatedOptions):
    """reading files"""

    text_column: Column | None = option(None, "the text's column, by name or by number from 1; several are joined")
    pair_column: Column | None = option(None, "the second text's column")
    label_column: Column | None = option(None, "the label's column, or several 0/1 columns joined by commas")
    header: bool | None = option(None, "whether the first row names the columns")
    encoding: str = option("utf-8", "such as gbk, utf-16 or cp1252")
    input_format: str | None = option(None, "the file format (default: by the suffix)", choices=INPUT_FORMATS)
    delimiter: str | None = option(None, "the character between a CSV file's columns")
    # The repr is part of a pretraining corpus's fingerprint, on which these have no effect.
    sheet: str | int | None = option(None, "a workbook's sheet, by name or by number from 1", repr=False)
    missing_label: str | float | None = option(
        None, "a value that means no label, such as -1 (default: none)", repr=False
    )


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(_ValidatedOptions):
    """training"""

    epochs: float | None = option(None, "passes over the training rows", above=0)
    max_steps: int | None = option(None, "train for this many optimizer steps at most (default: no limit)", at_least=1)
    batch_size: int | None = option(None, "rows in a batch, over all processes together", at_least=1)
    accumulate: int = option(1, "batches whose gradients make one step", at_least=1)
    lr: float | None = option(None, "the peak learning rate", above=0)
    head_lr: float | None = option(None, "the head's peak learning rate (default: --lr, or automatic)", above=0)
    max_length: int | None = option(None, "tokens in a row, [CLS] and [SEP] included", at_least=4)
    warmup: float = option(0.1, "the fraction of steps over which the learning rate rises", at_least=0, below=1)
    weight_decay: float = option(0.01, "AdamW's decay, for all but biases and LayerNorm", at_least=0)
    clip: float = option(1.0, "the largest gradient norm", above=0)
    dropout: float | None = option(
        None,
        "the rate of every dropout layer (default: the model's, or 0 for an embedder and the fast pretraining recipe)",
        at_least=0,
        below=1,
    )
    freeze_layers: int | None = option(None, "freeze the embeddings and N lower layers (default: none)", at_least=0)
    eval_every: int | None = option(None, "steps between dev evaluations", at_least=1)
    metric: str | None = option(None, "the dev metric that selects the saved model (default: automatic, by the task)")
    patience: int | None = option(None, "stop after this many steps without a better dev result", at_least=1)
    dev_share: float = option(0.1, "without dev data, the fraction of rows to hold out, or 0", at_least=0, below=1)
    seed: int = option(0, "decides new weights, the dev split, the order of rows and dropout", at_least=0, below=2**32)
    device: str = option("auto", "cpu, cuda, cuda:1 or mps")
    precision: str = option("auto", "auto is bf16 or fp16 where that is faster", choices=PRECISIONS[:-1])
    distributed: bool | None = option(None, "whether the processes that torchrun started train one model together")
    resume: bool = option(False, "continue the interrupted run in the output directory")
    overwrite: bool = option(False, "replace a model in the output directory")
    report_texts: bool = option(False, "show the texts of misclassified rows in report.html")
    quiet: bool = option(False, "show no progress")


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(_ValidatedOptions):
    """text classification"""

    arch: str = option("bert", "BERT, or a baseline model that is trained from scratch", choices=ARCHITECTURES)
    class_weights: str | Sequence[float] | Mapping[object, float] | None = option(
        None, "balanced, or one weight for each class, joined by commas (default: none)"
    )
    label_smoothing: float | None = option(
        None, "the fraction of each target spread over all classes", at_least=0, below=1
    )
    few_rows: bool | None = option(None, "fit the head first, and use every row (default: automatic)")
    new_head: bool = option(False, "replace the head and the classes of a saved classifier")
    calibrate: bool = option(True, "scale the scores so that they match how often the model is right")
    long_texts: str | None = option(
        None,
        "what is read of a text over max_length (default: the saved classifier's, or head-tail)",
        choices=LONG_TEXTS,
    )


@dataclass(frozen=True, kw_only=True)
class BaselineOptions(_ValidatedOptions):
    """baseline models"""

    vectors: str | None = option(None, "a word2vec or GloVe text file to start the embeddings from (default: none)")
    freeze_embeddings: bool = option(False, "keep the embeddings as they start")
    embedding_size: int | None = option(None, "the size of random embeddings (default: 256)", at_least=1, below=65536)
    hidden_size: int | None = option(
        None,
        "recurrent units each way, or filters of each width (default: 128 units, or 256 filters)",
        at_least=1,
        below=65536,
    )
    filter_widths: str | None = option(None, "TextCNN's filter widths, joined by commas (default: 1,2,3,4)")
    bidirectional: bool | None = option(None, "whether the recurrent layer reads both ways (default: on)")
    pooling: str | None = option(None, "over the attention's outputs (default: mean)", choices=("mean", "max"))
    attention_dropout: float | None = option(
        None, "on the attention probabilities (default: --dropout, or 0.5)", at_least=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class DistillOptions(_ValidatedOptions):
    """distillation"""

    max_drop: float = option(1.0, "the points of dev score, out of 100, that the student may lose", at_least=0)
    arch: str = option("bert", "the student's architecture", choices=ARCHITECTURES)
    shapes: str | None = option(None, "BERT students to try, as layers x width x feed-forward size: 3x256x1024,...")
    copies: float | None = option(None, "altered copies of each text (default: automatic)", at_least=0, below=1000)


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(_ValidatedOptions):
    """pretraining"""

    from_scratch: bool = option(False, "start from new weights; a model gives only its config and its vocabulary")
    vocab_size: int | None = option(
        None, "train a vocabulary of N tokens (default: the model's, or 30522)", above=5, below=10**7
    )
    shape: str | None = option(
        None, "layers x width x feed-forward size, such as 4x256x1024 (default: the model's, or 12x768x3072)"
    )
    recipe: str | None = option(None, "how new weights are trained (default: fast)", choices=("fast", "original"))
    mask_rate: float | None = option(
        None, "the fraction of tokens to predict (default: 0.3 with the fast recipe, otherwise 0.15)", above=0, below=1
    )
    whole_word: bool = option(False, "mask whole words; Chinese text must have spaces between its words")
    next_sentence: bool = option(False, "also learn whether one passage follows another")
    encoding: str = option("utf-8", "of the text files")
    text_column: str | None = option(None, "for a table, where each row is a document")
