"""System labels, exported tables, plots and the layout of the report."""

import csv
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from simulated_scores import add_noise, simulate_scores

import speakerid as sid
from speakerid.evaluation import bootstrap, plots
from speakerid.evaluation.labels import label_systems

MARKUP_LABEL = r"[a] 5% of_x & <b>|\y$ {z}"


@pytest.fixture(autouse=True)
def reduced_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 50)


@pytest.fixture
def grid_scores():
    """The scores of four systems that differ in `components` and `relevance`."""
    return [
        replace(
            add_noise(simulate_scores(0, 8), 1 + 8 / components, seed=relevance),
            model="gmm-ubm",
            settings={"top": "5", "components": str(components), "relevance": str(relevance)},
        )
        for components in (128, 8)
        for relevance in (16, 4)
    ]


@pytest.fixture
def evaluate_files(cli, grid_scores, tmp_path, monkeypatch):
    """Run ``evaluate`` on the first two systems, in the working directory."""
    monkeypatch.chdir(tmp_path)
    grid_scores[0].write("a.txt")
    grid_scores[1].write("b.txt")
    grid_scores[0].trials.write("trials.txt")
    return lambda *options: cli("evaluate", "a.txt", "b.txt", "--trials", "trials.txt", *options)


def test_systems_are_labelled_by_differing_settings(evaluate_files, tmp_path):
    result = evaluate_files("--table", "t.md")
    assert "Paired tests against relevance=16" in result.out
    header, _, *rows = (tmp_path / "t.md").read_text().splitlines()
    assert header == "| relevance | EER | minDCF | minCllr |"
    assert [row.split(" | ")[0] for row in rows] == ["| 16", "| 4"]


def test_names_are_kept_if_explicit_or_settings_are_equal(grid_scores):
    first, second = (sid.evaluate(scores) for scores in grid_scores[:2])
    named = sid.evaluate(grid_scores[2], name="named")
    assert [system.name for system in label_systems([first, named])] == ["scores", "named"]
    assert {system.name for system in label_systems([first, first, second])} == {"scores"}


def test_unset_setting_is_labelled_as_default(grid_scores):
    scores = grid_scores[0]
    narrowband = replace(scores, settings=scores.settings | {"high": "3900"})
    systems = label_systems([sid.evaluate(scores), sid.evaluate(narrowband)])
    assert [system.name for system in systems] == ["high=default", "high=3900"]


def test_tables_contain_the_metrics_and_escape_labels(evaluate_files, tmp_path):
    labels = "--label", MARKUP_LABEL, "--label", "=1+1"
    result = evaluate_files(*labels, "--table", "t.csv", "--table", "t.md", "--table", "t.tex")
    assert result.status == 0
    expected = sid.evaluate("a.txt", "trials.txt")

    first_row, second_row = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert (first_row["system"], second_row["system"]) == (MARKUP_LABEL, "'=1+1")
    values = [float(first_row[column]) for column in ("eer", "eer_low", "eer_high")]
    assert values == [expected.eer, *expected.eer_interval]

    percent = f"{100 * expected.eer:.2f}"
    markdown_row = (tmp_path / "t.md").read_text().splitlines()[2]
    assert markdown_row.startswith(rf"| \[a\] 5% of\_x \& \<b\>\|\\y\$ {{z}} | {percent}% (")

    latex = (tmp_path / "t.tex").read_text()
    escaped_label = (
        r"{[}a{]} 5\% of\_x \& \textless{}b\textgreater{}\textbar{}\textbackslash{}y\$ \{z\}"
    )
    assert rf"{escaped_label} & {percent}\% (" in latex
    assert r"\begin{tabular}{lrrr}" in latex


def test_report_opens_with_the_table_and_then_the_det_plot(grid_scores, tmp_path):
    baseline, *others = (sid.evaluate(scores) for scores in grid_scores)
    baseline.write_report(tmp_path / "r.html", *others)
    html = (tmp_path / "r.html").read_text()
    first_table = html[html.index("<table>") : html.index("</table>")]
    assert html.index("</table>") < html.index("<img")
    assert all(f"{system.eer:.2%}<small>" in first_table for system in (baseline, *others))
    det_heading, *headings = re.findall(r'alt="([^"]*)"', html)
    assert "DET" in det_heading
    assert headings[:2] == ["EER against components", "EER against relevance"]


def test_worst_trials_name_their_speakers(tmp_path):
    scores = simulate_scores(0, 4)
    scores.values[scores.trials.pairs() == 31] = 99  # Model s0 against test s3-7.
    sid.evaluate(scores).write_report(tmp_path / "r.html")
    highest_nontargets = (tmp_path / "r.html").read_text().split("Highest nontarget scores")[1]
    assert re.findall("<td>(.*)</td>", highest_nontargets)[:4] == ["s0", "s0", "s3-7", "s3"]


def test_setting_plot_has_a_line_for_each_other_setting(grid_scores):
    systems = label_systems([sid.evaluate(scores) for scores in grid_scores])
    figure = Figure(layout="constrained")
    plots.draw_eer_by_setting(figure, "components", systems)
    [axes] = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["8", "128"]
    assert {line.get_label(): list(line.get_ydata()) for line in axes.lines} == {
        "relevance=16": [100 * systems[2].eer, 100 * systems[0].eer],
        "relevance=4": [100 * systems[3].eer, 100 * systems[1].eer],
    }


@pytest.mark.parametrize("noise_levels", [[0], [0, 30], np.linspace(0, 3, 12)])
def test_det_markers_and_legend_are_visible(noise_levels):
    scores = simulate_scores(0, 20)
    systems = [
        sid.evaluate(add_noise(scores, level), name=f"{'long name ' * 6}{level}", intervals=False)
        for level in noise_levels
    ]
    perfect = sid.evaluate(replace(scores, values=scores.trials.labels), name="perfect")
    figure = Figure(plots.FIGURE_SIZE, layout="constrained")
    plots.draw_det_curves(figure, [*systems, perfect])
    figure.draw_without_rendering()

    [axes], [legend] = figure.axes, figure.legends
    markers = [line for line in axes.lines if line.get_marker() in ("o", "s")]
    drawn_markers = [line for line in markers if len(line.get_xdata())]
    assert len(drawn_markers) >= len(systems)
    assert all(axes.viewLim.contains(*line.get_xydata()[0]) for line in drawn_markers)
    assert {line.get_marker() for line in markers} == {line.get_marker() for line in drawn_markers}
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    assert not legend.get_window_extent().overlaps(axes.bbox)
    assert "perfect: EER 0.00% (no curve)" in [text.get_text() for text in legend.get_texts()]
