"""Trial lists: pairs of a speaker model and a test utterance, with target labels."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from speakerid.data.list_formats import (
    LABELS,
    ListColumns,
    NameColumn,
    encode_names,
    read_list,
    write_list,
)
from speakerid.errors import SpeakerIdError, format_truncated_list, warn
from speakerid.files import PathLike

TRIAL_FORMATS = {
    "kaldi": ["model test label", "model test"],
    "voxceleb": ["label model test"],
    "nist": ["model test label", "model test"],
}


@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """A trial list. Trial ``i`` pairs ``models[model_index[i]]`` with ``tests[test_index[i]]``."""

    models: tuple[str, ...]
    """The distinct model names."""
    tests: tuple[str, ...]
    """The distinct test utterance names."""
    model_index: np.ndarray
    """int32, of shape (n_trials,)."""
    test_index: np.ndarray
    """int32, of shape (n_trials,)."""
    labels: np.ndarray | None = None
    """True for a target trial, of shape (n_trials,). None for an unlabelled list."""
    source: str | None = None
    """The file that the trials were read from."""

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[Any]]) -> Trials:
        """Create trials from ``(model, test)`` or ``(model, test, label)`` rows.

        A label is a bool, or a word such as ``target``. Duplicates are removed with a warning.

        Raises
        ------
        SpeakerIdError
            If the rows differ in length, a label is invalid, or a trial has both labels.
        """
        rows = list(rows)
        row_lengths = {len(row) for row in rows}
        if row_lengths not in ({2}, {3}):
            raise SpeakerIdError(
                f"rows have lengths {sorted(row_lengths)}; expected all (model, test) or all "
                "(model, test, label)"
            )
        model_names, test_names, *label_columns = zip(*rows, strict=True)
        labels = _parse_labels(label_columns[0]) if label_columns else None
        models = encode_names([str(name) for name in model_names])
        tests = encode_names([str(name) for name in test_names])
        return _remove_duplicates(cls.from_columns(models, tests, labels), "trials")

    @classmethod
    def from_columns(cls, model: NameColumn, test: NameColumn, labels: np.ndarray | None) -> Trials:
        """Create trials from dictionary-encoded name columns."""
        return cls(model.names, test.names, model.indices, test.indices, labels)

    def __len__(self) -> int:
        return len(self.model_index)

    def __repr__(self) -> str:
        return f"<{len(self):,} trials of {len(self.models):,} models, {len(self.tests):,} tests>"

    @property
    def named(self) -> bool:
        """False for the trials of a score file that has only scores and labels."""
        # Such a file has no names, so its trials share one model whose name is empty.
        return self.models != ("",)

    def select(self, which: np.ndarray) -> Trials:
        """Return the trials selected by a boolean mask or an index array, without unused names."""
        return Trials.from_columns(
            _remove_unused_names(self.models, self.model_index[which]),
            _remove_unused_names(self.tests, self.test_index[which]),
            None if self.labels is None else self.labels[which],
        )

    def in_name_order(self) -> tuple[Trials, np.ndarray]:
        """Return the trials sorted by model and test name, and the original index of each."""
        models = _sort_names(self.models, self.model_index)
        tests = _sort_names(self.tests, self.test_index)
        reindexed = Trials.from_columns(models, tests, self.labels)
        order = np.argsort(reindexed.pairs())
        return reindexed.select(order), order

    def pairs(self) -> np.ndarray:
        """Return an int64 key for each trial, which is unique to its model and test."""
        return self.model_index.astype(np.int64) * len(self.tests) + self.test_index

    def repeats(self) -> np.ndarray:
        """Return the indices of the trials that duplicate an earlier trial."""
        if not self.named or np.diff(np.sort(self.pairs())).all():
            return np.array([], int)
        is_duplicate = np.ones(len(self), bool)
        is_duplicate[np.unique(self.pairs(), return_index=True)[1]] = False
        return np.flatnonzero(is_duplicate)

    def names(self, position: int) -> tuple[str, str]:
        """Return the model name and the test name of the trial at index `position`."""
        return self.models[self.model_index[position]], self.tests[self.test_index[position]]

    def describe(self, positions: np.ndarray) -> str:
        """Format the first five trials at the indices `positions`, for a message."""
        names = [
            " ".join(self.names(index)) if self.named else f"row {index + 1}"
            for index in positions[:5]
        ]
        return format_truncated_list(names, len(positions))

    def columns(self) -> dict[str, Any]:
        """Return the ``label`` column and, if `named`, the ``model`` and ``test`` columns."""
        if not self.named:
            return {"label": self.labels}
        return {
            "model": NameColumn(self.models, self.model_index),
            "test": NameColumn(self.tests, self.test_index),
            "label": self.labels,
        }

    def write(self, path: PathLike, format: str = "kaldi") -> None:
        """Write the list in the ``kaldi``, ``voxceleb`` or ``nist`` format."""
        write_list(path, TRIAL_FORMATS, format, ListColumns(**self.columns()))


def read_trials(path: PathLike, format: str | None = None) -> Trials:
    """Read a trial list. Duplicate trials are removed with a warning.

    Parameters
    ----------
    path
        A UTF-8 file.
    format
        ``kaldi``, ``voxceleb`` or ``nist``. Needed only if the rows match several formats.

    Raises
    ------
    SpeakerIdError
        If the file is unreadable, malformed or ambiguous.
    """
    columns = read_list(path, TRIAL_FORMATS, format)
    if columns.model is None or columns.test is None:
        raise SpeakerIdError(f"{path}: is not a trial list: it has no model and test columns")
    trials = Trials.from_columns(columns.model, columns.test, columns.label)
    return replace(_remove_duplicates(trials, path), source=os.fspath(path))


def _parse_labels(values: Sequence[object]) -> np.ndarray:
    """Convert label `values` to a boolean array that is true for target trials."""
    words = [str(value).lower() for value in values]
    if invalid_words := sorted(set(words) - LABELS.keys()):
        raise SpeakerIdError(
            f"invalid labels: {format_truncated_list(invalid_words)}; expected target or nontarget"
        )
    return np.array([LABELS[word] for word in words])


def _remove_duplicates(trials: Trials, source: PathLike) -> Trials:
    """Drop repeated trials with a warning. Raise `SpeakerIdError` if their labels conflict."""
    duplicate_indices = trials.repeats()
    if not len(duplicate_indices):
        return trials
    if trials.labels is not None:
        keys = trials.pairs()
        conflict_indices = np.flatnonzero(trials.labels & np.isin(keys, keys[~trials.labels]))
        if len(conflict_indices):
            raise SpeakerIdError(
                f"{source}: trials are labelled both target and nontarget: "
                f"{trials.describe(conflict_indices)}"
            )
    warn(
        f"{source}: removed duplicate trials ({len(duplicate_indices):,}): "
        f"{trials.describe(duplicate_indices)}"
    )
    return trials.select(np.delete(np.arange(len(trials)), duplicate_indices))


def _sort_names(names: tuple[str, ...], indices: np.ndarray) -> NameColumn:
    """Sort `names`, and remap `indices` to the sorted order."""
    order = sorted(range(len(names)), key=names.__getitem__)
    new_indices = np.argsort(order).astype(np.int32)
    return NameColumn(tuple(names[index] for index in order), new_indices[indices])


def _remove_unused_names(names: tuple[str, ...], indices: np.ndarray) -> NameColumn:
    """Remove the `names` that `indices` does not reference, and remap `indices`."""
    is_used = np.zeros(len(names), bool)
    is_used[indices] = True
    new_indices = np.cumsum(is_used, dtype=np.int32) - 1
    used_names = tuple(names[index] for index in np.flatnonzero(is_used))
    return NameColumn(used_names, new_indices[indices])
