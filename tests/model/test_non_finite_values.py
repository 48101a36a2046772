"""A NaN affects only its own row, which the error names."""

import pytest
import torch

from minibert import BertForSequenceClassification, Classifier, Embedder, Tagger
from tests.support.helpers import (
    TOY,
    copy_checkpoint,
    generate_reviews,
    run_cli,
)

TEXTS = generate_reviews(40)[0] * 8


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("bad_row", [0, 5, 11])
def test_non_finite_value_stays_in_its_row(training, bad_row):
    model = BertForSequenceClassification.from_pretrained(TOY).train(training)
    model.get_input_embeddings().weight.data[100] = float("nan")
    lengths = torch.tensor([60, 33, 20, 9, 7, 5, 5, 4, 3, 2, 2, 2])
    ids = torch.randint(1, 100, (12, 60))
    mask = torch.arange(60) < lengths[:, None]
    ids[bad_row, bad_row % 2] = 100
    assert model(ids, mask).logits.isnan().any(1).nonzero().flatten().tolist() == [bad_row]


def test_predictor_error_names_non_finite_row(tmp_path, capsys):
    classifier = Classifier.load(TOY, "cpu")
    classifier.model.get_input_embeddings().weight.data[classifier.tokenizer.vocab["ok"]] = float("nan")
    classifier.save(tmp_path)
    texts = [*TEXTS * 15, "that was ok", *TEXTS]
    for predictor_class in (Classifier, Embedder, Tagger):
        copy_checkpoint(tmp_path, tmp_path / "headless", ["headless"], architectures=None)
        with pytest.raises(ValueError, match=r"row 4800: .* not finite"):
            predictor_class.load(tmp_path / "headless", "cpu").predict(texts)
    (tmp_path / "texts.txt").write_text("a cat\nok\n")
    status, _, error = run_cli(capsys, "predict", tmp_path, tmp_path / "texts.txt")
    assert status == 1
    assert "texts.txt, line 2: " in error
