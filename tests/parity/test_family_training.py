"""Each family trains as in transformers: the same dropout, and Trainer checkpoints that either library resumes."""

import shutil

import pytest
import torch

import minibert
from tests.support.helpers import FIXTURES, TOY

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "electra", "ernie")
HEADS = ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")
MODELS = [(family, head) for family in FAMILIES for head in HEADS]
MODELS += [(family, head) for family in ("bert", "ernie") for head in ("PreTraining", "NextSentencePrediction")]
DROPOUT_KEYS = {
    "distilbert": ("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"),
    "electra": ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "summary_last_dropout"),
}
BERT_DROPOUT_KEYS = DROPOUT_KEYS["electra"][:3]


def save_model(directory, family, head, dropout_step):
    """Each dropout setting gets a different multiple of `dropout_step`."""
    keys = DROPOUT_KEYS.get(family, BERT_DROPOUT_KEYS)
    config = transformers.AutoConfig.from_pretrained(TOY if family == "bert" else FIXTURES / "families" / family)
    config.update({key: dropout_step * (index + 1) for index, key in enumerate(keys)} | {"num_labels": 2})
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(directory)
    return directory


def create_row(head, index):
    input_ids = [2, 10 + index, 20 + index, 30 + index, 3]
    if head == "MultipleChoice":
        return {"input_ids": [input_ids, input_ids[::-1]], "labels": index % 2}
    labels = {
        "MaskedLM": {"labels": input_ids},
        "PreTraining": {"labels": input_ids, "next_sentence_label": index % 2},
        "TokenClassification": {"labels": [token % 2 for token in input_ids]},
        "QuestionAnswering": {"start_positions": index % 3, "end_positions": 3},
    }
    return {"input_ids": input_ids, **labels.get(head, {"labels": index % 2})}


def collate_rows(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize(("family", "head"), MODELS)
def test_dropout_matches_transformers(family, head, tmp_path, monkeypatch):
    """With a fixed mask instead of a random one, a different dropout position or probability changes the loss."""

    def apply_fixed_mask(input, p=0.5, training=True, inplace=False):
        return input * (1 - p * torch.arange(input.shape[-1]).cos()) if training else input

    monkeypatch.setattr(torch.nn.functional, "dropout", apply_fixed_mask)
    save_model(tmp_path, family, head, dropout_step=0.2)
    batch = collate_rows([create_row(head, index) for index in range(4)])
    losses = []
    for library in (minibert, transformers):
        model = getattr(library, f"AutoModelFor{head}").from_pretrained(tmp_path, attn_implementation="eager")
        options = {"layout": "padded"} if library is minibert else {}
        losses.append(model.double().train()(**batch, **options).loss)
    torch.testing.assert_close(*losses, atol=1e-10, rtol=0)


def run_trainer(model, head, directory, checkpoint=None, optimizer=None):
    """Return the weights after three steps. The optimizer is not fused, so a state of the wrong shape raises."""
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=3,
        save_steps=2,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [create_row(head, index) for index in range(6)]
    trainer = transformers.Trainer(model, arguments, collate_rows, rows, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return minibert.AutoModel.from_pretrained(directory / "checkpoint-3", add_pooling_layer=False).state_dict()


@pytest.mark.parametrize(("family", "head"), MODELS)
@pytest.mark.slow
def test_trainer_checkpoint_resumes_in_the_other_library(family, head, tmp_path):
    start_directory = save_model(tmp_path / "start", family, head, dropout_step=0.0)
    for writer, reader in ((transformers, minibert), (minibert, transformers)):
        directory = tmp_path / writer.__name__
        expected = run_trainer(getattr(writer, f"AutoModelFor{head}").from_pretrained(start_directory), head, directory)
        model = getattr(reader, f"AutoModelFor{head}").from_pretrained(start_directory)
        actual = run_trainer(model, head, directory / "resumed", directory / "checkpoint-2")
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "electra", "distilbert"])
@pytest.mark.slow
def test_trainer_checkpoint_in_registration_order_resumes(family, tmp_path, monkeypatch):
    """Earlier releases gave Trainer that order."""
    start_directory = save_model(tmp_path / "start", family, "MaskedLM", dropout_step=0.0)
    with monkeypatch.context() as patch:
        patch.delattr(minibert.BertPreTrainedModel, "named_parameters")
        expected = run_trainer(minibert.AutoModelForMaskedLM.from_pretrained(start_directory), "MaskedLM", tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-3")
    model = minibert.AutoModelForMaskedLM.from_pretrained(start_directory)
    actual = run_trainer(model, "MaskedLM", tmp_path, tmp_path / "checkpoint-2")
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_optimizer_passed_to_trainer_resumes_a_transformers_checkpoint(tmp_path):
    start_directory = save_model(tmp_path / "start", "xlm-roberta", "MaskedLM", dropout_step=0.0)
    results = []
    for library, checkpoint in ((transformers, None), (minibert, tmp_path / "transformers" / "checkpoint-2")):
        model = library.AutoModelForMaskedLM.from_pretrained(start_directory)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        results.append(run_trainer(model, "MaskedLM", tmp_path / library.__name__, checkpoint, optimizer))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_other_callers_get_the_registration_order():
    """minibert's training states and users' optimizer states identify parameters by that order."""
    model = minibert.AutoModel.from_pretrained(FIXTURES / "families" / "xlm-roberta")
    names = [name.split(".")[1] for name, _ in model.named_parameters()]
    assert names[:4] == ["word_embeddings", "position_embeddings", "token_type_embeddings", "LayerNorm"]


def test_load_state_dict_accepts_legacy_layer_norm_names():
    model = minibert.BertModel.from_pretrained(TOY)
    state = {name.replace("Norm.weight", "Norm.gamma"): tensor + 1 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state)
    assert model.embeddings.LayerNorm.weight.equal(state["embeddings.LayerNorm.gamma"])
