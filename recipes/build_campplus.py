"""Rebuild the packaged backend for CAM++: its mean embedding, WCCN transform and cohort.

    python recipes/build_campplus.py SPEECH campplus.onnx

SPEECH holds `background/` and `voices/train/`, with one directory for each speaker. The backend
does not depend on the pretrained model. Building it takes about five minutes on two cores.
"""

import argparse
from pathlib import Path

from pretrained_corpora import list_sounds

import speakerid as sid
from speakerid.augmentation.channels import read_sounds
from speakerid.calibration.network_cohort import fit_network_backend
from speakerid.data.recordings import Catalog
from speakerid.files import atomic_write
from speakerid.formats import archive
from speakerid.formats.model import KnownNetworkRecord
from speakerid.parallel import Workers
from speakerid.scoring import networks
from speakerid.scoring.fusion import FusedStream
from speakerid.streams import OnnxStream
from speakerid.streams.network import Network


def build_backend(speech: Path, source: str, sounds_directory: Path | None) -> KnownNetworkRecord:
    network = Network.open(source)
    speakers = [
        recordings
        for directory in (speech / "background", speech / "voices" / "train")
        for recordings in Catalog(sid.read_recordings(directory)).models().values()
    ]
    paths = list_sounds(sounds_directory or speech.absolute().parent / "sounds")
    sounds = read_sounds(paths[0]), read_sounds(paths[1])
    unfitted = FusedStream(OnnxStream.from_network(network))
    fusion = networks.replace_network_stream(sid.load().fusion, unfitted)
    fitted = networks.get_network_stream(
        fit_network_backend(fusion, speakers, sounds, 0, Workers())
    )
    if not fitted.cohort:
        raise sid.SpeakerIdError(f"{speech}: has too few speakers for a cohort")
    stream = fitted.stream
    return KnownNetworkRecord(
        network.signature, stream.centre, stream.whitening, fitted.store().cohort
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("speech", type=Path, help="the directory of training speech")
    parser.add_argument("source", metavar="network", help="CAM++: a file, or hf://OWNER/REPO/FILE")
    parser.add_argument(
        "--sounds", dest="sounds_directory", type=Path, help="by default `sounds`, beside SPEECH"
    )
    Workers.may_fork = True  # This program starts no threads.
    try:
        record = build_backend(**vars(parser.parse_args()))
        with atomic_write(networks.CAMPPLUS_COHORT_PATH) as temporary_path:
            temporary_path.write_bytes(archive.dumps(record))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Saved {networks.CAMPPLUS_COHORT_PATH}")


if __name__ == "__main__":
    main()
