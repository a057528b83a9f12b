"""Reverberation, noise and recording channels, applied to power spectra (crop_count, frame_count, bin_count)."""

import io
import math

import soundfile
import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch import audio
from gender_torch.features.mel import LogMel
from gender_torch.features.spectra import MIN_POWER, convert_hertz_to_mel
from gender_torch.tensors.packing import gather_rows
from gender_torch.training.augmentation.sampler import BatchRandomSampler

TELEPHONE_SAMPLE_RATE = 8000


def apply_gsm_codec(clip: Tensor, sample_rate: int) -> Tensor:
    """Encode and decode `clip` (sample_count,) with GSM 06.10, whose resynthesized excitation no filter simulates."""
    file, samples = io.BytesIO(), audio.resample(clip.numpy(), sample_rate, TELEPHONE_SAMPLE_RATE)
    soundfile.write(
        file, 0.5 * samples / abs(samples).max(initial=MIN_POWER), TELEPHONE_SAMPLE_RATE, "GSM610", format="WAV"
    )
    decoded = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]
    decoded = torch.from_numpy(audio.resample(decoded, TELEPHONE_SAMPLE_RATE, sample_rate))
    return F.pad(decoded, (0, len(clip) - len(decoded)))


class EnvironmentAugmenter:
    """Simulates reverberation, coding noise, background noise and the recording channel."""

    def __init__(self, features: LogMel, generator: torch.Generator) -> None:
        self.features = features
        self.hertz = torch.fft.rfftfreq(features.fft_size, 1 / features.sample_rate, device=generator.device)
        mel_fraction = convert_hertz_to_mel(self.hertz) / convert_hertz_to_mel(self.hertz[-1])
        self.cosine_basis = (math.pi * torch.arange(1, 11, device=generator.device)[:, None] * mel_fraction).cos()
        white = BatchRandomSampler(generator, 1).sample_normal(4096 * features.hop)[0]
        noise = torch.fft.rfft(features.split_frames(white) * features.taper, features.fft_size) / features.taper.norm()
        self.noise_real, self.noise_power = 2 * noise.real, noise.abs().square()

    def sample_coloration(self, sampler: BatchRandomSampler, decibels: float) -> Tensor:
        """Return smooth random power gains (crop_count, bin_count), whose scale is `decibels`."""
        weights = sampler.sample_normal(10) * torch.arange(1, 11, device=sampler.device) ** -0.7
        return 10 ** (weights @ self.cosine_basis * decibels / 10)

    def sample_channel_response(self, sampler: BatchRandomSampler) -> Tensor:
        """Return power gains (crop_count, bin_count): a microphone response, often with telephone band limits."""
        low = torch.where(
            sampler.sample_bernoulli(0.4), sampler.sample_uniform(150, 420), sampler.sample_uniform(10, 120)
        )
        is_wideband = self.features.sample_rate > TELEPHONE_SAMPLE_RATE
        is_limited = sampler.sample_bernoulli(0.2 if is_wideband else 0.4)
        high = torch.where(is_limited, sampler.sample_uniform(2800, 3800), 0.75 * self.features.sample_rate)
        edges = (1 + (low / self.hertz.clamp_min(10)) ** sampler.sample_uniform(4, 12)) * (
            1 + (self.hertz / high).clamp_min(0.5) ** sampler.sample_uniform(10, 50)
        )
        bass = sampler.sample_power_ratio(-6, 6) ** (1 / (1 + (self.hertz / sampler.sample_uniform(150, 450)) ** 4))
        response = self.sample_coloration(sampler, 2) * bass / edges
        if not is_wideband:
            return response
        # A lower sample rate or a codec removes everything above some frequency.
        cutoff = torch.where(is_limited, sampler.sample_uniform(3600, 4100), sampler.sample_uniform(3700, 20_000))
        return response * ((cutoff - self.hertz) / sampler.sample_uniform(20, 60)).clamp_min(-30).sigmoid()

    def __call__(self, sampler: BatchRandomSampler, power: Tensor) -> tuple[Tensor, Tensor]:
        """Augment `power` (crop_count, frame_count, bin_count), and return its packed features and frame counts."""
        crop_count, frame_count, bin_count = power.shape
        is_reverberant = sampler.sample_bernoulli(0.35)
        power = (
            power
            * (sampler.sample_curve(bin_count // 3, bin_count) * is_reverberant * sampler.sample_uniform(0, 1.2)).exp()[
                :, None
            ]
        )
        time = torch.arange(frame_count, device=sampler.device)
        decay = (13.8 * self.features.hop / self.features.sample_rate / sampler.sample_uniform(0.15, 1))[..., None]
        reverberation = (-decay * (time[:, None] - time).clamp_min(0)).clamp_min(-25).exp().tril() * decay
        diffuse = (reverberation * (is_reverberant * sampler.sample_power_ratio(-12, 5))[..., None]) @ power

        # Coding noise and aspiration noise follow the spectral envelope, and fill the gaps between harmonics.
        smoothed_power = F.avg_pool1d(power, 16, ceil_mode=True).repeat_interleave(16, 2)[..., :bin_count]
        diffuse.addcmul_(
            smoothed_power, (sampler.sample_bernoulli(0.35) * sampler.sample_power_ratio(-22, -8))[..., None]
        )

        background_noise = self.sample_coloration(sampler, 5) * (self.hertz + 50) ** -sampler.sample_uniform(0, 1.5)
        background_noise *= power.mean((1, 2))[:, None] / background_noise.mean(1, keepdim=True)
        diffuse += (
            background_noise
            * torch.where(
                sampler.sample_bernoulli(0.45),
                sampler.sample_power_ratio(-25, -3),
                sampler.sample_power_ratio(-70, -25),
            )
        )[:, None]

        low_frequency_noise = (sampler.sample_curve(bin_count // 2, bin_count) * 1.5).exp() / (
            1 + (self.hertz / sampler.sample_uniform(50, 200)) ** 6
        )
        low_frequency_noise *= (
            sampler.sample_bernoulli(0.4)
            * sampler.sample_power_ratio(-30, -3)
            / low_frequency_noise.sum(1, keepdim=True)
        )
        frame_power = power.sum(2)
        diffuse.addcmul_(
            low_frequency_noise[:, None],
            frame_power.lerp(frame_power.mean(1, keepdim=True), sampler.sample_uniform())[..., None],
        )

        # |√power + √diffuse · z|², with z the spectrum of white noise
        rows = sampler.sample_uniform(0, len(self.noise_real) - frame_count).long() + time
        output_power = (power.sqrt() * diffuse.sqrt()).mul_(gather_rows(self.noise_real, rows)).add_(power)
        output_power.addcmul_(diffuse, gather_rows(self.noise_power, rows)).clamp_min_(0).mul_(
            self.sample_channel_response(sampler)[:, None]
        )
        lengths = torch.full((crop_count,), frame_count)
        return self.features.finalize_features(output_power.flatten(0, 1) @ self.features.filters, lengths), lengths


def mix_spectra(power: Tensor, other: Tensor, ratio: Tensor) -> Tensor:
    """Return `power` + `other`, scaled to `ratio` (crop_count, 1 or frame_count) times the mean of `power`."""
    scale = power.mean((1, 2), keepdim=True) / (other.mean((1, 2), keepdim=True) + MIN_POWER)
    return power.addcmul(other, scale * ratio[..., None])
