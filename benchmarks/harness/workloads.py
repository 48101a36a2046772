"""The models and texts of the benchmarks, and a lower bound on the time of their matrix products."""

import os
import random
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BASE = "google-bert/bert-base-uncased"
CHINESE = "google-bert/bert-base-chinese"
DISTILBERT = "distilbert/distilbert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
PARAPHRASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NER = "dslim/bert-base-NER"
DISPLAY_NAMES = {
    TINY: "BERT-Tiny",
    MINILM: "MiniLM",
    BASE: "BERT-base",
    CHINESE: "Chinese BERT-base",
    DISTILBERT: "DistilBERT",
    ROBERTA: "RoBERTa-base",
}


def get_data_directory() -> Path:
    """Return the value of --data."""
    return Path(os.environ["MINIBERT_DATA"])


def list_reference_variants() -> list[str]:
    """Return the additional variants of transformers: "bf16" if the CPU supports it, and "compiled" with --compiled."""
    from minibert.acceleration.torch_internals import has_bf16_products

    variants = ["bf16"] if has_bf16_products() else []
    if os.environ.get("MINIBERT_COMPILE_REFERENCE"):
        variants.append("compiled")
    return variants


def load_dataset(name: str, split: str, sample_size: int | None = None) -> tuple[list[str], list[int]]:
    """Return the texts and class indices of `split` in the data set `name`, or a seeded sample of `sample_size`."""
    from minibert import read_examples
    from minibert.data.splits import find_splits

    examples = read_examples(find_splits(get_data_directory() / name)[split])
    class_indices = {label: index for index, label in enumerate(sorted(set(examples.labels)))}
    rows = random.Random(0).sample(range(len(examples)), sample_size) if sample_size else range(len(examples))
    texts = [examples.texts[row] for row in rows]
    labels = [class_indices[examples.labels[row]] for row in rows]
    return texts, labels


@cache
def measure_peak_flops(precision: str = "fp32") -> float:
    """Return the highest throughput of torch's kernels in `precision`, on a matrix product that fits in the cache."""
    import torch

    from minibert.acceleration.inference_linear import Int8Linear, PrepackedLinear

    inputs = torch.randn(512, 3072)
    layer = torch.nn.Linear(3072, 768).requires_grad_(False)
    if precision == "int8":
        narrower_layer = torch.nn.Linear(3072 - 8, 768)  # the scales of a row occupy eight bytes
        kernels = [(Int8Linear([narrower_layer]).product, inputs.to(torch.uint8))]
    else:
        kernels = [(PrepackedLinear([layer]), inputs), (layer, inputs)]
    durations = []
    for kernel, argument in kernels * 30:
        start_time = time.perf_counter()
        kernel(argument)
        durations.append(time.perf_counter() - start_time)
    return 2 * inputs.numel() * layer.out_features / min(durations)


def estimate_lower_bound(model: str, texts: Sequence[str], max_length: int = 512, precision: str = "fp32") -> float:
    """Return the seconds that the matrix products of classifying `texts` with `model` take at the peak throughput.

    The count excludes padding, and in the last layer every token except [CLS].
    """
    from minibert import BertConfig, BertTokenizer

    config = BertConfig.from_pretrained(model)
    ids = BertTokenizer.from_pretrained(model)(list(texts), truncation=True, max_length=max_length)["input_ids"]
    hidden_size = config.hidden_size
    token_count = sum(map(len, ids))
    full_layer_count = config.num_hidden_layers - 1
    products_per_token = 4 * hidden_size**2 + 2 * hidden_size * config.intermediate_size
    linear_products = full_layer_count * token_count * products_per_token + token_count * 2 * hidden_size**2
    linear_products += len(ids) * (products_per_token - hidden_size**2)
    attention_products = full_layer_count * 2 * hidden_size * sum(len(row) ** 2 for row in ids)
    return 2 * linear_products / measure_peak_flops(precision) + 2 * attention_products / measure_peak_flops()
