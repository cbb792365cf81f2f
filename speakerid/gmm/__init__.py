"""Gaussian mixtures on arrays: the model, EM training, MAP adaptation and likelihood ratios.

    ubm = train_ubm(blocks, 512)
    speaker = adapt(ubm, ubm.statistics(enrollment_frames))
    models = np.stack([ratio_table(ubm, speaker)])
    scores = llr_scores(ubm, test_frames, models, [0])

The scikit-learn estimator is in `speakerid.gmm.estimator`, which is slower to import.
"""

from speakerid.gmm.llr import compute_frame_llrs, llr_scores, ratio_table
from speakerid.gmm.model import Mixture, Statistics
from speakerid.gmm.update import adapt
lazy from speakerid.gmm.em import Step
lazy from speakerid.gmm.ubm import train_ubm

__all__ = [
    "Mixture",
    "Statistics",
    "Step",
    "adapt",
    "compute_frame_llrs",
    "llr_scores",
    "ratio_table",
    "train_ubm",
]
