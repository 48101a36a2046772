"""LoRA adapters that transformers or minibert wrote through PEFT, opened by the other library."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import minibert
from minibert import Classifier
from tests.support.family_checkpoints import CLASSES, get_family_directory
from tests.support.helpers import TOY, assert_close, copy_checkpoint, generate_reviews, run_cli

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

FAMILIES = ("bert", *CLASSES)
TASK_TYPES = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForMaskedLM": None,
    "": "FEATURE_EXTRACTION",
}
CLASSIFIER = "ForSequenceClassification"
INPUT_IDS = torch.tensor([[2, 7, 19, 33, 3], [2, 40, 8, 11, 3]])
TEXTS, LABELS = generate_reviews(32)


def get_base_directory(family):
    return TOY if family == "bert" else get_family_directory(family)


@pytest.fixture(scope="module")
def get_base(tmp_path_factory):
    """Return a function that gives a base model's directory. It has a pooler, and the head if that is a masked LM."""
    directories = {}

    def get_directory(family, head=CLASSIFIER):
        class_name = "AutoModelForMaskedLM" if head == "ForMaskedLM" else "AutoModel"
        if (family, class_name) not in directories:
            directory = copy_checkpoint(get_base_directory(family), tmp_path_factory.mktemp("base"))
            getattr(minibert, class_name).from_pretrained(directory, num_labels=2).save_pretrained(directory)
            directories[family, class_name] = directory
        return directories[family, class_name]

    return get_directory


def load_model(library, directory, head=CLASSIFIER, **options):
    return getattr(library, f"AutoModel{head}").from_pretrained(str(directory), **options)


def create_adapted_model(model, head=CLASSIFIER, **settings):
    """Change every trainable tensor, as training would."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type=TASK_TYPES[head], r=2, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted.eval()


@torch.no_grad()
def compute_output(model):
    return model(input_ids=INPUT_IDS)[0]


def get_attention_targets(family):
    return ["q_lin", "v_lin"] if family == "distilbert" else ["query", "value"]


def read_shapes(directory):
    return {name: tensor.shape for name, tensor in load_file(directory / "adapter_model.safetensors").items()}


def check_both_directions(base_directory, directory, head=CLASSIFIER, **settings):
    """Each library writes an adapter with `settings`. Every reader must give the output of the writer."""
    for writer, reader in ((transformers, minibert), (minibert, transformers)):
        adapter_directory = directory / writer.__name__
        adapted = create_adapted_model(load_model(writer, base_directory, head), head, **copy.deepcopy(settings))
        adapted.save_pretrained(adapter_directory)
        expected = compute_output(adapted)
        assert_close(compute_output(load_model(reader, adapter_directory, head)), expected, 1e-4)
        base_model = load_model(reader, base_directory, head)
        assert_close(compute_output(peft.PeftModel.from_pretrained(base_model, adapter_directory)), expected, 1e-4)
    assert read_shapes(directory / "minibert") == read_shapes(directory / "transformers")


@pytest.mark.parametrize("family", FAMILIES)
def test_classifier_adapter_opens_in_the_other_library(family, get_base, tmp_path):
    check_both_directions(get_base(family), tmp_path, target_modules=get_attention_targets(family))


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "ForMaskedLM") for family in ("bert", "roberta", "distilbert", "electra")),
        ("distilbert", ""),
        ("electra", CLASSIFIER),
    ],
)
def test_adapter_of_all_linear_layers_opens_in_the_other_library(family, head, get_base, tmp_path):
    check_both_directions(get_base(family, head), tmp_path, head, target_modules="all-linear")


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("bert", CLASSIFIER, {"use_rslora": True, "bias": "all", "modules_to_save": ["intermediate"]}),
        ("bert", CLASSIFIER, {"lora_bias": True, "modules_to_save": ["pooler"]}),
        ("ernie", "ForTokenClassification", {"target_modules": ["dense"]}),
        ("xlm-roberta", "ForQuestionAnswering", {}),
        ("roberta", CLASSIFIER, {"target_modules": r"roberta\..*\.key"}),
        ("roberta", "", {"target_modules": ["dense"], "exclude_modules": ["pooler.dense"]}),
        ("distilbert", CLASSIFIER, {"target_modules": ["lin2"], "layers_to_transform": [1]}),
        ("distilbert", CLASSIFIER, {"target_modules": ["q_lin"], "modules_to_save": ["sa_layer_norm"]}),
        (
            "distilbert",
            CLASSIFIER,
            {"target_modules": ["q_lin", "lin1"], "rank_pattern": {"q_lin": 3}, "alpha_pattern": {"1.ffn.lin1": 20}},
        ),
    ],
)
def test_lora_settings_have_the_same_effect_in_both_libraries(family, head, settings, get_base, tmp_path):
    check_both_directions(get_base(family, head), tmp_path, head, **settings)


def test_adapted_embeddings_do_not_change_the_tied_decoder(get_base, tmp_path):
    model = load_model(transformers, get_base("bert", "ForMaskedLM"), "ForMaskedLM")
    adapted = create_adapted_model(model, "ForMaskedLM", target_modules=["word_embeddings"])
    adapted.save_pretrained(tmp_path)
    assert_close(compute_output(load_model(minibert, tmp_path, "ForMaskedLM")), compute_output(adapted), 1e-4)


def test_dora_adapter_is_merged(get_base, tmp_path):
    model = load_model(transformers, get_base("bert"))
    adapted = create_adapted_model(model, use_dora=True, target_modules=["key", "word_embeddings"])
    adapted.save_pretrained(tmp_path)
    assert_close(compute_output(load_model(minibert, tmp_path)), compute_output(adapted))


def test_bert_names_select_distilbert_layers_for_transformers_too(get_base, tmp_path):
    adapted = create_adapted_model(load_model(minibert, get_base("distilbert")), target_modules=["query", "value"])
    adapted.save_pretrained(tmp_path, state_dict=adapted.state_dict(), safe_serialization=False)
    reloaded = peft.PeftModel.from_pretrained(load_model(transformers, get_base("distilbert")), tmp_path)
    assert_close(compute_output(reloaded), compute_output(adapted))


@pytest.mark.parametrize("family", ["roberta", "distilbert"])
def test_adapter_with_bert_names_opens(family, get_base, tmp_path):
    """Earlier releases saved those names in every family."""
    adapted = create_adapted_model(load_model(minibert, get_base(family)), target_modules=["query"])
    peft.PeftModel.save_pretrained(adapted, tmp_path)
    assert any("pre_classifier.dense" in name for name in read_shapes(tmp_path))
    reloaded = peft.PeftModel.from_pretrained(load_model(minibert, get_base(family)), tmp_path)
    assert_close(compute_output(reloaded), compute_output(adapted))
    assert_close(compute_output(load_model(minibert, tmp_path)), compute_output(adapted))


def test_second_adapter_is_saved_with_the_family_names(get_base, tmp_path):
    adapted = create_adapted_model(load_model(minibert, get_base("distilbert")), target_modules=["q_lin"])
    adapted.add_adapter(
        "second", peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
    )
    adapted.set_adapter("second")
    adapted.save_pretrained(tmp_path)
    assert_close(compute_output(load_model(transformers, tmp_path / "second")), compute_output(adapted.eval()), 1e-4)


def test_adapter_supplies_its_label_count_and_vocabulary(get_base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOY)
    tokenizer.add_tokens(["zeugma"])
    model = load_model(transformers, get_base("bert"), num_labels=5)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = create_adapted_model(model)
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    expected = adapted(**tokenizer(["a good zeugma"], return_tensors="pt")).logits.detach()
    assert_close(Classifier.load(tmp_path, "cpu").decision_function(["a good zeugma"]), expected)


def test_config_beside_an_adapter_supplies_the_class_names(get_base, tmp_path):
    adapted = create_adapted_model(load_model(minibert, get_base("bert"), id2label={0: "no", 1: "maybe", 2: "yes"}))
    adapted.save_pretrained(tmp_path)
    adapted.config.save_pretrained(tmp_path)
    classifier = Classifier.load(tmp_path, "cpu")
    assert list(classifier.classes_) == ["no", "maybe", "yes"]
    assert_close(compute_output(classifier.model), compute_output(adapted))


def test_prompt_tuning_is_saved_as_a_custom_module(get_base, tokenizer, tmp_path):
    def create_model():
        config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
        return peft.get_peft_model(load_model(minibert, get_base("bert")), config)

    classifier = Classifier(create_model(), tokenizer, "cpu")
    classifier.save(tmp_path)
    assert_close(
        Classifier.load(tmp_path, "cpu", model=create_model()).predict_proba(TEXTS), classifier.predict_proba(TEXTS)
    )


@pytest.fixture
def adapter_directory(get_base, tmp_path):
    create_adapted_model(load_model(minibert, get_base("roberta"))).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_commands_open_an_adapter_directory(adapter_directory, tmp_path, capsys):
    assert run_cli(capsys, "predict", adapter_directory, "--text", "good")[0] == 0
    assert "minibert predict" in run_cli(capsys, "tag", adapter_directory, "--text", "good")[2]
    assert run_cli(capsys, "convert", adapter_directory, "--out", tmp_path / "merged")[0] == 0
    expected = compute_output(load_model(transformers, adapter_directory))
    assert_close(compute_output(load_model(transformers, tmp_path / "merged")), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'.*PeftModel.from_pretrained"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"setting_of_a_later_release": 1}, "setting_of_a_later_release"),
        ({"r": 4}, "its rank is 2, but adapter_config.json gives 4"),
        ({"lora_alpha": "8"}, "lora_alpha='8'"),
        ({"alpha_pattern": {"(": 1}}, "cannot be applied"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./missing/base/model"}, "base model is missing.*base_model_name_or_path"),
        ({"base_model_name_or_path": str(TOY)}, "cannot be applied to roberta.encoder"),
    ],
)
def test_unusable_adapter_config_raises(settings, message, adapter_directory):
    path = adapter_directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_model(minibert, adapter_directory)


def test_adapter_that_is_its_own_base_model_raises(adapter_directory):
    create_adapted_model(load_model(minibert, adapter_directory)).save_pretrained(adapter_directory)
    with pytest.raises(ValueError, match="has one too"):
        load_model(minibert, adapter_directory)


def test_incomplete_adapter_raises(adapter_directory):
    path = adapter_directory / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "lora_B" not in name}, path)
    with pytest.raises(ValueError, match=r"requires lora_A\.weight and lora_B\.weight"):
        load_model(minibert, adapter_directory)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no adapter_model\.safetensors"):
        load_model(minibert, adapter_directory)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_fit_saves_a_peft_model_that_load_opens(family, get_base, tmp_path):
    adapted = create_adapted_model(load_model(minibert, get_base(family)), target_modules=get_attention_targets(family))
    classifier = Classifier.fit(TEXTS, LABELS, adapted, out=tmp_path, max_steps=3, lr=1e-2, device="cpu", quiet=True)
    loaded = Classifier.load(tmp_path, "cpu")
    assert list(loaded.classes_) == ["neg", "pos"]
    assert_close(loaded.predict_proba(TEXTS), classifier.predict_proba(TEXTS))
    assert_close(compute_output(load_model(transformers, tmp_path)), compute_output(adapted.eval()))
    assert any("lora_A" in name for name in adapted.state_dict())
    with pytest.raises(ValueError, match="omit model="):
        Classifier.load(tmp_path, model=adapted)
