"""Fine-tune a pretrained causal language model, and export its best weights for from_pretrained.

python recipes/finetune/train.py hparams/finetune.yaml [--text_file book.txt] [--pretrained NAME_OR_FOLDER]
"""

import sys
from pathlib import Path

import blocks
import pretrained
from torch import Tensor

from brain_core import Brain, Stage, run_on_main, start_experiment


class FineTuner(Brain):
    def compute_forward(self, batch: blocks.Block, stage: Stage) -> Tensor:
        # The model works out its own loss. Returning that alone frees the logits before the backward pass.
        loss: Tensor = self.modules.model(**batch, use_cache=False).loss
        return loss

    def compute_objectives(self, predictions: Tensor, batch: blocks.Block, stage: Stage) -> Tensor:
        return predictions


def main() -> None:
    hparams = start_experiment()
    name, context = hparams["pretrained"], hparams["context"]
    try:
        text = blocks.read_text(hparams["text_file"], hparams["encoding"])
        tokenizer = pretrained.load_tokenizer(name)
        tokens = tokenizer.encode(text, verbose=False)
        train_set, valid_set, test_set = blocks.split(tokens, context, hparams["held_out_tokens"])
        model = pretrained.load_model(name, context, hparams["lora"])
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot fine-tune {name}: {error}")

    brain = FineTuner({"model": model}, hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    loader = {"batch_size": hparams["batch_size"]}

    def test_pretrained() -> float:
        """By a Brain that is no part of the run, and so loads no checkpoint when the run resumes."""
        options = {"device": brain.device, "eval_precision": brain.eval_precision, "noprogressbar": brain.noprogressbar}
        return FineTuner({"model": model}, run_opts=options).evaluate(test_set, test_loader_kwargs=loader)

    before = run_on_main(test_pretrained)
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs={**loader, "shuffle": True},
        valid_loader_kwargs=loader,
    )
    after = brain.evaluate(test_set, min_key="loss", test_loader_kwargs=loader)  # It loads the best checkpoint.

    folder = Path(hparams["output_folder"], "model")
    run_on_main(pretrained.export, [model, tokenizer, folder])
    run_on_main(print, [f"Held-out loss: {before:.4f} before, {after:.4f} after, in nats a token\nExported: {folder}"])


if __name__ == "__main__":
    main()
