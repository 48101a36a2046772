"""Compatibility of the models with DataLoader, PEFT, Captum, torch.compile and torch.func."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from minibert import BertForSequenceClassification
from tests.support.helpers import TOY, assert_close, generate_reviews, load_reference

INPUTS = load_reference("inputs")
LOGITS = load_reference("BertForSequenceClassification/out")["logits"]


@pytest.fixture
def model():
    return BertForSequenceClassification.from_pretrained(TOY)


@pytest.mark.slow
def test_dataloader_loop_with_worker_process_learns(model, tokenizer):
    texts, labels = generate_reviews(128)
    rows = [{**tokenizer(text), "labels": int(label == "pos")} for text, label in zip(texts, labels, strict=True)]
    collate = partial(tokenizer.pad, return_tensors="pt")
    loader = DataLoader(
        rows, 16, True, collate_fn=collate, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-3)
    for _ in range(20):
        for batch in loader:
            model(**batch.to("cpu")).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    batch = collate(rows)
    assert (model.eval()(**batch).logits.argmax(1) == batch.labels).float().mean() > 0.95


def test_peft_lora_trains_and_merges(model):
    peft = pytest.importorskip("peft")
    lora = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"]))
    optimizer = torch.optim.SGD([parameter for parameter in lora.parameters() if parameter.requires_grad], 0.2)
    losses = []
    for _ in range(5):
        losses.append(lora(**INPUTS, labels=torch.tensor([0, 1, 2, 0])).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    adapter_weights = [parameter for name, parameter in lora.named_parameters() if "lora_B" in name]
    assert losses[-1] < losses[0]
    assert len(adapter_weights) == 4
    assert all(weight.any() for weight in adapter_weights)
    expected = lora(**INPUTS).logits
    assert_close(lora.merge_and_unload()(**INPUTS, layout="padded").logits, expected)


def test_captum_attributions_sum_to_logit_difference(model):
    attr = pytest.importorskip("captum.attr")
    gradients = attr.LayerIntegratedGradients(lambda ids, mask: model(ids, mask).logits, model.bert.embeddings)
    ids = INPUTS["input_ids"]
    mask = INPUTS["attention_mask"]
    actual = gradients.attribute(ids, torch.zeros_like(ids), target=1, additional_forward_args=(mask,), n_steps=100)
    assert actual.shape == (4, 12, 32)
    expected = (model(ids, mask).logits - model(torch.zeros_like(ids), mask).logits)[:, 1]
    assert_close(actual.sum((1, 2)), expected, 1e-3)


@pytest.mark.slow
def test_model_compiles_as_one_graph(model):
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    outputs = compiled(**INPUTS, labels=load_reference("BertForSequenceClassification/labels")["labels"])
    assert_close(outputs.logits, LOGITS)
    outputs.loss.backward()
    assert_close(
        model.bert.encoder.layer[0].attention.self.value.weight.grad,
        load_reference("BertForSequenceClassification/gradient")["value"],
    )


def test_torch_func_computes_per_example_gradients(model):
    def compute_logit(bias, ids):
        return torch.func.functional_call(model, {"bert.pooler.dense.bias": bias}, (ids[None],)).logits[0, 0]

    bias = model.bert.pooler.dense.bias
    ids = INPUTS["input_ids"]
    actual = torch.func.vmap(torch.func.grad(compute_logit), (None, 0))(bias.detach(), ids)
    assert_close(actual[2], torch.autograd.grad(model(ids[2:3]).logits[0, 0], bias)[0])
