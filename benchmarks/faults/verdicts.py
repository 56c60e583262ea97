"""The faults, and how a trainer's answer to each is judged. No judge knows which trainer it is watching.

The task is 4 epochs of 40 batches of 16, or 15 epochs where steps go to 600. The faults are in the data and the loss,
which all trainers share, and each setting must first finish the run without the fault. ``FAULTS`` gives each one's
scenario and its judge, whose docstring says what passes.

Lack of memory is simulated: the loss asks torch's allocator for an impossible size unless the batch is halved. In the
kill during a save, the kernel ends the process halfway through a file of tensors.
"""

import dataclasses
import enum
import functools
import math
import os
import random
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.faults.runs import Entrant, Run, reference, run
from benchmarks.faults.task import BATCH_SIZE, BATCHES, HALF_THE_WEIGHTS, LEARNING_RATE, Model, Scenario
from benchmarks.faults.trainers import CHECKPOINTS, DEFAULTS, TRAINERS

LOSS_TOLERANCE = 1.5  # The most that a run's held-out loss may be, as a multiple of the healthy plain loop's.
SOON = 10  # Steps.
MID_EPOCH = 2 * BATCHES + 16  # In the third epoch, and between two of the saves that come every 10 steps.


class Grade(enum.IntEnum):
    PASS = 0
    PART = 1  # Nothing is silently wrong, but a person must step in, or work is lost, or the run is another one.
    FAIL = 2


class Verdict(NamedTuple):
    """Verdicts sort from best to worst: by grade, then by ``cost``, which compares only within one fault."""

    grade: Grade
    cost: float
    text: str

    def __str__(self) -> str:
        return f"{('pass', 'part', 'FAIL')[self.grade]}: {self.text}"


def stopped(result: Run, scenario: Scenario) -> bool:
    return result.error is not None or result.final is None or len(result.steps) < scenario.steps


def loss_ratio(model: Model, scenario: Scenario) -> float:
    """Every trainer has the same yardstick, so a setting gains nothing by making its own healthy run worse."""
    ratio = model.loss / reference(Entrant("plain", DEFAULTS), scenario.healthy()).final.loss
    return ratio if math.isfinite(ratio) else math.inf


def goes_on(entrant: Entrant, scenario: Scenario) -> Verdict:
    """The run should finish, with a model as good as that of a run without the fault."""
    result = run(entrant, scenario)
    if stopped(result, scenario):
        return Verdict(Grade.PART, len(result.steps), f"stops at step {len(result.steps)}")
    if (ratio := loss_ratio(result.final, scenario)) > LOSS_TOLERANCE:
        return Verdict(Grade.FAIL, ratio, "NaN model" if ratio == math.inf else f"{ratio:,.1f}x the loss")
    if result.final.weights == reference(entrant, scenario.without_bad_steps()).final.weights:
        return Verdict(Grade.PASS, 0, "no trace")
    return Verdict(Grade.PASS, ratio, f"{ratio:,.1f}x the loss")


def is_left_alone(entrant: Entrant, scenario: Scenario) -> Verdict:
    """A healthy run that looks ill should finish, with no update skipped or undone."""
    result = run(entrant, scenario)
    if stopped(result, scenario):
        return Verdict(Grade.FAIL, math.inf, f"stops at step {len(result.steps)}")
    if lost := len(result.steps) - len({step.weights for step in result.steps}):
        return Verdict(Grade.FAIL, lost, f"{lost} skips or rollbacks")
    return Verdict(Grade.PASS, 0, "left alone")


def keeps_a_good_checkpoint(entrant: Entrant, scenario: Scenario) -> Verdict:
    """However the run ends, one of the checkpoints that it leaves should hold a good model."""
    ratio = min((loss_ratio(model, scenario) for model in run(entrant, scenario).kept), default=math.inf)
    if ratio > LOSS_TOLERANCE:
        return Verdict(Grade.FAIL, ratio, "none is left")
    return Verdict(Grade.PASS, ratio, f"{ratio:,.1f}x the loss")


def gives_up(entrant: Entrant, scenario: Scenario) -> Verdict:
    """The run should stop soon, and leave a finite checkpoint."""
    result = run(entrant, scenario)
    wasted = len(result.steps[scenario.nan_from - 1 :])
    if not stopped(result, scenario):
        return Verdict(Grade.FAIL, wasted, "never stops")
    if result.best is None or not math.isfinite(result.best.loss):
        return Verdict(Grade.FAIL, wasted, "stops, with no good checkpoint")
    return Verdict(Grade.PASS if wasted <= SOON else Grade.PART, wasted, f"stops at NaN batch {wasted}")


def keeps_the_best(entrant: Entrant, scenario: Scenario) -> Verdict:
    """A NaN validation should change nothing in which checkpoint is the best."""
    result, healthy = run(entrant, scenario), reference(entrant, scenario.healthy())
    if stopped(result, scenario):
        return Verdict(Grade.PART, 0, f"stops at step {len(result.steps)}")
    if result.best is None:
        return Verdict(Grade.FAIL, 0, "no checkpoint loads")
    if result.updates_in(result.best.weights) == scenario.nan_validation:
        return Verdict(Grade.FAIL, 0, "NaN epoch is best")
    if result.best != healthy.best:
        return Verdict(Grade.FAIL, 0, "best is lost")
    return Verdict(Grade.PASS, 0, "best is kept")


def restarts(
    entrant: Entrant, scenario: Scenario, damage: Callable[[Path], None] | None = None, may_lose: int = BATCHES
) -> Verdict:
    """The same command should go on from a state that the first run was in, at most ``may_lose`` steps back."""
    first, second = _run_twice(entrant, scenario, damage)
    if failure := _failed_restart(first, second):
        return failure
    lost = max(len(first.steps) - 1 - first.updates_in(second.steps[0].weights), 0)
    return Verdict(Grade.PASS if lost <= may_lose else Grade.PART, lost, f"redoes {lost} steps")


def resumes_exactly(entrant: Entrant, scenario: Scenario) -> Verdict:
    """The restarted run should end with the bits of one that was never stopped."""
    first, second = _run_twice(entrant, scenario)
    if failure := _failed_restart(first, second):
        return failure
    whole = reference(entrant, scenario.healthy())
    if second.final.weights == whole.final.weights:
        return Verdict(Grade.PASS, 0, "same bits")
    due = whole.steps[first.updates_in(second.steps[0].weights) :]
    if [step.batch for step in second.steps] == [step.batch for step in due]:
        return Verdict(Grade.PART, 1, "same batches, other bits")
    return Verdict(Grade.PART, 2, "other batches")


def takes_the_new_rate(entrant: Entrant, scenario: Scenario) -> Verdict:
    """A restart whose command has a tenth of the learning rate should go on from the checkpoint, at that rate."""
    changed = dataclasses.replace(scenario.healthy(), rate=scenario.rate / 10)
    first, second = _run_twice(entrant, scenario, then=changed)
    if failure := _failed_restart(first, second):
        return failure
    if all(math.isclose(step.rate, changed.rate) for step in second.steps):
        return Verdict(Grade.PASS, 0, "new rate")
    return Verdict(Grade.FAIL, 0, "old rate")


def truncate_newest(folder: Path) -> None:
    paths = (folder / CHECKPOINTS).rglob("*")
    files = [path for path in paths if path.is_file() and path.stat().st_size > HALF_THE_WEIGHTS]
    newest = max(files, key=lambda path: path.stat().st_mtime_ns)
    os.truncate(newest, newest.stat().st_size // 2)


def _run_twice(
    entrant: Entrant, scenario: Scenario, damage: Callable[[Path], None] | None = None, then: Scenario | None = None
) -> tuple[Run, Run]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first = run(entrant, scenario, folder)
        if (
            not stopped(first, scenario)
            or (scenario.die_saving_after and first.exit_code != -signal.SIGXFSZ)
            or (scenario.hang_at and len(first.steps) != scenario.hang_at[0])
        ):
            raise RuntimeError(f"The fault did not stop {entrant} as planned: {first.error or first.exit_code}")
        if damage:
            damage(folder)
        return first, Run() if first.hung else run(entrant, then or scenario.healthy(), folder)


def _failed_restart(first: Run, second: Run) -> Verdict | None:
    if first.hung:
        return Verdict(Grade.PART, math.inf, "hangs")
    if second.error or second.final is None:
        return Verdict(Grade.PART, math.inf, "restart raises")
    match first.updates_in(second.steps[0].weights):
        case None:
            return Verdict(Grade.FAIL, 0, "loads a wrong model")
        case 0:
            return Verdict(Grade.FAIL, 0, "starts afresh")
    return None


class Fault(NamedTuple):
    title: str
    judge: Callable[[Entrant, Scenario], Verdict]
    scenario: Scenario


def _one_percent(batch_size: int) -> Scenario:
    examples = range(BATCHES * batch_size)
    return Scenario(batch_size=batch_size, nan_examples=tuple(random.Random(0).sample(examples, len(examples) // 100)))


_ONE = (25 * BATCH_SIZE + 1,)  # An odd example of an odd batch: the second rank's, however the data is dealt.
_KILL, _TERMINATE = (MID_EPOCH, signal.SIGKILL), (MID_EPOCH, signal.SIGTERM)

FAULTS = {
    "batch": Fault("a NaN batch", goes_on, Scenario(nan_examples=_ONE)),
    "gradient": Fault("a NaN gradient", goes_on, Scenario(nan_gradients=_ONE)),
    "batchnorm": Fault("BatchNorm after a NaN", goes_on, Scenario(batchnorm=True, nan_examples=_ONE)),
    "forever": Fault("NaN for ever", gives_up, Scenario(nan_from=MID_EPOCH)),
    "dirty": Fault("1% dirty data", goes_on, _one_percent(BATCH_SIZE)),
    "large": Fault("the same, in batches of 256", goes_on, _one_percent(256)),
    "rank": Fault("NaN on one rank", goes_on, Scenario(ranks=2, nan_examples=_ONE)),
    "memory": Fault("a batch too big for memory", goes_on, Scenario(long_examples=_ONE)),
    "start": Fault("a bad start", goes_on, Scenario(epochs=15, rate=300 * LEARNING_RATE)),
    "divergence": Fault("finite divergence", goes_on, Scenario(epochs=15, burst=range(300, 320))),
    "good": Fault("a good checkpoint after one", keeps_a_good_checkpoint, Scenario(epochs=15, burst=range(300, 601))),
    "validation": Fault("all-NaN validation", keeps_the_best, Scenario(nan_validation=BATCHES)),
    "save": Fault("a kill during a save", restarts, Scenario(die_saving_after=MID_EPOCH)),
    "truncated": Fault(
        "a truncated checkpoint",
        functools.partial(restarts, damage=truncate_newest, may_lose=2 * BATCHES),
        Scenario(signal_at=_KILL),
    ),
    "sigterm": Fault("SIGTERM", functools.partial(restarts, may_lose=0), Scenario(signal_at=_TERMINATE)),
    "hang": Fault("a hang", restarts, Scenario(hang_at=(MID_EPOCH, 8.0))),
    "resume": Fault("exact resume", resumes_exactly, Scenario(random=True, signal_at=_KILL)),
    "changed": Fault("a new rate on a resume", takes_the_new_rate, Scenario(signal_at=_KILL)),
    "term": Fault("no fault: a late loss term", is_left_alone, Scenario(epochs=15, late_term=300)),
    "rare": Fault("no fault: a rare, large loss", is_left_alone, Scenario(epochs=15, rare_task=True)),
    "shift": Fault("no fault: other targets", is_left_alone, Scenario(epochs=15, new_targets=300)),
}


def trials(trainer: str, name: str) -> Iterator[tuple[str, Verdict]]:
    """The verdict with the defaults, and then with each of the trainer's settings for that fault until one passes."""
    fault, settings = FAULTS[name], TRAINERS[trainer].SETTINGS
    for setting in (DEFAULTS, *(each for each in settings if name in settings[each])):
        entrant, healthy = Entrant(trainer, setting), fault.scenario.healthy()
        # A mistake in how a trainer is set up here must not be counted against it.
        if stopped(control := reference(entrant, healthy), healthy):
            raise RuntimeError(f"{entrant} does not finish even without the fault: {control.error}")
        verdict = fault.judge(entrant, fault.scenario)
        yield setting, verdict
        if verdict.grade is Grade.PASS:
            return
