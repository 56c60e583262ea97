"""Transcribed audio, and loading it in batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from brain_core import BucketBatchSampler, PaddedBatch
from speech.audio import read_audio


class Utterance(NamedTuple):
    """Its ``audio`` is a series of pieces, each samples in memory or a file to read when needed."""

    id: str
    text: str
    seconds: float
    audio: tuple[Tensor | Path, ...]
    speaker: str = ""
    checksum: int | None = None  #: Of a manifest's file, which tells it under any name.


class Splits(NamedTuple):
    train: list[Utterance]
    valid: list[Utterance]
    test: list[Utterance]


class SpeechSet(Dataset[dict[str, Any]]):
    """Examples with an ``id``, the samples as ``sig``, the ``text``, and what ``encode`` makes of it as ``target``."""

    def __init__(self, utterances: list[Utterance], sample_rate: int, encode: Callable[[str], Tensor | int]) -> None:
        self.utterances, self.sample_rate, self.encode = utterances, sample_rate, encode

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name, text, _, audio, *_ = self.utterances[index]
        pieces = [read_audio(piece, self.sample_rate) if isinstance(piece, Path) else piece for piece in audio]
        return {"id": name, "sig": torch.cat(pieces), "text": text, "target": self.encode(text)}

    def loader_kwargs(self, batch_seconds: float, num_workers: int, shuffle: bool = False) -> dict[str, Any]:
        """DataLoader's arguments for padded batches of up to ``batch_seconds`` of audio."""
        sampler = BucketBatchSampler([each.seconds for each in self.utterances], batch_seconds, shuffle)
        return {"batch_sampler": sampler, "collate_fn": PaddedBatch, "num_workers": num_workers}
