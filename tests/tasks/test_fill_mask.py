"""Prediction of masked tokens."""

from minibert import BertForMaskedLM, MaskFiller
from tests.support.helpers import TOY, assert_close, parse_json_lines, run_cli

TEXTS = ["[MASK] film", "the very good [MASK] was [MASK]"]


def test_fill_returns_top_k_candidates_for_each_mask(tokenizer, run_padded_model):
    inputs, outputs = run_padded_model(BertForMaskedLM, TEXTS)
    expected = outputs.logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1).topk(3)
    results = MaskFiller.load(TOY, "cpu").fill(TEXTS, top_k=3)
    assert [len(result) for result in results] == [1, 2]
    masks = [mask for result in results for mask in result]
    assert [[tokenizer.vocab[candidate.token] for candidate in mask] for mask in masks] == expected.indices.tolist()
    assert_close([[candidate.score for candidate in mask] for mask in masks], expected.values)


def test_fill_mask_command_matches_python_api(capsys):
    _, output, _ = run_cli(capsys, "fill-mask", TOY, "--text", TEXTS[0])
    assert parse_json_lines(output)[0]["masks"][0][0]["token"] == MaskFiller.load(TOY, "cpu").fill(TEXTS[0])[0][0].token
