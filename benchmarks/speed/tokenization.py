"""The time from texts to lists of token IDs. Every round uses a new tokenizer, so its caches are empty."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import BASE, CHINESE, load_dataset

CASES = {"thucnews": CHINESE, "sst2": BASE, "imdb": BASE, "one-line": BASE}
LIBRARIES = ("minibert", "minibert trainer and predictors", "tokenizers", "transformers", "tokie")


def _create_encoder(library: str, model: str) -> Callable[[list[str]], object]:
    from minibert.weights.source import CheckpointSource

    path = CheckpointSource(model).find_file("tokenizer.json")
    assert path
    if library == "tokenizers":
        from tokenizers import Tokenizer

        rust_tokenizer = Tokenizer.from_file(str(path))
        return lambda texts: [encoding.ids for encoding in rust_tokenizer.encode_batch_fast(texts)]
    if library == "tokie":
        import tokie

        tokie_tokenizer = tokie.Tokenizer.from_json(str(path))
        cls_id = tokie_tokenizer.id("[CLS]")
        sep_id = tokie_tokenizer.id("[SEP]")

        def encode(texts: list[str]) -> list[list[int]]:
            ids, ends = (array.tolist() for array in tokie_tokenizer.batch(texts))
            return [[cls_id, *ids[start:end], sep_id] for start, end in pairwise([0, *ends])]

        return encode
    tokenizer = import_module(library.split()[0]).BertTokenizer.from_pretrained(path.parent)
    if library == "minibert trainer and predictors":  # they store all IDs in one array
        return lambda texts: tokenizer.backend.encode_flat(texts)
    return lambda texts: tokenizer(texts, return_token_type_ids=False, return_attention_mask=False)["input_ids"]


def _create_workload(library: str, model: str, texts: list[str], round_count: int) -> Workload:
    encoders = [_create_encoder(library, model) for _ in range(round_count + 1)]
    outputs = []  # retained, so that deallocation is not timed

    def run_round(round_index: int) -> object:
        outputs.append(encoders[round_index](texts))
        return outputs[-1]

    return run_round


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds, and compare the IDs with those of the tokenizers library."""
    texts, _ = load_dataset("imdb" if name == "one-line" else name, "train")
    if name == "one-line":
        texts = [" ".join(texts * 2)[: 10**7]]
    factories = {library: partial(_create_workload, library, CASES[name], texts, round_count) for library in LIBRARIES}
    results = measure_workloads(factories, round_count)
    expected = results["tokenizers"].output
    assert results["minibert"].output == expected
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    notes = {library: f"{megabytes / result.median:.1f} MB/s" for library, result in results.items()}
    id_pairs = zip(results["tokie"].output, expected, strict=True)
    mismatch_count = sum(list(actual_ids) != expected_ids for actual_ids, expected_ids in id_pairs)
    notes["tokie"] += f"; {mismatch_count} rows differ"
    print_results(f"Tokenize {name}, {megabytes:.1f} MB", results, notes=notes)
