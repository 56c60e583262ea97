"""Every kind of state, in every place, does what docs/state.md says. The reference is a plain PyTorch loop."""

import collections
import contextlib
import functools
import itertools
import signal
import threading
import time
import types
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

from brain_core import Checkpointer, Rollback, Salvage, Stage, TrainingDiverged
from tests.tasks import (
    ADAM,
    NAN,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    train,
    warnings_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

PAGE = Path(__file__).parents[2] / "docs" / "state.md"
BATCHES = tuple(make_batches(12))
# Both lie well after an epoch's first two steps, which back up everything.
BAD_STEP = 10
STOP_STEP = 5
LONG = 3000


def first_table():
    """By row and column, as in ``table["Learnt"]["Skip"]``."""
    block = next(each for each in PAGE.read_text().split("\n\n") if each.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


TABLE = first_table()


@functools.cache
def spoilt(field=1):
    """One example of the bad step holds NaN: by default in its target, so that sums of the inputs stay finite."""
    bad = [each.clone() for each in BATCHES[BAD_STEP - 1]]
    bad[field][0, 0] = NAN
    return (*BATCHES[: BAD_STEP - 1], tuple(bad), *BATCHES[BAD_STEP:])


SOUND_BATCHES = BATCHES[: BAD_STEP - 1] + BATCHES[BAD_STEP:]
SOUND_EXAMPLES = (*BATCHES[: BAD_STEP - 1], tuple(each[1:] for each in BATCHES[BAD_STEP - 1]), *BATCHES[BAD_STEP:])


# The kinds of state


class Statistics(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("total", torch.full((4,), start))


class Meter:
    def __init__(self, total=0.0):
        self.total = total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def make_state(optimizer, start=0.0):
    teacher = nn.Linear(4, 8).requires_grad_(False)
    for weight in teacher.parameters():
        weight.fill_(start)
    return {
        "buffer": Statistics(start),
        "frozen_parameter": nn.Parameter(torch.full((4,), start), requires_grad=False),
        "tensor": torch.full((4,), start),
        "rebound_tensor": torch.full((4,), start),
        "array": np.full(4, start),
        "short_list": [start],
        "short_dict": {"examples": start},
        "long_list": [start] * LONG,
        "long_counter": collections.Counter(dict.fromkeys(range(0, 2 * LONG, 5), start)),
        "number": start,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 - start / 10),
        "teacher": teacher,
        "meter": Meter(start),
    }


KINDS = list(make_state(ADAM(mlp().parameters())))
HAVE_A_STATE_DICT = ("buffer", "scheduler", "teacher", "meter")


@torch.no_grad()
def advance(state, inputs, student):
    sums = inputs.sum(0)
    total = sums.sum().item()
    key = int(abs(total) * 1e5) % LONG
    state["buffer"].total += sums
    state["frozen_parameter"].data.add_(sums)
    state["tensor"].add_(sums)
    state["rebound_tensor"] = state["rebound_tensor"] + sums
    state["array"][:] += sums.numpy()
    state["short_list"].append(total)
    state["short_dict"]["examples"] += len(inputs)
    state["long_list"][key] += total
    state["long_counter"].update([5 * (key // 5), 5 * key + 1])
    state["number"] += total
    state["scheduler"].step()
    state["teacher"].weight.lerp_(student[0].weight, 0.1)
    state["meter"].total += total


def read(state, kind):
    """As plain Python values, which compare exactly."""
    value = state[kind]
    if kind == "scheduler":
        return value.last_epoch, value.gamma, value.get_last_lr(), value.optimizer.param_groups[0]["lr"]
    if isinstance(value, nn.Module):
        return [each.tolist() for each in value.state_dict().values()]
    if isinstance(value, Meter):
        return value.total
    return value.tolist() if hasattr(value, "tolist") else value


# The places where a program keeps it


class Box:
    """A plain object."""


class SavingBox:
    """Saves all that it holds, as a careful user would have it do."""

    def state_dict(self):
        return {kind: each.state_dict() if kind in HAVE_A_STATE_DICT else each for kind, each in vars(self).items()}

    def load_state_dict(self, state):
        for kind, value in state.items():
            if kind in HAVE_A_STATE_DICT:
                getattr(self, kind).load_state_dict(value)
            else:
                setattr(self, kind, value)


class View:
    """Reaches each kind by its name, in an object, a dict or a list."""

    def __init__(self, holder):
        self.holder = holder

    def __getitem__(self, kind):
        if isinstance(self.holder, list):
            return self.holder[KINDS.index(kind)]
        return self.holder[kind] if isinstance(self.holder, dict) else getattr(self.holder, kind)

    def __setitem__(self, kind, value):
        if isinstance(self.holder, list):
            self.holder[KINDS.index(kind)] = value
        elif isinstance(self.holder, dict):
            self.holder[kind] = value
        else:
            setattr(self.holder, kind, value)


OWNERS = {
    "module": lambda brain: brain.modules.model,
    "hparams": lambda brain: brain.hparams,
    "brain": lambda brain: brain,
}
HOLDERS = {"object": Box, "dict": dict, "list": lambda: [None] * len(KINDS), "module": nn.Module, "saver": SavingBox}
PLACES = [
    *OWNERS,
    *(f"{holder} in {owner}" for owner in OWNERS for holder in ("object", "dict", "list")),
    "module in hparams",
    "saver in brain",
    "module in recoverables",
    "saver in recoverables",
]


def keep(brain, place, state):
    holder, _, owner = place.rpartition(" in ")
    if owner == "recoverables":
        brain.checkpointer.add_recoverable("kept", HOLDERS[holder]())
    elif holder:
        OWNERS[owner](brain).kept = HOLDERS[holder]()
    for kind, value in state.items():
        state_in(brain, place)[kind] = value


def state_in(brain, place):
    holder, _, owner = place.rpartition(" in ")
    if owner == "recoverables":
        return View(brain.checkpointer.recoverables["kept"])
    return View(OWNERS[owner](brain).kept if holder else OWNERS[owner](brain))


def row_of(kind, place, writer):
    """What a ``state_dict`` holds is learnt, changed or not, if it is that of a module which is always saved."""
    in_state_dict = kind in ("buffer", "frozen_parameter", "teacher") and "module" in place
    if writer == "nobody" and not in_state_dict:
        return "Constant"
    # A module also holds what is inside its plain objects and containers.
    return "Learnt" if kind in HAVE_A_STATE_DICT or "module" in place or "saver" in place else "Progress"


# The runs


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return self.layers(inputs)


@functools.cache
def plain_run(batches, writer, start=0.0, *, has_alarm=False):
    """It makes no update on a bad batch, and puts nothing back. An alarm leaves the step before the batch's hook."""
    model = mlp()
    optimizer = ADAM(model.parameters())
    state = make_state(optimizer, start)
    for batch in batches:
        if writer == "forward":
            advance(state, batch[0], model)
        loss = faulty_loss(model(batch[0]), batch)
        if loss.isfinite():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if writer == "hook" and (loss.isfinite() or not has_alarm):
            advance(state, batch[0], model)
    return {**state, "weights": model}


class Command:
    """A program that keeps every kind of state in one place. ``passes`` is in a closure, so nothing undoes it."""

    def __init__(self, place, writer, folder, *, start=0.0, stop=None, saves=False, **hparams):
        passes = self.passes = []

        class Keeper(Regressor):
            def compute_forward(self, batch, stage):
                passes.append(len(batch[0]))
                if writer == "forward":
                    advance(state_in(self, place), batch[0], self.modules.model.layers)
                return super().compute_forward(batch, stage)

            def on_fit_batch_end(self, batch, outputs, loss, should_step):
                if writer == "hook":
                    advance(state_in(self, place), batch[0], self.modules.model.layers)
                if self.global_step == stop:
                    signal.raise_signal(signal.SIGTERM)

        model = Student()
        optimizer = ADAM(model.parameters())
        checkpointer = Checkpointer(folder) if "recoverables" in place or saves else None
        self.brain = make_brain(model, lambda _: optimizer, Keeper, checkpointer, max_grad_norm=None, **hparams)
        self.place = place
        keep(self.brain, place, make_state(optimizer, start))

    def fit(self, batches):
        self.brain.fit(range(1), loader(batches))
        return self

    def state(self):
        state = state_in(self.brain, self.place)
        return {**{kind: state[kind] for kind in KINDS}, "weights": self.brain.modules.model.layers}


# Each of these returns the run, and for each word that its column may hold, what a plain loop has in that case.


def skip(place, writer, folder):
    run = Command(place, writer, folder, salvage=False).fit(spoilt())
    assert run.brain.skipped_steps == 1
    return run, {"put back": plain_run(SOUND_BATCHES, writer), "goes on": plain_run(spoilt(), writer)}


def salvage(place, writer, folder):
    run = Command(place, writer, folder, salvage=Salvage()).fit(spoilt())
    assert run.brain.skipped_steps == 0
    return run, {"put back": plain_run(SOUND_EXAMPLES, writer)}


def diagnosis(place, writer, folder):
    run = Command(place, writer, folder, nonfinite_patience=0, salvage=False)
    with pytest.raises(TrainingDiverged, match=r"first appear in the input batch\[1\]"):
        run.fit(spoilt())
    assert len(run.passes) > BAD_STEP
    # The rerun is put back to what the refused step itself has left.
    after_skip = {
        "put back": plain_run(BATCHES[: BAD_STEP - 1], writer),
        "goes on": plain_run(spoilt()[:BAD_STEP], writer, has_alarm=True),
    }
    rows = {kind: row_of(kind, place, writer) for kind in KINDS}
    state = {kind: after_skip.get(TABLE[row]["Skip"], after_skip["put back"])[kind] for kind, row in rows.items()}
    return run, {"put back": {**after_skip["put back"], **state}}


def rollback(place, writer, folder, interval=2):
    settings = {"nonfinite_patience": 0, "recovery": Rollback(interval=interval), "salvage": False}
    run = Command(place, writer, folder, **settings).fit(spoilt())
    kept = run.brain.optimizer_step - len(BATCHES[BAD_STEP:])
    assert 0 < kept < BAD_STEP - 1 if interval < BAD_STEP else kept == 0
    return run, {
        "rewound": plain_run(BATCHES[:kept] + BATCHES[BAD_STEP:], writer),
        "goes on": plain_run(spoilt(), writer, has_alarm=True),
    }


def rollback_to_the_start(place, writer, folder):
    return rollback(place, writer, folder, interval=200)


def resume(place, writer, folder):
    with pytest.raises(SystemExit):
        Command(place, writer, folder, saves=True, stop=STOP_STEP).fit(BATCHES)
    start = 1.0 if writer == "nobody" else 0.0
    run = Command(place, writer, folder, saves=True, start=start).fit(BATCHES)
    assert len(run.passes) == len(BATCHES) - STOP_STEP
    return run, {"restored": plain_run(BATCHES, writer), "from the command": plain_run((), writer, start)}


EVENTS = {
    skip: "Skip",
    salvage: "Salvage",
    diagnosis: "Diagnosis",
    rollback: "Rollback",
    rollback_to_the_start: "Rollback",
    resume: "Resume",
}


def assert_holds(state, expected):
    wrong = [kind for kind in expected if read(state, kind) != read(expected, kind)]
    if wrong:
        details = (f"{kind}: {read(state, kind)!r:.80} for {read(expected, kind)!r:.80}" for kind in wrong)
        pytest.fail("\n".join([f"Wrong: {', '.join(wrong)}", *details]), pytrace=False)


# The state is written by the forward pass, by the batch's last hook, or by nobody, which makes it a constant. The
# diagnosis never calls that hook, and a resume cannot tell it from the forward pass.
CASES = [
    *itertools.product([skip, salvage, diagnosis, rollback], PLACES, ["forward"]),
    *itertools.product([skip, resume], PLACES, ["hook"]),
    *itertools.product([salvage, rollback_to_the_start], [*OWNERS, "module in recoverables"], ["hook"]),
    *itertools.product([skip, salvage, diagnosis, rollback, resume], [*OWNERS, "module in recoverables"], ["nobody"]),
]


@pytest.mark.parametrize(("event", "place", "writer"), CASES)
def test_each_kind_of_state_does_what_the_table_says(event, place, writer, tmp_path):
    run, outcomes = event(place, writer, tmp_path)
    outcomes["untouched"] = plain_run((), writer)
    rows = {"weights": "Learnt"} | {kind: row_of(kind, place, writer) for kind in KINDS}
    assert_holds(run.state(), {kind: outcomes[TABLE[row][EVENTS[event]]][kind] for kind, row in rows.items()})


def test_the_table_has_no_row_or_column_that_goes_untested():
    assert set(TABLE) == {row_of(kind, "brain", writer) for kind in KINDS for writer in ("hook", "nobody")}
    assert all(set(row) == set(EVENTS.values()) for row in TABLE.values())


# Sound runs


@pytest.mark.parametrize("writer", ["forward", "hook"])
@pytest.mark.parametrize("place", OWNERS)
def test_a_sound_run_has_nothing_put_back(place, writer, tmp_path):
    run = Command(place, writer, tmp_path, salvage=Salvage(), recovery=Rollback(interval=2)).fit(BATCHES)
    assert len(run.passes) == len(BATCHES)
    assert_holds(run.state(), plain_run(BATCHES, writer))


@pytest.mark.parametrize("hparams", [{"salvage": False}, {}], ids=["skip", "salvage"])
@pytest.mark.parametrize("place", OWNERS)
def test_a_bad_step_keeps_what_a_hook_changed_in_the_step_before(place, hparams):
    class Once(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.global_step == BAD_STEP - 1:
                advance(state_in(self, place), batch[0], mlp())

    brain = make_brain(Student(), cls=Once, **hparams)
    keep(brain, place, make_state(ADAM(mlp().parameters())))
    brain.fit(range(1), loader(spoilt()))
    expected = make_state(ADAM(mlp().parameters()))
    advance(expected, BATCHES[BAD_STEP - 2][0], mlp())
    assert_holds(state_in(brain, place), expected)


# The notes under the table


def stop_and_resume(folder, build, step, *, build_again=None, cls=Regressor):
    """Return the resumed Brain. ``build`` sets up each new one, and ``step`` is its hook after a batch."""

    def command(build, stop):
        class Stopping(cls):
            def on_fit_batch_end(self, batch, outputs, loss, should_step):
                step(self)
                if self.global_step == stop:
                    signal.raise_signal(signal.SIGTERM)

        brain = make_brain(cls=Stopping, checkpointer=Checkpointer(folder))
        build(brain)
        with pytest.raises(SystemExit) if stop else contextlib.nullcontext():
            brain.fit(range(1), loader(BATCHES))
        return brain

    command(build, STOP_STEP)
    return command(build_again or build, None)


def count_in(find):
    def step(brain):
        find(brain).total += 1

    return step


def tally():
    return types.SimpleNamespace(total=0)


@pytest.mark.parametrize("writer", ["forward", "hook"])
@pytest.mark.parametrize("hparams", [{"salvage": False}, {}], ids=["skip", "salvage"])
def test_state_that_is_first_written_late_in_an_epoch_is_put_back(hparams, writer):
    """As after a warm-up. The limits excuse only a large value and a frozen parameter."""
    first_step = 5
    student = mlp()

    class Late(Regressor):
        def write(self, batch):
            if self.global_step >= first_step:
                advance(state_in(self, "module"), batch[0], student)

        def compute_forward(self, batch, stage):
            if writer == "forward":
                self.write(batch)
            return super().compute_forward(batch, stage)

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if writer == "hook":
                self.write(batch)

    brain = make_brain(Student(), cls=Late, **hparams)
    keep(brain, "module", make_state(ADAM(mlp().parameters())))
    brain.fit(range(1), loader(spoilt()))
    expected = make_state(ADAM(mlp().parameters()))
    for step, (inputs, _) in enumerate(BATCHES[first_step - 1 :], first_step):
        if step != BAD_STEP or hparams.get("salvage", True):
            advance(expected, inputs[1:] if step == BAD_STEP else inputs, student)
    excused = ("long_list", "long_counter", *(("frozen_parameter", "teacher") if writer == "forward" else ()))
    assert_holds(state_in(brain, "module"), {kind: expected[kind] for kind in KINDS if kind not in excused})


@pytest.mark.parametrize("place", [each for each in PLACES if row_of("number", each, "hook") == "Progress"])
@pytest.mark.parametrize("writer", ["forward", "hook"])
def test_progress_that_a_skipped_step_turns_nan_is_put_back(writer, place):
    def add(state, inputs):
        state["number"] += inputs.sum().item()
        state["tensor"].add_(inputs.sum(0))
        state["rebound_tensor"] = state["rebound_tensor"] + inputs.sum(0)
        state["array"][:] += inputs.sum(0).numpy()

    class Summing(Regressor):
        def compute_forward(self, batch, stage):
            if writer == "forward":
                add(state_in(self, place), batch[0])
            return super().compute_forward(batch, stage)

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if writer == "hook":
                add(state_in(self, place), batch[0])

    def sums():
        return {"number": 0.0, "tensor": torch.zeros(4), "rebound_tensor": torch.zeros(4), "array": np.zeros(4)}

    brain = make_brain(cls=Summing, salvage=False)
    keep(brain, place, sums())
    brain.fit(range(1), loader(spoilt(field=0)))
    expected = sums()
    for inputs, _ in SOUND_BATCHES:
        add(expected, inputs)
    assert_holds(state_in(brain, place), expected)


@pytest.mark.parametrize("order", ["before the resume", "after the resume"])
def test_a_first_value_from_on_fit_start_gives_way_to_the_saved_one(order, tmp_path):
    class Starting(Regressor):
        def on_fit_start(self):
            if order == "after the resume":
                super().on_fit_start()
            self.total = 0
            if order == "before the resume":
                super().on_fit_start()

    brain = stop_and_resume(tmp_path, lambda brain: None, count_in(OWNERS["brain"]), cls=Starting)
    assert brain.total == len(BATCHES)


@pytest.mark.parametrize("owner", ["hparams", "brain"])
def test_a_command_that_starts_a_number_at_another_value_wins(owner, tmp_path):
    def starting_at(value):
        return lambda brain: setattr(OWNERS[owner](brain), "total", value)

    brain = stop_and_resume(tmp_path, starting_at(0), count_in(OWNERS[owner]), build_again=starting_at(100))
    assert OWNERS[owner](brain).total == 100 + len(BATCHES) - STOP_STEP


@pytest.mark.parametrize("writer", ["hook", "nobody"])
def test_a_teacher_gets_a_file_only_once_its_weights_have_moved(writer, tmp_path):
    checkpointer = Command("hparams", writer, tmp_path, saves=True).fit(BATCHES).brain.checkpointer
    assert (checkpointer.find_checkpoint().path / "hparams.teacher.ckpt").exists() == (writer == "hook")


# The limits


def test_state_in_a_closure_or_a_class_attribute_is_not_found():
    in_closure = []

    class Listing(Regressor):
        in_class: ClassVar = []

        def compute_forward(self, batch, stage):
            for sizes in (in_closure, self.in_class, self.hparams.found):
                sizes.append(len(batch[0]))
            return super().compute_forward(batch, stage)

    brain = train(spoilt(), cls=Listing, salvage=True, found=[])
    assert len(brain.hparams.found) == len(BATCHES)
    assert len(in_closure) == len(Listing.in_class) > len(BATCHES)


def test_a_private_key_of_hparams_starts_afresh(tmp_path):
    def build(brain):
        brain.hparams._meter = Meter()

    brain = stop_and_resume(tmp_path, build, count_in(lambda brain: brain.hparams._meter))
    assert brain.hparams._meter.total == len(BATCHES) - STOP_STEP


@pytest.mark.parametrize("is_registered", [False, True])
def test_another_stream_resumes_only_if_it_is_registered(is_registered, tmp_path):
    class Stream(Meter):
        def __iter__(self):
            return iter(BATCHES[int(self.total) :])

    def build(brain):
        brain.replay = Stream()
        if is_registered:
            brain.checkpointer.add_recoverable("replay", brain.replay)

    brain = stop_and_resume(tmp_path, build, count_in(lambda brain: brain.replay))
    assert brain.replay.total == len(BATCHES) - (0 if is_registered else STOP_STEP)


@pytest.mark.parametrize("make", [tally, Meter])
def test_an_object_with_a_lock_resumes_only_through_its_state_dict(make, tmp_path):
    def build(brain):
        brain.client = make()
        brain.client.lock = threading.Lock()

    brain = stop_and_resume(tmp_path, build, count_in(lambda brain: brain.client))
    assert brain.client.total == len(BATCHES) - (0 if make is Meter else STOP_STEP)


@pytest.mark.parametrize("base", [Box, Meter])
def test_an_object_that_can_be_called_resumes_only_through_its_state_dict(base, tmp_path):
    class Augmenter(base):
        total = 0

        def __call__(self):
            self.total += 1

    brain = stop_and_resume(tmp_path, lambda brain: setattr(brain, "mix", Augmenter()), lambda brain: brain.mix())
    assert brain.mix.total == len(BATCHES) - (0 if base is Meter else STOP_STEP)


@pytest.mark.parametrize(("levels", "is_registered", "is_kept"), [(4, False, True), (5, False, False), (5, True, True)])
def test_an_object_is_found_four_levels_deep_and_must_be_registered_below(levels, is_registered, is_kept, tmp_path):
    def innermost(brain):
        for _ in range(levels):
            brain = brain.inner
        return brain

    def build(brain):
        value = Meter()
        if is_registered:
            brain.checkpointer.add_recoverable("meter", value)
        for _ in range(levels - 1):
            value = types.SimpleNamespace(inner=value)
        brain.inner = value

    brain = stop_and_resume(tmp_path, build, count_in(innermost))
    assert innermost(brain).total == len(BATCHES) - (0 if is_kept else STOP_STEP)


@pytest.mark.parametrize(("size", "is_found"), [(1000, True), (1001, False)])
def test_an_object_is_found_among_a_thousand_items_and_no_more(size, is_found, tmp_path):
    def build(brain):
        brain.items = [Meter(), *range(size - 1)]

    brain = stop_and_resume(tmp_path, build, count_in(lambda brain: brain.items[0]))
    assert brain.items[0].total == len(BATCHES) - (0 if is_found else STOP_STEP)


@pytest.mark.parametrize("make", [int, torch.tensor], ids=["numbers", "tensors"])
def test_numbers_and_tensors_in_a_long_container_are_restored(make, tmp_path):
    def build(brain):
        brain.items = [make(0) for _ in range(1001)]

    changed = [1] if make is int else range(1, 11)

    def step(brain):
        for index in changed:
            brain.items[index] += 1

    items = stop_and_resume(tmp_path, build, step).items
    assert [int(items[index]) for index in changed] == [len(BATCHES)] * len(changed)


def test_a_changed_value_that_cannot_be_stored_is_named_once(tmp_path, caplog):
    class Collecting(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.hparams.boxes.append(Box())

    train(BATCHES[:4], cls=Collecting, checkpointer=Checkpointer(tmp_path), ckpt_interval_steps=1, boxes=[])
    assert len([line for line in warnings_in(caplog) if "hparams.boxes" in line]) == 1


def test_an_object_that_a_hook_builds_in_mid_training_is_named_by_the_resume(tmp_path, caplog):
    def step(brain):
        if brain.global_step == STOP_STEP - 1:
            brain.late_teacher = nn.Linear(4, 1)

    brain = stop_and_resume(tmp_path, lambda brain: None, step, build_again=lambda brain: caplog.clear())
    assert not hasattr(brain, "late_teacher")
    assert any("self.late_teacher" in line for line in warnings_in(caplog))


@pytest.mark.parametrize("kind", ["buffer", "frozen parameter", "large tensor"])
def test_what_a_forward_pass_first_writes_to_late_is_guarded_at_once_or_from_the_next_epoch(kind):
    bad_step = BAD_STEP if kind == "buffer" else len(BATCHES) + BAD_STEP

    class Late(Regressor):
        def compute_forward(self, batch, stage):
            if self.global_step > STOP_STEP:
                self.modules.model.seen.data.add_(1)
            return super().compute_forward(batch, stage) * (NAN if self.global_step == bad_step else 1)

    model = mlp()
    if kind == "buffer":
        model.register_buffer("seen", torch.zeros(4))
    else:
        model.seen = torch.zeros(2**16) if kind == "large tensor" else nn.Parameter(torch.zeros(4), False)
    make_brain(model, cls=Late).fit(range(2), loader(BATCHES))
    assert_same(model.seen.data, torch.full_like(model.seen, 2 * len(BATCHES) - STOP_STEP - 1))


@pytest.mark.parametrize("clock", [time.time, time.perf_counter])
def test_a_reading_of_the_clock_is_not_restored(clock, tmp_path):
    readings = []

    class Timing(Regressor):
        def on_stage_start(self, stage, epoch=None):
            if stage is Stage.TRAIN:
                self.started = clock()
                self.total = 0
                readings.append(self.started)

    brain = stop_and_resume(tmp_path, lambda brain: None, count_in(OWNERS["brain"]), cls=Timing)
    assert (brain.started, brain.total) == (readings[1], len(BATCHES))
