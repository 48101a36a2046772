"""What training records for prediction. It is stored as the entry "minibert" of config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from ..data.tables.headers import ColumnNames
from ..migrations import METADATA_VERSION, READABLE_METADATA_VERSIONS

Label = str | int | float
_STORED_KEYS = {"granularity": "cut"}  # for the fields whose names differ from their keys


@dataclass(frozen=True, kw_only=True)
class TaskMetadata:
    """The defaults apply to a model that minibert did not train."""

    task: str | None = None
    max_length: int | None = None

    @classmethod
    def from_dict(cls, entry: Mapping[str, Any]) -> Self:
        """Reads the fields of this class, and ignores those of other tasks."""
        version = entry.get("format_version", METADATA_VERSION)
        if version not in READABLE_METADATA_VERSIONS:
            raise ValueError(f"the model has format version {version}: upgrade minibert to open it")
        keys = {field.name: _STORED_KEYS.get(field.name, field.name) for field in fields(cls)}
        return cls(**{name: entry[key] for name, key in keys.items() if key in entry})

    def to_dict(self) -> dict[str, object]:
        values = {_STORED_KEYS.get(name, name): value for name, value in vars(self).items() if value is not None}
        return {"format_version": METADATA_VERSION, **values}


@dataclass(frozen=True, kw_only=True)
class ClassifierMetadata(TaskMetadata):
    classes: Sequence[Label] = ()  # as the training data wrote them
    indexed: bool = True  # whether a label may be the index of a class
    pairs: bool | None = None  # whether the inputs are pairs; None accepts both
    columns: Sequence[ColumnNames] | None = None  # the text, pair and label columns of the training table
    long_texts: str = "head"
    calibrated: bool | None = None  # None if it is unknown
    thresholds: Sequence[float] | None = None  # for multi-label
    output_scale: Sequence[float] | None = None  # (shift, scale) of the logits, unless the head includes them


@dataclass(frozen=True, kw_only=True)
class TaggerMetadata(TaskMetadata):
    granularity: str | None = None  # of the segmentation of the training data: see data/segmentation.py
    respaces: bool = False  # whether each word gets a leading space, as a byte-level vocabulary needs


@dataclass(frozen=True, kw_only=True)
class AnswererMetadata(TaskMetadata):
    allow_none: bool = False
    max_answer_length: int = 30  # in tokens, as in Google's SQuAD script
