"""Under ranks every example counts once, in training and in a score, or the data is refused."""

import contextlib
import itertools
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, SubsetRandomSampler

from brain_core import (
    Checkpointer,
    FlopsMonitor,
    PaddedBatch,
    TrainingDiverged,
    gather_from_ranks,
    run_on_main,
    seed_everything,
)
from tests.distributed.tasks import SGD, Net, Recording, brain_for, examples, listen, plan_for, refusal, weights
from tests.ranks import run_ranks
from tests.tasks import assert_same, faulty_loss, mlp, plain_loop

DATA = examples(64)


class Stream(IterableDataset):
    def __init__(self, indices, shuffle=False):
        self.indices, self.shuffle = indices, shuffle

    def __iter__(self):
        order = random.sample(self.indices, len(self.indices)) if self.shuffle else self.indices
        return (DATA[index] for index in order)


class Resumable(Stream):
    """Keeps its place, and goes back to the start once it has ended."""

    place = 0

    def __iter__(self):
        while self.place < len(self.indices):
            self.place += 1
            yield DATA[self.indices[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class MadeUp(Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.make(index)


def augmented(index):
    return DATA[index][0] + torch.randn(4) * random.random(), DATA[index][1]


class Tolerant(Recording):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0] if isinstance(batch, list | tuple) else torch.randn(4, 4))

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()


def fit(data, arguments=None, **settings):
    brain = brain_for("ddp", cls=Tolerant, **settings)
    brain.fit(range(1), data, train_loader_kwargs=arguments)
    return brain.optimizer_step


FOURS = {"batch_size": 4}


def shared_and_own_data(rank):
    records = [{"id": str(index), "sig": DATA[index][0][: 1 + index % 4]} for index in range(64)]
    sharded = brain_for(plan_for("ddp", shard_evaluation=True))
    shared = {
        "loader": lambda: fit(DataLoader(DATA, 4)),
        "one batch": lambda: fit(DataLoader(DATA, 64)),
        "shuffled and augmented": lambda: fit(DataLoader(MadeUp(augmented), 4, shuffle=True)),
        "subset sampler": lambda: fit(DataLoader(DATA, 4, sampler=SubsetRandomSampler(range(40)))),
        "own batch sampler": lambda: fit(DataLoader(DATA, batch_sampler=[[0, 1], [2, 3, 4]])),
        "padded batches": lambda: fit(DataLoader(records, 4, collate_fn=PaddedBatch)),
        "short stream": lambda: fit(Stream(range(8)), FOURS),
        "shuffled stream": lambda: fit(Stream(range(64), shuffle=True), FOURS),
        "shuffled stream with drop_last": lambda: fit(Stream(range(63), shuffle=True), {**FOURS, "drop_last": True}),
        "endless stream": lambda: fit(Stream(itertools.cycle(range(64))), FOURS),
        "looped stream": lambda: fit(Stream(range(64)), {**FOURS, "looped_nominal_epoch": 9}),
        "sharded test": lambda: sharded.evaluate(Stream(range(64)), test_loader_kwargs=FOURS),
    }
    refused = {name: refusal(work) for name, work in shared.items()}

    own, lines = range(rank, 64, 2), listen()
    sound = {
        "own data set": lambda: fit(DataLoader(Subset(DATA, own), 4, shuffle=True)),
        "own sampler": lambda: fit(DataLoader(DATA, 4, sampler=SubsetRandomSampler(own))),
        "distributed sampler": lambda: fit(DataLoader(DATA, 4, sampler=DistributedSampler(DATA))),
        "collator that splits": lambda: fit(
            DataLoader(DATA, 8, collate_fn=lambda rows: torch.utils.data.default_collate(rows[rank::2]))
        ),
        "random data": lambda: fit(DataLoader(MadeUp(lambda _: (torch.randn(4),)), 6)),
        "constant data": lambda: fit(DataLoader(MadeUp(lambda _: (torch.ones(4),)), 6)),
        "one batch over and over": lambda: fit(iter([DATA[:4]] * 8)),
        "indices into own data": lambda: fit(DataLoader(range(32), 4)),
        "own part": lambda: fit(Stream(own), FOURS),
        "equal first batches": lambda: fit(Stream([*range(12), *own[12:]]), FOURS),
        "endless": lambda: fit(Stream(itertools.cycle(own)), FOURS, optimizer_step_limit=8),
        "counter": lambda: fit(itertools.count(), optimizer_step_limit=9) - 1,
        "last short batch": lambda: fit(Stream(range(rank, 57, 2)), FOURS),
    }
    steps = {name: work() for name, work in sound.items()}
    debugging = brain_for(plan_for("ddp", shard_evaluation=True), debug=True)
    debugging.evaluate(Stream(own[: 4 + 20 * rank]), test_loader_kwargs=FOURS)
    return refused, steps, [line for line in lines if "cannot be counted" not in line]


def test_the_same_examples_on_two_ranks_are_refused_and_sound_data_trains_without_a_word():
    for refused, steps, lines in run_ranks(shared_and_own_data, 2):
        assert [name for name, message in refused.items() if "Ranks 0, 1 have the same examples" not in message] == []
        assert steps == dict.fromkeys(steps, 8)
        assert lines == []


class ByHand(Recording):
    def fit_batch(self, batch):
        loss = faulty_loss(self.modules.model(batch[0]), batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class Stopping(Recording):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == self.hparams._stop:
            signal.raise_signal(signal.SIGTERM)


PARTS = [range(16), range(16, 64)]


def unequal_streams(rank, folder):
    results = {}
    for kind, stop in itertools.product([Stream, Resumable], [None, 2, 4]):
        for now in (stop, stop and stop + 1, None):
            checkpointer = Checkpointer(folder / f"{kind.__name__}{stop}")
            brain = brain_for("ddp", cls=Stopping, checkpointer=checkpointer, _stop=now, max_grad_norm=None)
            with contextlib.suppress(SystemExit):
                brain.fit(range(2), kind(PARTS[rank]), train_loader_kwargs={"batch_size": 8})
        results[kind.__name__, stop] = weights(brain)
    for plan in ("ddp", "fsdp"):
        brain = brain_for(plan, cls=ByHand)
        brain.fit(range(1), Stream(PARTS[rank]), train_loader_kwargs={"batch_size": 8})
        results[plan] = weights(brain), brain.losses
    return results


def test_streams_of_16_and_48_examples_train_on_all_64_through_resumes_and_in_a_hand_written_step(tmp_path):
    steps = [[list(part[start : start + 8]) for part in PARTS] for start in range(0, 48, 8)]
    expected = plain_loop([DATA[first + second] for first, second in steps], Net(), SGD, epochs=2)[0]
    by_hand, total = Net(), 0.0
    optimizer = SGD(by_hand.parameters())
    for step in steps:  # Such a step takes the plain mean over the ranks.
        losses = [faulty_loss(by_hand(DATA[rows][0]), DATA[rows]) for rows in step if rows]
        (sum(losses) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        total += sum(losses).item()
    for results in run_ranks(unequal_streams, 2, tmp_path):
        for plan in ("ddp", "fsdp"):
            assert_same(results.pop(plan), (list(by_hand.parameters()), [total / 8]), 1e-5)
        assert_same(results, {case: list(expected.parameters()) for case in results}, 1e-5)


def unequal_streams_with_dropout(rank, folder):
    """Rank 0 ends on a short batch. After the resume it has none of its own to repeat, and borrows a full one."""
    results = {}
    for name, stop in [("whole", None), ("stopped", 4), ("stopped", None)]:
        seed_everything(0)
        brain = brain_for("ddp", Net(dropout=0.5), Stopping, checkpointer=Checkpointer(folder / name), _stop=stop)
        with contextlib.suppress(SystemExit):
            brain.fit(range(2), Resumable([range(10), range(16, 64)][rank]), train_loader_kwargs={"batch_size": 8})
        results[name] = weights(brain)
    return results


def test_a_resume_after_one_ranks_stream_has_ended_is_exact_with_dropout(tmp_path):
    for results in run_ranks(unequal_streams_with_dropout, 2, tmp_path):
        assert_same(results["stopped"], results["whole"])


class SavingInStep4(Recording):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == 4 and not self.checkpointer.list_checkpoints():
            self.checkpointer.save_checkpoint(name="hook")


def resume_from_a_hooks_save(rank, folder):
    results = []
    for name in ("whole", "resumed"):
        seed_everything(0)
        brain = brain_for("ddp", Net(dropout=0.5), SavingInStep4, checkpointer=Checkpointer(folder / name))
        brain.fit(range(2), Resumable(PARTS[rank]), train_loader_kwargs={"batch_size": 8})
        results.append(weights(brain))
        if name == "whole":
            run_on_main(shutil.copytree, [folder / "whole/CKPT+hook", folder / "resumed/CKPT+hook"])
    return results


def test_so_is_a_resume_from_a_hook_that_saves_on_a_stand_in_batch(tmp_path):
    for whole, resumed in run_ranks(resume_from_a_hooks_save, 2, tmp_path):
        assert_same(resumed, whole)


ODD = {
    "examples": ({"batch_size": 2}, [range(4), range(4, 8), [8]]),
    "batches": ({"batch_sampler": [[0, 1, 2], [3, 4], [5, 6, 7, 8]]}, [range(5), range(5, 9)]),
    "looped": ({"batch_size": 2, "looped_nominal_epoch": 4}, [range(4), range(4, 8), [8], range(4)]),
}


def odd_numbers(rank):
    lines, results = listen(), {}
    for name, (arguments, _) in ODD.items():
        brain = brain_for("ddp", max_grad_norm=None)
        brain.fit(range(1), Subset(DATA, range(9)), train_loader_kwargs=arguments)
        results[name] = weights(brain), brain.losses[0]
    return results, lines


def test_an_example_that_is_repeated_to_keep_the_ranks_in_step_counts_once():
    for results, lines in run_ranks(odd_numbers, 2):
        for name, (_, steps) in ODD.items():
            model, _, losses, _ = plain_loop([DATA[list(rows)] for rows in steps], Net(), SGD)
            mean = sum(loss * len(rows) for loss, rows in zip(losses, steps, strict=True)) / sum(map(len, steps))
            assert_same(results[name], (list(model.parameters()), mean), 1e-5)
        assert lines == []


class WithNaN(Stream):
    def __iter__(self):
        return (
            (inputs * (torch.nan if index == 15 else 1), targets)
            for index in self.indices
            for inputs, targets in [DATA[index]]
        )


class OwnGenerator(Dataset):
    def __init__(self, rank):
        self.generator = np.random.default_rng(rank)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return DATA[index][0] + self.generator.normal(), DATA[index][1]


class Reducing(Recording):
    def compute_objectives(self, predictions, batch, stage):
        torch.distributed.all_reduce(torch.ones(1))
        return super().compute_objectives(predictions, batch, stage)


def sound_but_odd(rank):
    (spoilt := brain_for("ddp", salvage=False)).fit(range(1), WithNaN(PARTS[rank]), train_loader_kwargs=FOURS)
    brain_for("ddp", model := mlp()).fit(range(1), Stream(PARTS[rank]), train_loader_kwargs=FOURS)
    brain_for("ddp").fit(range(1), DataLoader(data := OwnGenerator(rank), 4))
    nine = Subset(DATA, range(9))
    loss = brain_for("ddp", mlp(), Reducing).evaluate(DataLoader(nine, 4, sampler=DistributedSampler(nine)))
    lines = listen()
    fit(Subset(DATA, range(rank, 64, 2)), FOURS)
    return spoilt.skipped_steps, model[1].running_var, data.generator.normal(), loss, lines


def test_keeping_the_ranks_in_step_harms_no_sound_run():
    plain = mlp()
    for rank, (skips, variance, draw, loss, lines) in enumerate(run_ranks(sound_but_odd, 2, timeout=60)):
        assert skips == 1
        assert draw == np.random.default_rng(rank).normal(size=17)[-1]
        assert loss == pytest.approx(faulty_loss(plain.eval()(DATA[:9][0]), DATA[:9]).item(), abs=1e-6)
        if rank == 0:  # Its four batches have moved the variance from 1, and its eight stand-ins have not.
            assert variance.min() >= 0.9**4
            assert "TRAIN data sets differ in data.indices" in lines[0]


def watched_and_diagnosed(rank):
    flops = FlopsMonitor(formula=lambda batch: len(batch[0]))
    data = examples(9)
    brain_for("ddp", monitors=[flops]).fit(range(1), data, train_loader_kwargs={"batch_size": 2})
    data.tensors[0][8] = torch.nan
    with pytest.raises(TrainingDiverged, match="first appear in the input"):
        brain_for("ddp", nonfinite_patience=0).fit(range(1), data, train_loader_kwargs={"batch_size": 2})


def test_a_monitor_and_the_diagnosis_get_a_real_batch_from_a_rank_that_only_keeps_in_step():
    run_ranks(watched_and_diagnosed, 2)


class Tallying(Recording):
    def on_stage_start(self, stage, epoch=None):
        self.targets = []

    def compute_objectives(self, predictions, batch, stage):
        self.targets += batch[1].flatten().tolist()
        return super().compute_objectives(predictions, batch, stage)


class Padding(DistributedSampler):
    pass


def scores(rank):
    data, results = Subset(DATA, range(9)), []
    for plan in ("ddp", "fsdp"):
        for given, arguments in [
            (DataLoader(data, 2, sampler=DistributedSampler(data)), None),
            (DataLoader(data, 3, sampler=DistributedSampler(data, shuffle=False, drop_last=True)), None),
            (data, {"batch_size": 4, "sampler": DistributedSampler(data)}),
            (Stream(range(1, 9) if rank else [0]), {"batch_size": 2}),
            (Stream(range(9) if rank else []), {"batch_size": 2}),
        ]:
            brain = brain_for(plan, mlp(), Tallying)
            loss = brain.evaluate(given, test_loader_kwargs=arguments)
            results.append((loss, sorted(itertools.chain(*gather_from_ranks(brain.targets)))))
    brain = brain_for("ddp")
    brain.evaluate(DataLoader(DATA, 8, sampler=Padding(DATA)))
    assert "1 example(s) would count twice" in refusal(lambda: brain.evaluate(DataLoader(data, sampler=Padding(data))))
    half = DataLoader(DATA, sampler=DistributedSampler(DATA))
    assert "into 2 parts" in refusal(lambda: run_on_main(brain.evaluate, [half]))
    return results


def test_a_score_and_the_users_tally_have_each_example_once():
    expected = faulty_loss(mlp().eval()(DATA[:9][0]), DATA[:9]).item()
    for loss, targets in itertools.chain(*run_ranks(scores, 2)):
        assert loss == pytest.approx(expected, abs=1e-6)
        assert targets == sorted(DATA[:9][1].flatten().tolist())
