"""What a model has been trained on, kept in its checkpoints."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from speech.audio import DataError
from speech.utterances import Splits

logger = logging.getLogger(__name__)


class TrainingHistory:
    """Warns of held-out files that this run or an earlier one trains on, and refuses a change of sample rate.

    Which files are set aside depends on the manifests, so a later command may hold out what an earlier one used.
    """

    def __init__(self, splits: Splits, sample_rate: int, *, trains: bool) -> None:
        self.sample_rate = sample_rate
        self.checksums = {each.checksum for each in splits.train if trains and each.checksum is not None}
        self._unseen = {"validation": splits.valid, "test": splits.test}
        self._warn_of_seen("are in the training set too", "Remove them from one side.")

    def state_dict(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate, "checksums": torch.tensor(sorted(self.checksums), dtype=torch.int64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["sample_rate"] != self.sample_rate:
            raise DataError(
                f"The checkpoint was trained at {state['sample_rate']} Hz, and its features mean something else at "
                f"{self.sample_rate}. Pass --sample_rate {state['sample_rate']}, or another --output_folder."
            )
        self.checksums.update(state["checksums"].tolist())
        self._warn_of_seen("were in the checkpoint's training set", "Use the manifests that it was trained with.")

    def _warn_of_seen(self, how: str, advice: str) -> None:
        for name, split in self._unseen.items():
            if seen := [each.id for each in split if each.checksum in self.checksums]:
                logger.warning(
                    f"{len(seen)} {name} recording(s), such as {seen[:3]}, {how}, so the {name} WER is too good. "
                    + advice
                )
                self._unseen[name] = [each for each in split if each.checksum not in self.checksums]
