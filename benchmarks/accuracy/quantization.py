"""The effect of int8 on the entity F1 of a BERT tagger, and on the labels of a fine-tuned RoBERTa classifier."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..harness.workloads import NER, ROBERTA, get_data_directory, load_dataset

CASES = ("int8-entities", "int8-roberta")
ROBERTA_ROW_COUNT = 2400
_WNUT_TO_CONLL_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}


def _find_comparable_entities(tag_sequences: Sequence[Sequence[str]]) -> list[tuple[str, int, int, int]]:
    from minibert.tasks.tagging.conll import find_entity_spans

    entities = [
        (_WNUT_TO_CONLL_TYPES.get(entity_type, entity_type), start, end, sentence_index)
        for sentence_index, tags in enumerate(tag_sequences)
        for entity_type, start, end in find_entity_spans(tags)
    ]
    return [entity for entity in entities if entity[0] in _WNUT_TO_CONLL_TYPES.values()]


def compare_entity_scores() -> None:
    """Print the F1 of dslim/bert-base-NER on WNUT-17 dev in fp32 and int8, for the entity types that both define."""
    from minibert import Tagger, read_conll
    from minibert.reports.metrics import compute_entity_metrics

    words, tags = zip(*read_conll(get_data_directory() / "wnut17" / "emerging.dev.conll"), strict=True)
    for precision in ("fp32", "int8"):
        predicted_tags = Tagger.load(NER, "cpu", precision).tag_words(words)
        metrics = compute_entity_metrics(_find_comparable_entities(tags), _find_comparable_entities(predicted_tags))
        print(f"Entity F1, {precision}: {metrics['f1']:.4f}")


def train_roberta() -> Path:
    """Return the directory of RoBERTa-base after one epoch on a sample of SST-2. A later call reuses it."""
    from minibert import Classifier

    directory = Path(os.environ["MINIBERT_RUNS"]) / "sst2-roberta"
    if not directory.exists():
        texts, labels = load_dataset("sst2", "train", ROBERTA_ROW_COUNT)
        settings = {"epochs": 1, "batch_size": 16, "lr": 3e-5, "dev_share": 0}
        Classifier.fit(texts, labels, ROBERTA, device="cpu", **settings).save(directory)
    return directory


def compare_roberta_labels() -> None:
    """Print the accuracy on SST-2 dev in fp32 and int8, and the agreement of the two."""
    from minibert import Classifier

    directory = train_roberta()
    texts, labels = load_dataset("sst2", "dev")
    logits = {}
    for precision in ("fp32", "int8"):
        logits[precision] = Classifier.load(directory, "cpu", precision).decision_function(texts)
        print(f"Accuracy, {precision}: {(logits[precision].argmax(1) == labels).mean():.2%}", flush=True)
    agreement = (logits["fp32"].argmax(1) == logits["int8"].argmax(1)).mean()
    print(f"Equal labels: {agreement:.2%}. Mean logit error: {abs(logits['fp32'] - logits['int8']).mean():.3f}")


def run_case(name: str, round_count: int) -> None:
    """Run the case `name`, which is not timed."""
    if name == "int8-entities":
        compare_entity_scores()
    else:
        compare_roberta_labels()
