"""Train a speech recogniser with CTC, then print its test WER and write its hypotheses.

python recipes/ctc_asr/train.py hparams/ctc_asr.yaml [--data_folder FOLDER | --train_manifest train.csv]
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brain_core import Brain, PaddedBatch, Stage, gather_from_ranks, run_on_main, start_experiment
from brain_core.extras import import_extra

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For recipes/speech.
from speech import fsdd, manifest
from speech.audio import DataError
from speech.history import TrainingHistory
from speech.utterances import SpeechSet, Splits
from speech.vocabulary import BLANK, Vocabulary

jiwer = import_extra("jiwer", "audio")


class Recogniser(Brain):
    def compute_forward(self, batch: PaddedBatch, stage: Stage) -> tuple[Tensor, Tensor]:
        features = self.modules.features(batch.sig.data, batch.sig.abs_lengths)
        logits, lengths = self.modules.model(*self.modules.augment(*features))
        return logits.float().log_softmax(2), lengths

    def compute_objectives(self, predictions: tuple[Tensor, Tensor], batch: PaddedBatch, stage: Stage) -> Tensor:
        log_probs, lengths = predictions
        if stage != Stage.TRAIN:
            paths = zip(batch.id, batch.text, log_probs.argmax(2).tolist(), lengths.tolist(), strict=True)
            for name, text, path, length in paths:
                self.transcripts[name] = (text, self.hparams.vocabulary.decode(path[:length]))
        # zero_infinity stays off: it would hide a transcript that cannot be aligned, which Salvage drops and lists.
        return nn.functional.ctc_loss(
            log_probs.transpose(0, 1), batch.target.data, lengths, batch.target.abs_lengths, blank=BLANK
        )

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
        self.transcripts: dict[str, tuple[str, str]] = {}

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        if stage == Stage.TRAIN:
            return
        # Keyed by id, the result is the same whether or not the ranks split the evaluation.
        self.transcripts = {name: pair for part in gather_from_ranks(self.transcripts) for name, pair in part.items()}
        references, hypotheses = map(list, zip(*self.transcripts.values(), strict=True))
        self.wer = jiwer.wer(references, hypotheses)
        self.log("wer", self.wer)
        if stage == Stage.VALID:
            self.checkpointer.save_and_keep_only({"epoch": epoch, "wer": self.wer}, min_keys=["wer"], num_to_keep=2)

    def report(self, path: Path) -> None:
        if self.debug:  # A real run's hypotheses may be there.
            path = path.parent / "debug" / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            for name, (text, hypothesis) in sorted(self.transcripts.items()):
                print(json.dumps({"id": name, "text": text, "hypothesis": hypothesis}, ensure_ascii=False), file=file)
        print(f"Test WER: {self.wer:.2%} on {len(self.transcripts)} utterances. The hypotheses are in {path}")


def read_corpus(hparams: dict[str, Any]) -> Splits:
    train, valid, test = (hparams[f"{split}_manifest"] for split in Splits._fields)
    if (train, valid, test) != (None, None, None):
        return manifest.read_splits(train, valid, test, hparams["sample_rate"])
    return fsdd.connected_digits(hparams["data_folder"], hparams["data_url"], hparams["sample_rate"], hparams["rounds"])


def choose_vocabulary(hparams: dict[str, Any], splits: Splits) -> Vocabulary:
    if hparams.get("test_only") and (checkpoint := hparams["checkpointer"].find_checkpoint()):
        return Vocabulary.from_state(torch.load(checkpoint.paramfiles["vocabulary"]))
    return Vocabulary([each.text for each in splits.train], hparams["units"])


def main() -> None:
    hparams = start_experiment()
    rate, loading = hparams["sample_rate"], (hparams["batch_seconds"], hparams["num_workers"])
    try:
        splits = run_on_main(read_corpus, [hparams])
        vocabulary = hparams["vocabulary"] = choose_vocabulary(hparams, splits)
    except (DataError, ImportError) as error:
        sys.exit(str(error))
    vocabulary.warn_of_unknown(each.text for each in splits.valid + splits.test)
    train_set, valid_set, test_set = (SpeechSet(split, rate, vocabulary.encode) for split in splits)

    modules = {**hparams["modules"], "model": hparams["model_class"](outputs=len(vocabulary))}
    history = TrainingHistory(splits, rate, trains=not hparams.get("test_only"))
    hparams["checkpointer"].add_recoverables({"vocabulary": vocabulary, "history": history})
    brain = Recogniser(modules, hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs=train_set.loader_kwargs(*loading, shuffle=True),
        valid_loader_kwargs=valid_set.loader_kwargs(*loading),
    )

    brain.evaluate(test_set, min_key="wer", test_loader_kwargs=test_set.loader_kwargs(*loading))
    run_on_main(brain.report, [Path(hparams["hypotheses_file"])])


if __name__ == "__main__":
    main()
