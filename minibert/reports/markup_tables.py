"""Tables in Markdown and LaTeX. The first column is text, the others are numbers, and every cell is escaped."""

import re
from collections.abc import Sequence

from .text_report import make_printable

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")
_LATEX_REPLACEMENTS = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # this and * would be read as an argument of the preceding \\
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", make_printable(text))


def escape_latex(text: str) -> str:
    return make_printable(text).translate(_LATEX_REPLACEMENTS)


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], bold_index: int) -> str:
    """Format `header` and `rows`. The row at `bold_index` has its first cell in bold."""
    cells = [list(map(escape_markdown, row)) for row in rows]
    cells[bold_index][0] = f"**{cells[bold_index][0]}**"
    alignments = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (list(map(escape_markdown, header)), alignments, *cells))


def format_latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], bold_index: int) -> str:
    """As `format_markdown_table`, for a tabular environment that needs no package."""
    cells = [list(map(escape_latex, row)) for row in rows]
    cells[bold_index][0] = rf"\textbf{{{cells[bold_index][0]}}}"
    header_line, *lines = (" & ".join(row) + r" \\" for row in (list(map(escape_latex, header)), *cells))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join([begin, r"\hline", header_line, r"\hline", *lines, r"\hline", r"\end{tabular}"])
