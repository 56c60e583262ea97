"""Each feature, and all together, against a plain loop: through a skip, a rollback, a kill, and two ranks."""

import os
import signal

import pytest

from brain_core import Callback, DataParallel, FullyShard, Stage
from tests.callbacks.task import EPOCHS, FEATURES, STEPS, Task, assert_same_result, by_hand, run
from tests.ranks import CONTEXT, run_ranks
from tests.tasks import loader, make_batches, make_brain

CHOICES = [*([feature] for feature in FEATURES), FEATURES]
TROUBLE = {"skip": True, "rollback": True}


@pytest.mark.parametrize("features", CHOICES, ids=" ".join)
@pytest.mark.parametrize("trouble", [{}, TROUBLE], ids=["healthy", "trouble"])
@pytest.mark.sampled
def test_a_run_is_the_plain_loop(tmp_path, caplog, features, trouble):
    expected = by_hand(features, **trouble)
    assert_same_result(run(features, tmp_path, **trouble), expected)
    assert (expected.steps < STEPS * EPOCHS) == ("stopping" in features)
    assert ("Rolled back to step 5" in caplog.text) == bool(trouble)


STOPS = [(Stage.TRAIN, 6), (Stage.TRAIN, 12), (Stage.VALID, 8), (Stage.VALID, 20), ("saved", 8), ("saved", 20)]


@pytest.mark.parametrize("features", [FEATURES, ["interval", "stopping"], ["freeze"], ["ema", "best"]], ids=" ".join)
@pytest.mark.sampled
def test_it_resumes_to_the_same_bits_and_once_it_has_ended_it_stays_so(tmp_path, features):
    whole, seen = run(features, tmp_path / "whole", **TROUBLE), {}
    for number, stop in enumerate(stop for stop in STOPS if "interval" in features or stop[1] != 8):
        folder, seen = tmp_path / str(number), {}
        with pytest.raises(SystemExit):
            run(features, folder, stop=stop, validations=seen, **TROUBLE)
        assert_same_result(run(features, folder, validations=seen, **TROUBLE), whole, tolerance=0)
    assert_same_result(run(features, folder, validations=seen, **TROUBLE), whole, tolerance=0)


class Killed(Task):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == self.hparams.kill:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_stage_start(self, stage, epoch=None):
        if stage == Stage.VALID and -self.global_step == self.hparams.kill:
            os.kill(os.getpid(), signal.SIGKILL)


def killed(folder, kill):
    run(FEATURES, folder, cls=Killed, kill=kill, ckpt_interval_steps=6, **TROUBLE)


def test_real_kills(tmp_path):
    for kill in (9, -12, 17, -20):  # After the best checkpoint, and before a validation that a save has preceded.
        (process := CONTEXT.Process(target=killed, args=(tmp_path, kill))).start()
        process.join(60)
        assert process.exitcode == -signal.SIGKILL
    resumed, expected = run(FEATURES, tmp_path, ckpt_interval_steps=6, **TROUBLE), by_hand(FEATURES, **TROUBLE)
    assert_same_result(resumed, expected)


def on_ranks(rank, folder, plan):
    def command(**settings):
        parallel = {"ddp": DataParallel, "fsdp": FullyShard}[plan](shard_evaluation=True)
        return run(FEATURES, folder, ranks=2, parallel=parallel, validations=seen, **TROUBLE, **settings)

    seen = {}
    for stop in [(Stage.TRAIN, 6), ("saved", 12)]:
        with pytest.raises(SystemExit):
            command(stop=stop)
    return command()


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_two_ranks(tmp_path, plan):
    for result in run_ranks(on_ranks, 2, tmp_path, plan):
        assert_same_result(result, by_hand(FEATURES, **TROUBLE))


def test_the_events_of_a_validation_inside_an_epoch_lie_inside_the_trainings(tmp_path):
    class Noting(Callback):
        def on_stage_start(self, brain, stage, epoch):
            notes.append(f"{stage.name} {epoch}")

        def on_stage_end(self, brain, stage, metrics, epoch):
            notes.append(f"/{stage.name} {brain.global_step}")

    notes = []
    make_brain(callbacks=[Noting()], valid_interval_steps=2).fit([7], loader(make_batches(4)), loader(make_batches(1)))
    assert notes == ["TRAIN 7", "VALID 7", "/VALID 2", "/TRAIN 4", "VALID 7", "/VALID 4"]
