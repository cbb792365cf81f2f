"""Write api.md from the package's docstrings: ``python docs/build_api.py``."""

from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
SECTIONS = {
    "Models": ["load", "train", "System", "training.settings.Settings"],
    "People": [
        "SpeakerDatabase",
        "speakers.enrollment.Enrollment",
        "speakers.excerpts.EnrolledRecording",
    ],
    "Answers": [f"scoring.answers.{name}" for name in ("Answer", "Decision", "Identification")],
    "Timelines and live input": ["Timeline", "Segment", "live.Listener", "live.Event"],
    "Experiments": [
        *("read_recordings", "Recording", "check", "split_trials", "read_trials", "Trials"),
        *("read_scores", "evaluate"),
    ],
    "Features and mixtures": [
        *("Frontend", "GaussianMixture", "gmm.Mixture", "gmm.Statistics", "gmm.train_ubm"),
        *("gmm.adapt", "gmm.ratio_table", "gmm.llr_scores"),
    ],
    "Extending": ["streams.Stream", "features.utterance.Vad"],
    "Errors": ["SpeakerIdError", "AudioError", "SpeakerIdWarning"],
}
HEAD = """# Python reference

`python docs/build_api.py` makes this page from the docstrings.
"""


def signature(function):
    parts = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if each.kind is griffe.ParameterKind.var_positional:
            parts.append(f"*{each.name}")
        elif each.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{each.name}")
        elif each.name not in ("self", "cls"):
            parts.append(each.name if each.default is None else f"{each.name}={each.default}")
    return f"({', '.join(parts)})" + (f" -> {function.returns}" if function.returns else "")


def heading(name, item):
    if item.is_function:
        return f"`{name}{signature(item)}`"
    return f"`{name}: {item.annotation}`" if item.is_attribute and item.annotation else f"`{name}`"


def entry(name, item):
    lines = [f"### speakerid.{name}", ""]
    if item.is_function:
        lines += [heading(item.name, item), ""]
    if item.docstring:
        lines += [item.docstring.value, ""]
    for member in item.members.values() if item.is_class else ():
        is_field = member.is_attribute and member.annotation
        if not member.name.startswith("_") and (member.docstring or is_field):
            text = f": {' '.join(member.docstring.value.split())}" if member.docstring else ""
            lines.append(f"- {heading(member.name, member)}{text}")
    return "\n".join(lines).rstrip() + "\n"


def render_page():
    package = griffe.load("speakerid", search_paths=[ROOT])
    parts = [HEAD]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *(entry(name, package[name]) for name in names)]
    return "\n".join(parts)


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(render_page())
