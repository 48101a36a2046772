"""A directory saved by sentence-transformers gives the same results, or raises an error that names the setting."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch

import minibert
from minibert import Classifier, Embedder, PairScorer
from tests.support.helpers import TOY, assert_close, copy_checkpoint, generate_reviews

sentence_transformers = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

pytestmark = pytest.mark.slow  # importing sentence-transformers takes several seconds

TEXTS = [*generate_reviews(6)[0], "", "The GOOD cat [SEP] was", " ".join(generate_reviews(9)[0])]
PROMPT = {"prompts": {"query": "a very good "}, "default_prompt_name": "query"}


def update_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def save_reference_model(directory, *extra_modules, pooling="mean", include_prompt=True, **options):
    all_modules = [
        modules.Transformer(str(TOY), max_seq_length=12),
        modules.Pooling(32, pooling, include_prompt),
        *extra_modules,
    ]
    sentence_transformers.SentenceTransformer(modules=all_modules, device="cpu", **options).save(
        str(directory), create_model_card=False
    )


def create_legacy_layout(directory):
    save_reference_model(directory, modules.Normalize(), pooling="cls")
    (directory / "0_Transformer").mkdir()
    for name in (
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "sentence_bert_config.json",
    ):
        shutil.move(directory / name, directory / "0_Transformer")
    entries = json.loads((directory / "modules.json").read_text())
    (directory / "modules.json").write_text(json.dumps([entries[0] | {"path": "0_Transformer"}, *entries[1:]]))


def use_changed_settings(name, **settings):
    def create_directory(directory):
        save_reference_model(directory)
        update_json(directory / name, **settings)

    return create_directory


def create_lowercasing_encoder(directory):
    use_changed_settings("tokenizer_config.json", do_lower_case=False)(directory)
    update_json(directory / "sentence_bert_config.json", do_lower_case=True)


def create_residual_dense(directory):
    save_reference_model(directory, modules.Dense(32, 32))
    update_json(directory / "2_Dense" / "config.json", use_residual=True)


def use_legacy_config_name(family):
    def create_directory(directory):
        use_changed_settings("sentence_bert_config.json", max_seq_length=6)(directory)
        (directory / "sentence_bert_config.json").rename(directory / f"sentence_{family}_config.json")

    return create_directory


def use_custom_module_type(index, import_path):
    def create_directory(directory):
        save_reference_model(directory)
        entries = json.loads((directory / "modules.json").read_text())
        entries[index]["type"] = import_path
        (directory / "modules.json").write_text(json.dumps(entries))

    return create_directory


DIRECTORY_FACTORIES = {
    "truncate_dim": lambda directory: save_reference_model(directory, modules.Normalize(), truncate_dim=7),
    "dense": lambda directory: save_reference_model(
        directory,
        modules.Dense(32, 9),
        modules.Normalize(),
        modules.Dense(9, 5, False, torch.nn.Identity()),
        pooling="cls",
    ),
    "prompt": lambda directory: save_reference_model(directory, **PROMPT),
    "mean without the prompt": lambda directory: save_reference_model(directory, include_prompt=False, **PROMPT),
    "cls without the prompt": lambda directory: save_reference_model(
        directory, pooling="cls", include_prompt=False, **PROMPT
    ),
    "max with truncate_dim": lambda directory: save_reference_model(directory, pooling="max", truncate_dim=7),
    "left truncation": use_changed_settings("tokenizer_config.json", truncation_side="left"),
    "another length": use_changed_settings("sentence_bert_config.json", max_seq_length=20),
    "lower case": create_lowercasing_encoder,
    "0_Transformer": create_legacy_layout,
    "sentence_roberta_config.json": use_legacy_config_name("roberta"),
    "sentence_xlm-roberta_config.json": use_legacy_config_name("xlm-roberta"),
}


@pytest.mark.parametrize("case", DIRECTORY_FACTORIES)
def test_embeddings_match_before_and_after_save(case, tmp_path):
    DIRECTORY_FACTORIES[case](tmp_path / "original")
    expected = sentence_transformers.SentenceTransformer(str(tmp_path / "original"), device="cpu").encode(TEXTS)
    Embedder.load(tmp_path / "original").save(tmp_path / "saved")
    minibert.convert(tmp_path / "original", tmp_path / "converted")
    for name in ("original", "saved", "converted"):
        assert_close(Embedder.load(tmp_path / name, "cpu").embed(TEXTS), expected)
    assert_close(
        sentence_transformers.SentenceTransformer(str(tmp_path / "converted"), device="cpu").encode(TEXTS), expected
    )


@pytest.mark.parametrize(
    ("create_directory", "setting_name"),
    [
        (use_changed_settings("sentence_bert_config.json", query_length=5), "query_length"),
        (
            use_changed_settings("sentence_bert_config.json", processing_kwargs={"text": {"max_length": 5}}),
            "processing_kwargs",
        ),
        (use_changed_settings("sentence_bert_config.json", transformer_task="fill-mask"), "transformer_task"),
        (use_changed_settings("config_sentence_transformers.json", model_type="SparseEncoder"), "SparseEncoder"),
        (create_residual_dense, "use_residual"),
        (
            lambda directory: save_reference_model(
                directory, modules.Dense(32, 8, activation_function=torch.nn.Mish())
            ),
            "Mish",
        ),
        (lambda directory: save_reference_model(directory, modules.LayerNorm(32)), "LayerNorm"),
        (lambda directory: save_reference_model(directory, pooling="lasttoken"), "lasttoken"),
        (use_custom_module_type(0, "custom_st.Transformer"), r"custom_st\.Transformer"),
        (use_custom_module_type(1, "custom_st.Pooling"), r"custom_st\.Pooling"),
    ],
)
def test_unsupported_setting_raises_with_its_name(create_directory, setting_name, tmp_path):
    create_directory(tmp_path)
    with pytest.raises(ValueError, match=setting_name):
        Embedder.load(tmp_path).embed(TEXTS)
    if find_spec("onnxscript"):
        with pytest.raises(ValueError, match=setting_name):
            minibert.export_onnx(tmp_path, tmp_path / "model.onnx")


@pytest.mark.parametrize("case", ["dense", "mean without the prompt", "max with truncate_dim"])
def test_onnx_export_outputs_the_sentence_embedding(case, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    DIRECTORY_FACTORIES[case](tmp_path)
    minibert.export_onnx(tmp_path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    settings = json.loads(session.get_modelmeta().custom_metadata_map["embedder.json"])
    texts = [settings["prompt"] + text for text in TEXTS]
    tokenizer = minibert.BertTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=settings["max_length"], return_tensors="np")
    expected = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(session.run(["sentence_embedding"], dict(inputs))[0], expected)
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("label_count", [1, 3])
def test_cross_encoder_applies_prompt_length_truncation_and_activation(label_count, side, tmp_path):
    base = copy_checkpoint(TOY, tmp_path / "base")
    minibert.BertForSequenceClassification.from_pretrained(TOY, num_labels=label_count).save_pretrained(base)
    cross_encoder = sentence_transformers.CrossEncoder(
        str(base), max_length=14, activation_fn=torch.nn.Identity(), **PROMPT
    )
    cross_encoder.save(str(tmp_path / "original"), create_model_card=False)
    update_json(tmp_path / "original" / "tokenizer_config.json", truncation_side=side)
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    expected = sentence_transformers.CrossEncoder(str(tmp_path / "original"), device="cpu").predict(pairs)
    predictor_class = PairScorer if label_count == 1 else Classifier
    method = "score" if label_count == 1 else "decision_function"
    predictor_class.load(tmp_path / "original").save(tmp_path / "saved")
    for name in ("original", "saved"):
        assert_close(getattr(predictor_class.load(tmp_path / name, "cpu"), method)(pairs), expected)
