"""Directories of splits, and directories with a subdirectory for each class."""

import pytest

from minibert import read_examples, read_splits
from minibert.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from minibert.data.splits import find_splits
from tests.data.helpers import CSV
from tests.support.helpers import TOY, get_shared_path, run_cli

TABLE = "text,label\ngood,x\nbad,y\n"


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def test_each_subdirectory_is_a_class(tmp_path, caplog):
    texts = {"pos/1.txt": "\ufeffgood,\r\n\r\nreally\r\n", "pos/2019/2": "fine", "neg/1.txt": 'a\t"bad'}
    system_files = {"pos/.DS_Store": b"\0", "neg/Thumbs.db": b"\0", ".git/HEAD": "x", "__MACOSX/pos/1.txt": "x"}
    examples = read_examples(write_files(tmp_path, texts | system_files | {"README": "about"}))
    assert examples.texts == ['a\t"bad', "good,\n\nreally", "fine"]
    assert examples.labels == ["neg", "pos", "pos"]
    assert "not used: README." in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"1.txt": "a"}, "a subdirectory for each class"),
        ({"pos/1.txt": b"a\n\xff"}, r"1\.txt, line 2: .*`encoding`"),
        ({"data/train.csv": TABLE}, r"train\.csv is a table"),
    ],
)
def test_invalid_class_directory_is_an_error(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read_examples(write_files(tmp_path, contents))


def test_splits_can_be_class_directories(tmp_path):
    write_files(tmp_path, {"train/pos/1": "a", "train/neg/1": "b", "train/unsup/1": "c", "test/pos/1": "d"})
    splits = read_splits(tmp_path, missing_label="unsup")
    assert splits["train"].labels == ["neg", "pos", "#N/A"]
    assert splits["test"].texts == ["d"]


@pytest.mark.parametrize("pattern", ["{}-v2.0.json", "{}_v1.1.json"])
def test_find_splits_matches_versioned_names(tmp_path, pattern):
    expected = {split: tmp_path / pattern.format(split) for split in ("train", "dev")}
    assert find_splits(write_files(tmp_path, {path.name: "" for path in expected.values()})) == expected


def test_unused_split_files_are_named(tmp_path, caplog):
    unused_names = ["dev_matched.tsv", "eng.testa", "train.parquet"]
    write_files(tmp_path, dict.fromkeys(["train.tsv", "devices.txt", "train.py", *unused_names], ""))
    assert list(find_splits(tmp_path)) == ["train"]
    assert [path.name for path in sorted(tmp_path.iterdir()) if str(path) in caplog.text] == unused_names


def test_explicit_file_replaces_ambiguous_split(tmp_path, caplog):
    write_files(tmp_path, dict.fromkeys(["train.csv", "dev.csv", "valid.csv"], TABLE))
    assert find_splits(tmp_path, {"dev": tmp_path / "valid.csv"})["dev"].name == "valid.csv"
    assert "dev.csv" in caplog.text
    assert "valid.csv" not in caplog.text


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (["train_text.txt", "train_labels.txt"], "join them into one file"),
        (["pos/1", "neg/1"], "subdirectory is a class"),
    ],
)
def test_missing_training_file_error_gives_remedy(tmp_path, names, remedy):
    with pytest.raises(FileNotFoundError, match=remedy):
        find_splits(write_files(tmp_path, dict.fromkeys(names, "")))


def test_conll_suffix_selects_tagging(tmp_path, capsys):
    write_files(tmp_path, {"train.conll": "cat\tB-PET\nwas\tO\n"})
    arguments = ["--data", tmp_path, "--model", TOY, "--max-steps", 1, "--out", tmp_path / "run"]
    assert "Task: tagging" in run_cli(capsys, "train", *arguments)[2]


@pytest.mark.parametrize(
    ("name", "sizes", "task", "classes", "paired"),
    [
        pytest.param("thucnews", [82_065, 10_000, 10_000], SINGLE_LABEL, 10, False, marks=pytest.mark.slow),
        ("sst2", [67_349, 872], SINGLE_LABEL, 2, False),
        ("banking77", [10_003, 3080], SINGLE_LABEL, 77, False),
        ("mrpc", [3667, 408], SINGLE_LABEL, 2, True),
        ("stsb", [5749, 1500], REGRESSION, 1, True),
        pytest.param("goemotions", [43_410, 5426, 5427], MULTI_LABEL, 28, False, marks=pytest.mark.slow),
        ("imdb", [5000, 2500], SINGLE_LABEL, 2, False),
    ],
)
def test_public_data_sets_are_read_without_options(name, sizes, task, classes, paired):
    splits = read_splits(get_shared_path(f"data/{name}"))
    label_space = LabelSpace.from_examples(splits["train"])
    assert [len(label_space.encode(examples)) for examples in splits.values()] == sizes
    assert label_space.task == task
    assert len(label_space.classes) == classes
    assert bool(splits["train"].pairs) == paired


def test_unlabelled_test_file_is_skipped(create_file, caplog):
    create_file("train.csv", CSV)
    test_path = create_file("test.csv", "id,text\n1,a\n")
    assert list(read_splits(test_path.parent)) == ["train"]
    assert "not scored" in caplog.text


@pytest.mark.parametrize("name", ["{}.json", "{}.char.bmes", "{}.csv.gz", "{}-00000-of-00001.parquet", "{}"])
def test_find_splits_matches_file_stem(create_file, name):
    files = {"train": create_file(name.format("train"), ""), "dev": create_file(name.format("validation"), "")}
    for other in ("train.py", "train.log", "trainer.txt", "test_results.tsv"):
        create_file(other, "")
    assert find_splits(files["train"].parent) == files
