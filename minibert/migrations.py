"""Opens what earlier releases saved. Nothing else in the library depends on a format's history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

STATE_VERSION = 2  # of training_state.pt
# Version 1 of these two has no `calibrated`, which is then unknown.
METADATA_VERSION = 2  # of the "minibert" entry in config.json
READABLE_METADATA_VERSIONS = (1, 2)
ONNX_VERSION = 2  # of the settings in an ONNX file's metadata
READABLE_ONNX_VERSIONS = (1, 2)
# Version 1 has no `format_version`. Its result.json has a run's scores in addition to the costs.
COMPARISON_VERSION = 2  # of compare.json, and of each run's result.json
PREDICTION_RECORD_VERSION = 1  # of the record of each output file, in the prediction of a directory
PRETRAINING_VERSION = 2  # of PretrainingRules, in the fingerprint of a pretraining run

_VERSION_1_METRICS = {"classification": "accuracy", "multi-label": "micro_f1", "regression": "r2"}


@dataclass(frozen=True)
class LegacyRules:
    """A run that began with state version 1 resumes with the data split, head and settings that it began with."""

    has_few_shot: bool  # False before release 0.4, which also always replaced a head and smoothed two classes
    learning_rate: float | None
    metric: str | None

    def get_metric(self, task: str) -> str:
        return self.metric or _VERSION_1_METRICS[task]

    def group_rows(self, texts: Sequence[str]) -> np.ndarray:
        """As `group_duplicates`, where only equal texts are duplicates."""
        indices: dict[str, int] = {}
        return np.array([indices.setdefault(text, len(indices)) for text in texts])

    def keeps_head(self, saved_keys: Sequence[str], data_keys: Sequence[str]) -> bool:
        """Whether the run continued the saved classes, including those that its data lacks."""
        saved = set(saved_keys)
        lacks_numbered_class = all(map(str.isdecimal, saved)) and not saved <= set(data_keys)
        return self.has_few_shot and 2 * len(saved & set(data_keys)) >= len(data_keys) and not lacks_numbered_class


@dataclass(frozen=True)
class PretrainingRules:
    """A pretraining run resumes with the recipe, the text and the dev masks that it began with."""

    version: int = PRETRAINING_VERSION
    recipe: str | None = None  # None in a new run, and in a run that started from a checkpoint

    @classmethod
    def from_fingerprint(cls, fingerprint: Mapping[str, str]) -> "PretrainingRules":
        """Return the rules of the run that saved `fingerprint`, which is empty for a new run."""
        if not fingerprint:
            return cls()
        recipe = fingerprint.get("recipe", "original") if fingerprint.get("from_scratch") == "True" else None
        return cls(int(fingerprint.get("pretraining version", 1)), recipe)

    @property
    def fingerprint_options(self) -> dict[str, int]:
        """What `from_fingerprint` reads in addition to the options of the run."""
        return {"pretraining version": self.version}

    @property
    def reads_wikitext(self) -> bool:
        return self.version > 1

    @property
    def has_fixed_dev_mask_rate(self) -> bool:
        return self.version > 1


def upgrade_training_state(state: object, path: Path) -> dict[str, Any]:
    """Returns the state in the current format, where `legacy_rules` holds the fields of LegacyRules, or None."""
    if not isinstance(state, dict) or state.get("format_version") not in (1, STATE_VERSION):
        raise ValueError(f"{path} is not a training state of format version 1 to {STATE_VERSION}: upgrade minibert")
    if state["format_version"] == STATE_VERSION:
        return state
    identity = state["identity"]
    state["legacy_rules"] = {
        "has_few_shot": identity.pop("recipe", None) == "0.4",
        "learning_rate": None if identity["lr"] == "None" else float(identity["lr"]),
        "metric": identity.get("metric"),
    }
    return state
