"""Data and checkpoints for the tests of embedders and rerankers."""

import json
import random

import torch
from safetensors.torch import save_file

from minibert import BertConfig, BertForSequenceClassification, BertModel, Embedder, PairScorer
from minibert.training.process_state import use_seed
from tests.support.helpers import TOY, copy_checkpoint
from tests.support.training import QUIET_CPU

MATCHING_WORDS = {"cat": "good", "dog": "bad", "film": "great", "food": "awful"}
OPTIONS = {"lr": 3e-3, "max_steps": 3, "eval_every": 100, "batch_size": 16, **QUIET_CPU}


def generate_triples(count, seed=0):
    """Generate (query, passage, negative) with distinct texts. One word of a query selects one word of its passage."""
    generator = random.Random(seed)
    used_texts = set()

    def generate_text(word):
        words = generator.choices(["the", "a", "was", "is", "very", "and"], k=generator.randint(2, 6))
        text = " ".join([*words, word])
        if text in used_texts:
            return generate_text(word)
        used_texts.add(text)
        return text

    triples = []
    for _ in range(count):
        topic, other_topic = generator.sample(list(MATCHING_WORDS), 2)
        triples.append(tuple(map(generate_text, (topic, MATCHING_WORDS[topic], MATCHING_WORDS[other_topic]))))
    return triples


def convert_to_labelled_pairs(triples):
    """Return the pairs of each query with its passage and with its negative, and their labels."""
    pairs = [(query, text) for query, *texts in triples for text in texts]
    return pairs, [1, 0] * len(triples)


TRIPLES = generate_triples(80)
PAIRS = [triple[:2] for triple in TRIPLES]
LABELLED_PAIRS, LABELS = convert_to_labelled_pairs(TRIPLES)
TEXTS = [text for triple in TRIPLES[:4] for text in triple] + ["the cat was very good " * 20]


def fit_embedder(pairs=PAIRS, scores=None, model=TOY, **options):
    return Embedder.fit(pairs, scores, model, **OPTIONS | options)


def fit_reranker(pairs=LABELLED_PAIRS, labels=LABELS, model=TOY, **options):
    return PairScorer.fit(pairs, labels, model, **OPTIONS | options)


def write_encoder(directory, model_class=BertModel, **config):
    """Write a random model with the toy's shape. The toy gives all texts similar vectors, and so tiny gradients."""
    copy_checkpoint(TOY, directory)
    with use_seed(0):
        model_class(BertConfig.from_pretrained(TOY, initializer_range=0.1, **config)).save_pretrained(directory)
    return directory


def write_cross_encoder(directory, **config):
    """Write a checkpoint whose head has one output. `config` is added to config.json."""
    path = write_encoder(directory, BertForSequenceClassification, num_labels=1) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return directory


def write_sentence_encoder(directory, **config):
    """Write a checkpoint with a prompt that max pooling excludes, a dense layer, normalization and a length of 16."""
    write_encoder(directory, **config)
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{path or 'Transformer'}",
        }
        for index, path in enumerate(["", "Pooling", "Dense", "Normalize"])
    ]
    documents = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 16},
        "config_sentence_transformers.json": {"prompts": {"query": "very good "}, "default_prompt_name": "query"},
        "Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": "max", "include_prompt": False},
        "Dense/config.json": {"in_features": 32, "out_features": 12, "bias": False},
    }
    for name, document in documents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(document))
    weight = 0.1 * torch.randn(12, 32, generator=torch.Generator().manual_seed(0))
    save_file({"linear.weight": weight}, directory / "Dense" / "model.safetensors")
    return directory


def record_first_step(monkeypatch, fit):
    """Call `fit` with the options for one step on all rows. Return the loss, and the gradients by parameter name."""
    gradients = {}
    log = []
    model = fit.keywords["model"]

    def record_gradients(*_):
        gradients.update({name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None})
        return torch.tensor(0.0)

    monkeypatch.setattr("minibert.training.optimizer.Optimizer.step", record_gradients)
    fit(max_steps=1, dev_share=0, callbacks=[log.append])
    return log[0]["loss"], gradients
