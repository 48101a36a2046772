"""Parse the cells of a worksheet in one pass. This is the only module that uses openpyxl's private names.

Its public read-only mode omits merged ranges, and gives either a cell's formula or its cached result, but not both.
Import this module only after `load_openpyxl` has succeeded.
"""

import datetime
import re
from collections.abc import Iterator
from functools import cache
from typing import IO
from xml.etree.ElementTree import Element

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.functions import fromstring

from .table import ErrorValue, FormattedValue, UncachedFormula

_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|D[89A-F][0-9A-F]{2}|FFF[EF]|005F)_", re.IGNORECASE)
# pandas stores any text that starts with = as a formula, although one such as "=) good" is not valid as a formula.
_FORMULA_START = re.compile(r"""=\s*[\w("'$+\-{\[#.@\\]|=\Z""")


def open_workbook(file: IO[bytes]) -> tuple[list[ReadOnlyWorksheet], bool]:
    """Return the worksheets, and whether the workbook asks Excel to calculate every formula when it is opened."""
    reader = ExcelReader(file, read_only=True, keep_links=False)
    reader.read()
    # `Workbook.calculation.fullCalcOnLoad` is True if the attribute is absent, so the XML is read instead.
    calculation = fromstring(reader.archive.read(reader.parser.workbook_part_name)).find("{*}calcPr")
    return reader.wb.worksheets, calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")


class CellParser(WorkSheetParser):
    """With `is_uncalculated`, a cached result of 0 is the placeholder that XlsxWriter stores for every formula."""

    def __init__(self, sheet: ReadOnlyWorksheet, is_uncalculated: bool) -> None:
        workbook = sheet.parent
        formats = (workbook._date_formats, workbook._timedelta_formats)
        super().__init__(sheet._get_source(), sheet._shared_strings, True, workbook.epoch, *formats)
        self.sheet = sheet
        self.is_uncalculated = is_uncalculated
        self._get_number_format = cache(lambda style_id: ReadOnlyCell(sheet, 1, 1, None, "n", style_id).number_format)

    def read_rows(self) -> Iterator[tuple[int, list[object]]]:
        """Yield the number and the cells of each row that is not empty, up to its last cell with a value."""
        with self.source:
            for row_number, parsed_cells in self.parse():
                cells: list[object] = []
                for column, value in parsed_cells:
                    if value is not None:
                        cells += [None] * (column - len(cells))
                        cells[column - 1] = value
                if cells:
                    yield row_number, cells

    def get_merged_ranges(self) -> list[tuple[int, int, int]]:
        """Return (first column, first row, last row) of each range, numbered from 1. Call it after `read_rows`."""
        ranges = self.merged_cells.mergeCell if self.merged_cells else ()
        return [(cells.min_col, cells.min_row, cells.max_row) for cells in ranges]

    def parse_cell(self, element: Element) -> tuple[int, object]:
        """Return the cell's column number and its content."""
        fields = super().parse_cell(element)
        value = fields["value"]
        if element.find(FORMULA_TAG) is not None:
            is_placeholder = (
                self.is_uncalculated and element.get("t", "n") == "n" and element.findtext(VALUE_TAG) == "0"
            )
            if is_placeholder or (value is None and fields["data_type"] != "str"):
                return fields["column"], self._convert_formula(element, ReadOnlyCell(self.sheet, **fields))
        if value is None or (fields["data_type"] == "s" and "_x" not in value):
            return fields["column"], value
        if fields["data_type"] == "n" and self._get_number_format(fields["style_id"]) == "General":
            return fields["column"], value
        return fields["column"], self._convert_value(element, ReadOnlyCell(self.sheet, **fields))

    def _convert_formula(self, element: Element, cell: ReadOnlyCell) -> UncachedFormula | str:
        formula = self.parse_formula(element)
        source = formula if isinstance(formula, str) else getattr(formula, "text", "=")
        return UncachedFormula(source, cell.coordinate) if _FORMULA_START.match(source) else source

    def _convert_value(self, element: Element, cell: ReadOnlyCell) -> object:
        value = cell.value
        if cell.data_type == "e":
            if element.get("t") == "e":
                return ErrorValue(value)
            number = float(element.findtext(VALUE_TAG, ""))  # it has a date format, but is outside the range of dates
            return int(number) if number.is_integer() else number
        if isinstance(value, str):
            return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
        number_format = self._get_number_format(cell._style_id)
        is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        if is_midnight and "h" not in number_format.lower():
            value = value.date()
        return value if number_format == "General" else FormattedValue(value, number_format)
