"""TimeLimit, on a clock that only the run's own work moves."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from brain_core import EMA, Callback, Checkpointer, Stage, TimeLimit, seed_everything
from brain_core.callbacks import time_limit
from brain_core.checkpoints import writer
from brain_core.checkpoints.remote import uploader
from brain_core.checkpoints.remote.upload import Upload
from brain_core.checkpoints.saving import Draft
from tests.ranks import CONTEXT, run_ranks
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, mlp, state_of

OUT_OF_TIME = 142
WRITE = Draft.write
DETACH = Draft.detach
WAIT = writer.wait_for_thread


class Job:
    """A script and the seconds that its parts take. ``now`` is the age of its latest process."""

    def __init__(self, folder, *, steps=12, epochs=1, valid=0, fits=1, ema=False, background=False, **seconds):
        self.folder = folder
        self.steps = steps
        self.epochs = epochs
        self.valid = valid
        self.fits = fits
        self.ema = ema
        self.background = background
        self.seconds = {"start": 0, "TRAIN": 20, "VALID": 20, "save": 5, **seconds}
        self.cls = Timed
        self.remote = None
        self.hparams = {}

    def spend(self, work):
        self.now += self.seconds[work]
        self.done.append(work)
        if self.now >= self.written_at:
            self.wait()

    def write(self, draft, crew):
        """A write in the background lasts until the clock has moved on far enough, or the run waits for it."""
        if self.background:
            assert self.is_written.wait(30)
        else:
            self.spend("save")
        return WRITE(draft, crew)

    def detach(self, draft):
        self.written_at = self.now + self.seconds["save"]
        self.is_written.clear()
        DETACH(draft)

    def wait(self):
        self.now = max(self.now, self.written_at)
        self.is_written.set()
        WAIT()

    def start(self, minutes):
        """Run one process, and return its exit status."""
        self.now = self.seconds["start"]
        self.done = []
        self.written_at = 0
        self.is_written = threading.Event()
        callbacks = [EMA(decay=0.5)] * self.ema + [TimeLimit(minutes=minutes) if minutes else Callback()]
        checkpointer = Checkpointer(self.folder, background=self.background, remote=self.remote)
        self.brain = make_brain(
            mlp(dropout=0.2), cls=self.cls, checkpointer=checkpointer, callbacks=callbacks, _job=self, **self.hparams
        )
        seed_everything(1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time_limit, "process_age", lambda: self.now)
            patch.setattr(Draft, "write", lambda draft, crew: self.write(draft, crew))
            patch.setattr(Draft, "detach", lambda draft: self.detach(draft))
            patch.setattr(writer, "wait_for_thread", self.wait)
            try:
                for fit in range(self.fits):
                    valid = loader(make_batches(self.valid)) if self.valid else None
                    self.brain.fit(range(self.epochs), loader(make_batches(self.steps, seed=fit)), valid)
            except SystemExit as stop:
                return stop.code
        return 0

    def finish(self, minutes):
        """Start it until it succeeds, as a job script does. Return each start's last step and duration."""
        ends = []
        for _ in range(20):
            status = self.start(minutes)
            ends.append((self.brain.global_step, self.now))
            if status == 0:
                return ends
            assert status == OUT_OF_TIME
        pytest.fail(f"The run does not get on: {ends}")

    def state(self):
        return state_of(self.brain.modules), state_of(self.brain.optimizer), torch.get_rng_state()


class Timed(Regressor):
    def compute_forward(self, batch, stage):
        self.hparams._job.spend(stage.name)
        return super().compute_forward(batch, stage)


class WithInnerFit(Timed):
    def on_stage_start(self, stage, epoch=None):
        if stage is Stage.TRAIN and epoch == 1:
            self.fit(["inner"], loader(make_batches(4, seed=5)))


@pytest.mark.parametrize(
    "script",
    [
        {"start": 100},
        {"steps": 6, "fits": 3},
        {"steps": 3, "epochs": 2, "valid": 7},
        {"steps": 3, "epochs": 3, "valid": 4, "ema": True},
        {"steps": 4, "epochs": 3, "save": 60, "background": True},
    ],
    ids=["a slow start", "several fits", "validation", "a validation that cannot stop", "slow saves"],
)
def test_each_start_ends_in_time_and_the_last_with_the_bits_of_one_run(tmp_path, script):
    whole = Job(tmp_path / "whole", **script | {"background": False})
    whole.start(None)
    expected = whole.state()
    job = Job(tmp_path / "limited", **script)
    durations = [seconds for _, seconds in job.finish(minutes=5)]
    assert len(durations) > 1
    assert max(durations) <= 300
    assert_same(job.state(), expected)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("save", "at_least"), [(1, 1000), (280, 0)])
def test_the_margin_follows_the_saves_that_were_seen(tmp_path, background, save, at_least):
    """Before any save it is 240 s: too much for the one, and too little for the other."""
    job = Job(tmp_path, steps=40, TRAIN=40, save=save, background=background)
    job.hparams = {"ckpt_interval_steps": 8}
    assert job.start(minutes=20) == OUT_OF_TIME
    assert at_least < job.now <= 1200


@pytest.mark.parametrize(("seconds", "at_least"), [(1, 1000), (300, 0)])
def test_there_is_time_for_the_upload(tmp_path, monkeypatch, seconds, at_least):
    def upload(self, run=Upload.run):
        run(self)
        clock.now += seconds

    def spend(work):
        job.brain.checkpointer.mirror.uploader.wait()
        Job.spend(job, work)

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(uploader, "time", clock)
    monkeypatch.setattr(Upload, "run", upload)
    job = Job(tmp_path / "local", steps=40, TRAIN=40)
    job.remote = (tmp_path / "remote").as_uri()
    job.hparams = {"ckpt_interval_steps": 8}
    job.spend = spend
    assert job.start(minutes=20) == OUT_OF_TIME
    assert at_least < job.now + seconds <= 1200


def test_there_is_time_for_a_first_save_of_a_fifth_of_the_limit(tmp_path, caplog):
    job = Job(tmp_path, steps=40, save=120)
    assert job.start(minutes=10) == OUT_OF_TIME
    assert job.done.count("save") == 1
    assert 500 < job.now <= 600
    assert f"Stopped by the time limit at step {job.brain.global_step}. Run the same command again" in caplog.text


def test_a_validation_is_interrupted(tmp_path):
    job = Job(tmp_path, steps=2, valid=30)
    assert job.start(minutes=5) == OUT_OF_TIME
    assert job.done[-2:] == ["VALID", "save"]
    assert job.now <= 300


@pytest.mark.parametrize("cls", [Timed, WithInnerFit])
def test_a_process_that_is_late_from_the_start_still_gets_on(tmp_path, cls):
    whole, job = (Job(tmp_path / name, steps=2, epochs=2, valid=2, start=1000) for name in ("whole", "limited"))
    whole.cls = job.cls = cls
    whole.start(None)
    expected = whole.state()
    assert len(job.finish(minutes=5)) == 5  # One for each step, and one for the last validation.
    assert_same(job.state(), expected)


def test_a_run_that_finishes_in_time_is_left_alone(tmp_path):
    """Its last save ends within the margin, where there is nothing left to stop."""
    whole, job = (Job(tmp_path / name, steps=6, valid=2, save=130) for name in ("whole", "limited"))
    whole.start(None)
    assert job.finish(minutes=5) == [(6, 290)]
    assert job.done == whole.done


def stop_and_resume(rank, folder):
    collectives = []
    for name, minutes in (("whole", None), ("roomy", 1000)):
        before = torch.distributed.group.WORLD._get_sequence_number_for_group()
        whole = Job(folder / name, valid=2)
        whole.start(minutes)
        collectives.append(torch.distributed.group.WORLD._get_sequence_number_for_group() - before)
    expected = whole.state()
    job = Job(folder / "limited", valid=2, start=100 * rank)
    ends = job.finish(minutes=5)
    assert_same(job.state(), expected)
    assert collectives[0] == collectives[1] > 12, collectives
    return ends


def test_all_ranks_stop_when_one_is_out_of_time_with_no_further_collective(tmp_path):
    early, late = run_ranks(stop_and_resume, 2, tmp_path, timeout=90)
    assert [step for step, _ in early] == [step for step, _ in late]
    assert len(late) > 1
    assert max(seconds for _, seconds in late) <= 300


def test_without_a_checkpointer_it_is_an_error_before_the_first_step():
    brain = make_brain(callbacks=[TimeLimit(minutes=5)])
    with pytest.raises(ValueError, match="has no checkpointer"):
        brain.fit(range(1), loader(make_batches(2)))
    assert brain.global_step == 0


@pytest.mark.parametrize("minutes", [0, "04:00:00", float("nan")])
def test_minutes_must_be_a_positive_number(minutes):
    with pytest.raises(ValueError, match="TimeLimit's minutes must be"):
        TimeLimit(minutes=minutes)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the clock starts with the import")
def test_the_clock_starts_with_the_process():
    assert time_limit.process_age() > time.thread_time()
    before = time.monotonic()
    with CONTEXT.Pool(1) as pool:  # The worker is younger than its import of brain_core, which it inherits.
        assert 0 < pool.apply(time_limit.process_age) < time.monotonic() - before + 0.02
