"""A truncated or corrupt checkpoint file loads or raises a clear error. MINIBERT_FUZZ sets the attempts per file."""

import json
import os
import random
import shutil
from contextlib import contextmanager

import pytest
import torch

from minibert import BertForQuestionAnswering, BertTokenizer
from minibert.weights import tensorflow
from tests.support.helpers import GOOGLE_TOY, TOY, copy_checkpoint, load_weights

ATTEMPT_COUNT = int(os.environ.get("MINIBERT_FUZZ", 100))
OTHER_FILES = [
    "pytorch_model.bin",
    "old.pt",
    "config.json",
    "vocab.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "bert_config.json",
    "model.ckpt-7.index",
    "model.ckpt-7.index unchecked",
    "model.ckpt-7.data-00001-of-00003",
    "bert.zip",
]
INVALID_VALUES = [
    None,
    -1,
    0,
    1,
    3,
    1.5,
    999,
    60_000,
    10**7,
    10**30,
    "",
    "x",
    True,
    [],
    [[]],
    [1],
    {},
    {"a": 1},
    {"9": "x"},
    float("nan"),
]


def mutate_bytes(content, generator):
    content = bytearray(content)
    position = generator.randrange(generator.choice([len(content), min(len(content), 3000)]))  # headers come first
    operation = generator.choice(["truncate", "replace", "delete", "insert"])
    if operation == "truncate":
        return content[:position]
    length = generator.choice([1, 1, 4, 8])
    new_bytes = generator.choice([generator.randbytes(length), b"\xff" * length, b"9" * length])
    end = position if operation == "insert" else position + length
    content[position:end] = b"" if operation == "delete" else new_bytes
    return content


def mutate_json(node, generator):
    key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if node[key] and isinstance(node[key], dict | list) and generator.random() < 0.7:
        mutate_json(node[key], generator)
    elif generator.random() < 0.2:
        del node[key]
    else:
        node[key] = generator.choice(INVALID_VALUES)
    return node


@contextmanager
def limit_address_space():
    """Make a very large allocation fail, even if its memory is never accessed."""
    resource = pytest.importorskip("resource")
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    if os.path.exists("/proc/self/statm"):
        with open("/proc/self/statm") as file:
            resource.setrlimit(
                resource.RLIMIT_AS, (int(file.read().split()[0]) * resource.getpagesize() + 2**30, previous_limits[1])
            )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


def create_checkpoint(name, directory):
    if name.startswith(("model.ckpt", "bert_config")):
        return copy_checkpoint(GOOGLE_TOY, directory)
    if name == "bert.zip":
        return shutil.make_archive(directory / "bert", "zip", GOOGLE_TOY)
    copy_checkpoint(TOY, directory)
    BertTokenizer.from_pretrained(TOY).save_pretrained(directory)
    if name == "tokenizer.json":
        (directory / "vocab.txt").unlink()
        (directory / "tokenizer_config.json").unlink()
    if name in ("pytorch_model.bin", "old.pt"):
        (directory / "model.safetensors").unlink()
        torch.save(load_weights(TOY), directory / name, _use_new_zipfile_serialization=name != "old.pt")
    return directory


@pytest.mark.parametrize(
    "name", ["model.safetensors", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_FILES)]
)
def test_corrupt_file_loads_or_raises_with_its_path(name, tmp_path, monkeypatch):
    name, _, unchecked = name.partition(" ")
    if unchecked:  # disable the checksums, so that the parser receives the corrupt data
        always_equal = type("AlwaysEqual", (), {"__ne__": lambda *_: False})()
        monkeypatch.setattr(tensorflow, "compute_masked_crc32c", lambda _: always_equal)
    source = create_checkpoint(name, tmp_path)
    path = tmp_path / name
    generator = random.Random(0)
    error_count = 0
    original = path.read_bytes()
    with limit_address_space():
        for attempt in range(ATTEMPT_COUNT):
            mutates_json = name.endswith(".json") and attempt % 3
            path.unlink()
            path.write_bytes(
                json.dumps(mutate_json(json.loads(original), generator)).encode()
                if mutates_json
                else mutate_bytes(original, generator)
            )
            try:
                BertTokenizer.from_pretrained(source)(["a good film", "[MASK]"], padding=True, truncation=True)
                if not name.startswith(("vocab", "tokenizer")):
                    BertForQuestionAnswering.from_pretrained(source)(torch.tensor([[2, 5, 3]]))
            except (ValueError, FileNotFoundError) as error:
                assert str(tmp_path) in str(error)
                error_count += 1
    assert error_count > 0
