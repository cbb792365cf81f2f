"""Expanding a grid of settings into the configurations to train."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, get_args, get_type_hints

import msgspec
import numpy as np

from speakerid.errors import SpeakerIdError
from speakerid.features.frontend import Frontend
from speakerid.streams.gmm_ubm import Parameter
from speakerid.training.settings import Settings

type Grid = Mapping[str, Any]
"""A list of values for each setting."""

MAX_SYSTEM_COUNT = 500
DEFAULT_METHOD = "gmm-ubm"
_TRAINING_TYPES: dict[str, Any] = {
    "method": str,
    "components": int,
    "relevance": float,
    "adapt": tuple[Parameter, ...],
    "top": int | None,
    "norm": str,
    "rank": int,
    "start": str,
    "vad": str,
    "augment": bool,
    "rate": int,
    "seed": int,
}
_FRONTEND_TYPES = {
    field.name: get_type_hints(Frontend)[field.name]
    for field in fields(Frontend)
    if field.repr and field.name not in _TRAINING_TYPES
}
_SETTING_TYPES = _TRAINING_TYPES | _FRONTEND_TYPES
# The settings that only some methods have.
_METHODS_BY_SETTING = {
    "relevance": ("gmm-ubm",),
    "adapt": ("gmm-ubm",),
    "top": ("gmm-ubm",),
    "rank": ("isv", "ivector"),
}


@dataclass(frozen=True)
class Configuration:
    """The settings of one system, keyed by setting name. Omitted settings use their defaults."""

    settings: dict[str, Any]

    def to_training_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `train`."""
        options, frontend = {}, {}
        for name, value in self.settings.items():
            if name in _FRONTEND_TYPES:
                frontend[name] = value
            else:
                options["n_components" if name == "components" else name] = value
        return options | {"frontends": [frontend]} if frontend else options


def expand_grids(
    grids: Sequence[Grid], fixed_settings: Mapping[str, Any]
) -> tuple[list[Configuration], list[str]]:
    """Return the distinct configurations of all `grids`, and the names of the varied settings.

    `fixed_settings` supplies the values that a grid does not define. Settings that do not apply to
    a configuration's method are dropped. Values are Python objects or command-line strings.

    Raises
    ------
    SpeakerIdError
        If a name or value is invalid, a setting applies to none of the methods, or there are more
        than `MAX_SYSTEM_COUNT` combinations.
    """
    baseline = {"method": DEFAULT_METHOD} | {
        name: values[0] for name, values in _parse_grid(fixed_settings, is_fixed=True).items()
    }
    parsed_grids = [_parse_grid(grid) for grid in grids or [{}]]
    combination_count = sum(math.prod(map(len, grid.values())) for grid in parsed_grids)
    if combination_count > MAX_SYSTEM_COUNT:
        raise SpeakerIdError(
            f"the grid has {combination_count:,} combinations; expected at most {MAX_SYSTEM_COUNT}"
        )

    configurations: list[Configuration] = []
    for grid in parsed_grids:
        for values in product(*grid.values()):
            settings = baseline | dict(zip(grid, values, strict=True))
            configuration = Configuration(_drop_inapplicable_settings(settings))
            if configuration not in configurations:
                _validate_configuration(configuration)
                configurations.append(configuration)

    grid_names = list(dict.fromkeys(name for grid in parsed_grids for name in grid))
    for name in [*baseline, *grid_names]:
        if not any(name in configuration.settings for configuration in configurations):
            methods = " or ".join(_METHODS_BY_SETTING[name])
            raise SpeakerIdError(
                f"setting {name!r} applies to no system in the grid; it requires method {methods}"
            )
    return configurations, [name for name in grid_names if _is_varied(name, configurations)]


def format_value(value: Any) -> str:
    """Format a setting's `value` in command-line syntax."""
    if isinstance(value, tuple):
        return "+".join(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "all" if value is None else str(value).lower()


def _parse_grid(grid: Grid, is_fixed: bool = False) -> dict[str, list[Any]]:
    """Return a list of typed values for each setting, under its canonical name."""
    parsed_grid: dict[str, list[Any]] = {}
    for key, values in grid.items():
        name = key.strip().lower().replace("-", "_").removeprefix("frontend.")
        name = "components" if name == "n_components" else name
        if name not in _SETTING_TYPES:
            raise SpeakerIdError(
                f"unknown setting {key!r}; expected one of {', '.join(_SETTING_TYPES)}"
            )
        if name in parsed_grid:
            raise SpeakerIdError(f"the setting {name} is given twice; expected it once")
        if is_fixed or isinstance(values, str) or not isinstance(values, Iterable):
            values = [values]
        parsed_grid[name] = [_parse_value(name, value) for value in values]
        if not parsed_grid[name]:
            raise SpeakerIdError(f"{name} has no values; expected at least one")
    return parsed_grid


def _parse_value(name: str, value: Any) -> Any:
    """Convert `value` to the type of the setting `name`, or raise `SpeakerIdError`."""
    value_type = _SETTING_TYPES[name]
    parsed_value = value.item() if isinstance(value, np.generic) else value
    if isinstance(parsed_value, str):
        parsed_value = parsed_value.strip().lower()
        if name == "adapt":
            parsed_value = parsed_value.split("+")
        elif parsed_value in ("all", "none") and type(None) in get_args(value_type):
            parsed_value = None
    elif parsed_value is None and value_type is str:
        parsed_value = "none"
    elif isinstance(parsed_value, bool) and value_type is not bool:
        parsed_value = str(parsed_value)
    if name == "scale" and isinstance(parsed_value, str) and parsed_value[:1].isdigit():
        value_type = float  # msgspec does not parse numeric strings in a union with literals.
    try:
        parsed_value = msgspec.convert(parsed_value, value_type, strict=False)
    except msgspec.ValidationError:
        expected = _describe_type(name, value_type)
        raise SpeakerIdError(f"{name} is {value!r}; expected {expected}") from None
    if name == "adapt":  # Use the canonical order, so that equal parameter sets compare equal.
        return tuple(parameter for parameter in get_args(Parameter) if parameter in parsed_value)
    return None if name == "top" and parsed_value == 0 else parsed_value


def _describe_type(name: str, value_type: Any) -> str:
    """Return the values that the setting `name` accepts, as text for an error message."""
    if name == "adapt":
        return "means, weights or variances, joined by +"
    if name == "normalization":
        return f"one of {', '.join(get_args(value_type))} (score normalization is `norm`)"
    descriptions = {int: "an integer", float: "a number", bool: "true or false", str: "a name"}
    member_types = get_args(value_type) or [value_type]
    return " or ".join(
        descriptions.get(member_type) or ", ".join(get_args(member_type)) or "all"
        for member_type in member_types
    )


def _is_applicable(name: str, method: str) -> bool:
    """Return whether the setting `name` applies to the training method `method`."""
    return name not in _METHODS_BY_SETTING or method in _METHODS_BY_SETTING[name]


def _drop_inapplicable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without the entries that do not apply to ``settings["method"]``."""
    method = settings["method"]
    return {name: value for name, value in settings.items() if _is_applicable(name, method)}


def _validate_configuration(configuration: Configuration) -> None:
    """Raise `SpeakerIdError` before any training if `train` would reject `configuration`."""
    options = configuration.to_training_options()
    Settings(**options)
    for frontend in options.get("frontends", ()):
        Frontend.from_settings({"rate": options.get("rate", Frontend.rate), **frontend})


def _is_varied(name: str, configurations: list[Configuration]) -> bool:
    """Return whether the setting `name` has several values in the applicable `configurations`."""
    values = {
        configuration.settings.get(name, "default")
        for configuration in configurations
        if _is_applicable(name, configuration.settings["method"])
    }
    return len(values) > 1
