"""The modules and the heads."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import minibert
from minibert import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel
from tests.support.helpers import TOY, assert_close, load_reference
from tests.support.model_changes import record_activation_shapes

INPUTS = load_reference("inputs")

IDS, MASK, TYPES = (INPUTS[name] for name in ("input_ids", "attention_mask", "token_type_ids"))


def test_outputs_support_indexing_and_pickling():
    model = BertForSequenceClassification.from_pretrained(TOY)
    output = model(**INPUTS, labels=torch.tensor([0, 1, 2, 0]))
    assert output[0] is output.loss
    assert output[1] is output["logits"]
    assert output[:2] == output.to_tuple()
    assert output.attentions is None
    assert model(**INPUTS).loss is None
    (logits,) = model(IDS, MASK, TYPES, return_dict=False)
    assert_close(logits, pickle.loads(pickle.dumps(output)).logits, 0)


def test_hooks_receive_padded_states():
    model = BertForSequenceClassification.from_pretrained(TOY)
    shapes = []
    model.bert.encoder.layer[1].attention.self.query.register_forward_hook(
        lambda _, __, output: shapes.append(output.shape)
    )
    model(**INPUTS)
    assert shapes == [(4, 12, 32)]


def test_each_module_runs_standalone():
    config = BertConfig.from_pretrained(TOY)
    states = torch.randn(4, 12, 32)
    assert minibert.BertEmbeddings(config)(IDS).shape == states.shape
    for attention in (minibert.BertSelfAttention, minibert.BertAttention):
        assert attention(config)(states, MASK)[0].shape == states.shape
    assert minibert.BertSelfOutput(config)(states, states).shape == states.shape
    assert minibert.BertOutput(config)(minibert.BertIntermediate(config)(states), states).shape == states.shape
    assert minibert.BertEncoder(config)(states, MASK).last_hidden_state.shape == states.shape
    assert minibert.BertPooler(config)(states).shape == (4, 32)
    layer = minibert.BertLayer(config).eval()
    assert_close(layer(states, (1.0 - MASK[:, None, None]) * -1e4), layer(states, MASK))
    assert_close(layer(states[1:2, :5]), layer(states, MASK)[1:2, :5])


def test_initial_weights_follow_truncated_normal():
    model = BertForMaskedLM(BertConfig(vocab_size=900, hidden_size=128, num_hidden_layers=1, num_attention_heads=2))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            assert (parameter == name.endswith("LayerNorm.weight")).all(), name
        else:  # a normal cut at two deviations keeps 0.8796 of its deviation
            assert parameter.abs().max() <= 0.04
            assert parameter.std().item() == pytest.approx(0.0176, rel=0.1)


def test_forward_accepts_inputs_embeds_and_position_ids():
    model = BertForSequenceClassification.from_pretrained(TOY)
    embedded = model.get_input_embeddings()(IDS)
    positions = torch.arange(12).flip(0)[None]
    assert_close(
        model(attention_mask=MASK, token_type_ids=TYPES, inputs_embeds=embedded).logits, model(**INPUTS).logits
    )
    moved = model(**INPUTS, position_ids=positions).logits
    assert_close(moved, model(**INPUTS, position_ids=positions.expand(4, 12), layout="padded").logits)
    assert not torch.allclose(moved, model(**INPUTS).logits, atol=1e-3)


def test_causal_mask_excludes_later_tokens():
    model = BertModel.from_pretrained(TOY)
    causal = torch.ones(1, 12, 12).tril()
    assert_close(model(IDS[:1], causal)[0][:, :5], model(IDS[:1, :5], causal[:, :5, :5])[0])


def test_head_mask_equals_zeroed_values_and_saved_pruning(tmp_path):
    model, zeroed = (BertForSequenceClassification.from_pretrained(TOY) for _ in range(2))
    head_mask = torch.tensor([[1.0, 0, 1, 0], [0, 0, 0, 0]], requires_grad=True)
    for layer, row in zip(zeroed.bert.encoder.layer, head_mask.detach(), strict=True):
        layer.attention.output.dense.weight.data = layer.attention.output.dense.weight.data * row.repeat_interleave(8)
    expected = zeroed(**INPUTS).logits
    masked = model(**INPUTS, head_mask=head_mask).logits
    assert_close(masked, expected)
    assert torch.autograd.grad(masked.sum(), head_mask)[0][1].all()

    model.prune_heads({0: [1]})
    model.prune_heads({0: [3], 1: range(4)})
    model.save_pretrained(tmp_path)
    for pruned in (model, BertForSequenceClassification.from_pretrained(tmp_path)):
        assert_close(pruned(**INPUTS).logits, expected)
        assert [a.shape[1] for a in pruned(**INPUTS, output_attentions=True).attentions] == [2, 0]
    with pytest.raises(ValueError, match="no such heads"):
        model.prune_heads({0: [4]})


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_gradient_checkpointing_recomputes_layers_with_equal_gradients(monkeypatch, layout):
    gradients = []
    model = BertForSequenceClassification.from_pretrained(TOY).train()
    for switch, calls in ((model.gradient_checkpointing_enable, 4), (model.gradient_checkpointing_disable, 2)):
        switch()
        shapes = record_activation_shapes(monkeypatch)
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(**INPUTS, layout=layout).logits.sum(), list(model.parameters())))
        assert len(shapes) == calls
    for plain, recomputed in zip(*gradients, strict=True):
        assert_close(recomputed, plain, 1e-6)


def test_subclass_with_custom_head_loads_and_saves(caplog, tmp_path):
    class Scaled(minibert.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = BertModel(config)
            self.head = nn.Linear(32, 5)
            self.pooler = minibert.BertPooler(config)
            self.register_buffer("scale", torch.tensor(3.0), persistent=False)
            self.post_init()

    model = Scaled.from_pretrained(TOY)
    assert_close(model.bert(**INPUTS)[0], load_reference("BertModel/out")["last_hidden_state"])
    assert model.scale == 3
    assert 0 < model.head.weight.abs().max() <= 0.04
    assert "head" in caplog.text
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(Scaled.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model(IDS, TYPES, MASK), ValueError, r"order of arguments is \(input_ids, attention_mask"),
        (lambda model: model(IDS, past_key_values=()), TypeError, "past_key_values"),
        (lambda model: model(torch.ones(1, 65, dtype=torch.long)), ValueError, "65 tokens.*limit is 64"),
        (lambda model: model(IDS + 1000), ValueError, "resize_token_embeddings"),
        (lambda model: model(IDS, MASK[:, :3]), ValueError, "attention_mask is"),
        (lambda model: model(IDS.tolist()), TypeError, "return_tensors"),
        (lambda model: model(IDS, layout="packed", output_attentions=True), ValueError, "packed"),
    ],
)
def test_forward_raises_for_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(BertForSequenceClassification.from_pretrained(TOY))


def test_loss_does_not_depend_on_label_dtype():
    model = BertForSequenceClassification.from_pretrained(TOY)
    labels = torch.tensor([2, 0, 1, 2])
    assert_close(model(**INPUTS, labels=labels.float()).loss, model(**INPUTS, labels=labels).loss, 0)
    flags = F.one_hot(labels)
    with pytest.raises(ValueError, match="problem_type"):
        model(**INPUTS, labels=flags.float())
    for problem, loss in {
        "multi_label_classification": F.binary_cross_entropy_with_logits,
        "regression": F.mse_loss,
    }.items():
        model.config.problem_type = problem
        output = model(**INPUTS, labels=flags)
        assert_close(output.loss, loss(output.logits, flags.float()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"output_attentions": True}, {"layout": "packed"}])
def test_fully_masked_row_is_finite_and_does_not_affect_other_rows(dtype, options):
    model = BertModel.from_pretrained(TOY, dtype=dtype)
    mask = MASK.clone()
    mask[1] = 0
    states = model(IDS, mask, **options)[0]
    assert states.isfinite().all()
    assert_close(states[mask > 0], model(IDS, MASK, **options | {"layout": "padded"})[0][mask > 0], 0)


@pytest.mark.parametrize("options", [{}, {"wanted": torch.zeros(4, 12, dtype=torch.bool), "layout": "packed"}])
def test_masked_lm_loss_is_zero_without_labels(options):
    model = BertForMaskedLM.from_pretrained(TOY)
    loss = model(**INPUTS, labels=torch.full_like(IDS, -100), **options).loss
    loss.backward()
    assert loss == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_model_supports_deepcopy_and_pickle():
    model = BertForMaskedLM.from_pretrained(TOY)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(duplicate(**INPUTS).logits, model(**INPUTS).logits)


def test_transformers_compatibility_attributes_exist(tokenizer):
    model = BertForMaskedLM(BertConfig.from_json_file(TOY / "config.json"))
    assert model.config.hidden_size == BertConfig.from_pretrained(TOY).hidden_size
    assert getattr(model, model.base_model_prefix) is model.bert
    model.extra = nn.Linear(400, 400)
    model.init_weights()
    assert not model.extra.bias.any()
    assert model.extra.weight.abs().max() <= 2 * model.config.initializer_range
    assert tokenizer.is_fast
    assert tuple(tokenizer("a")) == tokenizer.model_input_names
    assert set(tokenizer.all_special_tokens) == {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
