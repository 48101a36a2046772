"""Training, evaluating and calling an Answerer."""

import json
import random

import pandas as pd
import pytest
import torch

from minibert import Answerer, BertForQuestionAnswering, BertTokenizer
from minibert.reports.metrics import compute_answer_metrics
from tests.support.helpers import TOY, assert_close, generate_reviews, parse_json_lines, run_cli
from tests.support.training import read_metadata, read_metrics

TEXTS, _ = generate_reviews(30)
OPTIONS = {"lr": 2e-3, "dropout": 0, "device": "cpu", "quiet": True, "dev_share": 0}
RECORD = {"context": "a cat", "question": "?", "answers": [{"text": "cat", "answer_start": 2}]}
MISALIGNED_QUESTION = ("?", "cat", [("cat", 1)])


@pytest.mark.slow
def test_answerer_trains_from_squad_and_reads_long_contexts(write_file, tmp_path, capsys):
    generator = random.Random(0)
    paragraphs = []
    for index, text in enumerate(generate_reviews(360)[0]):
        prefix = " ".join(generator.choices(text.split(), k=generator.randrange(20))) + " "
        answers = [{"text": "Zoë likes", "answer_start": len(prefix)}] if index % 5 else []
        context = prefix + "Zoë likes " * len(answers) + text
        paragraphs.append({"context": context, "qas": [{"question": "a?", "answers": answers}]})
    train_path = write_file("train.json", json.dumps({"data": [{"paragraphs": paragraphs[:300]}]}))
    test_path = write_file("test.json", json.dumps({"data": [{"paragraphs": paragraphs[300:]}]}))
    directory = tmp_path / "run"
    arguments = ["--task", "answering", "--train", train_path, "--epochs", 8, "--max-length", 20, "--out", directory]
    arguments += ["--model", TOY, "--lr", "5e-3", "--dropout", 0, "--device", "cpu", "--quiet"]
    assert run_cli(capsys, "train", *arguments)[0] == 0
    _, output, _ = run_cli(capsys, "evaluate", directory, test_path, "--format", "json")
    assert json.loads(output)["exact_match"] > 0.9

    long_context = "the food was good " * 100 + "ZOË  likes the cat"
    answers = Answerer.load(directory).answer(["a?"] * 3, [long_context, "the food was good", ""])
    assert [answer.text for answer in answers] == ["ZOË  likes", "", ""]
    assert answers[0].start == 1800
    _, output, _ = run_cli(capsys, "answer", directory, "--text", "a?", "--context", long_context)
    assert parse_json_lines(output)[0]["answer"] == "ZOË  likes"


def test_answer_is_most_probable_span_of_transformers_logits():
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForQuestionAnswering.from_pretrained(TOY, num_labels=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOY)
    contexts = [" ".join(TEXTS[index : index + 1 + index % 5]) for index in range(20)]  # each word is one token
    answers = Answerer.load(TOY, "cpu").answer(["a cat?"] * 20, contexts)
    for context, answer in zip(contexts, answers, strict=True):
        inputs = tokenizer("a cat?", context, return_tensors="pt")
        outputs = model(**inputs)
        positions = [position for position, sequence_id in enumerate(inputs.sequence_ids()) if sequence_id == 1]
        start_probabilities = outputs.start_logits[0, [0, *positions]].softmax(0).tolist()[1:]
        end_probabilities = outputs.end_logits[0, [0, *positions]].softmax(0).tolist()[1:]
        score, start, end = max(
            (start_probabilities[start] * end_probabilities[end], start, end)
            for start in range(len(positions))
            for end in range(start, min(start + 30, len(positions)))
        )
        assert answer.start == inputs.token_to_chars(positions[start])[0]
        assert answer.end == inputs.token_to_chars(positions[end])[1]
        assert answer.score == pytest.approx(score, rel=1e-4)
        assert answer.text == context[answer.start : answer.end]


def test_packed_span_logits_match_padded_logits(run_padded_model):
    inputs, expected = run_padded_model(BertForQuestionAnswering, TEXTS)
    actual = BertForQuestionAnswering.from_pretrained(TOY)(**inputs, layout="packed")
    token_mask = inputs.attention_mask > 0
    assert_close(actual.end_logits[token_mask], expected.end_logits[token_mask])
    assert not actual.end_logits.softmax(-1)[~token_mask].any()


def test_train_command_skips_test_file_without_answers(write_file, tmp_path, capsys, caplog):
    write_file("train.data", json.dumps(RECORD))
    write_file("test.data", '{"context": "a", "question": "?"}')
    arguments = ["--task", "answering", "--data", tmp_path, "--model", TOY, "--max-steps", 1, "--out", tmp_path / "run"]
    assert run_cli(capsys, "train", *arguments)[0] == 0
    assert "test" not in read_metrics(tmp_path / "run")
    assert "test.data" in caplog.text


def test_misaligned_answers_are_excluded_from_training_but_scored(caplog, tmp_path):
    train = [("?", "a cat", [("a", -1), ("cat", 2)]), MISALIGNED_QUESTION]
    dev = [("what?", "cat", [("cat", 1)])]
    test = pd.DataFrame([RECORD | {"question": "who?"}])  # a duplicate of a training row would not be scored
    answerer = Answerer.fit(train, TOY, dev=dev, test=test, out=tmp_path, max_steps=1, **OPTIONS)
    assert "1 of 2" in caplog.text
    assert not read_metadata(tmp_path)["allow_none"]
    assert answerer.metrics["dev"]["exact_match"] == 1
    assert answerer.metrics["test"]["rows"] == 1


def test_fit_raises_if_all_answers_are_misaligned():
    with pytest.raises(ValueError, match=r"'cat'.*\b1\b"):
        Answerer.fit([MISALIGNED_QUESTION], TOY, **OPTIONS)


def test_max_answer_length_adapts_to_training_data():
    answer = "cat " + "the " * 40 + "dog"
    questions = [("?", "a " * word_count + answer + " a", [(answer, 2 * word_count)]) for word_count in range(8)]
    assert Answerer.fit(questions * 4, TOY, epochs=25, **OPTIONS).evaluate(questions)["exact_match"] == 1


@pytest.mark.parametrize(
    ("context", "predicted_span", "expected"),
    [
        ("みせでカレーを", "カレー", "カレー"),
        ("서울에서 산다", "서울", "서울"),
        ("2008년에", "2008", "2008"),
        ("unable to", "able", "unable"),
    ],
)
def test_answer_extends_to_word_boundaries_only_in_space_delimited_scripts(context, predicted_span, expected):
    tokens = ["un", "##able", "to", "2008", *(prefix + character for character in context for prefix in ("", "##"))]
    tokenizer = BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys(tokens)], False)
    inputs = tokenizer("to", context)
    start = context.index(predicted_span)
    logits = torch.zeros(1, len(inputs.input_ids), 2)
    logits[0, inputs.char_to_token(start, sequence_index=1), 0] = 9
    logits[0, inputs.char_to_token(start + len(predicted_span) - 1, sequence_index=1), 1] = 9
    model = BertForQuestionAnswering.from_pretrained(TOY)
    model.qa_outputs.register_forward_hook(lambda *_: logits)
    assert Answerer(model, tokenizer, "cpu").answer("to", context).text == expected


def test_answer_f1_counts_characters_in_scripts_without_spaces():
    metrics = compute_answer_metrics([["「カレー」"], ["서울"]], ["カレーを", "서울에"])
    assert metrics["f1"] == pytest.approx((6 / 7 + 4 / 5) / 2)
