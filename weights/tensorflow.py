"""A reader for TensorFlow's checkpoint format that does not need TensorFlow.

PREFIX.index is a LevelDB table from variable names to protobuf entries, which point into PREFIX.data-*-of-*.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cramjam
import google_crc32c
import numpy as np
import torch

from ..filesystem.files import check_not_lfs_pointer

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_BYTES = 48
MAX_INDEX_BYTES = 64 * 2**20  # BERT-large's has 45 KB
DTYPES = {
    1: torch.float32,
    2: torch.float64,
    3: torch.int32,
    9: torch.int64,
    14: torch.bfloat16,
    19: torch.float16,
}


@dataclass(frozen=True)
class VariableEntry:
    """The type of one variable, and its location in the data files."""

    dtype: int
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    partitioned: bool


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def __bool__(self) -> bool:
        return self.position < len(self.data)

    def read_bytes(self, count: int) -> bytes:
        if self.position + count > len(self.data):
            raise ValueError("a record extends past the end of its block")
        self.position += count
        return self.data[self.position - count : self.position]

    def read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.read_bytes(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a varint is too long")


def compute_masked_crc32c(data: bytes | np.ndarray) -> int:
    """Return the CRC-32C of `data`, rotated and offset as LevelDB stores it."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _read_records(table: bytes, handle: _Cursor) -> Iterator[tuple[bytes, bytes]]:
    """Yield the (key, value) pairs of the block whose offset and size are next in `handle`."""
    offset = handle.read_varint()
    size = handle.read_varint()
    stored = table[offset : offset + size + 5]  # the block, a compression byte and a checksum
    if len(stored) != size + 5 or compute_masked_crc32c(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
        raise ValueError("a block fails its checksum")
    block = stored[:size]
    if stored[size] == 1:
        if _Cursor(block).read_varint() > MAX_INDEX_BYTES:
            raise ValueError("a block is too large")
        block = bytes(cramjam.snappy.decompress_raw(block))
    elif stored[size]:
        raise ValueError(f"unknown compression {stored[size]}")
    restart_count = int.from_bytes(block[-4:], "little")
    cursor = _Cursor(block[: -4 * (restart_count + 1)])
    key = b""
    while cursor:
        prefix_length = cursor.read_varint()  # shared with the previous key
        suffix_length = cursor.read_varint()
        value_length = cursor.read_varint()
        key = key[:prefix_length] + cursor.read_bytes(suffix_length)
        if len(key) > 4096:
            raise ValueError("a name is too long")
        yield key, cursor.read_bytes(value_length)


def _parse_fields(message: bytes) -> tuple[dict[int, int], dict[int, list[bytes]]]:
    """Return the integers and the nested messages of a protobuf `message`, by field number."""
    integers: dict[int, int] = {}
    nested: dict[int, list[bytes]] = {}
    cursor = _Cursor(message)
    while cursor:
        field, wire_type = divmod(cursor.read_varint(), 8)
        if wire_type == 0:
            integers[field] = cursor.read_varint()
        elif wire_type == 2:
            nested.setdefault(field, []).append(cursor.read_bytes(cursor.read_varint()))
        elif wire_type in (1, 5):
            integers[field] = int.from_bytes(cursor.read_bytes(8 if wire_type == 1 else 4), "little")
        else:
            raise ValueError(f"unknown protobuf wire type {wire_type}")
    return integers, nested


def _parse_entry(message: bytes) -> VariableEntry:
    integers, nested = _parse_fields(message)
    dimensions = _parse_fields(nested.get(2, [b""])[0])[1].get(2, [])
    shape = tuple(_parse_fields(dimension)[0].get(1, 0) for dimension in dimensions)
    dtype, shard, offset, size, checksum = (integers.get(field, 0) for field in (1, 3, 4, 5, 6))
    return VariableEntry(dtype, shape, shard, offset, size, checksum, partitioned=7 in nested)


def read_index(prefix: Path) -> tuple[int, dict[str, VariableEntry]]:
    """Return the number of data shards of the checkpoint `prefix`, and the entry of each variable."""
    path = Path(f"{prefix}.index")
    check_not_lfs_pointer(path)
    try:
        if path.stat().st_size > MAX_INDEX_BYTES:
            raise ValueError("it is too large")
        table = path.read_bytes()
        if len(table) < FOOTER_BYTES or not table.endswith(MAGIC):
            raise ValueError("its end is missing")
        footer = _Cursor(table[-FOOTER_BYTES:])
        footer.read_varint()  # the offset of the metaindex, which is empty in a checkpoint
        footer.read_varint()  # its size
        records: dict[bytes, bytes] = {}
        for _, handle in _read_records(table, footer):
            for key, value in _read_records(table, _Cursor(handle)):
                if key in records:
                    raise ValueError("a name occurs twice")
                records[key] = value
        header = _parse_fields(records.pop(b"", b""))[0]
        if header.get(2):
            raise ValueError("it is big-endian")
        # Keys that start with a zero byte are the slices of partitioned variables.
        return header.get(1, 0), {key.decode(): _parse_entry(value) for key, value in records.items() if key[0]}
    except (ValueError, cramjam.DecompressionError) as error:
        raise ValueError(f"{path} is truncated, corrupt or not a TensorFlow checkpoint index: {error}") from error


def read_variables(prefix: Path, should_read: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    """Return the variables of the checkpoint `prefix` for whose names `should_read` returns true."""
    shard_count, entries = read_index(prefix)
    variables = {}
    bytes_read: dict[Path, int] = {}
    for name, entry in entries.items():
        if not should_read(name):
            continue
        if entry.partitioned:
            raise ValueError(f"{prefix}.index: {name} is a partitioned variable, which is not supported")
        dtype = DTYPES.get(entry.dtype)
        if dtype is None or not entry.size or math.prod(entry.shape) * dtype.itemsize != entry.size:
            raise ValueError(f"{prefix}.index: {name} is not a numeric tensor (TensorFlow dtype {entry.dtype})")
        path = Path(f"{prefix}.data-{entry.shard:05d}-of-{shard_count:05d}")
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing: it contains the weights, and the index only their names")
        bytes_read[path] = bytes_read.get(path, 0) + entry.size
        if max(entry.offset + entry.size, bytes_read[path]) > path.stat().st_size:
            check_not_lfs_pointer(path)
            raise ValueError(f"{path} is truncated: {name} extends past its end")
        data = np.fromfile(path, np.uint8, entry.size, offset=entry.offset)
        if compute_masked_crc32c(data) != entry.checksum:
            raise ValueError(f"{path} is corrupt: {name} fails its checksum")
        variables[name] = torch.from_numpy(data).view(dtype).reshape(entry.shape)
    return variables
