"""Writes tables as Markdown, LaTeX and CSV. A user's names stay plain text in each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from ..aliases import JsonObject

Table = Sequence[Sequence[str]]  # The first row is the header.

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "×": r"$\times$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}
_FORMULA_STARTS = tuple("=+-@\t\r")


def markdown_text(text: str) -> str:
    """Escapes text for one line of Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text).replace("\n", " ")


def to_markdown(table: Table) -> str:
    """Returns a pipe table."""
    header, *body = ["| " + " | ".join(map(markdown_text, row)) + " |\n" for row in table]
    rule = "|---" * len(table[0]) + "|\n"
    return "".join([header, rule, *body])


def latex_text(text: str) -> str:
    """Escapes text for LaTeX."""
    return text.translate(str.maketrans(_LATEX_ESCAPES))


def _latex_row(row: Sequence[str]) -> str:
    return " & ".join(map(latex_text, row)) + r" \\"


def _alignment(column: Sequence[str]) -> str:
    """Numbers and intervals go right, and words left."""
    has_words = any(re.search(r"[^\W\d]{3}", cell.removesuffix("failed)")) for cell in column[1:])
    return "l" if has_words else "r"


def to_latex(table: Table) -> str:
    """Returns a booktabs tabular."""
    header, *body = map(_latex_row, table)
    columns = list(zip(*table, strict=True))
    alignments = "l" + "".join(map(_alignment, columns[1:]))
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _csv_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def to_csv(rows: list[JsonObject]) -> str:
    """Returns flat records as CSV, at full precision."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    output = io.StringIO()
    writer = csv.DictWriter(output, columns)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _csv_cell(value) for key, value in row.items()})
    return output.getvalue()
