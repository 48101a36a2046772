"""Create fixtures/toy, a small random BERT, and record the outputs of transformers for it. Run it as a script."""

import json
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORDS = (
    "the a and is was not very good bad great awful film food cat dog un ##able ##ing ##ed ##ly zoe likes cr ##eme ok"
)
LETTERS = string.ascii_lowercase + string.digits + "αδοςσ\u1112\u1161\u11ab\u1100\u116e\u11a8"
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split(), *LETTERS, *(f"##{letter}" for letter in LETTERS)]
VOCAB = list(dict.fromkeys([*VOCAB, *string.punctuation, *"中国人好坏体育新闻。"]))
TEXTS = [
    "The film was very good!",
    "Zoë likes crème [MASK].",
    "unable, undoing; badly-made (really)",
    "中国人好。体育news新闻x",
    "한국 ok",
    "tab\there\r\nand\u00a0no\u200bbreak \x00\x1f\ufffd nul",
    "a[SEP]b [sep] [UNK]",
    "x" * 100 + " " + "y" * 101,
    "e\u0301 İ ǅ ﬁ ½ 🙂 ☃cat",
    "",
]
CALLS = [
    {},
    {"padding": True, "truncation": True, "max_length": 12},
    {"truncation": True, "max_length": 9, "stride": 2, "return_overflowing_tokens": True},
    {"text_pair": TEXTS[::-1], "padding": "max_length", "truncation": True, "max_length": 16},
]
LABELS = {
    "BertModel": {},
    "BertForMaskedLM": {"labels": "tokens"},
    "BertForNextSentencePrediction": {"labels": "binary"},
    "BertForPreTraining": {"labels": "tokens", "next_sentence_label": "binary"},
    "BertForSequenceClassification": {"labels": "classes"},
    "BertForTokenClassification": {"labels": "tags"},
    "BertForQuestionAnswering": {"start_positions": "starts", "end_positions": "ends"},
    "BertForMultipleChoice": {"labels": "choices"},
}


def create_model(directory):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=len(VOCAB), max_position_embeddings=64, num_labels=3, **shape)
    state = transformers.BertForPreTraining(config).state_dict()
    state = {name: tensor for name, tensor in state.items() if "decoder" not in name}
    for name, row_count in {"classifier": 3, "qa_outputs": 2}.items():
        state |= {f"{name}.weight": torch.empty(row_count, 32), f"{name}.bias": torch.empty(row_count)}
    state = {
        name: torch.randn_like(tensor) * 0.15 + name.endswith("LayerNorm.weight") for name, tensor in state.items()
    }
    config.save_pretrained(directory)
    save_file(state, directory / "model.safetensors", {"format": "pt"})
    (directory / "vocab.txt").write_bytes("".join(f"{token}\n" for token in VOCAB).encode())
    return state


def record_outputs(directory, state):
    mask = (torch.arange(12) < torch.tensor([[12], [5], [9], [2]])).long()
    inputs = {
        "input_ids": torch.randint(5, len(VOCAB), (4, 12)) * mask,
        "attention_mask": mask,
        "token_type_ids": (torch.arange(12) >= 4) * mask,
    }
    targets = {
        "tokens": torch.where((torch.rand(4, 12) < 0.4) & (mask > 0), inputs["input_ids"], -100),
        "tags": torch.where(mask > 0, torch.randint(3, (4, 12)), -100),
        "binary": torch.tensor([0, 1, 1, 0]),
        "classes": torch.tensor([2, 0, 1, 2]),
        "starts": torch.tensor([3, 1, 40, 0]),
        "ends": torch.tensor([5, 2, 41, 0]),
        "choices": torch.tensor([1, 0]),
    }
    saved = {f"inputs/{name}": tensor for name, tensor in inputs.items()}
    for head, target_names in LABELS.items():
        options = {"num_labels": 2} if head == "BertForQuestionAnswering" else {"ignore_mismatched_sizes": True}
        model = getattr(transformers, head).from_pretrained(directory, attn_implementation="eager", **options)
        model_inputs = inputs
        labels = {name: targets[target_name].clone() for name, target_name in target_names.items()}
        if head == "BertForMultipleChoice":
            model.classifier.load_state_dict({name: state[f"classifier.{name}"][:1] for name in ("weight", "bias")})
            model_inputs = {name: tensor.view(2, 2, 12) for name, tensor in inputs.items()}
        output_options = {"output_hidden_states": True, "output_attentions": True} if head == "BertModel" else {}
        outputs = model(**model_inputs, **labels, **output_options)
        outputs = {name: value for name, value in outputs.items() if name != "cross_attentions"}
        saved |= {f"{head}/labels/{name}": tensor for name, tensor in labels.items()}
        saved |= {
            f"{head}/out/{name}": torch.stack(value) if isinstance(value, tuple) else value
            for name, value in outputs.items()
        }
        if labels:
            outputs["loss"].backward()
            saved[f"{head}/gradient/value"] = model.bert.encoder.layer[0].attention.self.value.weight.grad
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in saved.items()}, FIXTURES / "outputs.safetensors"
    )


def record_encodings(directory):
    tokenizer = transformers.BertTokenizer.from_pretrained(directory)
    cases = []
    for options in CALLS:
        encoded = tokenizer(TEXTS, return_offsets_mapping=True, **options)
        word_ids = [encoded.word_ids(row) for row in range(len(encoded["input_ids"]))]
        cases.append({"options": options, "encoded": dict(encoded), "word_ids": word_ids})
    decoded = tokenizer.batch_decode(cases[0]["encoded"]["input_ids"])
    (FIXTURES / "encodings.json").write_text(json.dumps({"texts": TEXTS, "cases": cases, "decoded": decoded}) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    record_outputs(FIXTURES / "toy", create_model(FIXTURES / "toy"))
    record_encodings(FIXTURES / "toy")
