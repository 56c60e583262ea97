"""Updates that do nothing, or that use old gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.catalogue.registry import mistake
from benchmarks.checks.catalogue.tasks import WIDTH, HuggingFace, Network, Supervised, classes, fit, mlp
from brain_core import Brain, MasterWeights, Stage, TotalSteps

FINE_TUNING = partial(torch.optim.AdamW, lr=1e-5)


@mistake("rounded_updates")
def bf16_weights(settings: dict[str, Any], fixed: bool) -> Brain:
    """The model is cast to bf16, which rounds away the updates of a fine-tuning rate."""

    class Task(Supervised):
        def compute_forward(self, batch: Any, stage: Stage) -> Tensor:
            return self.modules.model(batch[0].bfloat16()).float()

    optimizer = MasterWeights(FINE_TUNING) if fixed else FINE_TUNING
    return fit(mlp().bfloat16(), classes(), settings, Task, optimizer=optimizer)


@mistake("rounded_updates")
def hf_model_kept_in_bf16(settings: dict[str, Any], fixed: bool) -> Brain:
    """A language model is fine-tuned in the bf16 that it was published in."""
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(use_cache=False, **tasks.ONE_LAYER, **tasks.SPECIAL_TOKENS)).bfloat16()
    if fixed:
        model.float()
    return fit(model, tasks.texts(), settings, HuggingFace, optimizer=FINE_TUNING, collate=tasks.pad_texts)


@mistake("zero_factors")
def lora_factors_both_zero(settings: dict[str, Any], fixed: bool) -> Brain:
    """Both factors of a hand-written LoRA start at zero, so neither gets a gradient."""

    class Adapted(Network):
        def __init__(self) -> None:
            super().__init__()
            self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
            self.down = nn.Parameter(torch.randn(2, WIDTH) / 4 if fixed else torch.zeros(2, WIDTH))
            self.up = nn.Parameter(torch.zeros(WIDTH, 2))

        def hidden(self, features: Tensor) -> Tensor:
            return self.base(features) + features @ self.down.T @ self.up.T

    model = Adapted()
    model.encoder.requires_grad_(False)
    return fit(model, classes(), settings)


@mistake("zero_factors")
def peft_adapter_reset_to_zero(settings: dict[str, Any], fixed: bool) -> Brain:
    """An adapter of ``peft`` is reset by zeroing all of its weights."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tasks.gpt2(), LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))
    for name, weight in model.named_parameters():
        if ("lora_B" if fixed else "lora_") in name:
            nn.init.zeros_(weight)
    return fit(model, tasks.texts(), settings, HuggingFace, collate=tasks.pad_texts)


@mistake("vanished_rate")
def warm_up_never_stepped(settings: dict[str, Any], fixed: bool) -> Brain:
    """A warm-up sets the rate to 0 when it is built, and nothing steps it."""

    class Task(Supervised):
        def init_optimizers(self) -> None:
            super().init_optimizers()
            self.warm_up = lr_scheduler.LambdaLR(self.optimizer, lambda step: min(1.0, step / 5))

        def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Tensor, should_step: bool) -> None:
            if fixed and should_step:
                self.warm_up.step()

    return fit(mlp(), classes(), settings, Task, epochs=3)


@mistake("vanished_rate")
def step_decay_in_epochs(settings: dict[str, Any], fixed: bool) -> Brain:
    """``StepLR`` is given its period in epochs, and is stepped after each update."""
    schedule = partial(lr_scheduler.StepLR, step_size=2 * tasks.EPOCH_BATCHES if fixed else 2, gamma=0.1)
    return fit(mlp(), classes(), settings, epochs=3, scheduler_factory=schedule)


@mistake("vanished_rate")
def linear_decay_in_epochs(settings: dict[str, Any], fixed: bool) -> Brain:
    """A linear decay is given the number of epochs, and reaches 0 after that many updates."""
    schedule = partial(lr_scheduler.PolynomialLR, total_iters=TotalSteps() if fixed else 3)
    return fit(mlp(), classes(), settings, epochs=3, scheduler_factory=schedule)


@mistake("stale_gradients")
def no_zero_grad(settings: dict[str, Any], fixed: bool) -> Brain:
    """A hand-written step never clears the gradients."""

    class Task(Supervised):
        def fit_batch(self, batch: Any) -> Tensor:
            loss = self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)
            loss.backward()
            self.optimizer.step()
            if fixed:
                self.optimizer.zero_grad()
            return loss.detach()

    return fit(mlp(), classes(), settings, Task)


@mistake("stale_gradients")
def second_optimizer_not_cleared(settings: dict[str, Any], fixed: bool) -> Brain:
    """A step with two optimizers clears the gradients of only one."""

    class Task(Supervised):
        def init_optimizers(self) -> None:
            parts = self.modules.model.named_children()
            self.optimizers_dict = {name: self.opt_class(part.parameters()) for name, part in parts}

        def fit_batch(self, batch: Any) -> Tensor:
            self.optimizers_dict["encoder"].zero_grad()
            if fixed:
                self.optimizers_dict["head"].zero_grad()
            loss = F.cross_entropy(self.modules.model(batch[0]), batch[1])
            loss.backward()
            for optimizer in self.optimizers_dict.values():
                optimizer.step()
            return loss.detach()

    return fit(Network(), classes(), settings, Task)
