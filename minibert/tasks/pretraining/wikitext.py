"""The layout of WikiText (Merity et al., 2016), in which blank lines surround headings and do not end documents."""

import re
from collections.abc import Iterable, Iterator

_HEADING = re.compile(r"((?:= )+)([^=].*?)((?: =)+)")
_ESCAPED_PUNCTUATION = re.compile(r" @([-,.])@ ")


def convert_wikitext(lines: Iterable[str], unknown_token: str) -> Iterator[str]:
    """Yield `lines` as plain text, with a blank line only between documents. Other text keeps its documents.

    A heading follows a blank line. `= Title =` starts a document, and `= = Section = =` continues it. `<unk>` becomes
    `unknown_token`.

    >>> list(convert_wikitext([" = Valve = ", " ", " A <unk> of 1 @.@ 5 m", " ", " = = Use = = "], "[UNK]"))
    ['', 'Valve', ' A [UNK] of 1.5 m', 'Use']
    """
    follows_blank_line = True
    follows_heading = False
    for line in lines:
        if not (stripped_line := line.strip()):
            follows_blank_line = True
            continue
        heading = _HEADING.fullmatch(stripped_line) if follows_blank_line and stripped_line.endswith("=") else None
        if heading and len(heading[1]) == len(heading[3]):
            text = heading[2]
            starts_document = heading[1] == "= "
            follows_heading = True
        else:
            text = line
            starts_document = follows_blank_line and not follows_heading
            follows_heading = False
        follows_blank_line = False
        if starts_document:
            yield ""
        yield _ESCAPED_PUNCTUATION.sub(r"\1", text).replace("<unk>", unknown_token)
