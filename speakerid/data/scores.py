"""Score lists: reading, writing, and joining scores to trials by name."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from speakerid.data.list_formats import ListColumns, NameColumn, read_list, write_list
from speakerid.data.trials import Trials
from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike, atomic_write, is_stream

ScoreKind = Literal["raw", "normalized", "llr", "unknown"]

SCORE_FORMATS = {
    "kaldi": ["model test score"],
    "wespeaker": ["model test score label", "model test score label number number number number"],
    "speechbrain": ["model test label score"],
    "voxceleb": ["score model test"],
    "nist": ["model test score"],
    "compute-eer": ["score label"],
    "bob": ["label score"],
}
_READABLE_FORMATS = SCORE_FORMATS | {
    "bob-bio": ["claimed real test score", "claimed model real test score"]
}


class _Sidecar(msgspec.Struct, omit_defaults=True):
    """The metadata in ``<scores>.kind.json``. It is valid only while the checksum matches."""

    kind: ScoreKind
    sha256: str
    model: str | None = None
    settings: dict[str, str] = {}


@dataclass(frozen=True, eq=False)
class Scores:
    """One score for each trial. A higher score is stronger evidence for the same speaker."""

    trials: Trials
    values: np.ndarray
    """float64, of shape (n_trials,). NaN marks a trial that could not be scored."""
    kind: ScoreKind = "unknown"
    failed: dict[str, str] = field(default_factory=dict)
    """The error message for each model or test utterance that caused a NaN."""
    model: str | None = None
    """A one-line description of the system that produced the scores."""
    source: str | None = None
    """The file that the scores were read from."""
    settings: dict[str, str] = field(default_factory=dict)
    """The settings of the scoring system. A report uses them to label the system."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values, np.float64))
        if self.values.shape != (len(self.trials),):
            raise SpeakerIdError(
                f"values has shape {self.values.shape}; expected ({len(self.trials)},), "
                "one score for each trial"
            )

    def __len__(self) -> int:
        return len(self.values)

    def select(self, which: np.ndarray) -> Scores:
        """Return the scores selected by a boolean mask or an index array."""
        return replace(self, trials=self.trials.select(which), values=self.values[which])

    def for_trials(self, trials: Trials) -> Scores:
        """Return the scores of `trials`, matched by name. A trial with no score gets NaN.

        Raises
        ------
        SpeakerIdError
            If these scores have no names, or their labels differ from those of `trials`.
        """
        scored_trials = self.trials
        if not scored_trials.named:
            raise SpeakerIdError(
                "the scores name no trials (no model and test columns), so they cannot be joined "
                "to a trial list"
            )
        score_indices = _match_trials(trials, scored_trials)
        has_score = score_indices >= 0
        if scored_trials.labels is not None:
            score_labels = scored_trials.labels[score_indices]
            if trials.labels is None:
                trials = replace(trials, labels=score_labels) if has_score.all() else trials
            else:
                _check_label_conflicts(trials, has_score & (score_labels != trials.labels))
        values = np.where(has_score, self.values[score_indices], np.nan)
        return replace(self, trials=trials, values=values)

    def check(self, source: PathLike, *, allow_nan: bool) -> None:
        """Raise `SpeakerIdError`, naming `source`, if a score is repeated or not finite."""
        is_invalid = np.isinf(self.values) if allow_nan else ~np.isfinite(self.values)
        problems = {"non-finite": np.flatnonzero(is_invalid), "repeated": self.trials.repeats()}
        for problem, indices in problems.items():
            if len(indices):
                noun = "scores" if len(indices) > 1 else "score"
                raise SpeakerIdError(
                    f"{source}: {len(indices):,} {problem} {noun}: {self.trials.describe(indices)}"
                )

    def write(self, path: PathLike, format: str = "kaldi") -> None:
        """Write the finite scores at full precision.

        Parameters
        ----------
        path
            The output file. Unless it is a stream, `kind`, `model` and `settings` are written to
            the sidecar file ``<path>.kind.json``.
        format
            A key of `SCORE_FORMATS`.
        """
        is_finite = np.isfinite(self.values)
        scores = self if is_finite.all() else self.select(is_finite)
        is_llr = self.kind == "llr"
        columns = ListColumns(**scores.trials.columns(), score=scores.values, is_llr=is_llr)
        write_list(path, SCORE_FORMATS, format, columns)
        if is_stream(path):
            return
        sidecar_path = _get_sidecar_path(path)
        if is_llr or self.model or self.settings:
            sidecar = _Sidecar(self.kind, _hash_values(scores.values), self.model, self.settings)
            with atomic_write(sidecar_path) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(sidecar))
        elif sidecar_path.is_file():
            sidecar_path.unlink()


def read_scores(path: PathLike, format: str | None = None) -> Scores:
    """Read a score list, and its ``.kind.json`` sidecar file if the checksum matches.

    Parameters
    ----------
    path
        A UTF-8 file.
    format
        A key of `SCORE_FORMATS`, or ``bob-bio``. Needed only if the rows match several formats.

    Raises
    ------
    SpeakerIdError
        If the file is unreadable, malformed or ambiguous, or a score is repeated or not finite.
    """
    columns = read_list(path, _READABLE_FORMATS, format)
    if columns.score is None:
        raise SpeakerIdError(f"{path}: has no score column; expected a column named score or LLR")
    empty_names = NameColumn(("",), np.zeros(len(columns.score), np.int32))
    trials = Trials.from_columns(
        columns.model or empty_names, columns.test or empty_names, columns.label
    )
    if columns.has_subject_labels and len(trials.repeats()):
        # bob.bio allows one subject's models or probes to share a name.
        trials = Trials.from_columns(empty_names, empty_names, columns.label)
    sidecar = _read_sidecar(path, columns.score)
    scores = Scores(
        trials,
        columns.score,
        kind="llr" if columns.is_llr or sidecar.kind == "llr" else "unknown",
        model=sidecar.model,
        source=os.fspath(path),
        settings=sidecar.settings,
    )
    scores.check(path, allow_nan=False)
    return scores


def _get_sidecar_path(path: PathLike) -> Path:
    """Return the path of the JSON metadata file that accompanies the score file `path`."""
    return Path(f"{Path(path).resolve()}.kind.json")


def _read_sidecar(path: PathLike, values: np.ndarray) -> _Sidecar:
    """Return the sidecar of `path`, or an empty one if it is missing, invalid or stale."""
    with suppress(OSError, ValueError):
        sidecar = msgspec.json.decode(_get_sidecar_path(path).read_bytes(), type=_Sidecar)
        if sidecar.sha256 == _hash_values(values):
            return sidecar
    return _Sidecar("unknown", "")


def _hash_values(values: np.ndarray) -> str:
    """Return a SHA-256 hex digest that ignores the order of `values` and the sign of zero."""
    return hashlib.sha256(np.sort(values + 0.0).astype("<f8", copy=False).data).hexdigest()


def _match_trials(trials: Trials, scored_trials: Trials) -> np.ndarray:
    """Return the index in `scored_trials` of each of `trials`, matched by name, or -1."""
    model_indices = _map_names(scored_trials.models, trials.models)[scored_trials.model_index]
    test_indices = _map_names(scored_trials.tests, trials.tests)[scored_trials.test_index]
    score_keys = model_indices.astype(np.int64) * len(trials.tests) + test_indices
    score_keys[(model_indices < 0) | (test_indices < 0)] = -1
    return _find_keys(trials.pairs(), score_keys)


def _check_label_conflicts(trials: Trials, has_conflict: np.ndarray) -> None:
    """Raise `SpeakerIdError` if the (n_trials,) mask `has_conflict` selects any of `trials`."""
    conflict_indices = np.flatnonzero(has_conflict)
    if len(conflict_indices):
        raise SpeakerIdError(
            f"the scores and the trial list disagree on labels ({len(conflict_indices):,} "
            f"of {len(trials):,} trials): {trials.describe(conflict_indices)}"
        )


def _map_names(names: tuple[str, ...], reference_names: tuple[str, ...]) -> np.ndarray:
    """Return each name's index in `reference_names`, or -1. Backslashes match slashes."""
    index_by_name = {name.replace("\\", "/"): index for index, name in enumerate(reference_names)}
    index_by_name |= {name: index for index, name in enumerate(reference_names)}
    indices = [
        index_by_name.get(name, index_by_name.get(name.replace("\\", "/"), -1)) for name in names
    ]
    return np.array(indices, np.int32)


def _find_keys(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the int32 index in `keys` of each of `queries`, or -1."""
    if np.array_equal(queries, keys):
        return np.arange(len(queries), dtype=np.int32)
    # Sorting the queries too makes the binary search's memory access sequential.
    query_order = np.argsort(queries).astype(np.int32)
    key_order = np.argsort(keys).astype(np.int32)
    queries, keys = queries[query_order], keys[key_order]
    positions = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
    indices = np.empty(len(queries), np.int32)
    indices[query_order] = np.where(keys[positions] == queries, key_order[positions], -1)
    return indices
