"""The `distill` command: train a smaller student model from a classifier."""

from ..data.splits import read_split_files, read_unlabelled_inputs
from ..data.tables.headers import ColumnRequest
from ..devices import tune_allocator
from ..options import FileOptions, pop_options
from ..tasks.distillation import search
from ..weights.source import CheckpointSource
from .data_files import pop_split_paths
from .parser import Arguments
from .train import print_training_report


def run_distill(arguments: Arguments) -> None:
    """Save a student of MODEL to --out, and print its metrics. Raise ValueError if it is not within --max-drop."""
    tune_allocator()
    test_is_optional = "test" not in arguments
    paths = pop_split_paths(arguments)
    file_options = pop_options(FileOptions, arguments)
    teacher = CheckpointSource.open(arguments.pop("model"), arguments)
    metadata = teacher.read_consistently(teacher.read_config).get("minibert", {})
    column_request = ColumnRequest(True, metadata.get("pairs"), metadata.get("columns") or (None, None, None))
    arguments |= read_split_files(paths, file_options, test_is_optional, column_request)
    train_examples = arguments.pop("train")
    if unlabelled_path := arguments.pop("unlabelled", None):
        arguments["unlabelled"] = read_unlabelled_inputs(unlabelled_path, file_options, train_examples)
    student = search.distill(teacher, train_examples, **arguments)
    print_training_report(student.metrics, arguments["out"])
    if not student.metrics["training"]["distillation"]["is_within_max_drop"]:
        raise ValueError(f"no student is within `max_drop` of the teacher. The best one is in {arguments['out']}")
