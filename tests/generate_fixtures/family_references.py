"""Create fixtures/families, a small random model for each non-BERT family, and record transformers' outputs."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.generate_fixtures.bert_references import FIXTURES, TEXTS, VOCAB, WORDS

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SETTINGS = {
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "roberta": SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "hidden_act": "relu"},
    "xlm-roberta": SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "electra": SHAPE | {"embedding_size": 8, "hidden_act": "relu"},
    "ernie": SHAPE | {"use_task_id": True, "type_vocab_size": 4, "hidden_act": "relu"},
}
HEADS = ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
TEXTS = [*TEXTS, "a <mask> film<mask>, a<pad>b </s>", "  two  spaces \n"]
CALLS = [
    {},
    {"truncation": True, "max_length": 9, "stride": 2, "return_overflowing_tokens": True},
    {"text_pair": TEXTS[::-1], "padding": "max_length", "truncation": True, "max_length": 16},
]


def create_tokenizer(family):
    words = WORDS.replace("##", "").split()
    if family == "roberta":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(
            [" " + " ".join(words)] * 3, 330, special_tokens=SPECIAL_TOKENS, show_progress=False
        )
        model = json.loads(trained.to_str())["model"]
        mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
        return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), mask_token=mask)
    if family == "xlm-roberta":
        characters = [token for token in VOCAB if len(token) == 1] + list("▁TZBP")
        pieces = [*SPECIAL_TOKENS, *(f"▁{word}" for word in words), *characters]
        return transformers.XLMRobertaTokenizer([(piece, -3.0 - index / 100) for index, piece in enumerate(pieces)])
    return transformers.BertTokenizer({token: index for index, token in enumerate(VOCAB)})


def record_encodings(tokenizer):
    cases = []
    for options in CALLS:
        encoded = tokenizer(TEXTS, return_offsets_mapping=True, **options)
        word_ids = [encoded.word_ids(row) for row in range(len(encoded["input_ids"]))]
        cases.append({"options": options, "encoded": dict(encoded), "word_ids": word_ids})
    return {"texts": TEXTS, "cases": cases, "decoded": tokenizer.batch_decode(cases[0]["encoded"]["input_ids"])}


def record_heads(family, config, inputs):
    """Return the encoder's tensors, and the tensors and outputs of each head under that head's name."""
    encoder = {}
    saved = {f"inputs/{name}": tensor for name, tensor in inputs.items()}
    for head in HEADS:
        config.num_labels = 2 if head == "QuestionAnswering" else 3
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation="eager").eval()
        encoder_parameters = dict(model.base_model.named_parameters(model.base_model_prefix))
        head_parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter not in set(encoder_parameters.values())
        }
        for name, parameter in (encoder_parameters | head_parameters).items():
            is_gain = name.lower().endswith("norm.weight")
            parameter.data = encoder.get(name, torch.randn_like(parameter) * 0.25 + is_gain)
            if (name in encoder_parameters and "pooler" not in name) or head == "MaskedLM":
                encoder[name] = parameter.data
            else:
                saved[f"{head}/weights/{name}"] = parameter.data
        model_inputs = {
            name: tensor.unflatten(0, (2, 2)) if head == "MultipleChoice" else tensor for name, tensor in inputs.items()
        }
        saved |= {f"{head}/out/{name}": value for name, value in model(**model_inputs).items()}
    saved["states"] = model.base_model(**inputs).last_hidden_state
    config.architectures = [type(model).__name__.replace(head, "MaskedLM")]
    return encoder, {name: tensor.detach().contiguous().clone() for name, tensor in saved.items()}


def create_fixture(family):
    directory = FIXTURES / "families" / family
    tokenizer = create_tokenizer(family)
    shutil.rmtree(directory, ignore_errors=True)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 66 if "roberta" in family else 64}
    config = transformers.AutoConfig.for_model(family, **sizes, **SETTINGS[family])
    first_texts = ["the film was very good", "a cat", "bad food, ok", ""]
    second_texts = ["not bad", "a dog is great", "ok", "a"]
    encoder, saved = record_heads(
        family, config, tokenizer(first_texts, second_texts, padding=True, return_tensors="pt")
    )
    config.save_pretrained(directory)
    save_file(encoder, directory / "model.safetensors", {"format": "pt"})
    save_file(saved, directory / "reference.safetensors")
    if "roberta" not in family:
        shutil.copy(FIXTURES / "toy" / "vocab.txt", directory)
        return
    tokenizer.save_pretrained(directory)
    tokenizer_json = json.loads((directory / "tokenizer.json").read_bytes())
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer_json) + "\n")
    (directory / "encodings.json").write_text(json.dumps(record_encodings(tokenizer)) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    for family in SETTINGS:
        create_fixture(family)
