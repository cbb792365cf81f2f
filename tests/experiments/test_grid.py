import numpy as np
import pytest

from speakerid.errors import SpeakerIdError
from speakerid.experiments.grid import expand_grids, format_value


def expand_to_options(*grids, **fixed_settings):
    configurations, varied_names = expand_grids(grids, fixed_settings)
    return [configuration.to_training_options() for configuration in configurations], varied_names


def test_grid_expands_to_cartesian_product():
    options, varied_names = expand_to_options(
        {"components": np.array([8, 16]), "relevance": ["4", "0.5"], "top": [3]}, deltas=1
    )
    assert varied_names == ["components", "relevance"]
    assert [(entry["n_components"], entry["relevance"]) for entry in options] == [
        (8, 4),
        (8, 0.5),
        (16, 4),
        (16, 0.5),
    ]
    assert all(entry["frontends"] == [{"deltas": 1}] and entry["top"] == 3 for entry in options)


@pytest.mark.parametrize(
    ("name", "value", "expected_value", "expected_text"),
    [
        ("adapt", "weights+means", ("means", "weights"), "means+weights"),
        ("adapt", ("variances",), ("variances",), "variances"),
        ("top", "all", None, "all"),
        ("top", "0", None, "all"),
        ("norm", None, "none", "none"),
        ("relevance", " 16 ", 16.0, "16"),
        ("scale", "1500", 1500.0, "1500"),
        ("scale", "Mel", "mel", "mel"),
        ("normalization", "none", "none", "none"),
        ("denoise", "True", True, "true"),
    ],
)
def test_values_are_parsed_and_formatted(name, value, expected_value, expected_text):
    [configuration], _ = expand_grids([{name: [value]}], {})
    assert configuration.settings[name] == expected_value
    assert format_value(expected_value) == expected_text


def test_inapplicable_settings_are_dropped_per_method():
    options, varied_names = expand_to_options(
        {"method": ["gmm-ubm", "isv"], "relevance": [4, 8], "rank": [5]}
    )
    assert varied_names == ["method", "relevance"]
    assert options == [
        {"method": "gmm-ubm", "relevance": 4},
        {"method": "gmm-ubm", "relevance": 8},
        {"method": "isv", "rank": 5},
    ]


def test_several_grids_share_one_baseline():
    options, varied_names = expand_to_options(
        {"relevance": [16, 4]}, {"top": [5, 1]}, relevance=16, top=5
    )
    assert varied_names == ["relevance", "top"]
    assert [(entry["relevance"], entry["top"]) for entry in options] == [(16, 5), (4, 5), (16, 1)]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"size": [8]}, "unknown setting 'size'; expected one of method, components"),
        ({"components": [8, "many"]}, "components is 'many'; expected an integer"),
        ({"components": [8, 0]}, "components"),
        ({"components": []}, "components has no values"),
        ({"components": [8], "n_components": [16]}, "given twice"),
        ({"relevance": [4, "nan"]}, "relevance"),
        ({"adapt": ["mean"]}, "joined by"),
        ({"top": ["few"]}, "expected an integer or all"),
        ({"normalization": ["z"]}, "score normalization is `norm`"),
        ({"n_cepstra": [13, 99]}, "n_cepstra"),
        ({"method": ["isv"], "top": [1, 5]}, "it requires method gmm-ubm"),
        ({"method": ["svm"], "top": [1, 5]}, "svm"),
        ({"seed": range(100), "top": range(1, 100)}, "9,900 combinations"),
    ],
)
def test_invalid_grid_raises(grid, message):
    with pytest.raises(SpeakerIdError, match=message):
        expand_grids([grid], {})
