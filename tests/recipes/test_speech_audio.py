import numpy as np
import pytest
import soundfile
import torch
from speech.audio import DataError, read_audio, resample
from speech.features import Augment, LogMel
from speech.model import DilatedConvNet
from speech.vocabulary import Vocabulary

from brain_core import PaddedBatch
from tests.recipes.tones import tone


def chord(rate):
    return (tone(0, rate) + tone(10, rate)) / 2


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.flac", 8000, 1, "PCM_16"),
        ("a.WAV", 8000, 2, "PCM_24"),
        ("a.wav", 16000, 1, "FLOAT"),
        ("a.rf64", 8000, 1, "PCM_16"),
        ("ü #1.flac", 44100, 2, "PCM_16"),
        ("a.wav", 11025, 1, "PCM_16"),
    ],
)
def test_every_form_of_a_sound_gives_its_samples_and_features(tmp_path, name, rate, channels, subtype):
    samples = chord(rate)[:, None] * ([1] if channels == 1 else [1.5, 0.5])
    soundfile.write(tmp_path / name, samples, rate, subtype)
    read, clean = read_audio(tmp_path / name, 8000), torch.tensor(chord(8000)).float()
    torch.testing.assert_close(read, clean, atol=1e-4, rtol=0)
    features, _ = LogMel(8000, 40)(torch.stack([read, clean]), torch.tensor([len(clean)] * 2))
    torch.testing.assert_close(features[0], features[1], atol=0.03, rtol=0)


def test_resampling_goes_up_too_and_lets_nothing_alias():
    up = resample(torch.tensor(chord(8000)).float(), 8000, 22050)
    torch.testing.assert_close(up, torch.tensor(chord(22050)).float(), atol=1e-4, rtol=0)
    assert resample(torch.tensor(tone(13, 16000)).float(), 16000, 8000).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("a.wav", 0, "cannot be read"),
        ("a.wav", 1000, "cut off"),
        ("a.rf64", 1000, "cut off"),
        ("a.flac", 1000, "cannot be read"),
    ],
)
def test_a_cut_off_file_is_refused(tmp_path, name, kept, message):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, 8000), 8000)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=f"{name} .*{message}"):
        read_audio(path, 8000)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, tone(1), 8000)
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert len(read_audio(path, 8000)) == len(tone(1))


def test_a_tone_is_strongest_in_the_band_that_the_mel_scale_gives_it():
    centres = 700 * (10 ** (np.linspace(*np.log10(1 + np.array([20, 3800]) / 700), 42)[1:-1]) - 1)
    for digit in (0, 4, 9):
        features, _ = LogMel(8000, 40)(torch.tensor(tone(digit)).float()[None], torch.tensor([1280]))
        assert features[0, :, 8].argmax() == np.abs(centres - (400 + 300 * digit)).argmin()


def test_an_utterance_has_the_same_logits_in_any_batch_and_at_any_loudness():
    torch.manual_seed(0)
    steps = [LogMel(8000, 40), Augment(0.3, 8, 8).eval(), DilatedConvNet(40, 8, [1, 2], 3).eval()]

    def logits(*signals):
        sig = PaddedBatch([{"sig": signal} for signal in signals]).sig
        state = sig.data, sig.abs_lengths
        for step in steps:
            state = step(*state)
        return state[0][0], int(state[1][0])

    for size in (1, 1039, 1120):
        signal = torch.randn(size)
        (alone, length), (padded, padded_length) = logits(signal), logits(signal / 100, torch.randn(3000))
        assert length == padded_length == len(alone)
        torch.testing.assert_close(padded[:length], alone, atol=1e-4, rtol=0)
        assert not padded[length:].any()


def test_silence_has_finite_features():
    assert LogMel(8000, 40)(torch.zeros(1, 800), torch.tensor([800]))[0].isfinite().all()


@pytest.mark.parametrize(
    ("units", "path", "text"), [("words", [1, 1, 0, 1, 2], "ab ab b"), ("characters", [1, 2, 2, 0, 2, 1, 3], "aa b")]
)
def test_decoding_merges_repeats_unless_a_blank_parts_them(units, path, text):
    assert Vocabulary(["ab b"], units).decode(path) == text


def test_unknown_words_are_named_and_left_out(caplog):
    vocabulary = Vocabulary(["a b"], "words")
    vocabulary.warn_of_unknown(["b c"])
    assert vocabulary.encode("b c a").tolist() == [2, 1]
    assert "['c']" in caplog.text
