"""Sample data and helper functions for the tests of the data package."""

import csv
import json

import openpyxl
import pandas as pd
import pyarrow as pa
from openpyxl.utils.escape import unescape
from pyarrow import parquet

from minibert.data.examples import convert_to_examples
from minibert.data.labels import LabelSpace
from minibert.data.tables.columns import select_columns
from minibert.data.tables.headers import ColumnRequest
from minibert.data.tables.reader import open_table
from minibert.data.tables.row_selection import select_rows
from minibert.options import FileOptions
from tests.support.helpers import TOY, generate_reviews, parse_json_lines

FIT_OPTIONS = {"model": TOY, "lr": 3e-3, "max_steps": 6, "device": "cpu", "quiet": True}
FORMATS = ["csv", "tsv", "xlsx", "parquet", "jsonl"]
TEXTS = ["good, really", 'a "bad" film', "NA", "null", "007", "很好 very"]
LABELS = ["pos", "neg", "neg", "pos", "neg", "pos"]
CSV = 'text,label\n"good, really",pos\n"a ""bad"" film",neg\nNA,neg\nnull,pos\n007,neg\n很好 very,pos\n'


def create_ticket_frame(count=40):
    texts, labels = generate_reviews(count)
    texts[1:4] = ["007", "", '很好, "good"\n=1']
    labels[4] = None
    return pd.DataFrame({"id": range(count), "title": "x", "said": texts, "queue": labels})


def write_reference_table(path, header, rows):
    """Write a table in the format of the suffix of `path`, without using minibert."""
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([header, *rows])
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        parquet.write_table(pa.table(dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))), path)
    else:
        workbook = openpyxl.Workbook()
        for row in (header, *rows):
            workbook.active.append(row)
        for cell in (cell for row in workbook.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        workbook.save(path)
    return path


def read_reference_table(path):
    """Return the header and the rows of the table in `path`, without using minibert."""
    if path.suffix in (".csv", ".tsv"):
        with path.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    if path.suffix == ".xlsx":
        cells = list(openpyxl.load_workbook(path).active)
        assert not any(cell.data_type == "f" for row in cells for cell in row)
        return [[unescape(cell.value) if isinstance(cell.value, str) else cell.value for cell in row] for row in cells]
    is_json = path.suffix == ".jsonl"
    rows = parse_json_lines(path.read_text(encoding="utf-8")) if is_json else parquet.read_table(path).to_pylist()
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def read_prediction_texts(path, training_columns=(None, None, None)):
    """Return the texts that `minibert predict` reads from `path`, for a model that was trained on these columns."""
    request = ColumnRequest(labels=False, pair=False, names=training_columns)
    table = open_table(path, FileOptions(), request)
    return [row.text for row in select_rows(table, select_columns(table, FileOptions(), request))]


def infer_label_space(labels, task=None, **options):
    return LabelSpace.from_examples(convert_to_examples([""] * len(labels), labels, FileOptions(**options)), task)


def encode_labels(examples, task=None):
    label_space = LabelSpace.from_examples(examples, task)
    return label_space, label_space.encode(label_space.select_labelled(examples))[:].tolist()
