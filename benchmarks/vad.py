"""The learned VAD against Silero VAD: rejection rates, frame errors and speed.

    SPEAKERID_TEST_DATA=DIRECTORY python benchmarks/vad.py [rejections|adjacent|meetings|speed]

Silero runs in sherpa-onnx, and is skipped unless both are installed:
``pip install sherpa-onnx; pip install --no-deps silero-vad``.
"""

import csv
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soxr
from common import (
    ROOT,
    TIMING_COLUMNS,
    get_speech_directory,
    measure_interleaved,
    print_header,
    print_row,
    print_timing,
    run_benchmarks,
)
from scipy import ndimage
from threadpoolctl import threadpool_limits
lazy import sherpa_onnx

from speakerid.data.audio import read_pieces
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.features.frontend import create_preprocessor
from speakerid.features.utterance import Utterance
from speakerid.features.vad import LearnedVad
from speakerid.timelines.reading import read_timeline

RATE, HOP = 16_000, 160
PREPROCESSOR = create_preprocessor(RATE, LearnedVad())
SONG_NAME = "song-lets-go-fishin.opus"


def detect_with_speakerid(samples, range_db=np.inf):
    """Return the (n_frames,) mask of speech frames at most `range_db` below the speech level.

    The mask is all false if the utterance is rejected.
    """
    utterance = Utterance(samples, PREPROCESSOR)
    is_in_range = utterance.loudness > utterance.level - range_db
    return utterance.is_speech & is_in_range & (utterance.rejection_reason is None)


@cache
def load_silero():
    """Return the Silero VAD, with the same minimum speech duration as speakerid."""
    config = sherpa_onnx.VadModelConfig(sample_rate=RATE, num_threads=1)
    package = Path(find_spec("silero_vad").origin).parent  # Importing it would load PyTorch.
    config.silero_vad.model = str(package / "data" / "silero_vad.onnx")
    config.silero_vad.min_speech_duration = PREPROCESSOR.min_seconds
    config.silero_vad.min_silence_duration = 0.2
    return sherpa_onnx.VoiceActivityDetector(config, buffer_size_in_seconds=200)


def detect_with_silero(samples):
    """Return Silero's (n_frames,) speech mask for (n_samples,) `samples`."""
    detector = load_silero()
    detector.reset()
    for start in range(0, len(samples), 512):
        detector.accept_waveform(samples[start : start + 512])
    detector.flush()
    is_speech = np.zeros(len(samples) // HOP, bool)
    while not detector.empty():
        start = detector.front.start
        is_speech[start // HOP : (start + len(detector.front.samples)) // HOP] = True
        detector.pop()
    return is_speech


DETECTORS = {"speakerid": detect_with_speakerid}
if find_spec("silero_vad") and find_spec("sherpa_onnx"):
    DETECTORS["Silero"] = detect_with_silero


@cache
def read_samples(path):
    return np.concatenate(list(read_pieces(path, RATE)))


def list_speech_files(corpus_name):
    """Return the sorted audio paths of the corpus `corpus_name`."""
    paths = (get_speech_directory() / corpus_name).rglob("*")
    return sorted(path for path in paths if path.suffix in (".opus", ".wav"))


def read_speech_clips(corpus_name, step=1):
    """Return the samples of every `step`-th file of the corpus `corpus_name`."""
    return [read_samples(path) for path in list_speech_files(corpus_name)[::step]]


def list_sound_files(category, use):
    """Return the files of the sound `category` that the manifest marks for `use`."""
    paths = []
    for row in csv.DictReader((ROOT / "data_manifests" / "sounds.csv").read_text().splitlines()):
        if row["use"] == use and row["path"].startswith(category):
            path = get_speech_directory().parent / "sounds" / row["path"]
            paths += sorted(path.iterdir()) if path.is_dir() else [path]
    return paths


def split_into_clips(paths, seconds=5):
    """Split the audio files `paths` into clips of `seconds`, discarding each remainder."""
    clip_length = seconds * RATE
    return [
        samples[start : start + clip_length]
        for samples in map(read_samples, paths)
        for start in range(0, len(samples) - clip_length + 1, clip_length)
    ]


def read_test_sounds(category):
    """Return 5 s clips of the test sounds in `category`, excluding the song with vocals."""
    return split_into_clips(
        path for path in list_sound_files(category, "test") if path.name != SONG_NAME
    )


def crop_loudest_second(samples):
    """Return the 1 s excerpt of `samples` that is centered on the peak short-time energy."""
    start = ndimage.uniform_filter1d(samples**2, RATE // 2).argmax() - RATE // 2
    return samples[np.clip(start, 0, len(samples) - RATE) :][:RATE]


def scale_to_snr(noise, speech, snr_db):
    """Scale `noise` so that its power is `snr_db` below the power of `speech`."""
    return noise * np.float32(speech.std() / (noise.std() + 1e-9) * 10 ** (-snr_db / 20))


def mix_at_snr(clips, noises, snr_db):
    """Add one of `noises` to each of `clips` at an SNR of `snr_db`."""
    return [
        speech + scale_to_snr(noises[index % len(noises)][: len(speech)], speech, snr_db)
        for index, speech in enumerate(clips)
    ]


def print_rates(label, measure_rate):
    """Print a table row with ``measure_rate(detect)`` for each of `DETECTORS`."""
    print_row(label, *(f"{measure_rate(detect):.1%}" for detect in DETECTORS.values()))


def measure_rejection_rate(clips, detect):
    """Return the fraction of `clips` in which `detect` finds no speech frame."""
    return np.mean([not detect(samples).any() for samples in clips])


def print_rejection_rates():
    """Print each detector's rejection rate on speech and nonspeech clip sets."""
    print_header("clips rejected as no-speech", *DETECTORS)
    music, ambience = read_test_sounds("music"), read_test_sounds("ambience")
    event_paths = list_sound_files("events", "test")
    events = list(map(read_samples, event_paths))
    sentences = read_speech_clips("dev/test", 8)
    clip_sets = {
        "`dev`, every fourth clip": read_speech_clips("dev/test", 4),
        "`voices`": read_speech_clips("voices/test"),
        **{f"`{name}`": read_speech_clips(name) for name in ("actors", "words", "digits")},
        "`telephone`": read_speech_clips("telephone/test"),
        "`dev` at 8 kHz": [soxr.resample(soxr.resample(clip, 2, 1), 1, 2) for clip in sentences],
        "`dev` 5 dB above music": mix_at_snr(sentences, music, 5),
        "`dev` in ambience at 0 dB SNR": mix_at_snr(sentences, ambience, 0),
        "Synthetic speakers": [
            SyntheticSpeaker.from_seed(seed).synthesize(2, seed) for seed in range(100)
        ],
        "Events of held-out classes": events,
        **{
            f"Of those, {name}": [
                read_samples(event_path)
                for event_path in event_paths
                if event_path.parent.name == name
            ]
            for name in sorted({path.parent.name for path in event_paths})
        },
        "The loudest second of each": list(map(crop_loudest_second, events)),
        "Events of training classes": list(map(read_samples, list_sound_files("events", "train"))),
        "Instrumental music": music,
        "Ambience": ambience,
        "A song": split_into_clips([get_speech_directory().parent / "sounds/music" / SONG_NAME]),
    }
    for name, clips in clip_sets.items():
        print_rates(f"{name} ({len(clips)})", partial(measure_rejection_rate, clips))


def measure_false_alarm_energy(sounds, detect):
    """Return the mean fraction of a sound's energy labelled as speech when speech follows it."""
    fractions = []
    for index, speech in enumerate(read_speech_clips("dev/test", 16)):
        sound = scale_to_snr(sounds[index * 7 % len(sounds)], speech, 0)
        last_audible = np.flatnonzero(np.abs(sound) > speech.std() / 10)[-1]
        n_frames = min(last_audible // HOP + 1, len(sound) // HOP)
        sound = sound[: n_frames * HOP]
        energies = (sound.reshape(n_frames, HOP) ** 2).sum(axis=1)
        fractions.append(energies @ detect(np.r_[sound, speech])[:n_frames] / energies.sum())
    return np.mean(fractions)


def print_adjacent_sound_errors():
    """Print each detector's false-alarm energy on sounds that directly precede speech."""
    print_header("energy kept of a sound right before the speech", *DETECTORS)
    for category in "events", "music":
        print_rates(
            category.capitalize(), partial(measure_false_alarm_energy, read_test_sounds(category))
        )


def measure_meeting_errors(detect, gap_frames=100, collar_frames=25):
    """Return the miss and false-alarm rates, relative to speech outside overlaps and collars."""
    n_missed = n_false_alarms = n_speech = 0
    for path in list_speech_files("meetings"):
        is_detected = detect(read_samples(path))
        is_detected |= ndimage.binary_closing(is_detected, np.ones(gap_frames))
        speaker_counts = np.zeros(len(is_detected), int)
        is_scored = np.ones(len(is_detected), bool)
        for segment in read_timeline(path.with_suffix(".rttm")).segments:
            start, end = round(100 * segment.start), round(100 * segment.end)
            speaker_counts[start:end] += 1
            for boundary in start, end:
                is_scored[max(boundary - collar_frames, 0) : boundary + collar_frames] = False
        n_missed += np.sum(is_scored & (speaker_counts == 1) & ~is_detected)
        n_false_alarms += np.sum(is_scored & (speaker_counts == 0) & is_detected)
        n_speech += np.sum(is_scored & (speaker_counts == 1))
    return n_missed / n_speech, n_false_alarms / n_speech


def print_meeting_errors():
    """Print each detector's miss and false-alarm rates on the meeting recordings."""
    print_header("`meetings`, with gaps under 1 s filled", "missed", "false alarm", "total")
    near_field_detectors = {
        "speakerid, within 30 dB of the level": partial(detect_with_speakerid, range_db=30)
    }
    for name, detect in (DETECTORS | near_field_detectors).items():
        miss_rate, false_alarm_rate = measure_meeting_errors(detect)
        rates = miss_rate, false_alarm_rate, miss_rate + false_alarm_rate
        print_row(name, *(f"{rate:.1%}" for rate in rates))


def print_speed():
    """Print the single-core time of the learned VAD and of Silero VAD."""
    if "Silero" not in DETECTORS:
        return print_row("VAD speed is skipped: Silero VAD is not installed")
    print_header(*TIMING_COLUMNS)
    clips = [SyntheticSpeaker.from_seed(seed).synthesize(4, seed) for seed in range(25)]
    utterances = [Utterance(samples, PREPROCESSOR) for samples in clips]
    with threadpool_limits(1):
        network_seconds, total_seconds, silero_seconds = measure_interleaved(
            lambda: list(map(PREPROCESSOR.vad, utterances)),
            lambda: list(map(detect_with_speakerid, clips)),
            lambda: list(map(detect_with_silero, clips)),
        )
    workload = "VAD, 25 clips of 4 s, one core: Silero VAD"
    print_timing(workload, "5x, goal 20x", network_seconds, silero_seconds)
    print_timing(
        "The same with the shared cleaning and spectrum", "", total_seconds, silero_seconds
    )


if __name__ == "__main__":
    run_benchmarks(
        {
            "rejections": print_rejection_rates,
            "adjacent": print_adjacent_sound_errors,
            "meetings": print_meeting_errors,
            "speed": print_speed,
        }
    )
