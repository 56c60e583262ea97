"""Each of torch's optimizers and schedulers, bare and wrapped, under the same command and under a changed one."""

import inspect
import itertools
import shutil
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from brain_core import MasterWeights
from tests.resume.commands import STOP, Stoppable, changes_in, command, plain_run, stopped, weights_of
from tests.tasks import ADAM, DECAY, SGD, assert_same, mlp


def classes_in(module, base):
    public = (each for name, each in vars(module).items() if not name.startswith("_") and inspect.isclass(each))
    return {each.__name__: each for each in public if issubclass(each, base) and each is not base}


def check(folder, caplog, first, changed, make_model=lambda: mlp(norm=False), **options):
    """``changed`` has each other command under the words that the log must have for it."""
    stopped(folder / "same", *first, model=make_model(), **options)
    for index, (words, second) in enumerate(changed.items()):
        caplog.clear()
        copy = shutil.copytree(folder / "same", folder / str(index))
        weights = weights_of(command(copy, *second, model=make_model(), **options).modules)
        assert_same(weights, weights_of(plain_run(first, second, model=make_model())), 1e-6)
        assert not torch.allclose(weights, weights_of(plain_run(first, model=make_model())), 0, 1e-5)
        (line,) = changes_in(caplog)
        assert words in line
    caplog.clear()
    resumed = command(folder / "same", *first, model=make_model(), **options)
    assert_same(weights_of(resumed.modules), weights_of(plain_run(first, model=make_model())))
    assert not changes_in(caplog)


# LBFGS needs a closure, which the Brain refuses.
OPTIMIZERS = {name: each for name, each in classes_in(optim, optim.Optimizer).items() if name != "LBFGS"}


class Sparse(nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(8, 1, sparse=True)

    def forward(self, x):
        return super().forward(x.abs().mul(3).long().clamp(max=7)).sum(1)


def matrices():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled
def test_each_optimizer(name, tmp_path, caplog):
    build = partial(OPTIMIZERS[name], lr=0.05, **({"momentum": 0.9} if name == "SGD" else {}))
    changed = {"lr of the optimizer from 0.05 to 0.01": (partial(build, lr=0.01), DECAY)}
    if name == "Rprop":  # Its rate is only the first size of its steps.
        changed = {"etas of the optimizer from (0.5, 1.2) to (0.3, 1.1)": (partial(build, etas=(0.3, 1.1)), DECAY)}
    if "weight_decay" in inspect.signature(build).parameters:
        changed["weight_decay of the optimizer from"] = partial(build, weight_decay=0.3), DECAY
    check(tmp_path, caplog, (build, DECAY), changed, Sparse if name == "SparseAdam" else matrices)


def linear_decay(optimizer, length):
    return lrs.LambdaLR(optimizer, lambda step: 1 - step / length)


def shrinking(optimizer, factor):
    return lrs.MultiplicativeLR(optimizer, lambda step: factor)


def sequential(optimizer, length=14, turn=3):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=3), lrs.CosineAnnealingLR(optimizer, length)]
    return lrs.SequentialLR(optimizer, parts, [turn])


def chained(optimizer, gamma):
    return lrs.ChainedScheduler([lrs.ConstantLR(optimizer, 0.5, 8), lrs.ExponentialLR(optimizer, gamma)])


def cyclic(optimizer, **settings):
    return lrs.CyclicLR(optimizer, optimizer.defaults["lr"], 0.1, mode="triangular2", **settings)


def one_cycle(optimizer, **settings):
    return lrs.OneCycleLR(optimizer, optimizer.defaults["lr"], **settings)


# How each is built, and a setting with its old value and its new one.
SCHEDULERS = {
    "LambdaLR": (linear_decay, "length", 14, 28),
    "MultiplicativeLR": (shrinking, "factor", 0.9, 0.8),
    "StepLR": (partial(lrs.StepLR, gamma=0.5), "step_size", 2, 4),
    "MultiStepLR": (lrs.MultiStepLR, "milestones", [3, 8], [7, 10]),
    "ConstantLR": (lrs.ConstantLR, "total_iters", 4, 9),
    "LinearLR": (lrs.LinearLR, "total_iters", 4, 9),
    "ExponentialLR": (lrs.ExponentialLR, "gamma", 0.9, 0.8),
    "PolynomialLR": (lrs.PolynomialLR, "total_iters", 8, 16),
    "CosineAnnealingLR": (lrs.CosineAnnealingLR, "T_max", 6, 12),
    "CosineAnnealingWarmRestarts": (partial(lrs.CosineAnnealingWarmRestarts, T_mult=2), "T_0", 2, 5),
    "CyclicLR": (cyclic, "step_size_up", 2, 5),
    "OneCycleLR": (one_cycle, "total_steps", 13, 26),
    "SequentialLR": (sequential, "length", 9, 20),
    "SequentialLR with a later turn": (sequential, "turn", 3, 8),
    "ChainedScheduler": (chained, "gamma", 0.9, 0.8),
    "SWALR": (partial(SWALR, swa_lr=0.002), "anneal_epochs", 9, 4),
}
# What the log calls a setting that the scheduler keeps under another name.
KEPT_AS = {"step_size_up": "total_size", "turn": "milestones"}


class Forwarding:
    """Passes for the scheduler that it holds, as Accelerate's does."""

    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Delayed:
    """Its state holds the scheduler itself, as that of the common warm-up packages does."""

    def __init__(self, inner, wait=2):
        self.inner, self.wait, self.count = inner, wait, 0

    def step(self):
        self.count += 1
        if self.count > self.wait:
            self.inner.step()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def wrapped(wrapper, build, **settings):
    return lambda inner: wrapper(build(inner, **settings))


def test_the_matrix_has_all_of_torchs_schedulers():
    assert classes_in(lrs, lrs.LRScheduler).keys() - SCHEDULERS.keys() == {"ReduceLROnPlateau"}


HOLDERS = {
    "bare": lambda bare: bare,
    "held": Delayed,
    "forwarded": Forwarding,
    "both": lambda x: Forwarding(Delayed(x)),
}
PAIRS = [
    *itertools.product(SCHEDULERS, ["bare", "held"]),
    *itertools.product(["LambdaLR", "CosineAnnealingLR", "SequentialLR"], ["forwarded", "both"]),
]


@pytest.mark.parametrize(("name", "holder"), PAIRS)
@pytest.mark.sampled
def test_each_scheduler(name, holder, tmp_path, caplog):
    build, setting, old, new = SCHEDULERS[name]
    before, after = (wrapped(HOLDERS[holder], build, **{setting: value}) for value in (old, new))
    changed = {
        KEPT_AS.get(setting, "T_max" if name == "SequentialLR" else setting): (SGD, after),
        "lr of the optimizer from 0.05 to 0.01": (partial(SGD, lr=0.01), before),
    }
    check(tmp_path, caplog, (SGD, before), changed)


@pytest.mark.parametrize(("old", "new"), [(2, 8), (8, 2), (8, 10)])
def test_a_wrappers_own_setting(old, new, tmp_path, caplog):
    before, after = (wrapped(partial(Delayed, wait=wait), DECAY) for wait in (old, new))
    check(tmp_path, caplog, (SGD, before), {f"wait of the scheduler from {old} to {new}": (SGD, after)})


class OnPlateau(Stoppable):
    def init_optimizers(self):
        super().init_optimizers()
        self.plateau = lrs.ReduceLROnPlateau(self.optimizer, patience=1, factor=self.hparams.factor)
        self.checkpointer.add_recoverable("plateau", self.plateau)

    def on_fit_batch_end(self, *args):
        self.plateau.step(1.0)  # It cuts the rate after steps 3, 5, 7, 9 and 11.
        super().on_fit_batch_end(*args)


@pytest.mark.parametrize(
    ("lr", "factor", "logged"),
    [
        (0.05, 0.5, []),
        (0.01, 0.5, ["lr of the optimizer from 0.05 to 0.01"]),
        (0.05, 0.1, ["factor of plateau from 0.5 to 0.1"]),
    ],
)
def test_reduce_on_plateau_keeps_its_cuts(lr, factor, logged, tmp_path, caplog):
    def expected(step):
        cuts = max(0, (step - 1) // 2)
        return 0.5**cuts if step < STOP else lr / 0.05 * 0.25 * factor ** (cuts - 2)

    stopped(tmp_path, SGD, cls=OnPlateau, factor=0.5)
    resumed = command(tmp_path, partial(SGD, lr=lr), cls=OnPlateau, factor=factor)
    reference = plain_run((SGD, partial(lrs.LambdaLR, lr_lambda=expected)))
    assert_same(resumed.modules.model, reference, 1e-6 if logged else 0)
    assert changes_in(caplog) == logged


class Proxy(optim.Optimizer):
    """Passes for the optimizer that it holds, as Accelerate's does."""

    def __init__(self, inner):
        self.inner = inner

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)

    def step(self):
        self.inner.step()

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Nesting(Proxy):
    """Its state dict has a layout of its own."""

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def tensor_rate(parameters, lr):
    return optim.Adam(parameters, lr=torch.tensor(lr, dtype=torch.float64))


def two_groups(parameters, lr):
    first, *rest = parameters
    return optim.AdamW([{"params": [first], "lr": 0.003, "weight_decay": 0.0}, {"params": rest}], lr=lr)


BUILDERS = {
    "proxy": lambda lr: wrapped(Proxy, ADAM, lr=lr),
    "nesting": lambda lr: wrapped(Nesting, ADAM, lr=lr),
    "masters": lambda lr: MasterWeights(partial(ADAM, lr=lr)),
    "fused": lambda lr: partial(ADAM, lr=lr, fused=True),
    "tensor rate": lambda lr: partial(tensor_rate, lr=lr),
    "two groups": lambda lr: partial(two_groups, lr=lr),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_each_kind_of_optimizer_under_a_schedule(name, tmp_path, caplog):
    build, longer = BUILDERS[name], partial(sequential, length=30)
    changed = {"from 0.01 to 0.002": (build(0.002), sequential), "T_max": (build(0.01), longer)}
    check(tmp_path, caplog, (build(0.01), sequential), changed)


COMPILED = partial(torch.compile, backend="eager")
WRAPPERS = {
    "compiled": COMPILED,
    "checkpointed": checkpoint_wrapper,
    "compiled, then checkpointed": lambda block: checkpoint_wrapper(COMPILED(block)),
    "checkpointed, then compiled": lambda block: COMPILED(checkpoint_wrapper(block)),
    "checkpointed twice": lambda block: checkpoint_wrapper(checkpoint_wrapper(COMPILED(block))),
    "parallel": lambda block: checkpoint_wrapper(nn.DataParallel(COMPILED(block))),
}


def wrapped_mlp(wrapper):
    model = mlp(norm=False)
    model[4] = wrapper(model[4])
    return wrapper(model)


@pytest.fixture
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.usefixtures("without_compiling")
@pytest.mark.parametrize("name", WRAPPERS)
def test_each_wrapper_of_modules(name, tmp_path, caplog):
    changed = {"lr of the optimizer from 0.01 to 0.002": (partial(ADAM, lr=0.002), DECAY)}
    check(tmp_path, caplog, (ADAM, DECAY), changed, partial(wrapped_mlp, WRAPPERS[name]))


@pytest.mark.usefixtures("without_compiling")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_checkpoint_has_the_plain_models_keys_so_wrappers_may_come_and_go(name, tmp_path, caplog):
    stopped(tmp_path, stop=3, model=wrapped_mlp(WRAPPERS[name]))
    (file,) = tmp_path.glob("*/model.ckpt")
    assert_same(dict(torch.load(file)), dict(plain_run((ADAM, None), steps=3).state_dict()))
    stopped(tmp_path)
    resumed = command(tmp_path, model=wrapped_mlp(WRAPPERS[name]))
    assert_same(weights_of(resumed.modules), weights_of(plain_run((ADAM, None))))
    assert not changes_in(caplog)
