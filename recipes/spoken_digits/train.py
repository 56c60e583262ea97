"""Train a classifier of spoken digits, then print its accuracy on the official test set.

python recipes/spoken_digits/train.py hparams/spoken_digits.yaml [--data_folder FOLDER]
"""

import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from brain_core import Brain, PaddedBatch, Stage, gather_from_ranks, run_on_main, start_experiment

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For recipes/speech.
from speech import fsdd
from speech.audio import DataError
from speech.utterances import SpeechSet


class DigitClassifier(Brain):
    def compute_forward(self, batch: PaddedBatch, stage: Stage) -> Tensor:
        features = self.modules.features(batch.sig.data, batch.sig.abs_lengths)
        logits, lengths = self.modules.model(*self.modules.augment(*features))
        scores: Tensor = logits.float().sum(1) / lengths[:, None]
        return scores

    def compute_objectives(self, predictions: Tensor, batch: PaddedBatch, stage: Stage) -> Tensor:
        if stage != Stage.TRAIN:
            self.correct.update(zip(batch.id, (predictions.argmax(1) == batch.target).tolist(), strict=True))
        return nn.functional.cross_entropy(predictions, batch.target, label_smoothing=self.hparams.label_smoothing)

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
        self.correct: dict[str, bool] = {}

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        if stage == Stage.TRAIN:
            return
        # Keyed by id, the result is the same whether or not the ranks split the evaluation.
        self.correct = {name: right for part in gather_from_ranks(self.correct) for name, right in part.items()}
        self.log("accuracy", sum(self.correct.values()) / len(self.correct))
        if stage == Stage.VALID:
            self.checkpointer.save_and_keep_only({"epoch": epoch, "loss": stage_loss}, min_keys=["loss"], num_to_keep=2)


def main() -> None:
    hparams = start_experiment()
    rate, loading = hparams["sample_rate"], (hparams["batch_seconds"], hparams["num_workers"])
    try:
        splits = run_on_main(fsdd.isolated_digits, [hparams["data_folder"], hparams["data_url"], rate])
    except (DataError, ImportError) as error:
        sys.exit(str(error))
    train_set, valid_set, test_set = (SpeechSet(split, rate, fsdd.WORDS.index) for split in splits)

    brain = DigitClassifier(hparams["modules"], hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs=train_set.loader_kwargs(*loading, shuffle=True),
        valid_loader_kwargs=valid_set.loader_kwargs(*loading),
    )

    brain.evaluate(test_set, min_key="loss", test_loader_kwargs=test_set.loader_kwargs(*loading))
    right, total = sum(brain.correct.values()), len(brain.correct)
    run_on_main(print, [f"Test accuracy: {right / total:.2%} ({right} of {total})"])


if __name__ == "__main__":
    main()
