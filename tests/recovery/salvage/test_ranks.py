"""One rank salvages while the other does not."""

import logging
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from brain_core import Checkpointer, DataParallel, FullyShard, Salvage, Stage
from brain_core.recovery.lockstep import Abandoned, without_collectives
from tests.ranks import run_ranks
from tests.recovery.salvage.test_memory import Sized, fused_net, net, with_long
from tests.recovery.salvage.text import Speller, examples, filtered, fit, listed, loss_of, network, plain_loop, speller
from tests.tasks import assert_same, state_of

FP16 = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=1024.0)}


class Heard(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("brain_core").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def weights(brain):
    return state_of(brain.modules.model.module)


# By the size of a batch, the number of examples.
COUNTS = {16: 256, 64: 512, 256: 1024}


def dirty_runs(rank, folder, split):
    results = {}
    for size, count in COUNTS.items():
        for share in (0.01, 0.05):
            for name, settings in [("plain", {}), ("accumulation", {"grad_accumulation_factor": 2}), ("fp16", FP16)]:
                place = folder / f"{size}-{share}-{name}"
                brain = speller(net(), salvage=Salvage(split=split), output_folder=place, **settings)
                fit(brain, examples(count, share)[0], size)
                results[size, share, name] = weights(brain), brain.skipped_steps
    return results


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.sampled
def test_dirty_data_on_two_ranks_equals_the_plain_loop_on_filtered_batches(tmp_path, split):
    first, second = run_ranks(dirty_runs, 2, tmp_path, split, timeout=240)
    assert_same(list(first.values()), list(second.values()))
    for (size, share, name), (state, skips) in first.items():
        data, bad = examples(COUNTS[size], share)
        settings = {"accumulation": 1 + (name == "accumulation"), "fp16": name == "fp16"}
        expected = plain_loop(data, filtered(data, bad, 2 * size), net(), **settings)
        assert_same(state, expected, tolerance=2e-3 if name == "fp16" else 1e-5)
        assert skips == 0
        assert sorted(row["index"] for row in listed(tmp_path / f"{size}-{share}-{name}")) == sorted(bad)


def clean_runs(rank):
    runs = [
        fit(speller(salvage=salvage, grad_accumulation_factor=2), examples(200)[0], 16)
        for salvage in (Salvage(), False)
    ]
    return [weights(brain) for brain in runs]


def test_a_clean_run_has_the_bits_of_ddp_with_its_buffers():
    for with_it, without in run_ranks(clean_runs, 2):
        assert_same(with_it, without)


class Stopping(Speller):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == self.hparams.stop and self.rank:
            signal.raise_signal(signal.SIGTERM)


def resumed(rank, folder):
    def command(name, stop=None):
        brain = speller(None, Stopping, Checkpointer(folder / name / "save"), output_folder=folder / name, stop=stop)
        return fit(brain, examples(640, 0.05, kinds=("nan", "nan", "loss"))[0], 32, epochs=2, shuffle=True)

    with pytest.raises(SystemExit):
        command("parts", stop=12)
    return weights(command("parts")), weights(command("whole"))


def test_a_dirty_run_resumes_exactly(tmp_path):
    for parts, whole in run_ranks(resumed, 2, tmp_path):
        assert_same(parts, whole)
    assert listed(tmp_path / "parts") == listed(tmp_path / "whole")


# Rank 0 gets the even examples. Example 37 does not fit alone.
LONG = {2: 3, 21: 8, 37: 9, 70: 2, 71: 2}


class Scheduled(Sized):
    def compute_forward(self, batch, stage):
        self.modules.model.module[3].size = len(batch[0]) * batch[2][:, 1].max().item()
        return self.modules.model(batch[0])

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams.updates += should_step


def short_of_memory(rank):
    results = []
    for when, size, accumulation in MEMORY:
        parallel = DataParallel(shard_evaluation=True)
        brain = speller(net(8, when), Scheduled, grad_accumulation_factor=accumulation, updates=0, parallel=parallel)
        fit(brain, with_long(96, LONG), size)
        brain.modules.model.module[3].when = "forward"
        loss = brain.evaluate(with_long(96, LONG | {37: 8}), test_loader_kwargs={"batch_size": size})
        results.append((weights(brain), brain.hparams.updates, loss))
    return results


MEMORY = [("forward", 8, 1), ("backward", 8, 1), ("backward", 8, 3), ("forward", 1, 1), ("backward", 1, 3)]


def test_one_rank_runs_out_of_memory():
    first, second = run_ranks(short_of_memory, 2)
    assert_same(first, second)
    data = with_long(96, LONG)
    for (_, size, accumulation), (state, updates, loss) in zip(MEMORY, first, strict=True):
        expected = plain_loop(data, filtered(data, {37}, 2 * size), net(), accumulation=accumulation)
        assert_same(state, expected, tolerance=1e-5)
        assert updates == 96 // (2 * size * accumulation)
        assert loss == pytest.approx(loss_of(expected(data[:][0]), data[:]).item(), rel=1e-4)


def summed(values):
    dist.all_reduce(values)
    return values * 2


def compiled(rank):
    brain = fit(speller(fused_net(), parallel=DataParallel(shard_evaluation=True)), examples(32)[0], 8)
    with pytest.raises(Abandoned), without_collectives():  # Compiled code still may not wait for the other ranks.
        torch.compile(summed, backend="aot_eager", fullgraph=True)(torch.ones(1))
    return weights(brain), brain.evaluate(examples(32)[0], test_loader_kwargs={"batch_size": 8})


def test_examples_that_fit_only_when_compiled_are_trained_on_and_scored():
    data, _ = examples(32)
    expected = plain_loop(data, filtered(data, {}, 16), net())
    for state, loss in run_ranks(compiled, 2):
        assert_same(state, expected, tolerance=1e-5)
        assert loss == pytest.approx(loss_of(expected(data[:][0]), data[:]).item(), rel=1e-4)


class Communicating(Speller):
    def compute_objectives(self, predictions, batch, stage):
        dist.all_reduce(torch.ones(1))
        return loss_of(predictions, batch)


class HandWritten(Speller):
    def fit_batch(self, batch):
        self.backward(loss := loss_of(self.compute_forward(batch, Stage.TRAIN), batch))
        self.optimizers_step()
        return loss


class Clipping(Speller):
    def backward(self, loss):
        super().backward(loss)
        torch.nn.utils.clip_grad_norm_(self.modules.parameters(), 0.1)


def clipping_by_hand(rank):
    return [weights(fit(speller(cls=Clipping, salvage=each), examples(96)[0], 16)) for each in (Salvage(), False)]


def test_a_backward_of_the_users_still_sees_averaged_gradients():
    assert_same(*run_ranks(clipping_by_hand, 2)[0])


def awkward(rank):
    results = {}
    for name, settings in {
        "sharded": {"parallel": FullyShard()},
        "communicating": {"cls": Communicating},
        "by hand": {"cls": HandWritten},
        "mostly bad": {},
    }.items():
        heard, bad = Heard(), range(33, 64, 2) if name == "mostly bad" else [35]
        brain = fit(speller(network(norm=False), **settings), examples(96, bad)[0], 16)
        results[name] = brain.skipped_steps, brain.optimizer_step, list(heard.lines)
    return results


def test_what_cannot_be_salvaged_is_skipped_together_and_said():
    first, second = run_ranks(awkward, 2)
    counts = {"sharded": (1, 2), "communicating": (1, 2), "by hand": (0, 3), "mostly bad": (1, 2)}
    assert [{name: each[:2] for name, each in results.items()} for results in (first, second)] == [counts] * 2
    assert first["sharded"][2][0].startswith("Salvage does nothing in training, since the model is sharded")
    assert first["by hand"][2][0].startswith("Salvage cannot split a training batch")
    assert "the step communicates with other ranks" in first["communicating"][2][0]


class Reporting(Scheduled):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.step == 1:
            dist.all_reduce(loss.detach().clone())


def communicating_and_short(rank, folder, in_hook):
    brain = speller(net(16), Reporting, grad_accumulation_factor=2)
    try:
        fit(brain if in_hook else speller(net(8 if rank else 16), Communicating), with_long(64, {33: 2}), 16)
    except RuntimeError as error:
        (folder / str(rank)).write_text(str(error))
    if rank:
        os._exit(0)


@pytest.mark.parametrize("in_hook", [False, True])
def test_a_rank_that_cannot_split_without_leaving_another_waiting_stops(tmp_path, in_hook):
    with pytest.raises((AssertionError, FileNotFoundError)) as caught:
        run_ranks(communicating_and_short, 2, tmp_path, in_hook, timeout=60)
    assert "hung ranks: [0" not in str(caught.value) and "hung ranks: [1" not in str(caught.value)
    assert "its pass communicates with other ranks" in (tmp_path / "1").read_text()
    assert (tmp_path / "0").exists()


def fill_in(rank):
    """Rank 0's only batch must be split, and is then its stand-in for five steps."""
    data = with_long(48, {0: 4})
    batches = [data[start : start + 8] for start in (range(8, 48, 8) if rank else [0])]
    brain = speller(net(8), Scheduled, updates=0)
    brain.fit(range(1), iter(batches))
    return weights(brain)


def test_a_rank_whose_stream_has_ended_keeps_in_step_though_its_last_batch_does_not_fit():
    batches = [list(range(16)), *(list(range(start, start + 8)) for start in range(16, 48, 8))]
    assert_same(run_ranks(fill_in, 2), [state_of(plain_loop(with_long(48, {}), batches, net()))] * 2, tolerance=1e-5)
