"""Masked-LM training steps, and prediction tasks compared with transformers' pipelines at their defaults."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import BASE, DISPLAY_NAMES, MINILM, NER, TINY, get_data_directory, load_dataset


class MaskedLMCase(NamedTuple):
    model: str
    batch_size: int  # rows of 128 tokens
    steps_per_round: int
    device: str = "cpu"
    precision: str = "fp32"


_MASKED_LM_CASES = {"mlm-tiny": MaskedLMCase(TINY, 32, 5), "mlm-base": MaskedLMCase(BASE, 8, 1)}
CASES = (*_MASKED_LM_CASES, "embed", "tag", "fill-mask")


def create_minibert_mlm_workload(case: MaskedLMCase, texts: list[str]) -> Workload:
    """Return a workload that runs the training step of `pretrain` on `texts`, and returns the losses."""
    from minibert import BertForMaskedLM, BertTokenizer
    from minibert.data.batching import TokenizedTexts
    from minibert.devices import get_token_budget
    from minibert.options import PretrainOptions, TrainingOptions
    from minibert.tasks.pretraining.corpus import Corpus
    from minibert.tasks.pretraining.masked_lm import MaskedBatches, compute_pretraining_loss
    from minibert.training.step import TrainingStep

    tokenizer = BertTokenizer.from_pretrained(case.model)
    tokens = TokenizedTexts.from_texts(tokenizer, texts)
    passages = np.stack([tokens.starts[:, 0], tokens.lengths[:, 0].clip(max=126), np.arange(len(texts))], 1)
    masked_batches = MaskedBatches(Corpus(tokens.ids, tokens.ids, passages, ""), passages, tokenizer, PretrainOptions())
    model = BertForMaskedLM.from_pretrained(case.model).to(case.device)
    generator = np.random.default_rng(0)
    token_budget = 2 * get_token_budget(model.config.hidden_size, model.device)
    training_step = TrainingStep(
        model, compute_pretraining_loss, TrainingOptions(), token_budget, case.precision, is_private=True
    )
    batches = np.arange(len(texts)).reshape(-1, case.steps_per_round, case.batch_size)

    def run_step(rows: np.ndarray) -> float:
        loss, _ = training_step.step(masked_batches.create_batch(rows, generator), 1e-5)
        return loss.item()

    return lambda round_index: list(map(run_step, batches[round_index]))


def create_transformers_mlm_workload(case: MaskedLMCase, texts: list[str]) -> Workload:
    """Return a workload that trains transformers' masked LM on `texts` in a plain loop, and returns the losses."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    model = transformers.BertForMaskedLM.from_pretrained(case.model).to(case.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    encoded = [tokenizer(text, truncation=True, max_length=128, return_special_tokens_mask=True) for text in texts]
    batches = np.arange(len(texts)).reshape(-1, case.steps_per_round, case.batch_size)

    def run_step(rows: np.ndarray) -> float:
        inputs = {key: tensor.to(case.device) for key, tensor in collate([encoded[row] for row in rows]).items()}
        with torch.autocast(case.device, torch.bfloat16, enabled=case.precision == "bf16"):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return lambda round_index: list(map(run_step, batches[round_index]))


def _create_minibert_workload(task: str, texts: list[str]) -> Workload:
    from minibert import Embedder, MaskFiller, Tagger

    if task == "embed":
        embedder = Embedder.load(MINILM, "cpu")
        return lambda _: embedder.embed(texts)
    if task == "tag":
        tagger = Tagger.load(NER, "cpu")
        return lambda _: [[(entity.label, entity.start, entity.end) for entity in row] for row in tagger.tag(texts)]
    predictor = MaskFiller.load(BASE, "cpu")
    return lambda _: [masks[0][0].token for masks in predictor.fill(texts)]


def _create_pipeline_workload(task: str, texts: list[str]) -> Workload:
    """Return a workload whose output has the format of `_create_minibert_workload`."""
    from transformers import pipeline

    def pool_tokens(token_vectors: list[list[float]]) -> np.ndarray:
        mean = np.mean(token_vectors, 0)
        return mean / np.linalg.norm(mean)

    if task == "embed":
        extract_features = pipeline("feature-extraction", MINILM, device="cpu")
        return lambda _: np.array([pool_tokens(row[0]) for row in extract_features(texts)])
    if task == "tag":
        tag = pipeline("ner", NER, aggregation_strategy="first", device="cpu")
        return lambda _: [[(span["entity_group"], span["start"], span["end"]) for span in row] for row in tag(texts)]
    fill_mask = pipeline("fill-mask", BASE, device="cpu")
    return lambda _: [fill_mask.tokenizer.convert_ids_to_tokens(row[0]["token"]) for row in fill_mask(texts)]


def _create_sentence_transformers_workload(texts: list[str]) -> Workload:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    return lambda _: model.encode(texts)


def _run_masked_lm_case(case: MaskedLMCase, round_count: int) -> None:
    texts, _ = load_dataset("imdb", "train", (round_count + 1) * case.steps_per_round * case.batch_size)
    factories = {
        "minibert": partial(create_minibert_mlm_workload, case, texts),
        "transformers": partial(create_transformers_mlm_workload, case, texts),
    }
    results = measure_workloads(factories, round_count)
    notes = {library: f"first loss {np.mean(result.output):.2f}" for library, result in results.items()}
    title = f"Masked-LM step, {DISPLAY_NAMES[case.model]}, IMDB, {case.batch_size} x 128"
    print_results(title, results, case.steps_per_round, notes=notes)


def _run_prediction_case(task: str, round_count: int) -> None:
    from minibert import read_conll

    if task == "tag":
        texts = [" ".join(words) for words, _ in read_conll(get_data_directory() / "wnut17" / "emerging.dev.conll")]
        round_count = 1  # the pipeline takes a minute
    else:
        texts, _ = load_dataset("sst2", "dev")
    if task == "fill-mask":
        texts = ["[MASK] " + text.partition(" ")[2] for text in texts[:100]]
    factories = {
        "minibert": partial(_create_minibert_workload, task, texts),
        "transformers pipeline": partial(_create_pipeline_workload, task, texts),
    }
    if task == "embed":
        factories["sentence-transformers"] = partial(_create_sentence_transformers_workload, texts)
    results = measure_workloads(factories, round_count)
    expected = results["minibert"].output
    for library, result in results.items():
        if task == "embed":
            np.testing.assert_allclose(result.output, expected, atol=1e-5)
            continue
        rows = zip(texts, expected, result.output, strict=True)
        if mismatches := [(text, first, second) for text, first, second in rows if first != second]:
            raise AssertionError(f"{library} differs from minibert on {len(mismatches)} texts: {mismatches[:5]}")
    print_results(f"{task}, {len(texts)} texts", results)


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds."""
    if name in _MASKED_LM_CASES:
        _run_masked_lm_case(_MASKED_LM_CASES[name], round_count)
    else:
        _run_prediction_case(name, round_count)
