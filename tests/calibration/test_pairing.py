from pathlib import Path

import numpy as np

import speakerid as sid
from speakerid.calibration.pairing import NONTARGET, TARGET, UNKNOWN, sample_trial_batches
from speakerid.data.recordings import Catalog


def make_recording(name, session=None):
    return sid.Recording(name, Path(f"{name}.wav"), speaker=name.split("-")[0], session=session)


def sample_batches(rows, recordings, max_recordings=5000):
    catalog = Catalog(recordings)
    trials = sid.Trials.from_rows(rows)
    return sample_trial_batches(trials, catalog, catalog, max_recordings, np.random.default_rng(0))


def test_unlisted_pairs_are_labelled():
    recordings = [
        make_recording("ann-1", "mon"),
        make_recording("ann-2", "tue"),
        make_recording("ann-3", "tue"),
    ]
    recordings += [
        make_recording("bea-1"),
        make_recording("bea-2"),
        make_recording("cal-1"),
        make_recording("cal-2"),
    ]
    rows = [("ann-1", "ann-2", 1), ("ann-1", "ann-3", 1), ("bea-1", "bea-2", 1)]
    rows += [("ann-1", "bea-2", 0), ("cal-1", "cal-2", 1)]
    (batch,) = sample_batches(rows, recordings)
    indices = {entry[0].id: index for index, entry in enumerate(batch.entries)}
    for first, second, expected in [
        ("ann-1", "ann-3", TARGET),
        ("ann-2", "ann-3", UNKNOWN),  # One session.
        ("ann-3", "bea-1", NONTARGET),
        ("ann-1", "cal-1", UNKNOWN),  # The list never compares them, as if their sexes differed.
        ("bea-1", "bea-1", UNKNOWN),
    ]:
        assert batch.labels[indices[first], indices[second]] == expected
    assert np.array_equal(batch.labels, batch.labels.T)


def test_sample_contains_every_speaker():
    recordings = [make_recording(f"{speaker}-{n}") for speaker in range(100) for n in range(30)]
    rows = [(f"{speaker}-0", f"{speaker}-{n}", 1) for speaker in range(100) for n in range(1, 30)]
    rows += [(f"{speaker}-0", f"{speaker - 1}-1", 0) for speaker in range(1, 100)]
    batches = sample_batches(rows, recordings, 500)
    sampled = [entry[0] for batch in batches for entry in batch.entries]
    assert (
        len(sampled) == len(set(sampled)) == 500
        and len({recording.speaker for recording in sampled}) == 100
    )
    assert all((batch.labels == NONTARGET).any(axis=1).all() for batch in batches)


def test_list_without_targets_gives_no_targets():
    recordings = [make_recording("ann-1"), make_recording("ann-2"), make_recording("bea-1")]
    (batch,) = sample_batches(
        [("ann", "bea-1", 0), ("bea", "ann-1", 0), ("bea", "ann-2", 0)], recordings
    )
    assert set(batch.labels.flat) == {NONTARGET, UNKNOWN}
