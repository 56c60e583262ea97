"""Random faults against random settings: a run ends well or says that it has not, and keeps a good checkpoint."""

import random

import pytest

from brain_core import DivergenceGuard, Rollback, SpikeGuard, TrainingDiverged
from tests.recovery.toy import BATCH, STEPS_PER_EPOCH, Data, error_of, fit, saved_errors, toy
from tests.tasks import NAN, warnings_in

EPOCHS = 5
STEPS = EPOCHS * STEPS_PER_EPOCH
# A clean run has an error of about 0.05 from step 150 on, and a constant prediction has 0.5.
NEAR = 0.2
HALF_LOST = 0.35


class Killed(BaseException):
    """Ends a run without a save, as SIGKILL does. Real kills are in test_resume_after_kill.py."""


class Trial:
    """One command, run again after each kill and each loader error."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.step = random.Random(seed), folder, 0
        choose = self.random.choice
        self.settings = {"ckpt_interval_steps": choose([0, 7, 31, 90]), "nonfinite_patience": choose([0, 3, 40])}
        self.guards = choose([[], [], [SpikeGuard], [DivergenceGuard], [SpikeGuard, DivergenceGuard]])
        self.rolls_back = choose([False, True])
        self.nans, self.rates, self.kills, self.errors = set(), {}, set(), set()
        for _ in range(self.random.randint(1, 4)):
            self._plant(choose(["nan", "burst", "burst", "kill", "error"]), self.random.randrange(101, STEPS - 3))

    def _plant(self, kind, step):
        steps = range(step, step + self.random.choice([1, 2, 6, 60, STEPS]))
        if kind == "nan":
            self.nans.update(steps)
        elif kind == "burst":
            self.rates.update(dict.fromkeys(steps, self.random.choice([0.5, 3.0, 100.0, 1e30])))
        else:
            (self.kills if kind == "kill" else self.errors).add(step)

    def before(self, brain, batch):
        self.step = step = brain.global_step
        brain.optimizer.param_groups[0]["lr"] = self.rates.get(step, 0.01)
        if step in self.nans:
            batch[0][0] = NAN
        if step in self.kills:
            self.kills.remove(step)
            raise Killed

    def read(self, index, inputs, target):
        if self.step in self.errors and index % BATCH == 0:
            self.errors.remove(self.step)
            raise OSError("unreadable")

    def run(self):
        while True:
            parts = {"guards": [make() for make in self.guards], "recovery": Rollback() if self.rolls_back else None}
            try:
                return fit(toy(self.folder, self.before, **parts, **self.settings), EPOCHS, Data(self.read))
            except (Killed, OSError):
                self.step = 0


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled
def test_a_run_ends_near_the_clean_one_or_says_so_and_a_good_checkpoint_survives(seed, tmp_path, caplog):
    trial = Trial(seed, tmp_path)
    try:
        error = error_of(trial.run().modules.model)
    except TrainingDiverged:
        assert trial.nans or trial.rates
    else:
        says_so = any("ends worse than it has been" in text for text in warnings_in(caplog)[-3:])
        assert error < (HALF_LOST if says_so else NEAR)
        assert not says_so or trial.nans or trial.rates
    # Each run saves at step 100, before any fault. A later checkpoint may be from a run that had not quite healed.
    assert min(error for error in saved_errors(tmp_path).values() if error == error) < (NEAR + HALF_LOST) / 2
