"""TextCNN and the recurrent models, compared with their formulas in torch."""

import pytest
import torch
from torch.nn import functional as F

from minibert import Classifier, LightConfig, RecurrentAttention, TextCNN
from tests.support.helpers import FIXTURES, TOY, assert_close, generate_reviews, load_weights, run_cli

LENGTHS = [1, 7, 2, 7, 40, 3]

SHAPES = [{"model_type": "textcnn", "filter_widths": (1, 3, 5)}] + [
    {"model_type": f"{cell}-attention", "pooling": pooling, "bidirectional": bidirectional}
    for cell in ("lstm", "gru")
    for pooling in ("mean", "max")
    for bidirectional in (True, False)
]

ARCHITECTURES = ["textcnn", "lstm-attention", "gru-attention"]


def compute_reference_logits(model, ids):
    """The architecture as it is usually written down, for one text with no padding."""
    x = model.embedding(ids)
    if isinstance(model, TextCNN):
        maps = [
            F.conv1d(F.pad(x.T, (0, width - 1)), f.weight.unflatten(1, (width, -1)).transpose(1, 2), f.bias)
            for width, f in zip(model.config.filter_widths, model.filters, strict=True)
        ]
        return model.classifier(torch.cat(maps).relu().amax(1))
    h = model.norm(model.rnn(x)[0])
    attended = (h @ h.T / h.shape[1] ** 0.5).softmax(dim=1) @ h
    return model.classifier(attended.mean(0) if model.config.pooling == "mean" else attended.amax(0))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_logits_and_gradients_match_reference_formula(shape, training):
    dropout_settings = dict.fromkeys(
        ["dropout", "embedding_dropout", "token_dropout", "attention_dropout"], 0.0 if training else 0.5
    )
    config = LightConfig(
        vocab_size=50, id2label=dict(enumerate("abc")), embedding_size=6, hidden_size=5, **shape, **dropout_settings
    )
    model = (TextCNN if shape["model_type"] == "textcnn" else RecurrentAttention)(config).double().train(training)
    ids = torch.stack([torch.randperm(50) for _ in LENGTHS])
    mask = torch.arange(50) < torch.tensor(LENGTHS)[:, None]
    expected = torch.stack(
        [compute_reference_logits(model, row[:length]) for row, length in zip(ids, LENGTHS, strict=True)]
    )
    logits = model(ids, mask).logits
    assert_close(logits, expected, 1e-10)
    assert_close(model(ids.flip(1).where(~mask, ids)[1:3], mask[1:3]).logits, expected[1:3], 1e-10)
    assert_close(model(ids[:1, :1]).logits, expected[:1], 1e-10)
    for actual, reference in zip(
        *(torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in (logits, expected)), strict=True
    ):
        assert_close(actual, reference, 1e-10)


def fit(texts, labels, **options):
    return Classifier.fit(texts, labels, **{"hidden_size": 16, "epochs": 10, "lr": 1e-2, "quiet": True} | options)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_baseline_trains_saves_loads_and_predicts(arch, tmp_path):
    classifier = fit(*generate_reviews(200), arch=arch, out=tmp_path, embedding_size=16)
    unseen = generate_reviews(40, 1)
    assert Classifier.load(tmp_path).score(*unseen) > 0.95
    assert_close(
        Classifier.load(tmp_path).predict_proba([*unseen[0], ""]), classifier.predict_proba([*unseen[0], ""]), 1e-6
    )


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_multi_label_chinese_uses_character_tokens(arch):
    texts = ["猫很好", "狗很好", "猫和狗", "天很好"] * 40
    labels = [["cat"], ["dog"], ["cat", "dog"], []] * 40
    classifier = fit(texts, labels, arch=arch, embedding_size=16, epochs=20)
    assert classifier.tokenizer.tokenize("猫和狗") == ["猫", "和", "狗"]
    assert classifier.score(texts, labels) == 1


@pytest.mark.parametrize("header", ["", "4 3\n"])
@pytest.mark.parametrize("frozen", [True, False])
def test_fit_loads_word_vectors(tmp_path, header, frozen):
    (tmp_path / "v.txt").write_text(header + "Good 9 9 9\ngood 1 2 3 \r\n. . . 0 0 0\nsuperb 1 2 2.5\n")
    fit(
        *generate_reviews(60),
        arch="textcnn",
        vectors=str(tmp_path / "v.txt"),
        freeze_embeddings=frozen,
        epochs=2,
        out=tmp_path / "run",
    )
    rows = Classifier.load(tmp_path / "run").tokenizer.convert_tokens_to_ids(["good", "superb"])
    table = load_weights(tmp_path / "run")["embedding.weight"][rows]
    loaded = torch.tensor([[1, 2, 3], [1, 2, 2.5]])
    assert_close(table, loaded, 0.1)
    assert torch.equal(table, loaded) == frozen


def test_invalid_vector_error_names_line(tmp_path):
    (tmp_path / "v.txt").write_text("good 1 2 3\nbad 1 2\n")
    with pytest.raises(ValueError, match=r"v\.txt, line 2"):
        fit(*generate_reviews(60), arch="textcnn", vectors=str(tmp_path / "v.txt"))


def test_cli_rejects_bert_option(capsys):
    status, _, error = run_cli(capsys, "predict", FIXTURES / "format1" / "gru", "--text", "a", "--hidden-act", "gelu")
    assert status == 1
    assert "--hidden-act does not apply" in error


def test_frozen_embeddings_equal_bert_embeddings():
    model = fit(*generate_reviews(60), arch="gru-attention", model=TOY, freeze_embeddings=True, epochs=2).model
    assert torch.equal(model.embedding.weight.cpu(), load_weights(TOY)["bert.embeddings.word_embeddings.weight"])
