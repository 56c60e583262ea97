from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from brain_core import TrainingDiverged
from tests.inside import private
from tests.tasks import ADAM, assert_same, loader, make_batches, make_brain, plain_loop, train, with_fault


class Tracker(nn.Module):
    def __init__(self, size, how, start=0):
        super().__init__()
        self.linear, self.how, self.calls_left = nn.Linear(4, 1), how, start
        self.register_buffer("seen", None if how == "create" else torch.zeros(size))

    def forward(self, x):
        self.calls_left -= 1
        if self.calls_left < 0:
            mean = x.mean()
            if self.how == "in place":
                self.seen += mean
            elif self.how == "through data":
                self.seen.data.add_(mean)
            elif self.how == "grow":
                self.seen = torch.cat([self.seen, mean[None]])
            elif self.how in ("rebind", "create"):
                self.seen = mean[None] if self.seen is None else self.seen + mean
        return self.linear(x)


def check(build, bad_at, opt_class=ADAM):
    batches = make_batches(8)
    dirty = list(batches)
    for index in reversed(bad_at):
        dirty.insert(index, with_fault(batches[0], "nan input"))
    torch.manual_seed(0)
    model = plain_loop(batches, build(), opt_class)[0]
    torch.manual_seed(0)
    assert_same(train(dirty, build(), opt_class, max_grad_norm=None).modules.model, model)


@pytest.mark.parametrize("how", ["in place", "through data", "rebind", "grow", "create"])
@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("bad_at", [(0,), (1, 5), (5, 5, 7)])
def test_a_buffer_is_put_back_however_it_was_changed(how, size, bad_at):
    check(lambda: Tracker(size, how), bad_at)


@pytest.mark.parametrize("how", ["in place", "rebind"])
def test_a_large_buffer_that_begins_to_change_late_is_put_back(how):
    check(lambda: Tracker(100_000, how, start=4), (6,))


@pytest.mark.parametrize("bad_at", [(0,), (3,)])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(4, 3), nn.LazyBatchNorm1d(), nn.Linear(3, 1)),
        lambda: nn.Sequential(nn.Linear(4, 20_000), nn.BatchNorm1d(20_000), nn.Linear(20_000, 1)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)),
    ],
)
def test_torchs_own_stateful_modules_are_put_back(build, bad_at):
    check(build, bad_at, partial(ADAM, lr=1e-5))  # The usual rate wrecks the wide model, which is an alarm.


def test_a_large_constant_buffer_is_not_copied_at_each_step():
    class LargeOps(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            leaves = torch.utils._pytree.tree_leaves(args)
            self.count += any(isinstance(leaf, torch.Tensor) and leaf.numel() == 100_000 for leaf in leaves)
            return func(*args, **(kwargs or {}))

    def count(steps):
        brain = make_brain(Tracker(100_000, "constant"))
        with LargeOps() as ops:
            brain.fit(range(1), loader(make_batches(steps)))
        return ops.count

    assert 0 < count(5) == count(50)


def test_a_cache_that_grew_in_a_skipped_step_stays_usable():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.length = nn.Linear(4, 1), 0
            self.register_buffer("cache", torch.zeros(0, 1), persistent=False)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.cache = len(x), torch.arange(len(x))[:, None] / 10
            return self.linear(x) + self.cache[: len(x)]

    short, long = make_batches([3, 9])
    assert train([short, with_fault(long, "nan input"), long], Cached()).optimizer_step == 2


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(4)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(4.0).expand(8, 4),
        lambda: torch.eye(8).to_sparse(),
        lambda: torch.eye(200).to_sparse_csr(),
        inference_tensor,
    ],
)
def test_an_unusual_constant_buffer_comes_through_a_skip(make):
    def build():
        model = nn.Linear(4, 1)
        model.register_buffer("constant", make(), persistent=False)
        return model

    check(build, (3,))


def test_a_buffer_that_is_registered_by_a_bad_batch_is_made_again():
    class Centred(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "centre"):
                self.register_buffer("centre", x.mean(0))
            return super().forward(x - self.centre)

    check(lambda: Centred(4, 1), (0,))


@pytest.mark.parametrize("how", ["in place", "rebind"])
def test_a_large_buffer_that_keeps_changing_is_not_sent_to_the_host(how):
    brain = train(make_batches(8), Tracker(100_000, how))
    assert [slot.copied_each_step for slot in private(brain, "context").state.transaction.buffers._slots] == [True]


def test_statistics_that_overflow_under_a_finite_loss_are_an_alarm():
    batches = make_batches(8)
    for inputs, _ in batches[1:]:
        inputs[0, 0] = 1e21
    brain = make_brain(salvage=False)
    with pytest.raises(TrainingDiverged, match=r"step 7: .* running statistics have overflowed in 6 updates in a row"):
        brain.fit(range(1), loader(batches))
    assert brain.modules.model[1].running_var.isfinite().all()
