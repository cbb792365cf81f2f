"""Reading a matrix of observations from a text table or a ``.npy`` file."""

import re
from pathlib import Path

import numpy as np

from speakerid.data.table_layout import Row, TableSchema, is_number
from speakerid.data.tables import TextTable, concatenate_tables, iter_table_blocks
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.files import PathLike, make_read_error

_MAX_COLUMNS = 4_000  # A longer line can exceed the csv module's field size limit.
_TYPE_SAMPLE_ROWS = 1000
_MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "null", "none", "-", "?"}


def read_numbers(path: PathLike) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Read a text table or a ``.npy`` file of numbers. Text columns are skipped with a warning.

    Returns
    -------
    values : ndarray of shape (n_rows, n_columns)
        Finite float64 values. A float64 ``.npy`` file is memory-mapped.
    column_names : tuple of str or None
        None if the file has no header.

    Raises
    ------
    SpeakerIdError
        If a value is missing, not finite, or has an ambiguous comma.
    """
    if Path(path).suffix.lower() == ".npy":
        return _read_npy(path), None
    schema = TableSchema(_is_header_row, _is_data_row)
    table = concatenate_tables(iter_table_blocks(path, schema, _MAX_COLUMNS))
    _check_ambiguous_commas(table)
    names = table.header or [f"column {index + 1}" for index in range(table.cells.width)]
    numeric_indices = [
        index
        for index in range(len(names))
        if any(map(is_number, table.get_series(index).head(_TYPE_SAMPLE_ROWS)))
    ]
    if not numeric_indices:
        raise SpeakerIdError(f"{path}: has no column of numbers; expected at least one")
    if text_columns := [name for index, name in enumerate(names) if index not in numeric_indices]:
        warn(f"{path}: skipped non-numeric columns: {format_truncated_list(text_columns)}")
    values = np.column_stack([table.parse_numbers(index) for index in numeric_indices])
    for index, column in zip(numeric_indices, values.T, strict=True):
        reason = "is not finite; remove the row"
        table.reject_cells(~np.isfinite(column), table.get_series(index), reason)
    return values, tuple(names[index] for index in numeric_indices) if table.header else None


def _is_data_row(row: Row) -> bool:
    """Return whether most cells of `row` are numbers, and no cell contains several numbers."""
    if len(row) == 1 and "," in row[0] and "." in row[0]:
        return False  # With no header, "3.600,79" is two numbers.
    text_cells = [cell for cell in row if not is_number(cell)]
    has_unsplit_numbers = re.search(r"\d[\s,;]+-?\d", "|".join(text_cells))
    return 2 * len(text_cells) < len(row) and not has_unsplit_numbers


def _is_header_row(row: Row, next_row: Row) -> bool:
    """Return whether `row` has only names, and `next_row` has equal width and a number."""
    first_words = [re.split(r"[\s,;]", cell)[0].lower() for cell in row]
    if any(is_number(word) or word in _MISSING_VALUE_MARKERS for word in first_words):
        return False
    return len(row) == len(next_row) and any(map(is_number, next_row))


def _check_ambiguous_commas(table: TextTable) -> None:
    """Reject commas that could be either a decimal mark, or a thousands or column separator."""
    for cells in table.cells:
        comma_cells = cells.filter(cells.str.contains(",", literal=True))
        if len(comma_cells) and comma_cells.str.contains(r"^-?[1-9]\d{0,2},\d{3}$").all():
            reason = "may have a decimal or a thousands comma; use a decimal point, or no comma"
            table.reject_cells(cells == comma_cells[0], cells, reason)
        # An integer has no leading zero, so "3,05" is one number.
        are_pairs = table.cells.width == 1 and cells.str.contains(r"^-?\d+,(0|[1-9]\d*)$").all()
        if are_pairs and (not table.header or " " in table.header[0]):
            reason = "may be one number or two; add a header that names the columns: x or x,y"
            table.reject_cells(cells != "", cells, reason)


def _read_npy(path: PathLike) -> np.ndarray:
    """Read a ``.npy`` file as a finite float64 matrix of shape (n_rows, n_columns)."""
    try:
        values = np.lib.format.open_memmap(Path(path), mode="r")
    except OSError as error:
        raise make_read_error(path, error) from error
    except Exception as error:  # NumPy's header parser raises many exception types.
        raise SpeakerIdError(f"{path}: is not a valid .npy file of numbers") from error
    if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or values.size == 0:
        raise SpeakerIdError(
            f"{path}: has dtype {values.dtype} and shape {values.shape}; expected a non-empty "
            "1-D or 2-D array of real numbers"
        )
    if not np.isfinite([values.min(), values.max()]).all():
        raise SpeakerIdError(f"{path}: contains NaN or infinity; expected only finite values")
    return values.reshape(len(values), -1).astype(np.float64, copy=False)
