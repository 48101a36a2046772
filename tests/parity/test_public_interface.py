"""Each public name and keyword of transformers' BERT classes works in minibert, or is listed in docs/migrating.md."""

import inspect
import re
from fnmatch import fnmatchcase
from functools import cache

import pytest
import torch

import minibert
from tests.support.helpers import ROOT, TOY

transformers = pytest.importorskip("transformers")
modeling_bert = pytest.importorskip("transformers.models.bert.modeling_bert")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of transformers' deprecated attributes

OWNERS = ("Model", "Submodule", "Config", "Tokenizer", "BatchEncoding")
MODEL_NAMES = [name for name in modeling_bert.__all__ if re.match("BertFor|BertModel", name)]
INPUT_IDS = torch.tensor([[2, 7, 19, 3]])


def read_documented_names(owner):
    """Return the names, and the keywords as `method(keyword)`, that the page lists as absent for `owner`."""
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    table = page.partition("### Names that minibert does not have")[2].partition("\n#")[0]
    names = []
    for cell in re.findall(rf"^\| {owner} \| (.+?) \| .+ \|$", table, re.MULTILINE):
        for name, keywords in re.findall(r"`([\w*]+)(?:\((.+?)\))?`", cell):
            names += [f"{name}({keyword})" for keyword in keywords.split(", ")] if keywords else [name]
    return names


def list_undocumented(names, owner):
    patterns = read_documented_names(owner)
    return sorted(name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns))


def list_public_names(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


@cache
def create_instances(library):
    """Return the objects of each owner, in the same order for both libraries."""
    config = library.BertConfig(
        vocab_size=165, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=8
    )
    tokenizer = library.BertTokenizer.from_pretrained(TOY)
    models = {name: getattr(library, name)(config) for name in MODEL_NAMES}
    paths = ["bert.embeddings", "bert.encoder", "bert.pooler", "cls", "cls.predictions", "cls.predictions.transform"]
    layer_parts = ("", ".attention", ".attention.self", ".attention.output", ".intermediate", ".output")
    paths += [f"bert.encoder.layer.0{part}" for part in layer_parts]
    submodules = [models["BertForPreTraining"].get_submodule(path) for path in paths]
    return {
        "Model": list(models.values()),
        "Submodule": [*submodules, models["BertForMaskedLM"].cls, models["BertForNextSentencePrediction"].cls],
        "Config": [config],
        "Tokenizer": [tokenizer],
        "BatchEncoding": [tokenizer("a good film")],
    }


def pair_instances(owner):
    return zip(create_instances(transformers)[owner], create_instances(minibert)[owner], strict=True)


def test_every_class_exists_or_is_documented():
    classes = inspect.getmembers(modeling_bert, inspect.isclass)
    names = {name for name, member in classes if member.__module__ == modeling_bert.__name__}
    assert len(names) > 20
    assert list_undocumented(names - set(minibert.__all__), "Package") == []


@pytest.mark.parametrize("owner", OWNERS)
def test_every_attribute_exists_or_is_documented(owner):
    missing = set()
    for reference, instance in pair_instances(owner):
        missing |= {name for name in list_public_names(reference) if not hasattr(instance, name)}
    assert list_undocumented(missing, owner) == []


@pytest.mark.parametrize("owner", ["Package", *OWNERS])
def test_names_documented_as_absent_do_not_exist(owner):
    instances = [minibert] if owner == "Package" else create_instances(minibert)[owner]
    names = set.intersection(*map(list_public_names, instances))
    assert read_documented_names(owner)
    assert sorted(names - set(list_undocumented(names, owner))) == []


def list_keywords(function):
    """Return {keyword: default} for the signature, and for the keywords that a loading method pops from `kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    keywords = {parameter.name: parameter.default for parameter in parameters if parameter.kind not in variadic_kinds}
    if function.__name__ == "from_pretrained":
        popped_names = re.findall(r'kwargs\.pop\(\s*"([a-z]\w+)"', inspect.getsource(function))
        keywords = dict.fromkeys(popped_names) | keywords | ({"subfolder": ""} if popped_names else {})
    return keywords


def create_required_values(instance, directory):
    """Return a value for each parameter of transformers that has no usable default."""
    config = minibert.BertConfig.from_pretrained(TOY)
    return {
        "pretrained_model_name_or_path": TOY,
        "save_directory": directory,
        "json_file": TOY / "config.json",
        "json_file_path": directory / "config.json",
        "config_dict": {},
        "vocab": TOY / "vocab.txt",
        "text": "good",
        "text_iterator": ["good"],
        "new_tokens": [],
        "special_tokens_dict": {},
        "token_ids_0": [2, 3],
        "encoded_inputs": [{"input_ids": [2, 3]}],
        "input_ids": INPUT_IDS[None] if isinstance(instance, minibert.BertForMultipleChoice) else INPUT_IDS,
        "hidden_states": torch.zeros(1, 4, config.hidden_size),
        "value": torch.nn.Embedding(config.vocab_size, config.hidden_size),
        "config": config,
    }


def find_rejected_keywords(reference_method, method, values):
    """Call `method` with each keyword of `reference_method` that its signature lacks, at the keyword's default."""
    defaults = list_keywords(reference_method)
    first_name = next(iter(inspect.signature(reference_method).parameters), None)
    required = {name: values[name] for name in [first_name] if name in values}
    if first_name == "text_iterator":  # its second parameter is also required
        required["vocab_size"] = 50
    for keyword in defaults.keys() - inspect.signature(method).parameters.keys():
        try:
            method(**{keyword: defaults[keyword]} | required)
        except TypeError:
            yield keyword


@pytest.mark.parametrize("owner", OWNERS)
def test_every_keyword_is_accepted_or_documented(owner, tmp_path):
    rejected = set()
    checked_methods = set()
    for reference, instance in pair_instances(owner):
        values = create_required_values(instance, tmp_path)
        for name in (list_public_names(reference) - set(dir(dict))) | {"__call__", "__init__"}:
            reference_method = inspect.getattr_static(reference, name, None)
            if not inspect.isroutine(reference_method) or not hasattr(instance, name):
                continue
            method = type(instance) if name == "__init__" else getattr(instance, name)
            if (methods := (reference_method, getattr(method, "__func__", method))) not in checked_methods:
                checked_methods.add(methods)
                keywords = find_rejected_keywords(getattr(reference, name), method, values)
                rejected |= {f"{name}({keyword})" for keyword in keywords}
    assert list_undocumented(rejected, owner) == []
    documented = [name for name in read_documented_names(owner) if "(" in name]
    assert [name for name in documented if not any(fnmatchcase(keyword, name) for keyword in rejected)] == []
