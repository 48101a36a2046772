"""Read and write Parquet files, and read Arrow-based tables in memory, such as Datasets and Polars DataFrames."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ..text_files import FilePath
from .arrow_columns import convert_to_cells, restore_array
from .table import SAMPLE_ROWS, Table, TableLike, get_cell_text, get_cell_value, import_extra, peek_sample

if TYPE_CHECKING:
    import pyarrow as pa

Block = list[list[object]]  # consecutive rows


def read_parquet(path: FilePath) -> Table:
    """Open the Parquet file `path` as a table that is read batch by batch."""
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    pyarrow = import_extra("pyarrow", "parquet", path)
    file = open(path, "rb")  # noqa: SIM115 (Arrow would take some names for URLs)

    def read_schema_and_batches() -> Iterator["pa.Schema | pa.RecordBatch"]:
        with file:
            try:
                content = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
                yield content.schema_arrow
                yield from content.iter_batches(SAMPLE_ROWS, use_threads=False)
            except (pyarrow.ArrowException, OSError) as error:
                raise ValueError(f"{path}: invalid or truncated Parquet file ({error})") from error

    stream = read_schema_and_batches()
    return _create_table(path, next(stream), stream)


def read_arrow_table(frame: TableLike) -> Table:
    """Convert `frame`, which is a Dataset or any table that `pyarrow.table` accepts."""
    if hasattr(frame, "with_format"):  # a Dataset, whose rows may be shuffled or filtered
        features = getattr(frame, "features", None)
        if features is None:
            raise TypeError("the dataset has no `features`: pass Dataset.from_list(list(dataset))")
        return _create_table(None, features.arrow_schema, frame.with_format("arrow").iter(SAMPLE_ROWS))
    arrow_table = import_extra("pyarrow", "parquet", type(frame).__name__).table(frame)
    return _create_table(None, arrow_table.schema, arrow_table.to_batches(SAMPLE_ROWS))


def _create_table(path: FilePath | None, schema: "pa.Schema", batches: Iterable["pa.RecordBatch"]) -> Table:
    blocks = (list(map(convert_to_cells, batch.columns, schema)) for batch in batches)
    rows = enumerate((list(cells) for block in blocks for cells in zip(*block, strict=True)), 1 if path else 0)
    return Table(path, schema.names, *peek_sample(rows), "row", class_names=_read_class_names(schema), schema=schema)


def _read_class_names(schema: "pa.Schema") -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column, or list of them, which `datasets` stores in the schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {}
    for name, feature in features.items():
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if item_feature.get("_type") == "ClassLabel":
            class_names[name] = item_feature["names"]
    return class_names


def write_parquet(
    path: Path,
    names: list[str],
    iterate_blocks: Callable[[], Iterable[Block]],
    source_schema: "pa.Schema | None",
    example_block: Block,
) -> None:
    """Write the rows that `iterate_blocks` returns to `path`, in columns called `names`.

    The leading columns keep their types in `source_schema`. A first pass over the rows infers the other types.
    It includes `example_block`, which is not written.
    """
    import pyarrow as pa
    from pyarrow import parquet

    source_fields = [field.with_name(name) for field, name in zip(source_schema or (), names, strict=False)]
    types = [pa.null()] * len(names)  # None for a column of mixed types, which is written as text
    for block in chain([example_block], iterate_blocks()):
        for index in range(len(source_fields), len(names)):
            types[index] = _promote_type(types[index], [get_cell_value(cells[index]) for cells in block])
    fields = [
        pa.field(name, pa.string() if arrow_type is None else arrow_type)
        for name, arrow_type in zip(names, types, strict=True)
    ]
    schema = pa.schema(source_fields + fields[len(source_fields) :], source_schema.metadata if source_schema else None)

    def create_array(index: int, cells: Sequence[object]) -> "pa.Array | pa.ChunkedArray":
        if index < len(source_fields):
            return restore_array(cells, source_fields[index].type)
        values = list(map(get_cell_value, cells))
        if types[index] is None:
            values = [None if value is None else get_cell_text(value) for value in values]
        return pa.array(values, schema.field(index).type)

    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for block in iterate_blocks():
            arrays = [create_array(index, cells) for index, cells in enumerate(zip(*block, strict=True))]
            writer.write_table(pa.table(arrays, schema=schema))


def _promote_type(current_type: "pa.DataType | None", values: list[object]) -> "pa.DataType | None":
    """Return a type that represents both `current_type` and `values` exactly, or None if there is none."""
    import pyarrow as pa

    value_types = set(map(type, values)) - {type(None)}
    if current_type is None or (len(value_types) > 1 and value_types != {int, float}):
        return None
    try:
        array = pa.array(values)
        schemas = [pa.schema([("", arrow_type)]) for arrow_type in (current_type, array.type)]
        promoted_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, OverflowError):
        return None
    is_exact = "struct" not in str(promoted_type) or (
        array.to_pylist() == values and "struct<>" not in str(promoted_type)
    )
    return promoted_type if is_exact else None  # objects may have different keys, and Parquet has no empty struct
