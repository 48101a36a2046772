"""Split a stream into chunks that are large enough to sort into batches, and small enough to bound memory."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

MAX_CHUNK_ROWS = 4096
MAX_CHUNK_CHARACTERS = 2_000_000
_POLL_TIMEOUT_SECONDS = 0.5  # on Windows, Ctrl-C does not interrupt a wait without a timeout

Item = TypeVar("Item")


def iterate_chunks(
    items: Iterable[Item], count_characters: Callable[[Item], int], max_rows: int = MAX_CHUNK_ROWS
) -> Iterator[list[Item]]:
    """Yield lists of at most `max_rows` items. A list also ends once it exceeds `MAX_CHUNK_CHARACTERS`.

    `count_characters` returns the size of one item.
    """
    stream = iter(items)
    while True:
        chunk = []
        character_count = 0
        for item in islice(stream, max_rows):
            chunk.append(item)
            character_count += count_characters(item)
            if character_count > MAX_CHUNK_CHARACTERS:
                break
        if not chunk:
            return
        yield chunk


@dataclass(frozen=True)
class _EndOfStream:
    error: BaseException | None = None


def iterate_available_chunks(items: Iterable[Item], count_characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield the items that have arrived, with the limits of `iterate_chunks`, so that no item waits for a later one.

    A thread reads `items`, such as the rows of a pipe. Its exception is raised after the items that precede it.
    """
    pending: queue.Queue[Item | _EndOfStream] = queue.Queue()

    def read_items() -> None:
        try:
            row_count = 0
            character_count = 0
            for item in items:
                pending.put(item)
                row_count += 1
                character_count += count_characters(item)
                if row_count >= MAX_CHUNK_ROWS or character_count > MAX_CHUNK_CHARACTERS:
                    pending.join()  # bounds both the queue and the next chunk
                    row_count = 0
                    character_count = 0
        except BaseException as error:
            pending.put(_EndOfStream(error))
        else:
            pending.put(_EndOfStream())

    threading.Thread(target=read_items, daemon=True).start()
    while True:
        try:
            entries = [pending.get(timeout=_POLL_TIMEOUT_SECONDS)]
        except queue.Empty:
            continue
        entries += [pending.get_nowait() for _ in range(pending.qsize())]
        for _ in entries:
            pending.task_done()
        if chunk := [entry for entry in entries if not isinstance(entry, _EndOfStream)]:
            yield chunk
        if isinstance(last_entry := entries[-1], _EndOfStream):
            if last_entry.error:
                raise last_entry.error
            return
