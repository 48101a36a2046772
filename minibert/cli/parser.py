"""The commands and their flags. An omitted flag is absent from the parsed arguments, so the Python default applies."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import Field, fields
from typing import Any, get_args

from .. import __version__
from ..options import (
    FILE_FORMATS,
    PRECISIONS,
    BaselineOptions,
    ClassifierOptions,
    DistillOptions,
    FileOptions,
    PretrainOptions,
    TrainingOptions,
)

# The parsed flags by name. A command removes those that it handles, and passes the others on as keyword arguments.
Arguments = dict[str, Any]

CLASSIFIER_TASKS = ("classification", "multi-label", "regression")
PAIR_TASKS = ("embedding", "reranking")
TASKS = (*CLASSIFIER_TASKS, "tagging", "answering", *PAIR_TASKS)
MODEL_HELP = "a model directory, a Hugging Face Hub name, or a checkpoint file"
STREAM_FORMATS = ("table", "tsv", "jsonl")
TABLE_SUFFIXES_HELP = ".csv, .tsv, .xlsx, .parquet or .jsonl"

EXAMPLES = {
    "train": "--train reviews.csv --model google/bert_uncased_L-2_H-128_A-2 --out runs/reviews",
    "evaluate": "runs/reviews test.csv",
    "predict": "runs/reviews tickets.xlsx --out labelled.xlsx",
    "audit": "--train reviews.csv --out audit.xlsx",
    "distill": "runs/reviews --train reviews.csv --unlabelled more.txt --out runs/small",
    "compare": "--train reviews.csv --seeds 5 --run batch_size=32 lr=5e-5 --run arch=textcnn --out runs/compare",
    "pretrain": "--train corpus.txt --model google-bert/bert-base-uncased --out runs/adapted",
    "fill-mask": 'google-bert/bert-base-uncased --text "Paris is the [MASK] of France."',
    "embed": "sentence-transformers/all-MiniLM-L6-v2 texts.txt",
    "tag": 'dslim/bert-base-NER --text "Ada lives in London."',
    "answer": 'runs/squad --text "Where does Ada live?" --context "Ada lives in London."',
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2 pairs.tsv",
    "next-sentence": 'google-bert/bert-base-uncased --text "It rained." --pair "We got wet."',
    "check": "--device cuda",
    "convert": "chinese_L-12_H-768_A-12.zip --out bert-chinese",
    "export": "runs/reviews --out model.onnx",
}

# The options in a command's groups that it has no use for. They are parsed, so that an error can give the reason.
_LABEL_OPTIONS = ("label_column", "missing_label")
_UNLISTED_OPTIONS = {
    "audit": ("pair_column",),
    "distill": ("freeze_layers", "vectors"),
    "compare": ("distributed",),
    "pretrain": ("head_lr", "report_texts"),
    **dict.fromkeys(("predict", "answer", "score", "next-sentence"), _LABEL_OPTIONS),
    **dict.fromkeys(("fill-mask", "embed", "tag"), (*_LABEL_OPTIONS, "pair_column")),
}
_OPTIONS_CLASSES = (FileOptions, TrainingOptions, ClassifierOptions, BaselineOptions, DistillOptions, PretrainOptions)
_KEYWORDS = [
    *(field.name for options_class in _OPTIONS_CLASSES for field in fields(options_class)),
    *("task", "model", "out", "class_names", "top_k", "revision", "hidden_act", "min_score", "seeds"),
]


def replace_keywords_with_flags(message: str) -> str:
    """Rewrite the backquoted keywords in `message`: `max_length` becomes --max-length, and `task='x'` --task x."""

    def format_flag(match: re.Match[str]) -> str:
        name = match[1].replace("_", "-")
        value = match[2]
        if value in (None, "True"):
            return f"--{name}"
        if value == "False":
            return f"--no-{name}"
        return f"--{name} " + value.strip("'")

    return re.sub(rf"`({'|'.join(_KEYWORDS)})(?:=([^`\s]+))?`", format_flag, message)


def check_inapplicable_flags(arguments: Iterable[str], names: Iterable[str], context: str) -> None:
    """Raise ValueError if `arguments` contains one of `names`. The message ends with `context`."""
    if inapplicable_names := set(arguments).intersection(names):
        raise ValueError(f"--{min(inapplicable_names).replace('_', '-')} does not apply {context}")


def pop_arguments(arguments: Arguments, names: Iterable[str]) -> Arguments:
    """Remove and return the entries of `arguments` whose keys are in `names`."""
    return {name: arguments.pop(name) for name in names if name in arguments}


def get_flag_type(field: Field[object]) -> type:
    """Return the type that the flag for an options `field` is parsed as: int, float, bool or str."""
    annotation = (get_args(field.type) or [field.type])[0]
    return next((flag_type for flag_type in (int, float, bool) if annotation is flag_type), str)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. Each command sets `handler` to the "module.function" in this package that runs it."""
    parser = argparse.ArgumentParser(
        prog="minibert",
        description="Train and use BERT models.",
        epilog="Run minibert COMMAND --help for the flags of a command and an example.",
    )
    parser.add_argument("--version", action="version", version=f"minibert {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, module_name: str, summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary}\n\nexample:\n  minibert {name} {EXAMPLES[name]}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
        )
        command.set_defaults(handler=f"{module_name}.run_{name.replace('-', '_')}")
        return command

    train = add_command("train", "train", "Fine-tune a model on labelled data.")
    _add_training_flags(train, TASKS)

    evaluate = add_command("evaluate", "evaluate", "Compute the metrics of a trained model on a labelled file.")
    _add_inference_flags(evaluate)
    evaluate.add_argument("file", metavar="FILE", help="the labelled data, in a format that train accepts")
    evaluate_task_help = "evaluate the model as an embedder or a reranker (default: the task that it was trained for)"
    evaluate.add_argument("--task", choices=PAIR_TASKS, help=evaluate_task_help)
    evaluate.add_argument("--format", choices=("table", "json"), help="the output format (default: table)")

    predict = add_command("predict", "predict", "Predict the labels of texts with a classifier.")
    _add_prediction_flags(predict, "--pair")
    predict.add_argument("--top-k", type=int, metavar="K", help="also list the K most probable classes (default: 0)")
    min_score_help = "omit the label if its score is below P (default: 0)"
    predict.add_argument("--min-score", type=float, metavar="P", help=min_score_help)

    audit = add_command("audit", "audit", "Rank the rows of a training file by the likelihood of a label error.")
    audit.add_argument("--train", metavar="FILE", required=True, help="a table of texts and labels")
    _add_class_names_flag(audit)
    _add_model_flags(audit, is_optional=True)
    _add_device_flag(audit)
    _add_output_flags(audit, "FILE", f"the output table: {TABLE_SUFFIXES_HELP}")
    _add_option_groups(audit, FileOptions)

    distill = add_command("distill", "distill", "Train the fastest student model that matches a classifier's score.")
    _add_model_flags(distill)
    _add_split_flags(distill, "the table that the classifier was trained on")
    unlabelled_help = "additional texts: a table, or one text per line (default: none)"
    distill.add_argument("--unlabelled", metavar="FILE", help=unlabelled_help)
    _add_option_groups(distill, DistillOptions, FileOptions, TrainingOptions, BaselineOptions)

    compare = add_command("compare", "compare", "Train several settings with several seeds, and compare them.")
    run_help = "one setting to compare, such as batch_size=32 lr=5e-5 or arch=textcnn; may be repeated (default: none)"
    compare.add_argument("--run", nargs="+", action="append", metavar="SETTING=VALUE", help=run_help)
    grid_help = (
        "compare every combination of values, such as arch=textcnn,bert lr=2e-5,5e-5 "
        "(default: all four architectures, unless --run or --arch is given)"
    )
    compare.add_argument("--grid", nargs="+", action="extend", metavar="SETTING=A,B", help=grid_help)
    seeds_help = "train each setting with N consecutive seeds, starting at --seed (default: 1)"
    compare.add_argument("--seeds", type=int, metavar="N", help=seeds_help)
    _add_training_flags(compare, CLASSIFIER_TASKS)

    pretrain = add_command("pretrain", "pretrain", "Train a masked language model on plain text.")
    corpus_help = "text files, with blank lines between documents"
    pretrain.add_argument("--train", nargs="+", metavar="FILE", required=True, help=corpus_help)
    pretrain.add_argument("--dev", metavar="FILE", help="the evaluation text (default: held out from --train)")
    _add_model_flags(pretrain, is_optional=True)
    pretrain.add_argument("--out", metavar="DIR", required=True, help="the output directory for the model")
    _add_option_groups(pretrain, PretrainOptions, TrainingOptions)

    fill_mask = add_command("fill-mask", "predict", "Predict the token for each [MASK] in a text.")
    _add_prediction_flags(fill_mask)
    fill_mask.add_argument("--top-k", type=int, metavar="K", help="the number of candidates per mask (default: 5)")

    embed = add_command("embed", "predict", "Compute an embedding vector for each text.")
    _add_prediction_flags(embed)
    pooling_help = "how token vectors are combined (default: the model's pooling, or mean if it defines none)"
    embed.add_argument("--pooling", choices=("mean", "cls", "max"), help=pooling_help)
    normalize_help = "scale each vector to length 1 (default: on if the model defines that step)"
    embed.add_argument("--normalize", action=argparse.BooleanOptionalAction, help=normalize_help)

    tag = add_command("tag", "predict", "Find the entities in texts of any length.")
    _add_prediction_flags(tag)

    answer = add_command("answer", "predict", "Extract the answer to each question from its context.")
    _add_prediction_flags(answer, "--context", "--pair")
    allow_none_help = "allow an empty answer (default: on if minibert trained the model with unanswerable questions)"
    answer.add_argument("--allow-none", action=argparse.BooleanOptionalAction, help=allow_none_help)

    score = add_command("score", "predict", "Score pairs of texts with a cross-encoder.")
    _add_prediction_flags(score, "--pair")

    next_sentence = add_command("next-sentence", "predict", "Compute the probability that one text follows another.")
    _add_prediction_flags(next_sentence, "--pair")

    check = add_command("check", "check", "Test every task and measure the speed on a device, without a download.")
    _add_device_flag(check)

    convert = add_command("convert", "export", "Convert a BERT checkpoint to a standard model directory.")
    convert.add_argument("--vocab", metavar="FILE", help="the vocabulary file (default: the checkpoint's vocab.txt)")
    _add_model_flags(convert)
    _add_output_flags(convert, "DIR", "the output directory")

    export = add_command("export", "export", "Export a model as one ONNX file, which predict can run.")
    export.add_argument("--precision", choices=("fp32", "int8"), help="int8 is smaller and faster (default: fp32)")
    _add_model_flags(export)
    _add_output_flags(export, "FILE", "the output ONNX file")
    return parser


def _add_option_groups(parser: argparse.ArgumentParser, *options_classes: type) -> None:
    """Add a group of flags for each of `options_classes`, with one flag for each dataclass field."""
    unlisted_names = _UNLISTED_OPTIONS.get(parser.prog.split()[-1], ())
    for options_class in options_classes:
        group = parser.add_argument_group(options_class.__doc__)
        for field in fields(options_class):
            flag = "--" + field.name.replace("_", "-")
            flag_type = get_flag_type(field)
            help_text = argparse.SUPPRESS if field.name in unlisted_names else _describe_option(field)
            if flag_type is bool and field.default is False:
                group.add_argument(flag, action="store_true", help=help_text)
            elif flag_type is bool:
                group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help_text)
            else:
                choices = field.metadata.get("choices")
                metavar = None if choices else {int: "N", float: "X"}.get(flag_type, field.name.split("_")[-1].upper())
                group.add_argument(flag, type=flag_type, choices=choices, metavar=metavar, help=help_text)


def _describe_option(field: Field[object]) -> str:
    """Return the help text of `field`, followed by its default unless the text states one."""
    help_text = field.metadata["help"]
    if "(default: " in help_text:
        return help_text
    if isinstance(field.default, bool):
        return f"{help_text} (default: {'on' if field.default else 'off'})"
    return f"{help_text} (default: {'automatic' if field.default is None else field.default})"


def _add_split_flags(parser: argparse.ArgumentParser, train_help: str) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    data_help = "a directory with train, dev and test files, and optionally class.txt"
    source.add_argument("--data", metavar="DIR", help=data_help)
    source.add_argument("--train", metavar="FILE", help=train_help)
    dev_help = "the data that selects the best model (default: the dev file of --data, or held-out training rows)"
    parser.add_argument("--dev", metavar="FILE", help=dev_help)
    test_help = "the data that is evaluated once, after training (default: the test file of --data, or none)"
    parser.add_argument("--test", metavar="FILE", help=test_help)
    _add_class_names_flag(parser)
    output_help = "the output directory for the model, metrics, log and report"
    parser.add_argument("--out", metavar="DIR", required=True, help=output_help)


def _add_training_flags(parser: argparse.ArgumentParser, tasks: tuple[str, ...]) -> None:
    train_help = "a table such as CSV or Excel, or a directory with one subdirectory per class"
    task_default = "classification, multi-label or regression, inferred from the labels"
    if "tagging" in tasks:
        train_help += "; also a CoNLL or SQuAD file"
        task_default = f"tagging for a .conll file; otherwise {task_default}"
    _add_split_flags(parser, train_help)
    task_help = f"the task (default: {task_default})"
    parser.add_argument("--task", choices=tasks, help=task_help)
    _add_model_flags(parser, is_optional=True)
    _add_option_groups(parser, FileOptions, TrainingOptions, ClassifierOptions, BaselineOptions)


def _add_model_flags(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    if is_optional:
        parser.add_argument("--model", metavar="MODEL", help=f"{MODEL_HELP} (default: selected by the text's language)")
    else:
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--revision", help="a branch, tag or commit of the Hub repository (default: main)")
    activation_help = "the activation function: gelu uses erf, and gelu_new approximates it (default: the model's)"
    parser.add_argument("--hidden-act", help=activation_help)


def _add_inference_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    _add_device_flag(parser)
    precision_help = "auto selects fp32; int8 is faster on a CPU, and fp16 is faster on a GPU (default: auto)"
    parser.add_argument("--precision", choices=PRECISIONS, help=precision_help)
    _add_option_groups(parser, FileOptions)


def _add_prediction_flags(parser: argparse.ArgumentParser, *pair_flags: str) -> None:
    """Add the input and output flags. `pair_flags` are the names of the flag for the second text, if there is one."""
    _add_inference_flags(parser)
    input_help = "a table, a file with one text per line, a directory of such files, or - for standard input"
    parser.add_argument("file", metavar="FILE", nargs="?", help=input_help)
    parser.add_argument(
        "--text", action="append", help="an input text, instead of FILE; may be repeated (default: none)"
    )
    if pair_flags:
        parser.add_argument(
            *pair_flags, dest="pair", action="append", help="the second text for --text (default: none)"
        )
    format_help = (
        "the format of standard output (table, tsv or jsonl), or of the files in an output directory "
        "(default: table for a terminal, the input's format in a directory, and otherwise jsonl)"
    )
    parser.add_argument("--format", choices=list(dict.fromkeys(STREAM_FORMATS + FILE_FORMATS)), help=format_help)
    output_help = (
        f"write the input table with result columns added: {TABLE_SUFFIXES_HELP}; "
        "for a directory of inputs, the output directory (default: standard output)"
    )
    _add_output_flags(parser, "PATH", output_help, is_required=False)


def _add_output_flags(parser: argparse.ArgumentParser, metavar: str, help_text: str, is_required: bool = True) -> None:
    parser.add_argument("--out", metavar=metavar, required=is_required, help=help_text)
    parser.add_argument("--overwrite", action="store_true", help="replace the existing output at --out (default: off)")


def _add_class_names_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "a file with one class name per line, for labels that are class indices from 0 (default: automatic)"
    parser.add_argument("--class-names", metavar="FILE", help=help_text)


def _add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device: cpu, cuda, cuda:1 or mps (default: auto)")
