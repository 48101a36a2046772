"""Next sentence prediction and cross-encoder scores."""

import pytest

from minibert import BertForNextSentencePrediction, BertForSequenceClassification, NextSentenceScorer, PairScorer
from tests.support.helpers import TOY, assert_close, copy_checkpoint, generate_reviews, parse_json_lines, run_cli

TEXTS, _ = generate_reviews(30)
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture
def cross_encoder(tmp_path):
    BertForSequenceClassification.from_pretrained(TOY, num_labels=1).save_pretrained(copy_checkpoint(TOY, tmp_path))
    return tmp_path


def score_first_pair(capsys, command, directory):
    text, pair = PAIRS[0]
    _, output, _ = run_cli(capsys, command, directory, "--text", text, "--pair", pair, "--device", "cpu")
    return parse_json_lines(output)[0]["score"]


def test_next_sentence_score_is_probability_of_first_class(run_padded_model, capsys):
    _, outputs = run_padded_model(BertForNextSentencePrediction, PAIRS)
    expected = outputs.logits.softmax(-1)[:, 0]
    assert_close(NextSentenceScorer.load(TOY, "cpu").score(PAIRS), expected)
    assert_close(score_first_pair(capsys, "next-sentence", TOY), expected[0])


def test_pair_score_defaults_to_sigmoid(cross_encoder, run_padded_model):
    _, outputs = run_padded_model(BertForSequenceClassification, PAIRS, cross_encoder)
    assert_close(PairScorer.load(cross_encoder, "cpu").score(PAIRS), outputs.logits[:, 0].sigmoid())


def test_score_command_uses_configured_activation(cross_encoder, run_padded_model, capsys):
    _, outputs = run_padded_model(BertForSequenceClassification, PAIRS, cross_encoder)
    copy_checkpoint(TOY, cross_encoder, ["*"], sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_close(score_first_pair(capsys, "score", cross_encoder), outputs.logits[0, 0])
