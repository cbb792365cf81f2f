"""The layout of a text table: its separator, its header, and the line where its data starts.

The separator is selected by two rules, in this order:

1. Select the separator with which one of the first rows parses as a header.
2. If there is no header, select the one with which most of the first 200 rows parse as data.
"""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from statistics import mode

type Row = list[str]
type _Sample = dict[int, Row]  # By 1-based line number.

SEPARATORS = "\t;, "  # In order of preference. A space matches any run of spaces and tabs.
COMMENT_PATTERN = r"^#(\s|$)"
# Patterns of numbers with an unambiguous thousands separator, and a pattern for that separator.
THOUSANDS_SEPARATORS = {
    r"^-?\d{1,3}(,\d{3})+\.\d+$": ",",
    r"^-?\d{1,3}(\.\d{3})+,\d+$": r"\.",
    r"^-?\d{1,3}([\xa0\u202f]\d{3})+([.,]\d+)?$": r"\s",
}
_UNGROUPED_NUMBER = r"[-+\u2212]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)"
_NUMBER = re.compile("|".join([_UNGROUPED_NUMBER, *THOUSANDS_SEPARATORS]), re.IGNORECASE | re.ASCII)
# A quoted cell, or a number with a decimal comma next to a space.
_QUOTED_OR_DECIMAL = re.compile(r'"[^"]*"|(?<= )-?\d+,\d+(?!\S)|^-?\d+,\d+(?= )')
_SAMPLE_ROW_COUNT = 200
_MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class TableSchema:
    """Predicates that identify the rows of one type of table. They receive non-empty cells."""

    is_header: Callable[[Row, Row], bool]
    """Whether a row is the header, given the row below it."""
    is_data: Callable[[Row], bool] = lambda row: False
    """Whether a row is certainly data, not a title or a header."""


@dataclass(frozen=True)
class TableLayout:
    """The result of `detect_layout`. Line numbers are 1-based."""

    separator: str
    header: Row
    """The names of the columns in `column_indices`; empty if there is no header."""
    column_indices: list[int]
    """The columns that have a name or, with no header, a value."""
    first_data_line: int
    title_lines: list[int]
    """The non-blank lines above the data of a table with no header."""


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with a decimal point or comma."""
    return _NUMBER.fullmatch(cell) is not None


def split_rows(lines: list[str], separator: str, first_line: int = 1) -> Iterator[tuple[int, Row]]:
    """Yield the line number and the unquoted cells of each row that is not blank or a comment."""
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    uncommented = ("\n" if re.match(COMMENT_PATTERN, line) else line + "\n" for line in lines)
    reader = csv.reader(uncommented, delimiter=separator, skipinitialspace=True)
    line_number = first_line
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield line_number, cells
        line_number = first_line + reader.line_num


def detect_layout(lines: list[str], schema: TableSchema) -> TableLayout | None:
    """Return the layout of a table from its first `lines`, or None if it has no rows."""
    samples = {
        separator: dict(islice(split_rows(lines, separator), _SAMPLE_ROW_COUNT))
        for separator in SEPARATORS
    }
    data_rows = {
        separator: {
            line: row for line, row in rows.items() if schema.is_data(_drop_empty_cells(row))
        }
        for separator, rows in samples.items()
    }
    header_layouts = [
        layout
        for separator, rows in samples.items()
        if (layout := _find_header(rows, separator, schema))
        and not any(_has_data_above_header(layout, rows) for rows in data_rows.values())
    ]
    if header_layouts:
        return max(header_layouts, key=lambda layout: (layout.separator != " ", len(layout.header)))
    return _detect_headerless_layout(lines, samples, data_rows)


def _find_header(rows: _Sample, separator: str, schema: TableSchema) -> TableLayout | None:
    """Return the layout if one of the first `rows` is a header under `schema`, or else None."""
    # The appended empty row is the `next_row` of the last row, which may be the header.
    row_pairs = pairwise([*rows.items(), (0, [])])
    for (line, row), (_, next_row) in islice(row_pairs, _MAX_TITLE_ROWS + 1):
        # Titles also contain spaces, so a space-separated header must be as wide as `next_row`.
        if separator == " " and len(next_row) not in (0, len(row)):
            continue
        named_cells = [cell for cell, name in zip_longest(next_row, row) if cell and name != ""]
        if schema.is_header(_drop_empty_cells(row), named_cells):
            return TableLayout(
                separator, _drop_empty_cells(row), _get_nonempty_indices(row), line + 1, []
            )
    return None


def _has_data_above_header(layout: TableLayout, data_rows: _Sample) -> bool:
    """Return whether data rows precede the header. A single row of another width is a title."""
    header_line = layout.first_data_line - 1
    widths = [len(_drop_empty_cells(row)) for line, row in data_rows.items() if line < header_line]
    return len(widths) > 1 or len(layout.header) in widths


def _detect_headerless_layout(
    lines: list[str], samples: dict[str, _Sample], data_rows: dict[str, _Sample]
) -> TableLayout | None:
    """Return the layout for the separator that yields the most data rows, or None if empty.

    `samples` has the first rows of `lines` as split by each separator, and `data_rows` has those of
    them that the schema identifies as data.
    """
    rows_by_separator = {separator: list(rows.values()) for separator, rows in data_rows.items()}
    # A row such as "a, b, 1" also splits at its spaces, into the wrong cells.
    rows_by_separator[" "] = [
        row for row in rows_by_separator[" "] if not row[0].endswith((",", ";"))
    ]
    separator = max(rows_by_separator, key=lambda separator: len(rows_by_separator[separator]))
    body_rows = rows_by_separator[separator]
    if 2 * len(body_rows) < len(samples[separator]):
        separator = _find_majority_separator([lines[line - 1] for line in samples[" "]])
        body_rows = list(samples[separator].values())
    if not body_rows:
        return None
    # `mode` breaks ties by first occurrence, so the reversal favors the later rows' columns.
    column_indices = list(mode(tuple(_get_nonempty_indices(row)) for row in reversed(body_rows)))
    body_rows = [row for row in body_rows if _get_nonempty_indices(row) == column_indices]
    first_line = next(
        line for line, row in samples[separator].items() if not _is_title(row, body_rows)
    )
    title_lines = [line for line in samples[separator] if line < first_line]
    return TableLayout(separator, [], column_indices, first_line, title_lines)


def _find_majority_separator(lines: list[str]) -> str:
    """Return the first separator that most lines contain outside quotes and numbers."""
    stripped_lines = [_QUOTED_OR_DECIMAL.sub("", line.strip()) for line in lines]
    for separator in SEPARATORS:
        if 2 * sum(separator in line for line in stripped_lines) > len(lines):
            return separator
    return " "


def _is_title(row: Row, body_rows: list[Row]) -> bool:
    """Return whether `row` shares neither a value nor a numeric column with `body_rows`."""
    columns = zip(*body_rows, strict=False)
    return not any(
        cell and (cell in column or (is_number(cell) and is_number(column[0])))
        for cell, column in zip(row, columns, strict=False)
    )


def _drop_empty_cells(row: Row) -> Row:
    return [cell for cell in row if cell]


def _get_nonempty_indices(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell]
