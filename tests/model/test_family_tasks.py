"""Every task trains and predicts with the other model families."""

import json

import numpy as np
import pytest

import minibert
from minibert import (
    Answerer,
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Classifier,
    Embedder,
    MaskFiller,
    Tagger,
)
from tests.support.family_checkpoints import (
    get_family_directory,
    load_recorded_tensors,
    parametrize_families,
    run_transformers,
    save_with_head,
)
from tests.support.helpers import assert_close, generate_reviews, load_weights, run_cli

TEXTS = ["the film was very good", "awful, awful food", "", "a dog " * 20]

QUIET = {"quiet": True, "device": "cpu"}


@pytest.mark.slow
@parametrize_families
def test_pair_classifier_logits_match_transformers(family, tmp_path):
    texts = generate_reviews(60)[0]
    labels = ["LABEL_0", "LABEL_1", "LABEL_2"] * 20
    start = save_with_head(family, "SequenceClassification", tmp_path / "start")
    pairs = list(zip(texts, texts[::-1], strict=True))
    settings = {"max_steps": 3, "dev_share": 0, "out": tmp_path / "run"}
    classifier = Classifier.fit(pairs, labels, start, **settings, **QUIET)
    expected = run_transformers(tmp_path / "run", "SequenceClassification", texts, texts[::-1]).logits
    assert expected.std(0).max() > 0.01
    before = load_weights(start)
    after = load_weights(tmp_path / "run")
    assert not any(after[name].equal(tensor) for name, tensor in before.items() if tensor.dim() > 1)
    assert_close(classifier.decision_function(pairs), expected, 1e-4)
    assert_close(classifier.decision_function(pairs[:1]), expected[:1], 1e-4)
    assert_close(Classifier.load(tmp_path / "run", "cpu", "int8").decision_function(pairs), expected, 0.1)
    blank = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tmp_path / "run"))
    assert_close(Classifier.load(tmp_path / "run", "cpu", model=blank).decision_function(pairs), expected, 1e-4)
    long = [("good " * 99, "bad " * 99)]
    assert np.isfinite(classifier.decision_function(long)).all()
    assert classifier.max_length == 64


@pytest.mark.slow
@parametrize_families
def test_few_shot_classifier_and_student_preserve_family(family, tmp_path):
    texts, labels = generate_reviews(120)
    few_shot_options = {"few_rows": True, "max_steps": 1, "lr": 1e-9, "out": tmp_path / "teacher"}
    teacher = Classifier.fit(texts, labels, get_family_directory(family), **few_shot_options, **QUIET)
    vectors = Embedder.load(get_family_directory(family), "cpu").embed(texts)
    vectors = (vectors - vectors.mean(0)) / np.sqrt(vectors.var(0).sum())
    linear = pytest.importorskip("sklearn.linear_model").LogisticRegression(C=10).fit(vectors, labels)
    assert teacher.score(texts, labels) > linear.score(vectors, labels) - 0.05
    settings = {"shapes": "2x8x8", "copies": 1, "max_steps": 3, "out": tmp_path / "student"}
    student = minibert.distill(teacher, texts, labels, dev=generate_reviews(20, 1), **settings, **QUIET)
    for name, classifier in {"teacher": teacher, "student": student}.items():
        assert AutoConfig.from_pretrained(tmp_path / name).model_type == family
        expected = run_transformers(tmp_path / name, "SequenceClassification", TEXTS).logits
        assert_close(classifier.decision_function(TEXTS), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"),
    [("distilbert", "int8"), ("roberta", "fp32"), ("xlm-roberta", "int8"), ("electra", "fp32"), ("ernie", "fp32")],
)
def test_onnx_export_matches_model_directory(family, precision, tmp_path):
    pytest.importorskip("onnxruntime")
    classifier = Classifier.load(save_with_head(family, "SequenceClassification", tmp_path), "cpu")
    minibert.export_onnx(tmp_path, tmp_path / "model.onnx", precision=precision)
    pairs = [*zip(TEXTS, TEXTS[::-1], strict=True), ("good " * 99, "a")]
    actual = Classifier.load(tmp_path / "model.onnx").predict_proba(pairs)
    assert_close(actual, classifier.predict_proba(pairs), 1e-5 if precision == "fp32" else 0.02)


@pytest.mark.slow
@parametrize_families
def test_tagger_trained_on_words_tags_raw_text(family, tmp_path):
    sentences = [("the ( cat ) , a film".split(), "O O B-PET O O O O".split())] * 16  # noqa: SIM905
    sentences += [(["dog", "is", "zoe", "undoing", "."], ["B-PET", "O", "B-NAME", "I-NAME", "O"])] * 16
    tagger = Tagger.fit(
        sentences, get_family_directory(family), dev_share=0, max_steps=60, lr=1e-2, dropout=0, out=tmp_path, **QUIET
    )
    assert tagger.evaluate(sentences)["f1"] == 1
    actual = Tagger.load(tmp_path, "cpu").tag(["the (cat), a\nfilm", "  dog is zoe  undoing.", " "])
    assert [[entity.text for entity in row] for row in actual] == [["cat"], ["dog", "zoe  undoing"], []]
    inputs = tagger.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_close(tagger.model(**inputs).logits, run_transformers(tmp_path, "TokenClassification", TEXTS).logits, 1e-4)


@pytest.mark.slow
@parametrize_families
def test_answerer_learns_answer_position(family, tmp_path, capsys):
    questions = [
        ("a cat?", "the film was good, and ok", [("good", 13)]),
        ("a dog?", "bad food is not ok", [("bad", 0)]),
    ]
    settings = {"dev_share": 0, "max_steps": 50, "lr": 1e-2, "dropout": 0, "out": tmp_path / "run"}
    answerer = Answerer.fit(questions * 4, get_family_directory(family), **settings, **QUIET)
    assert [answerer.answer(question, context).text for question, context, _ in questions] == ["good", "bad"]
    start = run_transformers(tmp_path / "run", "QuestionAnswering", *questions[0][:2]).start_logits.argmax()
    assert answerer.tokenizer.decode(answerer.tokenizer.encode(*questions[0][:2])[start]).strip() == "good"
    row = {"question": "a dog?", "context": questions[1][1], "answers": {"text": ["bad"], "answer_start": [0]}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert (
        json.loads(run_cli(capsys, "evaluate", tmp_path / "run", tmp_path / "rows.jsonl", "--format", "json")[1])["f1"]
        == 1
    )


@pytest.mark.slow
@parametrize_families
def test_continued_pretraining_fills_masks(family, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(generate_reviews(200)[0]))
    settings = {"max_steps": 12, "lr": 1e-2, "max_length": 24, "whole_word": True}
    mask_filler = minibert.pretrain(
        tmp_path / "text.txt", tmp_path / "run", get_family_directory(family), **settings, **QUIET
    )
    assert mask_filler.metrics["dev"]["loss"] < mask_filler.metrics["dev_before"]["loss"]
    text = f"the {mask_filler.tokenizer.mask_token} was good"
    scores = run_transformers(tmp_path / "run", "MaskedLM", text).logits[0].softmax(-1)
    best = scores[mask_filler.tokenizer.encode(text).index(mask_filler.tokenizer.mask_token_id)].max(0)
    (actual, *_), *_ = MaskFiller.load(tmp_path / "run", "cpu").fill(text)
    assert actual.token == mask_filler.tokenizer.decode(best.indices).strip()
    assert actual.token.isalpha()
    assert_close(actual.score, best.values)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_trainer_and_peft_restore_complete_model(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    tokenizer = AutoTokenizer.from_pretrained(get_family_directory(family))
    inputs = load_recorded_tensors(family, "inputs/")
    rows = [tokenizer(text) | {"labels": index % 2} for index, text in enumerate(generate_reviews(16)[0])]

    def create_model():
        return AutoModelForSequenceClassification.from_pretrained(get_family_directory(family))

    def train(model, **options):
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], **settings)
        transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train(**options)
        return model.eval()(**inputs).logits

    assert_close(train(create_model()), train(create_model(), resume_from_checkpoint=str(tmp_path / "checkpoint-2")))
    adapted = peft.get_peft_model(create_model(), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    expected = train(adapted)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_close(peft.PeftModel.from_pretrained(create_model(), tmp_path / "adapter")(**inputs).logits, expected)
