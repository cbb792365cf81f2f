"""Quality measures: the side information that calibration has about a model or a test."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

import numpy as np


class QualityMeasure(StrEnum):
    """The measures of every system. A stream may report others, under its own names."""

    SECONDS = "seconds"
    """The duration of speech."""
    DYNAMIC_RANGE_DB = "dynamic_range_db"
    """The speech level minus the 10th percentile of the frame levels. Noise reduces it."""
    NARROWBAND = "narrowband"
    """1 for telephone-band audio, otherwise 0."""
    COHORT_MEAN = "cohort_mean"
    """The mean of the scores against the cohort."""
    COHORT_LOG_STD = "cohort_log_std"
    """The logarithm of the standard deviation of the scores against the cohort."""


def build_quality_dtype(extra_names: Iterable[str]) -> np.dtype:
    """Return a structured dtype with a float field for each `QualityMeasure` and extra name."""
    names = dict.fromkeys([*map(str, QualityMeasure), *extra_names])
    return np.dtype([(name, float) for name in names])


def build_quality_array(
    dtype: np.dtype, band_measures: Sequence[Mapping[str, float]]
) -> np.ndarray:
    """Return one speaker's measures as a (1, n_bands) structured array. Missing ones are NaN."""
    names = dtype.names or ()
    return np.array(
        [[tuple(measures.get(name, math.nan) for name in names) for measures in band_measures]],
        dtype,
    )


def average_measures(stream_measures: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Average each measure over the streams that report it."""
    values_by_name: dict[str, list[float]] = defaultdict(list)
    for measures in stream_measures:
        for name, value in measures.items():
            values_by_name[name].append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}
