"""Read and write a tokenizer's files, in the formats that Google and Hugging Face publish."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import regex

from ..filesystem.files import JsonObject, read_text, write_json
from ..weights.families import get_family
from ..weights.source import CheckpointSource
from .added_tokens import AddedToken
from .tokenizers_backend import TokenizerDefinition, create_byte_level_json, serialize_base_definition
from .vocabulary import SPECIAL_TOKENS
from .wordpiece import CONTINUATION

# The settings in tokenizer_config.json, and their types.
SETTINGS: dict[str, type] = {
    "do_lower_case": bool,
    "do_basic_tokenize": bool,
    "never_split": list,
    "tokenize_chinese_chars": bool,
    "strip_accents": bool,
    "split_special_tokens": bool,
    "model_max_length": int,
    "padding_side": str,
    "truncation_side": str,
}
WORDPIECE_SETTINGS = ("do_lower_case", "do_basic_tokenize", "never_split", "tokenize_chinese_chars", "strip_accents")
_SETTING_TYPES = SETTINGS | {"add_prefix_space": bool, "model_input_names": list}
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # they run tokenizer.json unchanged
_INPUTS_WITHOUT_TOKEN_TYPES = ["input_ids", "attention_mask"]
_ROBERTA_TOKENS = dict(zip(SPECIAL_TOKENS, ("<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
_NORMALIZER_SETTINGS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_CAPITALIZED_PIECE = regex.compile(r"^(##)?[A-ZА-ЯΑ-Ω]", regex.MULTILINE)


def read_vocab(path: Path) -> list[str]:
    """Read one token from each line of `path`. Only \\n ends a line: U+2028 is a token of the Chinese vocabulary."""
    return [line.rstrip(" \t\r") for line in read_text(path).rstrip(" \t\r\n").split("\n")]


def write_vocab(path: Path, tokens: Iterable[str]) -> None:
    """Write each of `tokens` on one line of `path`."""
    path.write_bytes("".join(token + "\n" for token in tokens).encode())


def has_capitals(tokens: Iterable[str]) -> bool:
    """Return whether `tokens` is a cased vocabulary. Bracketed tokens such as [CLS] and <S> are ignored."""
    return _CAPITALIZED_PIECE.search("\n".join(tokens)) is not None


def read_arguments(source: CheckpointSource) -> JsonObject:
    """Return the arguments of BertTokenizer that the files of `source` specify."""
    try:
        with source.translate_archive_paths():
            return _read_arguments(source.get_tokenizer_source())
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{source.name}: a tokenizer file has an unexpected structure ({error!r})") from error


def _read_arguments(source: CheckpointSource) -> JsonObject:
    config = source.read_json("tokenizer_config.json")
    model_config = source.read_saved_config() or {}
    tokenizer_class = (
        config.get("tokenizer_class") or model_config.get("tokenizer_class") or get_family(model_config).tokenizer_class
    )
    if "Japanese" in tokenizer_class or config.get("word_tokenizer_type", "basic") != "basic":
        raise ValueError(f"{source.name}: tokenizer_config.json specifies {tokenizer_class}, which is not supported")
    vocab_path = source.find_file("vocab.txt")
    # tokenizer.json is slow to parse, and adds nothing to a config that lists the added tokens.
    needs_tokenizer_json = not vocab_path or "added_tokens_decoder" not in config or tokenizer_class in _GENERIC_CLASSES
    tokenizer_json = source.read_json("tokenizer.json") if needs_tokenizer_json else {}
    if not vocab_path and not tokenizer_json:
        tokenizer_json = _read_byte_level_files(source)
    if re.match("DistilBert|(XLM)?Roberta", tokenizer_class):
        config.setdefault("model_input_names", _INPUTS_WITHOUT_TOKEN_TYPES)
    if "added_tokens_decoder" not in config:
        config = source.read_json("special_tokens_map.json") | config
    arguments = _parse_settings(config, tokenizer_json, model_config, source)
    arguments |= _read_added_tokens(config, tokenizer_json, source)
    if model_config.get("type_vocab_size") == 1:  # the model has no embedding for the second text's token type
        arguments["model_input_names"] = _INPUTS_WITHOUT_TOKEN_TYPES
    if tokenizer_json and not _is_wordpiece(tokenizer_json, tokenizer_class):
        return _create_backend_arguments(arguments, tokenizer_json, tokenizer_class, source)
    arguments.pop("add_prefix_space", None)
    return arguments | {"vocab_file": read_vocab(vocab_path) if vocab_path else _get_tokens(tokenizer_json, source)}


def _read_byte_level_files(source: CheckpointSource) -> JsonObject:
    vocab = source.read_json("vocab.json")
    merges_path = source.find_file("merges.txt")
    if not vocab or not merges_path:
        raise source.create_missing_file_error("vocab.txt or tokenizer.json")
    tokenizer_json = create_byte_level_json(vocab, _read_merges(merges_path))
    return tokenizer_json | {"added_tokens": [{"id": vocab["<mask>"], "content": "<mask>", "lstrip": True}]}


def _read_merges(path: Path) -> list[str]:
    merges = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise ValueError(
                    f"{path}, line {line_number}: a merge must have two tokens, but this one has {len(pair)}"
                )
            merges.append(" ".join(pair))
    if not merges:
        raise ValueError(f"{path} is empty")
    return merges


def _is_wordpiece(tokenizer_json: JsonObject, tokenizer_class: str) -> bool:
    model = tokenizer_json["model"]
    if model.get("continuing_subword_prefix") != CONTINUATION or "merges" in model:
        return False
    steps = [(tokenizer_json.get(step) or {}).get("type") for step in ("normalizer", "pre_tokenizer")]
    return tokenizer_class not in _GENERIC_CLASSES or steps == ["BertNormalizer", "BertPreTokenizer"]


def _parse_settings(
    config: JsonObject, tokenizer_json: JsonObject, model_config: JsonObject, source: CheckpointSource
) -> JsonObject:
    normalizer = tokenizer_json.get("normalizer") or {}
    settings = {name: normalizer.get(normalizer_key) for normalizer_key, name in _NORMALIZER_SETTINGS.items()}
    settings |= {name: config[name] for name in _SETTING_TYPES if config.get(name) is not None}
    if isinstance(settings.get("model_max_length"), float):
        del settings["model_max_length"]  # 1e30 means "no limit"
    settings = {name: value for name, value in settings.items() if value is not None}
    for name, value in settings.items():
        if not isinstance(value, _SETTING_TYPES[name]) or (isinstance(value, list) and set(map(type, value)) - {str}):
            raise ValueError(f"{source.name}: the tokenizer's setting {name} cannot be {value!r:.60}")
    max_tokens = model_config.get("max_position_embeddings")
    if max_tokens and get_family(model_config).positions_follow_padding:
        max_tokens -= model_config.get("pad_token_id", 1) + 1
    limits = [limit for limit in (settings.get("model_max_length"), max_tokens) if limit and limit < 10**9]
    return settings | {"model_max_length": min(limits, default=512)}


def _read_added_tokens(config: JsonObject, tokenizer_json: JsonObject, source: CheckpointSource) -> JsonObject:
    if "added_tokens_decoder" in config:
        entries = config["added_tokens_decoder"]
    else:
        entries = {token_id: content for content, token_id in source.read_json("added_tokens.json").items()}
        entries |= {entry["id"]: entry for entry in tokenizer_json.get("added_tokens", ())}
    added_tokens = {_parse_token_id(str(token_id)): _parse_added_token(entry) for token_id, entry in entries.items()}
    special_tokens = {role: _parse_added_token(config[role]).content for role in SPECIAL_TOKENS if config.get(role)}
    additional = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    additional = [
        _parse_added_token(entry).content
        for entry in (additional.values() if isinstance(additional, dict) else additional)
    ]
    return {"added_tokens": added_tokens, "additional_special_tokens": additional, **special_tokens}


def _create_backend_arguments(
    arguments: JsonObject, tokenizer_json: JsonObject, tokenizer_class: str, source: CheckpointSource
) -> JsonObject:
    """Return the arguments for TokenizersBackend, where only tokenizer.json defines normalization and splitting."""
    tokens = _get_tokens(tokenizer_json, source)
    all_tokens = {*tokens, *(token.content for token in arguments["added_tokens"].values())}
    defaults: JsonObject = {role: token for role, token in _ROBERTA_TOKENS.items() if token in all_tokens}
    defaults["model_input_names"] = _INPUTS_WITHOUT_TOKEN_TYPES
    applicable = {name: value for name, value in arguments.items() if name not in WORDPIECE_SETTINGS}
    tokenizer_class = tokenizer_class if "Roberta" in tokenizer_class else _GENERIC_CLASSES[0]
    definition = TokenizerDefinition(serialize_base_definition(tokenizer_json), tokenizer_class)
    return defaults | applicable | {"vocab_file": tokens, "do_lower_case": False, "foreign": definition}


def _get_tokens(tokenizer_json: JsonObject, source: CheckpointSource) -> list[str]:
    vocab = tokenizer_json["model"]["vocab"]
    if isinstance(vocab, list):  # each Unigram piece has a score
        return [entry[0] for entry in vocab]
    try:
        return sort_tokens_by_id(vocab)
    except ValueError as error:
        raise ValueError(f"{source.name}: in tokenizer.json, {error}") from error


def sort_tokens_by_id(vocab: Mapping[str, int]) -> list[str]:
    """Return the tokens of `vocab` by ID. An unused ID, caused by a repeated line in vocab.txt, gets a placeholder."""
    tokens = {token_id: token for token, token_id in vocab.items()}
    if not tokens or min(tokens) < 0 or max(tokens) >= 2 * len(tokens) or len(tokens) < len(vocab):
        raise ValueError("the vocabulary's IDs must be unique and consecutive, starting at 0")
    return [tokens.get(token_id, f"[missing{token_id}]") for token_id in range(max(tokens) + 1)]


def _parse_token_id(key: str) -> int:
    if not key.isdecimal():
        raise TypeError(f"{key!r} is not a token ID")
    return int(key)


def _parse_added_token(entry: str | JsonObject) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry)
    flags = {name: bool(entry[name]) for name in vars(AddedToken("")) if name != "content" and name in entry}
    return AddedToken(str(entry["content"]), **flags)


def write_tokenizers_files(directory: Path, serialized_json: str, tokenizer_class: str, settings: JsonObject) -> None:
    """Write `serialized_json` as tokenizer.json, and the `settings` that apply to it as tokenizer_config.json."""
    applicable = {
        name: value for name, value in settings.items() if name not in WORDPIECE_SETTINGS and value is not None
    }
    sequence_tokens = {"bos_token": settings["cls_token"], "eos_token": settings["sep_token"]}
    write_json(
        directory / "tokenizer_config.json", {"tokenizer_class": tokenizer_class, **applicable, **sequence_tokens}
    )
    (directory / "tokenizer.json").write_bytes(serialized_json.encode())


def write_wordpiece_files(
    directory: Path, tokens: Sequence[str], added_tokens: Mapping[int, AddedToken], settings: JsonObject
) -> None:
    """Write vocab.txt, tokenizer_config.json and tokenizer.json to `directory`."""
    entries = {token_id: asdict(token) for token_id, token in sorted(added_tokens.items())}
    write_vocab(directory / "vocab.txt", tokens)
    config = {"tokenizer_class": "BertTokenizer", **settings, "added_tokens_decoder": entries}
    write_json(directory / "tokenizer_config.json", config)

    # transformers prefers tokenizer.json, so the file of a previous save must be replaced.
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    ids = {token.content: token_id for token_id, token in added_tokens.items()}
    normalizer = {normalizer_key: settings[name] for normalizer_key, name in _NORMALIZER_SETTINGS.items()}
    processor_tokens = {role: [settings[f"{role}_token"], ids[settings[f"{role}_token"]]] for role in ("cls", "sep")}
    model = {"unk_token": settings["unk_token"], "continuing_subword_prefix": CONTINUATION, "vocab": vocab}
    uses_basic_tokenizer = settings["do_basic_tokenize"]
    tokenizer_json = {
        "version": "1.0",
        "added_tokens": [{"id": token_id, **entry} for token_id, entry in entries.items()],
        "normalizer": {"type": "BertNormalizer", "clean_text": True, **normalizer} if uses_basic_tokenizer else None,
        "pre_tokenizer": {"type": "BertPreTokenizer" if uses_basic_tokenizer else "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", **processor_tokens},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": {"type": "WordPiece", "max_input_chars_per_word": 100, **model},
    }
    write_json(directory / "tokenizer.json", tokenizer_json, indent=None)
