"""The GPU benchmarks. BERT-base has seeded random weights, which take the same time as trained weights."""

import gc
import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers

import minibert
from minibert.data.batching import TokenizedTexts
from minibert.devices import FAST_CUDA_VARIABLE
from minibert.diagnostics.suite import list_fast_features
from minibert.tasks.classification.baseline_setup import build_tokenizer

from ..accuracy import transformers_trainer
from ..harness.runner import Result, Workload, WorkloadFactory, print_results
from ..harness.workloads import load_dataset
from ..speed import tasks, training

ROUND_COUNT = 3
REFERENCE_BATCH_SIZE = 512  # for headlines; longer texts get smaller batches
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CLASSIFIER_CLASS = "BertForSequenceClassification"
MODEL_CLASSES = {
    "Tagger": "BertForTokenClassification",
    "Answerer": "BertForQuestionAnswering",
    "MaskFiller": "BertForMaskedLM",
}


class GpuBenchmarks:
    """The benchmark parts as `measure_*` methods. On a CPU, the models and the workloads are small."""

    def __init__(self, scratch_directory: Path, tiny_model: str, device: str) -> None:
        self.scratch_directory = scratch_directory
        self.tiny_model = tiny_model
        self.device = device
        self.has_failed = False
        self.step_count = 1 if device == "cpu" else 50
        self.single_text_count = 3 if device == "cpu" else 200
        self.bulk_size = 100 if device == "cpu" else 20_000
        self.headlines, _ = load_dataset("thucnews", "train", 50_000)
        headline_counts = np.random.default_rng(0).integers(1, 13, self.bulk_size // 10)
        self.long_texts = ["".join(self.headlines[row : row + count]) for row, count in enumerate(headline_counts)]
        characters = set("".join(self.headlines).lower()) - set(" \u3000")
        self.chinese_model = self._save_model("chinese", build_tokenizer([], characters), 21128)
        self.english_model = self._save_model("english", minibert.BertTokenizer.from_pretrained(tiny_model), 30522)
        device_name = "A dry run on the CPU" if device == "cpu" else torch.cuda.get_device_name()
        print(f"{device_name}; torch {torch.__version__}, transformers {transformers.__version__}", end="; ")
        os.environ[FAST_CUDA_VARIABLE] = "1"
        print(f"the fast path has: {', '.join(list_fast_features(torch.device(device))) or 'nothing'}", flush=True)

    def _save_model(
        self, name: str, tokenizer: minibert.BertTokenizer, vocab_size: int, class_name: str = CLASSIFIER_CLASS
    ) -> str:
        shape = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 96} if self.device == "cpu" else {}
        config = minibert.BertConfig(vocab_size=vocab_size, num_labels=10 if name == "chinese" else 2, **shape)
        torch.manual_seed(0)
        with torch.device(self.device):
            model = getattr(minibert, class_name)(config)
        directory = self.scratch_directory / name
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return str(directory)

    def _compare_workloads(
        self,
        title: str,
        factories: dict[str, WorkloadFactory],
        items_per_round: int = 1,
        round_count: int = ROUND_COUNT,
    ) -> None:
        """Time all `factories` in this process, because CUDA initialization is slow. A failure skips one workload.

        Each minibert workload runs on both CUDA paths. The column `start` is the first round, in which every shape
        is new. It excludes loading.
        """
        fast_factories = {f"{name}, fast": factory for name, factory in factories.items() if "minibert" in name}
        results = {}
        workloads = {}
        for round_index in range(round_count + 1):
            for name, create_workload in (fast_factories | factories).items():
                if round_index and name not in workloads:
                    continue
                os.environ[FAST_CUDA_VARIABLE] = "1" if name in fast_factories else "0"
                try:
                    if round_index == 0:
                        workloads[name] = create_workload()
                    start_time = time.perf_counter()
                    output = workloads[name](round_index)
                    torch.get_device_module(self.device).synchronize()
                except Exception:
                    self.has_failed = True
                    print(f"{name} failed: {traceback.format_exc(-4)}")
                    workloads.pop(name, None)
                    results.pop(name, None)
                    continue
                seconds = time.perf_counter() - start_time
                if round_index == 0:
                    results[name] = Result(warmup_seconds=seconds)
                else:
                    results[name].seconds.append(seconds)
                results[name].output = output
        if results:
            print_results(title, results, items_per_round, notes=_describe_outputs(results))
        workloads.clear()
        gc.collect()

    def _compare_training_steps(
        self, title: str, case: training.Case, precision: str, **extra_variants: tuple[str, str]
    ) -> None:
        """Time `case` in `precision`. Each of `extra_variants` is another (padding, variant) of transformers."""
        texts, labels = training.load_training_rows(case, ROUND_COUNT)
        create_loop = partial(training.create_loop_workload, case=case, texts=texts, labels=labels)
        factories = {
            "minibert": partial(training.create_trainer_workload, case, texts, labels, precision),
            "minibert modules": partial(create_loop, "minibert", "longest", variant=precision),
            "transformers": partial(create_loop, "transformers", "longest", variant=precision),
        }
        for name, (padding, variant) in extra_variants.items():
            factories[f"transformers, {name}"] = partial(create_loop, "transformers", padding, variant=variant)
        title = f"Training step, {title}, {case.dataset}, batch {case.batch_size}, {precision}"
        self._compare_workloads(title, factories, case.steps_per_round)

    def measure_step(self) -> None:
        """Time a bf16 training step on THUCNews."""
        case = training.Case(self.chinese_model, "thucnews", 64, 32, self.step_count, self.device)
        compiled_variant = {} if self.device == "cpu" else {"compiled": ("max_length", "bf16, compiled")}
        self._compare_training_steps("BERT-base", case, "bf16", grouped=("grouped", "bf16"), **compiled_variant)

    def measure_other_steps(self) -> None:
        """Time training steps in fp32, on other data sets, with BERT-Tiny, and for a masked LM."""
        step_count = self.step_count // 4 or 1
        create_case = partial(training.Case, device=self.device)
        for title, case, precision in (
            ("BERT-base", create_case(self.chinese_model, "thucnews", 64, 32, step_count), "fp32"),
            ("BERT-base", create_case(self.english_model, "sst2", 32, 128, 2 * step_count), "bf16"),
            ("BERT-base", create_case(self.english_model, "imdb", 32, 512, step_count), "bf16"),
            ("BERT-Tiny", create_case(self.tiny_model, "sst2", 32, 128, self.step_count), "bf16"),
        ):
            self._compare_training_steps(title, case, precision)
        mlm_case = tasks.MaskedLMCase(self.english_model, 32, step_count, self.device, "bf16")
        texts, _ = load_dataset("imdb", "train", (ROUND_COUNT + 1) * step_count * mlm_case.batch_size)
        factories = {
            "minibert": partial(tasks.create_minibert_mlm_workload, mlm_case, texts),
            "transformers": partial(tasks.create_transformers_mlm_workload, mlm_case, texts),
        }
        self._compare_workloads("Masked-LM step, BERT-base, imdb, 32 x 128, bf16", factories, step_count)

    def _load_reference(
        self, class_name: str, directory: str, precision: str, batch_size: int = 1, variant: str = ""
    ) -> Callable[[list], np.ndarray]:
        """Return a function from texts to the logits of transformers. `variant` may be "sorted" or "compiled"."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        model = getattr(transformers, class_name).from_pretrained(directory, dtype=DTYPES[precision]).to(self.device)
        model = torch.compile(model, mode="reduce-overhead") if variant == "compiled" else model
        padding_options = {"padding": "max_length", "max_length": 40} if variant == "compiled" else {"padding": True}

        def compute_logits(texts: list) -> torch.Tensor:
            return model(**tokenizer(texts, return_tensors="pt", **padding_options).to(self.device))[0]

        @torch.no_grad() if variant == "compiled" else torch.inference_mode()
        def predict(texts: list) -> np.ndarray:
            if len(texts) == 1:
                return compute_logits(texts).float().cpu().numpy()
            order = np.argsort(list(map(len, texts))) if variant == "sorted" else np.arange(len(texts))
            batches = np.split(order, range(batch_size, len(texts), batch_size))
            logits = [compute_logits([texts[row] for row in rows]) for rows in batches]
            return torch.cat(logits).float().cpu().numpy()[np.argsort(order)]

        return predict

    def measure_one_text(self) -> None:
        """Time the classification of one text at a time, with new texts in each round."""

        def create_minibert_workload(precision: str, texts: list[str]) -> Workload:
            predict = minibert.Classifier.load(self.chinese_model, self.device, precision).predict
            return lambda round_index: [predict(text).label for text in texts[round_index :: ROUND_COUNT + 1]]

        def create_reference_workload(precision: str, texts: list[str], variant: str = "") -> Workload:
            predict = self._load_reference(CLASSIFIER_CLASS, self.chinese_model, precision, 1, variant)
            return lambda round_index: [predict([text]).argmax() for text in texts[round_index :: ROUND_COUNT + 1]]

        for precision in ("bf16", "fp32"):
            for title, source in (("headline", self.headlines), ("text of up to 250 tokens", self.long_texts)):
                texts = (source * 2)[: self.single_text_count * (ROUND_COUNT + 1)]
                factories = {
                    "minibert": partial(create_minibert_workload, precision, texts),
                    "transformers": partial(create_reference_workload, precision, texts),
                }
                if precision == "bf16" and title == "headline" and self.device == "cuda":
                    factories["transformers, compiled"] = partial(
                        create_reference_workload, precision, texts, "compiled"
                    )
                self._compare_workloads(f"One {title} to its label, {precision}", factories, self.single_text_count)

    def measure_bulk(self) -> None:
        """Time the classification and embedding of many texts in one call."""

        def create_minibert_workload(precision: str, texts: list[str], includes_tokenization: bool = True) -> Workload:
            classifier = minibert.Classifier.load(self.chinese_model, self.device, precision)
            if includes_tokenization:
                return lambda _: classifier.decision_function(texts)
            tokens = TokenizedTexts.from_texts(classifier.tokenizer, texts)
            return lambda _: classifier.compute_text_logits(tokens)

        def create_reference_workload(precision: str, texts: list[str], batch_size: int) -> Workload:
            predict = self._load_reference(CLASSIFIER_CLASS, self.chinese_model, precision, batch_size, "sorted")
            return lambda _: predict(texts)

        def create_embedding_workload(library: str, texts: list[str], batch_size: int) -> Workload:
            if library == "minibert":
                embed = minibert.Embedder.load(self.chinese_model, self.device, "bf16").embed
            else:
                model_class = import_module("sentence_transformers").SentenceTransformer
                model = model_class(self.chinese_model, device=self.device).bfloat16()
                embed = partial(model.encode, batch_size=batch_size)
            return lambda _: embed(texts)

        tokenizer = minibert.BertTokenizer.from_pretrained(self.chinese_model)
        libraries = ["minibert", "sentence-transformers"] if find_spec("sentence_transformers") else ["minibert"]
        for source, batch_size in (
            (self.headlines[: self.bulk_size], REFERENCE_BATCH_SIZE),
            (self.long_texts, REFERENCE_BATCH_SIZE // 4),
        ):
            for precision, texts in (("bf16", source), ("fp32", source[: len(source) // 4])):
                token_count = TokenizedTexts.from_texts(tokenizer, texts).full_lengths.sum()
                description = f"{len(texts):,} texts, {token_count:,} tokens, {precision}"
                factories = {
                    "minibert": partial(create_minibert_workload, precision, texts),
                    "minibert, from token ids": partial(create_minibert_workload, precision, texts, False),
                    "transformers, sorted": partial(create_reference_workload, precision, texts, batch_size),
                }
                self._compare_workloads(f"Classify {description}", factories)
                if precision == "bf16":
                    factories = {
                        name: partial(create_embedding_workload, name, texts, batch_size) for name in libraries
                    }
                    self._compare_workloads(f"Embed {description}", factories)

    def measure_tasks(self) -> None:
        """Time the other tasks on one input at a time, in fp32. transformers computes only the logits."""

        def create_minibert_workload(predictor_name: str, directory: str, inputs: list) -> Workload:
            predict = getattr(minibert, predictor_name).load(directory, self.device).predict
            return lambda _: [predict([item]) for item in inputs]

        def create_reference_workload(class_name: str, directory: str, inputs: list) -> Workload:
            predict = self._load_reference(class_name, directory, "fp32")
            return lambda _: [predict([item]).shape for item in inputs]

        texts = load_dataset("sst2", "dev")[0][: self.single_text_count // 4 or 1]
        pairs = [(text, " ".join(texts[:5])) for text in texts]
        masked_texts = [f"{text} [MASK]" for text in texts]
        tokenizer = minibert.BertTokenizer.from_pretrained(self.tiny_model)
        for predictor_name, inputs in zip(MODEL_CLASSES, (texts, pairs, masked_texts), strict=True):
            class_name = MODEL_CLASSES[predictor_name]
            directory = self._save_model(predictor_name, tokenizer, 30522, class_name)
            factories = {
                "minibert": partial(create_minibert_workload, predictor_name, directory, inputs),
                "transformers": partial(create_reference_workload, class_name, directory, inputs),
            }
            self._compare_workloads(predictor_name, factories, len(inputs))

    def measure_runs(self) -> None:
        """Time complete training runs with BERT-Tiny."""
        for name in ["answering"] if self.device == "cpu" else transformers_trainer.CASES:
            factories = {
                "minibert": partial(transformers_trainer.create_workload, name, "minibert"),
                "Trainer": partial(transformers_trainer.create_workload, name, "transformers"),
            }
            self._compare_workloads(f"Complete run, BERT-Tiny, {name}", factories, round_count=1)


def _describe_outputs(results: dict[str, Result]) -> dict[str, str]:
    """Return a note for each result: its score, or the largest difference of its array from the last array."""
    arrays = [result.output for result in results.values() if isinstance(result.output, np.ndarray)]
    notes = {}
    for name, result in results.items():
        if isinstance(result.output, np.ndarray):
            notes[name] = f"{abs(result.output - arrays[-1]).max():.1e} from the last"
        elif isinstance(result.output, float):
            notes[name] = f"score {result.output:.4f}"
    return notes
