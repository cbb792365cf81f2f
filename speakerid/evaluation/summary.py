"""The tables and notes that the terminal output and the report share."""

from collections.abc import Sequence

import numpy as np

from speakerid.data.catalog import SEX_COLUMNS
from speakerid.evaluation.labels import list_varied_settings
from speakerid.evaluation.metrics import compute_error_rates
from speakerid.evaluation.results import INTERVAL_METRICS, Interval, Results, compare
from speakerid.evaluation.table import NumericCell, Row, Table

METRIC_TITLES = {
    "eer": "EER",
    "min_dcf": "minDCF",
    "act_dcf": "Actual DCF",
    "cllr": "Cllr",
    "min_cllr": "minCllr",
}
_UNDEFINED = NumericCell("-")
_MIN_RELIABLE_SPEAKER_COUNT = 10
_MAX_FULLY_COMPARED_SYSTEMS = 3  # More systems are compared on the EER only.
_WORST_ROW_COUNT = 8
_ERROR_RATE_SMOOTHING = 5  # Added to each trial count, to rank speakers with few trials lower.


def format_summary(systems: Sequence[Results]) -> str:
    """Return the terminal output for one or more systems."""
    if len(systems) == 1:
        tables = [_build_single_system_table(systems[0])]
    else:
        tables = [build_results_table(systems), build_secondary_table(systems)]
    tables += [build_comparison_table(systems), *build_breakdown_tables(systems)]
    paragraphs = [table.to_text() for table in tables if table.rows]
    return "\n\n".join([describe_trials(systems[0]), *paragraphs, "\n".join(list_notes(systems))])


def describe_trials(system: Results) -> str:
    """Return the counts of trials and speakers as one line."""
    text = f"{system.targets:,} target and {system.nontargets:,} nontarget trials"
    if system.has_trial_names and system.bootstrap:
        qualifier = "" if system.speakers.is_exact else "at most "
        text += f"; {qualifier}{system.bootstrap.speaker_count:,} target speakers"
    return text


def list_method_notes(systems: Sequence[Results]) -> list[str]:
    """Return sentences on the DCF parameters and the confidence intervals."""
    baseline = systems[0]
    costs, bootstrap = baseline.costs, baseline.bootstrap
    notes = [
        f"DCF parameters: target prior {costs.p_target:g}, miss cost {costs.c_miss:g}, "
        f"false-accept cost {costs.c_fa:g}."
    ]
    if bootstrap and baseline.has_trial_names:
        notes.append("Ranges are 95% confidence intervals, from a bootstrap over speakers.")
        has_few_speakers = bootstrap.speaker_count < _MIN_RELIABLE_SPEAKER_COUNT
        if has_few_speakers or any(system.eer == 0 for system in systems):
            notes.append("With so few speakers or errors, the intervals may be too narrow.")
    elif bootstrap:
        notes.append("The scores name no speakers, so the 95% intervals may be far too narrow.")
    elif baseline.seed is not None:
        notes.append("Confidence intervals need target trials of at least two speakers.")
    return notes


def list_notes(systems: Sequence[Results]) -> list[str]:
    """Return the notes on the method, priors, breakdowns and missing scores of `systems`."""
    baseline = systems[0]
    notes = list_method_notes(systems)
    priors = " and ".join(map(str, baseline.primary_priors))
    notes.append(f"NIST's primary cost uses target priors of {priors}.")
    if any(column in baseline.partitions for column in SEX_COLUMNS):
        notes.append("The breakdown by sex counts only same-sex trials.")
    for system in systems:
        if system.missing:
            notes.append(
                f"{system.name}: {system.missing:,} trials without a score count as rejected."
            )
        if system.is_llr and system.cllr is None:
            notes.append(f"{system.name}: Cllr is infinite, because a target trial has no score.")
    return notes


def list_available_metrics(systems: Sequence[Results]) -> list[str]:
    """Return those of `INTERVAL_METRICS` that are defined for at least one system."""
    return [
        metric
        for metric in INTERVAL_METRICS
        if any(getattr(system, metric) is not None for system in systems)
    ]


def build_results_table(systems: Sequence[Results]) -> Table:
    """Build the main table: a row for each system, with its metrics and their intervals.

    Systems that are labelled by their settings get a column for each setting.
    """
    setting_names, metrics = list_varied_settings(systems), list_available_metrics(systems)
    rows: list[Row] = []
    for system in systems:
        settings = [system.varied_settings.get(name, "-") for name in setting_names]
        cells = [_format_metric(system, metric) for metric in metrics]
        rows.append([*(settings or [system.name]), *cells])
    header = [*(setting_names or ["System"]), *(METRIC_TITLES[metric] for metric in metrics)]
    return Table("", header, rows)


def build_secondary_table(systems: Sequence[Results]) -> Table:
    """Build the table of the metrics that have no confidence interval."""
    all_cells = [_format_secondary_metrics(system) for system in systems]
    titles = list(dict.fromkeys(title for cells in all_cells for title in cells))
    rows: list[Row] = [
        [system.name, *(cells.get(title, _UNDEFINED) for title in titles)]
        for system, cells in zip(systems, all_cells, strict=True)
    ]
    return Table("", ["System", *titles], rows)


def build_comparison_table(systems: Sequence[Results]) -> Table:
    """Build a possibly empty table of the paired tests of each system against the first."""
    baseline, *others = systems
    metrics = INTERVAL_METRICS if len(systems) <= _MAX_FULLY_COMPARED_SYSTEMS else ("eer",)
    rows: list[Row] = []
    for system in others:
        for metric in metrics:
            if not (comparison := compare(baseline, system, metric)):
                continue
            low, high = comparison.interval
            verdict = "better" if high < 0 else "worse" if low > 0 else "not significant"
            difference = _format_estimate(metric, comparison.difference, comparison.interval, "+")
            p_value = f"{comparison.p_value:.3f}" if comparison.p_value >= 0.01 else "< 0.01"
            rows.append(
                [system.name, METRIC_TITLES[metric], difference, NumericCell(p_value), verdict]
            )
    header = ["System", "Metric", "Difference", "p", "Result"]
    return Table(f"Paired tests against {baseline.name}", header, rows)


def build_breakdown_tables(systems: Sequence[Results]) -> list[Table]:
    """Build a table for each manifest column, with a row for each value and system."""
    has_several_systems = len(systems) > 1
    tables = []
    for column, groups in systems[0].breakdown.items():
        rows: list[Row] = []
        for value in groups:
            for system in systems:
                if group := system.breakdown.get(column, {}).get(value):
                    names = [value, system.name] if has_several_systems else [value]
                    counts = map(_format_count, (group.targets, group.nontargets))
                    cells = [_format_metric(group, metric) for metric in ("eer", "min_dcf")]
                    rows.append([*names, *counts, *cells])
        name_titles = ["", "System"] if has_several_systems else [""]
        header = [*name_titles, "Targets", "Nontargets", "EER", "minDCF"]
        tables.append(Table(f"By {column}", header, rows))
    return tables


def build_threshold_table(system: Results) -> Table:
    """Build a table of the threshold and error rates at each standard operating point."""
    roc = system.roc
    points = {"EER": roc.find_eer_point(), "Minimum DCF": roc.find_min_dcf_point(system.costs)}
    for far in sorted({0.1, 0.05, 0.01, 0.001, 0.0001, *system.far}, reverse=True):
        if far * system.nontargets >= 1:
            points[f"At most {100 * far:g}% false accepts"] = roc.find_far_point(far)
    thresholds = {title: roc.get_threshold(point) for title, point in points.items()}
    if system.is_llr:
        thresholds["Bayes decision"] = system.costs.threshold
    targets, nontargets = system.scores_by_class
    rows: list[Row] = []
    for title, threshold in thresholds.items():
        miss_rate, false_accept_rate = compute_error_rates(targets, nontargets, threshold)
        rates = _format_rate(false_accept_rate), _format_rate(miss_rate)
        rows.append([title, _format_score(threshold), *rates])
    return Table("Operating points", ["", "Threshold", "False accepts", "Misses"], rows)


def build_worst_speaker_tables(system: Results) -> list[Table]:
    """Build tables of the enrolled speakers with the highest error rates at the EER threshold."""
    is_error = (system.scores.values >= system.eer_threshold) != system.labels
    tables = []
    for title, error_title, class_mask in (
        ("Highest miss rates", "Misses", system.labels),
        ("Highest false-accept rates", "False accepts", ~system.labels),
    ):
        model_speaker = system.speakers.model_speaker[class_mask]
        trial_counts = np.bincount(model_speaker)
        error_counts = np.bincount(model_speaker, is_error[class_mask]).astype(int)
        smoothed_rates = error_counts / (trial_counts + _ERROR_RATE_SMOOTHING)
        rows: list[Row] = [
            [
                system.speakers.names[speaker],
                NumericCell(f"{error_counts[speaker]:,} of {trial_counts[speaker]:,}"),
                _format_rate(error_counts[speaker] / trial_counts[speaker]),
            ]
            for speaker in np.argsort(-smoothed_rates, kind="stable")[:_WORST_ROW_COUNT]
            if error_counts[speaker]
        ]
        if rows:
            tables.append(Table(title, ["Enrolled speaker", error_title, "Rate"], rows))
    return tables


def build_worst_trial_tables(system: Results) -> list[Table]:
    """Build tables of the lowest-scoring target and the highest-scoring nontarget trials."""
    values, speakers = system.scores.values, system.speakers
    header = ["Model", "Model speaker", "Test", "Test speaker", "Score"]
    tables = []
    for title, class_mask, sign in (
        ("Lowest target scores", system.labels, 1),
        ("Highest nontarget scores", ~system.labels, -1),
    ):
        indices = np.flatnonzero(class_mask & np.isfinite(values))
        rows: list[Row] = []
        for index in indices[np.argsort(sign * values[indices])[:_WORST_ROW_COUNT]]:
            model, test = system.scores.trials.names(index)
            model_speaker = speakers.names[speakers.model_speaker[index]]
            test_speaker = speakers.names[speakers.test_speaker[index]] or "(unknown)"
            rows.append([model, model_speaker, test, test_speaker, _format_score(values[index])])
        tables.append(Table(title, header, rows))
    return tables


def _build_single_system_table(system: Results) -> Table:
    """Build a table with one row for each metric of `system`."""
    cells = {
        METRIC_TITLES[metric]: _format_metric(system, metric)
        for metric in list_available_metrics([system])
    }
    cells |= _format_secondary_metrics(system)
    return Table("", ["", system.name], [[title, cell] for title, cell in cells.items()])


def _format_secondary_metrics(system: Results) -> dict[str, NumericCell]:
    """Return the formatted metrics of `system` that have no confidence interval, by title."""
    cells = {
        "ROCCH-EER": _format_rate(system.eer_rocch),
        "Min. primary cost": NumericCell(f"{system.min_primary_cost:.3f}"),
    }
    if system.primary_cost is not None:
        cells["Actual primary cost"] = NumericCell(f"{system.primary_cost:.3f}")
    for far, miss_rate in system.miss_at_far.items():
        cells[f"Misses at {100 * far:g}% FAR"] = _format_rate(miss_rate)
    for n, accuracy in (system.identification or {}).items():
        cells[f"Top-{n} accuracy"] = _format_rate(accuracy)
    return cells


def _format_metric(system: Results, metric: str) -> NumericCell:
    """Format `metric` of `system` with its confidence interval, or as ``-`` if undefined."""
    if not (system.targets and system.nontargets) or getattr(system, metric) is None:
        return _UNDEFINED
    return _format_estimate(metric, getattr(system, metric), system.interval(metric))


def _format_estimate(
    metric: str, value: float, interval: Interval | None, sign: str = ""
) -> NumericCell:
    """Format a value and its interval. `sign` is "+" for a difference."""
    if metric == "eer":
        scale, number_format = 100, f"{sign}.2f"
        unit = " points" if sign else "%"
    else:
        scale, number_format, unit = 1, f"{sign}.3f", ""
    bounds = [format(scale * bound, number_format) for bound in interval or ()]
    return NumericCell(format(scale * value, number_format) + unit, " to ".join(bounds))


def _format_rate(rate: float) -> NumericCell:
    """Format `rate` as a percentage with two decimals, or three if it is below 0.1%."""
    return NumericCell(f"{rate:.3%}" if 0 < rate < 0.001 else f"{rate:.2%}")


def _format_count(count: int) -> NumericCell:
    return NumericCell(f"{count:,}")


def _format_score(score: float) -> NumericCell:
    return NumericCell(f"{score:#.5g}")
