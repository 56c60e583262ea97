"""Train a byte-level language model, then print its held-out loss and a sample of its text.

python recipes/language_model/train.py hparams/language_model.yaml [--text_file book.txt]
"""

import math
import sys
from typing import Any

import corpus
import torch
from torch import Tensor

from brain_core import Brain, Stage, run_on_main, start_experiment


class LanguageModel(Brain):
    def compute_forward(self, batch: dict[str, Tensor], stage: Stage) -> Tensor:
        logits: Tensor = self.modules.model(batch["bytes"][:, :-1])
        return logits

    def compute_objectives(self, predictions: Tensor, batch: dict[str, Tensor], stage: Stage) -> Tensor:
        return torch.nn.functional.cross_entropy(predictions.flatten(0, 1).float(), batch["bytes"][:, 1:].flatten())

    def batch_weight(self, batch: dict[str, Tensor]) -> float:
        return batch["bytes"][:, 1:].numel()

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        if stage == Stage.VALID:
            meta = {"epoch": epoch, "loss": stage_loss}
            self.checkpointer.save_and_keep_only(meta, min_keys=["loss"], num_to_keep=2)

    @torch.no_grad()
    def generate(self, prompt: str, length: int, temperature: float) -> str:
        tokens = list(prompt.encode() or b"\n")
        generator = torch.Generator().manual_seed(self.hparams.seed)
        for _ in range(length):
            window = torch.tensor([tokens[-self.hparams.context :]], device=self.device)
            logits = self.modules.model(window)[0, -1].float().cpu()
            tokens.append(
                int(
                    torch.multinomial(
                        ((logits - logits.max()) / max(temperature, 1e-6)).softmax(-1), 1, generator=generator
                    )
                )
            )
        text = bytes(tokens).decode(errors="replace")
        return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def warmup_cosine(optimizer: torch.optim.Optimizer, warmup: int, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """Rise in a line for ``warmup`` updates, then fall along a cosine to a tenth at update ``steps``."""

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return 0.55 + 0.45 * math.cos(math.pi * min((step - warmup) / max(steps - warmup, 1), 1))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def main() -> None:
    hparams = start_experiment()
    try:
        train_set, valid_set, test_set = corpus.split(corpus.read_text(hparams["text_file"]), hparams["context"])
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on --text_file: {error}")

    brain = LanguageModel(hparams["modules"], hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    loader = {"batch_size": hparams["batch_size"], "num_workers": hparams["num_workers"]}
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs={**loader, "shuffle": True},
        valid_loader_kwargs=loader,
    )

    loss = brain.evaluate(test_set, min_key="loss", test_loader_kwargs=loader)
    sample = brain.generate(hparams["prompt"], hparams["sample_length"], hparams["temperature"])
    run_on_main(print, [f"Held-out loss: {loss:.3f} nats a byte\nSample:\n{sample}"])


if __name__ == "__main__":
    main()
