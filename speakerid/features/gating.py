"""Energy gating: the VAD locates speech segments, and frame energy selects the frames in them."""

import numpy as np

from speakerid.features.energy import estimate_noise_floor
from speakerid.kernels.jit import compiled

NOISE_FLOOR_FRAMES = 100
MIN_RISE_DB = 4  # An active frame is this far above the noise floor.
# A margin frame with a higher speech probability is kept regardless of its energy, because an
# adjacent loud sound raises the noise floor.
MARGIN_PROBABILITY = 0.25

# Interference is a loud frame with a low speech probability. Ranges are below the speech level.
INTERFERENCE_PROBABILITY = 0.05
ACTIVE_INTERFERENCE_RANGE_DB = 20
STATIONARY_INTERFERENCE_RANGE_DB = 5
INTERFERENCE_COLLAR_FRAMES = 16


def gate_frames(
    energies_db: np.ndarray,
    smoothed_db: np.ndarray,
    level_db: float,
    probabilities: np.ndarray,
    is_speech: np.ndarray,
    is_near_speech: np.ndarray,
) -> np.ndarray:
    """Extend the speech mask to nearby frames above the noise floor. Arrays are (n_frames,).

    Parameters
    ----------
    energies_db, smoothed_db
        The frame energies and their moving average.
    level_db
        The speech level.
    probabilities, is_speech
        The VAD's speech probabilities and decisions.
    is_near_speech
        The speech and its margins. Margin frames near interference are cleared in place.

    Returns
    -------
    np.ndarray
        The mask of the frames to keep.
    """
    floor_db = estimate_noise_floor(smoothed_db, NOISE_FLOOR_FRAMES)
    is_kept = np.empty_like(is_speech)
    probabilities = np.asarray(probabilities, np.float32)
    _select_frames(
        energies_db,
        smoothed_db,
        floor_db,
        level_db,
        probabilities,
        is_speech,
        is_near_speech,
        is_kept,
    )
    return is_kept


@compiled
def _select_frames(
    energies_db: np.ndarray,
    smoothed_db: np.ndarray,
    floor_db: np.ndarray,
    level_db: float,
    probabilities: np.ndarray,
    is_speech: np.ndarray,
    is_near_speech: np.ndarray,
    is_kept: np.ndarray,
) -> None:
    """Fill the output mask `is_kept`, and clear `is_near_speech` around interference.

    A margin frame is kept if it is `MIN_RISE_DB` above the noise floor `floor_db`, or if its speech
    probability exceeds `MARGIN_PROBABILITY`, unless it is within `INTERFERENCE_COLLAR_FRAMES` of
    interference. All arrays have shape (n_frames,). See `gate_frames` for the other parameters.
    """
    n_frames, collar_end = len(is_kept), 0
    for frame_index in range(n_frames):
        is_active = (
            min(smoothed_db[frame_index], energies_db[frame_index])
            > floor_db[frame_index] + MIN_RISE_DB
        )
        is_kept[frame_index] = is_active or probabilities[frame_index] > MARGIN_PROBABILITY
        range_db = ACTIVE_INTERFERENCE_RANGE_DB if is_active else STATIONARY_INTERFERENCE_RANGE_DB
        if (
            energies_db[frame_index] > level_db - range_db
            and probabilities[frame_index] < INTERFERENCE_PROBABILITY
        ):
            collar_start = max(frame_index - INTERFERENCE_COLLAR_FRAMES, collar_end)
            collar_end = min(frame_index + INTERFERENCE_COLLAR_FRAMES + 1, n_frames)
            for neighbor_index in range(collar_start, collar_end):
                is_near_speech[neighbor_index] &= is_speech[neighbor_index]
    for frame_index in range(n_frames):
        is_kept[frame_index] = is_speech[frame_index] or (
            is_kept[frame_index] and is_near_speech[frame_index]
        )
