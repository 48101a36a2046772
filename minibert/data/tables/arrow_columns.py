"""Arrow columns whose values are converted to Python objects only if they are read."""

import json
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import repeat
from typing import TYPE_CHECKING

from .table import DeferredCell

if TYPE_CHECKING:
    import pyarrow as pa

_CONVERSION_ERRORS = (ValueError, OverflowError, NotImplementedError)


class ArrowColumn:
    """One column of one batch. `period_frequency` is set if its integers are pandas periods."""

    def __init__(self, array: "pa.Array", period_frequency: str | None) -> None:
        self.array = array
        self.period_frequency = period_frequency

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ArrowColumn, (self.array, self.period_frequency)  # without the cached values

    @cached_property
    def values(self) -> Sequence[object]:
        array = self.array
        if self.period_frequency and find_spec("pandas"):
            from pandas import Period

            ordinals = getattr(array, "storage", array).to_pylist()
            frequency = self.period_frequency
            return [None if ordinal is None else str(Period(ordinal=ordinal, freq=frequency)) for ordinal in ordinals]
        if array.type == "float":  # 32 bits: as a Python float, 0.1 would be written as 0.10000000149011612
            array = array.cast("string").cast("double")
        try:
            return (array.cast("time64[us]") if array.type == "time64[ns]" else array).to_pylist()
        except _CONVERSION_ERRORS:
            return list(map(_convert_scalar, getattr(array, "storage", array)))


def convert_to_cells(array: "pa.Array", field: "pa.Field") -> Sequence[object]:
    """Return Python values for the types that convert back exactly, and deferred cells for all other types."""
    from pyarrow import types

    frequency = _get_period_frequency(field)
    exact_types = (types.is_string, types.is_large_string, types.is_integer, types.is_boolean, types.is_float64)
    if frequency is None and any(has_type(array.type) for has_type in exact_types):
        return array.to_pylist()
    return list(map(DeferredCell, repeat(ArrowColumn(array, frequency)), range(len(array))))


def restore_array(cells: Sequence[object], arrow_type: "pa.DataType") -> "pa.Array | pa.ChunkedArray":
    """Invert `convert_to_cells` for cells in any order. Deferred cells become slices of their original arrays."""
    import pyarrow as pa

    runs: list[tuple[ArrowColumn, int, int]] = []
    for cell in cells:
        if not (isinstance(cell, DeferredCell) and isinstance(cell.column, ArrowColumn)):
            return pa.array(cells, arrow_type)
        is_adjacent = runs and runs[-1][0] is cell.column and runs[-1][2] == cell.index
        start = runs.pop()[1] if is_adjacent else cell.index
        runs.append((cell.column, start, cell.index + 1))
    return pa.chunked_array([column.array[start:end] for column, start, end in runs], arrow_type)


def _get_period_frequency(field: "pa.Field") -> str | None:
    """Return the frequency of a pandas period. The type is in the field's metadata until pandas registers it."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _convert_scalar(scalar: "pa.Scalar") -> object:
    """Return a Python value, or Arrow's text for a value that Python cannot represent, such as year 0."""
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    try:
        return scalar.cast("string").as_py() if scalar.type == "time64[ns]" else scalar.as_py()
    except _CONVERSION_ERRORS:
        if pa.types.is_struct(scalar.type):
            return {name: _convert_scalar(value) for name, value in scalar.items()}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_convert_scalar, scalar.values))
        if isinstance(scalar, pa.DictionaryScalar | pa.ExtensionScalar):
            return _convert_scalar(scalar.value)
        return scalar.cast("string").as_py()
