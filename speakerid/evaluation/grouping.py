"""Grouping trials by speaker, for the bootstrap, and by manifest column, for breakdowns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from speakerid.data.catalog import SEX_COLUMNS, parse_sex
from speakerid.data.trials import Trials
from speakerid.errors import Remedy, SpeakerIdError, format_truncated_list, warn
lazy from speakerid.data.recordings import Catalog, Data, read_recordings

type Metadata = Sequence[dict[str, str]]
"""The manifest columns and their values, for each model or each test recording."""

MIXED = "(mixed)"
_IDENTIFIER_COLUMNS = {"id", "path", "speaker", "model", "session", "start", "end"}
_MAX_DEFAULT_GROUPS = 6  # Columns with more values are broken down only on request.
_MAX_GROUPS = 2000
_UNNAMED_TRIAL_GROUPS = 2000


@dataclass(frozen=True, eq=False)
class TrialSpeakers:
    """The speakers of the model and of the test recording in each trial.

    Attributes
    ----------
    names
        Each speaker's name in the manifests, or else the name of their first model. Empty for an
        unlabelled test recording that has no target trial.
    model_speaker, test_speaker : ndarray of shape (n_trials,)
        Indices into `names`.
    is_exact
        Whether the manifests name every speaker. If not, one speaker may have several indices.
    """

    names: list[str]
    model_speaker: np.ndarray
    test_speaker: np.ndarray
    is_exact: bool = False

    def select(self, mask: np.ndarray) -> TrialSpeakers:
        """Keep the trials that the boolean `mask` selects."""
        return replace(
            self, model_speaker=self.model_speaker[mask], test_speaker=self.test_speaker[mask]
        )


@dataclass(frozen=True, eq=False)
class Partition:
    """A division of the trials by the values of one manifest column.

    Attributes
    ----------
    value_index : ndarray of shape (n_trials,)
        Indices into `values`; -1 for a trial that is in no group.
    """

    values: list[str]
    value_index: np.ndarray


def read_metadata(names: Sequence[str], data: Data | None) -> Metadata:
    """Look up the manifest columns of each model or test in `names`.

    A column is `MIXED` if the recordings of one model have different values in it.
    """
    if data is None:
        return [{}] * len(names)
    # No audio is read, so the commands of a wav.scp are never run.
    catalog = Catalog(read_recordings(data, allow_commands=True))
    metadata = []
    for name in names:
        merged_row: dict[str, str] = {}
        for recording in catalog.find(name):
            row = {**recording.columns, "speaker": recording.speaker, "session": recording.session}
            for column, value in row.items():
                normalize = parse_sex if column in SEX_COLUMNS else str
                if not (value and normalize(value)):
                    continue
                if normalize(merged_row.setdefault(column, value)) != normalize(value):
                    merged_row[column] = MIXED
        metadata.append(merged_row)
    return metadata


def infer_speakers(
    trials: Trials, model_metadata: Metadata, test_metadata: Metadata
) -> TrialSpeakers:
    """Find the speakers as connected components of a graph over models and tests.

    Two nodes are joined by a target trial, an equal name or an equal ``speaker`` column.
    """
    if not trials.named:
        # These trials are treated as independent, so any random grouping is valid.
        permutation = np.random.default_rng(0).permutation(len(trials)).astype(np.int32)
        groups = permutation % _UNNAMED_TRIAL_GROUPS
        return TrialSpeakers([], groups, groups)

    node_names = [*trials.models, *trials.tests]
    model_count = len(trials.models)
    target_edges = np.stack(
        [trials.model_index[trials.labels], trials.test_index[trials.labels] + model_count]
    )
    # Equal names denote the same file, except numeric IDs: model 7 may be unrelated to test 7.
    name_edges = _connect_equal_values(["" if name.isdigit() else name for name in node_names])
    edges = np.hstack([target_edges, name_edges])

    def get_trial_speakers(node_speaker: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map (n_nodes,) speaker indices to each trial's model speaker and test speaker."""
        return node_speaker[trials.model_index], node_speaker[model_count:][trials.test_index]

    def count_same_speaker_trials(node_speaker: np.ndarray) -> int:
        """Count the trials whose model and test have the same index in `node_speaker`."""
        return int(np.equal(*get_trial_speakers(node_speaker)).sum())

    node_speaker = _label_components(edges, len(node_names))
    node_metadata = [*model_metadata, *test_metadata]
    manifest_speakers = [row.get("speaker", "").replace(MIXED, "") for row in node_metadata]
    if any(manifest_speakers):
        all_edges = np.hstack([edges, _connect_equal_values(manifest_speakers)])
        merged_node_speaker = _label_components(all_edges, len(node_names))
        if count_same_speaker_trials(merged_node_speaker) > count_same_speaker_trials(node_speaker):
            warn(
                "the recordings' speaker labels are ignored, because they assign the same speaker "
                "to the model and the test recording of a nontarget trial"
            )
            manifest_speakers = [""] * len(node_metadata)
        else:
            node_speaker = merged_node_speaker

    names = [""] * (node_speaker.max() + 1)
    for candidate_names in manifest_speakers, trials.models:
        for speaker, name in zip(node_speaker.tolist(), candidate_names, strict=False):
            names[speaker] = names[speaker] or name
    return TrialSpeakers(names, *get_trial_speakers(node_speaker), all(manifest_speakers))


def partition_trials(
    trials: Trials,
    speakers: TrialSpeakers,
    model_metadata: Metadata,
    test_metadata: Metadata,
    columns: Sequence[str] | None,
) -> dict[str, Partition]:
    """Partition the trials by each of `columns`, or by every column with few values if None.

    A column whose value differs between a trial's model and test recording yields two partitions,
    one per role. A sex column yields one partition of the same-sex trials only, because cross-sex
    nontarget trials would lower the error rates.

    Raises
    ------
    SpeakerIdError
        If no recording has a requested column, or it has too many values.
    """
    metadata = [*model_metadata, *test_metadata]
    available_columns = list(dict.fromkeys(column for row in metadata for column in row))
    is_requested = columns is not None
    if columns is None:
        columns = [column for column in available_columns if column not in _IDENTIFIER_COLUMNS]

    partitions: dict[str, Partition] = {}
    for column in map(str.lower, columns):
        _check_column(column, available_columns)
        if column in SEX_COLUMNS:
            column_partitions = {column: _partition_by_sex(trials, speakers, metadata, column)}
        else:
            column_partitions = _partition_by_column(trials, model_metadata, test_metadata, column)
        for title, partition in column_partitions.items():
            group_count = len(partition.values)
            if is_requested and group_count > _MAX_GROUPS:
                raise SpeakerIdError(
                    f"column {column!r} has {group_count:,} values; "
                    f"expected at most {_MAX_GROUPS:,} for a breakdown"
                )
            if is_requested or 1 < group_count <= _MAX_DEFAULT_GROUPS:
                partitions[title] = partition
    return partitions


def _check_column(column: str, available_columns: list[str]) -> None:
    """Raise `SpeakerIdError` unless `column` is one of `available_columns`."""
    if column in available_columns:
        return
    cause = f"no recording has a column {column!r}"
    if not available_columns:
        raise SpeakerIdError(cause, remedy=Remedy("test", "to name a manifest with that column"))
    choices = format_truncated_list(available_columns, max_count=20)
    raise SpeakerIdError(f"{cause}; expected one of {choices}")


def _partition_by_column(
    trials: Trials, model_metadata: Metadata, test_metadata: Metadata, column: str
) -> dict[str, Partition]:
    """Partition the trials by `column` of the model and of the test; merge equal partitions."""
    partitions = {}
    for role, metadata, row_index in (
        ("model", model_metadata, trials.model_index),
        ("test", test_metadata, trials.test_index),
    ):
        if any(column in row for row in metadata):
            column_values = [row.get(column, "(empty)") for row in metadata]
            values, codes = np.unique(column_values, return_inverse=True)
            codes = codes.astype(np.min_scalar_type(len(values)))
            partitions[f"{column} ({role})"] = Partition(values.tolist(), codes[row_index])
    if len(partitions) == 2:
        by_model, by_test = partitions.values()
        has_same_groups = np.array_equal(by_model.value_index, by_test.value_index)
        if has_same_groups and by_model.values == by_test.values:
            return {column: by_test}
    return partitions


def _partition_by_sex(
    trials: Trials, speakers: TrialSpeakers, rows: Metadata, column: str
) -> Partition:
    """Partition the same-sex trials by `column`. `rows` has the model, then the test metadata."""
    sex_labels = [row.get(column, MIXED) for row in rows]
    first_spellings = {parse_sex(label): label for label in reversed(sex_labels) if label != MIXED}
    sex_codes = {sex: code for code, sex in enumerate(sorted(first_spellings, key=str))}
    # The code -1 means unknown sex. In the result, it also marks a cross-sex trial.
    row_sex_codes = np.array(
        [sex_codes.get(parse_sex(label), -1) for label in sex_labels], np.int16
    )
    model_sex = row_sex_codes[trials.model_index]
    test_sex = row_sex_codes[len(trials.models) :][trials.test_index]

    # Fill in an unknown sex from other recordings of the same speaker.
    roles = (model_sex, speakers.model_speaker), (test_sex, speakers.test_speaker)
    speaker_sex = np.full(len(speakers.names), -1, np.int16)
    for sex, speaker in roles:
        speaker_sex[speaker[sex >= 0]] = sex[sex >= 0]
    model_sex, test_sex = (np.where(sex >= 0, sex, speaker_sex[speaker]) for sex, speaker in roles)
    values = [first_spellings[sex] for sex in sex_codes]
    return Partition(values, np.where(model_sex == test_sex, model_sex, -1))


def _connect_equal_values(values: Sequence[str]) -> np.ndarray:
    """Return edges of shape (2, n_edges) from each non-empty value to its first occurrence."""
    first_indices: dict[str, int] = {}
    edges = [
        (index, first_indices.setdefault(value, index))
        for index, value in enumerate(values)
        if value
    ]
    return np.array(edges, np.int32).reshape(-1, 2).T


def _label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component of each node, given `edges` of shape (2, n_edges)."""
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]
