"""A fault on one rank is a decision of all."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from brain_core import Checkpointer, TensorParallel, TrainingDiverged, run_on_main, seed_everything
from tests.distributed.tasks import PLANS, SGD, Net, Recording, brain_for, examples, listen, weights
from tests.ranks import run_ranks
from tests.resume.killable import Augmented
from tests.tasks import ADAM, DECAY, assert_same, loader, make_batches, mlp, with_fault


def fit_with_faults(rank, plan, precision):
    """Each fault on rank 1: never, once, and from the fourth batch on."""
    lines, results = listen(), {}
    batches = make_batches(6, seed=0 if plan == "tp" else rank)
    scaler = partial(torch.amp.GradScaler, init_scale=256, growth_interval=1000)

    def fit(data):
        brain = brain_for(plan, precision=precision, scaler_factory=scaler)
        try:
            brain.fit(range(1), loader(data))
        except TrainingDiverged as error:
            return weights(brain), str(error)
        return weights(brain), brain.scaler.get_scale()

    results["clean"], results["three"] = fit(batches), fit(batches[:3])
    for fault in ("nan input", "inf loss", "inf gradient"):
        bad = with_fault(batches[0], fault) if rank == 1 else batches[0]
        results[fault] = fit([*batches[:3], bad, *batches[3:]]), fit(batches[:3] + [bad] * 40)
    return results, lines


@pytest.mark.parametrize(("plan", "ranks"), PLANS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_on_one_rank_is_skipped_by_all_or_stops_all(plan, ranks, precision):
    (first, lines), (second, silence) = run_ranks(fit_with_faults, ranks, plan, precision)
    for fault in ("nan input", "inf loss", "inf gradient"):
        (once, scale), (stopped, message) = first[fault]
        (other_once, other_scale), (other_stopped, other_message) = second[fault]
        assert_same([once, stopped], [other_once, other_stopped])
        assert (scale, message) == (other_scale, other_message)
        overflow = (fault, precision) == ("inf gradient", "fp16")
        assert_same(once, first["clean"][0], 1e-3 if overflow else 0)
        assert_same(stopped, first["three"][0])
        assert scale == first["clean"][1] / (2 if overflow else 1)
        assert ("collapsed" if overflow else "at step 7") in message
    assert any(line.startswith("Skipped step 4 (from rank 1): the loss is inf") for line in lines)
    assert not silence


class Stoppable(Recording):
    def on_fit_batch_start(self, batch, should_step):
        if (self.global_step, should_step) == (self.hparams.stop, False):
            signal.raise_signal(signal.SIGTERM)


def fit_resumable(rank, plan, folder, stop=None, batch_size=3):
    lines, data = listen(), Augmented(36, spoilt=None)
    seed_everything(0)
    brain = brain_for(
        plan,
        mlp(dropout=0.2) if plan == "ddp" else Net(dropout=0.2),
        Stoppable,
        ADAM,
        checkpointer=Checkpointer(folder),
        stop=stop if rank == 1 else None,
        scheduler_factory=DECAY,
        grad_accumulation_factor=2,
    )
    try:
        brain.fit(range(2), data, examples(5), None, {"batch_size": batch_size, "shuffle": True}, {"batch_size": 5})
    except SystemExit as exit:
        return exit.code, data.loaded
    return (weights(brain), list(brain.modules.buffers()), brain.losses[-2:]), lines, data.loaded


@pytest.mark.parametrize(("plan", "ranks"), [*PLANS, ("ddp", 3)])
def test_sigterm_to_one_rank_saves_once_ends_all_and_resumes_exactly(plan, ranks, tmp_path):
    assert [code for code, _ in run_ranks(fit_resumable, ranks, plan, tmp_path / "stopped", 1)] == [143] * ranks
    assert [found.meta["step"] for found in Checkpointer(tmp_path / "stopped").list_checkpoints()] == [1]
    resumed = run_ranks(fit_resumable, ranks, plan, tmp_path / "stopped")
    whole = run_ranks(fit_resumable, ranks, plan, tmp_path / "whole")
    assert_same([result for result, *_ in resumed], [result for result, *_ in whole])


def test_another_world_size_goes_on_from_the_same_examples_with_a_warning(tmp_path):
    before = [index for _, loaded in run_ranks(fit_resumable, 2, "fsdp", tmp_path, 1) for index in loaded]
    _, lines, after = fit_resumable(0, "fsdp", tmp_path, batch_size=3)
    assert any("no longer bit-exact" in line for line in lines)
    assert sorted(before + after[:24]) == list(range(36))


def draw(rank, plan):
    brain = brain_for(plan)
    brain.fit(range(1), examples(2))
    return torch.rand(1).item()


@pytest.mark.parametrize(("plan", "different"), [("ddp", 2), ("tp", 1)])
def test_ranks_draw_differently_only_if_their_data_differs(plan, different):
    assert len(set(run_ranks(draw, 2, plan))) == different


def refusals(rank, folder):
    def message(action):
        with pytest.raises((ValueError, OSError)) as error:
            action()
        return str(error.value)

    net = Net()
    stale = SGD(net.parameters())
    return [
        message(lambda: brain_for("ddp").fit(range(1), loader(make_batches(3 + rank)))),
        message(lambda: brain_for("fsdp", net, opt_class=lambda _: stale).fit(range(1), examples(4))),
        message(lambda: brain_for(TensorParallel({"blocks.0.up": None})).fit(range(1), examples(4))),
        message(lambda: run_on_main(Path(folder, "missing").read_text)),
        run_on_main(lambda: f"from rank {rank}"),
    ]


def test_what_would_hang_or_train_nothing_is_refused_on_every_rank(tmp_path):
    expected = [
        "training batches (3, 4)",
        "before the model was sharded",
        "matches no submodule",
        "missing",
        "from rank 0",
    ]
    for messages in run_ranks(refusals, 2, tmp_path):
        assert all(part in message for part, message in zip(expected, messages, strict=True)), messages


def load_epoch(rank, count, arguments):
    data = Augmented(count, spoilt=None)
    brain = brain_for("ddp")
    brain.fit(range(1), data, train_loader_kwargs=arguments)
    return brain.global_step, data.loaded


@pytest.mark.parametrize(
    ("count", "arguments", "steps", "loads"),
    [
        (11, {"batch_size": 2, "shuffle": True}, 2, 11),
        (7, {"batch_size": 2, "shuffle": True}, 2, 9),
        (2, {"batch_size": 2}, 1, 3),
        (7, {"batch_sampler": [[0, 1], [2], [3, 4, 5], [6]]}, 2, 10),
    ],
)
def test_every_rank_gets_as_many_batches_and_no_example_is_missed(count, arguments, steps, loads):
    results = run_ranks(load_epoch, 3, count, arguments)
    loaded = [index for _, indices in results for index in indices]
    assert [taken for taken, _ in results] == [steps] * 3
    assert (set(loaded), len(loaded)) == (set(range(count)), loads)
