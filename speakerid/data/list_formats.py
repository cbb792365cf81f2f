"""Reading and writing the column formats of trial lists and score lists.

A format is a list of column orders, such as ``model test score``. A header names the columns of a
file. With no header, the file has the column order that the most rows match; a tie is an error.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from speakerid.data.catalog import CallSide, normalize_unicode
from speakerid.data.table_layout import Row, TableSchema, is_number
from speakerid.data.tables import (
    TextTable,
    check_name,
    get_separator,
    iter_table_blocks,
    quote_cell,
)
from speakerid.errors import Remedy, SpeakerIdError
from speakerid.files import PathLike, atomic_write

type Formats = Mapping[str, Sequence[str]]
"""The column orders of each format, by format name."""

LABELS = {
    **dict.fromkeys(["target", "tgt", "tar", "true", "yes", "same", "genuine"], True),
    **dict.fromkeys(["nontarget", "non-target", "non", "imp", "impostor", "imposter"], False),
    **dict.fromkeys(["false", "no", "different", "0", "0.0", "-1", "-1.0"], False),
    **dict.fromkeys(["1", "+1", "1.0"], True),
}
# The header names of each field, in order of preference.
_HEADER_NAMES = {
    "model": "modelid model enrollid enroll enrol enrollment enrolment speakerid speaker file1",
    "test": "segmentid segment testid test probe utterance utt file2",
    "label": "targettype label key istarget target",
    "score": "llr score",
    "side": "side",
}
# bob.bio has no label column, but the claimed and the real identity of the test utterance.
_BOB_HEADER_NAMES = {
    "claimed": "biorefsubjectid",
    "real": "probesubjectid",
    "model": "bioreftemplateid biorefreferenceid",
    "test": "probekey key probetemplateid probereferenceid",
    "score": "score",
}
_NAME_FIELDS = {"model": "claimed", "test": "real"}  # Each name field and its bob.bio fallback.
_NIST_HEADER = {"model": "modelid", "test": "segmentid", "label": "targettype"}
_OUTPUT_LABELS = {"voxceleb": ("0", "1"), "speechbrain": ("0", "1"), "bob": ("-1", "1")}
_SIDE_DELIMITER = "\0"  # Joins a segment and its side during reading. No cell contains it.
_FORMAT_SAMPLE_ROWS = 500


class NameColumn(NamedTuple):
    """A dictionary-encoded column: row ``i`` is ``names[indices[i]]``."""

    names: tuple[str, ...]
    indices: np.ndarray


@dataclass(frozen=True)
class ListColumns:
    """The columns of a trial or score list. A column that the list lacks is None."""

    model: NameColumn | None = None
    test: NameColumn | None = None
    label: np.ndarray | None = None
    score: np.ndarray | None = None
    is_llr: bool = False
    """Whether the score column is named ``LLR`` in the header."""
    has_subject_labels: bool = False
    """Whether the labels were derived from bob.bio's subject columns."""


def read_list(path: PathLike, formats: Formats, format: str | None) -> ListColumns:
    """Read a list in `format`, or in whichever of `formats` its header or rows match.

    Raises
    ------
    SpeakerIdError
        If a row is invalid, or with code ``ambiguous`` if two formats match equally well.
    """
    check_format(formats, format)
    orders = [order.split() for format_orders in formats.values() for order in format_orders]
    reads_scores = any("score" in order for order in orders)

    def is_data_row(row: Row) -> bool:
        # The order "model test" is excluded, because any two-word title line would match it.
        return any(_matches_order(order, row) for order in orders if order != ["model", "test"])

    # Names are encoded block by block, so the whole text is never in memory.
    name_type = pl.Categorical(pl.Categories.random())
    blocks: dict[str, list[Any]] = defaultdict(list)
    field_indices = None
    for table in filter(len, iter_table_blocks(path, TableSchema(_is_header, is_data_row))):
        if field_indices is None:
            field_indices = _parse_header(table.header) or _select_order(table, formats, format)
        for field, cells in _parse_columns(table, field_indices, reads_scores):
            blocks[field].append(cells.cast(name_type) if field in _NAME_FIELDS else cells)
    if field_indices is None:
        raise SpeakerIdError(f"{path}: has a header and no rows; expected at least one trial")
    columns: dict[str, Any] = {}
    for field, field_blocks in blocks.items():
        if field in _NAME_FIELDS:
            columns[field] = _decode_names(path, pl.concat(field_blocks))
        else:
            columns[field] = np.concatenate(field_blocks)
    return ListColumns(
        **columns,
        is_llr="llr" in map(_normalize_header_name, table.header),
        has_subject_labels="real" in field_indices,
    )


def write_list(path: PathLike, formats: Formats, format: str, columns: ListColumns) -> None:
    """Write `columns` in the first column order of `format` whose columns are all present.

    Raises
    ------
    SpeakerIdError
        If `format` needs a missing column, a name cannot be represented, or writing fails.
    """
    check_format(formats, format)
    fields = {field: value for field, value in vars(columns).items() if value is not None}
    orders = [order.split() for order in formats[format]]
    order = next((order for order in orders if fields.keys() >= set(order)), None)
    if order is None:
        raise SpeakerIdError(
            f"{path}: format={format!r} requires the columns: {formats[format][-1]}"
        )
    separator = "\t" if format == "nist" else get_separator(path)
    has_header = separator != " "
    header = {"score": "LLR" if columns.is_llr else "score"}
    if format == "nist":
        header |= _NIST_HEADER
    if "label" in order:
        label_names = _OUTPUT_LABELS.get(format, ("nontarget", "target"))
        fields["label"] = NameColumn(label_names, fields["label"])
    if has_header and "test" in order and (side_fields := _split_call_sides(fields["test"])):
        fields |= side_fields
        order.insert(order.index("test") + 1, "side")
    series_by_name = {
        header.get(field, field): _format_column(field, fields[field], separator) for field in order
    }
    frame = pl.DataFrame(series_by_name)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        frame.write_csv(file, include_header=has_header, separator=separator, quote_style="never")


def check_format(formats: Formats, format: str | None) -> None:
    """Raise `SpeakerIdError` unless `format` is None or a key of `formats`."""
    if format is not None and format not in formats:
        raise SpeakerIdError(f"unknown format {format!r}; choose from {', '.join(formats)}")


def encode_names(names: Sequence[str]) -> NameColumn:
    """Dictionary-encode `names` after NFC normalization, in order of first appearance."""
    codes: dict[str, int] = {}
    indices = [codes.setdefault(normalize_unicode(name), len(codes)) for name in names]
    return NameColumn(tuple(codes), np.array(indices, np.int32))


def _format_column(field: str, column: Any, separator: str) -> pl.Series:
    """Return the output cells of `column`: a score array, or a `NameColumn` to be quoted."""
    if field == "score":
        return pl.Series(column)
    names, indices = column
    for name in names:
        check_name(name, field)
    cells = [quote_cell(name, separator) for name in names]
    cell_type = pl.Enum(list(dict.fromkeys(cells)))
    return pl.Series(cells, dtype=cell_type)[indices.astype(np.uint32)]


def _normalize_header_name(name: str) -> str:
    """Convert `name` to lower case, and remove all non-alphanumeric characters."""
    return re.sub(r"[\W_]", "", name.lower())


def _parse_header(header: Row) -> dict[str, int]:
    """Return the column index of each field that `header` names."""
    names = [_normalize_header_name(name) for name in header]
    is_bob = _BOB_HEADER_NAMES["claimed"] in names and _BOB_HEADER_NAMES["real"] in names
    field_indices = {}
    for field, aliases in (_BOB_HEADER_NAMES if is_bob else _HEADER_NAMES).items():
        if present_aliases := [alias for alias in aliases.split() if alias in names]:
            field_indices[field] = names.index(present_aliases[0])
    return field_indices


def _is_header(row: Row, next_row: Row) -> bool:
    """Return whether `row` names the required columns of a trial or score list."""
    fields = _parse_header(row).keys()
    has_names = fields >= {"model", "test"} or fields >= {"claimed", "real"}
    has_only_scores = fields == {"score", "label"} and len(row) == 2
    return (has_names or has_only_scores) and not any(map(is_number, row))


def _matches_order(order: Sequence[str], row: Sequence[str], strict: bool = False) -> bool:
    """Return whether each cell of `row` has the type of its field in `order`.

    With `strict=True`, a name field rejects labels and numbers, except for unsigned integers.
    """

    def matches_field(field: str, cell: str) -> bool:
        """Return whether `cell` is a valid value for the column type `field`."""
        is_label = cell.lower() in LABELS
        if field == "label":
            return is_label
        if field in ("score", "number"):
            return is_number(cell)
        if field == "test" and "real" in order and is_label:
            return False  # A SpeechBrain row, which has as many cells as a bob.bio row.
        return not strict or cell.isdigit() or not (is_label or is_number(cell))

    return len(order) == len(row) and all(map(matches_field, order, row, strict=True))


def _select_order(table: TextTable, formats: Formats, format: str | None) -> dict[str, int]:
    """Return the column index of each field, from the column order that the most rows match."""
    rows = table.cells.gather_every(1 + len(table) // _FORMAT_SAMPLE_ROWS).rows()
    format_names = [format] if format else [name for name in formats if name != "nist"]
    format_by_order = {order: name for name in format_names for order in formats[name]}
    match_counts = {
        order: [
            sum(_matches_order(order.split(), row, strict) for row in rows)
            for strict in (True, False)
        ]
        for order in format_by_order
        if len(order.split()) == table.cells.width
    }
    best_counts = max(match_counts.values(), default=[])
    best_orders = [order for order, counts in match_counts.items() if counts == best_counts]
    if len(best_orders) == 1:
        return {field: index for index, field in enumerate(best_orders[0].split())}
    first_row = " ".join(rows[0])[:80]
    if not any(best_counts):
        expected = " or ".join(map(repr, format_by_order))
        raise table.make_error(0, f"expected {expected}, found {first_row!r}")
    candidates = " or ".join(f"'{order}' ({format_by_order[order]})" for order in best_orders)
    raise SpeakerIdError(
        f"{table.format_location(0)}: {first_row!r} could be {candidates}",
        "ambiguous",
        remedy=Remedy("format", "to select the format"),
    )


def _parse_columns(
    table: TextTable, field_indices: dict[str, int], reads_scores: bool
) -> Iterator[tuple[str, Any]]:
    """Yield each field of a block of rows, with its validated values."""
    for field, fallback_field in _NAME_FIELDS.items():
        if (
            column_index := field_indices.get(field, field_indices.get(fallback_field))
        ) is not None:
            names = _parse_names(table, column_index)
            if field == "test" and "side" in field_indices:
                sides = table.get_series(field_indices["side"]).str.to_lowercase().replace("", "a")
                names += _SIDE_DELIMITER + sides
            yield field, names
    if "real" in field_indices:
        yield "label", _compare_subjects(table, field_indices["claimed"], field_indices["real"])
    if "label" in field_indices:
        yield "label", _parse_labels(table, field_indices["label"])
    if "score" in field_indices and reads_scores:
        yield "score", table.parse_numbers(field_indices["score"])


def _parse_labels(table: TextTable, column_index: int) -> np.ndarray:
    """Return an (n_rows,) mask of target trials. Raise `SpeakerIdError` on an unknown label."""
    cells = table.get_series(column_index)
    values = cells.unique().to_list()
    if invalid_values := [value for value in values if value.lower() not in LABELS]:
        reason = "is not a label; expected target or nontarget"
        table.reject_cells(cells.is_in(invalid_values), cells, reason)
    return cells.is_in([value for value in values if LABELS[value.lower()]]).to_numpy()


def _compare_subjects(table: TextTable, claimed_index: int, real_index: int) -> np.ndarray:
    """Return True for each row whose claimed and real subjects are equal."""
    claimed = _parse_names(table, claimed_index).str.normalize("NFKC")
    real = _parse_names(table, real_index).str.normalize("NFKC")
    differs_in_case = (claimed != real) & (claimed.str.to_lowercase() == real.str.to_lowercase())
    reason = "differs only in case from the other subject id; use the same spelling for both"
    table.reject_cells(differs_in_case, claimed, reason)
    return (claimed == real).to_numpy()


def _parse_names(table: TextTable, column_index: int) -> pl.Series:
    """Return the names in column `column_index`. Raise `SpeakerIdError` on an empty cell."""
    names = table.get_series(column_index)
    table.reject_cells(names == "", names, "is not a name; expected a non-empty cell")
    return names


def _decode_names(path: PathLike, categories: pl.Series) -> NameColumn:
    """Convert a categorical series to a `NameColumn`, with `CallSide` names if it has sides."""
    distinct_categories = categories.unique(maintain_order=True)
    names, distinct_indices = encode_names(distinct_categories.to_list())
    if _SIDE_DELIMITER in names[0]:
        names = tuple(CallSide(*name.split(_SIDE_DELIMITER)) for name in names)
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            message = (
                f"{path}: {name} names both a segment and one side of another segment; "
                f"rename segment {name}"
            )
            raise SpeakerIdError(message, "ambiguous")
    codes = distinct_categories.to_physical().to_numpy()
    index_by_code = np.zeros(codes.max() + 1, np.int32)
    index_by_code[codes] = distinct_indices
    return NameColumn(names, index_by_code[categories.to_physical().to_numpy()])


def _split_call_sides(tests: NameColumn) -> dict[str, NameColumn]:
    """Return the ``test`` and ``side`` columns if every test name is a `CallSide`."""
    call_sides = [name for name in tests.names if isinstance(name, CallSide)]
    if not call_sides or len(call_sides) < len(tests.names):
        return {}
    return {
        "test": NameColumn(tuple(name.segment for name in call_sides), tests.indices),
        "side": NameColumn(tuple(name.side for name in call_sides), tests.indices),
    }
