"""Between text and the tokens of a CTC model."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from speech.audio import DataError

BLANK = 0

logger = logging.getLogger(__name__)


class Vocabulary:
    """The words or the characters of the training transcripts, after the blank."""

    def __init__(self, texts: Iterable[str], units: str) -> None:
        if units not in ("words", "characters"):
            raise DataError(f"--units must be words or characters, but is {units!r}.")
        self.units = units
        self.symbols = ["", *sorted({symbol for text in texts for symbol in self._split(text)})]
        self._tokens = {symbol: token for token, symbol in enumerate(self.symbols)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Vocabulary":
        """The vocabulary that gave this ``state_dict``."""
        return cls(state["symbols"], state["units"])

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> Tensor:
        """The text's tokens, without the unknown symbols."""
        return torch.tensor([self._tokens[each] for each in self._split(text) if each in self._tokens]).long()

    def decode(self, path: Iterable[int]) -> str:
        """The text that a token for each frame spells: repeats are merged, and then blanks dropped."""
        symbols = (self.symbols[token] for token, _ in itertools.groupby(path))
        return " ".join((" " if self.units == "words" else "").join(symbols).split())

    def warn_of_unknown(self, texts: Iterable[str]) -> None:
        """Say which symbols of the held-out texts the model can never get right."""
        if unknown := sorted({symbol for text in texts for symbol in self._split(text)} - self._tokens.keys()):
            advice = " For an open vocabulary, use --units characters." if self.units == "words" else ""
            logger.warning(
                f"{len(unknown)} held-out {self.units} are in no training transcript, such as {unknown[:5]}. "
                f"They count as errors in the WER, and are left out of the loss.{advice}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"symbols": self.symbols, "units": self.units}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose outputs mean something else."""
        if changed := sorted(set(state["symbols"]) ^ set(self.symbols)):
            raise DataError(
                f"The checkpoint has another vocabulary, which differs in {changed[:5]}. To train on, use the "
                "manifests and --units that it was trained with, or another --output_folder."
            )

    def _split(self, text: str) -> list[str]:
        return text.split() if self.units == "words" else list(text)
