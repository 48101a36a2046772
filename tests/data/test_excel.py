"""Error values, merged cells, formulas and limits of Excel workbooks."""

import datetime
import os
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest
from openpyxl.cell.cell import ERROR_CODES

from minibert import Classifier, read_examples
from minibert.data.labels import LabelSpace
from minibert.data.tables import excel, excel_writer
from tests.data.helpers import FORMATS, read_reference_table, write_reference_table
from tests.support.helpers import TOY, run_cli

HEADER = ["text", "label"]


def write_workbook(path, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save(path)
    return path


def read_labelled_texts(path):
    examples = read_examples(path)
    return LabelSpace.from_examples(examples).select_labelled(examples).texts


@pytest.mark.parametrize("code", ERROR_CODES)
def test_error_value_is_a_missing_label(tmp_path, code):
    rows = [["a", "x"], ["b", "y"], ["c", "x,y"], ["d", code]]
    assert read_labelled_texts(write_workbook(tmp_path / "a.xlsx", [HEADER, *rows])) == ["a", "b", "c"]
    pd.DataFrame(rows, columns=HEADER).to_csv(tmp_path / "a.csv", index=False)
    assert read_labelled_texts(tmp_path / "a.csv") == ["a", "b", "c"]


def test_error_value_is_an_empty_text_and_is_written_unchanged(tmp_path, capsys):
    path = write_workbook(tmp_path / "a.xlsx", [["text", "cost"], ["#REF!", 1], ["good", "#DIV/0!"]])
    for name in ("out.xlsx", "out.csv"):
        assert run_cli(capsys, "predict", TOY, path, "--out", tmp_path / name)[0] == 0
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [(sheet[name].value, sheet[name].data_type) for name in ("A2", "B3")] == [("#REF!", "e"), ("#DIV/0!", "e")]
    assert sheet["C2"].value is None
    assert list(pd.read_csv(tmp_path / "out.csv")["cost"]) == ["1", "#DIV/0!"]


def test_merged_cell_applies_to_all_its_rows(tmp_path):
    rows = [HEADER, ["a", "x"], ["b"], ["c"], ["d"], ["e", "y"], ["f"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, ["B2:B4", "B6:C9"])
    assert read_examples(path).labels == ["x", "x", "x", None, "y", "y"]


@pytest.mark.parametrize("last_title", [None, "Notes"])
def test_group_titles_above_column_names_are_skipped(tmp_path, last_title):
    rows = [
        ["id", "Ticket", None, "Result", last_title],
        [None, "date", *HEADER, "annotator"],
        [1, "May", "a", "x", "B"],
    ]
    examples = read_examples(write_workbook(tmp_path / "a.xlsx", rows, ["A1:A2", "B1:C1"]))
    assert examples.texts == ["a"]
    assert examples.labels == ["x"]


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_formula_without_result_is_an_error_only_if_read(tmp_path, engine):
    pytest.importorskip(engine)
    frame = pd.DataFrame({"text": ["=) good", "bad"], "label": [0, 1], "joined": ["a", '=A3&" "&B3']})
    path = tmp_path / "a.xlsx"
    frame.to_excel(path, index=False, engine=engine)
    examples = read_examples(path)
    assert examples.texts == ["=) good", "bad"]
    assert examples.labels == [0, 1]
    for option in ("text_column", "label_column"):
        with pytest.raises(ValueError, match=r"a\.xlsx, row 3: cell C3 has the formula '=A3.*without a result"):
            read_examples(path, **{option: "joined"})


def test_calculated_result_of_zero_is_read(tmp_path):
    workbook = pytest.importorskip("xlsxwriter").Workbook(tmp_path / "a.xlsx")
    workbook.calc_on_load = False
    sheet = workbook.add_worksheet()
    sheet.write_row(0, 0, HEADER)
    sheet.write_row(1, 0, ["a", "=1-1"])
    workbook.close()
    assert read_examples(tmp_path / "a.xlsx").labels == [0]


def test_number_outside_date_range_is_written_unchanged(tmp_path, capsys):
    workbook = openpyxl.load_workbook(write_workbook(tmp_path / "a.xlsx", [["text", "day"], ["good", 20240131]]))
    workbook.active["B2"].number_format = "yyyy-mm-dd"
    workbook.save(tmp_path / "a.xlsx")
    run_cli(capsys, "predict", TOY, tmp_path / "a.xlsx", "--out", tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"].value == 20240131


@pytest.mark.parametrize(
    ("last_text", "max_rows", "message"),
    [("\U0001f600" * 20_000, 6000, "row 5002: a text has 40,000 characters"), ("good", 5001, "supports 5,001 rows")],
    ids=["cell", "rows"],
)
def test_limits_are_checked_before_prediction(tmp_path, capsys, monkeypatch, last_text, max_rows, message):
    monkeypatch.setattr(excel_writer, "MAX_ROWS", max_rows)
    monkeypatch.setattr(Classifier, "predict", lambda *_: pytest.fail("a row was predicted"))
    (tmp_path / "a.csv").write_text("text\n" + "good\n" * 5000 + last_text, encoding="utf-8")
    assert message in run_cli(capsys, "predict", TOY, tmp_path / "a.csv", "--out", tmp_path / "out.xlsx")[2]


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize(("row_count", "size_limit"), [(500, 20_000), (1, 2000)], ids=["sheet", "archive"])
def test_write_failure_raises_one_error_that_names_the_file(tmp_path, row_count, size_limit):
    program = f"""
import resource
from minibert.data.tables.table import Table
from minibert.data.tables.writer import write_table
resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))
try:
    write_table("out.xlsx", Table(None, ["text"], iter([]), []), ["label"], [[(["a"], ["x"])] * {row_count}])
except OSError as error:
    print(error.filename, error.strerror)
"""
    result = subprocess.run([sys.executable, "-Bc", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr == ""
    assert "out.xlsx File too large" in result.stdout
    assert os.listdir(tmp_path) == []


def test_wrong_suffix_names_the_input_format(tmp_path):
    (tmp_path / "a.xlsx").write_text("text,label\na,x\n")
    for path, input_format in (
        (tmp_path / "a.xlsx", "csv"),
        (write_workbook(tmp_path / "a.csv", [HEADER, ["a", "x"]]), "excel"),
    ):
        with pytest.raises(ValueError, match=f"`input_format='{input_format}'`"):
            read_examples(path)
        assert read_examples(path, input_format=input_format).texts == ["a"]


def test_predict_preserves_titles_dates_and_number_formats(model_directory, tmp_path, capsys, caplog):
    workbook = openpyxl.Workbook()
    day = datetime.datetime(2026, 5, 4)
    workbook.active.append(["Exported for the support team"])
    sheet = workbook.create_sheet("May")
    for row in (
        ["Tickets"],
        [],
        ["zip", "said", "day", "cost"],
        [7, "good", day, 1.5],
        [],
        [8, "=) good", True, 2, "!"],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    sheet["C4"].number_format = "d/m/yy"
    sheet["D4"].number_format = "0.00%"
    workbook.create_sheet("Notes").append(["said"])
    path = tmp_path / "in.xlsx"
    workbook.save(path)
    for suffix in FORMATS:
        assert run_cli(capsys, "predict", model_directory, path, "--out", tmp_path / f"out.{suffix}")[0] == 0
    assert "reading sheet 'May', not 'Notes' or 'Sheet'. Choose with --sheet" in caplog.text
    actual_sheet = openpyxl.load_workbook(tmp_path / "out.xlsx")["May"]
    assert [row[:5] for row in actual_sheet.values] == list(sheet.values)
    assert actual_sheet["F3"].value == "predicted_label"
    assert [cell.number_format for cell in actual_sheet[4][:4]] == ["000", "General", "d/m/yy", "0.00%"]
    assert read_reference_table(tmp_path / "out.csv")[3][:4] == ["007", "good", "2026-05-04", "1.5"]
    assert [row[:5] for row in read_reference_table(tmp_path / "out.parquet")] == [
        ["zip", "said", "day", "cost", "column_5"], ["007", "good", "2026-05-04", 1.5, None], [None] * 5,
        ["8", "=) good", "True", 2, "!"],
    ]  # fmt: skip
    assert run_cli(capsys, "predict", model_directory, path, "--sheet", 3)[:2] == (0, "")


def replace_in_sheet_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content.replace(old, new))
    return path


def test_reader_uses_cached_result_and_ignores_declared_dimensions(tmp_path):
    path = write_reference_table(tmp_path / "a.xlsx", ["text", "label"], [["a", 11], ["b", 22]])
    replace_in_sheet_xml(path, b"<v>11</v>", b"<f>5+6</f><v>11</v>")
    replace_in_sheet_xml(path, b'ref="A1:B3"', b'ref="A1"')
    assert read_examples(path).labels == [11, 22]


def test_reader_raises_if_workbook_exceeds_limits(tmp_path, monkeypatch):
    path = write_reference_table(tmp_path / "a.xlsx", ["text", "label"], [["a", "x"], ["b", "y"]])
    replace_in_sheet_xml(path, b'row r="3"', b'row r="9999"')
    replace_in_sheet_xml(path, b'r="B3"', b'r="XFD9999"')
    with pytest.raises(ValueError, match=r"a\.xlsx: its 9,999 rows of 16,384 columns are over"):
        read_examples(path)
    monkeypatch.setattr(excel, "MAX_UNPACKED_BYTES", 2**20)
    monkeypatch.setattr(openpyxl, "load_workbook", None)  # the size check precedes loading
    with pytest.raises(ValueError, match=r"a\.xlsx: it unpacks to over 1 MB"):
        read_examples(replace_in_sheet_xml(path, b"<sheetData>", b"<sheetData>" + b" " * 2**20))


def test_missing_library_error_gives_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match=r'a\.xlsx needs openpyxl: run pip install "minibert\[excel\]"'):
        read_examples(tmp_path / "a.xlsx")
