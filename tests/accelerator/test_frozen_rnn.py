"""cuDNN has no backward pass for an RNN in eval mode. Layers before a frozen one train all the same."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.checks.runs import collecting
from brain_core import Brain, Freeze, TrainingDiverged
from tests.tasks import SGD, assert_same, faulty_loss, joined, loader, make_batches, with_fault

WAYS = pytest.mark.parametrize("way", ["Freeze", "by hand"])


class Recurrent(nn.Module):
    """Each example is a sequence of one."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.5)

    def forward(self, inputs):
        return self.rnn(inputs[None])[0][0, :, :1]


class Chain(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.frozen(self.modules.stem(batch[0]))

    def compute_objectives(self, predictions, batch, stage):
        return faulty_loss(predictions, batch)


def parts():
    torch.manual_seed(0)
    return nn.Linear(4, 4), Recurrent()


def chain(way, device, until_step=None, **hparams):
    stem, recurrent = parts()
    if way == "by hand":
        recurrent.requires_grad_(False).eval()
    else:
        hparams["callbacks"] = [Freeze("frozen", until_step=until_step)]
    hparams |= {"device": device, "noprogressbar": True, "max_grad_norm": None}
    return Chain({"stem": stem, "frozen": recurrent}, SGD, hparams)


@WAYS
def test_training_and_the_search_for_a_bad_example_pass_through_it_without_dropout(way, device):
    batches = make_batches(4)
    dirty = [*batches[:3], with_fault(batches[3], "nan example")]
    brain = chain(way, device, valid_interval_steps=3)
    brain.fit(range(2), loader(dirty), loader(batches[:1]))

    stem, recurrent = parts()
    optimizer = SGD(stem.parameters())
    for batch in 2 * [*batches[:3], [each[1:] for each in batches[3]]]:
        faulty_loss(recurrent.eval()(stem(batch[0])), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert brain.skipped_steps == 0
    assert_same(brain.modules.stem.cpu(), stem, tolerance=5e-4)  # cuDNN uses TF32.


@WAYS
def test_so_does_the_diagnosis(way, device):
    def poison(module, inputs, outputs):
        outputs.register_hook(lambda gradient: gradient * torch.nan)

    brain = chain(way, device)
    brain.modules.stem.register_forward_hook(poison)
    with pytest.raises(TrainingDiverged, match="first appear in the backward pass"):
        brain.fit(range(1), loader(make_batches(6)))


def test_so_do_the_probes_of_a_debug_run_in_eval_mode(device):
    brain = chain("Freeze", device, debug=True, grad_accumulation_factor=2)  # A probe compares the batches' gradients.
    with collecting() as collector:
        brain.fit(range(1), TensorDataset(*joined(make_batches(4))), train_loader_kwargs={"batch_size": 6})
    assert not collector.failures


def test_it_trains_once_it_thaws_inside_an_epoch(device):
    brain = chain("Freeze", device, until_step=2)
    brain.fit(range(1), loader(make_batches(4)))
    assert not torch.equal(brain.modules.frozen.rnn.weight_ih_l0.cpu(), parts()[1].rnn.weight_ih_l0)
