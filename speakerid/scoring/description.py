"""Describing a fusion, as JSON data and as text."""

from dataclasses import fields
from typing import Any

from speakerid.features.frontend import Frontend
from speakerid.features.utterance import Preprocessor
from speakerid.formats.records import get_kind
from speakerid.scoring.fusion import Fusion
from speakerid.streams import GmmStream, GmmUbm, OnnxStream
from speakerid.streams.gmm import FrameSource
from speakerid.streams.subspace import SubspaceStream


def get_method(fusion: Fusion) -> str:
    """Return the distinct kinds of the streams, such as ``isv + onnx``."""
    return " + ".join(dict.fromkeys(get_kind(fused.stream) for fused in fusion.streams))


def describe_fusion(fusion: Fusion) -> dict[str, Any]:
    """Return the settings as JSON data. MAP settings are included only for GMM-UBM."""
    gmm_stream = fusion.find_stream(GmmStream)  # type: ignore[type-abstract]
    frontends = _list_frontends(fusion)
    subspace_stream = fusion.find_stream(SubspaceStream)  # type: ignore[type-abstract]
    cohort = fusion.streams[0].cohort
    preprocessor = fusion.preprocessor if isinstance(fusion.preprocessor, Preprocessor) else None
    description: dict[str, Any] = {
        "method": get_method(fusion),
        "rate": preprocessor and preprocessor.rate,
        "vad": preprocessor and get_kind(preprocessor.vad),
        "streams": len(fusion.streams),
        "telephone_streams": sum(frontend.is_narrow for frontend in frontends),
        "components": gmm_stream and gmm_stream.ubm.n_components,
        "rank": subspace_stream and subspace_stream.subspace.rank,
        "norm": cohort and cohort.norm,
        "cohort": cohort and len(cohort.models),
        "network": _describe_network(fusion),
        "frontends": list(map(str, frontends)),
    }
    if stream := fusion.find_stream(GmmUbm):
        description |= {"relevance": stream.relevance, "adapt": [*stream.adapt], "top": stream.top}
    return description


def summarize_fusion(fusion: Fusion) -> list[str]:
    """Format the settings that apply to the fusion's method as lines of text."""
    settings = describe_fusion(fusion)
    input_description = "precomputed features"
    if settings["rate"]:
        input_description = f"{settings['rate']} Hz audio, with the VAD '{settings['vad']}'"
    lines = [f"Method {settings['method']}, on {input_description}"]
    if settings["streams"] > 1:
        narrowband_count = settings["telephone_streams"]
        narrowband_note = f" ({narrowband_count} in the telephone band)" if narrowband_count else ""
        lines.append(f"Streams: {settings['streams']}{narrowband_note}")
    if settings["components"]:
        subspace_note = f", with a subspace of rank {settings['rank']}" if settings["rank"] else ""
        lines.append(f"UBM: {settings['components']} components{subspace_note}")
    if "relevance" in settings:
        parameters = ", ".join(settings["adapt"])
        lines.append(f"MAP adaptation: {parameters}, with relevance {settings['relevance']:g}")
        scored_components = f"the top {settings['top']}" if settings["top"] else "all"
        lines.append(f"Scoring: {scored_components} components of each frame")
    lines += _summarize_frontends(fusion)
    if settings["norm"]:
        lines.append(
            f"Score normalization: {settings['norm']}, with a cohort of {settings['cohort']:,}"
        )
    if network := settings["network"]:
        cohort_note = f" and a cohort of {network['cohort']:,}" if network["cohort"] else ""
        lines.append(
            f"Network: {network['megabytes']} MB, "
            f"with embeddings of {network['dimensions']} dimensions{cohort_note}"
        )
    return lines


def list_settings(fusion: Fusion) -> dict[str, str]:
    """Return a mapping from setting names to formatted values, for report labels."""
    description = describe_fusion(fusion)
    settings = {name: description[name] for name in ("method", "components", "rank", "vad")}
    settings["norm"] = description["norm"] or "none"
    if stream := fusion.find_stream(GmmUbm):
        settings["relevance"] = stream.relevance
        settings["adapt"] = "+".join(stream.adapt)
        settings["top"] = stream.top or "all"
    frontends = _list_frontends(fusion)
    if len(frontends) == 1 and isinstance(frontends[0], Frontend):
        settings |= _get_frontend_settings(frontends[0])
    return _format_values(settings)


def _summarize_frontends(fusion: Fusion) -> list[str]:
    """Return one line of settings per frontend. With several frontends, defaults are omitted."""
    frontends = [frontend for frontend in _list_frontends(fusion) if isinstance(frontend, Frontend)]
    defaults = _get_frontend_settings(Frontend()) if len(frontends) > 1 else {}
    lines = []
    for frontend in frontends:
        assignments = [
            f"{name}={value}"
            for name, value in _get_frontend_settings(frontend).items()
            if value != defaults.get(name)
        ]
        lines.append(f"Frontend: {', '.join(assignments) or 'the default'}")
    return lines


def _list_frontends(fusion: Fusion) -> list[FrameSource]:
    """Return the frontend of each `GmmStream` in `fusion`."""
    streams = (fused.stream for fused in fusion.streams)
    return [stream.frontend for stream in streams if isinstance(stream, GmmStream)]


def _get_frontend_settings(frontend: Frontend) -> dict[str, str]:
    """Return the formatted fields of `frontend` by name, except `filters`."""
    names = (field.name for field in fields(frontend) if field.name != "filters")
    return _format_values({name: getattr(frontend, name) for name in names})


def _format_values(settings: dict[str, Any]) -> dict[str, str]:
    """Convert each value in `settings` to a string, omitting None values."""
    return {
        name: f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in settings.items()
        if value is not None
    }


def _describe_network(fusion: Fusion) -> dict[str, Any] | None:
    """Return the external network's file size, dimension and cohort size, or None."""
    for fused in fusion.streams:
        if isinstance(fused.stream, OnnxStream):
            return {
                "megabytes": round(len(fused.stream.network.data) / 1e6, 1),
                "dimensions": len(fused.stream.centre),
                "cohort": fused.cohort and len(fused.cohort.models),
            }
    return None
