"""One run of a trainer in processes of its own, watched from outside so that it may die at any moment."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from benchmarks.faults.task import Model, Scenario, Step, Task
from benchmarks.faults.trainers import TRAINERS
from benchmarks.processes import started

TIMEOUT = 180


class Entrant(NamedTuple):
    trainer: str
    setting: str


@dataclasses.dataclass
class Run:
    """What the first rank did.

    Attributes:
        error: What ``fit`` raised on any rank.
        final: The model when ``fit`` ended, unless the process died first.
        best: The trainer's best checkpoint, if one loads. It is not looked for with several ranks.
        kept: After a burst of too high a rate, the model of each checkpoint that is left.
        hung: Whether the run was still in its hang when its time was up.
    """

    steps: list[Step] = dataclasses.field(default_factory=list)
    error: str | None = None
    final: Model | None = None
    best: Model | None = None
    kept: Sequence[Model] = ()
    hung: bool = False
    exit_code: int | None = None

    def updates_in(self, weights: int) -> int | None:
        """After how many steps the model was this one, if it ever was."""
        history = [step.weights for step in self.steps] + ([self.final.weights] if self.final else [])
        return history.index(weights) if weights in history else None


def run(entrant: Entrant, scenario: Scenario, folder: Path | None = None) -> Run:
    """Train in ``folder``, or else in an empty one."""
    result, deadline = Run(), time.monotonic() + TIMEOUT
    with (
        tempfile.TemporaryDirectory() as empty,
        started(_train, scenario.ranks, entrant, scenario, folder or Path(empty)) as ranks,
    ):
        pipes, first = [rank.pipe for rank in ranks], ranks[0]
        while pipes:
            if scenario.hang_at and len(result.steps) == scenario.hang_at[0] and not wait(pipes, scenario.hang_at[1]):
                return dataclasses.replace(result, hung=True)
            if not (ready := wait(pipes, max(deadline - time.monotonic(), 0))):
                raise TimeoutError(f"{entrant} hung in {scenario}. It printed:\n{first.log.read_text()[-4000:]}")
            for pipe in ready:
                try:
                    field, value = pipe.recv()
                except EOFError:
                    pipes.remove(pipe)
                    continue
                if field == "error":
                    result.error = result.error or value
                elif pipe is first.pipe and field == "steps":
                    result.steps.append(value)
                elif pipe is first.pipe:
                    setattr(result, field, value)
        first.process.join(TIMEOUT)
        result.exit_code = first.process.exitcode
        if not result.steps and not result.error:
            raise RuntimeError(f"{entrant} did not start. It printed:\n{first.log.read_text()[-4000:]}")
    return result


reference = functools.cache(run)


def _train(pipe: Connection, entrant: Entrant, scenario: Scenario, folder: Path) -> None:
    task = Task(scenario, lambda step: pipe.send(("steps", step)))
    trainer = TRAINERS[entrant.trainer](task, entrant.setting, folder)
    try:
        trainer.fit()
    except (Exception, SystemExit) as error:
        pipe.send(("error", f"{type(error).__name__}: {error}"))
    pipe.send(("final", task.examine()))

    def examine(checkpoint: object) -> Model:
        trainer.load(checkpoint)
        return task.examine()

    if scenario.burst:
        pipe.send(("kept", [examine(checkpoint) for checkpoint in trainer.checkpoints()]))
    if scenario.ranks == 1:
        pipe.send(("best", examine(trainer.best())))
