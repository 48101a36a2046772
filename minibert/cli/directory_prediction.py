"""Predict each file of a directory. Processes share the files, and a repeated command skips the finished ones.

Each output file has a record, with checksums of the job (the model and the options) and of the input file. An output
file is finished only if its record matches, so a result of another model or of an earlier input is never kept silently.
"""

import hashlib
import logging
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ..data.tables.class_directories import find_files
from ..data.tables.reader import FORMATS
from ..data.tables.writer import SUFFIXES, check_output_path
from ..data.text_files import get_suffix
from ..filesystem.files import JsonObject, read_json, write_atomically, write_json
from ..filesystem.locking import hold_lock
from ..inference.onnx_backend import OnnxModel
from ..migrations import PREDICTION_RECORD_VERSION
from ..reports.text_report import describe_error
from ..training.distributed import DistributedContext, is_communication_error
from ..training.model_setup import compute_crc32, get_saved_tensors
from .table_prediction import TablePredictor, print_status

log = logging.getLogger("minibert")

RECORDS_DIRECTORY = ".minibert-records"
INPUT_SUFFIXES = (*FORMATS, ".txt")
MAX_LISTED_FILES = 10


class FilePair(NamedTuple):
    """An input file and its output file, relative to their directories."""

    input_name: Path
    output_name: Path


class FileResult(NamedTuple):
    input_name: Path
    status: Literal["written", "skipped", "failed"]
    row_count: int = 0


def list_file_pairs(
    input_directory: Path, output_directory: Path, output_format: str | None, has_input_format: bool
) -> list[FilePair]:
    """Return the files at any depth, largest first, so that the processes finish at about the same time.

    Names that start with an underscore are not data in the layout of Spark and Hadoop, as in `_SUCCESS`.
    """
    outer_directory, inner_directory = sorted([input_directory.resolve(), output_directory.resolve()])
    if inner_directory.is_relative_to(outer_directory):
        raise ValueError(f"{output_directory} overlaps the input directory {input_directory}: choose another `out`")
    if output_directory.exists() and not output_directory.is_dir():
        raise NotADirectoryError(f"{output_directory} is a file, but for a directory of inputs `out` is a directory")
    input_names: list[Path] = []
    unused_names: list[Path] = []
    for path in find_files(input_directory):
        name = path.relative_to(input_directory)
        is_metadata = any(part.startswith("_") for part in name.parts)
        is_input = not is_metadata and (has_input_format or get_suffix(name) in INPUT_SUFFIXES)
        (input_names if is_input else unused_names).append(name)
    if not input_names:
        advice = "for other names, pass `input_format`"
        raise FileNotFoundError(f"{input_directory} has no file that ends in {', '.join(INPUT_SUFFIXES)}; {advice}")
    if unused_names:
        log.warning("%s: these files are not used: %s.", input_directory, _format_names(unused_names))

    input_names.sort(key=lambda name: -(input_directory / name).lstat().st_size)
    pairs = [FilePair(name, _get_output_name(name, output_format)) for name in input_names]
    ((output_name, count),) = Counter(pair.output_name for pair in pairs).most_common(1)
    if count > 1:
        names = [pair.input_name for pair in pairs if pair.output_name == output_name]
        raise ValueError(f"{input_directory}: {_format_names(names)} would both be written to {output_name}")
    return pairs


def _get_output_name(input_name: Path, output_format: str | None) -> Path:
    """A different suffix is appended and not substituted, so that a.csv and a.tsv keep separate output files."""
    input_suffix = input_name.suffix.lower()
    default_suffix = input_suffix if input_suffix in SUFFIXES else ".jsonl"
    suffix = f".{output_format}" if output_format else default_suffix
    return input_name if suffix == input_suffix else input_name.with_name(input_name.name + suffix)


def _format_names(names: list[Path]) -> str:
    listing = ", ".join(map(str, sorted(names)[:MAX_LISTED_FILES]))
    omitted_count = len(names) - MAX_LISTED_FILES
    return f"{listing} and {omitted_count:,} more" if omitted_count > 0 else listing


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_job_checksum(table_predictor: TablePredictor) -> int:
    """Cover what determines the results. The device and the location of the model do not."""
    predictor = table_predictor.predictor
    model = predictor._backend.model
    parts: list[object] = [type(predictor).__name__, predictor.precision, table_predictor.file_options]
    parts.append(sorted(table_predictor.predict_options.items()))
    if isinstance(model, OnnxModel):
        paths = [model.path, model.path.with_name(f"{model.path.name}.data")]
        return compute_crc32([*parts, *map(_compute_file_digest, filter(Path.exists, paths))])
    tokenizer = predictor.tokenizer
    settings = vars(predictor.config) | {"_name_or_path": None}
    parts += [sorted(settings.items()), sorted(predictor.auxiliary_files.items()), predictor.max_length]
    parts += [sorted(tokenizer.get_vocab().items()), tokenizer.do_lower_case]
    return compute_crc32([*parts, *get_saved_tensors(model).values()])


@dataclass(frozen=True)
class DirectoryJob:
    """With `overwrite`, an output file that another job or input produced is replaced."""

    table_predictor: TablePredictor
    input_directory: Path
    output_directory: Path
    overwrite: bool

    def run(self, pairs: list[FilePair]) -> None:
        """Predict the unfinished `pairs`. If a file fails, raise ValueError after all the others are written."""
        job_checksum = _compute_job_checksum(self.table_predictor)
        with ExitStack() as stack:
            distributed = DistributedContext(distributed=None)
            stack.callback(distributed.close)
            try:
                if len(set(distributed.gather_from_all_ranks(compute_crc32([job_checksum, pairs])))) > 1:
                    raise ValueError("the processes must all have the same model, options and input files")
                distributed.run_on_rank_zero(lambda: self._lock_output_directory(stack))
                own_results = []
                for index in distributed.claim_indices(len(pairs)):
                    own_results.append(self._process_file(pairs[index], job_checksum, f"{index + 1}/{len(pairs)}"))
                # No process exits before this exchange, because torchrun would then stop the others.
                results = [result for part in distributed.gather_from_all_ranks(own_results) for result in part]
            except RuntimeError as error:
                if not is_communication_error(error):
                    raise
                raise ConnectionError("lost the connection to another process; to continue, repeat this") from error
            _report_results(results, prints_summary=distributed.rank == 0)

    def _lock_output_directory(self, stack: ExitStack) -> None:
        records_directory = self.output_directory / RECORDS_DIRECTORY
        records_directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(hold_lock(records_directory / ".lock", timeout=0, marker_timeout=0))

    def _process_file(self, pair: FilePair, job_checksum: int, position: str) -> FileResult:
        input_path = self.input_directory / pair.input_name
        output_path = self.output_directory / pair.output_name
        record_path = self.output_directory / RECORDS_DIRECTORY / f"{pair.output_name}.json"
        try:
            input_digest = _compute_file_digest(input_path)
            record = {"format_version": PREDICTION_RECORD_VERSION, "job": job_checksum, "input": input_digest}
            if self._is_finished(output_path, record_path, record):
                return FileResult(pair.input_name, "skipped")
            print_status(f"File {position}: {input_path}")
            row_count = self._write_file(input_path, output_path, record_path, record)
            return FileResult(pair.input_name, "written", row_count)
        except (OSError, ValueError) as error:
            log.error("%s failed: %s", pair.input_name, describe_error(error))
            return FileResult(pair.input_name, "failed")

    def _is_finished(self, output_path: Path, record_path: Path, record: JsonObject) -> bool:
        """Raise FileExistsError if `output_path` has another record, and must not be replaced."""
        if not output_path.exists() or not record_path.exists():
            return False
        saved_record = read_json(record_path)
        if saved_record != record and not self.overwrite:
            is_same_job = saved_record.get("job") == record["job"]
            origin = "another version of the input file" if is_same_job else "another model or other options"
            raise FileExistsError(f"{output_path} is from {origin}: pass `overwrite=True` to replace it")
        return saved_record == record

    def _write_file(self, input_path: Path, output_path: Path, record_path: Path, record: JsonObject) -> int:
        """Order the writes so that a record never describes another output file, even if the process is killed."""
        check_output_path(output_path, input_path, self.overwrite)
        table, selected_columns = self.table_predictor.open_table(input_path)
        is_replacement = output_path.exists()
        if is_replacement:
            record_path.unlink(missing_ok=True)
        else:
            _write_record(record_path, record)
        row_count = self.table_predictor.write_file(table, selected_columns, output_path)
        if is_replacement:
            _write_record(record_path, record)
        return row_count


def _write_record(path: Path, record: JsonObject) -> None:
    with write_atomically(path) as partial_path:
        write_json(partial_path, record)


def _report_results(results: list[FileResult], prints_summary: bool) -> None:
    counts = Counter(result.status for result in results)
    row_count = sum(result.row_count for result in results)
    summary = f"{counts['written']:,} written ({row_count:,} rows), {counts['skipped']:,} already finished"
    if failed_names := [result.input_name for result in results if result.status == "failed"]:
        raise ValueError(f"files: {summary}, {len(failed_names):,} failed ({_format_names(failed_names)})")
    if prints_summary:
        print_status(f"Files: {summary}.")
