"""Reading and writing text tables: manifests, trial lists, score lists and numeric data."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
lazy import polars as pl

from speakerid.data.table_layout import (
    COMMENT_PATTERN,
    THOUSANDS_SEPARATORS,
    Row,
    TableLayout,
    TableSchema,
    detect_layout,
    is_number,
    split_rows,
)
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.files import PathLike, atomic_write, make_read_error

_BLOCK_CHARACTERS = 1 << 22
_LAYOUT_SAMPLE_LINES = 2000
_FORMULA_PREFIX = r"'*[-+=@]"  # A spreadsheet evaluates such a cell unless ' precedes it.
_UNREPRESENTABLE_NAME = re.compile(r"\A\s|\s\Z|[\x00-\x1f\ud800-\udfff]")


class TextTable:
    """Rows of string cells. A column is addressed by its lower-case name or by its index.

    Attributes
    ----------
    path
        The file, for messages.
    header
        The column names as written; empty if there is no header.
    columns
        The column names in lower case.
    cells
        One string column for each column of the table. An empty cell is ``""``.
    line_numbers
        The 1-based line of each row, of shape (n_rows,).
    """

    def __init__(
        self, path: PathLike, header: Row, cells: pl.DataFrame, line_numbers: np.ndarray
    ) -> None:
        self.path = path
        self.header = header
        self.columns = tuple(name.lower() for name in header)
        self.cells = cells
        self.line_numbers = line_numbers

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_series(self, column: str | int) -> pl.Series:
        """Return a column as a Polars series of strings."""
        index = self.columns.index(column) if isinstance(column, str) else column
        return self.cells.to_series(index)

    def get_strings(self, column: str | int) -> list[str]:
        """Return a column without Unicode normalization, as paths require."""
        return self.get_series(column).to_list()

    def get_names(self, column: str | int) -> list[str]:
        """Return a column in Unicode NFC."""
        return self.get_series(column).str.normalize("NFC").to_list()

    def parse_numbers(self, column: str | int, *, default: float | None = None) -> np.ndarray:
        """Parse a column with decimal points or decimal commas as float64, of shape (n_rows,).

        Raises
        ------
        SpeakerIdError
            If a cell is not a number. An empty cell is allowed if there is a `default`.
        """
        cells = self.get_series(column)
        values = cells.cast(float, strict=False)
        if values.has_nulls():
            values = self._parse_localized_numbers(cells)
            is_invalid = values.is_null() if default is None else values.is_null() & (cells != "")
            self.reject_cells(
                is_invalid, cells, "is not a number; correct the cell or remove the row"
            )
        return (values if default is None else values.fill_null(default)).to_numpy(writable=True)

    def make_error(self, row_index: int, message: str, code: str | None = None) -> SpeakerIdError:
        """Create an error whose message starts with the file and the line of a row."""
        return SpeakerIdError(f"{self.format_location(row_index)}: {message}", code)

    def format_location(self, row_index: int) -> str:
        """Return ``path, line N`` for a row."""
        return f"{self.path}, line {self.line_numbers[row_index]}"

    @contextmanager
    def locate_errors(self, row_index: int) -> Iterator[None]:
        """Prefix the file and the line of a row to any `SpeakerIdError` raised in the block."""
        try:
            yield
        except SpeakerIdError as error:
            message = f"{self.format_location(row_index)}: {error.cause}"
            raise SpeakerIdError(message, error.code, remedy=error.remedy) from None

    def reject_cells(self, mask: pl.Series | np.ndarray, cells: pl.Series, reason: str) -> None:
        """Raise `SpeakerIdError` for the first of `cells` at which `mask` is true, if any."""
        if mask.any():
            row_index = int(np.argmax(np.asarray(mask)))
            raise self.make_error(row_index, f"{_format_excerpt(cells[row_index])} {reason}")

    def _parse_localized_numbers(self, cells: pl.Series) -> pl.Series:
        """Parse thousands separators, decimal commas and U+2212. An invalid cell is null."""
        ungrouped = cells
        for pattern, separator in THOUSANDS_SEPARATORS.items():
            is_grouped = ungrouped.str.contains(pattern)
            ungrouped = ungrouped.str.replace_all(separator, "").zip_with(is_grouped, ungrouped)
        if ungrouped.str.contains(r"^[^,]*\d\.\d[^,]*$").any():
            has_comma = ungrouped.str.contains(r"^[^.]*\d,\d[^.]*$")
            self.reject_cells(has_comma, cells, "has a comma where other rows have a decimal point")
        return ungrouped.str.replace_many([",", "\u2212"], [".", "-"]).cast(float, strict=False)


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file with an optional byte-order mark and any line ending.

    Raises
    ------
    SpeakerIdError
        If the file cannot be read or is not UTF-8.
    """
    return "".join(_iter_text_blocks(path))


def read_table(path: PathLike, *, header: Collection[str] = ()) -> TextTable:
    """Read a table whose cells are separated by tabs, semicolons, commas or spaces.

    Parameters
    ----------
    path
        A UTF-8 file. Blank rows, ``# ...`` comments and lines above the header are skipped.
    header
        Lower-case column names. The first row that has one of them is the header. If no row does,
        `TextTable.columns` is empty.

    Raises
    ------
    SpeakerIdError
        If the file is unreadable or empty, or a row has the wrong number of cells.
    """

    def is_header(row: Row, next_row: Row) -> bool:
        """Return whether `row` contains a column name from `header`. `next_row` is unused."""
        return any(cell.lower() in header for cell in row)

    return concatenate_tables(iter_table_blocks(path, TableSchema(is_header)))


def iter_table_blocks(
    path: PathLike, schema: TableSchema, max_columns: int | None = None
) -> Iterator[TextTable]:
    """Yield a table in blocks of a few megabytes. See `read_table`."""
    layout, first_line = None, 1
    try:
        for text in _iter_text_blocks(path):
            if layout is None:
                if max_columns:
                    _check_column_count(path, text, max_columns)
                layout = _read_layout(path, text, schema)
            yield _parse_block(path, text, first_line, layout)
            first_line += text.count("\n")
    except csv.Error as error:
        raise SpeakerIdError(
            f"{path}: is not a text table, or has an unclosed quote (CSV parser: {error})"
        ) from error
    if layout is None:
        raise SpeakerIdError(f"{path}: is empty")


def concatenate_tables(blocks: Iterable[TextTable]) -> TextTable:
    """Join the blocks that `iter_table_blocks` yields."""
    tables = list(blocks)
    cells = pl.concat([table.cells for table in tables])
    line_numbers = np.concatenate([table.line_numbers for table in tables])
    return TextTable(tables[0].path, tables[0].header, cells, line_numbers)


def read_key_value_lines(path: PathLike) -> TextTable:
    """Read Kaldi's ``key rest-of-line`` format as columns 0 and 1. The value may be empty."""
    lines = pl.Series(read_text(path).split("\n")).str.strip_chars()
    is_row = (lines != "") & ~lines.str.contains(COMMENT_PATTERN)
    cells = lines.filter(is_row).str.extract_groups(r"^(\S+)\s*(.*)$").struct.unnest()
    return TextTable(path, [], cells, np.flatnonzero(is_row.to_numpy()) + 1)


def write_table(
    path: PathLike, rows: Iterable[Sequence[object]], header: Sequence[str] | None = None
) -> None:
    """Write a table that `read_table` reads. The extension selects the separator."""
    separator = get_separator(path)
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="\n") as file,
    ):
        for row in [header, *rows] if header else rows:
            file.write(separator.join(quote_cell(cell, separator) for cell in row) + "\n")


def get_separator(path: PathLike) -> str:
    """Return a comma for ``.csv``, a tab for ``.tsv``, and otherwise a space."""
    return {".csv": ",", ".tsv": "\t"}.get(Path(path).suffix.lower(), " ")


def quote_cell(cell: object, separator: str) -> str:
    """Quote `cell` if it contains a separator, and escape a spreadsheet formula prefix."""
    text = "" if cell is None else str(cell)
    if separator == " ":
        needs_quotes = re.search(r'[\s",;]|^#?$', text)
    else:
        if re.match(_FORMULA_PREFIX, text) and not is_number(text):
            text = "'" + text
        needs_quotes = re.search(r'[\t\r\n",;]|' + COMMENT_PATTERN, text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def check_name(name: str, column: str) -> None:
    """Raise `SpeakerIdError` if `name` would read back from a table as a different name."""
    if _UNREPRESENTABLE_NAME.search(name):
        raise SpeakerIdError(
            f"{column} {_format_excerpt(name)} cannot be written to a list; expected valid Unicode "
            "with no control characters and no leading or trailing whitespace"
        )


def _iter_text_blocks(path: PathLike) -> Iterator[str]:
    """Yield blocks of complete lines. The file is read once, so it may be a pipe."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            while text := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
                if "\0" in text:
                    raise UnicodeError
                ends_inside_quotes = text.count('"') % 2
                yield text + file.read() if ends_inside_quotes else text
    except UnicodeError:
        message = f"{path}: is not UTF-8 text; save it as UTF-8 text or 'CSV UTF-8'"
        raise SpeakerIdError(message, "unreadable") from None
    except OSError as error:
        raise make_read_error(path, error) from error


def _read_layout(path: PathLike, text: str, schema: TableSchema) -> TableLayout:
    """Detect and validate the layout of the first block, and warn about skipped title lines."""
    lines = text.split("\n", _LAYOUT_SAMPLE_LINES)[:_LAYOUT_SAMPLE_LINES]
    if not (layout := detect_layout(lines, schema)):
        raise SpeakerIdError(f"{path}: is empty")
    for name, count in Counter(name.lower() for name in layout.header).items():
        if count > 1:
            raise SpeakerIdError(f"{path}: more than one column is named {_format_excerpt(name)}")
    titles = [f"line {line} ({_format_excerpt(lines[line - 1])})" for line in layout.title_lines]
    if titles:
        warn(f"{path}: skipped as a title: {format_truncated_list(titles)}")
    return layout


def _parse_block(path: PathLike, text: str, first_line: int, layout: TableLayout) -> TextTable:
    """Parse a block of text that starts at line `first_line`, and check each row's cell count."""
    rows = _split_block(text, first_line, layout.separator)
    rows = rows.filter(pl.col("line") >= layout.first_data_line)
    width = layout.column_indices[-1] + 1
    columns = {
        str(index): pl.col("cells").list.get(index, null_on_oob=True) for index in range(width)
    }
    cells = rows.select(**columns).select(pl.all().fill_null("").str.strip_chars())
    if layout.separator != " " and "'" in text:
        cells = cells.select(pl.all().str.replace(f"^'({_FORMULA_PREFIX})", "$1"))
    table = TextTable(path, layout.header, cells[:, layout.column_indices], rows["line"].to_numpy())
    _check_cell_counts(table, rows["cells"], cells, layout)
    return table


def _check_cell_counts(
    table: TextTable, raw_rows: pl.Series, cells: pl.DataFrame, layout: TableLayout
) -> None:
    """Raise `SpeakerIdError` for the first row of `table` that has extra or missing cells.

    `raw_rows` has the list of cells of each row, and `cells` has them padded or cut to the width of
    `layout`.
    """
    width = cells.width
    is_malformed = np.zeros(len(table), bool)
    if (raw_rows.list.len() > width).any():
        extra_text = raw_rows.list.slice(width).list.join("").str.strip_chars()
        is_malformed |= (extra_text != "").to_numpy()
    # Empty cells are allowed only in a table with a header and a separator other than a space.
    if not layout.header or layout.separator == " ":
        for index, column in enumerate(cells):
            is_malformed |= (column == "").to_numpy() == (index in layout.column_indices)
    if is_malformed.any():
        row_index = int(np.argmax(is_malformed))
        row = raw_rows[row_index].to_list()
        raise table.make_error(
            row_index,
            f"expected {len(layout.column_indices)} cells, found {sum(map(bool, row))} in "
            f"{_format_excerpt(layout.separator.join(row))}; add the missing cells, or quote a "
            "cell that contains the separator",
        )


def _check_column_count(path: PathLike, text: str, max_columns: int) -> None:
    """Raise `SpeakerIdError` if the last line of `text` has more than `max_columns` cells."""
    last_line = text.rstrip().rpartition("\n")[2]  # The first lines may be titles.
    column_count = max(len(last_line.split()), last_line.count(",") + 1, last_line.count(";") + 1)
    if column_count > max_columns:
        raise SpeakerIdError(
            f"{path}: has too many columns ({column_count:,}); the limit is {max_columns:,} in "
            "a text file; save the data as .npy, with one observation in each row",
            "too-large",
        )


def _split_block(text: str, first_line: int, separator: str) -> pl.DataFrame:
    """Return the ``line`` and the list of ``cells`` of each row that is not blank or a comment."""
    if '"' in text:
        lines = text.removesuffix("\n").split("\n")
        # Append a sentinel row. After an unclosed quote, it is parsed as part of the quoted cell.
        *rows, (_, sentinel) = split_rows([*lines, "", "\0"], separator, first_line)
        if sentinel != ["\0"]:
            raise csv.Error
        columns = {"line": [line for line, _ in rows], "cells": [cells for _, cells in rows]}
        return pl.DataFrame(columns, schema={"line": pl.UInt32, "cells": pl.List(pl.String)})
    line_text = pl.col("text")
    frame = pl.read_lines(text.encode(), name="text").with_row_index("line", first_line)
    has_cells = line_text.str.contains(rf"[^\s{separator}]")
    frame = frame.filter(has_cells & ~line_text.str.contains(COMMENT_PATTERN))
    if separator == " ":
        line_text = line_text.str.strip_chars()
        if "\t" in text or "  " in text:
            line_text = line_text.str.replace_all("[ \t]+", " ")
    return frame.select("line", cells=line_text.str.split(separator))


def _format_excerpt(text: str) -> str:
    """Return the ``repr`` of `text`, truncated to 80 characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
