"""The `minibert` command. It writes results to standard output, and progress messages to standard error."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..reports.text_report import describe_error, make_printable
from .parser import build_parser, replace_keywords_with_flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, which default to `sys.argv[1:]`, and return its exit status."""
    options = vars(build_parser().parse_args(arguments))
    module_name, function_name = options.pop("handler").split(".")
    _configure_standard_streams()
    try:
        with _use_command_handlers():
            module = import_module(f".{module_name}", __name__)  # imported here, so that --help does not import torch
            getattr(module, function_name)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        _discard_output()
    except KeyboardInterrupt as interrupt:
        print(f"minibert: {_format_message(str(interrupt)) or 'interrupted'}", file=sys.stderr)
        return 130
    except (OSError, ValueError, FloatingPointError, MemoryError, RuntimeError) as error:
        print(f"minibert: error: {_format_message(_describe_error(error))}", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 1
    return 0


def _configure_standard_streams() -> None:
    is_unbuffered = isinstance(getattr(sys.stdout, "buffer", None), io.FileIO)
    if is_unbuffered:  # an unbuffered stream ignores a partial write to a full disk
        sys.stdout = open(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, closefd=False)  # noqa: SIM115
    # Files and pipes get UTF-8, also on Windows. Characters that a terminal cannot encode are escaped.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def _describe_error(error: Exception) -> str:
    """Return the message for `error`. Re-raise a RuntimeError unless it reports a failed allocation."""
    if isinstance(error, RuntimeError):
        from ..devices import is_out_of_memory

        if not is_out_of_memory(error):
            raise error
        return "out of memory: close other programs, or choose a smaller model"
    return describe_error(error) or "out of memory"


def _format_message(message: str) -> str:
    """Replace keywords with flags, and escape control characters, which quoted labels or column names may contain."""
    return make_printable(replace_keywords_with_flags(message))


def _format_log_record(record: logging.LogRecord) -> bool:
    record.msg = _format_message(record.getMessage())
    record.args = None
    return True


@contextmanager
def _use_command_handlers() -> Iterator[None]:
    """Format log messages for the terminal, and raise KeyboardInterrupt on SIGTERM so that cleanup code runs."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger = logging.getLogger("minibert")
    logger.addFilter(_format_log_record)
    try:
        yield
    finally:
        logger.removeFilter(_format_log_record)
        signal.signal(signal.SIGTERM, previous_handler)


def _discard_output() -> None:
    """Redirect standard output to the null device, so that flushing it at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
