"""The packed layout, compared with the padded layout."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minibert
from minibert import BertForSequenceClassification, BertModel
from minibert.acceleration import length_buckets
from tests.support.helpers import TOY, assert_close, load_reference
from tests.support.model_changes import record_activation_shapes

INPUTS = load_reference("inputs")

IDS, MASK, TYPES = (INPUTS[name] for name in ("input_ids", "attention_mask", "token_type_ids"))


@pytest.mark.slow
@given(
    st.lists(st.integers(1, 64), min_size=1, max_size=12),
    st.sampled_from([0, 8, 32, 128]),
    st.booleans(),
    st.booleans(),
)
def test_packed_and_padded_layouts_have_equal_values_and_gradients(lengths, group_cost, has_gaps, training):
    dropout_settings = {
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 1e-300,
    }  # dropout's path, dropping nothing
    model = minibert.BertForPreTraining.from_pretrained(TOY, dtype=torch.float64, **dropout_settings).train(training)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask[:, 1:] &= torch.rand(mask[:, 1:].shape) > 0.2 * has_gaps
    ids = torch.randint(1, 100, mask.shape)
    wanted = mask & (torch.rand(mask.shape) < 0.3)
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(length_buckets.GROUP_COST_IN_SLOTS, "cpu", group_cost)
        for name in ("padded", "packed"):
            output = model(ids, mask, labels=ids, next_sentence_label=ids[:, 0] % 2, wanted=wanted, layout=name)
            states = model.bert(ids, mask, layout=name).last_hidden_state
            results.append(
                [*output.values(), states[mask], *torch.autograd.grad(output.loss, list(model.parameters()))]
            )
    assert not states[~mask].any()
    for padded, packed in zip(*results, strict=True):
        assert_close(packed, padded, 1e-11)


@pytest.mark.parametrize("training", [False, True])
def test_pooled_head_skips_padding_and_computes_only_cls_in_last_layer(monkeypatch, training):
    model = BertForSequenceClassification.from_pretrained(TOY).train(training)
    shapes = record_activation_shapes(monkeypatch)
    model(**INPUTS)
    assert shapes == [(int(MASK.sum()),), (4,)]


@pytest.mark.parametrize(
    "options",
    [
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"head_mask": torch.ones(4)},
        {"attention_mask": MASK[:, None].expand(4, 12, 12)},
        {"attention_mask": MASK.flip(1)},
    ],
)
def test_auto_layout_stays_padded_if_packing_changes_outputs(monkeypatch, options):
    model = BertForSequenceClassification.from_pretrained(TOY)
    shapes = record_activation_shapes(monkeypatch)
    assert_close(model(**INPUTS | options).logits, model(**INPUTS | options, layout="padded").logits, 0)
    assert set(shapes) == {(4, 12)}


def test_packed_layout_returns_zeros_at_padding(monkeypatch, tmp_path):
    model = BertModel.from_pretrained(TOY, layout="packed")
    expected = load_reference("BertModel/out")
    shapes = record_activation_shapes(monkeypatch)
    for options in ({}, {"output_hidden_states": True}, {"output_attentions": True}):
        output = model(**INPUTS, **options)
        assert_close(output.last_hidden_state, expected["last_hidden_state"] * MASK[..., None])
        assert_close(output.pooler_output, expected["pooler_output"])
    assert_close(
        torch.stack(model(**INPUTS, output_hidden_states=True)[2]), expected["hidden_states"] * MASK[..., None]
    )
    assert shapes[:6] == [(int(MASK.sum()),)] * 4 + [(4, 12)] * 2
    model.save_pretrained(tmp_path)
    for padded in (model(**INPUTS, layout="padded"), BertModel.from_pretrained(tmp_path)(**INPUTS)):
        assert_close(padded.last_hidden_state, expected["last_hidden_state"])


def test_packed_layout_applies_attention_dropout():
    model = BertForSequenceClassification.from_pretrained(TOY, hidden_dropout_prob=0.0).train()
    assert not torch.allclose(model(**INPUTS).logits, model(**INPUTS).logits, atol=1e-4)


@given(st.lists(st.integers(1, 512), min_size=1, max_size=80), st.integers(0, 300))
def test_group_by_length_respects_padding_budget(lengths, cost):
    lengths = np.array(lengths)
    groups = length_buckets.group_by_length(lengths, cost)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all((lengths[rows].max() - lengths[rows]).sum() <= cost for rows in groups)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=80))
def test_pack_sequences_respects_max_length(lengths):
    bins = length_buckets.pack_sequences(np.arange(len(lengths)), np.array(lengths))
    assert sorted(bins[bins >= 0]) == list(range(len(lengths)))
    widths = np.array([*lengths, 0])[bins].sum(1)
    assert widths.max() == max(lengths)
    assert (widths <= max(lengths) // 2).sum() <= 1


@pytest.mark.parametrize("rate", [0.0, 1e-300])
def test_rows_in_shared_bin_are_independent(rate):
    dropout_settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": rate}
    model = BertForSequenceClassification.from_pretrained(TOY, dtype=torch.float64, **dropout_settings).train()
    lengths = np.array([60, 33, 20, 9, 7, 5, 5, 4, 3, 2, 1, 1])
    assert length_buckets.plan_groups(lengths, length_buckets.GROUP_COST_IN_SLOTS["cpu"], True)[-1].shape[1] > 1
    ids = torch.randint(1, 100, (12, 60))
    mask = torch.arange(60) < torch.tensor(lengths)[:, None]
    alone = torch.cat([model(row[None, :length]).logits for row, length in zip(ids, lengths, strict=True)])
    together = model(ids, mask).logits
    assert_close(together, alone, 1e-12)
    gradients = (torch.autograd.grad(logits.square().sum(), list(model.parameters())) for logits in (together, alone))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, 1e-11)
