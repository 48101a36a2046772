"""BERT in pure PyTorch. Names are imported on first use, so that the tokenizer and `--help` do not import torch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.6.0"

if not Path(__file__).with_name("weights").is_dir():  # a clone without symbolic links, as on Windows
    __path__.append(str(Path(__file__).parents[1]))

# Each public name, and its definition as "module.attribute".
_EXPORTS = {
    "LightConfig": "baselines.LightConfig",
    "RecurrentAttention": "baselines.RecurrentAttention",
    "TextCNN": "baselines.TextCNN",
    "BertConfig": "config.BertConfig",
    "Examples": "data.examples.Examples",
    "read_examples": "data.examples.read_examples",
    "read_splits": "data.splits.read_splits",
    "compare": "experiments.experiment.compare",
    "convert": "export.conversion.convert",
    "export_onnx": "export.onnx_export.export_onnx",
    "BertForMaskedLM": "heads.BertForMaskedLM",
    "BertForMultipleChoice": "heads.BertForMultipleChoice",
    "BertForNextSentencePrediction": "heads.BertForNextSentencePrediction",
    "BertForPreTraining": "heads.BertForPreTraining",
    "BertForQuestionAnswering": "heads.BertForQuestionAnswering",
    "BertForSequenceClassification": "heads.BertForSequenceClassification",
    "BertForTokenClassification": "heads.BertForTokenClassification",
    "BertLMPredictionHead": "heads.BertLMPredictionHead",
    "BertOnlyMLMHead": "heads.BertOnlyMLMHead",
    "BertOnlyNSPHead": "heads.BertOnlyNSPHead",
    "BertPredictionHeadTransform": "heads.BertPredictionHeadTransform",
    "BertPreTrainingHeads": "heads.BertPreTrainingHeads",
    "BertAttention": "modules.BertAttention",
    "BertEmbeddings": "modules.BertEmbeddings",
    "BertEncoder": "modules.BertEncoder",
    "BertIntermediate": "modules.BertIntermediate",
    "BertLayer": "modules.BertLayer",
    "BertModel": "modules.BertModel",
    "BertOutput": "modules.BertOutput",
    "BertPooler": "modules.BertPooler",
    "BertSelfAttention": "modules.BertSelfAttention",
    "BertSelfOutput": "modules.BertSelfOutput",
    "EncoderOutput": "outputs.EncoderOutput",
    "LogitsOutput": "outputs.LogitsOutput",
    "ModelOutput": "outputs.ModelOutput",
    "PreTrainingOutput": "outputs.PreTrainingOutput",
    "SpanOutput": "outputs.SpanOutput",
    "BertPreTrainedModel": "pretrained.BertPreTrainedModel",
    "Comparison": "reports.comparison.Comparison",
    "format_report": "reports.text_report.format_report",
    "Doubt": "tasks.classification.audit.Doubt",
    "audit": "tasks.classification.audit.audit",
    "Classifier": "tasks.classification.classifier.Classifier",
    "Prediction": "tasks.classification.problem_types.Prediction",
    "distill": "tasks.distillation.search.distill",
    "Embedder": "tasks.embedding.Embedder",
    "Candidate": "tasks.fill_mask.Candidate",
    "MaskFiller": "tasks.fill_mask.MaskFiller",
    "NextSentenceScorer": "tasks.pair_scoring.NextSentenceScorer",
    "PairScorer": "tasks.pair_scoring.PairScorer",
    "pretrain": "tasks.pretraining.masked_lm.pretrain",
    "Answer": "tasks.question_answering.answerer.Answer",
    "Answerer": "tasks.question_answering.answerer.Answerer",
    "read_squad": "tasks.question_answering.squad.read_squad",
    "read_conll": "tasks.tagging.conll.read_conll",
    "Entity": "tasks.tagging.tagger.Entity",
    "Tagger": "tasks.tagging.tagger.Tagger",
    "AddedToken": "tokenization.AddedToken",
    "AutoTokenizer": "tokenization.AutoTokenizer",
    "BasicTokenizer": "tokenization.BasicTokenizer",
    "BatchEncoding": "tokenization.BatchEncoding",
    "BertTokenizer": "tokenization.BertTokenizer",
    "BertTokenizerFast": "tokenization.BertTokenizerFast",
    "WordpieceTokenizer": "tokenization.WordpieceTokenizer",
    "train_tokenizer": "tokenization.train_tokenizer",
    # The Auto names of transformers are aliases, because each class loads every model family.
    "AutoConfig": "config.BertConfig",
    "AutoModel": "modules.BertModel",
    "AutoModelForMaskedLM": "heads.BertForMaskedLM",
    "AutoModelForMultipleChoice": "heads.BertForMultipleChoice",
    "AutoModelForNextSentencePrediction": "heads.BertForNextSentencePrediction",
    "AutoModelForPreTraining": "heads.BertForPreTraining",
    "AutoModelForQuestionAnswering": "heads.BertForQuestionAnswering",
    "AutoModelForSequenceClassification": "heads.BertForSequenceClassification",
    "AutoModelForTokenClassification": "heads.BertForTokenClassification",
}

if TYPE_CHECKING:  # The same names, for editors and type checkers. The form `name as name` marks a re-export.
    from .baselines import LightConfig as LightConfig
    from .baselines import RecurrentAttention as RecurrentAttention
    from .baselines import TextCNN as TextCNN
    from .config import BertConfig as BertConfig
    from .data.examples import Examples as Examples
    from .data.examples import read_examples as read_examples
    from .data.splits import read_splits as read_splits
    from .experiments.experiment import compare as compare
    from .export.conversion import convert as convert
    from .export.onnx_export import export_onnx as export_onnx
    from .heads import BertForMaskedLM as BertForMaskedLM
    from .heads import BertForMultipleChoice as BertForMultipleChoice
    from .heads import BertForNextSentencePrediction as BertForNextSentencePrediction
    from .heads import BertForPreTraining as BertForPreTraining
    from .heads import BertForQuestionAnswering as BertForQuestionAnswering
    from .heads import BertForSequenceClassification as BertForSequenceClassification
    from .heads import BertForTokenClassification as BertForTokenClassification
    from .heads import BertLMPredictionHead as BertLMPredictionHead
    from .heads import BertOnlyMLMHead as BertOnlyMLMHead
    from .heads import BertOnlyNSPHead as BertOnlyNSPHead
    from .heads import BertPredictionHeadTransform as BertPredictionHeadTransform
    from .heads import BertPreTrainingHeads as BertPreTrainingHeads
    from .modules import BertAttention as BertAttention
    from .modules import BertEmbeddings as BertEmbeddings
    from .modules import BertEncoder as BertEncoder
    from .modules import BertIntermediate as BertIntermediate
    from .modules import BertLayer as BertLayer
    from .modules import BertModel as BertModel
    from .modules import BertOutput as BertOutput
    from .modules import BertPooler as BertPooler
    from .modules import BertSelfAttention as BertSelfAttention
    from .modules import BertSelfOutput as BertSelfOutput
    from .outputs import EncoderOutput as EncoderOutput
    from .outputs import LogitsOutput as LogitsOutput
    from .outputs import ModelOutput as ModelOutput
    from .outputs import PreTrainingOutput as PreTrainingOutput
    from .outputs import SpanOutput as SpanOutput
    from .pretrained import BertPreTrainedModel as BertPreTrainedModel
    from .reports.comparison import Comparison as Comparison
    from .reports.text_report import format_report as format_report
    from .tasks.classification.audit import Doubt as Doubt
    from .tasks.classification.audit import audit as audit
    from .tasks.classification.classifier import Classifier as Classifier
    from .tasks.classification.problem_types import Prediction as Prediction
    from .tasks.distillation.search import distill as distill
    from .tasks.embedding import Embedder as Embedder
    from .tasks.fill_mask import Candidate as Candidate
    from .tasks.fill_mask import MaskFiller as MaskFiller
    from .tasks.pair_scoring import NextSentenceScorer as NextSentenceScorer
    from .tasks.pair_scoring import PairScorer as PairScorer
    from .tasks.pretraining.masked_lm import pretrain as pretrain
    from .tasks.question_answering.answerer import Answer as Answer
    from .tasks.question_answering.answerer import Answerer as Answerer
    from .tasks.question_answering.squad import read_squad as read_squad
    from .tasks.tagging.conll import read_conll as read_conll
    from .tasks.tagging.tagger import Entity as Entity
    from .tasks.tagging.tagger import Tagger as Tagger
    from .tokenization import AddedToken as AddedToken
    from .tokenization import AutoTokenizer as AutoTokenizer
    from .tokenization import BasicTokenizer as BasicTokenizer
    from .tokenization import BatchEncoding as BatchEncoding
    from .tokenization import BertTokenizer as BertTokenizer
    from .tokenization import BertTokenizerFast as BertTokenizerFast
    from .tokenization import WordpieceTokenizer as WordpieceTokenizer
    from .tokenization import train_tokenizer as train_tokenizer

    AutoConfig = BertConfig
    AutoModel = BertModel
    AutoModelForMaskedLM = BertForMaskedLM
    AutoModelForMultipleChoice = BertForMultipleChoice
    AutoModelForNextSentencePrediction = BertForNextSentencePrediction
    AutoModelForPreTraining = BertForPreTraining
    AutoModelForQuestionAnswering = BertForQuestionAnswering
    AutoModelForSequenceClassification = BertForSequenceClassification
    AutoModelForTokenClassification = BertForTokenClassification
else:
    __all__ = list(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'minibert' has no attribute {name!r}")
        module_name, _, attribute_name = _EXPORTS[name].rpartition(".")
        return getattr(import_module(f".{module_name}", __name__), attribute_name)

    def __dir__() -> list[str]:
        return __all__
