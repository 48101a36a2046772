"""The `pretrain` command: train a masked language model on plain text."""

from ..devices import tune_allocator
from ..tasks.pretraining import masked_lm
from .parser import Arguments, check_inapplicable_flags
from .train import print_training_report


def run_pretrain(arguments: Arguments) -> None:
    """Train on the files of --train, save the model to --out, and print its metrics."""
    check_inapplicable_flags(arguments, ["report_texts"], "to pretraining, which has no misclassified rows")
    tune_allocator()
    predictor = masked_lm.pretrain(arguments.pop("train"), **arguments)
    print_training_report(predictor.metrics, arguments["out"])
