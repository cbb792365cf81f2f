"""Changing the MAP settings of a trained GMM-UBM fusion."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from speakerid.errors import SpeakerIdError, require
from speakerid.scoring.description import get_method
from speakerid.scoring.fusion import FusedStream, Fusion
from speakerid.streams import GmmUbm

MAP_SETTING_NAMES = ("relevance", "adapt", "top")


def replace_map_settings(fusion: Fusion, settings: Mapping[str, Any]) -> Fusion:
    """Apply `settings` to every GMM-UBM stream. Return `fusion` itself if no value changes."""
    for name in settings:
        message = f"{name!r} is not a MAP setting; expected one of {', '.join(MAP_SETTING_NAMES)}"
        require(name in MAP_SETTING_NAMES, message)
    if settings and not fusion.find_stream(GmmUbm):
        raise SpeakerIdError(
            f"relevance, top and adapt apply only to the method gmm-ubm, not {get_method(fusion)}"
        )
    streams = tuple(_replace_stream_settings(fused, settings) for fused in fusion.streams)
    return fusion if streams == fusion.streams else replace(fusion, streams=streams)


def _replace_stream_settings(fused: FusedStream, settings: Mapping[str, Any]) -> FusedStream:
    """Apply MAP `settings` to a GMM-UBM stream and its cohort. Other streams are unchanged."""
    old_stream, cohort = fused.stream, fused.cohort
    if not isinstance(old_stream, GmmUbm):
        return fused
    new_stream = replace(old_stream, **settings)
    has_same_parameters = set(new_stream.adapt) == set(old_stream.adapt)
    has_same_models = has_same_parameters and new_stream.relevance == old_stream.relevance
    if has_same_models and new_stream.top == old_stream.top:
        return fused
    if cohort and not has_same_models:
        require(
            cohort.norm == "z",
            f"the models of the {cohort.norm}-norm cohort were adapted with relevance "
            f"{old_stream.relevance:g} and adapt {','.join(old_stream.adapt)}; "
            "retrain the model to change relevance or adapt",
        )
        # Z-norm scores only the cohort's frames, but its models must have the stream's shape.
        assert cohort.frames is not None
        models = [new_stream.model(new_stream.statistics(frames)) for frames in cohort.frames]
        cohort = replace(cohort, models=np.stack(models))
    return replace(fused, stream=new_stream, cohort=cohort)
