"""A PyTorch trainer with stability guards: a bad step leaves no trace."""

import importlib
from typing import Any

_HOMES = {
    "Brain": "brain",
    "Stage": "stage",
    "Guard": "guards.guard",
    "StepRecord": "guards.guard",
    "TrainingDiverged": "guards.guard",
    "Verdict": "guards.guard",
    "ScaleGuard": "guards.scale",
    "SpikeGuard": "guards.spike",
    "DivergenceGuard": "guards.divergence",
    "Rollback": "recovery.rollback",
    "Checkpointer": "checkpoints.checkpointer",
    "CheckpointError": "checkpoints.checkpointer",
    "EpochCounter": "data.epochs",
    "PaddedBatch": "data.padded",
    "BucketBatchSampler": "data.buckets",
    "start_experiment": "config.experiment",
    "load_hparams": "config.loading",
    "HparamsError": "config.errors",
    "seed_everything": "rng",
    "ddp_init_group": "distributed.group",
    "run_on_main": "distributed.collectives",
    "gather_from_ranks": "distributed.collectives",
    "DataParallel": "distributed.plans",
    "FullyShard": "distributed.plans",
    "TensorParallel": "distributed.plans",
    "MasterWeights": "update.masters",
    "TensorBoardLogger": "telemetry.loggers",
    "WandbLogger": "telemetry.loggers",
    "CometLogger": "telemetry.loggers",
    "ParameterMonitor": "telemetry.monitors.parameters",
    "NoiseScaleMonitor": "telemetry.monitors.noise_scale",
    "FlopsMonitor": "telemetry.monitors.flops",
    "TimerMonitor": "telemetry.monitors.timers",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
