"""The models of every family, compared with recorded outputs of transformers and with transformers itself."""

import json

import pytest
import torch

import minibert
from minibert import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    BertForSequenceClassification,
    Embedder,
)
from tests.generate_fixtures.bert_references import LABELS
from tests.support.family_checkpoints import (
    CLASSES,
    get_family_directory,
    load_recorded_tensors,
    parametrize_families,
    save_with_head,
)
from tests.support.helpers import (
    TOY,
    assert_close,
    copy_checkpoint,
    load_reference,
    load_weights,
)
from tests.support.model_changes import (
    CHANGES,
)

INPUTS = load_reference("inputs")


def load_head(head):
    model = getattr(minibert, head).from_pretrained(TOY, ignore_mismatched_sizes=True)
    if head != "BertForMultipleChoice":
        return model, INPUTS
    model.classifier.load_state_dict({name: load_weights(TOY)[f"classifier.{name}"][:1] for name in ("weight", "bias")})
    return model, {name: tensor.view(2, 2, -1) for name, tensor in INPUTS.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("head", LABELS)
def test_outputs_loss_and_gradient_match_transformers(head, device):
    model, inputs = load_head(head)
    extras = {"output_hidden_states": True, "output_attentions": True} if head == "BertModel" else {}
    given = {name: tensor.to(device) for name, tensor in (inputs | load_reference(f"{head}/labels")).items()}
    output = model.to(device)(**given, **extras)
    expected = load_reference(f"{head}/out")
    assert output.keys() == expected.keys()
    for name, value in output.items():
        assert_close((torch.stack(value) if isinstance(value, tuple) else value).cpu(), expected[name])
    if output.loss is not None:
        output.loss.backward()
        assert_close(
            model.bert.encoder.layer[0].attention.self.value.weight.grad.cpu(),
            load_reference(f"{head}/gradient")["value"],
        )


ALSO_IN_TRANSFORMERS = ["odd columns through data", "a custom module", "a hook on a linear layer"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ALSO_IN_TRANSFORMERS)
def test_change_has_same_effect_as_in_transformers(change):
    reference_model = pytest.importorskip("transformers").BertForSequenceClassification.from_pretrained(TOY)
    model = BertForSequenceClassification.from_pretrained(TOY)
    CHANGES[change](model)
    CHANGES[change](reference_model)
    assert_close(model(**INPUTS).logits, reference_model(**INPUTS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["attention.self", "attention", ""])
def test_transformers_modules_can_replace_builtin_modules(path):
    transformers = pytest.importorskip("transformers", minversion="5")  # a layer of version 4 returns a tuple
    reference_model = transformers.BertModel.from_pretrained(TOY, attn_implementation="eager")
    model = BertForSequenceClassification.from_pretrained(TOY)
    name = f"encoder.layer.1.{path}".strip(".")
    model.bert.set_submodule(name, reference_model.get_submodule(name))
    assert_close(model(**INPUTS).logits, load_reference("BertForSequenceClassification/out")["logits"])


HEADS = ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")

TEXTS = ["the film was very good", "awful, awful food", "", "a dog " * 20]


@parametrize_families
@pytest.mark.parametrize("head", HEADS)
def test_family_head_matches_recorded_outputs_and_converts_losslessly(family, head, tmp_path):
    directory = save_with_head(family, head, tmp_path / "reference")
    model = getattr(minibert, f"AutoModelFor{head}").from_pretrained(directory)
    inputs = load_recorded_tensors(family, "inputs/")
    assert not model.find_untrained_modules()
    assert not model.find_custom_modules()
    if head == "MultipleChoice":
        inputs = {name: tensor.unflatten(0, (2, 2)) for name, tensor in inputs.items()}
    for layout in ("auto", "padded", "packed"):
        actual = model(**inputs, layout=layout)
        for name, expected in load_recorded_tensors(family, f"{head}/out/").items():
            token_mask = (
                inputs["attention_mask"] > 0 if expected.shape[:2] == inputs["input_ids"].shape else slice(None)
            )
            assert_close(actual[name][token_mask], expected[token_mask])
    minibert.convert(directory, tmp_path / "converted")
    torch.testing.assert_close(load_weights(tmp_path / "converted"), load_weights(directory), atol=0, rtol=0)
    assert AutoConfig.from_pretrained(tmp_path / "converted").architectures == [f"{CLASSES[family]}For{head}"]


@pytest.mark.slow
@parametrize_families
def test_family_encoder_matches_references_after_saving(family, tmp_path):
    model = AutoModel.from_pretrained(get_family_directory(family))
    inputs = load_recorded_tensors(family, "inputs/")
    model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(get_family_directory(family)).save_pretrained(tmp_path)
    actual = AutoModel.from_pretrained(tmp_path)(**inputs)
    assert_close(actual.last_hidden_state, load_recorded_tensors(family, "states")[""])
    assert (actual.pooler_output is None) == (family in ("distilbert", "electra"))
    reference_model = pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path)
    ids = torch.tensor([AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0])])
    assert_close(Embedder.load(tmp_path, "cpu").embed(TEXTS[0]), reference_model(ids).last_hidden_state[0].mean(0))
    vectors = model.get_input_embeddings()(ids)
    assert_close(
        model(inputs_embeds=vectors).last_hidden_state, reference_model(inputs_embeds=vectors).last_hidden_state
    )


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_family_tokenizer_matches_recorded_encodings_after_saving(family, tmp_path):
    expected = json.loads((get_family_directory(family) / "encodings.json").read_text())
    copy_checkpoint(TOY, tmp_path)  # whose vocab.txt must not stay
    AutoTokenizer.from_pretrained(get_family_directory(family)).save_pretrained(tmp_path)
    for tokenizer in map(AutoTokenizer.from_pretrained, (get_family_directory(family), tmp_path)):
        for case in expected["cases"]:
            actual = tokenizer(expected["texts"], return_offsets_mapping=True, **case["options"])
            assert json.loads(json.dumps(actual)) == case["encoded"]
            assert [actual.word_ids(row) for row in range(len(actual.input_ids))] == case["word_ids"]
        assert tokenizer.batch_decode(expected["cases"][0]["encoded"]["input_ids"]) == expected["decoded"]
        assert tokenizer.encode("a \ud800") == tokenizer.encode("a \ufffd")
        assert tokenizer.model_max_length == 64


@pytest.mark.slow
def test_added_tokens_and_prefix_space_match_transformers_after_saving(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(
        get_family_directory("roberta"), add_prefix_space=True, trust_remote_code=False
    )
    assert tokenizer.add_tokens(["zebra"]) == 1
    assert tokenizer.add_special_tokens({"extra_special_tokens": ["<e>"]}) == 1
    tokenizer.save_pretrained(tmp_path)
    reference_model = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    for candidate in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert candidate.tokenize("good zebra<e>")[::2] == ["Ġgood", "zebra"]
        assert candidate.encode("good zebra<e> a") == reference_model.encode("good zebra<e> a")
        words = [["good", "catty"], ["a", "."]]
        assert candidate(*words, is_split_into_words=True) == reference_model(*words, is_split_into_words=True).data
    with pytest.raises(ValueError, match="do_lower_case does not apply"):
        AutoTokenizer.from_pretrained(tmp_path, do_lower_case=True)


def test_vocabulary_and_merges_replace_tokenizer_json(tmp_path):
    copy_checkpoint(get_family_directory("roberta"), tmp_path, without=["tokenizer*"])
    model = json.loads((get_family_directory("roberta") / "tokenizer.json").read_text())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_bytes(
        " \r\n".join(["#version: 0.2", *map(" ".join, model["merges"]), " "]).encode()
    )
    expected = json.loads((get_family_directory("roberta") / "encodings.json").read_text())
    actual = AutoTokenizer.from_pretrained(tmp_path)(expected["texts"])
    assert actual.input_ids == expected["cases"][0]["encoded"]["input_ids"]
    for damaged, cause in ("", "merges.txt is empty"), ("a b\nc\n", "merges.txt, line 2: "):
        (tmp_path / "merges.txt").write_text(damaged)
        with pytest.raises(ValueError, match=cause):
            AutoTokenizer.from_pretrained(tmp_path)
