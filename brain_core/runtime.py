"""Everything behind one Brain: building its parts, and entering and leaving a fit or a test."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn

from brain_core import withdrawal
from brain_core.callback import Callback, Callbacks, built_in, in_order
from brain_core.callbacks.early_stopping import is_stop_lifted
from brain_core.callbacks.modes import Modes
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checks.settings import Checks
from brain_core.context import RunContext
from brain_core.data.feed import Feed, length_of
from brain_core.data.loader import datasets_of, samplers_of
from brain_core.data.making import check_loader, is_loader, ready_loader
from brain_core.data.named import checked_name, has_names, named_sets
from brain_core.data.targets import TargetTokens
from brain_core.distributed.group import ddp_init_group, refuse_separate_runs, select_device
from brain_core.distributed.layout import Layout
from brain_core.guards.damage import DamageLog
from brain_core.guards.panel import GuardPanel
from brain_core.interception import is_users
from brain_core.interop import loaders, statistics
from brain_core.interop.checkpoints import Adapter
from brain_core.interop.options import explicit_run_opts
from brain_core.options import RunOptions
from brain_core.parts import read_parts
from brain_core.protocols import BrainRef, Run, Stateful
from brain_core.recovery.divergence import Trials
from brain_core.recovery.reference import Reference
from brain_core.recovery.repair import RepairCheck
from brain_core.recovery.replay import replaying
from brain_core.recovery.response import AlarmResponse
from brain_core.recovery.salvage.salvager import DefaultSalvage
from brain_core.recovery.trial import Prober
from brain_core.resume.autosave import Autosave, SaveRequests
from brain_core.resume.brain_file import BrainFile
from brain_core.resume.fits import Fits
from brain_core.resume.identity import Identity
from brain_core.resume.loads import Loads
from brain_core.resume.mutable_options import MutableOptions
from brain_core.resume.position import ResumeState
from brain_core.resume.registry import OptimizerRegistry
from brain_core.resume.resumption import Resumption
from brain_core.resume.saves import Saves
from brain_core.resume.settings import Settings
from brain_core.resume.start_hooks import StartHooks
from brain_core.rng import preserved_rng
from brain_core.runner import Runner
from brain_core.spans import NOTHING, Spans
from brain_core.stage import Stage
from brain_core.state.attributes import Attributes
from brain_core.state.buffers import BufferBackup
from brain_core.state.discovery import Discovery, Kind
from brain_core.state.eval_mode import hearing_eval_calls, note_choices_between_calls
from brain_core.state.loop import LoopState
from brain_core.state.plan import Plan
from brain_core.state.run import RunState
from brain_core.state.transaction import Transaction
from brain_core.telemetry.bars import Bars
from brain_core.telemetry.metrics import Metrics
from brain_core.telemetry.monitors.monitor import Meters
from brain_core.telemetry.writer import MetricsWriter, run_folder
from brain_core.update.driver import Driver
from brain_core.update.grad_stats import GradStatsReducer
from brain_core.update.hand_written import HandDriver, is_hand_written
from brain_core.update.hook_steps import HookSteps
from brain_core.update.optimizers import Optimizers
from brain_core.update.precision import LossScaling, build_scaler
from brain_core.update.schedules import check_validation_followers, with_total_steps
from brain_core.update.skips import SkipLog
from brain_core.update.updater import Updater
from brain_core.update.weighting import Weighting

#: A stage's loaders by name. One without a name is under ``None``.
Loaders = Mapping[str | None, Any]


class Runtime:
    """Builds each part once. A part holds only those that were built before it, and the Brain weakly.

    Attributes:
        users: The user's callbacks, from ``hparams.callbacks``, in calling order.
        recovery: The callbacks that answer an alarm.
        fit_depth: How many calls of ``fit`` are running.
    """

    def __init__(self, brain: Run, modules: nn.ModuleDict, run_opts: Any) -> None:
        parts = read_parts(vars(brain.hparams))
        self.users = in_order(parts.callbacks)
        self.checkpointer: Any = None
        self.fit_depth = 0
        self._build_update(brain, modules, run_opts, parts)
        self._build_resume_and_recovery(parts)
        checks = Checks() if parts.checks in (None, True) else parts.checks
        self._checks = checks.build_watchers(self.context) if checks and not replaying() else []

    def _build_update(self, brain: Run, modules: nn.ModuleDict, run_opts: Any, parts: SimpleNamespace) -> None:
        hparams = vars(brain.hparams)
        brain_ref: Any = weakref.ref(brain)
        options = RunOptions.resolve(explicit_run_opts(run_opts, hparams), hparams)
        ddp_init_group(vars(options))
        device = select_device(options.device)
        options = dataclasses.replace(options, device=str(device))
        layout = Layout(modules, device, parts.parallel)
        statistics.place_statistics(modules, device)
        loop = LoopState(options, layout.mesh)
        loop.warns_of_counts = not is_users(brain, "batch_weight")
        spans = Spans()
        callbacks = Callbacks(brain_ref, spans)
        optimizers = Optimizers(with_total_steps(parts.scheduler_factory, loop.total_steps), spans)
        discovery = Discovery(brain_ref, modules)

        folder = None if replaying() else run_folder(options)
        writer = self.writer = MetricsWriter(
            folder, [] if replaying() else parts.loggers, hparams, loop.counters, device
        )
        metrics = self.metrics = Metrics(options, loop, layout.mesh, optimizers, writer, spans, wanted=bool(self.users))
        requests = self.requests = SaveRequests(options, discovery)

        def votes() -> tuple[int, bool, int, bool]:
            return *requests.read(), loop.stop_request[0] if loop.stop_request else 0, metrics.has_logged

        skips = SkipLog(writer.event)
        updater = Updater(
            brain=brain_ref,
            layout=layout,
            loop=loop,
            counters=loop.counters,
            optimizers=optimizers,
            scaling=LossScaling(build_scaler(parts.scaler_factory, device, options.precision), device),
            weighting=Weighting(layout.mesh),
            transaction=Transaction(discovery, [Kind.LEARNT], optimizers.named, BufferBackup()),
            reducer=GradStatsReducer(layout, spans, votes, metrics),
            guards=GuardPanel(
                parts.guards, lambda: options.nonfinite_patience, functools.partial(_clip_level, brain_ref, options)
            ),
            skips=skips,
            callbacks=callbacks,
        )
        state = RunState(
            discovery,
            Attributes(discovery, device),
            updater.transaction,
            optimizers.named,
            optimizers.schedulers,
            updater,
            statistics.hooked_modules(modules, hparams),
            self.users,
        )
        self.context = RunContext(
            brain_ref=brain_ref,
            options=options,
            modules=modules,
            layout=layout,
            mesh=layout.mesh,
            counters=loop.counters,
            loop=loop,
            state=state,
            optimizers=optimizers,
            guards=updater.guards,
            damage=DamageLog(updater.guards.divergence),
            driver=HandDriver(updater) if is_hand_written(brain) else Driver(updater),
            callbacks=callbacks,
            spans=spans,
            target_tokens=TargetTokens(modules),
            folder=folder,
            event=writer.event,
        )
        self.modes = Modes(modules, optimizers, spans)

    def _build_resume_and_recovery(self, parts: SimpleNamespace) -> None:
        context = self.context
        users = self.users
        updater = self.context.driver.updater
        settings = Settings(context.state.learnt, context.modules)
        mutable_options = MutableOptions(context.options, context.modules)
        identity = Identity(context.modules, context.options, context.state.callbacks)
        self.fits = Fits()
        self.resume = ResumeState(context)
        self.meters = Meters(parts.monitors, context, self.writer)
        reference = Reference(context.modules, context.optimizers.named)
        prober = Prober(context)
        repair_check = RepairCheck(context.guards.divergence, reference, prober)
        rewinder = parts.recovery and parts.recovery.build_rewinder(context, settings, self.requests, repair_check)
        trials = Trials(context, reference, prober, rewinder and rewinder.can_reach)
        salvage = DefaultSalvage() if parts.salvage in (None, True) else parts.salvage
        examples = salvage.build_log(context) if salvage else None

        # These are the keys of brain.ckpt.
        stored: dict[str, Stateful | None] = {
            "updater": updater,
            "skips": updater.skips,
            "health": context.damage,
            "switches": mutable_options,
            "recovery": rewinder,
            "salvage": examples,
            "monitors": self.meters,
        }
        file = BrainFile(context, self.resume, settings, self.fits, identity, stored)
        self.saves = Saves(context, file, settings, self.fits, Adapter, reference, trials.needs_saving)
        self.loads = Loads(context, self.saves, file, self.resume, settings, self.fits, identity, built_in(users))
        self.start_hooks = StartHooks(context, self.resume, mutable_options, self.loads, users)
        self.resumption = Resumption(
            context,
            self.saves,
            self.loads,
            self.resume,
            self.start_hooks,
            mutable_options,
            self.fits,
            identity,
            built_in(users),
            functools.partial(is_stop_lifted, users),
        )
        self.registry = OptimizerRegistry(context, self.saves, self.loads)
        self.autosave = Autosave(context, self.saves, self.resume, self.fits, self.requests)
        self.alarms = AlarmResponse(context, trials, rewinder, self.saves, self.fits)
        self.recovery: list[Callback] = [each for each in (trials, rewinder, self.alarms) if each is not None]
        self.runner: Runner = (
            Runner(context, self.registry)
            if examples is None
            else salvage.build_runner(context, self.registry, examples)
        )

    def use_checkpointer(self, checkpointer: Any) -> None:
        """Checkpoint through this object from now on."""
        refuse_separate_runs("checkpoints_dir", getattr(checkpointer, "checkpoints_dir", None))
        self.checkpointer = checkpointer
        self.saves.use(checkpointer)

    def loader(self, data: Any, stage: Stage, arguments: Mapping[str, Any] | None) -> Any:
        """The loader for what ``fit``, ``evaluate`` or ``predict`` was given."""
        context = self.context
        if is_loader(data) or loaders.is_looped(data):
            loader = ready_loader(data, stage, arguments, context.mesh)
        else:
            position = {} if stage is Stage.TRAIN else {"ckpt_prefix": None}
            loader = context.brain.make_dataloader(data, stage=stage, **{**(arguments or {}), **position})
        check_loader(loader, stage, context.mesh)
        context.state.discovery.note_data([data, loader, *datasets_of(loader), *samplers_of(loader)])
        return loader

    def validation_loaders(self, valid_set: Any, arguments: Mapping[str, Any] | None) -> Loaders:
        """The loader for each of the sets that ``fit`` was given, by name."""
        by_name = {name: self.loader(data, Stage.VALID, arguments) for name, data in named_sets(valid_set).items()}
        self.context.loop.frame.fit.valid_names = [name for name in by_name if name is not None]
        return by_name

    def test_loaders(self, test_set: Any, name: str | None, arguments: Mapping[str, Any] | None) -> Loaders:
        """The loader for the one set that ``evaluate`` was given, by its name."""
        if has_names(test_set):
            raise TypeError("evaluate takes one test set. Call it for each, as in evaluate(data, name=name).")
        return {None if name is None else checked_name(name): self.loader(test_set, Stage.TEST, arguments)}

    # A fit

    @contextlib.contextmanager
    def fitting(self, train: Any, valid: Loaders, epochs: Iterable[Any], bar: bool | None) -> Iterator[Feed | None]:
        """Load any checkpoint, go to its place in the run, start the callbacks, and yield the training data.

        Yield ``None`` if the run had finished this fit, and begun a later one.
        """
        context = self.context
        callbacks = self.context.callbacks
        fit = self.context.loop.run
        note_choices_between_calls(context.modules)
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(withdrawal.on_error(CheckpointError))
            enter(self.autosave.standing_by())
            stack.callback(setattr, fit, "plan", fit.plan)
            fit.plan = Plan(epochs, length_of(train), context.options)
            enter(self.resumption.prepare(train, valid))
            self.start_fit()
            self.registry.warn_if_forgotten()
            self.loads.catch_up()
            self.resumption.start()
            enter(callbacks.fitting(self.users))  # What the user's callbacks set up counts as built by the command.
            if self.users:
                self.loads.catch_up_after_callbacks()
            feed = loaders.SeekingFeed(train, restored_elsewhere=self.saves.restores(train))
            enter(self.resumption.going_on(feed))
            if self.fits.is_passed_over:
                yield None
                return
            withdrawal.accept()
            ours = [context.driver.updater.skips, *self._watchers(bar)]
            ours += [*enter(self.meters.measuring()), *self._checks, *self.recovery, self.autosave]
            enter(context.driver.fitting())
            enter(HookSteps(context.driver).guarding())
            enter(self.recording(training=True))
            enter(callbacks.using([*ours, *self.users]))
            enter(callbacks.fitting(ours))
            check_validation_followers(context.optimizers.schedulers, validates=bool(valid))
            yield feed

    def start_fit(self) -> None:
        """Call ``on_fit_start``, and take on whatever it has built."""
        with self.loads.starting_fit(self.registry.adopt_optimizers), hearing_eval_calls():
            self.context.brain.on_fit_start()
        self.context.layout.meta_init.check()
        self.registry.adopt_optimizers()  # An override may have built more after super().on_fit_start().

    def after_turn(self, callback: Callback) -> Mapping[str, float]:
        """Let later callbacks see what a user's callback did in ``on_stage_end``. Return the metrics that it logged."""
        if callback not in self.users:
            return {}
        if hasattr(callback, "state_dict"):
            self.saves.outdate()
        self.context.loop.agree_on_stop()
        return self.flush_metrics(of_hook=False)

    def flush_metrics(self, *, of_hook: bool) -> Mapping[str, float]:
        """Write what a stage's last hook or a callback has logged, and return it."""
        validations = self.context.loop.frame.fit.validations
        as_saved = [dict(each) for each in validations[-1:]]
        logged = self.metrics.flush(of_hook=of_hook)
        if validations[-1:] != as_saved:  # A checkpoint from this hook lacks those values in its history.
            self.saves.outdate()
        return logged

    @contextlib.contextmanager
    def further_set(self, name: str | None, loader: Any) -> Iterator[None]:
        """Score a validation set other than the first in the block. Only what it logs lasts.

        So ``on_stage_end`` finds the first set's tallies, and training the random state that it would with one set.
        """
        context = self.context
        tallies = context.state.new_transaction(*Kind)
        context.loop.start_data(name, loader)
        with preserved_rng(context.mesh.device), contextlib.ExitStack() as stack:
            stack.callback(tallies.release)
            tallies.begin(wide=True)
            stack.callback(tallies.undo)
            stack.enter_context(self.metrics.further_set())
            yield

    # A test

    @contextlib.contextmanager
    def testing(self, bar: bool | None) -> Iterator[None]:
        """Enter the test stage, and leave any stage that is in progress as it was: a hook may have asked for it."""
        loop = self.context.loop
        with (
            self.loads.testing(),
            self.setting_aside() if loop.is_fitting else NOTHING,
            loop.interrupting(Stage.TEST),
            self.context.callbacks.testing([*self._watchers(bar), *self.users]),
        ):
            yield

    def start_test(self, use: str, max_key: str | None, min_key: str | None) -> None:
        """Call ``on_evaluate_start``, and say which weights are put to that ``use``."""
        with self.loads.starting_test(use):
            self.context.brain.on_evaluate_start(max_key=max_key, min_key=min_key)

    # Fits and tests

    @contextlib.contextmanager
    def setting_aside(self) -> Iterator[None]:
        """For a stage that interrupts another, whose modes, metric objects and step time it must not touch."""
        with self.modes.paused(), self.metrics.set_aside(self.context.brain):
            yield

    def recording(self, *, training: bool) -> contextlib.AbstractContextManager[None]:
        """Write the metrics inside the block."""
        return self.writer.recording(getattr(self.checkpointer, "checkpoints_dir", None), training=training)

    def _watchers(self, bar: bool | None) -> list[Callback]:
        return [*self.metrics.callbacks(), Bars(self.context.loop, bar, self.metrics.describe), self.runner]


def _clip_level(brain: BrainRef, options: RunOptions) -> float:
    """The gradient norm that clipping limits updates to. An overridden ``clip_gradients`` is trusted, and gives 0."""
    has_own_clipping = brain() is not None and is_users(brain(), "clip_gradients")
    return 0.0 if has_own_clipping else options.max_grad_norm or math.inf
