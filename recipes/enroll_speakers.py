"""Enroll speakers from directories of audio, then identify the speaker of other recordings.

    python recipes/enroll_speakers.py family/ doorbell.m4a call.wav --db home.db

family/ has a subdirectory for each speaker. A second run enrolls only the new recordings.
"""

import argparse
from pathlib import Path

import speakerid as sid
from speakerid.data.recordings import Catalog


def enroll_and_identify(speakers: Path, audio: list[Path], db: Path, model: Path | None) -> None:
    database = sid.SpeakerDatabase(db, model)
    recordings_by_speaker = Catalog(sid.read_recordings(speakers)).models()
    if not recordings_by_speaker:
        raise sid.SpeakerIdError(f"{speakers}: has no speakers; expected a subdirectory for each")
    database.enroll_all(recordings_by_speaker, on_done=print)

    for path in audio:
        # `far` is the probability that an impostor gets any name, for any number of speakers.
        print(database.identify(path, far=0.01, top=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("speakers", type=Path, help="a directory with a subdirectory per speaker")
    parser.add_argument("audio", type=Path, nargs="*", help="recordings to identify")
    parser.add_argument("--db", type=Path, default=Path("speakers.db"), help="the database file")
    parser.add_argument("--model", type=Path, help="by default, the pretrained model")
    try:
        enroll_and_identify(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
