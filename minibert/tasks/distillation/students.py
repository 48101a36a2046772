"""The students that a teacher may have, the cheapest first, and the weights that each starts from."""

import copy
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...acceleration.eligibility import is_unmodified
from ...baselines import LightConfig, create_baseline
from ...baselines.base import BaselineModel
from ...config import BertConfig
from ...data.batching import InputSequences
from ...data.labels import PROBLEM_TYPES
from ...filesystem.files import JsonObject
from ...heads import BertForSequenceClassification
from ...inference.onnx_backend import OnnxModel
from ...modules import BertAttention, BertModel
from ...options import BaselineOptions, DistillOptions, TrainingOptions
from ...training.process_state import use_seed
from ...weights.families import ELECTRA, get_family
from ..classification import baseline_setup
from ..classification.classifier import Classifier
from . import initialization

# (layers, width, feed-forward size) as fractions of the teacher's.
DEFAULT_FRACTIONS = ((1 / 4, 1 / 2, 1 / 4), (1 / 4, 1, 1 / 2), (1 / 3, 1, 1), (1 / 2, 1, 1))
SAMPLE_TOKENS = 8192
BASELINE_DROPOUT = {"dropout": 0.1, "embedding_dropout": 0.1}  # soft targets leave little to overfit
_INHERITED = (
    "model_type",
    "vocab_size",
    "max_position_embeddings",
    "type_vocab_size",
    "pad_token_id",
    "hidden_act",
    "layer_norm_eps",
)


class Candidate(NamedTuple):
    arch: str
    layers: int = 0
    width: int = 0
    feed_forward: int = 0

    @property
    def name(self) -> str:
        return f"{self.layers}x{self.width}x{self.feed_forward}" if self.arch == "bert" else self.arch

    @property
    def multiplication_count(self) -> int:
        """For each token. The last layer needs only its keys and values."""
        return (self.layers - 1) * self.width * (4 * self.width + 2 * self.feed_forward) + 2 * self.width**2


def list_candidates(teacher: Classifier, options: DistillOptions, baseline_options: BaselineOptions) -> list[Candidate]:
    if isinstance(teacher._backend.model, OnnxModel):
        raise ValueError("an ONNX file cannot be a teacher: name the directory that it came from")
    if baseline_options.vectors:
        raise ValueError("`vectors` does not apply: a student's embeddings start from its teacher's")
    if options.arch != "bert":
        if options.shapes:
            raise ValueError("`shapes` is for BERT students; a baseline model has `hidden_size`")
        baseline_setup.get_baseline_config(options.arch, baseline_options)  # an invalid option raises early
        return [Candidate(options.arch)]
    if baseline_options != BaselineOptions():
        raise ValueError("`hidden_size` and similar options are for the baseline models: a BERT student has `shapes`")
    config = _find_encoder(teacher).config
    largest = get_teacher_shape(teacher)
    head_size = config.hidden_size // config.num_attention_heads
    if options.shapes:
        candidates = {_parse_shape(shape, largest, head_size) for shape in options.shapes.split(",")}
    else:
        candidates = {_scale_candidate(largest, fractions, head_size) for fractions in DEFAULT_FRACTIONS}
    return sorted(candidates, key=lambda candidate: (candidate.multiplication_count, candidate))


def _scale_candidate(largest: Candidate, fractions: tuple[float, float, float], head_size: int) -> Candidate:
    layers, width, feed_forward = (size * fraction for size, fraction in zip(largest[1:], fractions, strict=True))
    layers = min(max(round(layers), 2), largest.layers)  # one layer would only pool the embeddings
    return Candidate("bert", layers, max(round(width / head_size), 1) * head_size, max(round(feed_forward), 1))


def _parse_shape(shape: str, largest: Candidate, head_size: int) -> Candidate:
    if not (match := re.fullmatch(r"(\d+)x(\d+)x(\d+)", shape.strip())):
        raise ValueError(f"`shapes` must be layers x width x feed-forward size, such as 4x256x1024, not {shape!r}")
    sizes = list(map(int, match.groups()))
    if sizes[1] % head_size or not all(0 < size <= limit for size, limit in zip(sizes, largest[1:], strict=True)):
        raise ValueError(f"{shape} must fit in the teacher's {largest.name}, and be a multiple of {head_size} wide")
    return Candidate("bert", *sizes)


def _find_encoder(teacher: Classifier) -> BertModel:
    bert = next((module for module in teacher._backend.model.modules() if isinstance(module, BertModel)), None)
    attentions = [module for module in bert.modules() if isinstance(module, BertAttention)] if bert else []
    if bert is None or not is_unmodified(bert) or not all(attention.retained_heads for attention in attentions):
        raise ValueError("a BERT student needs a teacher that is a standard BERT: try `arch='textcnn'`")
    return bert


def get_teacher_shape(teacher: Classifier) -> Candidate:
    config = _find_encoder(teacher).config
    return Candidate("bert", count_layers(teacher), config.hidden_size, config.intermediate_size)


def count_layers(teacher: Classifier) -> int:
    return len(_find_encoder(teacher).encoder.layer)


def create_student(
    candidate: Candidate,
    teacher: Classifier,
    sequences: InputSequences,
    options: TrainingOptions,
    baseline_options: BaselineOptions,
    weights: dict[str, Tensor] | None,
) -> BertForSequenceClassification | BaselineModel:
    """`weights` are those of a trained student. Without them, the student is initialized from the teacher."""
    labels: JsonObject = {"id2label": dict(teacher.config.id2label), "problem_type": PROBLEM_TYPES[teacher.labels.task]}
    model: BertForSequenceClassification | BaselineModel
    with use_seed(options.seed):
        if candidate.arch == "bert":
            model = _create_bert(candidate, _find_encoder(teacher).config, labels)
        else:
            config = baseline_setup.get_baseline_config(candidate.arch, baseline_options, options.dropout)
            config |= BASELINE_DROPOUT if options.dropout is None else {}
            model = create_baseline(LightConfig(candidate.arch, len(teacher.tokenizer), **labels, **config))
        if weights is not None:
            model.load_state_dict(weights)
        elif isinstance(model, BaselineModel):
            _inherit_embeddings(model.embedding.weight, teacher._backend.model, sequences)
        else:
            encoder = copy.deepcopy(_find_encoder(teacher)).cpu().float().eval()
            source_layers = [index * count_layers(teacher) // candidate.layers for index in range(candidate.layers)]
            initialization.initialize_student(encoder, model.bert, source_layers, _sample_batch(sequences))
    return model.eval()


def _create_bert(candidate: Candidate, config: BertConfig, labels: JsonObject) -> BertForSequenceClassification:
    settings = {name: getattr(config, name) for name in _INHERITED}
    settings |= {"num_hidden_layers": candidate.layers, "hidden_size": candidate.width}
    settings["intermediate_size"] = candidate.feed_forward
    if get_family(config) is ELECTRA:
        settings["embedding_size"] = candidate.width
    settings["num_attention_heads"] = config.num_attention_heads * candidate.width // config.hidden_size
    settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "classifier_dropout": 0.0}
    return BertForSequenceClassification(BertConfig(**settings, **labels)).eval()


def _sample_batch(rows: InputSequences) -> dict[str, Tensor]:
    order = torch.randperm(len(rows)).numpy()
    return rows.create_batch(order[: np.searchsorted(rows.lengths[order].cumsum(), SAMPLE_TOKENS) + 1])


@torch.no_grad()
def _inherit_embeddings(weight: Tensor, teacher: nn.Module, rows: InputSequences) -> None:
    """The principal components of the teacher's table, at the scale of the student's own."""
    get_embeddings = next(
        filter(None, (getattr(each, "get_input_embeddings", None) for each in teacher.modules())), None
    )
    if get_embeddings is None:
        return
    table = get_embeddings().weight[: len(weight)].cpu().float()
    used_vectors = table[np.unique([*rows.ids[:: len(rows.ids) // 10**6 + 1], *rows.tokenizer.all_special_ids])]
    size = min(weight.shape[1], table.shape[1])
    projected = (table - used_vectors.mean(0)) @ initialization.compute_principal_components([used_vectors], size)
    weight[:, :size] = projected * weight.std() / projected.std()
