"""A PyTorch trainer with stability guards: a bad step leaves no trace."""

from brain_core.distributed.collectives import gather_from_ranks, run_on_main
from brain_core.distributed.group import ddp_init_group
from brain_core.guards.guard import Guard, StepRecord, TrainingDiverged, Verdict
from brain_core.rng import seed_everything
from brain_core.stage import Stage

__all__ = [
    "Guard",
    "Stage",
    "StepRecord",
    "TrainingDiverged",
    "Verdict",
    "ddp_init_group",
    "gather_from_ranks",
    "run_on_main",
    "seed_everything",
]
