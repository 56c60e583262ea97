"""What a recoverable may hold, and that it comes back as it was."""

import functools
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torchdata.stateful_dataloader import StatefulDataLoader

from brain_core import Checkpointer, CheckpointError
from tests.checkpoints.parts import Box, assert_same, training


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        [np.float64(0.1), np.uint64(2**63), np.bool_(True), np.str_("é"), np.array(3.0), np.zeros((0, 2))],
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        defaultdict(list, {1: [np.int8(2)]}),
        Counter([1, 1, 2]),
        deque([1, (2, b"", b"\xff")], maxlen=3),
        OrderedDict({(1, 2): {3}, np.int64(4): frozenset([5])}),
        {"__brain_core__": "range", "value": (0, 1, 1)},
        [range(1, 9, 2), Path("a/b"), 1j, math.inf, torch.device("cpu"), torch.float16, torch.Size([2])],
        [torch.eye(2).to_sparse(), torch.ones(2).to(torch.float8_e4m3fn), nn.Parameter(torch.ones(1) * 1j)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_common_values_come_back_with_their_types(tmp_path, value):
    saved = Checkpointer(tmp_path, {"box": Box(value)}).save_checkpoint()
    assert "value" in torch.load(saved.paramfiles["box"], weights_only=True)
    box = Box()
    Checkpointer(tmp_path, {"box": box}).recover_if_possible()
    assert repr(box.value) == repr(value)


def test_a_value_that_could_not_be_loaded_is_refused_when_saving(tmp_path):
    tagged = torch.zeros(1)
    tagged.owner = Box()
    for value in (Box(), np.array([None]), tagged):
        checkpointer = Checkpointer(tmp_path, {"box": Box([value])})
        with pytest.raises(CheckpointError, match=r"'box/value/0'.*custom_save_hook"):
            checkpointer.save_checkpoint()
        assert checkpointer.list_checkpoints() == []


def test_loading_never_unpickles_an_object(tmp_path):
    Checkpointer(tmp_path, {"box": Box()}, custom_save_hooks={"box": torch.save}).save_checkpoint()
    with pytest.raises(CheckpointError, match="pickled code"):
        Checkpointer(tmp_path, {"box": Box()}).recover_if_possible()


class Warmup(lr.LRScheduler):
    def __init__(self, optimizer):
        self.shape = self.linear
        super().__init__(optimizer)

    def linear(self):
        return self.last_epoch / 10

    def get_lr(self):
        return [base * self.shape() for base in self.base_lrs]


SCHEDULES = {
    lr.LambdaLR: lambda o: [lambda step: np.cos(step / 10)],
    lr.MultiplicativeLR: lambda o: [functools.partial(min, 0.9)],
    lr.StepLR: lambda o: [2],
    lr.MultiStepLR: lambda o: [[2, 5, 5]],
    lr.ConstantLR: lambda o: [],
    lr.LinearLR: lambda o: [],
    lr.ExponentialLR: lambda o: [0.9],
    lr.PolynomialLR: lambda o: [],
    lr.CosineAnnealingLR: lambda o: [9],
    lr.CosineAnnealingWarmRestarts: lambda o: [2, 2],
    lr.CyclicLR: lambda o: [0.1, 1, 2],
    lr.OneCycleLR: lambda o: [1, 20],
    lr.ReduceLROnPlateau: lambda o: ["min", 0.5, 3],
    lr.SequentialLR: lambda o: [[lr.LinearLR(o), lr.MultiStepLR(o, [2])], [2]],
    lr.ChainedScheduler: lambda o: [[lr.LinearLR(o), lr.MultiStepLR(o, [5])]],
    torch.optim.swa_utils.SWALR: lambda o: [0.05],
    Warmup: lambda o: [],
}


@pytest.mark.parametrize("kind", SCHEDULES, ids=lambda kind: kind.__name__)
def test_a_schedule_continues_where_it_was(tmp_path, kind):
    def start():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1, momentum=0.9)
        first = [] if kind is lr.ChainedScheduler else [optimizer]
        schedule = kind(*first, *SCHEDULES[kind](optimizer))
        return Checkpointer(tmp_path, {"optimizer": optimizer, "schedule": schedule})

    def rates(checkpointer, steps):
        optimizer, schedule = checkpointer.recoverables.values()
        for _ in range(steps):
            optimizer.step()
            schedule.step(*[1.0] * (kind is lr.ReduceLROnPlateau))
            yield optimizer.param_groups[0]["lr"]

    interrupted, resumed = start(), start()
    before = list(rates(interrupted, 3))
    resumed.load_checkpoint(interrupted.save_checkpoint())
    assert before + list(rates(resumed, 5)) == list(rates(start(), 8))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_continues_where_it_was(tmp_path, workers):
    first, second = (StatefulDataLoader(range(12), 2, shuffle=True, num_workers=workers) for _ in range(2))
    batches = iter(first)
    next(batches)
    Checkpointer(tmp_path, {"loader": first}).save_checkpoint()
    Checkpointer(tmp_path, {"loader": second}).recover_if_possible()
    assert_same(list(second), list(batches))


def nested(seed, wrap):
    torch.manual_seed(seed)
    inner = nn.ModuleDict({"module": wrap(nn.BatchNorm1d(2))})
    nn.init.normal_(next(inner.parameters()))
    return wrap(nn.Sequential(OrderedDict(module=wrap(inner))))


@pytest.mark.parametrize(
    "wrap", [functools.partial(torch.compile, backend="eager"), lambda module: nn.DataParallel(module).cpu()]
)
def test_wrappers_leave_no_prefix_but_a_submodule_called_module_stays(tmp_path, wrap):
    expected = nested(0, lambda module: module).state_dict()
    saved = Checkpointer(tmp_path, {"model": nested(0, wrap)}).save_checkpoint()
    in_file = torch.load(saved.paramfiles["model"], weights_only=True)
    assert_same(in_file, expected)
    assert in_file._metadata == expected._metadata
    for model in (nested(1, wrap), nested(1, lambda module: module)):
        Checkpointer(tmp_path, {"model": model}).recover_if_possible()
        assert_same(list(model.state_dict().values()), list(expected.values()))


def test_modules_that_take_their_shape_from_the_state_load(tmp_path):
    def build():
        return nn.Sequential(nn.LazyLinear(3), torch.ao.quantization.PerChannelMinMaxObserver())

    used, fresh = build(), build()
    checkpointer = Checkpointer(tmp_path, {"model": used})
    used(torch.randn(4, 2))
    Checkpointer(tmp_path, {"model": fresh}).load_checkpoint(checkpointer.save_checkpoint())
    assert_same(fresh.state_dict(), used.state_dict())


class Adopter(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        self.weight.data = state[f"{prefix}weight"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaded_tensors_do_not_stay_mapped_to_their_files(tmp_path):
    checkpointer = Checkpointer(tmp_path, training(0) | {"box": Box(torch.ones(9)), "adopter": Adopter(2, 2)})
    checkpointer.load_checkpoint(checkpointer.save_checkpoint())
    mean = checkpointer.average_checkpoints("model")
    assert mean and str(tmp_path) not in Path("/proc/self/maps").read_text()
