"""The `audit` command: rank the rows of a training file by the likelihood of a label error."""

from collections.abc import Sequence

from ..data.examples import read_table_examples
from ..data.tables.headers import ColumnRequest
from ..data.tables.reader import open_table
from ..data.tables.writer import check_output_path, check_sheet_limits, write_table
from ..options import FileOptions, pop_options
from ..reports.text_report import make_printable
from ..tasks.classification.audit import audit
from .output import print_columns
from .parser import Arguments

RESULT_COLUMNS = ["suggested_label", "suggested_score", "label_score", "conflicting_labels"]


def run_audit(arguments: Arguments) -> None:
    """Write the rows of --train to --out with `RESULT_COLUMNS` added. Rows without a label come last."""
    input_path = arguments.pop("train")
    output_path = arguments.pop("out")
    file_options = pop_options(FileOptions, arguments)
    check_output_path(output_path, input_path, arguments.pop("overwrite", False))

    column_request = ColumnRequest(labels=True)
    table = open_table(input_path, file_options, column_request)
    added_columns = [*RESULT_COLUMNS, f"input_{table.unit}"]
    with check_sheet_limits(output_path, table, len(added_columns)):
        cells_by_line = dict(table.rows)
    table.rows = iter(cells_by_line.items())
    examples = read_table_examples(table, file_options, column_request, arguments.pop("class_names", None))
    if any(examples.columns):
        print_columns(examples.columns)

    issues = audit(examples, **arguments)
    output_rows: list[tuple[Sequence[object], Sequence[object]]] = []
    for issue in issues:
        results = [issue.suggested_label, issue.suggested_score, issue.label_score, list(issue.conflicting_labels)]
        output_rows.append((cells_by_line.pop(issue.row), [*results, issue.row]))
    for line_number in examples.lines or ():
        if line_number in cells_by_line:
            output_rows.append((cells_by_line[line_number], [None] * len(RESULT_COLUMNS) + [line_number]))
    table.names[:] = [name or f"column_{index + 1}" for index, name in enumerate(table.names)]
    write_table(output_path, table, added_columns, [output_rows])

    suggestion_count = sum(issue.suggested_label != issue.label for issue in issues)
    conflict_count = sum(bool(issue.conflicting_labels) for issue in issues)
    print(f"Another label is suggested for {suggestion_count:,} of {len(issues):,} rows.")
    print(f"{conflict_count:,} rows have the same text as a row with another label.")
    print(make_printable(f"The rows are in {output_path}, with the most likely label errors first."))
