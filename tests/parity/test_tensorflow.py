"""Compare models from TensorFlow checkpoints with the outputs that TensorFlow computed."""

import hashlib
import shutil

import cramjam
import numpy as np
import pytest
import torch

import minibert
from minibert.weights import key_mapping, tensorflow
from minibert.weights.checkpoint import read_tensors
from minibert.weights.source import CheckpointSource
from tests.support.helpers import (
    CHINESE,
    GOOGLE_TOY,
    assert_close,
    copy_checkpoint,
    download_model,
    get_shared_path,
    run_cli,
)


def load_recorded_tensors(directory):
    expected = {name: torch.from_numpy(array) for name, array in np.load(directory / "expected.npz").items()}
    return {name: expected.pop(name).long() for name in ("input_ids", "attention_mask", "token_type_ids")}, expected


@pytest.mark.parametrize("source_type", ["directory", "prefix", "index", "zip", "converted"])
def test_sharded_squad_checkpoint_matches_tensorflow(source_type, tmp_path, capsys):
    source = {"prefix": GOOGLE_TOY / "model.ckpt-7", "index": GOOGLE_TOY / "model.ckpt-7.index"}.get(
        source_type, GOOGLE_TOY
    )
    if source_type == "zip":
        source = shutil.make_archive(tmp_path / "bert", "zip", GOOGLE_TOY.parent, GOOGLE_TOY.name)
    if source_type == "converted":
        source = tmp_path / "new"
        assert run_cli(capsys, "convert", GOOGLE_TOY, "--out", source, "--hidden-act", "gelu")[0] == 0
    inputs, expected = load_recorded_tensors(GOOGLE_TOY)
    options = {} if source_type == "converted" else {"hidden_act": "gelu"}  # the activation that TensorFlow used
    output = minibert.BertForQuestionAnswering.from_pretrained(source, **options)(**inputs)
    assert_close(torch.stack([output.start_logits, output.end_logits], -1), expected["spans"])
    output = minibert.BertModel.from_pretrained(source, **options)(**inputs)
    assert_close(output.last_hidden_state, expected["last_hidden_state"])
    if source_type != "converted":  # a question-answering model has no pooler
        assert_close(output.pooler_output, expected["pooler_output"])
    assert minibert.BertTokenizer.from_pretrained(source).tokenize("A b") == ["a", "b"]


def test_latest_checkpoint_of_run_is_loaded(tmp_path):
    (copy_checkpoint(GOOGLE_TOY, tmp_path) / "model.ckpt-0.index").write_bytes(b"never read")
    assert "qa_outputs.weight" in read_tensors(CheckpointSource(tmp_path))


def test_corrupt_or_missing_shard_raises(tmp_path):
    shard = copy_checkpoint(GOOGLE_TOY, tmp_path) / "model.ckpt-7.data-00001-of-00003"
    content = shard.read_bytes()
    for cause, corrupt_content in {"fails its checksum": b"?" + content[1:], "is truncated": content[:40]}.items():
        shard.write_bytes(corrupt_content)
        with pytest.raises(ValueError, match=f"data-00001.*{cause}"):
            minibert.BertModel.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="data-00001-of-00003 is missing"):
        minibert.BertModel.from_pretrained(tmp_path)


def test_snappy_block_is_decompressed():
    block = (
        bytes([0, 3, 1]) + b"keyA" + bytes([2, 1, 1]) + b"gB" + (0).to_bytes(4, "little") + (1).to_bytes(4, "little")
    )
    stored = bytes(cramjam.snappy.compress_raw(block)) + b"\x01"
    table = stored + tensorflow.compute_masked_crc32c(stored).to_bytes(4, "little")
    handle = tensorflow._Cursor(bytes([0, len(stored) - 1]))
    assert list(tensorflow._read_records(table, handle)) == [(b"key", b"A"), (b"keg", b"B")]


def test_pretrained_toy_matches_tensorflow():
    directory = get_shared_path("checkpoints/toy_pretrained")
    inputs, expected = load_recorded_tensors(directory)
    model = minibert.BertForPreTraining.from_pretrained(directory, hidden_act="gelu_new")
    outputs = [*model.bert(**inputs).values(), *model(**inputs).values()]
    for actual, name in zip(outputs, ("last_hidden_state", "pooler_output", "mlm_logits", "nsp_logits"), strict=True):
        assert_close(actual, expected[name])


def test_finetuned_toy_defaults_to_tanh_gelu():
    directory = get_shared_path("checkpoints/toy_finetuned")
    inputs, expected = load_recorded_tensors(directory)
    assert_close(minibert.BertForSequenceClassification.from_pretrained(directory)(**inputs).logits, expected["logits"])


def test_gelu_choice_is_logged_once_and_saved(tmp_path, caplog):
    minibert.convert(GOOGLE_TOY, tmp_path)
    assert len(caplog.records) == 1
    assert "its GELU is tanh" in caplog.text
    assert minibert.BertModel.from_pretrained(tmp_path, add_pooling_layer=False).config.hidden_act == "gelu_new"
    assert minibert.BertModel.from_pretrained(GOOGLE_TOY, hidden_act="gelu").config.hidden_act == "gelu"
    assert len(caplog.records) == 1
    assert minibert.BertModel.from_pretrained(get_shared_path("checkpoints/toy_pretrained")).config.hidden_act == "gelu"
    assert "2018 GELU, erf" in caplog.text


@pytest.mark.parametrize("prefix", ["finetuned_index/model.ckpt-103", "snappy_index/bert_model.ckpt"])
def test_published_indexes_contain_every_encoder_tensor(prefix):
    _, entries = tensorflow.read_index(get_shared_path("checkpoints") / prefix)
    actual = key_mapping.standardize_keys(
        key_mapping.convert_google_keys(
            {
                name: torch.empty(entry.shape, device="meta")
                for name, entry in entries.items()
                if key_mapping.is_google_weight(name)
            }
        )
    )
    with torch.device("meta"):
        expected = minibert.BertForPreTraining(minibert.BertConfig()).state_dict()
    assert (
        {name for name in expected if name.startswith("bert.")}
        <= actual.keys()
        <= {*expected, "classifier.weight", "classifier.bias"}
    )


def test_large_half_precision_and_partitioned_bundles():
    directory = get_shared_path("checkpoints/bundles")
    assert len(tensorflow.read_variables(directory / "many", lambda _: True)) == 3000
    _, entries = tensorflow.read_index(directory / "sharded")
    supported_names = {
        name for name, entry in entries.items() if entry.dtype in tensorflow.DTYPES and not entry.partitioned
    }
    assert {torch.float16, torch.bfloat16} & {
        tensor.dtype
        for tensor in tensorflow.read_variables(directory / "sharded", supported_names.__contains__).values()
    }
    with pytest.raises(ValueError, match="partitioned"):
        tensorflow.read_variables(directory / "sharded", lambda name: entries[name].partitioned)


@pytest.mark.live
def test_chinese_checkpoint_rebuilt_from_hub_matches_google(tmp_path):
    expected = read_tensors(CheckpointSource(download_model(CHINESE)))
    shutil.copyfile(
        get_shared_path("checkpoints/chinese_base_index/bert_model.ckpt.index"), tmp_path / "bert_model.ckpt.index"
    )
    shutil.copyfile(download_model(CHINESE) / "config.json", tmp_path / "bert_config.json")
    shard = tmp_path / "bert_model.ckpt.data-00000-of-00001"
    with shard.open("wb+") as file:
        for name, entry in tensorflow.read_index(tmp_path / "bert_model.ckpt")[1].items():
            (key,) = key_mapping.standardize_keys(
                key_mapping.convert_google_keys({name: torch.empty(entry.shape, device="meta")})
            )
            file.seek(entry.offset)
            file.write((expected[key].T if name.endswith("kernel") else expected[key]).numpy().tobytes())
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    assert digest == "756699356b78ad0ef1ca9ba6528297bcb3dd1aef5feadd31f4775d7c7fc989ba"
    for name, parameter in minibert.BertForPreTraining.from_pretrained(tmp_path).named_parameters():
        assert torch.equal(parameter, expected[name]), name
    shard.unlink()
