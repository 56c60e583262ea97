"""Text as windows of bytes, split so that the held-out part is unseen."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import Dataset


def read_text(text_file: str | None) -> bytes:
    """The file's bytes, or else the English text that ships with Python."""
    if text_file is None:
        return without_repeats("\n\n".join(topics.values())).encode()
    return Path(text_file).read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def without_repeats(text: str) -> str:
    """Keep the first copy of each paragraph, however it is wrapped. Python's topics quote each other at length."""
    first_copies: dict[str, str] = {}
    for paragraph in re.split(r"\n\s*\n", text):
        first_copies.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(first_copies.values())


class Windows(Dataset[dict[str, Tensor]]):
    """Windows of ``context + 1`` bytes that tile a text. With ``jitter``, each moves by a random amount."""

    def __init__(self, text: bytes, context: int, jitter: bool = False) -> None:
        self.bytes = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.context, self.jitter = context, jitter

    def __len__(self) -> int:
        return (len(self.bytes) - 1) // self.context - self.jitter

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = index * self.context + (int(torch.randint(self.context, ())) if self.jitter else 0)
        return {"id": torch.tensor(start), "bytes": self.bytes[start : start + self.context + 1].long()}


def split(text: bytes, context: int) -> tuple[Windows, Windows, Windows]:
    """The first 90% of the text for training, and 5% each for validation and the test."""
    part = len(text) // 20
    if part <= context:
        raise ValueError(f"The text has {len(text)} bytes, and a context of {context} needs {20 * (context + 1)}.")
    train, valid, test = text[: -2 * part], text[-2 * part : -part], text[-part:]
    return Windows(train, context, jitter=True), Windows(valid, context), Windows(test, context)
