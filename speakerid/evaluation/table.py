"""A table of formatted values, and its rendering as plain text, Markdown and LaTeX."""

import re
from dataclasses import dataclass

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as an argument of the preceding ``\\``.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


@dataclass(frozen=True)
class NumericCell:
    """A formatted number, and its formatted confidence interval if it has one."""

    value: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


type Row = list[str | NumericCell]


@dataclass(frozen=True)
class Table:
    """Rows of left-aligned strings and right-aligned `NumericCell` values."""

    title: str
    header: list[str]
    rows: list[Row]

    @property
    def numeric_columns(self) -> list[bool]:
        """For each column, whether its cells are `NumericCell` values."""
        first_row = self.rows[0] if self.rows else self.header
        return [isinstance(cell, NumericCell) for cell in first_row]

    def to_text(self) -> str:
        """Return the title, if there is one, and the aligned columns."""
        lines = self._format_rows()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded_lines = ["   ".join(map(str.ljust, line, widths, strict=True)) for line in lines]
        return "\n".join(line.rstrip() for line in [self.title, *padded_lines] if line.strip())

    def to_markdown(self) -> str:
        """Return a GitHub-flavored Markdown table, with all markup in its cells escaped."""
        header, *rows = [
            f"| {' | '.join(map(_escape_markdown, line))} |" for line in self._format_rows()
        ]
        alignments = ["---:" if is_numeric else "---" for is_numeric in self.numeric_columns]
        return "\n".join([header, f"|{'|'.join(alignments)}|", *rows]) + "\n"

    def to_latex(self) -> str:
        """Return a ``tabular`` environment for the booktabs package, with its cells escaped."""
        header, *rows = [
            " & ".join(cell.translate(_LATEX_ESCAPES) for cell in line) + r" \\"
            for line in self._format_rows()
        ]
        alignments = "".join("r" if is_numeric else "l" for is_numeric in self.numeric_columns)
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{alignments}}}", *body, r"\end{tabular}"]) + "\n"

    def _format_rows(self) -> list[list[str]]:
        """Return the header and the rows, with each cell as one line of text."""
        rows: list[Row] = [[*self.header], *self.rows]
        return [[" ".join(str(cell).split()) for cell in row] for row in rows]


def _escape_markdown(text: str) -> str:
    """Prefix each Markdown metacharacter in `text` with a backslash."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
