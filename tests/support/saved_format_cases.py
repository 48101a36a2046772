"""A short run of each task, through public names only, so that a released version can run it too.

As a script, with that version installed, it writes the fixtures: python saved_format_cases.py OUTPUT_DIRECTORY
Every path is relative to that directory, since a training state records the name of its starting checkpoint.
"""

import json
import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch

import minibert
from minibert import Answerer, Classifier, MaskFiller, Tagger

WORDS = list("abcdefghij")
_generator = random.Random(0)
TEXTS = [" ".join([WORDS[index % 3], *_generator.choices(WORDS[3:], k=2 + index % 4)]) for index in range(40)]
TEXTS[-12:] = [text.upper() for text in TEXTS[1:13]]  # duplicates, which the dev split of format 1 ignored
LABELS = ["xyz"["abc".index(text[0].lower())] for text in TEXTS]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
SENTENCES = [(text.split(), ["B-X", *["O"] * (len(text.split()) - 1)]) for text in TEXTS]
QUESTIONS = [(question, context, [(context[0], 0)]) for question, context in PAIRS]
SCHEDULE = {"max_steps": 6, "eval_every": 2, "batch_size": 8, "lr": 0.01, "dev_share": 0.2}
INTERRUPTED_STEP = 3


def select_rows(labels):
    return zip(*[row for row in zip(TEXTS, LABELS, strict=True) if row[1] in labels], strict=True)


def compute_logits(classifier):
    return classifier.decision_function(PAIRS[:4] if classifier.takes_pairs else TEXTS[:4]).tolist()


def compute_answer_scores(answerer):
    return [answer.score for answer in answerer.predict(PAIRS[:4])]


def compute_tag_scores(tagger):
    inputs = tagger.tokenizer(TEXTS[0], return_tensors="pt")
    return tagger.model(**inputs).logits.tolist()


def compute_mask_scores(predictor):
    return [candidate.score for candidate in predictor.fill("a [MASK] d")[0]]


def train_student(**options):
    schedule = {name: value for name, value in SCHEDULE.items() if name != "dev_share"}
    dev = [f"{text} j j" for text in TEXTS], LABELS
    return minibert.distill(
        "finished/few-shot", TEXTS, LABELS, dev=dev, shapes="2x4x4", copies=1, **schedule, **options
    )


# name: (predictor class, training function, output function)
CASES = {
    "few-shot": (Classifier, lambda **options: Classifier.fit(TEXTS, LABELS, "start", **options), compute_logits),
    "classification": (
        Classifier,
        lambda **options: Classifier.fit(TEXTS, LABELS, "start", **SCHEDULE, **options),
        compute_logits,
    ),
    "missing-class": (
        Classifier,
        lambda **options: Classifier.fit(*select_rows("xy"), "finished/few-shot", **options),
        compute_logits,
    ),
    "multi-label": (
        Classifier,
        lambda **options: Classifier.fit(
            TEXTS, [text.lower().split()[:2] for text in TEXTS], "start", **SCHEDULE, **options
        ),
        compute_logits,
    ),
    "regression": (
        Classifier,
        lambda **options: Classifier.fit(
            PAIRS, [len(text) + 0.5 for text in TEXTS], "start", task="regression", **SCHEDULE, **options
        ),
        compute_logits,
    ),
    "tagging": (Tagger, lambda **options: Tagger.fit(SENTENCES, "start", **SCHEDULE, **options), compute_tag_scores),
    "answering": (
        Answerer,
        lambda **options: Answerer.fit(QUESTIONS, "start", **SCHEDULE, **options),
        compute_answer_scores,
    ),
    "pretraining": (
        MaskFiller,
        lambda **options: minibert.pretrain("corpus.txt", model="start", **SCHEDULE, **options),
        compute_mask_scores,
    ),
    "distillation": (Classifier, train_student, compute_logits),
}


def run_case(name, output_directory, **options):
    """Without dropout, so that the result does not depend on how masks are drawn."""
    _, train, compute_outputs = CASES[name]
    return compute_outputs(train(out=output_directory, dropout=0, device="cpu", quiet=True, **options))


def interrupt_run(entry):
    if entry["step"] == INTERRUPTED_STEP:
        signal.raise_signal(signal.SIGINT)


def write_fixtures():
    torch.manual_seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tokenizer = minibert.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
    config = minibert.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=24, initializer_range=0.3, **shape)
    minibert.BertForPreTraining(config).save_pretrained("start")
    tokenizer.save_pretrained("start")
    Path("corpus.txt").write_text("\n\n".join(TEXTS))
    outputs = {}
    for name in CASES:
        outputs[name] = run_case(name, f"finished/{name}")
        with suppress(KeyboardInterrupt):
            run_case(name, f"interrupted/{name}", callbacks=[interrupt_run])
    Path("outputs.json").write_text(json.dumps(outputs))
    for path in Path().rglob("report.html"):  # which nothing reads
        path.unlink()


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_fixtures()
