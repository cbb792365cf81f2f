"""`run_experiment`: from a corpus and a grid of settings to a report."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from speakerid.data.recordings import Data, Recording, read_recordings
from speakerid.data.split import SPLIT_FILE_NAMES, Split, check_manifest_compatible, split_trials
from speakerid.data.trials import Trials, read_trials
from speakerid.errors import Remedy, SpeakerIdError, warn
from speakerid.evaluation import Evaluation, evaluate
from speakerid.evaluation.labels import format_settings, list_varied_settings
from speakerid.evaluation.plots import save_setting_plot
from speakerid.experiments.cached_scoring import CachedScorer
from speakerid.experiments.grid import Configuration, Grid, expand_grids, format_value
from speakerid.features.store import Store
from speakerid.files import PathLike, atomic_write, check_output
from speakerid.system import System
from speakerid.training import train

REPORT_NAME = "report.html"
TABLE_NAMES = "results.csv", "results.md", "results.tex"
PLOT_FORMATS = "pdf", "svg"
_MARKER_NAME = ".speakerid-experiment"
_OUTPUT_NAMES = REPORT_NAME, *TABLE_NAMES, *SPLIT_FILE_NAMES, "models", "scores", "plots", "cache"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    """The results of `run_experiment`.

    Attributes
    ----------
    evaluations
        One for each system, in grid order. Its `varied_settings` identify the system.
    directory
        The output directory.
    """

    evaluations: list[Evaluation]
    directory: Path

    @property
    def report_path(self) -> Path:
        """The HTML report."""
        return self.directory / REPORT_NAME

    def summary(self) -> str:
        """Return the tables that ``speakerid experiment`` prints."""
        baseline, *others = self.evaluations
        return baseline.summary(*others)


def run_experiment(
    corpus: Data,
    speakers: Data | None = None,
    *,
    out: PathLike,
    vary: Grid | Sequence[Grid] = (),
    trials: Trials | PathLike | None = None,
    enroll: Data | None = None,
    test: Data | None = None,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: Any = None,
    **settings: Any,
) -> Experiment:
    """Train, score and evaluate every combination of settings, and write one report.

    Parameters
    ----------
    corpus
        The training recordings.
    speakers
        Labelled recordings of other speakers, which `split_trials` turns into trials.
    out
        The output directory. Another call with the same `out` reuses its cached results.
    vary
        A list of values for each setting, or several such grids.
    trials, enroll, test
        A labelled trial list and its recordings, instead of `speakers`.
    **settings
        Values for all systems. `method` defaults to "gmm-ubm".

    Raises
    ------
    SpeakerIdError
        Before any training, if a setting, an input or `out` is invalid.
    """
    grids = [vary] if isinstance(vary, Mapping) else vary
    configurations, varied_names = expand_grids(grids, {"seed": seed, **settings})
    directory = Path(out)
    _check_output_directory(directory, writes_lists=speakers is not None)
    training_recordings = read_recordings(corpus)
    protocol = _read_protocol(speakers, trials, enroll, test, seed)
    _warn_about_overlap(training_recordings, [*protocol.enroll, *protocol.test])

    store = Store((directory / "cache").absolute())
    worker_options = {"jobs": jobs, "scheduler": scheduler}
    scorer = CachedScorer(protocol.trials, protocol.enroll, protocol.test, store, **worker_options)
    with atomic_write(directory / _MARKER_NAME) as temporary_path:
        temporary_path.write_text("`speakerid experiment` may overwrite its results here.\n")
    store.directory.mkdir(0o700, exist_ok=True)
    if speakers is not None:
        _write_lists(protocol, directory)

    evaluations: dict[str, Evaluation] = {}
    with _suppress_repeated_messages():
        for number, configuration in enumerate(configurations, 1):
            description = format_settings(_get_label_settings(configuration, varied_names))
            log.info("System %d of %d: %s", number, len(configurations), description or "baseline")
            options = configuration.to_training_options() | worker_options
            system = train(training_recordings, store=store.directory, calibrate=False, **options)
            label_settings = _get_label_settings(configuration, varied_names, system)
            label = format_settings(label_settings) or system.method
            if label not in evaluations:  # Two grids may produce the same system via defaults.
                evaluation = _evaluate_system(system, label, scorer, protocol, directory)
                evaluations[label] = replace(evaluation, varied_settings=label_settings)

    systems = list(evaluations.values())
    experiment = Experiment(
        _label_against_baseline(systems) if len(grids) > 1 else systems, directory
    )
    _write_results(experiment)
    return experiment


def _check_output_directory(directory: Path, writes_lists: bool) -> None:
    """Raise if an output would overwrite a file that no earlier experiment created."""
    check_output(directory / REPORT_NAME)
    if (directory / _MARKER_NAME).exists():
        return
    for name in _OUTPUT_NAMES:
        if (directory / name).exists() and (writes_lists or name not in SPLIT_FILE_NAMES):
            raise SpeakerIdError(
                f"{directory / name}: the path exists and was not created by an earlier experiment",
                remedy=Remedy("out", "to choose another output directory"),
            )


def _read_protocol(
    speakers: Data | None,
    trials: Trials | PathLike | None,
    enroll: Data | None,
    test: Data | None,
    seed: int,
) -> Split:
    """Split `speakers` into trials, or read the given trial list and its recordings."""
    if speakers is not None and trials is None and enroll is None and test is None:
        return split_trials(speakers, seed=seed)
    if speakers is not None or trials is None or enroll is None or test is None:
        raise SpeakerIdError("expected either speakers, or all three of trials, enroll and test")
    trials = trials if isinstance(trials, Trials) else read_trials(trials)
    if trials.labels is None or trials.labels.all() or not trials.labels.any():
        name = trials.source or "trials"
        raise SpeakerIdError(
            f"{name}: the trial list is unlabelled or has only one class; "
            "expected both target and nontarget trials"
        )
    return Split(read_recordings(enroll), read_recordings(test), trials, cross_session=False)


def _warn_about_overlap(training: list[Recording], evaluation: list[Recording]) -> None:
    """Warn if any of the `evaluation` recordings is also one of the `training` recordings."""

    def get_source(recording: Recording) -> object:
        """Return `Recording.source` with the path resolved, as a key for set comparison."""
        return replace(recording, path=recording.path.resolve()).source

    if overlap_count := len(set(map(get_source, training)) & set(map(get_source, evaluation))):
        warn(
            f"{overlap_count:,} enrollment or test recordings are also in the training corpus, "
            "so the error rates are not valid for unseen speakers"
        )


def _write_lists(split: Split, directory: Path) -> None:
    """Write the trial list, and the manifests unless the recordings are commands or archives."""
    try:
        check_manifest_compatible([*split.enroll, *split.test])
    except SpeakerIdError:
        split.trials.write(directory / SPLIT_FILE_NAMES[-1])
    else:
        split.write(directory)


@contextmanager
def _suppress_repeated_messages() -> Iterator[None]:
    """Deduplicate the warnings and `Store` log records, which repeat for every system."""
    seen_messages: set[str] = set()
    show_warning, store_log = warnings.showwarning, logging.getLogger(Store.__module__)

    def is_new_message(text: str) -> bool:
        """Record `text` in `seen_messages`, and return whether it is its first occurrence."""
        is_new = text not in seen_messages
        seen_messages.add(text)
        return is_new

    def is_new_record(record: logging.LogRecord) -> bool:
        return is_new_message(record.getMessage())

    def show_new_warning(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if is_new_message(str(message)):
            show_warning(message, *arguments, **options)

    warnings.showwarning = show_new_warning
    store_log.addFilter(is_new_record)
    try:
        yield
    finally:
        store_log.removeFilter(is_new_record)
        warnings.showwarning = show_warning


def _label_against_baseline(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Shorten each label to the settings that differ from those of the first system."""
    baseline, *others = evaluations
    relabelled = [replace(baseline, name="baseline")]
    for evaluation in others:
        changes = {
            name: value
            for name, value in evaluation.varied_settings.items()
            if baseline.varied_settings.get(name) != value
        }
        relabelled.append(replace(evaluation, name=format_settings(changes) or evaluation.name))
    return relabelled


def _get_label_settings(
    configuration: Configuration, varied_names: list[str], system: System | None = None
) -> dict[str, str]:
    """Return the varied settings as strings, with default values taken from `system`."""
    settings = system.list_settings() if system else {}
    settings |= {name: format_value(value) for name, value in configuration.settings.items()}
    return {name: settings[name] for name in varied_names if name in settings}


def _evaluate_system(
    system: System, label: str, scorer: CachedScorer, protocol: Split, directory: Path
) -> Evaluation:
    """Score the trials, save the model and its scores, and evaluate them."""
    file_stem = re.sub(r"[^\w.+-]+", "_", label.replace("=", "-"))
    system.save(directory / "models" / f"{file_stem}.sid")
    scores_path = directory / "scores" / f"{file_stem}.txt"
    scores = replace(scorer.score(system), source=str(scores_path))
    scores.write(scores_path)
    # Unscored trials count as rejected, so that all systems are evaluated on the same trials.
    evaluation = evaluate(
        scores, missing="reject", enroll=protocol.enroll, test=protocol.test, by=(), name=label
    )
    log.info("EER %.2f%%", 100 * evaluation.eer)
    return evaluation


def _write_results(experiment: Experiment) -> None:
    """Write the result tables, the plots and the HTML report to ``experiment.directory``."""
    directory, systems = experiment.directory, experiment.evaluations
    baseline, *others = systems
    for name in TABLE_NAMES:
        baseline.write_table(directory / name, *others)
    for image_format in PLOT_FORMATS:
        baseline.save_plot(directory / "plots" / f"det.{image_format}", *others)
        for setting in list_varied_settings(systems):
            path = directory / "plots" / f"eer-by-{setting}.{image_format}"
            save_setting_plot(path, setting, systems)
    baseline.write_report(experiment.report_path, *others)
