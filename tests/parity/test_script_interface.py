"""The names and keywords that public scripts use beyond a forward pass, compared with transformers."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import minibert
from minibert import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel, BertTokenizer
from minibert.compatibility.model_methods import split_head_mask
from tests.support.family_checkpoints import get_family_directory
from tests.support.helpers import GOOGLE_TOY, TOY, assert_close, load_reference, load_weights

transformers = pytest.importorskip("transformers")
modeling_bert = pytest.importorskip("transformers.models.bert.modeling_bert")

INPUTS = load_reference("inputs")
LOGITS = load_reference("BertForSequenceClassification/out")["logits"]
STATES = torch.linspace(-2, 2, 2 * 5 * 32).view(2, 5, 32).sin()


@pytest.fixture
def model():
    return BertModel.from_pretrained(TOY)


@pytest.fixture(scope="module")
def reference_tokenizer():
    return transformers.BertTokenizer.from_pretrained(TOY)


@pytest.mark.parametrize(
    ("class_name", "arguments"),
    [
        ("BertOnlyMLMHead", [STATES]),
        ("BertOnlyNSPHead", [STATES[:, 0]]),
        ("BertLMPredictionHead", [STATES]),
        ("BertPredictionHeadTransform", [STATES]),
        ("BertPreTrainingHeads", [STATES, STATES[:, 0]]),
    ],
)
def test_head_module_matches_transformers(class_name, arguments):
    config = transformers.BertConfig.from_pretrained(TOY)
    head = getattr(minibert, class_name)(config)
    reference = getattr(modeling_bert, class_name)(config)
    reference.load_state_dict(head.state_dict())
    torch.testing.assert_close(head(*arguments), reference(*arguments))


def test_replaced_cls_module_is_called():
    model = BertForMaskedLM.from_pretrained(TOY)
    model.cls = nn.Linear(32, 7)
    assert model(**INPUTS).logits.shape == (4, 12, 7)


@pytest.mark.parametrize("passes_config", [False, True])
def test_loading_keywords_of_example_scripts(passes_config):
    hub_keywords = {"cache_dir": None, "revision": "main", "use_auth_token": None, "trust_remote_code": False}
    config = minibert.AutoConfig.from_pretrained(TOY, num_labels=3, finetuning_task="mnli", **hub_keywords)
    tokenizer = minibert.AutoTokenizer.from_pretrained(TOY, use_fast=True, **hub_keywords)
    model = minibert.AutoModelForSequenceClassification.from_pretrained(
        pretrained_model_name_or_path=TOY,
        config=config if passes_config else None,
        from_tf=False,
        low_cpu_mem_usage=True,
        attn_implementation="eager",
        torch_dtype=None,
        device_map=None,
        **hub_keywords,
    )
    assert_close(model(**INPUTS).logits, LOGITS)
    assert {model.config._name_or_path, model.config.name_or_path, tokenizer.name_or_path} == {str(TOY)}


def test_from_config_accepts_the_keywords_of_example_scripts():
    config = BertConfig.from_pretrained(TOY, attn_implementation="eager")
    assert minibert.AutoModel.from_config(config, trust_remote_code=False, attn_implementation="sdpa").config is config


def test_from_tf_loads_a_tensorflow_checkpoint():
    actual = BertModel.from_pretrained(GOOGLE_TOY, from_tf=True).state_dict()
    torch.testing.assert_close(actual, BertModel.from_pretrained(GOOGLE_TOY).state_dict())


def test_use_safetensors_selects_the_file(model, tmp_path):
    nn.init.ones_(model.pooler.dense.bias)
    model.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(FileNotFoundError, match="use_safetensors=True"):
        BertModel.from_pretrained(tmp_path, use_safetensors=True)
    shutil.copy(TOY / "model.safetensors", tmp_path)
    assert (BertModel.from_pretrained(tmp_path, use_safetensors=False).pooler.dense.bias == 1).all()
    assert (BertModel.from_pretrained(tmp_path).pooler.dense.bias != 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.from_pretrained(TOY, from_tf=True), "has PyTorch weights"),
        (lambda model: model.from_pretrained(TOY, device_map="auto"), "only device_map=None"),
        (lambda model: model.from_pretrained(TOY, output_loading_info=True), "only output_loading_info=False"),
        (lambda model: model.from_pretrained(TOY, config=model.config, num_labels=3), "set it in the config"),
        (lambda model: model.from_pretrained(TOY, is_decoder=True), "is_decoder"),
        (lambda model: model.from_pretrained(TOY, token="a", use_auth_token="b"), "only one of them"),
        (lambda model: model.save_pretrained("unused", push_to_hub=True), "only push_to_hub=False"),
        (lambda model: model(**INPUTS, encoder_hidden_states=STATES), "only encoder_hidden_states=None"),
        (lambda model: model.encoder(STATES, past_key_values=()), "only past_key_values=None"),
        (lambda model: model.embeddings(INPUTS["input_ids"], past_key_values_length=2), "past_key_values_length=0"),
        (lambda model: model(**INPUTS, head_mask=[torch.ones(4)]), "a list of 2 masks"),
        (lambda model: model(**INPUTS, head_mask=torch.ones(2, 4, 4, 1, 1)), "a list of 2 masks"),
        (lambda model: setattr(model.config, "is_decoder", True) or BertModel(model.config), "is_decoder"),
        (lambda _: BertTokenizer.from_pretrained(TOY)("a", text_target="b"), "only text_target=None"),
        (lambda _: BertTokenizer.from_pretrained(TOY).get_special_tokens_mask([7], [8]), "one sequence"),
        (lambda _: BertTokenizer.from_pretrained(TOY).encode_plus(["a", "film"]), "is_split_into_words"),
    ],
)
def test_unimplemented_value_raises(call, message, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_shards_load_in_both_libraries_and_are_replaced(safe_serialization, tmp_path):
    model = BertForSequenceClassification.from_pretrained(TOY)
    model.save_pretrained(save_directory=tmp_path, safe_serialization=safe_serialization, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*-0000?-of-0000?.*"))) > 2
    for library in (minibert, transformers):
        assert_close(library.BertForSequenceClassification.from_pretrained(tmp_path)(**INPUTS).logits, LOGITS)
    model.save_pretrained(tmp_path, max_shard_size="5GB")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("setting", "table_name"),
    [
        ("max_position_embeddings", "position_embeddings"),
        ("type_vocab_size", "token_type_embeddings"),
        ("vocab_size", "word_embeddings"),
    ],
)
def test_ignore_mismatched_sizes_extends_an_embedding_table(setting, table_name, caplog):
    with pytest.raises(ValueError, match=f"{table_name}.weight has the shape"):
        BertForMaskedLM.from_pretrained(TOY, **{setting: 200})
    model = BertForMaskedLM.from_pretrained(TOY, ignore_mismatched_sizes=True, **{setting: 200})
    saved = load_weights(TOY)[f"bert.embeddings.{table_name}.weight"]
    table = getattr(model.bert.embeddings, table_name).weight
    assert table[: len(saved)].equal(saved)
    assert table[len(saved) :].std().item() == pytest.approx(0.02, rel=0.2)
    assert f"from {len(saved)} to 200 rows" in caplog.text
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model(torch.ones(1, model.config.max_position_embeddings, dtype=torch.long)).logits.isfinite().all()


def test_model_attributes_match_transformers(model):
    reference = transformers.BertModel.from_pretrained(TOY)
    assert model.get_memory_footprint() == reference.get_memory_footprint()
    assert model.get_memory_footprint(return_buffers=False) == reference.get_memory_footprint(return_buffers=False)
    assert model.embeddings.position_ids.equal(reference.embeddings.position_ids)
    assert model.embeddings.token_type_ids.equal(reference.embeddings.token_type_ids)
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert model.encoder.layer[0].attention.self.all_head_size == 32
    model.prune_heads({0: [1]})
    assert model.encoder.layer[0].attention.self.all_head_size == 24


def test_from_pretrained_uses_config_class():
    class PrefixConfig(BertConfig):
        def __init__(self, prefix_length=2, **settings):
            super().__init__(**settings)
            self.prefix_length = prefix_length

    class PrefixModel(BertModel):
        config_class = PrefixConfig

    assert BertModel.config_class is BertConfig
    assert PrefixModel.from_pretrained(TOY).config.prefix_length == 2
    assert PrefixModel.from_pretrained(TOY, prefix_length=5).config.prefix_length == 5


def test_enable_input_require_grads_applies_to_a_frozen_model(model):
    model.requires_grad_(False).enable_input_require_grads()
    assert pickle.loads(pickle.dumps(model))(**INPUTS).pooler_output.requires_grad
    model.disable_input_require_grads()
    assert not model(**INPUTS).pooler_output.requires_grad


def test_set_output_embeddings_survives_saving(tmp_path):
    model = BertForMaskedLM.from_pretrained(TOY)
    model.set_output_embeddings(nn.Linear(32, model.config.vocab_size))
    model.save_pretrained(tmp_path)
    assert_close(transformers.BertForMaskedLM.from_pretrained(tmp_path)(**INPUTS).logits, model(**INPUTS).logits)


def test_resize_token_embeddings_without_mean_resizing(model):
    assert model.resize_token_embeddings().num_embeddings == 165
    new_rows = model.resize_token_embeddings(300, mean_resizing=False).weight[165:]
    assert new_rows.std(0).mean().item() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("head_mask", [None, torch.tensor([[1.0, 0.0, 1.0, 0.5], [0.0, 1.0, 1.0, 1.0]])])
def test_forward_pass_in_the_style_of_transformers_4(head_mask, model):
    mask = model.get_extended_attention_mask(INPUTS["attention_mask"], INPUTS["input_ids"].shape, model.device)
    states = model.embeddings(INPUTS["input_ids"], INPUTS["token_type_ids"], past_key_values_length=0)
    keywords = {"encoder_hidden_states": None, "encoder_attention_mask": None, "use_cache": False}
    head_masks = model.get_head_mask(head_mask, model.config.num_hidden_layers)
    expected = model(**INPUTS, head_mask=head_mask).last_hidden_state
    assert_close(model.encoder(states, mask, head_masks, return_dict=True, **keywords).last_hidden_state, expected)
    assert type(model.encoder(states, mask, return_dict=False)) is tuple
    assert_close(model(**INPUTS, head_mask=head_masks, **keywords).last_hidden_state, expected)


def test_head_mask_of_none_values_allows_packing():
    model = BertForSequenceClassification.from_pretrained(TOY)
    assert_close(model(**INPUTS, head_mask=[None] * 2, layout="packed").logits, LOGITS)


@given(st.integers(1, 4), st.integers(1, 4))
def test_head_mask_forms_are_equivalent(layer_count, head_count):
    mask = torch.rand(layer_count, head_count)
    for form in (mask, list(mask), mask[:, None, :, None, None]):
        assert torch.stack(split_head_mask(form, layer_count)).equal(mask)
    assert torch.stack(split_head_mask(mask[0], layer_count)).equal(mask[:1].expand_as(mask))


def test_config_methods_write_what_transformers_reads(tmp_path):
    config = BertConfig.from_dict(BertConfig.from_pretrained(TOY).to_dict(), num_labels=4)
    config.update({"hidden_dropout_prob": 0.3, "pooling": "mean"})
    config.to_json_file(tmp_path / "config.json")
    reference = transformers.BertConfig.from_json_file(tmp_path / "config.json")
    assert (reference.num_labels, reference.hidden_dropout_prob, reference.pooling) == (4, 0.3, "mean")
    assert BertConfig.from_pretrained(tmp_path) == config


def test_invalid_config_update_changes_nothing():
    config = BertConfig()
    with pytest.raises(ValueError, match="hidden_act"):
        config.update({"vocab_size": 10, "hidden_act": "cosine"})
    assert config == BertConfig()


def test_config_does_not_save_its_path(tmp_path):
    BertConfig.from_pretrained(TOY).save_pretrained(save_directory=tmp_path)
    assert "name_or_path" not in (tmp_path / "config.json").read_text()


def test_tokenizer_members_match_transformers(tokenizer):
    reference = transformers.BertTokenizer.from_pretrained(TOY, model_max_length=tokenizer.model_max_length)
    for each in (tokenizer, reference):
        each.add_tokens(new_tokens=["zeugma"])
        each.add_special_tokens(special_tokens_dict={"additional_special_tokens": ["[E1]"]})
    assert tokenizer.additional_special_tokens == reference.extra_special_tokens
    assert tokenizer.extra_special_tokens_ids == reference.extra_special_tokens_ids
    assert tokenizer.get_added_vocab() == reference.get_added_vocab()
    for name in ("added_tokens_encoder", "max_len_single_sentence", "max_len_sentences_pair", "pad_token_type_id"):
        assert getattr(tokenizer, name) == getattr(reference, name)


def test_encoding_methods_match_transformers(tokenizer, reference_tokenizer):
    expected = reference_tokenizer("a good film", "the cat", verbose=False)
    actual = tokenizer.encode_plus("a good film", "the cat", verbose=False)
    assert actual.data == expected.data
    assert [actual.char_to_word(index) for index in range(11)] == [expected.char_to_word(index) for index in range(11)]
    assert actual.token_to_sequence(5) == expected.token_to_sequence(5)
    assert tokenizer.batch_encode_plus([("a good film", "the cat")]).input_ids == [expected.input_ids]


def test_save_vocabulary_writes_vocab_txt(tokenizer, tmp_path):
    tokenizer.add_tokens("zeugma")
    assert tokenizer.save_vocabulary(tmp_path, "toy") == (str(tmp_path / "toy-vocab.txt"),)
    assert (tmp_path / "toy-vocab.txt").read_bytes() == (TOY / "vocab.txt").read_bytes()


def test_save_vocabulary_writes_the_merges_of_roberta(tmp_path):
    pytest.importorskip("tokenizers")
    tokenizer = BertTokenizer.from_pretrained(get_family_directory("roberta"))
    assert [Path(path).name for path in tokenizer.save_vocabulary(tmp_path)] == ["vocab.json", "merges.txt"]
    assert BertTokenizer.from_pretrained(tmp_path).encode("a good film") == tokenizer.encode("a good film")
