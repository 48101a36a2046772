"""The CUDA fast path: variable-length attention, graphs and the bf16 copy, on a fake and on a real device."""

import gc
import os
import random
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minibert import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    BertModel,
    BertTokenizer,
    Classifier,
    Embedder,
    read_splits,
)
from minibert.acceleration.cuda import graphs
from minibert.acceleration.cuda.graphs import pad_to_fixed_shape
from minibert.acceleration.torch_internals import clear_cublas_workspaces
from minibert.diagnostics import task_cases
from minibert.diagnostics.model_checks import create_random_batch, create_training_step
from minibert.training.graphed_step import GraphedStep
from minibert.training.process_state import use_seed
from tests.support.fake_device import use_fake_device
from tests.support.helpers import (
    ROOT,
    TINY,
    TOY,
    assert_close,
    download_model,
    generate_reviews,
    get_shared_path,
    parse_json_lines,
)

pytestmark = pytest.mark.usefixtures("fast_cuda")

DEVICES = ["fake", pytest.param("real", marks=pytest.mark.gpu)]

CUDA = torch.device("cuda", 0)

TEXTS, LABELS = generate_reviews(200)

EDGE_CASE_LENGTHS = [
    [1],
    [31],
    [32],
    [33],
    [64],
    [32] * 3,
    [32] * 4,
    [31, 33],
    [64] * 8,
    [2] * 40,
    [64, *[1] * 30],
    [130, 65, 3],
]


def use_device(device):
    return use_fake_device("cuda") if device == "fake" else nullcontext()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return task_cases.write_checkpoint(tmp_path_factory.mktemp("start"), **task_cases.SMALL_CONFIG)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Opens a classifier with BERT-base's head size, so that the same kernels run."""
    directory = tmp_path_factory.mktemp("classifier")
    task_cases.write_checkpoint(directory, BertForSequenceClassification, **task_cases.SMALL_CONFIG, num_labels=3)

    def load(device, hidden=0.0, attention=0.0):
        dropout_settings = {"hidden_dropout_prob": hidden, "attention_probs_dropout_prob": attention}
        return BertForSequenceClassification.from_pretrained(directory, **dropout_settings).to(device)

    return load


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def get_tiny_model():
    return os.environ.get("MINIBERT_TINY") or download_model(TINY)


@given(st.lists(st.integers(1, 512) | st.integers(1, 33), min_size=1, max_size=300), st.integers(0, 600))
def test_fixed_shape_padding_forms_valid_rows(lengths, extra_width):
    batch = create_random_batch(lengths)
    limit = max(*lengths, 2) + extra_width
    fixed = pad_to_fixed_shape(batch, limit)
    actual = np.diff(fixed["bounds"])
    sources, targets = fixed["slot_indices"]
    ids = fixed["input_ids"]
    assert actual[: len(lengths)].tolist() == lengths
    assert actual.sum() == len(sources)
    assert 1 <= actual.min() <= actual.max() <= ids.shape[1] <= limit
    assert ids.ravel()[sources[: sum(lengths)]].tolist() == batch["input_ids"][batch["attention_mask"] > 0].tolist()
    assert (targets[: sum(lengths)] == sources[: sum(lengths)]).all()
    assert (targets[sum(lengths) :] == ids.size).all()


def test_epoch_needs_few_shapes():
    draws = np.random.default_rng(0).integers(12, 33, (300, 64))
    batches = [pad_to_fixed_shape(create_random_batch(list(lengths)), 512) for lengths in draws]
    assert len({tuple(array.shape for array in batch.values()) for batch in batches}) <= 8


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", EDGE_CASE_LENGTHS, ids=lambda lengths: f"{len(lengths)}x{max(lengths)}")
def test_graphed_step_matches_padded_loss_and_gradients(device, lengths, small):
    """bf16 has 8 bits. The third step is a replay, and AdamW's first average then holds the clipped gradient."""
    batch = create_random_batch(lengths)
    plain = small("cpu")
    expected = plain(batch["input_ids"], batch["attention_mask"], labels=batch["targets"], layout="padded").loss
    expected.backward()
    expected_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    with use_device(device):
        model = small("cuda")
        training_step = create_training_step(model, "bf16")
        for shuffled in (create_random_batch(lengths[::-1]), create_random_batch(lengths[::-1])):
            training_step.step(shuffled, 0.0)
        state = dict(zip(training_step.optimizer.parameters, training_step.optimizer.state.values(), strict=True))
        for tensors in state.values():
            tensors["exp_avg"].zero_()
        loss, norm = training_step.step(batch, 0.0)
        assert len(training_step.graphed.graphs.captured) == 1
        assert (loss.item(), norm.item()) == pytest.approx((expected.item(), expected_norm.item()), rel=0.02)
        for (name, actual), reference in zip(model.named_parameters(), plain.parameters(), strict=True):
            error = (10 * state[actual]["exp_avg"].cpu() - reference.grad).norm()
            assert error <= 0.05 * reference.grad.norm() + 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_graphed_steps_update_weights_like_eager_steps(device, small, monkeypatch):
    """With a rate that changes, a frozen layer, and one batch that takes several passes."""
    batches = [create_random_batch(lengths) for lengths in [*EDGE_CASE_LENGTHS * 2, [100] * 25, *EDGE_CASE_LENGTHS]]

    def change(name, precision):
        model = small(name)
        model.bert.encoder.layer[0].attention.self.key.requires_grad_(False)
        before = flatten_tensors(model.parameters())
        training_step = create_training_step(model, precision, np.arange(99))
        training_step.budget = 2400
        for index, batch in enumerate(batches):
            training_step.step(batch, 1e-4 * (1 + index % 3))
        copies = training_step.graphed.copies if training_step.graphed else {}
        assert all(torch.equal(weight.bfloat16(), half) for weight, half in copies.items())
        training_step.close()
        return flatten_tensors(model.parameters()) - before

    exact = change("cpu", "fp32")
    with use_device(device):
        graphed = change("cuda", "bf16")
        monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
        assert compute_relative_error(graphed, change("cuda", "bf16")) < 0.02
        monkeypatch.setattr("minibert.training.step.supports_graphs", lambda *_, **__: False)
        assert compute_relative_error(graphed, exact) < 2 * compute_relative_error(change("cuda", "bf16"), exact) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[20, 9, 31], [200, 9]])
@pytest.mark.parametrize("dropout_site", ["hidden", "attention"])
def test_dropout_differs_between_replays_and_follows_seed(dropout_site, lengths, small):
    training_step = create_training_step(small("cuda", **{dropout_site: 0.3}), "bf16")
    batch = create_random_batch(lengths)

    def loss(seed):
        with use_seed(seed, CUDA):
            return training_step.step(batch, 0.0)[0].item()

    losses = list(map(loss, [0, 1, 2, 3, 0, 1]))  # the first two come before the graph
    assert len(set(losses)) == 4
    assert losses[4:] == losses[:2]


@pytest.mark.gpu
def test_resumed_run_matches_uninterrupted_run(tmp_path, start, request):
    def fit(out, **settings):
        settings |= {"max_steps": 40, "eval_every": 10, "batch_size": 8, "quiet": True, "out": tmp_path / out}
        return Classifier.fit(texts, np.arange(200) % 3, start, device="cuda", **settings).decision_function(texts)

    def interrupt(entry):
        if entry["step"] == 17:
            signal.raise_signal(signal.SIGINT)

    texts = task_cases.generate_texts(200)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(KeyboardInterrupt):
        fit("interrupted", callbacks=[interrupt])
    assert_close(fit("interrupted", resume=True), fit("uninterrupted"), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_graphed_step_falls_back_after_out_of_memory(device, small, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA")

    monkeypatch.setattr(GraphedStep, "_step", raise_out_of_memory)
    with use_device(device):
        training_step = create_training_step(small("cuda"), "bf16")
        assert training_step.step(create_random_batch([9, 3]), 1e-4)[0].item() > 0
        assert training_step.graphed is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "device"),
    [(task, "fake") for task in ("multi-label", "tagging", "answering")]
    + [pytest.param(task, "real", marks=pytest.mark.gpu) for task, case in task_cases.TASK_CASES.items() if case.fit],
)
def test_default_training_is_close_to_fp32(task, device, start, tmp_path):
    case = task_cases.TASK_CASES[task]
    settings = {"batch_size": 48, "max_steps": 6}
    expected = task_cases.predict_task(case, task_cases.train_task(case, start, tmp_path, "cpu", **settings), "cpu")
    with use_device(device):
        trained = task_cases.train_task(case, start, tmp_path, "cuda", **settings)
        predictor = case.predictor_class.load(trained, "cuda")
        for _ in range(3):  # the third is a replay
            assert task_cases.compute_relative_error(np.asarray(case.compute_outputs(predictor)), expected) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_replayed_predictions_match_cpu(device):
    """On a real card, threads contend for the graphs, and two predictors for the memory pool."""
    parts = [TEXTS[first : first + size] for first in range(12) for size in (1, 7, 90)]
    calls = [
        (0, lambda classifier, part: classifier.decision_function(part)),
        *(
            (1, lambda embedder, part, pooling=pooling: embedder.embed(part, pooling))
            for pooling in ("mean", "cls", "max")
        ),
    ]
    jobs = [(index, call, part) for part in parts for index, call in calls]

    def results(name, mapping):
        predictors = Classifier.load(TOY, name), Embedder.load(TOY, name)
        return predictors, list(mapping(lambda job: job[1](predictors[job[0]], job[2]), jobs))

    _, expected = results("cpu", map)
    with use_device(device), ThreadPoolExecutor(4) as pool:
        predictors, actual = results("cuda", map if device == "fake" else pool.map)
    assert all(predictor._backend.graphs.captured for predictor in predictors)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert_close(actual_output, expected_output, 1e-4)


@pytest.mark.gpu
def test_graphs_do_not_use_memory_of_deleted_graphs():
    def create_warm_classifier():
        classifier = Classifier.load(TOY, "cuda", "bf16")
        return classifier, np.stack([classifier.decision_function(TEXTS[0]) for _ in range(3)])

    create_warm_classifier()
    gc.collect()
    older, _ = create_warm_classifier()
    classifier, expected = create_warm_classifier()
    del older
    gc.collect()
    clear_cublas_workspaces()
    torch.cuda.empty_cache()  # as torch.compile does for its own graphs
    assert (classifier.decision_function(TEXTS[0]) == expected).all()


@pytest.mark.parametrize("device", DEVICES)
def test_model_change_invalidates_graphs(device):
    with use_device(device):
        classifier = Classifier.load(TOY, "cuda")
        hooked_modules = []
        before = [classifier.decision_function(TEXTS[0]) for _ in range(3)][-1]
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: hooked_modules.append(module)):
            assert_close(classifier.decision_function(TEXTS[0]), before, 1e-4)
        assert hooked_modules
        assert_close(classifier.snapshot().decision_function(TEXTS[0]), before)
        classifier.model.classifier.bias = torch.nn.Parameter(classifier.model.classifier.bias + 1)
        assert_close(classifier.decision_function(TEXTS[0]), before + 1, 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_packed_layout_supports_any_mask_and_pruned_heads(device, precision):
    batch = create_random_batch([40, 3, 17, 40, 1])
    ids = batch["input_ids"]
    mask = batch["attention_mask"]
    mask[0, 5:9] = 0
    wanted = (torch.rand(mask.shape) < 0.3) & (mask > 0)

    def outputs(name, layout):
        bert, masked = (kind.from_pretrained(TOY).to(name) for kind in (BertModel, BertForMaskedLM))
        bert.prune_heads({0: [0, 1, 2, 3], 1: [2]})
        inputs = ids.to(name), mask.to(name)
        with torch.no_grad(), torch.autocast(name, torch.bfloat16, enabled=precision == "bf16" and name == "cuda"):
            actual = bert(*inputs, layout=layout, output_hidden_states=True)
            states = [each * inputs[1][..., None] for each in actual.hidden_states]
            return flatten_tensors(
                [*states, actual.pooler_output, masked(*inputs, wanted=wanted, layout=layout).logits]
            )

    expected = outputs("cpu", "padded")
    with use_device(device):
        assert compute_relative_error(outputs("cuda", "packed"), expected) < {"fp32": 1e-5, "bf16": 0.03}[precision]


@pytest.mark.gpu
def test_pretrained_model_is_accurate_in_fp32_and_bf16():
    transformers = pytest.importorskip("transformers")
    exact = Embedder.load(get_tiny_model(), "cpu")
    expected = exact.embed(TEXTS)
    inputs = exact.tokenizer(TEXTS, padding=True, return_tensors="pt").to("cuda")
    states = (
        transformers.BertModel.from_pretrained(get_tiny_model(), dtype=torch.bfloat16)
        .cuda()(**inputs)[0]
        .detach()
        .float()
    )
    mask = inputs["attention_mask"][..., None]
    reference_error = abs(((states * mask).sum(1) / mask.sum(1)).cpu().numpy() - expected).mean()
    full, half = (Embedder.load(get_tiny_model(), "cuda", precision) for precision in ("fp32", "bf16"))
    for _ in range(3):
        assert_close(full.embed(TEXTS), expected, 1e-3)
        assert abs(half.embed(TEXTS) - expected).mean() <= reference_error
    errors = abs(full.embed(TEXTS) - expected).max(), abs(half.embed(TEXTS) - expected).mean(), reference_error
    print("Largest error in fp32 {:.1e}; mean error in bf16 {:.1e}, and transformers' {:.1e}".format(*errors))


@pytest.mark.gpu
def test_banking77_accuracy_matches_cpu():
    splits = read_splits(get_shared_path("data/banking77"))
    on_gpu, on_cpu = (
        Classifier.fit(splits["train"], model=get_tiny_model(), device=device, quiet=True) for device in ("cuda", "cpu")
    )
    scores = [classifier.score(splits["test"]) for classifier in (on_gpu, on_cpu)]
    moved = Classifier(on_cpu.snapshot().model, on_cpu.tokenizer, "cuda").snapshot()
    error = abs(moved.decision_function(splits["test"].texts) - on_cpu.decision_function(splits["test"].texts)).max()
    print(f"Accuracy on CUDA {scores[0]:.4f}, on the CPU {scores[1]:.4f}; largest logit error {error:.1e}")
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert error < 1e-3


def test_fast_path_is_disabled_by_default(monkeypatch):
    monkeypatch.delenv("MINIBERT_FAST_CUDA")
    monkeypatch.setattr(graphs.GraphCache, "__init__", None)
    with (
        use_fake_device("cuda") as device,
        mock.patch("minibert.acceleration.cuda.triton_loader._load_kernels") as load_kernels,
    ):
        Classifier.fit(TEXTS, LABELS, TOY, device="cuda", max_steps=3, quiet=True).snapshot("bf16").predict(TEXTS)
    assert "attention" in dict(device.events)
    assert "varlen attention" not in dict(device.events)
    load_kernels.assert_not_called()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_example_has_same_loss_curve_on_both_paths(device, tmp_path, monkeypatch):
    """On THUCNews headlines, with a small model that has their characters as its vocabulary."""
    for name, row_count in {"train.txt": 1280, "dev.txt": 100, "class.txt": 10}.items():
        lines = (get_shared_path("data/thucnews/data") / name).read_text(encoding="utf-8").splitlines()
        lines = lines if name == "class.txt" else random.Random(0).sample(lines, row_count)
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    characters = set((tmp_path / "train.txt").read_text(encoding="utf-8").lower())
    tokenizer = BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(filter(str.strip, characters))])
    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    shape["initializer_range"] = 0.1
    config = BertConfig(vocab_size=len(tokenizer), hidden_dropout_prob=0, attention_probs_dropout_prob=0, **shape)
    BertModel(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    def train(is_fast):
        output_directory = tmp_path / f"run-{is_fast}"
        arguments = ["--data", tmp_path, "--model", tmp_path / "model", "--out", output_directory, "--lr", 5e-3]
        monkeypatch.setattr(sys, "argv", ["classify.py", "--device", "cuda", *map(str, arguments)])
        monkeypatch.setenv("MINIBERT_FAST_CUDA", is_fast)
        replay = mock.patch.object(graphs.GraphCache, "_replay", autospec=True, side_effect=graphs.GraphCache._replay)
        with use_device(device), replay as replays:
            runpy.run_path(str(ROOT / "examples" / "classify.py"), run_name="__main__")
        log = parse_json_lines((output_directory / "log.jsonl").read_text())
        step_count = sum(call.args[1][0] == "step" for call in replays.call_args_list)
        return np.array([entry["loss"] for entry in log if "loss" in entry]), step_count

    plain_losses, plain_replay_count = train("0")
    fast_losses, fast_replay_count = train("1")
    print(f"Loss from {plain_losses[0]:.3f} to {plain_losses[-1]:.3f}; gap {abs(fast_losses - plain_losses).max():.4f}")
    assert plain_replay_count == 0
    assert fast_replay_count > len(fast_losses) / 2
    assert plain_losses[-5:].mean() < 0.75 * plain_losses[0]
    assert_close(fast_losses, plain_losses, 0.05)
