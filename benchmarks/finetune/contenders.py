"""The same fine-tuning by the recipe and by the Trainer: the steps, then one validation and a checkpoint."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from brain_core import Callback, load_hparams

ROOT = Path(__file__).parents[2]
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}  # GPT-2's names.
EndStep = Callable[[float], None]  # It is given the step's loss.


@dataclasses.dataclass(frozen=True)
class Job:
    """One of the recipe's hparams files, and what the benchmark changes in it."""

    file: str
    overrides: dict[str, Any]

    def build(self, **more: Any) -> tuple[dict[str, Any], Any, list[Any], list[Any]]:
        """The hparams, the model, and the blocks to train and to validate on. The seed makes adapters start alike."""
        blocks, pretrained = from_recipe("blocks"), from_recipe("pretrained")
        hparams = load_hparams(ROOT / "hparams" / self.file, {"output_folder": "run", **self.overrides, **more})
        name, context = hparams["pretrained"], hparams["context"]
        text = blocks.read_text(hparams["text_file"], hparams["encoding"])
        tokens = pretrained.load_tokenizer(name).encode(text, verbose=False)
        train_set, valid_set, _ = blocks.split(tokens, context, hparams["held_out_tokens"])
        # Nothing predicts a block's first token, but for GPT-2 the Trainer counts its label in the loss's divisor.
        for block in train_set + valid_set:
            block["labels"][0] = blocks.IGNORED
        return hparams, pretrained.load_model(name, context, hparams["lora"], **NO_DROPOUT), train_set, valid_set


def from_recipe(module: str) -> Any:
    if (folder := str(ROOT / "recipes" / "finetune")) not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(module)


def recipe(job: Job, end_step: EndStep, **overrides: Any) -> tuple[float, Path]:
    """Return the validation loss, and the checkpoint's folder."""

    class Turns(Callback):
        def on_step_end(self, brain: Any, step: Any) -> None:
            end_step(float(step.losses[0][0]))

    hparams, model, train_set, valid_set = job.build(device="cpu", valid_interval_steps=None, **overrides)
    hparams["callbacks"].append(Turns())
    checkpointer, loader = hparams["checkpointer"], {"batch_size": hparams["batch_size"]}
    brain = from_recipe("train").FineTuner({"model": model}, hparams["opt_class"], hparams, checkpointer=checkpointer)
    brain.fit(hparams["epoch_counter"], train_set, valid_set, train_loader_kwargs=loader, valid_loader_kwargs=loader)
    best = checkpointer.find_checkpoint(min_key="loss")
    return best.meta["loss"], best.path


def recipe_without_rollback(job: Job, end_step: EndStep) -> tuple[float, Path]:
    """The Trainer has nothing like Rollback's snapshots, so this shows what they cost."""
    return recipe(job, end_step, recovery=None)


def trainer(job: Job, end_step: EndStep) -> tuple[float, Path]:
    """Only what decides the numbers is set. Its default optimizer is the recipe's: torch's fused AdamW."""
    losses: list[torch.Tensor] = []

    class Watched(transformers.Trainer):
        def training_step(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
            losses.append(super().training_step(*arguments, **keywords))  # Logging each step would slow it down.
            return losses[-1]

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            end_step(float(losses[-1]))

    hparams, model, train_set, valid_set = job.build()
    arguments = transformers.TrainingArguments(
        "run",
        use_cpu=True,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=hparams["batch_size"],
        per_device_eval_batch_size=hparams["batch_size"],
        max_steps=hparams["steps"],
        warmup_steps=round(hparams["warmup_share"] * hparams["steps"]),
        learning_rate=hparams["lr"],
        weight_decay=hparams["weight_decay"],
        max_grad_norm=hparams["max_grad_norm"],
    )
    run = Watched(model, arguments, train_dataset=train_set, eval_dataset=valid_set, callbacks=[Turns()])
    run.train()
    if not run.optimizer.defaults["fused"]:
        raise RuntimeError("This Trainer's default optimizer is not fused, as the recipe's is. Set its optim.")
    return run.evaluate()["eval_loss"], Path("run", f"checkpoint-{hparams['steps']}")


BASELINE = "Trainer"
CONTENDERS = {BASELINE: trainer, "recipe": recipe, "recipe, no Rollback": recipe_without_rollback}
