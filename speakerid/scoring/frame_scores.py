"""Per-frame log-likelihood ratios of a GMM-UBM system."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from speakerid.data.audio import Audio
from speakerid.errors import SpeakerIdError
from speakerid.features.frontend import Frontend
from speakerid.features.precomputed import HOP_SECONDS
from speakerid.gmm import compute_frame_llrs
from speakerid.parallel import limit_blas_threads
from speakerid.scoring.description import get_method
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.streams import GmmUbm


class FrameScores(NamedTuple):
    """The scores of a test recording's speech frames.

    Attributes
    ----------
    llrs
        (n_frames,): ``log p(frame | speaker) - log p(frame | UBM)``. Their mean is the raw score.
    times
        (n_frames,): the time of each frame, in seconds from the start of the recording.
    """

    llrs: np.ndarray
    times: np.ndarray


@limit_blas_threads()
def compute_frame_scores(
    fusion: Fusion, enrollment: Iterable[Audio], test: Audio, channel: int | str | None
) -> FrameScores:
    """Adapt the fusion's first GMM-UBM stream to `enrollment`, and score each frame of `test`."""
    stream = fusion.find_stream(GmmUbm)
    if stream is None:
        raise SpeakerIdError(f"frame scores need the method gmm-ubm, not {get_method(fusion)}")
    # With the default fusion weights, the stream accepts both wideband and narrowband audio.
    single_stream_fusion = Fusion(fusion.preprocessor, (FusedStream(stream),))
    stats = single_stream_fusion.pool(
        single_stream_fusion.accumulate(audio, channel=channel) for audio in enrollment
    )
    models, model_indices = stream.model(stats.streams[0])[None], np.zeros(1, int)

    llrs, times = [], []
    utterances: Iterable[Any] = fusion.preprocessor.read_utterances(test, channel=channel)
    for utterance in utterances:
        frames = stream.frontend.frames(utterance)
        frame_llrs = compute_frame_llrs(stream.ubm, frames, models, model_indices, top=stream.top)
        llrs.append(frame_llrs[0])
        if isinstance(stream.frontend, Frontend):
            times.append(stream.frontend.get_frame_times(utterance))
        else:
            times.append(np.arange(len(frames)) * HOP_SECONDS)
    return FrameScores(np.concatenate(llrs), np.concatenate(times))
