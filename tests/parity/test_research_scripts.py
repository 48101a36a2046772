"""Training scripts in the style of published research code. Each runs on transformers and on minibert, unchanged."""

from importlib import import_module

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import minibert
from tests.support.helpers import TOY, assert_close, generate_reviews

transformers = pytest.importorskip("transformers")

STEP_COUNT = 5
TEXTS, LABEL_NAMES = generate_reviews(8 * STEP_COUNT)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def iterate_batches(library):
    tokenizer = library.BertTokenizerFast.from_pretrained(TOY)
    for start in range(0, len(TEXTS), 8):
        inputs = tokenizer(TEXTS[start : start + 8], padding=True, truncation=True, max_length=10, return_tensors="pt")
        yield inputs, torch.tensor([int(name == "pos") for name in LABEL_NAMES[start : start + 8]])


def load_model(library, model_class):
    """The libraries draw new weights differently, so the script seeds those that the checkpoint lacks."""
    config = library.BertConfig.from_pretrained(TOY, **NO_DROPOUT)
    model = model_class.from_pretrained(TOY, config=config)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not name.startswith(("bert.", "classifier.")):
            parameter.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(len(name)))
    return model.train()


def train_steps(library, model, backpropagate, parameter_groups=None):
    """Return the loss of each step. `backpropagate` computes the gradients of one batch, and returns its loss."""
    optimizer = torch.optim.AdamW(parameter_groups or model.parameters(), lr=2e-3, eps=1e-6)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 2 * STEP_COUNT)
    losses = []
    for inputs, labels in iterate_batches(library):
        losses.append(backpropagate(inputs, labels).item())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    return losses


def run_backward(loss):
    loss.backward()
    return loss


def run_simcse(library):
    """A contrastive loss on two views of each text, plus a masked-LM loss from a separate head."""
    modeling = minibert if library is minibert else import_module("transformers.models.bert.modeling_bert")

    class BertForContrastiveLearning(library.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = library.BertModel(config, add_pooling_layer=False)
            self.projection = nn.Linear(config.hidden_size, config.hidden_size)
            self.lm_head = modeling.BertLMPredictionHead(config)
            self.post_init()

        def forward(self, input_ids, attention_mask, token_type_ids):
            outputs = self.bert(
                input_ids.flatten(0, 1),
                attention_mask=attention_mask.flatten(0, 1),
                token_type_ids=token_type_ids.flatten(0, 1),
                position_ids=None,
                inputs_embeds=None,
                encoder_hidden_states=None,
                output_hidden_states=True,
                return_dict=True,
            )
            is_token = attention_mask.flatten(0, 1)[..., None]
            states = (outputs.hidden_states[1] + outputs.hidden_states[-1]) / 2
            pooled = outputs.last_hidden_state[:, 0] + (states * is_token).sum(1) / is_token.sum(1)
            first, second = self.projection(pooled).tanh().unflatten(0, (-1, 2)).unbind(1)
            similarities = F.cosine_similarity(first[:, None], second[None], dim=-1) / 0.05
            token_logits = self.lm_head(outputs.last_hidden_state)
            token_loss = F.cross_entropy(token_logits.flatten(0, 1), input_ids.flatten(), ignore_index=0)
            return F.cross_entropy(similarities, torch.arange(len(first))) + 0.1 * token_loss

    model = load_model(library, BertForContrastiveLearning)

    def backpropagate(inputs, _):
        views = {name: torch.stack([tensor, tensor], 1) for name, tensor in inputs.items()}
        views["input_ids"][:, 1, 1] = 4  # without dropout, a replaced token makes the views differ
        return run_backward(model(**views))

    return train_steps(library, model, backpropagate)


class LinearChainCrf(nn.Module):
    def __init__(self, tag_count):
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(tag_count, tag_count))

    def forward(self, emissions, tags, mask):
        """Return the mean negative log-likelihood."""
        path_scores = (emissions.gather(2, tags[..., None])[..., 0] * mask).sum(1)
        path_scores = path_scores + (self.transitions[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]).sum(1)
        scores = emissions[:, 0]
        for index in range(1, emissions.shape[1]):
            next_scores = (scores[:, :, None] + self.transitions).logsumexp(1) + emissions[:, index]
            scores = torch.where(mask[:, index, None], next_scores, scores)
        return (scores.logsumexp(1) - path_scores).mean()


def run_bert_crf(library):
    """A CRF on the token logits, with a larger learning rate of its own."""

    class BertCrfForTagging(library.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert = library.BertModel(config)
            self.dropout = nn.Dropout(config.hidden_dropout_prob)
            self.classifier = nn.Linear(config.hidden_size, config.num_labels)
            self.crf = LinearChainCrf(config.num_labels)
            self.post_init()

        def forward(self, input_ids, token_type_ids=None, attention_mask=None, labels=None):
            outputs = self.bert(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
            logits = self.classifier(self.dropout(outputs[0]))
            return self.crf(logits, labels, attention_mask.bool()), logits

    model = load_model(library, BertCrfForTagging)
    groups = [
        {"params": [*model.bert.parameters(), *model.classifier.parameters()]},
        {"params": model.crf.parameters(), "lr": 5e-2},
    ]
    return train_steps(
        library, model, lambda inputs, _: run_backward(model(**inputs, labels=inputs["input_ids"] % 3)[0]), groups
    )


def run_fgm(library):
    """A second pass after the word embeddings are moved along their gradient, through `.data`."""
    model = load_model(library, library.BertForSequenceClassification)

    def backpropagate(inputs, labels):
        model(**inputs, labels=labels).loss.backward()
        backups = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "word_embeddings" in name:
                backups[name] = parameter.data.clone()
                parameter.data.add_(0.5 * parameter.grad / torch.norm(parameter.grad))
        adversarial_loss = run_backward(model(**inputs, labels=labels).loss)
        for name, parameter in model.named_parameters():
            if name in backups:
                parameter.data = backups[name]
        return adversarial_loss

    return train_steps(library, model, backpropagate)


def run_r_drop(library):
    """Two passes, and the symmetric KL divergence between them. A shorter mask takes the role of dropout."""
    model = load_model(library, library.BertForSequenceClassification)

    def backpropagate(inputs, labels):
        second_mask = inputs["attention_mask"] * (torch.arange(inputs["input_ids"].shape[1]) != 2)
        first = model(**inputs, labels=labels)
        second = model(inputs["input_ids"], second_mask, inputs["token_type_ids"], labels=labels)
        first_scores = F.log_softmax(first.logits, -1)
        second_scores = F.log_softmax(second["logits"], -1)
        divergence = F.kl_div(first_scores, second_scores, reduction="sum", log_target=True)
        divergence = divergence + F.kl_div(second_scores, first_scores, reduction="sum", log_target=True)
        return run_backward((first.loss + second[0]) / 2 + 2 * divergence)

    return train_steps(library, model, backpropagate)


def run_layer_wise_decay(library):
    """The learning rate halves with each lower layer. Biases and LayerNorm, found by name, have no weight decay."""
    model = load_model(library, library.AutoModelForSequenceClassification)
    encoder = getattr(model, model.base_model_prefix)
    modules = [model.classifier, encoder.pooler, *reversed(encoder.encoder.layer), encoder.embeddings]
    groups = []
    for depth, module in enumerate(modules):
        for name, parameter in module.named_parameters():
            has_decay = not any(part in name for part in ("bias", "LayerNorm.weight"))
            groups.append({"params": [parameter], "lr": 2e-2 * 0.5**depth, "weight_decay": 0.5 * has_decay})
    return train_steps(library, model, lambda inputs, labels: run_backward(model(**inputs, labels=labels).loss), groups)


@pytest.mark.parametrize("run_script", [run_simcse, run_bert_crf, run_fgm, run_r_drop, run_layer_wise_decay])
def test_script_gives_the_losses_of_transformers(run_script):
    expected = run_script(transformers)
    assert len(expected) == STEP_COUNT
    assert_close(run_script(minibert), expected, 1e-4)
