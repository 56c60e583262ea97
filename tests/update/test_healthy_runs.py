"""A healthy run is the plain PyTorch loop."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from brain_core import DivergenceGuard
from tests.tasks import (
    ADAM,
    DECAY,
    INF,
    SGD,
    HostReads,
    Regressor,
    assert_same,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    with_fault,
)


@pytest.mark.parametrize("opt_class", [ADAM, SGD, partial(torch.optim.AdamW, fused=True)])
def test_a_clean_run_is_bit_identical(opt_class):
    batches = make_batches(12)
    model, optimizer, _, _ = plain_loop(batches, opt_class=opt_class, epochs=2, clip=1e3, schedule=DECAY)
    brain = train(batches, opt_class=opt_class, epochs=2, max_grad_norm=1e3, scheduler_factory=DECAY)
    assert_same(brain.modules.model, model)
    assert_same(brain.optimizer, optimizer)
    assert (brain.global_step, brain.optimizer_step, brain.skipped_steps) == (24, 24, 0)


def test_shuffling_and_dropout_draw_the_same_random_numbers():
    data = TensorDataset(*joined(make_batches(7)))
    model, *_ = plain_loop(DataLoader(data, batch_size=8, shuffle=True), mlp(dropout=0.3), epochs=3)
    brain = make_brain(mlp(dropout=0.3), max_grad_norm=None)
    brain.fit(range(3), data, train_loader_kwargs={"batch_size": 8, "shuffle": True})
    assert_same(brain.modules.model, model)


def test_clipping_covers_all_groups_together():
    def two_groups(parameters):
        first, *rest = parameters
        return SGD([{"params": [first]}, {"params": rest, "lr": 0.2}])

    batches = make_batches(10)
    model, _, _, norms = plain_loop(batches, opt_class=two_groups, clip=0.1)
    assert min(norms) > 0.1
    assert_same(train(batches, opt_class=two_groups, max_grad_norm=0.1).modules.model, model, 1e-6)


@pytest.mark.parametrize("off", [None, INF, 0, -1])
def test_with_clipping_off_the_hook_still_gets_the_norm(off):
    seen = []

    class Watching(Regressor):
        def clip_gradients(self, parameters, total_norm):
            seen.append(total_norm)
            super().clip_gradients(parameters, total_norm)

    batches = [(x, 100 * y) for x, y in make_batches(4)]
    model, _, _, norms = plain_loop(batches)
    assert_same(train(batches, cls=Watching, max_grad_norm=off).modules.model, model)
    assert seen == pytest.approx(norms, rel=1e-6)
    assert min(seen) > 5


def test_an_overridden_clip_replaces_the_default():
    class ByValue(Regressor):
        def clip_gradients(self, parameters, total_norm):
            nn.utils.clip_grad_value_(parameters, 1e-3)

    before = mlp()
    brain = train(make_batches(1), cls=ByValue, opt_class=partial(torch.optim.SGD, lr=1.0), max_grad_norm=1e-9)
    moved = (brain.modules.model[0].weight - before[0].weight).abs().max()
    assert moved.item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("faulty", [False, True])
def test_there_is_one_host_read_for_each_update(precision, factor, faulty, monkeypatch, tmp_path):
    reads, after_batch = HostReads(monkeypatch), []

    class Counting(Regressor):
        def on_fit_batch_start(self, batch, should_step):
            after_batch.append(reads.count)

    batches = make_batches(13)
    if faulty:
        batches[4] = with_fault(batches[4], "nan input")
    brain = make_brain(
        opt_class=SGD,
        cls=Counting,
        precision=precision,
        grad_accumulation_factor=factor,
        max_grad_norm=0.1,
        output_folder=tmp_path,
        log_interval=2,
        noprogressbar=False,
        checks=False,  # They copy the first batches within main memory, which would count here.
        # A skip has no reads of its own. The search before it and the trial after it have.
        **({"salvage": False, "guards": [DivergenceGuard(tolerance=math.inf)]} if faulty else {}),
    )
    with reads:
        brain.fit(range(1), loader(batches))
    per_batch = [after - before for before, after in itertools.pairwise(after_batch)]
    expected = [int(step % factor == 0) for step in range(1, 13)]
    if not faulty:
        # In the first window Salvage compares random states, which are in main memory, and the weights' sizes are read.
        expected[:factor] = {1: [3], 3: [2, 1, 2]}[factor]
    assert per_batch == expected


def test_compiled_modules_train_like_plain_ones(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    # Tracing is torch's own. Only code generation, which takes a minute, is left out.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            return self.layers(x)

    batches = make_batches(5)
    brain = train([with_fault(batches[0], "nan input"), *batches], Net(), compile=True, max_grad_norm=None)
    assert graphs
    assert_same(brain.modules.model, plain_loop(batches, Net())[0])
