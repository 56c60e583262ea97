"""State comes from the checkpoint: moments, frozen layers, buffers, streams, and the weights that are tested."""

import logging
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from brain_core import Checkpointer, CheckpointError, MasterWeights
from tests.ranks import run_ranks
from tests.released.runs import rows_of
from tests.resume.commands import BATCHES, STOP, Stoppable, changes_in, command, plain_run, stopped
from tests.tasks import ADAM, DECAY, assert_same, faulty_loss, loader, make_batches, make_brain, mlp


class Twins(nn.Module):
    def __init__(self, order="ab", dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 1)}
        for name in order + "c" * ("c" not in order):
            self.add_module(name, layers[name].to(dtype))

    def forward(self, x):
        return self.c(self.b(self.a(x.to(self.a.weight.dtype)).tanh()).tanh())


def by_layer(parameters):
    parameters = list(parameters)
    return ADAM([{"params": parameters[:4]}, {"params": parameters[4:], "lr": 0.003}])


@pytest.mark.parametrize(
    ("opt_class", "order", "dtype"),
    [
        (ADAM, "ba", torch.float32),
        (ADAM, "cba", torch.float32),
        (by_layer, "ba", torch.float32),
        (MasterWeights(ADAM), "cba", torch.bfloat16),
    ],
    ids=["one shape", "other shapes", "groups", "masters"],
)
def test_moments_follow_the_names_of_layers_that_are_declared_in_another_order(opt_class, order, dtype, tmp_path):
    stopped(tmp_path, opt_class, DECAY, model=Twins(dtype=dtype))
    resumed = command(tmp_path, opt_class, DECAY, model=Twins(order, dtype))
    assert_same(resumed.modules.model, plain_run((opt_class, DECAY), model=Twins(dtype=dtype)))


class Grouped(Stoppable):
    def init_optimizers(self):
        rates, model = {"a": 0.01, "b": 0.003, "c": 0.001}, self.modules.model
        groups = [{"params": getattr(model, name).parameters(), "lr": rates[name]} for name in self.hparams._order]
        self.optimizer = self.opt_class(groups)


@pytest.mark.parametrize(
    "schedule", [None, DECAY, partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step)]
)
def test_groups_in_another_order_keep_their_rates(schedule, tmp_path, caplog):
    run = partial(command, schedule=schedule, cls=Grouped)
    stopped(tmp_path / "stopped", ADAM, schedule, model=Twins(), cls=Grouped, _order="abc")
    resumed = run(tmp_path / "stopped", model=Twins(), _order="bca")
    assert_same(resumed.modules, run(tmp_path / "whole", model=Twins(), _order="abc").modules)
    assert not changes_in(caplog)


def test_a_group_that_is_split_keeps_its_schedule(tmp_path):
    def split(parameters):
        return ADAM([{"params": [each]} for each in parameters])

    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step)
    stopped(tmp_path, ADAM, schedule)
    assert_same(command(tmp_path, split, schedule).modules.model, plain_run((ADAM, schedule)))


class Opaque(torch.optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


def test_another_order_is_refused_where_the_state_has_a_layout_of_its_own(tmp_path):
    stopped(tmp_path, Opaque, model=Twins())
    with pytest.raises(CheckpointError, match="Declare them in the earlier order"):
        command(tmp_path, Opaque, model=Twins("ba"))


class Switching(Stoppable):
    def on_stage_start(self, stage, epoch=None):
        if epoch == 1:
            self.modules.model[0].requires_grad_(self.hparams.thaws)


def first_layer(trains):
    model = mlp(norm=False)
    model[0].requires_grad_(trains)
    return model


@pytest.mark.parametrize("stop", [3, 6, 10])
@pytest.mark.parametrize("thaws", [True, False])
def test_a_layer_that_a_hook_has_thawed_or_frozen_stays_so(thaws, stop, tmp_path, caplog):
    whole = command(tmp_path / "whole", model=first_layer(not thaws), cls=Switching, thaws=thaws)
    stopped(tmp_path / "stopped", model=first_layer(not thaws), cls=Switching, thaws=thaws, stop=stop)
    resumed = command(tmp_path / "stopped", model=first_layer(not thaws), cls=Switching, thaws=thaws)
    assert resumed.modules.model[0].weight.requires_grad == thaws
    assert_same(resumed.modules, whole.modules)
    assert not changes_in(caplog)


def test_a_layer_that_the_command_now_freezes_is_frozen(tmp_path, caplog):
    stopped(tmp_path)
    resumed = command(tmp_path, model=first_layer(trains=False))
    assert_same(resumed.modules.model[0], plain_run((ADAM, None), steps=6)[0])
    assert changes_in(caplog) == ["requires_grad of model.0.weight and 1 more from True to False"]


class Wide(torch.optim.Optimizer):
    """Keeps its momentum in fp32, and a count in int64, whatever the weights' dtype."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state.setdefault("momentum", torch.zeros(weight.shape)).mul_(0.9).add_(weight.grad)
                state.setdefault("seen", torch.tensor(1001)).add_(1)
                weight.sub_(state["momentum"], alpha=group["lr"])


def test_optimizer_state_keeps_its_own_dtypes(tmp_path):
    run = partial(command, opt_class=Wide)
    stopped(tmp_path / "stopped", Wide, model=Twins(dtype=torch.bfloat16))
    resumed, whole = (run(tmp_path / name, model=Twins(dtype=torch.bfloat16)) for name in ("stopped", "whole"))
    assert_same(resumed.optimizer, whole.optimizer)
    assert_same(resumed.modules, whole.modules)


def test_optimizer_state_follows_weights_that_have_another_dtype_now(tmp_path):
    stopped(tmp_path, model=Twins())
    resumed = command(tmp_path, model=Twins(dtype=torch.float64))
    assert {state["exp_avg"].dtype for state in resumed.optimizer.state.values()} == {torch.float64}
    assert_same(resumed.modules.model.float(), plain_run((ADAM, None), model=Twins()), 1e-5)


class Centring(nn.Linear):
    def __init__(self, size=4, rebinds=False, gain=1.0):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.size, self.rebinds = size, rebinds
        self.register_buffer("mean", None if rebinds else torch.zeros(size), persistent=False)
        self.register_buffer("gain", torch.tensor(gain), persistent=False)

    def forward(self, x):
        if self.rebinds:
            self.mean = x.mean(0) if self.mean is None else self.mean.lerp(x.mean(0), 0.1)
        else:
            self.mean[:4].lerp_(x.mean(0), 0.1)
        return super().forward(self.gain * (x - self.mean[:4]))


@pytest.mark.parametrize("rebinds", [False, True])
def test_a_non_persistent_buffer_that_training_changes_resumes_exactly(rebinds, tmp_path):
    for stop in (3, 8):
        stopped(tmp_path, model=Centring(rebinds=rebinds), stop=stop)
    resumed, expected = command(tmp_path, model=Centring(rebinds=rebinds)), Centring(rebinds=rebinds)
    assert_same(resumed.modules.model, plain_run((ADAM, None), model=expected))
    assert_same(resumed.modules.model.mean, expected.mean)


def test_a_non_persistent_buffer_that_training_leaves_alone_is_the_commands(tmp_path):
    stopped(tmp_path, model=Centring())
    assert command(tmp_path, model=Centring(gain=2.0)).modules.model.gain == 2


def test_a_changed_buffer_that_is_too_large_to_keep_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("brain_core.state.attributes._MOST_BYTES", 4000)
    stopped(tmp_path, model=Centring(size=1001))
    assert "Training changes modules.model.mean, which is too large to store unasked" in caplog.text
    command(tmp_path, model=Centring(size=1001))
    assert "Training had changed modules.model.mean, which this resume cannot restore" in caplog.text


def test_a_test_in_another_process_has_the_buffers_that_training_changed(tmp_path):
    expected = command(tmp_path, model=Centring()).evaluate(loader(BATCHES))
    assert command(tmp_path, model=Centring(), test_only=True).evaluate(loader(BATCHES)) == expected


def fit(folder, data, epochs=3, stop=None, **arguments):
    torch.manual_seed(0)
    brain = make_brain(
        mlp(norm=False), cls=Stoppable, checkpointer=Checkpointer(folder), _stop=stop, max_grad_norm=None
    )
    brain.fit(range(epochs), data, train_loader_kwargs={"batch_size": None, **arguments})
    return brain


@pytest.mark.parametrize("looped", [{}, {"looped_nominal_epoch": 3}], ids=["plain", "looped"])
@pytest.mark.parametrize(("then", "now", "warns"), [(2, 0, True), (0, 1, True), (2, 1, False)])
def test_workers_that_come_or_go_bring_a_warning(then, now, warns, looped, tmp_path, caplog):
    fit(tmp_path, BATCHES, 1, num_workers=then, **looped)
    fit(tmp_path, BATCHES, 2, num_workers=now, **looped)
    assert caplog.text.count(f"had {then} worker(s), and now has {now}") == warns


class Stream(IterableDataset):
    """Keeps its place, and counts its reads. It starts again after ``length`` batches."""

    def __init__(self, length):
        self.batches, self.place, self.reads = make_batches(length), 0, 0

    def __iter__(self):
        while self.place < len(self.batches):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield self.batches[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("stop", [4, 5, 7])
@pytest.mark.parametrize(("length", "looped"), [(100, 5), (7, 5), (5, 5), (5, None)])
def test_a_stream_with_state_reads_nothing_twice(length, looped, stop, tmp_path, caplog):
    with pytest.raises(SystemExit):
        fit(tmp_path, Stream(length), stop=stop, looped_nominal_epoch=looped)
    resumed = fit(tmp_path, stream := Stream(length), looped_nominal_epoch=looped)
    assert stream.reads == 15 - stop
    assert_same(resumed.modules, fit(tmp_path / "whole", Stream(length), looped_nominal_epoch=looped).modules)
    assert "may not be exact" not in caplog.text


@pytest.mark.parametrize(("length", "looped"), [(100, 5), (10, 5), (5, None)])
def test_a_stream_with_state_goes_on_after_a_finished_run(length, looped, tmp_path):
    fit(tmp_path, Stream(length), 2, looped_nominal_epoch=looped)
    resumed = fit(tmp_path, stream := Stream(length), looped_nominal_epoch=looped)
    assert stream.reads == 5
    assert_same(resumed.modules, fit(tmp_path / "whole", Stream(length), looped_nominal_epoch=looped).modules)


class Curriculum:
    """A map-style data set whose examples depend on how many it has given."""

    given = 0

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        self.given += 1
        return BATCHES[index][0] * self.given / 10, BATCHES[index][1]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@pytest.mark.parametrize("stop", [4, 6])
def test_a_map_style_data_sets_own_state_is_restored(stop, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, Curriculum(), stop=stop)
    assert_same(fit(tmp_path, Curriculum()).modules, fit(tmp_path / "whole", Curriculum()).modules)


def loss_after(steps):
    return pytest.approx(faulty_loss(plain_run((ADAM, None), steps=steps)(BATCHES[0][0]), BATCHES[0]).item())


def weights_tested(caplog):
    return [line for line in caplog.messages if line.startswith("Testing ")]


class Peeking(Stoppable):
    def on_fit_batch_end(self, *args):
        if self.global_step == 6:
            self.peeked = self.evaluate(loader(BATCHES[:1]))


def test_evaluate_inside_fit_tests_the_weights_in_memory_under_a_name_of_its_own(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    brain = command(tmp_path / "save", cls=Peeking, output_folder=str(tmp_path))
    assert brain.peeked == loss_after(6)
    assert_same(brain.modules.model, plain_run((ADAM, None)))
    brain.evaluate(loader(BATCHES[:1]))
    logged = [
        (name, row[name]) for row in rows_of(tmp_path) for name in ("test/in_fit/loss", "test/loss") if name in row
    ]
    assert logged == [("test/in_fit/loss", loss_after(6)), ("test/loss", loss_after(12))]
    assert weights_tested(caplog) == [f"Testing the weights in memory, at step {step}." for step in (6, 12)]


@pytest.mark.parametrize("test_only", [False, True], ids=["after fit", "in another process"])
def test_evaluate_outside_fit_tests_the_best_by_a_key_or_else_the_latest(test_only, tmp_path, caplog):
    brain = command(tmp_path)
    brain = command(tmp_path, test_only=True) if test_only else brain
    paths = {each.meta["step"]: each.path for each in brain.checkpointer.list_checkpoints()}
    caplog.set_level(logging.INFO)
    for keys, step in [({"min_key": "step"}, 8), ({}, 12), ({"min_key": "step"}, 8), ({"max_key": "step"}, 12)]:
        assert brain.evaluate(loader(BATCHES[:1]), **keys) == loss_after(step)
        assert weights_tested(caplog)[-1] == f"Testing the weights of step {step}, from {paths[step]}."


def zero(parameters, lr=0.01):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, lr=lr)


def resume_with_zero(rank, folder):
    """Both ranks have the same batches, so that one process is the reference. They obey a signal a step later."""
    results = {}
    for name, lr, order in [("same", 0.01, "ab"), ("slower", 0.002, "ab"), ("reordered", 0.01, "cba")]:
        stopped(folder / name, zero, DECAY, model=Twins(), stop=STOP - 1)
        results[name] = command(folder / name, partial(zero, lr=lr), DECAY, model=Twins(order)).modules.model
    stopped(folder / "alone", zero, DECAY, model=Twins(), stop=STOP - 1)
    return {
        name: {key.removeprefix("module."): each for key, each in model.state_dict().items()}
        for name, model in results.items()
    }


def test_an_optimizer_whose_state_is_split_over_ranks_saves_and_resumes(tmp_path):
    same, slower = (plain_run((ADAM, DECAY), (partial(ADAM, lr=lr), DECAY), model=Twins()) for lr in (0.01, 0.002))
    for results in run_ranks(resume_with_zero, 2, tmp_path):
        assert_same(results["same"], same)
        assert_same(results["reordered"], same)
        assert_same(results["slower"], slower, 1e-6)
    assert_same(command(tmp_path / "alone", ADAM, DECAY, model=Twins()).modules.model, same)


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its state dict has the scheduler that follows it, and through that the optimizer."""

    def __init__(self, optimizer, length=4):
        self.after, self.length = DECAY(optimizer), length
        super().__init__(optimizer)

    def step(self):
        if self.last_epoch < self.length:
            super().step()
        else:
            self.after.step()

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / (self.length + 1) for rate in self.base_lrs]


@pytest.mark.parametrize("stop", [2, 6])
@pytest.mark.parametrize("lr", [0.01, 0.002])
def test_a_scheduler_that_holds_another_resumes(lr, stop, tmp_path):
    stopped(tmp_path, ADAM, WarmUp, stop=stop)
    second = partial(ADAM, lr=lr), WarmUp
    assert_same(command(tmp_path, *second).modules.model, plain_run((ADAM, WarmUp), second, at=stop))


def test_a_scheduler_that_no_longer_holds_another_is_refused(tmp_path):
    stopped(tmp_path, ADAM, WarmUp)
    with pytest.raises(CheckpointError, match="holds an object under 'after', where it now has none"):
        command(tmp_path, ADAM, DECAY)
