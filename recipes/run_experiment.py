"""Compare systems, from two directories of audio to EERs and a report.

    python recipes/run_experiment.py BACKGROUND SPEAKERS --out results \\
        --method gmm-ubm --components 64 128 256 --relevance 4 16

Each system is trained on BACKGROUND. SPEAKERS holds other speakers as <speaker>/<session>/*.wav;
each is enrolled from half of the sessions and tested on the rest. A second run with the same
--out computes only what is new.
"""

import argparse
import logging
from pathlib import Path

import speakerid as sid


def compare_systems(background: Path, speakers: Path, out: Path, **options: list | None) -> None:
    # Any other setting can be added to the grid, as in {"n_cepstra": [13, 20], "norm": ["z", "t"]}.
    grid = {name: values for name, values in options.items() if values}
    experiment = sid.run_experiment(background, speakers, vary=grid, out=out)
    print(experiment.summary(), f"Report: {experiment.report_path}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("background", type=Path, help="training recordings of many speakers")
    parser.add_argument("speakers", type=Path, help="a directory with a subdirectory per speaker")
    parser.add_argument("--out", type=Path, default=Path("experiment"), help="output directory")
    parser.add_argument("--method", nargs="+", default=["isv"], help="isv, gmm-ubm or ivector")
    parser.add_argument("--components", nargs="+", type=int, help="UBM sizes")
    parser.add_argument("--relevance", nargs="+", type=float, help="MAP relevance factors")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("speakerid").setLevel(logging.INFO)
    try:
        compare_systems(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
