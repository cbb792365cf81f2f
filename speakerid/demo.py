"""Training, scoring and evaluation on synthetic speech, with no data and no network access."""

import logging
from pathlib import Path

from speakerid.data.split import split_trials
from speakerid.data.synthetic import write_corpus
from speakerid.errors import SpeakerIdError
from speakerid.evaluation import Evaluation, evaluate
from speakerid.files import atomic_write
from speakerid.training import train

README_PREFIX = b"Made by `speakerid demo`."

log = logging.getLogger(__name__)


def run_demo(output_directory: Path) -> Evaluation:
    """Synthesize two corpora, then train, score and evaluate, writing to `output_directory`.

    Raises
    ------
    SpeakerIdError
        If `output_directory` is neither new, empty nor the output of an earlier demo.
    """
    readme_path = output_directory / "README.txt"
    is_demo_output = readme_path.is_file() and readme_path.read_bytes().startswith(README_PREFIX)
    is_occupied = output_directory.is_file() or any(output_directory.glob("*"))
    if is_occupied and not is_demo_output:
        raise SpeakerIdError(f"{output_directory}: is not empty; expected a new or empty directory")
    with atomic_write(readme_path) as temporary_path:
        temporary_path.write_bytes(README_PREFIX + b" All speech in this directory is synthetic.\n")

    log.info("Synthesizing 30 background speakers and 20 evaluation speakers.")
    background_corpus = write_corpus(
        output_directory / "background", speakers=30, sessions=2, clips=2, seconds=4, seed=1
    )
    evaluation_corpus = write_corpus(
        output_directory / "people", speakers=20, sessions=4, clips=3, seconds=3, seed=2
    )

    system = train(background_corpus, method="gmm-ubm")
    system.save(output_directory / "model.sid")

    split = split_trials(evaluation_corpus)
    split.write(output_directory)
    scores = system.score(split.trials, enroll=split.enroll, test=split.test)
    scores.write(output_directory / "scores.txt")

    evaluation = evaluate(scores, enroll=split.enroll, test=split.test, name="demo")
    title = "speakerid demo on synthetic speech"
    evaluation.write_report(output_directory / "report.html", title=title)
    return evaluation
