"""Protection of the files that an output directory already contains."""

import pytest

from minibert import BertForSequenceClassification, Classifier
from tests.support.helpers import TOY
from tests.support.training import fit_classifier


def test_fit_and_save_raise_if_output_directory_contains_model(tmp_path):
    classifier = fit_classifier(out=tmp_path, max_steps=1)
    expected = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError):
        fit_classifier(out=tmp_path)
    with pytest.raises(FileExistsError):
        fit_classifier(out=tmp_path, resume=True)
    with pytest.raises(FileExistsError):
        classifier.save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == expected


def test_overwrite_replaces_initial_checkpoint(tmp_path):
    fit_classifier(out=tmp_path, max_steps=1)
    fit_classifier(labels=[0, 1, 2, 3] * 50, model=tmp_path, out=tmp_path, overwrite=True, max_steps=1)
    assert len(Classifier.load(tmp_path).classes_) == 4


def test_fit_raises_if_output_directory_contains_vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("user content")
    with pytest.raises(FileExistsError, match=r"vocab\.txt"):
        fit_classifier(out=tmp_path)


@pytest.mark.parametrize("replaces_model", [False, True])
def test_save_from_callback_preserves_run_files(replaces_model, tokenizer, tmp_path):
    model = BertForSequenceClassification.from_pretrained(TOY, num_labels=2)
    if replaces_model:
        model.save_pretrained(tmp_path)
    removed_paths = set()

    def save_model(_):
        paths = set(tmp_path.rglob("*"))
        assert any(path.name == "training_state.pt" for path in paths)
        Classifier(model, tokenizer, "cpu").save(tmp_path, overwrite=True)
        removed_paths.update(paths - set(tmp_path.rglob("*")))

    fit_classifier(model=model, out=tmp_path, overwrite=True, callbacks=[save_model], max_steps=1)
    assert not removed_paths
    assert not list(tmp_path.rglob("training_state.pt"))
