"""The reference: a task trained in plain PyTorch, with none of the library's machinery."""

import math
import types

import torch
from torch import nn

from benchmarks.recovery.runs import Task
from brain_core import Brain, Stage

MAX_GRAD_NORM = 5.0
SMALL = 2048


def clip(parameters: list[torch.Tensor], limit: float) -> None:
    """``clip_grad_norm_``, rounded as the Brain rounds it: small gradients share a norm, and Python adds the norms."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    parts = [gradient for gradient in gradients if gradient.numel() > SMALL]
    if small := [gradient.flatten() for gradient in gradients if gradient.numel() <= SMALL]:
        parts.append(torch.cat(small))
    norm = math.hypot(*(torch.linalg.vector_norm(part).item() for part in parts))
    if norm > limit:
        for gradient in gradients:
            gradient.mul_(limit / (norm + 1e-6))


class StandIn:
    """The little of a Brain that the tasks use. Their hooks are copied onto it, so they cannot call ``super()``."""

    def __init__(self, task):
        self.modules = nn.ModuleDict(task.modules)
        self.opt_class = task.opt_class
        self.hparams = types.SimpleNamespace(**task.hparams)
        self.max_grad_norm = task.hparams.get("max_grad_norm", MAX_GRAD_NORM)
        self.global_step = 0
        self.init_optimizers()
        factory = task.hparams.get("scheduler_factory")
        self.schedulers = {name: factory(each) for name, each in self.optimizers_dict.items()} if factory else {}

    def init_optimizers(self):
        self.optimizer = self.opt_class(self.modules.parameters())
        self.optimizers_dict = {"optimizer": self.optimizer}

    def on_fit_batch_start(self, batch, should_step):
        pass

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        pass

    def fit_batch(self, batch):
        self.on_fit_batch_start(batch, True)
        outputs = self.compute_forward(batch, Stage.TRAIN)
        loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
        self.backward(loss)
        self.optimizers_step()
        self.on_fit_batch_end(batch, outputs, loss, True)
        return loss.detach()

    def backward(self, loss):
        loss.backward()

    def optimizers_step(self, name=None):
        for chosen in [name] if name else self.optimizers_dict:
            optimizer = self.optimizers_dict[chosen]
            if self.max_grad_norm is not None:
                clip([each for group in optimizer.param_groups for each in group["params"]], self.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if self.schedulers:
                self.schedulers[chosen].step()
        return True


def plain_loop(task: Task) -> torch.Tensor:
    """Train the task, and return the state of its modules in the form of ``Result.weights``."""
    own_classes = [each for each in reversed(task.brain_class.__mro__) if each not in Brain.__mro__]
    hooks = {name: value for each in own_classes for name, value in vars(each).items()}
    trainer = type(task.brain_class.__name__, (StandIn,), hooks)(task)
    loader = torch.utils.data.DataLoader(task.batches, batch_size=None)
    for _ in range(task.epochs):
        trainer.modules.train()
        for optimizer in trainer.optimizers_dict.values():
            optimizer.zero_grad()
        for batch in loader:
            trainer.global_step += 1
            trainer.fit_batch(batch)
    return torch.cat([tensor.flatten().double() for tensor in trainer.modules.state_dict().values()])
