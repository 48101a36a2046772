"""The notes and the HTML report of a classification run."""

import re

import pytest

from minibert import format_report, read_examples
from tests.support.helpers import write_reviews
from tests.support.training import fit_classifier, get_notes


def test_notes_report_truncation_unknown_tokens_duplicates_and_constant_predictions():
    dev = (["a", "b", "c"], ["x", "y", "x"])
    classifier = fit_classifier(["☃ a b c d e", "a"] * 10, ["x", "y"] * 10, dev=dev, max_length=5, lr=1e-9, max_steps=1)
    notes = get_notes(classifier)
    assert re.search(r"\b10 of 20\b.*truncated", notes)
    assert re.search(r"14\.\d+%.*\[UNK\]", notes)
    assert re.search(r"\b1 of 3\b.*duplicate", notes)
    assert classifier.metrics["dev"]["rows"] == 2
    (only_label,) = {prediction.label for prediction in classifier.predict(["b", "c"])}
    assert re.search(f"predicts.*{only_label!r}", notes)


def test_html_report_escapes_texts_and_labels(tmp_path):
    pytest.importorskip("matplotlib")
    markup = "<script>alert(1)</script>"
    class_names = [markup + '"', "b"]
    dev = ([markup] * 2, class_names)
    fit_classifier(labels=class_names * 100, dev=dev, out=tmp_path, max_steps=2, report_texts=True)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt;</td>" in html
    assert "<svg" in html
    assert not re.search(r'(src|href)="[^#]', html)


@pytest.mark.parametrize("metric", ["f1", "mcc"])
def test_f1_and_mcc_select_checkpoint_and_reports_name_positive_class(metric):
    classifier = fit_classifier(metric=metric, max_steps=2)
    assert f"best dev {metric} is saved" in get_notes(classifier)
    assert "The positive class of f1 is pos." in format_report(classifier.metrics["dev"])
    assert "The positive class of f1 is pos." in classifier._repr_html_()


def test_save_writes_reports_only_for_unchanged_weights(tmp_path):
    path = write_reviews(tmp_path / "test.tsv", 40)
    path.write_text(path.read_text() + "good <b>\tneg\n")
    classifier = fit_classifier(test=read_examples(path), report_texts=True, epochs=6)
    classifier.save(tmp_path / "saved")
    html = (tmp_path / "saved" / "report.html").read_text(encoding="utf-8")
    assert "<td class=number>42</td><td>neg</td><td>pos</td>" in html
    assert "good &lt;b&gt;" in html
    assert "confidence interval" in html
    assert "coverage" in html
    assert "dev smoothed_loss" not in html
    assert "confidence interval" in classifier._repr_html_()
    assert "2 classes" in repr(classifier)

    (tmp_path / "report.html").write_text("user content")
    classifier.save(tmp_path)
    assert (tmp_path / "report.html").read_text() == "user content"
    assert not (tmp_path / "metrics.json").exists()

    classifier.model.classifier.bias.data += 1
    classifier.save(tmp_path / "saved", overwrite=True)
    assert not (tmp_path / "saved" / "report.html").exists()
