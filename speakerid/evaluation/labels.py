"""Labelling systems by the settings in which they differ."""

import copy
from collections.abc import Mapping, Sequence

from speakerid.evaluation.results import Results


def format_settings(settings: Mapping[str, str]) -> str:
    """Format settings as ``components=64, relevance=8``."""
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def label_systems(systems: Sequence[Results]) -> list[Results]:
    """Return `systems`, each labelled with the recorded settings in which they differ.

    Names are unchanged if any system has an explicit name, or if the labels would not be unique.
    """
    all_settings = _fill_unset_settings([system.scores.settings for system in systems])
    values_by_name: dict[str, set[str]] = {}
    for settings in all_settings:
        for name, value in settings.items():
            values_by_name.setdefault(name, set()).add(value)
    varied_settings = [
        {name: value for name, value in settings.items() if len(values_by_name[name]) > 1}
        for settings in all_settings
    ]
    labels = list(map(format_settings, varied_settings))
    are_distinct = all(labels) and len(set(labels)) == len(labels)
    if not (are_distinct and all(system.is_default_name for system in systems)):
        return list(systems)

    labelled_systems = []
    for system, label, settings in zip(systems, labels, varied_settings, strict=True):
        # Unlike `dataclasses.replace`, a shallow copy keeps the cached bootstrap.
        labelled_systems.append(copy.copy(system))
        vars(labelled_systems[-1]).update(name=label, varied_settings=settings)
    return labelled_systems


def _fill_unset_settings(all_settings: list[dict[str, str]]) -> list[dict[str, str]]:
    """Set each missing setting to "default" if another system of the same method records it."""
    filled_settings = []
    for settings in all_settings:
        names = [
            name
            for other_settings in all_settings
            if settings and other_settings.get("method") == settings.get("method")
            for name in other_settings
        ]
        filled_settings.append({name: settings.get(name, "default") for name in names})
    return filled_settings


def list_varied_settings(systems: Sequence[Results]) -> list[str]:
    """Return the names of the settings in the systems' labels; empty if any label has none."""
    if not all(system.varied_settings for system in systems):
        return []
    return list(dict.fromkeys(name for system in systems for name in system.varied_settings))
