"""Read questions and their answers from SQuAD's nested JSON, or from a table with a question in each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ...data.label_parsing import is_list
from ...data.tables.columns import MissingLabelsError
from ...data.tables.headers import ColumnRequest
from ...data.tables.reader import get_input_format, is_table, open_table
from ...data.tables.table import TableLike, count_filled_cells, get_cell_text
from ...data.text_files import FilePath
from ...options import FileOptions

# The second name of each is from the first release of CMRC 2018.
_CONTEXT_NAMES = ("context", "context_text")
_QUESTION_NAMES = ("question", "query_text")
_NESTING_KEYS = ("data", "paragraphs", "qas")
_COLUMN_NAMES = (*_CONTEXT_NAMES, *_QUESTION_NAMES, *_NESTING_KEYS, "answer", "answers", "is_impossible")
_COLUMN_REQUEST = ColumnRequest(labels=True, pair=True, names=("question", "context", ("answer", "answers")))


JsonObject = Mapping[str, Any]


class Question(NamedTuple):
    """A question with its context. `answers` are (text, start offset), and are empty if it is unanswerable."""

    question: str
    context: str
    answers: Sequence[tuple[str, int]] = ()

    def find_located_answer(self) -> tuple[str, int] | None:
        """Return the first answer whose text is at its start offset in the context, or None."""
        located_answers = (
            (text, start) for text, start in self.answers if start >= 0 and self.context.startswith(text, start)
        )
        return next(located_answers, None)


def convert_to_questions(source: TableLike | Iterable[Sequence[object]]) -> list[Question]:
    """Convert `source`, which is a table or (question, context, answers) tuples, to questions."""
    if is_table(source):
        return _read_questions(source, FileOptions())
    return [Question(*row) for row in source]  # type: ignore[arg-type]


def read_squad(path: FilePath, encoding: str = "utf-8") -> list[Question]:
    """Read questions with their contexts and answers.

    Args:
        path: SQuAD or CMRC JSON, or a table with `question`, `context` and `answers`, as `datasets` writes it.
        encoding: The encoding of a text file.
    """
    input_format = get_input_format(path, FileOptions()) or "jsonl"
    return _read_questions(path, FileOptions(encoding=encoding, input_format=input_format))


def _read_questions(source: FilePath | TableLike, options: FileOptions) -> list[Question]:
    table = open_table(source, options, _COLUMN_REQUEST)
    questions: list[Question] = []
    for line, cells in table.rows:
        if table.is_grid and (not count_filled_cells(cells) or cells == table.names):
            continue
        named_cells = zip((name.strip().lower() for name in table.names), cells, strict=False)
        record = {name: table.read_value(cell, line) for name, cell in named_cells if name in _COLUMN_NAMES}
        try:
            for question in _iterate_questions(record, None):
                questions.append(question)
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            error_class = MissingLabelsError if error.args == ("answers",) and not questions else ValueError
            raise error_class(
                table.create_error(f"not SQuAD data, after {len(questions)} questions: {cause}", line)
            ) from error
    if not questions:
        raise table.create_error("it has no questions")
    return questions


def _iterate_questions(record: JsonObject, context: str | None) -> Iterator[Question]:
    """Yield the questions in `record`, which is a file, an article, a paragraph or one question."""
    context = next((record[name] for name in _CONTEXT_NAMES if name in record), context)
    for level in _NESTING_KEYS:
        if record.get(level) is not None:
            for child in record[level]:
                yield from _iterate_questions(child, context)
            return
    question = next((record[name] for name in _QUESTION_NAMES if name in record), None)
    if not isinstance(question, str) or not isinstance(context, str):
        raise KeyError("context" if isinstance(question, str) else "question")
    is_impossible = str(record.get("is_impossible")).lower() == "true"
    answers = [] if is_impossible else record["answer" if "answer" in record and "answers" not in record else "answers"]
    yield Question(question, context, _parse_answers(answers, context))


def _parse_answers(answers: object, context: str) -> list[tuple[str, int]]:
    """Return (text, start offset) for each answer. Without an offset, use the first occurrence in `context`."""
    pairs: Sequence[tuple[object, str | float | None]]
    if isinstance(answers, Mapping):
        texts = answers["text"]
        starts = answers.get("answer_start")
        if isinstance(texts, str):
            pairs = [(texts, starts)]
        else:
            pairs = list(zip_longest(texts, () if starts is None else starts))
    elif isinstance(answers, str) and answers.startswith(("[", "{")) and answers not in context:
        raise TypeError("the answers are a list that was saved as text: save the table as JSON Lines or Parquet")
    else:
        items = answers if is_list(answers) else [answers]
        pairs = [
            (item["text"], item.get("answer_start")) if isinstance(item, Mapping) else (item, None) for item in items
        ]
    text_pairs = [(get_cell_text(text), start) for text, start in pairs]
    return [(text, context.find(text) if start is None else int(start)) for text, start in text_pairs if text]
