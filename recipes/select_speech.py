"""Make the directory that build_pretrained.py reads, from downloads of the public corpora.

    python recipes/select_speech.py --librispeech LibriSpeech --common-voice cv-corpus \\
        --speech-commands speech_commands --speechocean speechocean762 --out speech

LibriSpeech gives exactly the pretrained model's clips. The other corpora give a random selection
of the same type and size. docs/pretrained.md says where to get them.
"""

import argparse
import csv
import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
from librispeech import load_dev_protocol

import speakerid as sid
from speakerid.data.audio import read_pieces
from speakerid.data.recordings import Catalog
from speakerid.data.split import Split
from speakerid.data.tables import write_table

RATE = 16_000
TRAINING_CLIP_COUNT, MAX_CLIPS_PER_SPEAKER = 2500, 12  # Common Voice.
TEST_SPEAKER_COUNT, MIN_SPEAKERS_PER_LANGUAGE = 92, 8
WORDS = "yes", "no", "up", "down", "left", "right", "stop", "go"

type Speakers = dict[str, list[Path]]


def convert_to_flac(audio: Path | sid.Recording, target: Path) -> Path:
    """Resample `audio` to `RATE`, write it to the FLAC file `target`, and return `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    samples = np.concatenate(list(read_pieces(audio, RATE)))
    soundfile.write(target, samples.clip(-1, 1), RATE)
    return target


def write_librispeech(corpus: Path, out: Path) -> None:
    """Write the background and dev recordings of the LibriSpeech `corpus` under `out`."""
    background, dev = load_dev_protocol(corpus)
    for clip in background:
        convert_to_flac(clip, out / "background" / str(clip.speaker) / f"{clip.id}.flac")
    write_dev(dev, out)


def write_dev(dev: Split, out: Path) -> None:
    """Write the trial list, FLAC files and manifests of the split `dev` under `out`."""
    dev.trials.write(out / "dev-trials.txt")
    for subset, clips in ("enroll", dev.enroll), ("test", dev.test):
        rows = []
        for clip in clips:
            path = Path("dev", subset, clip.model or "", f"{clip.id}.flac")
            convert_to_flac(clip, out / path)
            rows.append([clip.id, path.as_posix(), clip.speaker, clip.session, clip.model])
        write_table(out / f"dev-{subset}.csv", rows, ["id", "path", "speaker", "session", "model"])


def write_enrollment_and_test(
    speakers: Speakers, enrollment_count: int, test_count: int, out: Path
) -> None:
    """Write each speaker's first clips to enroll/, and the following ones to test/."""
    for name, clips in speakers.items():
        for index, clip in enumerate(clips[: enrollment_count + test_count]):
            subset = "enroll" if index < enrollment_count else "test"
            convert_to_flac(clip, out / subset / name / f"{name}-{index}.flac")


def write_trials(directory: Path, groups: Iterable[Iterable[str]]) -> None:
    """Pair each model with the test clips of every speaker in its group."""
    test_clips_by_speaker = Catalog(sid.read_recordings(directory / "test")).models()
    sid.Trials.from_rows(
        (model, clip.id, model == test_speaker)
        for group in map(list, groups)
        for model in group
        for test_speaker in group
        for clip in test_clips_by_speaker[test_speaker]
    ).write(directory.with_name(f"{directory.name}-trials.txt"))


def read_common_voice_speakers(language: Path, rng: random.Random) -> Speakers:
    """Return the speakers of one Common Voice language, renamed and in random order."""
    clips = defaultdict(list)
    with (language / "validated.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            clips[row["client_id"]].append(language / "clips" / row["path"])
    return shuffle_and_rename(f"{language.name}-", clips.values(), 1, rng)


def shuffle_and_rename(
    prefix: str, clip_lists: Iterable[list[Path]], min_clips: int, rng: random.Random
) -> Speakers:
    """Return shuffled clip lists of at least `min_clips` clips, keyed by `prefix` and an index."""
    shuffled_lists = [
        rng.sample(sorted(clips), len(clips)) for clips in clip_lists if len(clips) >= min_clips
    ]
    rng.shuffle(shuffled_lists)
    return {f"{prefix}{index:04}": clips for index, clips in enumerate(shuffled_lists)}


def write_common_voice(corpus: Path, out: Path, rng: random.Random) -> None:
    """Write a quarter of the languages for calibration, and the rest for training."""
    languages = sorted(path.parent for path in corpus.rglob("validated.tsv"))
    if len(languages) < 2:
        raise sid.SpeakerIdError(
            f"{corpus}: has {len(languages)} validated.tsv files; expected at least 2 languages"
        )
    test_languages = languages[::4]
    write_common_voice_trials(test_languages, out, rng)
    write_common_voice_training(sorted({*languages} - {*test_languages}), out, rng)


def write_common_voice_trials(languages: list[Path], out: Path, rng: random.Random) -> None:
    """Write enrollment clips, test clips and same-language trials for `languages`."""
    speaker_count = max(TEST_SPEAKER_COUNT // len(languages), MIN_SPEAKERS_PER_LANGUAGE)
    speaker_groups = []
    for language in languages:
        speakers = read_common_voice_speakers(language, rng)
        eligible_speakers = [(name, clips) for name, clips in speakers.items() if len(clips) >= 5]
        selected_speakers = dict(eligible_speakers[:speaker_count])
        write_enrollment_and_test(selected_speakers, enrollment_count=3, test_count=2, out=out)
        speaker_groups.append(selected_speakers)
    write_trials(out, speaker_groups)


def write_common_voice_training(languages: list[Path], out: Path, rng: random.Random) -> None:
    """Write up to `TRAINING_CLIP_COUNT` clips, divided equally among `languages`."""
    for language in languages:
        remaining_count = TRAINING_CLIP_COUNT // len(languages)
        for name, clips in read_common_voice_speakers(language, rng).items():
            # The number of speakers matters more than the number of clips for each.
            count = min(
                rng.choice([1, 1, 1, 1, 1, 1, 2, 3, 5, MAX_CLIPS_PER_SPEAKER]), remaining_count
            )
            for index, clip in enumerate(clips[:count]):
                convert_to_flac(clip, out / "train" / name / f"{name}-{index}.flac")
                remaining_count -= 1


def write_speech_commands(corpus: Path, out: Path, rng: random.Random) -> None:
    """Write enrollment clips, test clips and trials for 78 speakers of Speech Commands."""
    clips = defaultdict(list)
    for path in sorted(path for word in WORDS for path in (corpus / word).glob("*.wav")):
        speaker = path.name.split("_")[0]  # File names are <speaker>_nohash_<number>.wav.
        clips[speaker].append(path)
    speakers = shuffle_and_rename("w", clips.values(), min_clips=11, rng=rng)
    selected_speakers = dict(islice(speakers.items(), 78))
    write_enrollment_and_test(selected_speakers, enrollment_count=7, test_count=4, out=out)
    write_trials(out, [selected_speakers])


def write_speechocean(corpus: Path, out: Path, rng: random.Random) -> None:
    """Write 5 enrollment and 3 test clips for each of 60 speakers of speechocean762."""
    clip_lists = (
        list(directory.iterdir()) for directory in sorted((corpus / "WAVE").glob("SPEAKER*"))
    )
    speakers = shuffle_and_rename("f", clip_lists, min_clips=8, rng=rng)
    selected_speakers = dict(islice(speakers.items(), 60))
    write_enrollment_and_test(selected_speakers, enrollment_count=5, test_count=3, out=out)


def select_corpora(
    librispeech: Path, common_voice: Path, speech_commands: Path, speechocean: Path, out: Path
) -> None:
    """Write the selected recordings of all four corpora under `out`."""
    rng = random.Random(0)
    out.mkdir(parents=True, exist_ok=True)
    write_librispeech(librispeech, out)
    write_common_voice(common_voice, out / "voices", rng)
    write_speech_commands(speech_commands, out / "words", rng)
    write_speechocean(speechocean, out / "foreign", rng)
    print(f"Next: python recipes/build_pretrained.py {out} --sounds SOUNDS --out MODEL")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for corpus in "librispeech", "common-voice", "speech-commands", "speechocean":
        parser.add_argument(f"--{corpus}", type=Path, required=True, help="its unpacked directory")
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    try:
        select_corpora(**vars(parser.parse_args()))
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
