"""Batches of training crops, with speed perturbation and variation of pitch and vocal effort."""

import numpy as np
import torch
from embedding_channels import apply_spectral_gain, sample_uniform
from embedding_data import SAMPLE_RATE, TrainingSet
from torch import Tensor

PITCH_FACTORS = (0.85, 0.9, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 1.6)
ENVELOPE_ORDER = 30  # Cepstral coefficients: below the period of a 500 Hz voice.
MAX_LOG_GAIN = 2.8


class BatchSampler:
    """Samples random crops. A speaker at another speed is another class, and at another pitch not.

    Parameters
    ----------
    speeds
        The resampling factors. The batch has an equal part for each entry, so one may be repeated.
    pitch_fraction
        The fraction of crops whose pitch and vocal effort are changed.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        speeds: tuple[float, ...],
        pitch_fraction: float,
        device: torch.device,
    ) -> None:
        self.samples = torch.from_numpy(training_set.samples).to(device)
        offsets = torch.from_numpy(training_set.offsets).to(device)
        self.starts, self.lengths = offsets[:-1], offsets.diff()
        # Uniform sampling would memorize the speakers who have a single short clip.
        self.speaker_weights = self.lengths.float().sqrt()
        self.speeds, self.pitch_fraction = speeds, pitch_fraction
        self.distinct_speeds = sorted(set(speeds))
        self.class_count = len(self.lengths) * len(self.distinct_speeds)

    def sample_batch(
        self, batch_size: int, sample_count: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return about `batch_size` crops, (n, sample_count) float32, and their classes, (n,)."""
        group_size = max(batch_size // len(self.speeds), 1)
        shifted_count = round(self.pitch_fraction * group_size)
        speakers = torch.multinomial(self.speaker_weights, group_size * len(self.speeds), True)
        speakers = speakers.view(len(self.speeds), group_size)
        plain_crops, plain_classes = [], []
        shifted_crops, shifted_classes, pitch_factors = [], [], []
        for speed, group in zip(self.speeds, speakers, strict=True):
            classes = group + self.distinct_speeds.index(speed) * len(self.lengths)
            plain_crops.append(self._read_crops(group[shifted_count:], sample_count, speed))
            plain_classes.append(classes[shifted_count:])
            if shifted_count:
                factor = float(rng.choice(PITCH_FACTORS))
                crops = self._read_crops(group[:shifted_count], sample_count, speed * factor)
                shifted_crops.append(crops)
                shifted_classes.append(classes[:shifted_count])
                pitch_factors.append(torch.full_like(crops[:, :1], factor))
        if shifted_count:
            plain_crops.append(restore_formants(torch.cat(shifted_crops), torch.cat(pitch_factors)))
        return torch.cat(plain_crops), torch.cat(plain_classes + shifted_classes)

    def _read_crops(self, speakers: Tensor, sample_count: int, speed: float) -> Tensor:
        """Read one crop of each speaker and resample it. A crop wraps around short speech."""
        source_count = sample_count // 40 * round(40 * speed)  # Few distinct FFT sizes.
        lengths = self.lengths[speakers, None]
        first_indices = (torch.rand(lengths.shape, device=lengths.device) * lengths).long()
        indices = (first_indices + torch.arange(source_count, device=lengths.device)) % lengths
        crops = self.samples[self.starts[speakers, None] + indices].float() / 32768
        if source_count == sample_count:
            return crops
        return torch.fft.irfft(torch.fft.rfft(crops), sample_count)


def restore_formants(crops: Tensor, pitch_factors: Tensor) -> Tensor:
    """Move the formants of resampled crops back, so that only their pitch stays changed.

    A raised pitch comes with more vocal effort: a flatter spectrum in the loud frames, and a higher
    first formant.

    Parameters
    ----------
    crops : (n, n_samples)
    pitch_factors : (n, 1)
        The factor by which resampling multiplied the frequencies of each crop.
    """
    effort = pitch_factors.log() * sample_uniform(crops, 0, 2)

    def compute_gain(power: Tensor) -> Tensor:
        bin_count = power.shape[2]
        frequencies = torch.linspace(0, SAMPLE_RATE / 2, bin_count, device=power.device)
        # Without smoothing, the valleys between the harmonics would dominate the logarithm.
        smoothed = torch.nn.functional.avg_pool1d(power, 9, 1, 4)
        cepstra = torch.fft.irfft(0.5 * torch.log(smoothed + 1e-8 * power.mean((1, 2), True)))
        cepstra[..., ENVELOPE_ORDER : 1 - ENVELOPE_ORDER] = 0
        envelope = torch.fft.rfft(cepstra).real
        first_formant_shift = 1 + 0.15 * effort * torch.exp(-((frequencies / 1000) ** 2))
        source_bins = frequencies * pitch_factors / first_formant_shift / frequencies[1]
        source_bins = source_bins.round().long().clamp(max=bin_count - 8)
        warped_envelope = envelope.gather(2, source_bins[:, None].expand_as(envelope))
        frame_power = power.mean(2, keepdim=True)
        relative_level = frame_power / (frame_power + 0.3 * frame_power.mean(1, keepdim=True))
        tilt = effort * 1.5 * torch.tanh(frequencies / 1200) * torch.exp(-frequencies / 12000)
        log_gain = (warped_envelope - envelope).clamp(-MAX_LOG_GAIN, MAX_LOG_GAIN)
        return torch.exp(log_gain + tilt[:, None] * relative_level)

    return apply_spectral_gain(crops + 1e-6 * torch.randn_like(crops), compute_gain)
