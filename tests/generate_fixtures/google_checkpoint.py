"""Create fixtures/google. Run it as a script, in an environment with TensorFlow.

The fixture is a sharded checkpoint of a one-layer BERT with Google's variable names, a SQuAD head and Adam slots,
and the outputs that TensorFlow computes for it.
"""

import json
import os
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "google"
HIDDEN_SIZE = 8
HEAD_COUNT = 2
INTERMEDIATE_SIZE = 12
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
MAX_POSITIONS = 16
generator = np.random.default_rng(0)


def create_variable(name, *shape, mean=0.0):
    with tf.device(f"/cpu:{len(name) % 2}"):  # a sharded saver writes one file for each device
        return tf.get_variable(name, initializer=generator.normal(mean, 0.4, shape).astype("float32"))


def apply_dense(x, name, size):
    return tf.tensordot(x, create_variable(f"{name}/kernel", x.shape[-1], size), 1) + create_variable(
        f"{name}/bias", size
    )


def apply_layer_norm(x, name):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    gamma = create_variable(f"{name}/LayerNorm/gamma", HIDDEN_SIZE, mean=1)
    beta = create_variable(f"{name}/LayerNorm/beta", HIDDEN_SIZE)
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)


def build_network(ids, mask, types):
    x = tf.gather(create_variable("bert/embeddings/word_embeddings", len(VOCAB), HIDDEN_SIZE), ids)
    x += tf.gather(create_variable("bert/embeddings/token_type_embeddings", 2, HIDDEN_SIZE), types)
    x = apply_layer_norm(
        x + create_variable("bert/embeddings/position_embeddings", MAX_POSITIONS, HIDDEN_SIZE)[: ids.shape[1]],
        "bert/embeddings",
    )
    layer = "bert/encoder/layer_0"
    projections = (apply_dense(x, f"{layer}/attention/self/{name}", HIDDEN_SIZE) for name in ("query", "key", "value"))
    query, key, value = (tf.reshape(projection, (*ids.shape, HEAD_COUNT, -1)) for projection in projections)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key) / (HIDDEN_SIZE / HEAD_COUNT) ** 0.5 - 1e4 * (
        1 - mask[:, None, None]
    )
    context = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), value), x.shape)
    x = apply_layer_norm(
        x + apply_dense(context, f"{layer}/attention/output/dense", HIDDEN_SIZE), f"{layer}/attention/output"
    )
    intermediate = apply_dense(x, f"{layer}/intermediate/dense", INTERMEDIATE_SIZE)
    x = apply_layer_norm(
        x + apply_dense(intermediate * (1 + tf.erf(intermediate / 2**0.5)) / 2, f"{layer}/output/dense", HIDDEN_SIZE),
        f"{layer}/output",
    )
    spans = tf.einsum("bsh,oh->bso", x, create_variable("cls/squad/output_weights", 2, HIDDEN_SIZE)) + create_variable(
        "cls/squad/output_bias", 2
    )
    return {
        "last_hidden_state": x,
        "pooler_output": tf.tanh(apply_dense(x[:, 0], "bert/pooler/dense", HIDDEN_SIZE)),
        "spans": spans,
    }


if __name__ == "__main__":
    tf.disable_eager_execution()
    mask = (np.arange(6) < np.array([[6], [3]])).astype("int64")
    inputs = {
        "input_ids": generator.integers(1, len(VOCAB), (2, 6)) * mask,
        "attention_mask": mask,
        "token_type_ids": mask * (np.arange(6) > 3),
    }
    outputs = build_network(*inputs.values())
    create_variable("bert/pooler/dense/kernel/adam_m", HIDDEN_SIZE, HIDDEN_SIZE)
    create_variable("bert/pooler/dense/kernel/adam_v", HIDDEN_SIZE, HIDDEN_SIZE)
    tf.train.get_or_create_global_step()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    os.chdir(OUTPUT_DIRECTORY)
    with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
        session.run(tf.global_variables_initializer())
        np.savez("expected.npz", **inputs, **session.run(outputs))
        tf.train.Saver(sharded=True).save(session, "./model.ckpt-7", write_meta_graph=False, write_state=False)
    sizes = {
        "hidden_size": HIDDEN_SIZE,
        "num_attention_heads": HEAD_COUNT,
        "intermediate_size": INTERMEDIATE_SIZE,
        "vocab_size": len(VOCAB),
    }
    Path("bert_config.json").write_text(
        json.dumps({**sizes, "num_hidden_layers": 1, "max_position_embeddings": MAX_POSITIONS}) + "\n"
    )
    Path("vocab.txt").write_text("\n".join(VOCAB) + "\n")
