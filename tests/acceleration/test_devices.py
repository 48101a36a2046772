"""Every task on CUDA and MPS: always on a fake device, and on a real device if there is one."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch

import minibert
from minibert import BertForSequenceClassification, Classifier, MaskFiller, Tagger
from minibert.acceleration import attention
from minibert.acceleration.device_transfer import upload_tensors
from minibert.data.batching import InputSequences
from minibert.diagnostics import task_cases
from minibert.training import distributed, optimizer
from tests.support.fake_device import OperatorCounter, use_fake_device
from tests.support.helpers import FIXTURES, ROOT, TOY, assert_close, generate_reviews

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")

TEXTS, LABELS = generate_reviews(64)

QUICK = {"max_steps": 4, "dropout": 0, "dev_share": 0, "quiet": True}

DEVICES = [
    "fake cuda",
    "fake mps",
    "fast fake cuda",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("fast cuda", marks=pytest.mark.gpu),
    pytest.param("mps", marks=pytest.mark.mps),
]


@contextmanager
def use_device(device):
    with (
        mock.patch.dict(os.environ, MINIBERT_FAST_CUDA=str(int("fast" in device))),
        use_fake_device(device.split()[-1]) if "fake" in device else nullcontext(),
    ):
        yield


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return task_cases.write_checkpoint(tmp_path_factory.mktemp("start"), **task_cases.SMALL_CONFIG)


@pytest.fixture(scope="module")
def reference(start, tmp_path_factory):
    return cache(
        lambda task: task_cases.compute_reference(task_cases.TASK_CASES[task], start, tmp_path_factory.mktemp("cpu"))
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", task_cases.TASK_CASES)
def test_task_trains_and_predicts_as_on_cpu(task, device, start, reference, tmp_path):
    case = task_cases.TASK_CASES[task]
    directory, expected = reference(task)
    name = device.split()[-1]
    uses_tf32 = device in ("cuda", "fast cuda") and task.endswith("-attention")  # in cuDNN's recurrent layers
    limit = 2e-2 if uses_tf32 else 1e-3
    with use_device(device):
        assert task_cases.compute_relative_error(task_cases.predict_task(case, directory, name), expected) < limit
        assert (
            task_cases.compute_relative_error(task_cases.predict_task(case, directory, name, "fp16"), expected) < 2e-2
        )
        if case.fit:
            trained = task_cases.train_task(case, start, tmp_path, name, precision="fp32")
            assert task_cases.compute_relative_error(task_cases.predict_task(case, trained, "cpu"), expected) < limit
            by_default = task_cases.train_task(case, start, tmp_path, name, dev_share=0.2, dropout=None, max_steps=2)
            assert (
                task_cases.compute_relative_error(task_cases.predict_task(case, by_default, name), expected)
                > 10 * limit
            )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["distilbert", "roberta", "electra", "ernie"])
def test_other_family_and_its_student_train_as_on_cpu(family, device):
    def logits(name):
        settings = QUICK | {
            "device": name,
            "precision": "fp32",
            "dev": generate_reviews(64, seed=1),
            "calibrate": False,
        }
        teacher = Classifier.fit(TEXTS, LABELS, FIXTURES / "families" / family, **settings)
        del settings["calibrate"]
        student = minibert.distill(teacher, TEXTS, LABELS, shapes="2x8x8", copies=1, **settings)
        return np.stack([teacher.decision_function(TEXTS), student.decision_function(TEXTS)])

    expected = logits("cpu")
    with use_device(device):
        assert_close(logits(device.split()[-1]), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("device_type", ["cuda", "mps"])
def test_one_text_needs_fewer_launches_than_transformers(device_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    directory = task_cases.write_checkpoint(
        tmp_path, BertForSequenceClassification, **task_cases.SMALL_CONFIG | {"num_hidden_layers": 12}
    )
    text = " ".join(task_cases.WORDS[:12])
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    with use_fake_device(device_type):
        classifier = Classifier.load(directory, device_type)
        reference_model = transformers.BertForSequenceClassification.from_pretrained(directory).to(device_type)
        expected = classifier.decision_function(text)
        with OperatorCounter() as operators:
            classifier.predict(text)
        with torch.no_grad(), OperatorCounter() as reference_operators:
            actual = reference_model(**tokenizer(text, return_tensors="pt").to(device_type)).logits.cpu()
    assert_close(expected, actual)
    assert operators.counts.total() == 138
    assert operators.counts.total() <= 0.9 * reference_operators.counts.total()


def test_inference_copy_preserves_model_and_shared_layers():
    for shares in (False, True):
        model = BertForSequenceClassification.from_pretrained(TOY)
        model.bert.encoder.layer[1] = model.bert.encoder.layer[0 if shares else 1]
        classifier = Classifier(model, minibert.BertTokenizer.from_pretrained(TOY), "cpu")
        expected = classifier.decision_function(TEXTS)
        with use_fake_device("cuda"):
            copy = Classifier(model, classifier.tokenizer, "cuda").snapshot()
            assert_close(copy.decision_function(TEXTS), expected)
            assert copy.model is not model
            assert_close(copy.decision_function(TEXTS), expected)


def test_half_precision_casts_weights_once_and_keeps_output_layers_in_fp32():
    for predictor_class, text in ((Classifier, "a cat"), (Tagger, "a cat"), (MaskFiller, "a [MASK]")):
        with use_fake_device("cuda") as device:
            predictor = predictor_class.load(TOY, "cuda", "bf16")
            predictor.predict(text)
            with OperatorCounter() as operators:
                predictor.predict(text)
        assert operators.counts["_to_copy"] <= 6 + 3 * predictor.config.num_hidden_layers  # of activations
        assert [autocasts for name, autocasts in device.events if name == "linear"][-2:] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("device_type", "is_fast"), [("cuda", "0"), ("cuda", "1"), ("mps", "0")])
@pytest.mark.parametrize("task", task_cases.TASK_CASES)
def test_batch_synchronizes_once_and_uploads_before_encoder(task, device_type, is_fast, reference, monkeypatch):
    monkeypatch.setenv("MINIBERT_FAST_CUDA", is_fast)
    case = task_cases.TASK_CASES[task]
    directory = reference(task)[0]
    batch = InputSequences.create_batch
    with use_fake_device(device_type) as device:
        predictor = case.predictor_class.load(directory, device_type)
        device.syncs.clear()
        device.events.clear()
        monkeypatch.setattr(
            InputSequences,
            "create_batch",
            lambda *arguments: (device.events.append(("batch", None)), batch(*arguments))[1],
        )
        case.compute_outputs(predictor)
    batches = " ".join(name for name, _ in device.events).split("batch")[1:]
    assert device.syncs.total() == len(batches) > 0
    if isinstance(predictor.config, minibert.BertConfig):
        for events in batches:
            assert events.count("upload") <= 4
            assert "upload" not in events[events.index("linear") : events.rindex("attention")]


@pytest.mark.slow
@pytest.mark.parametrize(("device_type", "capability"), [("cuda", (9, 0)), ("cuda", (7, 5)), ("mps", (0, 0))])
@pytest.mark.parametrize("task", [task for task, case in task_cases.TASK_CASES.items() if case.fit])
def test_training_does_not_synchronize_between_log_entries(task, device_type, capability, start, tmp_path):
    sync_counts = []

    def record_syncs(_):
        sync_counts.append(device.syncs.copy())
        if len(sync_counts) == 2:
            raise StopIteration

    with use_fake_device(device_type, capability) as device, pytest.raises(StopIteration):
        task_cases.train_task(
            task_cases.TASK_CASES[task],
            start,
            tmp_path,
            device_type,
            max_steps=300,
            batch_size=4,
            dropout=None,
            callbacks=[record_syncs],
        )
    between = sync_counts[1] - sync_counts[0]  # three steps, and one log point
    assert all(location.startswith("minibert.training.trainer") and count == 1 for location, count in between.items())


@pytest.mark.parametrize(
    ("device_type", "capability", "precision"),
    [("cuda", (8, 0), "bf16"), ("cuda", (7, 5), "fp16"), ("cuda", (6, 1), "fp32"), ("mps", (0, 0), "fp32")],
)
def test_training_uses_half_precision_and_prediction_uses_fp32(device_type, capability, precision, capsys):
    with use_fake_device(device_type, capability):
        classifier = Classifier.fit(TEXTS, LABELS, TOY, device=torch.device(device_type), max_steps=2)
        assert classifier.precision == Classifier.load(TOY, device_type).precision == "fp32"
    assert f"in {precision}:" in capsys.readouterr().err


def test_loss_scaling_skips_overflows_keeps_small_gradients_and_resumes(monkeypatch):
    monkeypatch.setattr(optimizer, "STEPS_BETWEEN_DOUBLINGS", 3)

    def trained(factors, scales_loss):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 1)
        adam = optimizer.Optimizer(layer, 0.01, 1.0, scales_loss=scales_loss)
        norms = []
        for factor in factors:
            with torch.autocast("cpu", torch.float16, enabled=scales_loss):
                loss = layer(torch.ones(4)).float().sum() * factor
            adam.scale_loss(loss).backward()
            norms.append(adam.step(0.1).item())
        return layer.weight.detach(), norms, adam

    weight, norms, scaled = trained([1e-8, 1e6, 2, 2, 2, 2], scales_loss=True)
    expected, expected_norms, _ = trained([1e-8, 2, 2, 2, 2], scales_loss=False)
    assert_close(weight, expected, 1e-4)
    assert norms.pop(1) == 0
    assert norms == pytest.approx(expected_norms, rel=1e-2, abs=0)
    resumed = trained([], scales_loss=True)[2]
    resumed.load_state_dict(scaled.state_dict())
    assert (resumed.loss_scale.scale, resumed.loss_scale.good_steps) == (optimizer.INITIAL_LOSS_SCALE, 1)
    assert not np.isfinite(trained([float("inf")] * 14, scales_loss=True)[1][-1])  # so the run stops


def test_attention_avoids_cudnn_and_aligns_mask():
    with use_fake_device("cuda") as device:
        Classifier.fit(TEXTS, LABELS, TOY, device="cuda", **QUICK)
    calls = [details for name, details in device.events if name == "attention"]
    halves = [call for call in calls if call["query"].dtype == torch.bfloat16]
    assert halves
    assert not any(call["cudnn"] for call in halves)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert all(call["mask"].stride(0) % 16 == call["mask"].storage_offset() % 16 == 0 for call in halves)


def test_incorrect_mps_and_cuda_kernels_are_avoided():
    with use_fake_device("mps") as device:
        Classifier.fit(TEXTS, LABELS, arch="textcnn", device="mps", **QUICK)
        classifier = Classifier.load(TOY, "mps")
        assert "max_pool2d" not in dict(device.events)
        device.events.clear()
        classifier.predict(["a good film"] * 3)
        with pytest.raises(ValueError, match="precision='fp32'"):
            Classifier.fit(TEXTS, LABELS, TOY, device="mps", precision="fp16")
    assert all(details["query"].is_contiguous() for name, details in device.events if name == "attention")
    assert all(source() is not None for name, source in device.events if name == "upload")  # MPS reads them later
    with use_fake_device("cuda") as device:
        Classifier.fit(TEXTS, LABELS, arch="lstm-attention", device="cuda", **QUICK)
    assert {autocasts for name, autocasts in device.events if name == "lstm"} == {False}


def test_custom_module_receives_inputs_on_device():
    class CustomClassifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = minibert.BertModel.from_pretrained(TOY)
            self.out = torch.nn.LazyLinear(2)
            self.out(torch.ones(self.bert.config.hidden_size))

        def forward(self, input_ids, attention_mask):
            return self.out((self.bert(input_ids, attention_mask)[0] * attention_mask[..., None]).sum(1))

    results = []
    for device in ("cpu", "fake cuda"):
        torch.manual_seed(0)
        with use_device(device):
            classifier = Classifier.fit(
                TEXTS, LABELS, CustomClassifier(), device=device.split()[-1], precision="fp32", **QUICK
            )
            results.append(classifier.decision_function(TEXTS))
    assert_close(*results, 1e-4)


def test_distributed_backend_is_gloo_without_nccl(monkeypatch, free_port):
    backends = []
    for name, value in {"WORLD_SIZE": 2, "RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port}.items():
        monkeypatch.setenv(name, str(value))
    for name, replacement in {
        "rendezvous": lambda *_, **__: iter([(torch.distributed.HashStore(), 0, 2)]),
        "init_process_group": lambda backend, **_: backends.append(backend),
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
    }.items():
        monkeypatch.setattr(torch.distributed, name, replacement)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    for has_nccl in (True, False):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda has_nccl=has_nccl: has_nccl)
        distributed.DistributedContext(torch.device("cuda", 0), None)
    assert backends == ["nccl", "gloo"]


def test_disabled_onednn_runs_no_onednn_kernel(monkeypatch):
    monkeypatch.setattr("minibert.acceleration.inference_linear.MIN_ONEDNN_PRODUCTS", 0)
    before = Classifier.load(TOY, "cpu")
    expected = before.decision_function(TEXTS[:3])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with OperatorCounter() as operators:
        for classifier in (before, Classifier.load(TOY, "cpu")):
            assert_close(classifier.decision_function(TEXTS[:3]), expected)
    assert operators.counts["addmm"]
    assert not operators.counts["_linear_pointwise"]


@pytest.mark.slow
def test_clone_works_without_symbolic_links_or_unix_modules(tmp_path):
    for directory in ("minibert", "tokenization", "weights", "benchmarks"):
        shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("tokenization", "weights")
        )
    for link in ("tokenization", "weights"):
        (tmp_path / "minibert" / link).write_text(f"../{link}")
    code = (
        "import sys, torch; sys.modules.update(resource=None, termios=None); "
        "import minibert, benchmarks.harness.runner; "
        "[getattr(minibert, name) for name in minibert.__all__]; import minibert.cli; "
        "print(minibert.weights.__file__); "
        f"minibert.cli.main(['predict', {str(TOY)!r}, '--text', chr(0x597D), '--format', 'table'])"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, check=True
    )
    assert str(tmp_path / "weights") in process.stdout.decode()
    assert "好" in process.stdout.decode()


def test_loaded_predictor_ignores_caller_autocast():
    expected = Classifier.load(TOY, "cpu").decision_function(TEXTS)
    with use_fake_device("cuda"), torch.autocast("cuda", torch.bfloat16):
        assert_close(Classifier.load(TOY, "cuda").decision_function(TEXTS), expected)


def test_checkpointing_recomputes_joined_projections(monkeypatch):
    monkeypatch.setattr(attention, "_should_join_projections", lambda *_: True)
    model = BertForSequenceClassification.from_pretrained(TOY).train()
    ids = torch.randint(5, 99, (9, 9))
    model.gradient_checkpointing_enable()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        model(ids).logits.sum().backward()
    assert model.bert.encoder.layer[0].attention.self.key.weight.grad.any()


def test_uploaded_tensors_have_separate_version_counters():
    with use_fake_device("cuda"):
        first, second = upload_tensors([torch.ones(2), torch.ones(2)], torch.device("cuda"))
        weight = torch.ones(2, device="cuda", requires_grad=True)
        loss = (weight * first).sum()
        second.zero_()
        loss.backward()
        assert weight.grad.tolist() == [1, 1]
