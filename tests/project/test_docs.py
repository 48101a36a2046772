"""Run the Python snippets and examples of the docs, parse their commands, and resolve their links."""

import inspect
import json
import re
import runpy
import shlex
import sys
from operator import attrgetter

import pytest

import minibert
from minibert.cli.parser import EXAMPLES, build_parser
from tests.support.helpers import ROOT, TINY, TOY, download_model, generate_reviews

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.live
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_snippets_run(page, tmp_path, monkeypatch):
    code = "\n".join(extract_code_blocks(page, "python"))
    for name in re.findall(r'"((?!runs/)[\w-]+/[\w.-]+)"', code):
        download_model(name)
    monkeypatch.chdir(tmp_path)
    rows = [f"{text},{label}\n" for text, label in zip(*generate_reviews(40), strict=True)]
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(rows))
    exec(compile(code, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_parse(page):
    for command in re.findall(
        r"(?:^|-m |\| )minibert ([^>#\n]+)", "\n".join(extract_code_blocks(page, "sh")), re.MULTILINE
    ):
        assert build_parser().parse_args(shlex.split(command)).handler


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked_page = page.parent / (target or page.name)
        assert linked_page.exists(), target
        headings = re.findall(r"^#+ (.*)", linked_page.read_text(encoding="utf-8"), re.M)
        if anchor:
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_api_reference_lists_every_export():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in minibert.__all__ if not re.search(rf"(`|^){name}\b", text, re.M)] == []


def test_api_reference_signatures_match_code():
    lines = re.sub(r"\n +", " ", "".join(extract_code_blocks(ROOT / "docs" / "api.md", "text"))).splitlines()
    assert len(lines) > 40
    for line in lines:
        name = line.partition("(")[0]
        parameters = inspect.signature(attrgetter(name)(minibert)).parameters.values()
        unannotated = [
            parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
        ]
        assert line == f"{name}{inspect.Signature(unannotated)}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script_name", "arguments", "expected_output"),
    [
        ("classify.py", ["--epochs", "1"], "penalties"),
        ("cnn_head.py", [], "Prediction(label="),
        ("local_attention.py", [], "Prediction(label="),
        ("log_to_tensorboard.py", [], "--logdir runs/tensorboard"),
        ("search.py", [], "Question: "),
        ("fill_mask.py", [], "mask 2:"),
        ("explain.py", [], "What each token adds"),
        ("attention_maps.py", [], "attention.png"),
        ("continue_pretraining.py", [], "Held-out loss"),
    ],
)
def test_examples_run(script_name, arguments, expected_output, tmp_path, monkeypatch, capsys):
    pytest.importorskip("tensorboard" if "tensorboard" in script_name else "matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script_name, "--model", str(TOY), *arguments])
    runpy.run_path(str(ROOT / "examples" / script_name), run_name="__main__")
    assert expected_output in capsys.readouterr().out


@pytest.mark.slow
def test_classify_example_reads_data_directory_and_reports_class_names(tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "class.txt").write_text("差评\n好评\n", encoding="utf-8")
    for seed, (split, count) in enumerate({"train": 640, "dev": 30, "test": 50}.items()):
        rows = (f"{text}\t{int(label == 'pos')}\n" for text, label in zip(*generate_reviews(count, seed), strict=True))
        (tmp_path / "data" / f"{split}.txt").write_text("".join(rows))
    arguments = ["--data", tmp_path, "--model", TOY, "--lr", 5e-3, "--epochs", 12, "--out", tmp_path / "run"]
    monkeypatch.setattr(sys, "argv", ["classify.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "classify.py"), run_name="__main__")
    assert re.search(r"test \(4\d rows\): accuracy (0\.9|1\.0).*好评", capsys.readouterr().out, re.DOTALL)
    settings = json.loads((tmp_path / "run" / "metrics.json").read_text(encoding="utf-8"))["training"]["settings"]
    assert settings["batch_size"] == 64
    assert settings["max_length"] == 32
    assert settings["patience"] == 1000
    assert minibert.Classifier.load(tmp_path / "run").predict("a good film").label == "好评"
    with pytest.raises(SystemExit, match="--overwrite"):
        runpy.run_path(str(ROOT / "examples" / "classify.py"), run_name="__main__")


@pytest.mark.parametrize("command", EXAMPLES)
def test_command_help_example_parses(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, "--help"])
    example = re.search(r"example:\n  minibert (.*)", capsys.readouterr().out)[1]
    assert example.startswith(command)
    assert build_parser().parse_args(shlex.split(example)).handler


@pytest.mark.live
def test_default_options_learn_sample_data():
    classifier = minibert.Classifier.fit(
        minibert.read_examples(ROOT / "examples" / "sample.tsv"), model=download_model(TINY), quiet=True
    )
    assert classifier.metrics["dev"]["accuracy"] > 0.6  # chance is 1 in 6
