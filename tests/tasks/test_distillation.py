"""Distillation: training data, student initialization, student selection and resuming."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minibert import BertConfig, BertModel, BertTokenizer, Classifier, distill, read_examples
from minibert.data.batching import TokenizedTexts
from minibert.tasks.distillation import (
    evaluation,
    hidden_states,
    initialization,
    losses,
    planning,
    students,
    transfer_set,
)
from tests.support.helpers import (
    FIXTURES,
    ROOT,
    TINY,
    TOY,
    assert_close,
    download_model,
    generate_reviews,
    load_weights,
    run_cli,
    write_reviews,
)
from tests.support.training import get_notes, read_metadata, read_metrics

TEXTS, LABELS = generate_reviews(240)
DEV = generate_reviews(60, seed=1)
TEST_TEXTS, TEST_LABELS = generate_reviews(50, seed=2)
OPTIONS = {"quiet": True, "copies": 1, "max_steps": 40, "lr": 3e-3, "batch_size": 16, "eval_every": 20}
SHORT_RUN = OPTIONS | {"max_steps": 4, "eval_every": 2}
TOKENIZER = BertTokenizer.from_pretrained(TOY)
MULTI_LABELS = [[label] + ["cat"] * ("cat" in text) for text, label in zip(TEXTS, LABELS, strict=True)]
TASKS = {
    "multi-label": (TEXTS, MULTI_LABELS, {}),
    "regression": (TEXTS, [2000.5 + 10 * (label == "pos") for label in LABELS], {"task": "regression"}),
    "pairs": ([("the film", text) for text in TEXTS], LABELS, {}),
    "windows": (TEXTS, LABELS, {"long_texts": "windows", "max_length": 10}),
}


def train_teacher(texts=TEXTS, labels=LABELS, **options):
    return Classifier.fit(texts, labels, TOY, max_steps=80, eval_every=40, lr=3e-3, quiet=True, **options)


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    assert train_teacher(out=directory, seed=3).metrics["dev"]["accuracy"] == 1
    return directory


def get_comparison(student):
    return student.metrics["training"]["distillation"]


def get_model_names(student):
    return [entry["model"] for entry in get_comparison(student)["models"]]


def create_stop_callback(step_count):
    """Create a callback that raises KeyboardInterrupt after `step_count` steps, counted across students."""
    steps = []

    def count_step(entry):
        if "loss" in entry:
            steps.append(entry["step"])
        if len(steps) == step_count:
            raise KeyboardInterrupt

    return count_step


@pytest.mark.slow
def test_distill_command_saves_smaller_standard_model_and_prints_comparison(teacher_directory, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "unlabelled.txt").write_text("\n".join(generate_reviews(30, seed=5)[0]))
    directory = tmp_path / "student"
    arguments = ["--train", write_reviews(tmp_path / "train.tsv", 240), "--unlabelled", tmp_path / "unlabelled.txt"]
    arguments += ["--out", directory, "--max-steps", 60, "--lr", 3e-3, "--copies", 1, "--eval-every", 30]
    status, output, messages = run_cli(capsys, "distill", teacher_directory, *arguments)
    assert status == 0
    assert re.search(r"\b216\b.*\b30\b.*\b246\b", messages)  # training, unlabelled and augmented texts
    for text in ("agreement", "rows/s", "\nteacher ", "(chosen)"):
        assert text in output

    student = Classifier.load(directory)
    assert student.model.num_parameters() < Classifier.load(teacher_directory).model.num_parameters()
    assert student.score(TEST_TEXTS, TEST_LABELS) == 1
    assert not (directory / "training_state.pt").exists()
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(TEST_TEXTS, padding=True, return_tensors="pt")
    assert_close(student.predict_proba(TEST_TEXTS), reference(**inputs).logits.softmax(1))
    metrics = read_metrics(directory)
    assert metrics["dev"]["rows"] == read_metrics(teacher_directory)["dev"]["rows"]
    assert metrics["dev"]["calibration_error"] < 0.1
    assert metrics["training"]["distillation"]["is_within_max_drop"]


@pytest.mark.slow
def test_distill_command_reads_columns_of_teacher(tmp_path, capsys):
    rows = "".join(f"constant,{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "train.csv").write_text("text,body,label\n" + rows)
    arguments = ["--train", tmp_path / "train.csv", "--max-steps", 2]
    run_cli(capsys, "train", "--model", TOY, "--text-column", "body", *arguments, "--out", tmp_path / "teacher")
    arguments += ["--copies", 0, "--max-drop", 100, "--out", tmp_path]
    assert run_cli(capsys, "distill", tmp_path / "teacher", *arguments)[0] == 0
    assert read_metadata(tmp_path)["columns"][0] == "body"


def test_distill_command_saves_best_student_and_fails_if_max_drop_is_exceeded(teacher_directory, tmp_path, capsys):
    arguments = ["--train", write_reviews(tmp_path / "train.tsv", 240), "--out", tmp_path / "student", "--quiet"]
    arguments += ["--shapes", "1x8x1", "--lr", 1e-9, "--max-steps", 1]
    status, _, error = run_cli(capsys, "distill", teacher_directory, *arguments)
    assert status == 1
    assert "--max-drop" in error
    assert Classifier.load(tmp_path / "student").config.num_hidden_layers == 1


def test_distill_selects_cheapest_student_within_max_drop(teacher_directory, monkeypatch, caplog):
    scores = {"teacher": 0.9, "1x8x8": 0.7, "2x8x8": 0.88, "2x16x8": 0.85}
    evaluate = evaluation.evaluate_model

    def evaluate_with_fixed_score(name, *arguments):
        result, predictions = evaluate(name, *arguments)
        return result | {"score": scores[name]}, predictions

    monkeypatch.setattr(evaluation, "evaluate_model", evaluate_with_fixed_score)
    options = SHORT_RUN | {"dev": DEV, "shapes": "2x16x8,1x8x8,2x8x8"}
    student = distill(teacher_directory, TEXTS, LABELS, max_drop=2, **options)
    assert get_model_names(student) == ["teacher", "1x8x8", "2x8x8"]
    assert not caplog.text

    student = distill(teacher_directory, TEXTS, LABELS, **options)
    assert get_model_names(student) == list(scores)
    assert not get_comparison(student)["is_within_max_drop"]
    assert get_comparison(student)["drop"] == pytest.approx(2)
    assert student.config.num_hidden_layers == 2
    assert student.config.hidden_size == 8
    assert "2x8x8" in caplog.text


@pytest.mark.parametrize(
    ("drops", "expected"),
    [([1.4, 1.3], True), ([1.3, 1.4], True), ([2.0, 1.1], False), ([3.0, 2.0], True), ([1.4], False)],
)
def test_student_is_skipped_if_extrapolated_drop_exceeds_limit(drops, expected):
    shapes = [(2, 192, 384), (2, 384, 768), (2, 384, 1536), (3, 384, 1536)]  # 0.37, 1.47 and 2.06 M multiplications
    candidates = [students.Candidate("bert", *shape) for shape in shapes]
    drops = {candidate.name: drop for candidate, drop in zip(candidates, drops, strict=False)}
    assert planning.should_skip_candidate(candidates[2], candidates, drops, 1) == expected
    assert not planning.should_skip_candidate(candidates[2], candidates[:3], drops, 1)
    assert not planning.should_skip_candidate(candidates[3], [*candidates, students.Candidate("bert", 6)], drops, 1)


def test_search_skips_student_and_resumes_the_interrupted_one(teacher_directory, tmp_path, monkeypatch, capsys):
    scores = {"teacher": 0.9, "2x8x12": 0.8, "2x16x12": 0.81, "2x32x48": 0.85}
    fractions = [(1, 1 / 4, 1 / 4), (1, 1 / 2, 1 / 4), (1, 1 / 2, 1 / 2), (1, 1, 1)]
    evaluate = evaluation.evaluate_model

    def evaluate_with_fixed_score(name, *arguments):
        result, predictions = evaluate(name, *arguments)
        return result | {"score": scores[name], "rows_per_second": 0.01}, predictions

    monkeypatch.setattr(evaluation, "evaluate_model", evaluate_with_fixed_score)
    monkeypatch.setattr(students, "DEFAULT_FRACTIONS", fractions)
    options = SHORT_RUN | {"dev": DEV, "out": tmp_path, "copies": 0, "quiet": False}
    with pytest.raises(KeyboardInterrupt):
        distill(teacher_directory, TEXTS, LABELS, callbacks=[create_stop_callback(11)], **options)
    messages = capsys.readouterr().err
    assert "Skipping 2x16x24" in messages
    # The teacher needs 400 minutes for the 240 rows. A student of its shape trains on 64 rows, at 4.5 times the cost.
    assert re.search(r"minutes: labelling 40[01], 2x8x12 \d+, 2x16x12 \d+, 2x16x24 \d+, 2x32x48 48[01]\.", messages)

    student = distill(teacher_directory, TEXTS, LABELS, resume=True, max_drop=8.99, **options)
    assert get_model_names(student) == list(scores)
    assert get_comparison(student)["chosen"] == "2x32x48"
    assert student.config.hidden_size == 32


def test_unlabelled_texts_improve_student(teacher_directory):
    indices = [index for index, text in enumerate(TEXTS) if "good" in text or "bad" in text][:4]
    train = ([TEXTS[index] for index in indices], [LABELS[index] for index in indices])
    options = OPTIONS | {"dev": DEV, "arch": "textcnn", "hidden_size": 16, "embedding_size": 16, "copies": 0}
    options |= {"lr": 2e-2, "dropout": 0}
    assert distill(teacher_directory, *train, **options).score(TEST_TEXTS, TEST_LABELS) < 0.9
    student = distill(teacher_directory, *train, unlabelled=[*TEXTS, "", *DEV[0]], **options)
    assert student.score(TEST_TEXTS, TEST_LABELS) == 1
    excluded_count = 61 + sum(text in DEV[0] for text in TEXTS)
    assert re.search(rf"\b{excluded_count} unlabelled", get_notes(student))


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_distill_supports_each_problem_type(task, tmp_path):
    texts, labels, options = TASKS[task]
    teacher = train_teacher(texts, labels, out=tmp_path / "teacher", **options)
    directory = tmp_path / "student"
    student = distill(
        teacher, texts, labels, shapes="2x16x32", out=directory, **OPTIONS | {"max_steps": 80, "lr": 5e-3}
    )
    result = get_comparison(student)["models"][1]
    assert result["score"] > 0.8
    assert result["agreement"] > 0.6
    assert abs(result["int8_score"] - result["score"]) < 0.1
    assert student.metrics["dev"][get_comparison(student)["metric"]] == pytest.approx(result["score"])
    for key in ("task", "classes", "indexed", "max_length", "long_texts"):
        assert read_metadata(directory)[key] == read_metadata(tmp_path / "teacher")[key]
    loaded = Classifier.load(directory)
    assert_close(loaded.decision_function(texts[:9]), student.decision_function(texts[:9]), 1e-3)
    assert (loaded.thresholds == student.thresholds).all()


def test_baseline_teacher_requires_baseline_student(tmp_path):
    teacher = Classifier.fit(TEXTS, LABELS, arch="textcnn", hidden_size=8, max_steps=30, quiet=True)
    with pytest.raises(ValueError, match=r"arch.*textcnn"):
        distill(teacher, TEXTS, LABELS)
    student = distill(teacher, TEXTS, LABELS, arch="gru-attention", hidden_size=8, dropout=0, out=tmp_path, **OPTIONS)
    assert Classifier.load(tmp_path).score(TEST_TEXTS, TEST_LABELS) > 0.9
    assert get_comparison(student)["models"][1]["int8_score"] is None


@pytest.mark.slow
@pytest.mark.parametrize("stop_step", [None, 3, 7], ids=["labelling", "first-student", "second-student"])
def test_resumed_distillation_matches_uninterrupted_run_without_relabelling(
    stop_step, teacher_directory, tmp_path, monkeypatch
):
    options = SHORT_RUN | {"dev": DEV, "shapes": "1x8x8,2x8x8", "copies": 10, "lr": 1e-5}
    distill(teacher_directory, TEXTS, LABELS, out=tmp_path / "uninterrupted", **options)
    block_sizes = []
    compress_logits = transfer_set.compress_logits

    def record_block(logits):
        block_sizes.append(len(logits))
        if stop_step is None and len(block_sizes) == 2:
            raise KeyboardInterrupt
        return compress_logits(logits)

    monkeypatch.setattr(transfer_set, "compress_logits", record_block)
    options["out"] = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        distill(teacher_directory, TEXTS, LABELS, callbacks=[create_stop_callback(stop_step)], **options)
    with pytest.raises(ValueError, match=r"resume.*\bdata\b"):
        distill(teacher_directory, TEXTS[1:], LABELS[1:], resume=True, **options)
    distill(teacher_directory, TEXTS, LABELS, resume=True, **options)
    assert block_sizes.count(2048) == 1
    expected = load_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(tmp_path / "interrupted"), expected, atol=0, rtol=0)


def test_resume_with_larger_max_drop_saves_best_finished_student(teacher_directory, tmp_path):
    options = SHORT_RUN | {"dev": DEV, "shapes": "1x8x8,2x8x8", "lr": 1e-5, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        distill(teacher_directory, TEXTS, LABELS, callbacks=[create_stop_callback(7)], **options)
    student = distill(teacher_directory, TEXTS, LABELS, resume=True, max_drop=100, **options)
    assert get_model_names(student) == ["teacher", "1x8x8"]
    assert_close(Classifier.load(tmp_path).decision_function(TEXTS), student.decision_function(TEXTS))
    assert student.config.num_hidden_layers == 1


@pytest.mark.parametrize("int8_agrees", [True, False])
def test_teacher_labels_in_int8_only_if_it_agrees_with_fp32(int8_agrees, teacher_directory, monkeypatch):
    """The student equals that of a run with precision="fp32" exactly if the teacher's logits were computed in fp32."""
    create_snapshot = Classifier.snapshot

    def create_inverted_int8_snapshot(classifier, precision=None):
        if precision == "int8":
            classifier = create_snapshot(classifier, "fp32")
            for parameter in classifier.model.classifier.parameters():
                parameter.data.neg_()
        return create_snapshot(classifier, precision)

    def distill_and_predict(precision):
        options = SHORT_RUN | {"shapes": "1x8x8", "device": "cpu", "precision": precision}
        return distill(teacher_directory, TEXTS, LABELS, **options).decision_function(TEST_TEXTS)

    if not int8_agrees:
        monkeypatch.setattr(Classifier, "snapshot", create_inverted_int8_snapshot)
    used_int8 = not np.array_equal(distill_and_predict("auto"), distill_and_predict("fp32"))
    assert used_int8 == int8_agrees


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"shapes": "4x256"}, "shapes.*'4x256'"),
        ({"shapes": "9x8x8"}, "9x8x8.*teacher"),
        ({"shapes": "1x7x8"}, r"1x7x8.*\b8\b"),
        ({"hidden_size": 8}, "hidden_size.*shapes"),
        ({"arch": "textcnn", "shapes": "1x8x8"}, "shapes"),
        ({"freeze_layers": 1}, "freeze_layers"),
        ({"dev_share": 0}, "`dev`"),
        ({"unlabelled": [("a", "b")]}, "unlabelled.*pairs"),
        ({"dev": (["a"], ["other"])}, "'other'"),
    ],
)
def test_distill_raises_for_invalid_options_before_writing(teacher_directory, options, pattern, tmp_path):
    with pytest.raises(ValueError, match=pattern):
        distill(teacher_directory, TEXTS, LABELS, out=tmp_path / "out", quiet=True, **options)
    assert not (tmp_path / "out").exists()


def test_distill_raises_if_output_directory_is_teacher_directory(teacher_directory):
    with pytest.raises(ValueError, match="`out`"):
        distill(teacher_directory, TEXTS, LABELS, out=teacher_directory, overwrite=True)


@pytest.mark.parametrize("checkpoint", [TOY, FIXTURES / "families" / "roberta"], ids=["bert", "roberta"])
def test_hidden_state_targets_are_principal_components_of_teacher_states(checkpoint, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    # A small budget gives several batches, whose rows are not in input order.
    monkeypatch.setattr("minibert.inference.torch_backend.get_token_budget", lambda *_: 100)
    monkeypatch.setattr(hidden_states, "COMPONENT_COUNT", 4)
    teacher = Classifier.fit(TEXTS, LABELS, checkpoint, max_steps=2, out=tmp_path, quiet=True)
    sequences = TokenizedTexts.from_texts(teacher.tokenizer, TEST_TEXTS).create_sequences(
        teacher.tokenizer, teacher.max_length
    )
    batch = sequences.create_batch(np.arange(len(sequences)))
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    with torch.no_grad():
        outputs = reference(**batch, output_hidden_states=True)
    teacher_states = {
        "first": outputs.hidden_states[-1][:, 0],
        "tokens": outputs.hidden_states[-2][batch["attention_mask"] > 0],
    }
    projections = hidden_states.compute_projections(teacher, sequences)
    logits, targets = hidden_states.compute_teacher_outputs(teacher, sequences, projections)
    assert_close(logits, outputs.logits)
    for name, states in teacher_states.items():
        decomposition = torch.linalg.svd(states - states.mean(0), full_matrices=False)
        expected = decomposition.U[:, :4] * decomposition.S[:4]
        expected = expected / expected.norm()
        actual = targets[name].float() / targets[name].float().norm()
        assert (actual @ actual.T - expected @ expected.T).norm() < 0.05  # equal up to rotation and rounding


def test_student_learns_hidden_state_targets(teacher_directory, monkeypatch):
    create_objective = losses.create_objective
    recorded = {}

    def record_initial_loss(student, wrapped_student, *arguments):
        objective = create_objective(student, wrapped_student, *arguments)
        batch = objective.create_batch(np.arange(objective.row_count), None)
        recorded["compute_loss"] = lambda: wrapped_student(batch)[1].item()
        recorded["initial_loss"] = recorded["compute_loss"]()
        return objective

    monkeypatch.setattr(losses, "create_objective", record_initial_loss)
    student = distill(teacher_directory, TEXTS, LABELS, shapes="2x16x32", **OPTIONS | {"max_steps": 80})
    # The targets have variance 1, and the initial predictions are 0.
    assert recorded["initial_loss"] == pytest.approx(sum(hidden_states.LOSS_WEIGHTS.values()), rel=0.05)
    assert recorded["compute_loss"]() < recorded["initial_loss"] / 2
    assert {name.split(".")[0] for name in student.model.state_dict()} == {"bert", "classifier"}


def test_rows_beyond_token_limit_train_without_hidden_state_targets(teacher_directory, monkeypatch):
    create_targets = hidden_states.StudentWithProjections.create_targets
    observations = set()

    def record_weights(self, indices):
        columns = create_targets(self, indices)
        has_first_target = (columns["first_weights"] > 0).tolist()
        has_token_targets = (columns["tokens_weights"].sum(1) > 0).tolist()
        observations.update(zip((indices < 2048).tolist(), has_first_target, has_token_targets, strict=True))
        return columns

    monkeypatch.setattr(hidden_states, "MAX_TOKENS", 1)  # only the first block of 2,048 rows gets targets
    monkeypatch.setattr(hidden_states.StudentWithProjections, "create_targets", record_weights)
    student = distill(teacher_directory, TEXTS, LABELS, shapes="2x16x32", **OPTIONS | {"copies": 20, "max_steps": 80})
    assert observations == {(True, True, True), (False, False, False)}
    assert student.score(TEST_TEXTS, TEST_LABELS) == 1


@pytest.mark.live
def test_initialized_student_explains_more_teacher_variance_than_random_encoder():
    teacher = BertModel.from_pretrained(download_model(TINY))
    tokenizer = BertTokenizer.from_pretrained(download_model(TINY))
    shape = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 128}
    student = BertModel(BertConfig(**teacher.config.to_dict() | shape)).eval()
    texts = read_examples(ROOT / "examples" / "sample.tsv").texts
    train_inputs = tokenizer(texts[::2], padding=True, return_tensors="pt")
    test_inputs = tokenizer(texts[1::2], padding=True, return_tensors="pt")
    initialization.initialize_student(teacher, student, [0, 1], train_inputs)

    @torch.no_grad()
    def compute_centered_states(model):
        states = model(**test_inputs).last_hidden_state[test_inputs["attention_mask"] > 0].double()
        return states - states.mean(0)

    def compute_unexplained_variance():
        features = compute_centered_states(student)
        targets = compute_centered_states(teacher)
        residuals = features @ torch.linalg.lstsq(features, targets, driver="gelsd").solution - targets
        return residuals.var() / targets.var()

    initialized_variance = compute_unexplained_variance()
    student.encoder = BertModel(student.config).eval().encoder
    assert initialized_variance < 0.7 * compute_unexplained_variance()


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=8),
    st.booleans(),
    st.integers(1, 30),
)
def test_augment_sequences_preserves_max_length_and_token_set(lengths, has_pairs, copy_count):
    texts = ["good " * length for length, _ in lengths]
    pairs = ["bad " * length for _, length in lengths] if has_pairs else None
    original = TokenizedTexts.from_texts(TOKENIZER, texts, pairs).create_sequences(TOKENIZER, 16, "head-tail")
    augmented = transfer_set.augment_sequences(original, copy_count, 0)
    assert len(augmented) == len(original) + copy_count
    assert augmented.lengths.max() == original.lengths.max()
    original_ids = original.create_batch(np.arange(len(original)))["input_ids"]
    augmented_ids = augmented.create_batch(np.arange(len(augmented)))["input_ids"]
    assert augmented_ids[: len(original)].equal(original_ids)
    assert set(augmented_ids.unique().tolist()) <= {*original_ids.unique().tolist(), 0}


@given(st.integers(1, 300))
def test_compress_logits_preserves_top_probabilities(class_count):
    logits = 3 * torch.randn(5, class_count)
    restored = transfer_set.expand_logits(transfer_set.compress_logits(logits), np.arange(5), class_count)
    top_indices = logits.topk(min(class_count, transfer_set.MAX_STORED_LOGITS)).indices
    assert_close(restored.softmax(1).gather(1, top_indices), logits.softmax(1).gather(1, top_indices))
