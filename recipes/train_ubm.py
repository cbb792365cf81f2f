"""Train Reynolds' GMM-UBM system, with every setting written out so that you can change it.

    python recipes/train_ubm.py DATA --out ubm.sid --components 512

DATA is a directory of audio, a manifest or a Kaldi data directory. Speaker labels are optional:
with 20 or more labelled speakers, the model also gets the thresholds that `verify` and `identify`
need. The result equals that of `speakerid train DATA --method gmm-ubm`. With two hours of
LibriSpeech and 512 components, expect an EER of 6 to 7% on the dev protocol.
"""

import argparse
import logging
from pathlib import Path

import speakerid as sid
from speakerid.parallel import configure_batch_process

# Any field of sid.Frontend is valid here. The sample rate defaults to that of the data.
FRONTEND = {
    "window": 0.025,
    "hop": 0.01,
    "preemphasis": 0.97,
    "scale": "mel",
    "n_cepstra": 20,
    "deltas": 2,
    "normalization": "mean-variance",
}


def train_model(data: Path, out: Path, components: int | None, calibrate: bool, seed: int) -> None:
    system = sid.train(
        data,
        out=out,
        method="gmm-ubm",
        frontends=[FRONTEND],
        n_components=components,
        start="split",  # Initialize by binary splitting of one Gaussian, or by "kmeans".
        adapt=("means",),  # The parameters that MAP adapts; also "weights" and "variances".
        relevance=10,  # The frame count at which speaker data and UBM have equal weight.
        top=5,  # The UBM components that are scored at each frame; None for all.
        calibrate=calibrate,
        seed=seed,
    )
    print(system.summary(), f"Saved as {out}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA", help="recordings of many speakers")
    parser.add_argument("--out", type=Path, required=True, help="the model file to write")
    parser.add_argument("--components", type=int, help="by default 512, or fewer for little data")
    parser.add_argument(
        "--no-calibrate", dest="calibrate", action="store_false", help="do not fit thresholds"
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("speakerid").setLevel(logging.INFO)
    configure_batch_process()
    try:
        train_model(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
