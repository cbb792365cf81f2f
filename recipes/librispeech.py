"""Train, enroll, score and report the EER on LibriSpeech (https://www.openslr.org/12).

    python recipes/librispeech.py path/to/LibriSpeech --method gmm-ubm
    python recipes/librispeech.py path/to/LibriSpeech --train train-clean-360 --test test-clean
    python recipes/librispeech.py path/to/LibriSpeech/dev-clean

With train-clean-100, dev-clean and dev-other in the directory, the first runs the dev protocol of
113,182 trials. Expect an EER of about 7% or less with gmm-ubm, and a lower one by default.

Otherwise the lists are generated from the directory. By default, train-* subsets are for training
and the others for testing. If that leaves either set empty, each gets half of the speakers.
"""

import argparse
import csv
import re
from dataclasses import replace
from pathlib import Path

import speakerid as sid
from speakerid.data.recordings import Catalog, Recording
from speakerid.data.split import Split
from speakerid.data.trials import Trials
from speakerid.errors import SpeakerIdError, format_truncated_list, warn

LIST_DIRECTORY = Path(__file__).resolve().parents[1] / "data_manifests" / "librispeech"
DEV_SUBSETS = "train-clean-100", "dev-clean", "dev-other"


def read_protocol_list(corpus: Path, name: str) -> list[Recording]:
    """Return the recordings in the dev protocol's list `name`, with paths under `corpus`.

    The chapter is used as the session. Enrollment has one model per speaker and chapter.
    """
    recordings = []
    for row in csv.DictReader((LIST_DIRECTORY / f"{name}.csv").read_text().splitlines()):
        speaker, chapter, _ = row["id"].split("-")
        recordings.append(
            Recording(
                row["id"],
                corpus / row["subset"] / speaker / chapter / f"{row['id']}.flac",
                speaker=speaker,
                session=chapter,
                model=f"{speaker}-{chapter}" if name == "dev-enroll" else None,
                start=float(row["start"]),
                end=float(row["end"]),
                columns=row,
            )
        )
    return recordings


def create_dev_trials(enroll: list[Recording], test: list[Recording]) -> Trials:
    """Pair each model with every test utterance of the same sex from another chapter."""
    return Trials.from_rows(
        (model, clip.id, clip.speaker == enrollment.speaker)
        for model, (enrollment, *_) in Catalog(enroll).models().items()
        for clip in test
        if clip.sex == enrollment.sex
        and (clip.speaker, clip.session) != (enrollment.speaker, enrollment.session)
    )


def load_dev_protocol(corpus: Path) -> tuple[list[Recording], Split]:
    """Return the training data and the split of the dev protocol."""
    background = read_protocol_list(corpus, "background")
    enroll = read_protocol_list(corpus, "dev-enroll")
    test = read_protocol_list(corpus, "dev-test")
    paths = [recording.path for recording in background + enroll + test]
    if missing_paths := [path for path in paths if not path.exists()]:
        raise SpeakerIdError(
            f"{corpus}: lacks {format_truncated_list(missing_paths, max_count=1)} of the dev "
            "protocol's audio files; complete the download, or pass --train and --test"
        )
    return background, Split(enroll, test, create_dev_trials(enroll, test), cross_session=True)


def is_subset_directory(directory: Path) -> bool:
    """Return whether `directory` has LibriSpeech's <speaker>/<chapter>/<utterance> layout."""
    return any(path.is_file() for path in directory.glob("[0-9]*/[0-9]*/*-*-*"))


def read_sexes(subset: Path) -> dict[str, str]:
    """Read the speakers' sexes from SPEAKERS.TXT (lines such as ``19 | F | train-clean-100``)."""
    for path in subset / "SPEAKERS.TXT", subset.absolute().parent / "SPEAKERS.TXT":
        if path.exists():
            text = path.read_text("utf-8-sig", errors="replace").lower()
            return dict(re.findall(r"^\s*(\d+)\s*[|,;\s]\s*([fm])\b", text, re.MULTILINE))
    return {}


def read_subsets(subsets: list[Path]) -> list[Recording]:
    """Return the recordings in the `subsets` directories, with a ``sex`` column."""
    recordings = []
    for subset in subsets:
        sexes = read_sexes(subset)
        for recording in sid.read_recordings(subset):
            recordings.append(
                replace(recording, columns={"sex": sexes.get(str(recording.speaker), "")})
            )
    return recordings


def split_by_speaker(recordings: list[Recording]) -> tuple[list[Recording], list[Recording]]:
    """Return the training and the test recordings, each with half of the speakers."""
    # Sorting by sex before alternating puts both sexes in both halves.
    speakers_by_sex = sorted(
        {(recording.sex or "", str(recording.speaker)) for recording in recordings}
    )
    test_speakers = {speaker for _, speaker in speakers_by_sex[::2]}
    return (
        [recording for recording in recordings if recording.speaker not in test_speakers],
        [recording for recording in recordings if recording.speaker in test_speakers],
    )


def create_protocol(
    corpus: Path, train: list[str], test: list[str]
) -> tuple[list[Recording], Split]:
    """Return the training recordings, and cross-chapter same-sex trials of held-out speakers.

    `train` and `test` name subsets of `corpus`. By default, ``train*`` subsets are for training.
    """
    subsets = (
        [corpus]
        if is_subset_directory(corpus)
        else sorted(filter(is_subset_directory, corpus.glob("*/")))
    )
    if not (subsets or train or test):
        raise SpeakerIdError(
            f"{corpus}: contains no LibriSpeech subset; the recipe needs train-clean-100, "
            "dev-clean and dev-other, or another subset directory"
        )
    unassigned_subsets = [path for path in subsets if path.name not in train + test]
    training_subsets = [path for path in unassigned_subsets if path.name.startswith("train")]
    background = read_subsets([corpus / name for name in train] or training_subsets)
    test_recordings = read_subsets(
        [corpus / name for name in test] or sorted({*unassigned_subsets} - {*training_subsets})
    )

    test_speakers = {recording.speaker for recording in test_recordings}
    training_recordings = [
        recording for recording in background if recording.speaker not in test_speakers
    ]
    if not (training_recordings and test_recordings):
        training_recordings, test_recordings = split_by_speaker(test_recordings or background)

    same_sex = all(recording.sex for recording in test_recordings)
    if not same_sex:
        warn("SPEAKERS.TXT is missing or incomplete, so cross-sex trials will lower the EER")
    return training_recordings, sid.split_trials(test_recordings, same_sex=same_sex)


def run_experiment(
    corpus: Path,
    out: Path,
    train: list[str] | None = None,
    test: list[str] | None = None,
    **settings: str,
) -> None:
    """Train a system, score the trials and print the EER. Output files are written to `out`."""
    if not (train or test) and all((corpus / name).is_dir() for name in DEV_SUBSETS):
        background, split = load_dev_protocol(corpus)
    else:
        background, split = create_protocol(corpus, train or [], test or [])
        print(f"Lists made from {corpus}: not the dev protocol, so its figures do not apply")
    split.write(out)

    system = sid.train(background, **settings)
    system.save(out / "model.sid")

    scores = system.score(split.trials, enroll=split.enroll, test=split.test)
    scores.write(out / "scores.txt")

    result = sid.evaluate(scores)
    print(f"EER {result.eer:.2%}, minDCF {result.min_dcf:.3f}; model and scores are in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "corpus", type=Path, help="the unpacked LibriSpeech directory, or one subset"
    )
    parser.add_argument(
        "--train", action="append", metavar="SUBSET", help="a training subset; repeatable"
    )
    parser.add_argument(
        "--test", action="append", metavar="SUBSET", help="a test subset; repeatable"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("librispeech-dev"), help="output directory"
    )
    parser.add_argument("--method", default=argparse.SUPPRESS, help="as for speakerid train")
    try:
        run_experiment(**vars(parser.parse_args()))
    except SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
