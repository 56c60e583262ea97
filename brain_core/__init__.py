"""A PyTorch trainer with stability guards: a bad step leaves no trace."""

import importlib
from typing import TYPE_CHECKING

from brain_core.brain import Brain
from brain_core.callback import Callback
from brain_core.callbacks.early_stopping import EarlyStopping
from brain_core.callbacks.ema import EMA
from brain_core.callbacks.freeze import Freeze
from brain_core.callbacks.keep_best import KeepBest
from brain_core.callbacks.time_limit import TimeLimit
from brain_core.callbacks.watchdog import Watchdog
from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checks.settings import Checks
from brain_core.config.errors import HparamsError
from brain_core.counters import EpochCounter
from brain_core.data.buckets import BucketBatchSampler
from brain_core.data.padded import PaddedBatch
from brain_core.distributed.collectives import gather_from_ranks, run_on_main
from brain_core.distributed.group import ddp_init_group
from brain_core.distributed.plans import DataParallel, FullyShard, TensorParallel
from brain_core.guards.divergence import DivergenceGuard
from brain_core.guards.guard import Guard, TrainingDiverged
from brain_core.guards.scale import ScaleGuard
from brain_core.guards.spike import SpikeGuard
from brain_core.guards.statistics import StatisticsGuard
from brain_core.history import History
from brain_core.records import StepRecord, Verdict
from brain_core.recovery.rollback import Rollback
from brain_core.recovery.salvage.salvager import Salvage
from brain_core.rng import seed_everything
from brain_core.shipping.loading import load_weights
from brain_core.stage import Stage
from brain_core.telemetry.loggers import CometLogger, TensorBoardLogger, WandbLogger
from brain_core.telemetry.mlflow_logger import MLflowLogger
from brain_core.telemetry.monitors.flops import FlopsMonitor
from brain_core.telemetry.monitors.noise_scale import NoiseScaleMonitor
from brain_core.telemetry.monitors.parameters import ParameterMonitor
from brain_core.telemetry.monitors.timers import TimerMonitor
from brain_core.update.masters import MasterWeights
from brain_core.update.schedules import TotalSteps

if TYPE_CHECKING:
    from brain_core.config.experiment import start_experiment
    from brain_core.config.loading import load_hparams
else:

    def __getattr__(name):
        """These two bring in the YAML parsers, which take longer to import than all the rest."""
        homes = {"start_experiment": "experiment", "load_hparams": "loading"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.config.{homes[name]}"), name)


__all__ = [
    "EMA",
    "Brain",
    "BucketBatchSampler",
    "Callback",
    "CheckpointError",
    "Checkpointer",
    "Checks",
    "CometLogger",
    "DataParallel",
    "DivergenceGuard",
    "EarlyStopping",
    "EpochCounter",
    "FlopsMonitor",
    "Freeze",
    "FullyShard",
    "Guard",
    "History",
    "HparamsError",
    "KeepBest",
    "MLflowLogger",
    "MasterWeights",
    "NoiseScaleMonitor",
    "PaddedBatch",
    "ParameterMonitor",
    "Rollback",
    "Salvage",
    "ScaleGuard",
    "SpikeGuard",
    "Stage",
    "StatisticsGuard",
    "StepRecord",
    "TensorBoardLogger",
    "TensorParallel",
    "TimeLimit",
    "TimerMonitor",
    "TotalSteps",
    "TrainingDiverged",
    "Verdict",
    "WandbLogger",
    "Watchdog",
    "ddp_init_group",
    "gather_from_ranks",
    "load_hparams",
    "load_weights",
    "run_on_main",
    "seed_everything",
    "start_experiment",
]
