"""A command that is stopped and run again, and the plain PyTorch loop that changes its settings at that step."""

import signal
import warnings

import pytest
import torch

from brain_core import Checkpointer
from tests.tasks import ADAM, Regressor, faulty_loss, make_batches, mlp, train, warnings_in

BATCHES = make_batches(4)
STOP, STEPS = 6, 12


class Stoppable(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == self.hparams._stop:
            signal.raise_signal(signal.SIGTERM)


def command(folder, opt_class=ADAM, schedule=None, *, model=None, cls=Stoppable, stop=None, epochs=3, **hparams):
    hparams = {"scheduler_factory": schedule, "_stop": stop, "max_grad_norm": None, **hparams}
    model = mlp(norm=False) if model is None else model
    return train(BATCHES, model, opt_class, cls, Checkpointer(folder), epochs=epochs, **hparams)


def stopped(*args, stop=STOP, **kwargs):
    with pytest.raises(SystemExit):
        command(*args, stop=stop, **kwargs)


def plain_run(first, second=None, *, model=None, at=STOP, steps=STEPS):
    """Each part is an opt_class and a schedule. The second takes over the moments, with its schedule at that step."""
    model, moments = mlp(norm=False) if model is None else model, {}
    for (opt_class, schedule), span in [(first, range(at)), (second, range(at, steps))][: 1 + bool(second)]:
        optimizer = opt_class(model.parameters())
        scheduler = schedule and schedule(optimizer)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(span.start if scheduler else 0):
                scheduler.step()
        optimizer.state.update(moments)
        for step in span if second else range(steps):
            batch = BATCHES[step % len(BATCHES)]
            faulty_loss(model(batch[0]), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
        moments = optimizer.state
    return model


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def changes_in(caplog):
    prefix = "The run goes on with the command's changes: "
    return [line.removeprefix(prefix).removesuffix(".") for line in warnings_in(caplog) if line.startswith(prefix)]
