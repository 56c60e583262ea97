"""Audio files as mono samples at one rate.

Formats other than WAV and FLAC are accepted if soundfile reads them, but a cut-off file may then go unnoticed.
"""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from brain_core.extras import import_extra

#: The share of the band that resampling leaves as it is. Features stay below it.
PASSBAND = 0.95
# A program that writes a WAV to a pipe cannot know its size, and declares about the largest there is.
_UNKNOWN_SIZE = 0x7FFF0000


class DataError(ValueError):
    """The data cannot be used. The message says which part of it, and why."""


def read_audio(path: Path, sample_rate: int) -> Tensor:
    """The file's samples at ``sample_rate``, with its channels averaged."""
    soundfile = import_extra("soundfile", "audio")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            samples, rate, header = file.read(dtype="float32", always_2d=True), file.samplerate, file.extra_info
    except FileNotFoundError:
        raise DataError(f"{path} does not exist") from None
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        raise DataError(f"{path} cannot be read as audio ({reason.rstrip('.')})") from None
    # libsndfile reads what there is of a cut-off WAV, and mentions it only here.
    sizes = re.search(r"^ *(?:data|Riff size) *: (\d+) \(should be (\d+)\)", header, re.MULTILINE)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
        raise DataError(f"{path} is cut off: it has {sizes[2]} of its {sizes[1]} bytes")
    if not len(samples):
        raise DataError(f"{path} has no samples")
    return resample(torch.from_numpy(samples).mean(1), rate, sample_rate)


def resample(samples: Tensor, rate: int, new_rate: int) -> Tensor:
    """Change the rate by cutting or extending the spectrum, which lets nothing alias."""
    if rate == new_rate:
        return samples
    # Silence keeps the end from wrapping round to the start, and makes the length whole at both rates.
    period = rate // math.gcd(rate, new_rate)
    size = math.ceil((len(samples) + rate / 10) / period) * period
    new_size = size * new_rate // rate
    spectrum = torch.fft.rfft(samples, size, norm="forward")[: min(size, new_size) // 2 + 1]
    edge = (torch.linspace(1, 0, len(spectrum)) / (1 - PASSBAND)).clamp(max=1)
    resampled: Tensor = torch.fft.irfft(spectrum * (edge * math.pi / 2).sin().square(), new_size, norm="forward")
    return resampled[: math.ceil(len(samples) * new_rate / rate)]
