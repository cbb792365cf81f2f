import numpy as np
import pytest
import scipy.signal
import soundfile
from signals import RATE, create_utterance, synthesize_tone

from speakerid import AudioError
from speakerid.augmentation import effects
from speakerid.augmentation.channels import Augmenter, change_speed, read_sounds


def test_speed_change_scales_pitch_and_length():
    faster = change_speed(synthesize_tone(1, 1000), 1.1)
    assert len(faster) == pytest.approx(RATE / 1.1, abs=1)
    assert np.abs(np.fft.rfft(faster, RATE)).argmax() == 1100


def apply_random_channel(augmenter, samples, seed, recording_seed=0, **options):
    channel = augmenter.sample_channel(np.random.default_rng(seed), **options)
    return channel(samples, np.random.default_rng(recording_seed))


@pytest.mark.parametrize("rate, length", [(8000, 900), (11_025, 5001), (44_100, 9000)])
def test_channels_preserve_length_and_are_deterministic(speech, rate, length):
    samples = speech[RATE:][:length]
    for seed in range(25):
        first, second = (apply_random_channel(Augmenter(rate), samples, seed) for _ in range(2))
        assert np.array_equal(first, second) and not np.allclose(first, samples)
        assert (first.shape, first.dtype) == (samples.shape, np.float32)
        assert np.abs(first).max() == pytest.approx(0.5)


def test_a_simulated_telephone_is_narrowband(speech):
    for seed in range(15):
        augmented = apply_random_channel(Augmenter(RATE), speech, seed, telephone=True)
        assert create_utterance(augmented).is_narrow


def test_recordings_on_one_channel_share_its_frequency_response():
    def measure_response(seed, recording_seed):
        noise = np.random.default_rng(recording_seed).standard_normal(2 * RATE, np.float32)
        augmented = apply_random_channel(Augmenter(RATE), noise, seed, recording_seed)
        _, power = scipy.signal.welch(augmented)
        log_spectrum = np.log(power)
        return log_spectrum - log_spectrum.mean()

    same_channel_distances = [
        np.std(measure_response(seed, 1) - measure_response(seed, 2)) for seed in range(12)
    ]
    cross_channel_distances = [
        np.std(measure_response(seed, 1) - measure_response(seed + 1, 2)) for seed in range(12)
    ]
    assert np.median(same_channel_distances) < np.median(cross_channel_distances) / 3


def test_all_excerpts_of_a_long_noise_are_used(tmp_path):
    soundfile.write(
        tmp_path / "noise.wav", np.r_[synthesize_tone(10, 300), synthesize_tone(10, 4000)], RATE
    )
    augmenter, peaks = Augmenter(RATE, read_sounds(tmp_path)), []
    click = np.eye(1, RATE // 2, dtype=np.float32)[0]
    for seed in range(40):
        spectrum = np.abs(np.fft.rfft(apply_random_channel(augmenter, click, seed), RATE))
        peaks += [spectrum.argmax()] if spectrum.max() > 15 * np.median(spectrum) else []
    assert any(220 < peak < 400 for peak in peaks) and any(3000 < peak < 5400 for peak in peaks)


def test_unreadable_sound_is_rejected_when_listed(tmp_path):
    (tmp_path / "noise.wav").write_text("not audio")
    with pytest.raises(AudioError, match=r"noise\.wav"):
        read_sounds(tmp_path)


@pytest.mark.parametrize("rate, length", [(8000, 900), (44_100, 9000)])
def test_single_effect_channels_roughly_preserve_length(speech, rate, length):
    samples = speech[RATE:][:length]
    for seed in range(60):
        rng = np.random.default_rng(seed)
        augmented = Augmenter(rate).sample_single_effect_channel(rng)(samples, rng)
        assert length <= len(augmented) + 1 < length + rate / 4  # A codec pads its last frame.
        assert np.abs(augmented).max() == pytest.approx(0.5)


def test_gain_control_reduces_level_differences():
    quiet_then_loud = np.r_[synthesize_tone(1, 300) / 10, synthesize_tone(1, 300)]
    for strength, ratio in (0.5, 10**0.5), (1, 1):
        quiet, loud = np.split(
            effects.compress_dynamics(800, strength, 1e-3, quiet_then_loud, None), 2
        )
        assert loud.std() / quiet.std() == pytest.approx(ratio, rel=0.05)
