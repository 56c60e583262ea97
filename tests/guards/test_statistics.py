"""A finite fill value does not ruin normalisation statistics."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from brain_core import SpikeGuard, StatisticsGuard, TrainingDiverged
from tests.ranks import run_ranks
from tests.recovery.salvage.text import Speller, examples, filtered, fit, listed, network, plain_loop, speller
from tests.tasks import HostReads, assert_same, warnings_in


def poisoned(value, indices, count=960):
    data, _ = examples(count)
    data.tensors[0][indices, 3] = value
    return data


def net():
    return network(dropout=0.0)


@pytest.mark.parametrize("value", [1e4, -1e6, 1e20])
@pytest.mark.parametrize("index", [40, 950])
def test_without_salvage_the_batch_is_skipped(caplog, value, index):
    data = poisoned(value, index)
    brain = fit(speller(net(), salvage=False), data, 32)
    assert_same(
        brain.modules.model, plain_loop(data, [rows for rows in filtered(data, {}, 32) if index not in rows], net())
    )
    assert "running statistics have" in warnings_in(caplog)[0]


@pytest.mark.parametrize("value", [-9999.0, 1e20])
def test_by_default_only_the_example_is_lost(tmp_path, value):
    bad = [40, 41, 500, 950]
    brain = fit(speller(salvage=None, output_folder=tmp_path), data := poisoned(value, bad), 32)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 32)))
    assert [row["index"] for row in listed(tmp_path)] == bad


def test_a_fill_value_in_every_example_moves_only_the_mean():
    assert fit(speller(salvage=None), poisoned(1e4, slice(928, 960)), 32).skipped_steps == 1


def test_a_smaller_outlier_is_only_for_spike_guard_to_skip():
    data = poisoned(150.0, 950)
    assert [fit(speller(salvage=False, guards=each), data, 32).skipped_steps for each in ([], [SpikeGuard()])] == [0, 1]


def test_rare_huge_values_can_be_let_through(caplog):
    data = poisoned(1e4, 950)
    brain = fit(speller(salvage=None, guards=[StatisticsGuard(max_growth=float("inf"))]), data, 32)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 32)))
    assert not warnings_in(caplog)


def test_a_raw_column_on_a_large_scale_gets_no_warning(caplog):
    data, _ = examples(960)
    data.tensors[0][:, 3] = 5e4 + 2e4 * data.tensors[0][:, 3]
    assert not fit(speller(salvage=None), data, 32).skipped_steps and not warnings_in(caplog)


def test_another_data_set_on_another_scale_is_left_alone(caplog):
    data, _ = examples(960)
    data.tensors[0][320:] *= 255
    brain = fit(speller(salvage=None), data, 32)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 32)))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("scale", "offset", "size"), [(1e-3, 0, 2), (1, 0, 2), (1e-3, 0, 32), (1, 0, 32), (100, 0, 32), (1, 100, 32)]
)
def test_data_on_any_scale_passes(caplog, scale, offset, size):
    data, _ = examples(960)
    data.tensors[0].mul_(scale).add_(offset)
    fit(speller(salvage=False), data, size)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("value", [1e4, 1e6])
def test_poison_in_nearly_every_batch_and_in_the_first(caplog, value):
    bad = list(range(7, 1280, 100))
    data = poisoned(value, bad, 1280)
    brain = fit(speller(guards=[SpikeGuard()]), data, 256)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 256)))
    caplog.clear()
    fit(speller(salvage=False), poisoned(1e6, bad, 1280), 256)
    assert warnings_in(caplog)[0].startswith("Step 1: the first batch has grown")


@pytest.mark.parametrize("scale", [8, 100])
def test_no_example_is_blamed_for_the_scale_of_all(scale):
    data, _ = examples(320)
    data.tensors[0].mul_(scale)
    brain = fit(speller(guards=[SpikeGuard()]), data, 32)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 32)))


def test_a_lasting_change_of_scale_becomes_normal(caplog):
    data, _ = examples(960)
    data.tensors[0][320:] *= 1000
    assert fit(speller(net(), salvage=False, guards=[SpikeGuard(patience=3)]), data, 32).skipped_steps == 3
    assert "this scale is taken as normal" in caplog.text


def test_lasting_overflow_raises_the_alarm():
    brain = speller(salvage=False)
    with pytest.raises(TrainingDiverged, match="have overflowed in 6 updates in a row"):
        fit(brain, poisoned(1e21, slice(0, None, 32)), 32)
    assert brain.modules.model[1].running_var.isfinite().all()


def test_a_users_own_normaliser_is_protected():
    class Normaliser(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("std", torch.zeros(12))

        def forward(self, x):
            self.std = 0.9 * self.std + 0.1 * x.std(0)
            return x.tanh()

    model = nn.Sequential(Normaliser(), network(norm=False))
    assert fit(speller(model, salvage=False, guards=[SpikeGuard()]), poisoned(1e4, 950), 32).skipped_steps == 1
    assert model[0].std.max() < 1


def test_it_adds_no_host_read(monkeypatch):
    def reads(count):
        brain, data = speller(salvage=False, checks=False, guards=[SpikeGuard()]), examples(32 * count)[0]
        with HostReads(monkeypatch) as counter:
            brain.fit(range(1), DataLoader([data[rows] for rows in filtered(data, {}, 32)], batch_size=None))
        monkeypatch.undo()
        return counter.count

    assert reads(15) - reads(5) == 10


def on_ranks(rank):
    brain = fit(speller(net(), Speller, salvage=False, guards=[SpikeGuard()]), poisoned(1e4, 951), 16)
    return brain.skipped_steps, brain.modules.model[1].running_var.max().item() < 2


def test_all_ranks_skip_what_one_has_seen():
    assert run_ranks(on_ranks, 2) == [(1, True)] * 2
