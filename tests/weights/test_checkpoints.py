"""Loading every PyTorch checkpoint format, and saving."""

import argparse
import json
import os
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from minibert import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel, BertTokenizer, Classifier
from minibert.weights.key_mapping import standardize_keys
from tests.support.helpers import (
    TINY,
    TOY,
    assert_close,
    copy_checkpoint,
    download_model,
    load_reference,
    load_weights,
    run_cli,
)

INPUTS = load_reference("inputs")
LOGITS = load_reference("BertForSequenceClassification/out")["logits"]
WORD_EMBEDDINGS_KEY = "bert.embeddings.word_embeddings.weight"


@pytest.fixture
def model_directory(tmp_path):
    """A copy of the toy checkpoint without its weights."""
    return copy_checkpoint(TOY, tmp_path / "model", ["*.safetensors"])


def compute_logits(source, **options):
    return BertForSequenceClassification.from_pretrained(source, **options)(**INPUTS).logits


def convert_to_legacy_keys(state):
    renamed = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for key, tensor in state.items()
    }
    return renamed | {"bert.embeddings.position_ids": torch.arange(64)[None]}


def create_lightning_checkpoint(prefix, state):
    return {"state_dict": {prefix + name: state[name] for name in state}, "hyper_parameters": argparse.Namespace(lr=1)}


@pytest.mark.parametrize(
    ("filename", "convert_state"),
    [
        ("pytorch_model.bin", dict),
        ("pytorch_model.bin", convert_to_legacy_keys),
        ("best.pt", lambda state: {f"module.{name}": tensor for name, tensor in state.items()}),
        ("bert.ckpt", lambda state: {name.removeprefix("bert."): tensor for name, tensor in state.items()}),
        ("epoch3.pth", lambda state: {"epoch": 3, "model_state_dict": state}),
        ("model.ckpt", partial(create_lightning_checkpoint, "model.")),
        ("model.ckpt", partial(create_lightning_checkpoint, "bert.")),
        ("model.ckpt", partial(create_lightning_checkpoint, "net.module.")),
        ("compiled.pt", lambda state: {name.replace(".0.", ".0._orig_mod."): state[name] for name in state}),
    ],
)
@pytest.mark.parametrize("is_zipped", [True, False])
def test_pickled_formats_load(model_directory, filename, convert_state, is_zipped):
    torch.save(convert_state(load_weights(TOY)), model_directory / filename, _use_new_zipfile_serialization=is_zipped)
    (model_directory / "config.json").rename(model_directory / "bert_config.json")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            torch.load(model_directory / filename, weights_only=True)
    except pickle.UnpicklingError:  # the newest torch rejects the old format
        assert not is_zipped
        with pytest.raises(ValueError, match=r"before PyTorch 1\.6.*minibert convert"):
            compute_logits(model_directory)
        return
    assert_close(compute_logits(model_directory), LOGITS)
    assert_close(compute_logits(model_directory / filename), LOGITS)


def test_gamma_is_renamed_under_layernorm_only():
    assert list(standardize_keys({"head.gamma": 0, "x.LayerNorm.beta": 0})) == ["head.gamma", "x.LayerNorm.bias"]


@pytest.mark.parametrize(("filename", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_load_only_from_their_directory(model_directory, filename, save):
    state = load_weights(TOY)
    index_path = model_directory / f"{filename}.index.json"
    files = {name: f"{index % 2}-{filename}" for index, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, model_directory / file)
    index_path.write_text(json.dumps({"weight_map": files}))
    assert_close(compute_logits(model_directory), LOGITS)
    for outside_path in (f"../{filename}", str(TOY / "model.safetensors")):
        index_path.write_text(json.dumps({"weight_map": {WORD_EMBEDDINGS_KEY: outside_path}}))
        with pytest.raises(ValueError, match="outside its directory"):
            compute_logits(model_directory)


@pytest.mark.parametrize("name", [WORD_EMBEDDINGS_KEY, "bert.encoder.layer.0.attention.self.key.bias"])
def test_missing_or_misshapen_encoder_tensor_raises(model_directory, name):
    state = load_weights(TOY)
    for invalid_state in (state | {name: state[name][:-1].clone()}, {key: state[key] for key in state if key != name}):
        save_file(invalid_state, model_directory / "model.safetensors")
        with pytest.raises(ValueError, match=name):
            compute_logits(model_directory, ignore_mismatched_sizes=True)


def test_warning_lists_only_newly_initialized_heads(model_directory, caplog):
    BertModel.from_pretrained(TOY)
    assert not caplog.records
    save_file(
        {key: tensor for key, tensor in load_weights(TOY).items() if "classifier" not in key and "pooler" not in key},
        model_directory / "model.safetensors",
    )
    model = BertForSequenceClassification.from_pretrained(model_directory)
    assert len(caplog.records) == 1
    assert "bert.pooler.dense, classifier" in caplog.text
    assert 0 < model.classifier.weight.abs().max() <= 0.04
    assert not model.classifier.bias.any()
    with pytest.raises(ValueError, match=r"no trained bert\.pooler\.dense, classifier"):
        Classifier.load(model_directory)
    with pytest.raises(ValueError, match="no trained"):
        Classifier(model, BertTokenizer.from_pretrained(model_directory)).predict(["good"])


def test_decoder_remains_tied_after_resize_and_reload(tmp_path):
    model = BertForMaskedLM.from_pretrained(TOY)
    expected = model(**INPUTS).logits
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 3)
    model.save_pretrained(tmp_path)
    for variant in (
        model,
        BertForMaskedLM.from_pretrained(tmp_path),
        BertForMaskedLM.from_pretrained(tmp_path, dtype="float64"),
    ):
        assert variant.get_output_embeddings().weight is variant.get_input_embeddings().weight
        assert variant.cls.predictions.decoder.bias is variant.cls.predictions.bias
        assert variant(**INPUTS).logits.shape[-1] == size + 3
        assert_close(variant(**INPUTS).logits[..., :size], expected)


def test_untied_decoder_survives_save(model_directory, tmp_path):
    decoder = torch.randn_like(load_weights(TOY)[WORD_EMBEDDINGS_KEY])
    save_file(load_weights(TOY) | {"cls.predictions.decoder.weight": decoder}, model_directory / "model.safetensors")
    BertForMaskedLM.from_pretrained(model_directory).save_pretrained(tmp_path)
    assert_close(BertForMaskedLM.from_pretrained(tmp_path).get_output_embeddings().weight, decoder, 0)


def test_unknown_config_keys_are_saved_and_unknown_overrides_raise(tmp_path):
    BertModel.from_pretrained(copy_checkpoint(TOY, tmp_path / "a", directionality="bidi")).save_pretrained(
        tmp_path / "b"
    )
    assert BertConfig.from_pretrained(tmp_path / "b").directionality == "bidi"
    with pytest.raises(TypeError, match="num_label"):
        BertModel.from_pretrained(TOY, num_label=3)


@pytest.mark.parametrize(
    "setting",
    [{"model_type": "albert"}, {"position_embedding_type": "relative_key"}, {"is_decoder": True},
     {"hidden_act": "mish"}, {"hidden_size": 10**9}, {"num_hidden_layers": 10**7}, {"num_labels": 10**12},
     {"vocab_size": "many"}],
)  # fmt: skip
def test_unsupported_or_invalid_settings_raise(tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        BertModel.from_pretrained(copy_checkpoint(TOY, tmp_path, **setting))


def test_id2label_survives_save(tmp_path):
    names = dict(enumerate(["体育", "b", "c", "d"]))
    model = BertForSequenceClassification.from_pretrained(TOY, id2label=names)
    model.save_pretrained(tmp_path)
    assert BertConfig.from_pretrained(tmp_path).id2label == names
    assert_close(compute_logits(tmp_path), model(**INPUTS).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loads_as_fp32_in_eval_mode(model_directory, dtype):
    save_file(
        {name: tensor.to(dtype) for name, tensor in load_weights(TOY).items()}, model_directory / "model.safetensors"
    )
    model = BertModel.from_pretrained(model_directory)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert not any(module.training for module in model.modules())
    assert BertModel.from_pretrained(model_directory, dtype="auto").dtype == dtype


def test_gelu_is_erf_unless_overridden():
    x = torch.linspace(-3, 3, 50)
    erf = BertModel.from_pretrained(TOY).encoder.layer[0].intermediate
    tanh = BertModel.from_pretrained(TOY, hidden_act="gelu_new").encoder.layer[0].intermediate
    assert_close(erf.intermediate_act_fn(x), x * (1 + torch.erf(x / 2**0.5)) / 2, 1e-6)
    assert_close(
        tanh.intermediate_act_fn(x), x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2, 1e-6
    )


def test_unaligned_tensors_load(model_directory):
    content = (TOY / "model.safetensors").read_bytes()
    size = int.from_bytes(content[:8], "little")
    (model_directory / "model.safetensors").write_bytes(
        (size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :]
    )
    assert all(parameter.data_ptr() % 4 == 0 for parameter in BertModel.from_pretrained(model_directory).parameters())
    assert_close(compute_logits(model_directory), LOGITS)


def test_pickled_objects_raise_without_running_code(model_directory):
    class CodeOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(model_directory / "ran"),)

    torch.save({"weight": CodeOnLoad()}, model_directory / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*could run code"):
        compute_logits(model_directory)
    assert not (model_directory / "ran").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_lfs_pointer_or_truncated_file_raises(model_directory, name):
    (save_file if name.endswith("tensors") else torch.save)(load_weights(TOY), model_directory / name)
    contents = {
        "truncated": (model_directory / name).read_bytes()[:-999],
        "LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    for cause, content in contents.items():
        (model_directory / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name} is.*{cause}"):
            compute_logits(model_directory)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_overwriting_the_file_does_not_change_a_loaded_model(model_directory, name):
    path = model_directory / name
    (save_file if name.endswith("tensors") else torch.save)(load_weights(TOY), path)
    model = BertForSequenceClassification.from_pretrained(model_directory)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(model(**INPUTS).logits, LOGITS)


def test_missing_directory_error_lists_existing_files(model_directory, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no such file or directory.*Found in .*model"):
        compute_logits(str(model_directory) + "l")
    with pytest.raises(FileNotFoundError, match=r"no weights.*config\.json, vocab\.txt"):
        compute_logits(model_directory)
    monkeypatch.chdir(model_directory.parent)
    with pytest.raises(FileNotFoundError, match=r"modell: no such directory.*Found in \.: model"):
        compute_logits("modell", local_files_only=True)


@pytest.mark.live
@pytest.mark.slow
def test_cached_model_loads_offline():
    download_model(TINY)
    code = f"from minibert import *; print(len(Embedder.load({TINY!r}).tokenizer))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "1"}).strip()
        == b"30522"
    )


def test_failed_save_preserves_old_model(tmp_path, monkeypatch):
    model = BertForSequenceClassification.from_pretrained(copy_checkpoint(TOY, tmp_path))
    model.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(_, path, __):
        path.write_bytes(b"incomplete")
        raise OSError("no space left")

    monkeypatch.setattr("minibert.weights.checkpoint.save_file", raise_disk_full)
    model.config.hidden_act = "relu"
    with pytest.raises(OSError, match="no space"):
        model.save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert_close(model(**INPUTS).logits, LOGITS)


@pytest.mark.slow
def test_convert_output_loads_in_transformers(model_directory, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    torch.save(
        {
            f"module.{key}": tensor.clone()
            for key, tensor in convert_to_legacy_keys(load_weights(TOY)).items()
            if "qa_" not in key
        },
        model_directory / "best.pt",
    )
    assert run_cli(capsys, "convert", model_directory / "best.pt", "--out", tmp_path / "new")[0] == 0
    assert_close(
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "new")(**INPUTS).logits, LOGITS
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new").tokenize("Unable") == ["un", "##able"]
    status, _, error = run_cli(capsys, "convert", model_directory, "--out", tmp_path / "new")
    assert status == 1
    assert "--overwrite" in error


def test_partial_key_prefix_raises(model_directory):
    state = {f"model.{name}": tensor for name, tensor in load_weights(TOY).items()}
    torch.save(state | {"head.weight": torch.ones(2, 3)}, model_directory / "model.ckpt")
    with pytest.raises(ValueError, match=r"prefix 'model\.', but head\.weight"):
        compute_logits(model_directory)
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


@pytest.mark.slow
def test_adapter_beside_weights_is_applied_and_a_save_deletes_it(tmp_path):
    peft = pytest.importorskip("peft")
    directory = copy_checkpoint(TOY, tmp_path / "model")
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    adapted = peft.get_peft_model(BertForSequenceClassification.from_pretrained(directory), config).eval()
    adapted.save_pretrained(directory)
    for source in (directory, directory / "model.safetensors", directory / "adapter_model.safetensors"):
        assert_close(compute_logits(source), adapted(**INPUTS).logits)
    base_model = BertForSequenceClassification.from_pretrained(directory, ignore_adapter=True)
    assert_close(base_model(**INPUTS).logits, compute_logits(TOY))
    BertForSequenceClassification.from_pretrained(directory).save_pretrained(directory)
    assert_close(compute_logits(directory), adapted(**INPUTS).logits)
    assert not list(directory.glob("adapter_*"))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_save_pretrained_deletes_previous_weights(tmp_path, safe_serialization):
    for name in ("model.safetensors", "pytorch_model.bin"):
        (tmp_path / name).write_text("previous")
        (tmp_path / f"shard-{name}").write_text("previous")
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": {WORD_EMBEDDINGS_KEY: f"shard-{name}"}}))
    (tmp_path / "vectors.safetensors").write_text("the user's")
    BertForSequenceClassification.from_pretrained(TOY).save_pretrained(tmp_path, safe_serialization=safe_serialization)
    weights_name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    assert set(os.listdir(tmp_path)) == {"config.json", weights_name, "vectors.safetensors"}
    assert_close(compute_logits(tmp_path), LOGITS)


@pytest.mark.unix
@pytest.mark.slow
def test_model_sharded_with_fsdp2_saves_a_standard_checkpoint(model_directory, tmp_path, request, monkeypatch):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    model = BertForSequenceClassification.from_pretrained(TOY)
    model.bert.encoder.layer[0] = checkpoint_wrapper(model.bert.encoder.layer[0])
    mesh = init_device_mesh("cpu", (1,))
    for module in [*model.bert.encoder.layer, model]:
        fully_shard(module, mesh=mesh)
    with pytest.raises(ValueError, match="full_state_dict=True"):
        model.save_pretrained(model_directory)
    model.save_pretrained(
        model_directory, state_dict=get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    )
    assert BertConfig.from_pretrained(model_directory).architectures == ["BertForSequenceClassification"]
    assert_close(Classifier.load(model_directory, "cpu").model(**INPUTS).logits, LOGITS)


def test_config_that_records_fsdp2_classes_loads(tmp_path):
    recorded = {"": "FSDPBertForSequenceClassification", "bert.encoder.layer.0": "FSDPBertLayer"}
    copy_checkpoint(TOY, tmp_path, architectures=[recorded[""]], minibert_custom_modules=recorded)
    assert_close(Classifier.load(tmp_path, "cpu").model(**INPUTS).logits, LOGITS)
    copy_checkpoint(TOY, tmp_path, minibert_custom_modules={"bert.encoder.layer.0": "FSDPLocalLayer"})
    with pytest.raises(ValueError, match="LocalLayer"):
        compute_logits(tmp_path)
