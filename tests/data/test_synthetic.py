import numpy as np
import pytest
import soundfile

from speakerid.data.recordings import read_recordings
from speakerid.data.synthetic import SyntheticSpeaker, write_corpus


def compute_log_spectra(samples):
    frames = samples[: len(samples) // 320 * 320].reshape(-1, 320) * np.hanning(320)
    return 10 * np.log10(np.abs(np.fft.rfft(frames)[:, :160]) ** 2 + 1e-12)


@pytest.mark.parametrize(("seconds", "rate"), [(0.05, 16000), (1.234, 8000), (0.5, 44100)])
def test_output_has_requested_length_and_is_deterministic(seconds, rate):
    samples = SyntheticSpeaker.from_seed(1).synthesize(seconds, 2, rate)
    assert samples.shape == (round(seconds * rate),) and samples.dtype == np.float32
    assert 0.01 < np.abs(samples).max() < 1
    np.testing.assert_array_equal(
        samples, SyntheticSpeaker.from_seed(1).synthesize(seconds, 2, rate)
    )
    assert not np.array_equal(samples, SyntheticSpeaker.from_seed(1).synthesize(seconds, 3, rate))


@pytest.mark.parametrize("seed", range(4))
def test_output_has_pauses_and_wideband_energy(seed):
    power = 10 ** (compute_log_spectra(SyntheticSpeaker.from_seed(seed).synthesize(6, 0)) / 10)
    loud, quiet = np.percentile(power.sum(axis=1), [90, 3])
    assert loud > 1000 * quiet
    assert power[:, 100:].sum() > 1e-3 * power.sum()  # Above 5 kHz.


def test_speakers_are_distinguishable():
    def extract_speech_spectra(speaker_seed, seed):
        spectra = compute_log_spectra(SyntheticSpeaker.from_seed(speaker_seed).synthesize(3, seed))
        levels = spectra.mean(axis=1, keepdims=True)
        return (spectra - levels)[levels[:, 0] > np.median(levels)]

    def compute_distance(test, enrolled):
        return np.linalg.norm(test[:, None] - enrolled, axis=2).min(axis=1).mean()

    enrolled = [extract_speech_spectra(speaker_seed, 0) for speaker_seed in range(8)]
    tests = [extract_speech_spectra(speaker_seed, 1) for speaker_seed in range(8)]
    predictions = [
        np.argmin([compute_distance(test, model) for model in enrolled]) for test in tests
    ]
    assert np.sum(predictions == np.arange(8)) >= 7


def test_corpus_has_distinct_speakers_sessions_and_files(tmp_path):
    for seed in (0, 1):
        write_corpus(tmp_path, speakers=2, sessions=2, clips=2, seconds=0.3, seed=seed, rate=8000)
    recordings = read_recordings(tmp_path)
    assert len({(recording.speaker, recording.session) for recording in recordings}) == 8
    assert len({recording.path.read_bytes() for recording in recordings}) == 16
    assert soundfile.info(recordings[0].path).frames == 2400
