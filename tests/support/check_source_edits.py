"""Edit each `forward` in a copy of the package in turn, and print which entry points follow the edit, as JSON lines.

Usage: python check_source_edits.py DIRECTORY CHECKPOINT EDIT..., where DIRECTORY contains the copy of `minibert`.
"""

import ast
import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

TEXTS = ["the film was good", "awful", "a dog and a cat was very bad food", "great food"] * 4
UNSEEN_TEXTS = ["a good cat", "the dog was bad", "very good"]
FIT_OPTIONS = {"max_steps": 1, "lr": 1e-9, "head_lr": 1e-9, "dropout": 0, "quiet": True, "device": "cpu"}
# Mixes tokens, so it gives another result if texts are packed or if the last layer computes only [CLS].
EDIT = "{0} = {0} + 0.5 * {0}[:, 1].unsqueeze(1).roll(1, -1)"
INPUT_EDIT = EDIT.format("hidden_states")
# Class name: (file, method, statement, start of the statement that it precedes).
EDITS = {
    "BertEmbeddings": ("modules", "forward", EDIT.format("states"), "return"),
    "BertSelfAttention": ("modules", "forward", EDIT.format("value"), "scores ="),
    "BertSelfOutput": ("modules", "forward", INPUT_EDIT, "projected ="),
    "BertAttention": ("modules", "forward", EDIT.format("context"), "return"),
    "BertIntermediate": ("modules", "forward", INPUT_EDIT, "return"),
    "BertOutput": ("modules", "__init__", "self.LayerNorm.eps = 5.0", None),
    "BertLayer": ("modules", "forward", EDIT.format("attended"), "return"),
    "BertEncoder": ("modules", "forward", INPUT_EDIT, "return"),
    "BertPooler": ("modules", "forward", INPUT_EDIT, "return"),
    "BertModel": ("modules", "forward", EDIT.format("states"), "pooled ="),
    "_LogitsHead": ("heads", "forward", "encoded.pooler_output = encoded.last_hidden_state[:, 1]", "logits ="),
    "_ClassifierHead": (
        "heads",
        "__init__",
        "self.extra = nn.Linear(2, 2); self.bert.pooler.activation = nn.ELU()",
        None,
    ),
}


def edit_source(source, class_name):
    """Insert the statement of the edit into the method, or append it if the edit names no position."""
    _, method_name, statement, successor = EDITS[class_name]
    tree = ast.parse(source)
    class_node = next(node for node in tree.body if getattr(node, "name", None) == class_name)
    body = next(node for node in class_node.body if getattr(node, "name", None) == method_name).body
    index = len(body)
    if successor:
        index = next(index for index, node in enumerate(body) if ast.unparse(node).startswith(successor))
    body[index:index] = ast.parse(statement).body
    return ast.unparse(tree)


def write_source(path, source):
    path.write_text(source, encoding="utf-8")
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


def import_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "minibert"]:
        del sys.modules[name]
    return importlib.import_module("minibert")


@torch.no_grad()
def compute_formula_logits(model, tokenizer):
    """A global hook disables every fast path. One text at a time needs no padding."""
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        return np.concatenate([model.eval()(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS[:4]])


def compare_logits(compute_logits, expected):
    try:
        actual = np.asarray(compute_logits())[:4]
    except ValueError as error:
        return f"raises: {error}"
    return "follows" if np.allclose(actual, expected, atol=1e-4) else "differs"


def check_entry_points(checkpoint, output_directory, writes_onnx_file):
    minibert = import_package()
    tokenizer = minibert.BertTokenizer.from_pretrained(checkpoint)
    model = minibert.BertForSequenceClassification.from_pretrained(checkpoint)
    initial_logits = compute_formula_logits(model, tokenizer)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    training_logits = {}

    def record_loss(logits, targets):
        if logits.requires_grad:
            training_logits.update(enumerate(logits.detach().numpy()))
        return torch.nn.functional.cross_entropy(logits, targets)

    labels = [model.config.id2label[index] for index in (0, 1, 2, 0)] * 4
    options = {"loss": record_loss, "dev_share": 0, "few_rows": False, "batch_size": 16, **FIT_OPTIONS}
    minibert.Classifier.fit(TEXTS, labels, checkpoint, out=output_directory, **options)
    # fit replaces the classifier. The learning rate is too small to change the weights after that.
    trained = minibert.BertForSequenceClassification.from_pretrained(output_directory)
    expected = compute_formula_logits(trained, tokenizer)
    distances = abs(np.stack(list(training_logits.values()))[:, None] - expected).max(2)

    def predict(precision="fp32"):
        return minibert.Classifier.load(output_directory, "cpu", precision).decision_function(TEXTS)

    def export(precision="fp32"):
        minibert.export_onnx(output_directory, output_directory / f"{precision}.onnx", precision=precision)
        return minibert.Classifier.load(output_directory / f"{precision}.onnx").decision_function(TEXTS)

    def run_exported_module():
        """Run the module that the exporter would trace. Tracing takes several seconds."""
        with mock.patch("torch.onnx.export", side_effect=InterruptedError) as trace, suppress(InterruptedError):
            export()
        module = trace.call_args.args[0].eval()
        return module(inputs["input_ids"], inputs["attention_mask"], inputs["token_type_ids"])["logits"].detach()

    def distill():
        teacher = minibert.Classifier.load(output_directory, "cpu")
        options = {"shapes": "2x8x8", "copies": 1, "max_steps": 1, "quiet": True, "device": "cpu"}
        student = minibert.distill(teacher, TEXTS, labels, dev=(UNSEEN_TEXTS, labels[:3]), **options)
        actual = student.decision_function(TEXTS[:4])
        return expected + actual - student.apply_output_scale(compute_formula_logits(student.model, tokenizer))

    return {
        "logits": initial_logits.tolist(),
        "model": compare_logits(lambda: model(**inputs).logits.detach(), initial_logits),
        "fit": "follows" if distances.min(1).max() < 1e-4 else "differs",
        "predict": compare_logits(predict, expected),
        "int8": compare_logits(lambda: predict("int8"), expected),
        "int8 export": compare_logits(lambda: export("int8"), expected),
        "distill": compare_logits(distill, expected),
        "export": compare_logits(export if writes_onnx_file else run_exported_module, expected),
    }


def main(directory, checkpoint, *class_names):
    sys.path.insert(0, directory)
    for class_name in class_names:
        path = Path(directory) / "minibert" / f"{EDITS[class_name][0]}.py"
        source = path.read_text(encoding="utf-8")
        write_source(path, edit_source(source, class_name))
        results = check_entry_points(checkpoint, Path(directory) / class_name, class_name == "BertEncoder")
        print(json.dumps({"class_name": class_name, **results}), flush=True)
        write_source(path, source)


if __name__ == "__main__":
    main(*sys.argv[1:])
