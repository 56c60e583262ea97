"""Made-up runs, as the records that a guard would see."""

import random

from brain_core import StepRecord, Verdict

APPLY, SKIP, ALARM = Verdict.apply(), Verdict.skip(), Verdict.alarm()


def stream(levels, *, noise=0.03, seed=0, epoch_length=None, **fields):
    """A record for each level of the loss. The gradient norm is near 1, unless the level is a pair (loss, norm)."""
    jitter = random.Random(seed)
    records = []
    for index, level in enumerate(levels):
        loss, norm = level if isinstance(level, tuple) else (level, 1.0)
        records.append(
            StepRecord(
                step=index + 1,
                loss=None if loss is None else loss * jitter.gauss(1, noise),
                grad_norm=norm * jitter.lognormvariate(0, 0.1),
                epoch=index // epoch_length if epoch_length else 0,
                **fields,
            )
        )
    return records


def learning(steps, start=5.0, end=2.0):
    return [end + (start - end) * 0.97**step for step in range(steps)]


def ramp(start, end, steps):
    return [start + (end - start) * step / steps for step in range(steps)]


def in_turns(**streams):
    """The records of optimizers that each make one update a step."""
    named = [stream(levels, seed=seed, optimizers=(name,)) for seed, (name, levels) in enumerate(streams.items())]
    return [record for records in zip(*named, strict=True) for record in records]


def steps_with(verdict, guard, records):
    return [record.step for record in records if guard.check(record) == verdict]
