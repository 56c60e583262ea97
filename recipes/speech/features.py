"""Log-mel features, and their augmentation. Features are (batch, bands, frames), and 0 in the padding."""

import math

import torch
from torch import Tensor, nn

from speech.audio import PASSBAND


def frame_mask(lengths: Tensor, frames: int) -> Tensor:
    """True for the frames that are not padding, as (batch, 1, frames)."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None, None]


class LogMel(nn.Module):
    """A frame of 25 ms every 10 ms. An utterance's features depend on neither its loudness nor its batch."""

    window: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int, bands: int) -> None:
        super().__init__()
        self.hop, width = sample_rate // 100, sample_rate // 40
        self.fft_size = 1 << (width - 1).bit_length()
        mels = torch.linspace(math.log1p(20 / 700), math.log1p(PASSBAND * sample_rate / 2 / 700), bands + 2)
        corners = 700 * mels.expm1()[:, None]
        hertz = torch.fft.rfftfreq(self.fft_size, 1 / sample_rate)
        low, centre, high = corners[:-2], corners[1:-1], corners[2:]
        triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clamp(min=0)
        self.register_buffer("filters", triangles, persistent=False)
        self.register_buffer("window", torch.hann_window(width), persistent=False)

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and their lengths, from the padded samples and theirs."""
        with torch.autocast(samples.device.type, enabled=False):  # A power spectrum does not fit in fp16.
            spectrum = torch.stft(
                samples, self.fft_size, self.hop, len(self.window), self.window, True, "constant", return_complex=True
            )
            power = self.filters @ (spectrum.real.square() + spectrum.imag.square())
        lengths = lengths // self.hop + 1
        mask = frame_mask(lengths, power.shape[2])

        def mean(values: Tensor) -> Tensor:
            return (values * mask).mean(1, keepdim=True).sum(2, keepdim=True) / lengths[:, None, None]

        # The floor, 50 dB under the mean, keeps digital silence from standing out.
        logs = (power / (mean(power) + 1e-20) + 1e-5).log()
        return (logs - mean(logs)) * mask / 3, lengths


class Augment(nn.Module):
    """In training, changes the batch's tempo, and hides one run of bands and one of frames in each example."""

    def __init__(self, tempo: float, bands: int, frames: int) -> None:
        super().__init__()
        self.tempo, self.widest = tempo, {1: bands, 2: frames}

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return features, lengths
        before = features.shape[2]
        after = math.ceil(before * (1 + self.tempo * (2 * float(torch.rand(())) - 1)))
        features = nn.functional.interpolate(features, after, mode="linear")
        lengths = (lengths * after + before - 1) // before
        for dim, widest in self.widest.items():
            place, width = torch.rand(2, len(features), 1, device=features.device)
            distance = torch.arange(features.shape[dim], device=features.device) - place * features.shape[dim]
            features = features * (distance.abs() >= width * widest / 2).unsqueeze(3 - dim)
        return features * frame_mask(lengths, after), lengths
