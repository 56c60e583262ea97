"""A tiny stand-in for speech, in which each digit is a tone."""

import numpy as np
import soundfile


def tone(digit, rate=8000, seconds=0.16):
    time = np.arange(round(rate * seconds)) / rate
    return 0.4 * np.sin(2 * np.pi * (400 + 300 * digit) * time) * np.sin(np.pi * time / seconds) ** 2


def write_digits(folder, takes=(0, 5, 10, 11, 12)):
    """Recordings named as the Free Spoken Digit Dataset's are."""
    folder.mkdir(parents=True)
    draws = np.random.default_rng(0)
    for speaker in ("a", "b"):
        for take in takes:
            for digit in range(10):
                # A longer tone looks alike throughout, and CTC takes long to choose a frame to name it in.
                samples = tone(digit, seconds=draws.uniform(0.06, 0.09))
                soundfile.write(folder / f"{digit}_{speaker}_{take}.wav", samples, 8000)
    return folder
