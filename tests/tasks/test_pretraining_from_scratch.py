"""Pretraining with a new vocabulary, a new shape and each recipe."""

import json
import os
import random
import re
import runpy
import subprocess
import sys

import pytest
import torch

from minibert import BertForMaskedLM, BertTokenizer, pretrain, train_tokenizer
from minibert.migrations import PretrainingRules
from tests.support.fake_device import use_fake_device
from tests.support.helpers import FIXTURES, ROOT, TOY, assert_close, generate_reviews, load_weights, run_cli
from tests.support.training import QUIET_CPU, create_interrupt_callback, read_metrics

NEW_MODEL = {"from_scratch": True, "vocab_size": 60, "shape": "1x32x32"}
MACHINE_SCRIPT = """
import os
import sys

import torch.distributed as dist

from minibert import pretrain

def train(path, name, **options):
    options |= {"from_scratch": True, "vocab_size": 60, "shape": "1x32x32", "max_steps": 6, "eval_every": 3}
    try:
        pretrain(path, name, distributed=True, device="cpu", quiet=True, **options)
    except (ValueError, ConnectionError) as error:
        print(error, flush=True)

sys.modules["matplotlib"] = None
dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
train("text.txt", "run", resume=True)
train("different.txt", "different")
train("text.txt", "killed", callbacks=[lambda entry: os._exit(0)])
os._exit(0)
"""


@pytest.fixture(autouse=True)
def skip_html_report(monkeypatch, request):
    """Drawing the curves takes longer than these runs."""
    if "report" not in request.node.name:
        monkeypatch.setattr("minibert.reports.run_report.render_report", lambda *_, **__: "")


@pytest.fixture
def text_path(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(generate_reviews(100)[0]))
    return path


def train(text_path, name, **options):
    """Run six steps, and return the output directory."""
    pretrain(text_path, text_path.parent / name, **{"max_steps": 6, "eval_every": 3} | QUIET_CPU | options)
    return text_path.parent / name


def interrupt_training(text_path, name, **options):
    with pytest.raises(KeyboardInterrupt):
        train(text_path, name, callbacks=[create_interrupt_callback(3)], **options)


def test_command_needs_no_model_and_shows_progress_and_report(text_path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("minibert.training.context.TrainingContext.open_source", None)
    (tmp_path / "more.jsonl").write_text('{"text": "中文"}\n', encoding="utf-8")
    arguments = ["--train", text_path, tmp_path / "more.jsonl", "--out", tmp_path / "run", "--max-steps", 2]
    status, _, progress = run_cli(
        capsys, "pretrain", *arguments, "--from-scratch", "--vocab-size", 60, "--shape", "2x192x8"
    )
    assert status == 0
    assert re.search(r"step 1/2, .* tokens/s, \d\d:\d\d remaining: dev loss [\d.]+, accuracy", progress)
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    sizes = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    assert [config[name] for name in sizes] == [60, 2, 192, 8, 3]
    assert config["hidden_dropout_prob"] == 0.1
    assert BertTokenizer.from_pretrained(tmp_path / "run").tokenize("文") == ["文"]
    assert read_metrics(tmp_path / "run")["training"]["tokens_per_second"] > 0
    pytest.importorskip("matplotlib")
    assert "<svg" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_transformers_opens_result_and_gives_same_logits(text_path):
    transformers = pytest.importorskip("transformers")
    directory = train(text_path, "run", **NEW_MODEL)
    reference, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    inputs = transformers.AutoTokenizer.from_pretrained(directory)("The goods [MASK] awful", return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == BertTokenizer.from_pretrained(directory).encode("The goods [MASK] awful")
    assert_close(BertForMaskedLM.from_pretrained(directory)(**inputs).logits, reference(**inputs).logits)


def test_fast_recipe_learns_from_neighbours_before_original_recipe(tmp_path):
    """The text is a random sequence of pairs of words, so that only a neighbour tells which word is masked."""
    generator = random.Random(0)
    documents = [" ".join(f"a{index} b{index}" for index in generator.choices(range(10), k=15)) for _ in range(400)]
    (tmp_path / "text.txt").write_text("\n\n".join(documents))
    options = NEW_MODEL | {"shape": "1x128x32", "max_steps": 60, "eval_every": 60, "batch_size": 8}
    fast_loss = read_metrics(train(tmp_path / "text.txt", "fast", **options))["dev"]["loss"]
    original_loss = read_metrics(train(tmp_path / "text.txt", "original", recipe="original", **options))["dev"]["loss"]
    assert fast_loss < original_loss - 1


def test_single_token_trains_and_empty_file_is_named(text_path):
    text_path.write_text("a")
    assert all(weight.isfinite().all() for weight in load_weights(train(text_path, "run", **NEW_MODEL)).values())
    text_path.write_text("\n \n")
    with pytest.raises(ValueError, match=r"no text in .*text\.txt"):
        train(text_path, "empty", **NEW_MODEL)


def test_dev_masks_do_not_depend_on_mask_rate(text_path):
    first = read_metrics(train(text_path, "first", mask_rate=0.1, **NEW_MODEL))
    second = read_metrics(train(text_path, "second", mask_rate=0.6, **NEW_MODEL))
    assert first["dev_before"] == second["dev_before"]
    assert first["dev"] != second["dev"]


def test_shape_uses_saved_tokenizer_without_config(text_path, tmp_path):
    tokenizer = train_tokenizer(["The film was good"], 40, do_lower_case=False)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    directory = train(text_path, "run", model=tmp_path / "tokenizer", from_scratch=True, shape="1x32x32")
    assert BertTokenizer.from_pretrained(directory).encode("The film") == tokenizer.encode("The film")


def test_vocab_size_uses_dimensions_of_model(text_path):
    weights = load_weights(train(text_path, "run", model=TOY, from_scratch=True, vocab_size=50))
    assert weights["bert.embeddings.word_embeddings.weight"].shape == (50, 32)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "electra"])
def test_fast_recipe_trains_other_families(text_path, family):
    pytest.importorskip("tokenizers")
    metrics = read_metrics(train(text_path, "run", model=FIXTURES / "families" / family, from_scratch=True))
    assert metrics["dev_before"]["loss"] < 3.5  # the text has 14 distinct words, and the bias has their frequencies


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_new_model_trains_on_device_as_on_cpu(text_path, device):
    expected = load_weights(train(text_path, "cpu", **NEW_MODEL))
    with use_fake_device(device):
        directory = train(text_path, device, device=device, precision="fp32", **NEW_MODEL)
    torch.testing.assert_close(load_weights(directory), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("recipe", "other_recipe"), [("fast", "original"), ("original", "fast")])
def test_run_resumes_with_its_recipe(text_path, recipe, other_recipe):
    expected = load_weights(train(text_path, "uninterrupted", recipe=recipe, **NEW_MODEL))
    interrupt_training(text_path, "run", recipe=recipe, **NEW_MODEL)
    with pytest.raises(ValueError, match=f"began with the {recipe} recipe"):
        train(text_path, "run", resume=True, recipe=other_recipe, **NEW_MODEL)
    actual = load_weights(train(text_path, "run", resume=True, **NEW_MODEL))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_run_from_before_recipes_resumes_with_original_recipe_and_text(text_path, monkeypatch):
    text_path.write_text(" = a = \n\n b <unk>\n\n" + text_path.read_text())
    options = {"model": TOY, "from_scratch": True}
    with monkeypatch.context() as patch:
        patch.setattr(PretrainingRules, "from_fingerprint", lambda _: PretrainingRules(1, "original"))
        expected = load_weights(train(text_path, "uninterrupted", **options))
        interrupt_training(text_path, "run", **options)
    state_path = text_path.parent / "run" / "training_state.pt"
    state = torch.load(state_path)
    for name in ("recipe", "shape", "vocab_size", "pretraining version"):
        del state["identity"][name]
    torch.save(state, state_path)
    with pytest.raises(KeyboardInterrupt):
        train(text_path, "run", resume=True, callbacks=[create_interrupt_callback(5)], **options)
    actual = load_weights(train(text_path, "run", resume=True, **options))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.unix
def test_machines_without_shared_directory_resume_and_report_failures(text_path, tmp_path):
    expected = load_weights(train(text_path, "uninterrupted", **NEW_MODEL))
    interrupt_training(text_path, "run", **NEW_MODEL)
    (tmp_path / "second").mkdir()
    processes = []
    for rank, directory in enumerate([tmp_path, tmp_path / "second"]):
        (directory / "text.txt").write_text(text_path.read_text())
        (directory / "different.txt").write_text(f"rank {rank}")
        command = [sys.executable, "-c", MACHINE_SCRIPT, (tmp_path / "store").as_uri(), str(rank)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        processes.append(subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True))
    try:
        _, second_output = (process.communicate(timeout=100)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    torch.testing.assert_close(load_weights(tmp_path / "run"), expected, atol=1e-5, rtol=0)
    assert "different text in different.txt" in second_output
    assert re.search("lost the connection.*resume=True", second_output)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--shape 1x32x32", "--shape applies only to new weights: also pass --from-scratch"),
        ("--vocab-size 50", "--vocab-size applies only"),
        ("--recipe fast", "--recipe applies only"),
        ("--from-scratch --shape 4x256", "such as 4x256x1024"),
        ("--from-scratch --shape 0x256x1024", "such as 4x256x1024"),
        ("--from-scratch --shape 1x200x8", "multiple of 64"),
        ("--from-scratch --vocab-size 5", "--vocab-size must be above 5"),
        ("--from-scratch --shape 1x32x32 --revision v1", "--revision does not apply"),
    ],
)
def test_invalid_flags_give_error(text_path, tmp_path, capsys, flags, expected):
    status, _, error = run_cli(capsys, "pretrain", "--train", text_path, "--out", tmp_path / "run", *flags.split())
    assert status == 1
    assert expected in error


@pytest.mark.slow
def test_example_fills_mask_and_classifies(tmp_path, monkeypatch, capsys):
    arguments = ["--shape", "1x32x32", "--max-steps", "3", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["pretrain_from_scratch.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "pretrain_from_scratch.py"), run_name="__main__")
    assert re.search(r"Held-out loss.*\[MASK\].*Test accuracy", capsys.readouterr().out, re.DOTALL)
