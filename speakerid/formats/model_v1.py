"""Translation of a model of format 1 to format 2.

Format 1 stored each object as ``{"class": name, "fields": {...}}``, and omitted the settings that
were constants. They are defined here, so that a new default does not affect stored models.
"""

from typing import Any

import numpy as np

Tree = dict[str, Any]

KINDS = {
    "Frontend": "mfcc",
    "GivenFeatures": "precomputed",
    "GmmUbm": "gmm-ubm",
    "Isv": "isv",
    "IVector": "ivector",
}
PREPROCESSOR = {
    "kind": "audio",
    "vad": {"kind": "energy", "rise_db": 4, "steady_seconds": 1, "max_tonal_share": 0.7},
    "click_ratio": 4,
    "tones": "mains",
    "margin_seconds": 0.3,
    "keep_margin": True,
    "min_seconds": 0.1,
    "narrowband_db": -32,
    "find_upsampling": False,
}
# Without these settings, music, hum or resampling artifacts would raise the false-accept rate.
CALIBRATED_PREPROCESSOR = PREPROCESSOR | {
    "vad": {"kind": "learned", "layers": []},
    "tones": "all",
    "keep_margin": False,
    "find_upsampling": True,
}
FRONTEND_SETTINGS = {"floor": 3e-7, "denoise_floor": 0.1}
STREAM_SETTINGS: dict[str, Tree] = {
    "gmm-ubm": {"max_frames": 200_000},
    "isv": {"relevance": 2, "prior_precision": 2, "levels_per_std": 16},
    "ivector": {},
}
GALLERY = {
    "max_compared": 24,
    "min_trusted": 5,
    "leniency": 0,
    "max_doubt": 0.2,
    "usual_likeness": -0.4,
    "gain": 1.55,
    "same_person": 4,
    "max_rise": 4,
    "max_drop": 0,
}
# In their stored order. The calibration used all except ``narrowband``.
QUALITY_MEASURES = (
    "seconds",
    "dynamic_range_db",
    "narrowband",
    "log_likelihood",
    "cohort_mean",
    "cohort_log_std",
    "log_count_divergence",
)


def translate(tree: Any) -> Tree:
    """Return the content tree of the equivalent model of format 2."""
    model = _flatten_objects(tree)
    calibration = model["calibration"] and _translate_calibration(model["calibration"])
    preprocessor = CALIBRATED_PREPROCESSOR if calibration else PREPROCESSOR
    fusion = _translate_fusion(model["fusion"]["streams"], preprocessor)
    return model | {"fusion": fusion, "calibration": calibration}


def _flatten_objects(node: Any) -> Any:
    """Recursively replace each ``{"class", "fields"}`` object with its fields and ``kind`` tag."""
    match node:
        case {"class": name, "fields": fields}:
            kind = {"kind": KINDS[name]} if name in KINDS else {}
            return kind | {key: _flatten_objects(value) for key, value in fields.items()}
        case list():
            return [_flatten_objects(child) for child in node]
    return node


def _translate_fusion(streams: list[Tree], preprocessor: Tree) -> Tree:
    """Return the format 2 fusion of format 1 `streams`, with `preprocessor` for audio input."""
    frontends = [stream["frontend"] for stream in streams]
    if frontends[0]["kind"] == "precomputed":
        preprocessor, narrowband_mask = frontends[0], [False] * len(streams)
    else:
        max_rate = max(frontend["rate"] for frontend in frontends)
        preprocessor = preprocessor | {"rate": max(max_rate, 8000)}
        narrowband_mask = [
            (frontend["high"] or frontend["rate"] / 2) <= 4000 for frontend in frontends
        ]
    fused_streams = [
        {
            "stream": _translate_stream(stream),
            "cohort": stream["cohort"] and _translate_cohort(stream["cohort"]),
            "wideband_weight": 0 if stream["telephone_only"] else 1,
            "narrowband_weight": 1 if is_narrow or not any(narrowband_mask) else 0,
        }
        for stream, is_narrow in zip(streams, narrowband_mask, strict=True)
    ]
    return {"preprocessor": preprocessor, "streams": fused_streams, "enough_wideband_seconds": 10}


def _translate_stream(stream: Tree) -> Tree:
    """Merge a format 1 stream's backend and frontend with the settings that were constants."""
    backend, frontend = stream["backend"], stream["frontend"]
    if frontend["kind"] == "mfcc":
        frontend = frontend | FRONTEND_SETTINGS
    return backend | STREAM_SETTINGS[backend["kind"]] | {"frontend": frontend}


def _translate_cohort(cohort: Tree) -> Tree:
    """Add the adaptive S-norm settings that were constants in format 1."""
    return cohort | {"nearest_share": 0.3, "min_nearest": 50}


def _translate_calibration(calibration: Tree) -> Tree:
    """Return the format 2 fields of a format 1 calibration, which has no hidden layer."""
    measures = [name for name in QUALITY_MEASURES if name != "narrowband"]
    return {
        "terms": calibration["terms"] | {"measures": measures, "signatures": [], "hidden": None},
        "usual": calibration["usual"],
        "conservative": calibration["wary"],
        "llr_weights": np.pad(calibration["weights"], [(0, 1), (0, 0)]),
        "stream_weights": None,
        "targets": calibration["targets"],
        "nontargets": calibration["nontargets"],
        "sharing_weights": None,
        "min_slope": 0.05,
        "gallery": GALLERY,
    }
