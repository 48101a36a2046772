"""Writes any checkpoint as a standard model directory."""

from typing import Any

from .. import heads, loading
from ..filesystem.files import write_files
from ..modules import BertModel
from ..pretrained import BertPreTrainedModel
from ..tokenization import BertTokenizer
from ..weights.families import get_declared_heads, get_family, get_max_tokens
from ..weights.model_directory import check_no_model, stage_model_update
from ..weights.sentence_transformers import read_auxiliary_files
from ..weights.source import CheckpointSource, PathLike


def load_with_saved_head(source: CheckpointSource, **options: Any) -> BertPreTrainedModel:
    """The model class that holds all of the checkpoint's tensors, and needs no auxiliary_files."""
    remedy = "load it in Python with its own classes, then call save_pretrained or export_onnx"
    family = get_family(source.read_config())
    head = next(filter(None, get_declared_heads(source.read_config())), "")
    names = loading.read_tensors(source, family, head).keys()
    pooled = "bert.pooler.dense.weight" in names
    masked_lm = "cls.predictions.bias" in names
    next_sentence = "cls.seq_relationship.weight" in names
    model_class: type[BertPreTrainedModel]
    if "qa_outputs.weight" in names and (head == "ForQuestionAnswering" or "classifier.weight" not in names):
        model_class = heads.BertForQuestionAnswering
    elif "classifier.weight" in names and (head == "ForTokenClassification" or not (pooled or head in family.heads)):
        model_class = heads.BertForTokenClassification
    elif "classifier.weight" in names:
        model_class = (
            heads.BertForMultipleChoice if head == "ForMultipleChoice" else heads.BertForSequenceClassification
        )
    elif masked_lm:
        model_class = heads.BertForPreTraining if next_sentence and pooled else heads.BertForMaskedLM
    else:
        model_class = heads.BertForNextSentencePrediction if next_sentence else BertModel
    if model_class is BertModel:
        options["add_pooling_layer"] = pooled
    return loading.load_model(model_class, source, remedy=remedy, **options)


def convert(
    name: PathLike, out: PathLike, overwrite: bool = False, vocab: PathLike | None = None, **options: Any
) -> None:
    """Writes a directory that transformers opens. `vocab` is for a checkpoint that has no vocabulary beside it."""
    if not overwrite:
        check_no_model(out)
    source = CheckpointSource.open(name, options)

    def read() -> tuple[BertPreTrainedModel, BertTokenizer, dict[str, bytes]]:
        model = load_with_saved_head(source, **options)
        if vocab is None:
            return model, BertTokenizer.from_pretrained(source), read_auxiliary_files(source)
        return model, BertTokenizer(vocab, model_max_length=get_max_tokens(model.config)), read_auxiliary_files(source)

    model, tokenizer, auxiliary_files = source.read_consistently(read)
    with stage_model_update(out, overwrite) as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
        write_files(staging, auxiliary_files)
