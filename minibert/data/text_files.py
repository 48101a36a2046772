"""Read text files as numbered lines, and parse JSON with errors that name the line."""

import codecs
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..filesystem.files import MAX_TEXT_BYTES

MAX_LINE_LENGTH = 50_000_000
STDIN = "-"
_UNDECODED = re.compile("[\udc80-\udcff]")  # the surrogates that replace undecodable bytes

FilePath = str | os.PathLike[str]
Line = tuple[int, str]  # the line number, from 1, and the text


def get_display_name(path: FilePath) -> str:
    """Return `path` as error messages show it."""
    return "standard input" if path == STDIN else os.fspath(path)


def get_suffix(path: FilePath) -> str:
    """Return the lowercase suffix of `path`, ignoring `.gz`: `.csv` for `a.CSV.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


def create_line_error(path: FilePath | None, line: int, cause: str, unit: str = "line") -> ValueError:
    """Return an error for `cause` that names the file and the line. `path` is None for data in memory."""
    return ValueError(f"{get_display_name(path)}, {unit} {line}: {cause}" if path else f"row {line}: {cause}")


def read_lines(path: FilePath, encoding: str = "utf-8") -> Iterator[Line]:
    """Yield the numbered lines of `path`, with every line ending converted to a newline."""
    yield from enumerate_lines(open_text(path, encoding), path)


def open_text(path: FilePath, encoding: str, newline: str | None = None) -> io.TextIOWrapper:
    """Open a text file, a gzip file or standard input. `enumerate_lines` reports bytes that are not in `encoding`."""
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"there is no encoding called {encoding!r}") from None
    if os.fspath(path).lower().endswith(".gz"):
        return gzip.open(path, "rt", encoding=encoding, errors="surrogateescape", newline=newline)
    source = sys.stdin.fileno() if path == STDIN else path
    return open(source, "r", 2**16, encoding, "surrogateescape", newline, closefd=path != STDIN)  # noqa: UP015


def enumerate_lines(file: io.TextIOWrapper, path: FilePath) -> Iterator[Line]:
    """Yield the numbered lines of `file`, and close it. Raise ValueError, naming `path`, for invalid content."""
    decoding_error = (
        f"not {file.encoding} text. Name the file's encoding with `encoding`, such as gbk, utf-16 or cp1252"
    )
    limit = MAX_TEXT_BYTES if get_suffix(path) == ".json" else MAX_LINE_LENGTH  # a JSON document may be one line
    line_number = 0
    with file:
        try:
            while line := file.readline(limit + 1):
                line_number += 1
                if len(line) > limit:
                    raise create_line_error(path, line_number, f"longer than the limit of {limit:,} characters")
                if line_number == 1 and line.startswith("PK\x03\x04"):
                    remedy = "If it is a workbook with the wrong suffix, rename it or pass `input_format='excel'`"
                    raise create_line_error(path, line_number, f"it is a ZIP archive, not text. {remedy}")
                if "\0" in line:
                    raise create_line_error(path, line_number, f"it contains a NUL, so it is {decoding_error}")
                if not line.isascii() and _UNDECODED.search(line):
                    raise create_line_error(path, line_number, decoding_error)
                yield line_number, line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise create_line_error(path, line_number + 1, decoding_error) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise create_line_error(path, line_number + 1, f"invalid or truncated gzip file ({error})") from error


def parse_json(text: str, path: FilePath, first_line: int) -> object:
    """Parse `text`, which starts at line `first_line` of `path`."""
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise create_line_error(path, first_line + error.lineno - 1, f"not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise create_line_error(path, first_line, "the JSON is nested too deeply, or a number is too long") from None


def parse_json_document(lines: Iterable[Line], path: FilePath) -> object:
    """Parse all `lines` of `path` as one JSON value."""
    text = io.StringIO()
    for _, line in lines:
        text.write(line)
        if text.tell() > MAX_TEXT_BYTES:
            raise ValueError(
                f"{get_display_name(path)} is over the limit of {MAX_TEXT_BYTES >> 20} MB: save it as JSON Lines"
            )
    return parse_json(text.getvalue(), path, 1)
