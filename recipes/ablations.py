"""Repeat the ablations of Reynolds, Quatieri and Dunn (2000), changing one setting at a time.

    python recipes/ablations.py background.csv dev-trials.txt dev-enroll.csv dev-test.csv \\
        --out ablations

On the LibriSpeech dev protocol (data_manifests/README.md), expect an EER of 6 to 7% for the
baseline. docs/experiments.md has a table of results.
"""

import argparse
import logging
from pathlib import Path

import speakerid as sid

BASELINE = {"components": 512, "adapt": "means", "relevance": 10, "top": 5, "norm": "none"}
ABLATIONS = [
    {},  # The baseline comes first, so that the paired tests compare the others with it.
    {"components": [32, 128, 2048]},
    {"adapt": ["weights", "variances", "means+weights", "means+variances"]},
    {"adapt": ["means+weights+variances"]},
    {"relevance": [2, 16, 32]},
    {"top": [1, 20]},
    {"norm": ["z", "t", "s"]},
]


def run_ablations(corpus: Path, trials: Path, enroll: Path, test: Path, out: Path) -> None:
    """Train and evaluate each configuration in `ABLATIONS`, and write the report to `out`."""
    experiment = sid.run_experiment(
        corpus, trials=trials, enroll=enroll, test=test, vary=ABLATIONS, out=out, **BASELINE
    )
    print(experiment.summary(), f"Report: {experiment.report_path}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="the training recordings")
    parser.add_argument("trials", type=Path, help="a labelled trial list")
    parser.add_argument("enroll", type=Path, help="the enrollment recordings")
    parser.add_argument("test", type=Path, help="the test recordings")
    parser.add_argument("--out", type=Path, default=Path("ablations"), help="output directory")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("speakerid").setLevel(logging.INFO)
    try:
        run_ablations(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
