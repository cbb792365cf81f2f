"""Corpus validation: summary statistics, and recordings that would distort an experiment."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from speakerid.data.audio import describe, get_audio_name, read_pieces
from speakerid.data.recordings import Data, Recording, read_recordings
from speakerid.errors import AudioError
from speakerid.features.frontend import create_preprocessor
from speakerid.features.precomputed import HOP_SECONDS, FeatureUtterances
from speakerid.features.utterance import MAX_CLIPPED_FRACTION, Preprocessor, Utterance, Vad
from speakerid.features.vad import resolve_vad
from speakerid.parallel import Workers

# The keys of `CorpusCheck.problems`, and their headings in the text report.
PROBLEM_HEADINGS = {
    "unreadable": "Unreadable",
    "silent": "Silent",
    "clipped": "Clipped",
    "cut_off": "Truncated",
    "duplicate": "Duplicate",
}
_ANALYSIS_RATE = 16_000


@dataclass
class CorpusCheck:
    """The result of `check`. ``str()`` formats it as a report."""

    recordings: int = 0
    speakers: int = 0
    seconds: float = 0
    speech_seconds: float = 0
    narrowband_seconds: float = 0
    """The part of `speech_seconds` that is telephone-band."""
    rates: Counter[int] = field(default_factory=Counter)
    """The number of recordings at each sample rate."""
    problems: dict[str, list[str]] = field(
        default_factory=lambda: {problem: [] for problem in PROBLEM_HEADINGS}
    )
    """For each type of problem, one message for each recording that has it."""

    def add(self, other: CorpusCheck) -> None:
        """Accumulate the durations, sample rates and problems of `other`."""
        self.seconds += other.seconds
        self.speech_seconds += other.speech_seconds
        self.narrowband_seconds += other.narrowband_seconds
        self.rates += other.rates
        for problem, messages in other.problems.items():
            self.problems[problem] += messages

    def __str__(self) -> str:
        rates = ", ".join(f"{rate} Hz ({count:,})" for rate, count in self.rates.most_common())
        narrowband_fraction = self.narrowband_seconds / (self.speech_seconds or 1)
        lines = [
            f"{self.recordings:,} recordings of {self.speakers or 'unlabelled'} speakers",
            f"{self.seconds / 3600:.3g} hours, with {self.speech_seconds / 3600:.3g} of speech "
            f"({narrowband_fraction:.0%} of it telephone-band)",
            f"Sample rates: {rates or 'none'}",
        ]
        for problem, messages in self.problems.items():
            lines.append(f"{PROBLEM_HEADINGS[problem]}: {len(messages):,}")
            lines += [f"  {message}" for message in messages]
        return "\n".join(lines)


def check(data: Data, *, vad: str | Vad = "learned", jobs: int | None = None) -> CorpusCheck:
    """Find unreadable, silent, clipped, truncated and duplicate recordings by decoding them.

    Duplicates have identical samples, in any lossless format.

    Parameters
    ----------
    data
        The recordings. See `read_recordings`.
    vad
        The VAD, or its name.
    jobs
        The number of workers. By default, one for each core.
    """
    recordings = read_recordings(data)
    speakers = {recording.speaker or recording.model for recording in recordings} - {None}
    summary = CorpusCheck(len(recordings), len(speakers))
    check_recording = partial(
        _check_recording, create_preprocessor(_ANALYSIS_RATE, resolve_vad(vad))
    )
    results = Workers(jobs).map(check_recording, recordings, "Checking", batch=16, fork=True)
    names_by_digest = defaultdict(list)
    for (result, digest), recording in zip(results, recordings, strict=True):
        summary.add(result)
        if result.speech_seconds:
            names_by_digest[digest].append(get_audio_name(recording))
    for original, *copies in names_by_digest.values():
        summary.problems["duplicate"] += [
            f"{copy}: is a duplicate of {original}" for copy in copies
        ]
    return summary


def _check_recording(preprocessor: Preprocessor, recording: Recording) -> tuple[CorpusCheck, bytes]:
    """Return the result for one recording, and the hash of its samples or features."""
    result, recording_name = CorpusCheck(), get_audio_name(recording)
    rejection_reason = None
    try:
        if recording.features:
            features = FeatureUtterances(recording)
            result.seconds = result.speech_seconds = len(features.frames) * HOP_SECONDS
            return result, features.digest.digest()
        result.rates[describe(recording).rate] += 1
        reader = read_pieces(recording, preprocessor.rate, digest=True)
        for chunk in reader:
            utterance = Utterance(chunk, preprocessor)
            rejection_reason = utterance.rejection_reason
            if not rejection_reason:
                result.speech_seconds += utterance.speech_seconds
                result.narrowband_seconds += utterance.speech_seconds * utterance.is_narrow
    except AudioError as error:
        return CorpusCheck(problems={"unreadable": [str(error)]}), b""
    result.seconds = reader.seconds
    if not result.speech_seconds:
        result.problems["silent"] = [f"{recording_name}: {rejection_reason}"]
    elif reader.clipped > MAX_CLIPPED_FRACTION:
        result.problems["clipped"] = [
            f"{recording_name}: {reader.clipped:.1%} of the samples are clipped"
        ]
    if reader.is_truncated:
        result.problems["cut_off"] = reader.warnings[-1:]
    return result, reader.digest.digest()
