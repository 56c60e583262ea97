"""The Brain: the hooks that a task overrides, and the loops that call them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core.callback import Batches, Callback, Callbacks
from brain_core.callbacks.autosave import Autosave
from brain_core.callbacks.early_stopping import is_stop_lifted
from brain_core.callbacks.keep_best import KeepBest
from brain_core.callbacks.modes import Modes
from brain_core.data.batches import to_device
from brain_core.data.feed import Feed, length_of
from brain_core.data.gaps import Gap, sparing_statistics
from brain_core.data.making import check_loader, is_loader, make_loader, ready_loader
from brain_core.data.selection import select_examples
from brain_core.data.targets import TargetTokens
from brain_core.distributed.group import ddp_init_group, launched, refuse_separate_runs, select_device, working_alone
from brain_core.distributed.layout import Layout
from brain_core.guards.health import Health
from brain_core.guards.panel import GuardPanel
from brain_core.inner_fits import InnerFits
from brain_core.interception import is_users
from brain_core.interop import loaders, statistics
from brain_core.interop.checkpoints import Adapter
from brain_core.interop.options import explicit_run_opts, precision_flags
from brain_core.interop.subclasses import SpeechBrainNames, warn_of_uncalled_overrides
from brain_core.logs import announce, logger
from brain_core.options import OPTION_FIELDS, RunOptions
from brain_core.parts import read_parts
from brain_core.prediction import Predictions
from brain_core.recovery.outcome import LastWords
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.replay import replaying
from brain_core.recovery.response import ALARMS, AlarmResponse
from brain_core.recovery.runner import Passes, Runner, Score
from brain_core.recovery.salvage.salvager import Salvage
from brain_core.rng import settle_rng
from brain_core.spans import NOTHING, Spans, all_of
from brain_core.stage import Stage
from brain_core.state.attributes import HookAttributes
from brain_core.state.bookmark import Bookmark
from brain_core.state.brain_file import BrainFile
from brain_core.state.eval_mode import hearing_eval_calls, note_arrival, note_choices_between_calls, note_pause
from brain_core.state.holdings import Holdings, named_modules
from brain_core.state.loads import Loads
from brain_core.state.plan import Plan
from brain_core.state.progress import Progress
from brain_core.state.resumption import Resumption
from brain_core.state.run import RunState
from brain_core.state.saves import Saves
from brain_core.telemetry.bars import Bars
from brain_core.telemetry.metrics import Metrics
from brain_core.telemetry.monitors.monitor import Probes
from brain_core.telemetry.outlets import Outlets, run_folder
from brain_core.update.buffers import BufferKeeper
from brain_core.update.driver import Driver
from brain_core.update.gradients import scale_gradients
from brain_core.update.hand_written import HandDriver, is_hand_written
from brain_core.update.optimizers import Optimizers, choose_optimizers
from brain_core.update.precision import LossScaling, autocast_context, build_scaler
from brain_core.update.reading import Gauge
from brain_core.update.schedules import check_validation_followers, step_on_validation, with_total_steps
from brain_core.update.skips import SkipLog
from brain_core.update.updater import Overrun, Updater
from brain_core.update.weighting import Weighting
from brain_core.update.window import Window, as_number, checked_amount
from brain_core.views import View


def _shown() -> Any:
    """As with ``dataclasses.field``, the annotation beside it gives the type."""
    return View(options="_Brain__options", counters="_Brain__counters")


class Brain(SpeechBrainNames):
    """Trains and evaluates modules, and lets no bad step leave a trace in them.

    Implement :meth:`compute_forward` and :meth:`compute_objectives`; every other method has a default.

    Args:
        modules: The modules by name. They become ``self.modules``, on the device.
        opt_class: Builds the optimizer from the parameters. It may be anything that your ``init_optimizers`` reads.
        hparams: Anything that the hooks need, as ``self.hparams``. Run options and the keys ``scaler_factory``,
            ``scheduler_factory``, ``guards``, ``recovery``, ``salvage``, ``callbacks``, ``loggers``, ``monitors`` and
            ``parallel`` are read from it.
        run_opts: Run options, which win over those in ``hparams``.
        checkpointer: Saves the run, and resumes it.

    Example:
        >>> class Regressor(Brain):
        ...     def compute_forward(self, batch, stage):
        ...         return self.modules.model(batch[0])
        ...
        ...     def compute_objectives(self, predictions, batch, stage):
        ...         return nn.functional.mse_loss(predictions, batch[1])
        >>> brain = Regressor({"model": nn.Linear(3, 1)}, torch.optim.Adam)
        >>> examples = [(torch.randn(3), torch.randn(1)) for _ in range(8)]
        >>> brain.fit(range(2), examples, progressbar=False, train_loader_kwargs={"batch_size": 4})
        >>> brain.optimizer_step
        4
    """

    device: str = _shown()
    precision: str = _shown()
    eval_precision: str = _shown()
    max_grad_norm: float | None = _shown()
    grad_accumulation_factor: int = _shown()
    nonfinite_patience: int = _shown()
    output_folder: str | None = _shown()
    log_interval: int = _shown()
    optimizer_step_limit: int | None = _shown()
    ckpt_interval_steps: int | None = _shown()
    ckpt_interval_minutes: float | None = _shown()
    test_only: bool = _shown()
    debug: bool = _shown()
    debug_batches: int = _shown()
    debug_epochs: int = _shown()
    noprogressbar: bool = _shown()
    compile: bool = _shown()
    distributed_backend: str | None = _shown()
    find_unused_parameters: bool = _shown()
    valid_interval_steps: int | None = _shown()
    remove_vector_weight_decay: bool = _shown()
    debug_persistently: bool = _shown()

    step: int = _shown()  #: Batches in this stage, the current one included.
    global_step: int = _shown()  #: Accumulation windows, the current one included. It is the axis of all logs.
    optimizer_step: int = _shown()  #: Windows with an applied update.
    skipped_steps: int = _shown()  #: Updates that were refused.

    def __init__(
        self,
        modules: Mapping[str, nn.Module] | nn.ModuleDict | None = None,
        opt_class: Any = None,
        hparams: Mapping[str, Any] | None = None,
        run_opts: Mapping[str, Any] | None = None,
        checkpointer: Any = None,
    ) -> None:
        if shadowed := [name for name in OPTION_FIELDS if is_users(self, name)]:
            raise TypeError(f"{type(self).__name__} redefines the run option {shadowed[0]}: set it in run_opts.")
        warn_of_uncalled_overrides(type(self))
        settings = vars(hparams) if hasattr(hparams, "__dict__") and not isinstance(hparams, Mapping) else hparams

        self.hparams: Any = types.SimpleNamespace()
        vars(self.hparams).update(settings or {})
        vars(self).update(precision_flags(run_opts, vars(self.hparams)))
        self.__assemble(nn.ModuleDict(named_modules(modules)), vars(self.hparams), run_opts)
        refuse_separate_runs("checkpoints_dir", getattr(checkpointer, "checkpoints_dir", None))
        self.__saves.use(checkpointer)
        self.opt_class = opt_class
        self.optimizers_dict: dict[str, Optimizer] | None = None
        self.training_ctx = autocast_context(self.__mesh.device, self.precision)
        self.evaluation_ctx = autocast_context(self.__mesh.device, self.eval_precision)
        self.should_step = True
        self.distributed_launch = launched()
        self.train_sampler: Any = None
        self._sole_optimizer: Any = None  # If optimizers_dict leaves it out, checkpoints know it by this name.
        self.__holdings.watch_modules()
        note_arrival(self.modules)

    # The task

    def compute_forward(self, batch: Any, stage: Stage) -> Any:
        """Run the modules on a batch, which is on the device already, and return their predictions."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_forward(batch, stage).")

    def compute_objectives(self, predictions: Any, batch: Any, stage: Stage) -> Tensor:
        """Return the loss: a scalar, and a mean over whatever :meth:`batch_weight` counts."""
        raise NotImplementedError(
            f"{type(self).__name__} must implement compute_objectives(predictions, batch, stage)."
        )

    # Hooks

    def on_fit_start(self) -> None:
        """Compile and distribute the modules, build the optimizers, and resume from the latest checkpoint."""
        self._compile()
        self._wrap_distributed()
        self.init_optimizers()
        self.__holdings.resume()
        self.__layout.blanks.check()
        self.__holdings.watch_modules()
        self.__driver.stand_by()

    def on_evaluate_start(self, max_key: str | None = None, min_key: str | None = None) -> None:
        """Load the best checkpoint by the key, or else the run's latest weights. Inside ``fit``, load nothing."""
        self._compile()
        self._wrap_distributed()
        self.__holdings.choose_for_test(max_key, min_key)

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
        """Called before each stage, and again when a run resumes inside it."""

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        """Called after each stage with its mean loss, which is the same on every rank."""

    def on_fit_batch_start(self, batch: Any, should_step: bool) -> None:
        """Called before each training batch. ``should_step`` says whether it ends its window."""

    def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Tensor, should_step: bool) -> None:
        """Called after each training batch. ``should_step`` says whether an update was applied."""

    def init_weights(self) -> None:
        """Initialise or load what was built on the meta device, once it is sharded. Without any, it is not called."""
        self.__layout.blanks.reset()

    def init_optimizers(self) -> None:
        """Build ``self.optimizer`` from ``opt_class``. Override it to fill ``self.optimizers_dict`` instead."""
        self.__holdings.build_optimizer()

    def freeze_optimizers(self, optimizers: dict[str, Optimizer]) -> dict[str, Optimizer]:
        """Return the optimizers that should step now. The gradients of the others are dropped."""
        return optimizers

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every optimizer's gradients. Each update does so by itself."""
        for optimizer in self.__holdings.listed().values():
            optimizer.zero_grad(set_to_none=set_to_none)

    def make_dataloader(
        self, dataset: Any, stage: Stage, ckpt_prefix: str | None = "dataloader-", **loader_kwargs: Any
    ) -> Any:
        """Build a loader that resumes exactly and is split over ranks, from ``DataLoader``'s arguments.

        ``ckpt_prefix`` is accepted for SpeechBrain's sake: the training position is always checkpointed.
        """
        ddp_training = stage == Stage.TRAIN and self.__mesh.data_ranks > 1
        arguments = loaders.loader_arguments(dataset, loader_kwargs, self.hparams, ddp_training=ddp_training)
        loader = make_loader(dataset, stage, arguments, self.__mesh)
        if stage == Stage.TRAIN:
            self.train_sampler = loader_kwargs.get("batch_sampler", getattr(loader, "sampler", None))
        return loader

    def transfer_batch_to_device(self, batch: Any) -> Any:
        """Move tensors, and anything else with ``.to``, inside any nesting of containers and dataclasses."""
        with self.__spans.span("transfer"):
            return to_device(batch, self.__mesh.device)

    def batch_weight(self, batch: Any) -> float:
        """How much the batch counts in means and accumulation: by default, its number of examples.

        A batch in Hugging Face's form counts by the target tokens in its ``labels``. For any other loss that is a mean
        over tokens, return their number. It is called before the transfer.
        """
        tokens = self.__target_tokens.count(batch)
        return self.__progress.current.count(batch) if tokens is None else tokens

    def select_examples(self, batch: Any, indices: list[int]) -> Any:
        """Return a batch of the examples at these places, which may repeat. ``Salvage`` calls it before the transfer.

        It cuts tensors and arrays along their first dimension, in nested containers, a ``PaddedBatch`` or a
        tokenizer's batch.
        """
        return select_examples(batch, indices, self.__progress.current.count(batch))

    def clip_gradients(self, parameters: list[Tensor], total_norm: float) -> None:
        """Clip one optimizer's unscaled gradients, whose norm is given, just before it steps."""
        limit = self.__options.max_grad_norm
        with self.__spans.span("clip"):
            if limit is not None and total_norm > limit:
                scale_gradients(parameters, limit / (total_norm + 1e-6))

    def fit_batch(self, batch: Any) -> Tensor:
        """Train on one batch, and return its loss."""
        if self.__driver.window is None:  # The caller has a loop of its own.
            self.__driver.open_alone()
            batch, self.should_step = self.transfer_batch_to_device(batch), True
        should_step = self.should_step
        self.on_fit_batch_start(batch, should_step)
        with self.no_sync(not should_step):
            with self.training_ctx:
                outputs = self.compute_forward(batch, Stage.TRAIN)
                loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
            self.backward(loss)
        if should_step:
            counters = self.__counters
            skipped = counters.skipped_steps  # An override written for SpeechBrain returns None.
            should_step = self.optimizers_step() is not False and counters.skipped_steps == skipped
        self.on_fit_batch_end(batch, outputs, loss, should_step)
        return loss.detach()

    def evaluate_batch(self, batch: Any, stage: Stage) -> Tensor:
        """Return the loss of one validation or test batch."""
        with torch.no_grad(), self.evaluation_ctx:
            return self.compute_objectives(self.compute_forward(batch, stage), batch, stage)

    def predict_batch(self, batch: Any) -> Any:
        """Return the predictions for one batch, which needs no labels."""
        with self.evaluation_ctx:
            return self.compute_forward(batch, Stage.TEST)

    # Building blocks for hooks and for a hand-written fit_batch

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, weighted and scaled. The next :meth:`optimizers_step` checks the loss."""
        with self.__spans.span("backward"):
            if getattr(loss, "requires_grad", True) or self.__holdings.listed():
                self.__driver.backward(loss)
            else:
                self.__driver.note(loss)

    def optimizers_step(self, names: str | Iterable[str] | None = None) -> bool:
        """Make one guarded update with the named optimizers, or all, and return whether it was applied.

        Their gradients are cleared either way. Each set of names has its own patience.
        """
        if not (known := self.__holdings.adopt_listed()) and names is None:
            return self.__holdings.step_without_optimizer(self.__driver)
        # The hook gets a copy, since it may well delete from it.
        unfrozen = self.freeze_optimizers(dict(known))
        return self.__driver.step(choose_optimizers(known, unfrozen, names), partial=names is not None)

    def no_sync(self, use: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Keep DDP from averaging the gradients of forward and backward passes inside the block."""
        return self.__layout.no_sync(use)

    def check_loss_isfinite(self, loss: Tensor) -> None:
        """Have the next update skipped, at the cost of patience, if this value is not finite."""
        self.__driver.check(loss)

    def log(self, name: str, value: Any, weight: float | Tensor | None = None) -> None:
        """Add a number, a scalar tensor or a metric of torchmetrics to the metrics, as ``<stage>/<name>``.

        Values under one name are averaged, over ranks too. In validation and test each counts by its batch's weight,
        unless it is given one.
        """
        self.__metrics.log(name, value, weight)

    def stop_training(self, reason: str) -> None:
        """End the fit after this window, with a last validation. One rank may ask for all. A resume stays stopped."""
        if self.__progress.current.stage is Stage.VALID and self.__alarms.is_searching:
            logger.info("The run goes on, since the search for a learning rate makes the loss rise on purpose.")
            return
        self.__progress.ask_to_stop(str(reason).rstrip("."))

    # The loop

    def fit(
        self,
        epoch_counter: Iterable[Any],
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: Mapping[str, Any] | None = None,
        valid_loader_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Train for each epoch that ``epoch_counter`` yields, and validate after each and by ``valid_interval_steps``.

        A ``DataLoader`` is used as given; anything else goes through :meth:`make_dataloader`. A hook may call it
        too: the steps of that fit count, and its epochs and means are kept apart from the run's.

        Raises:
            TrainingDiverged: A guard raised the alarm, and the run could not recover.
            SystemExit: A signal asked the run to stop, and it has saved a checkpoint.
        """
        if self.test_only:
            logger.info("test_only is set, so training is skipped.")
            return
        if not isinstance(epoch_counter, Iterable):
            raise TypeError(f"epoch_counter must be an iterable such as range(10), but is {epoch_counter!r}.")
        if self.__inner_fits.passes_over(self.__driver):
            return
        with self.__inner_fits.entered() as is_inner, contextlib.ExitStack() as stack:
            if not is_inner:
                self.__alarms.before_fit(self.__start_fit)
            train = self.__loader(train_set, Stage.TRAIN, train_loader_kwargs)
            valid = None if valid_set is None else self.__loader(valid_set, Stage.VALID, valid_loader_kwargs)
            fitting = self.__fitting_inside if is_inner else self.__fitting
            feed = stack.enter_context(fitting(train, valid, epoch_counter, progressbar))
            if feed is None:  # The run had finished this fit, and begun a later one.
                return
            for epoch in self.__progress.epochs(epoch_counter, validates=valid is not None):
                if self.__progress.position.remaining == "train":  # Else it resumes at its validation.
                    self.__train(feed, valid, epoch)
                if valid is not None and self.__progress.position.remaining == "valid":
                    self.__evaluate(valid, Stage.VALID, epoch)

    def evaluate(
        self,
        test_set: Any,
        max_key: str | None = None,
        min_key: str | None = None,
        progressbar: bool | None = None,
        test_loader_kwargs: Mapping[str, Any] | None = None,
    ) -> float:
        """Return the mean test loss. With a checkpointer, the keys choose the checkpoint to test."""
        fits = self.__state.fits
        if (loss := fits.recorded_score()) is not None:
            announce(f"The weights of fit {fits.number + 1} are no longer kept. Their test loss was {loss:.4g}.")
            return loss
        with self.__testing(progressbar):
            loader = self.__loader(test_set, Stage.TEST, test_loader_kwargs)
            with self.__loads.starting_test("Testing"):
                self.on_evaluate_start(max_key=max_key, min_key=min_key)
            with self.__outlets.recording(training=False):
                loss = self.__evaluate(loader, Stage.TEST, None)
        fits.note_score(loss)
        return loss

    def predict(
        self,
        data: Any,
        loader_kwargs: Mapping[str, Any] | None = None,
        max_key: str | None = None,
        min_key: str | None = None,
        progressbar: bool | None = None,
    ) -> Iterator[Any]:
        """Yield what :meth:`predict_batch` gives for each batch, on the CPU and in the data's order.

        After a sampler that reorders the examples, each comes as a batch of its own.
        The checkpoint is chosen as in :meth:`evaluate`. Ranks share the work of a data set, and each yields it all.
        """
        return self.__predictions.stream(self.__predicting(data, loader_kwargs, max_key, min_key, progressbar))

    def __train(self, feed: Feed, valid: Any, epoch: Any) -> None:
        progress = self.__progress
        self.__start_stage(Stage.TRAIN, epoch, feed.loader)
        self.zero_grad()
        with (
            self.__modes.training(),
            self.__bookmark.training_batches(feed) as data,
            self.__callbacks.around_batches(Stage.TRAIN, data) as batches,
            self.__driver.epoch(),
        ):
            while True:
                if progress.is_validation_due:
                    if valid is feed.loader and getattr(valid, "persistent_workers", False):
                        raise ValueError("Validating inside an epoch would restart this loader. Give fit two loaders.")
                    with self.__modes.paused(), self.__bookmark.interlude(Stage.VALID), self.__metrics.set_aside():
                        self.__evaluate(valid, Stage.VALID, epoch)
                if progress.has_ended or not self.__step(batches):
                    break
        self.zero_grad(set_to_none=True)
        self.__end_stage(Stage.TRAIN, epoch)

    def __step(self, batches: Batches) -> bool:
        """Train on one window, and give the callbacks their turn. Return whether there was a batch left."""
        window = None
        try:
            for batch in batches:  # A stream's end is known only once it has come, and leaves a short window.
                window = self.__driver.add(batch, *self.__weigh(batch), self.__options.grad_accumulation_factor)
                is_last = self.__progress.count_batch()
                ends_window = self.should_step = is_last or len(window.batches) >= window.size
                self.__runner.train(window)  # It calls __fit_batch: once, unless it has something to salvage.
                if ends_window:
                    break
            if window is not None:
                if not window.updates:
                    self.__runner.finish(window)
                self.__driver.close(window)
                self.__callbacks.on_step_end(window.result(self.__mesh.ranks))
        except ALARMS as alarm:
            if window is not None and not window.has_ended:
                self.__callbacks.on_step_end(window.result(self.__mesh.ranks, alarmed=True))
            self.__alarms.answer(alarm, window)
        except Overrun:
            self.__bookmark.step_back(self.__driver.give_up())
            self.__metrics.logged.clear()
            self.__progress.agree_on_stop()
        return window is not None

    def __evaluate(self, loader: Any, stage: Stage, epoch: Any) -> float:
        with self.__spans.span("evaluation"):
            note_pause(self.modules)
            self.__start_stage(stage, epoch, loader)
            self.modules.eval()
            with (
                torch.no_grad(),
                self.__bookmark.evaluation_batches(loader) as data,
                self.__layout.evaluating(),
                self.__callbacks.around_batches(stage, data) as batches,
            ):
                for batch in batches:
                    self.__progress.count_batch()
                    for loss, weight in self.__runner.evaluate(batch, loader):
                        self.__metrics.note_evaluation(loss, weight)
            return self.__end_stage(stage, epoch)

    def __fit_batch(self, batch: Any) -> Tensor | float:
        if type(batch) is Gap:
            return self.__pass_over(batch.stand_in, self.fit_batch)
        settle_rng(self.__mesh.device)
        moved = self.transfer_batch_to_device(batch)
        with self.__spans.span("batch"):
            loss: Tensor | None = self.fit_batch(moved)
        if loss is None and self.__driver.pass_over():
            return self.__pass_over(self.__driver.stand_in(), self.fit_batch)
        return self.__driver.keep(loss)

    def __evaluate_batch(self, batch: Any) -> Score:
        weight = self.__metrics.weight = self.__weigh(batch)[0]
        stage = self.__progress.current.stage
        if type(batch) is Gap:
            return self.__pass_over(batch.stand_in, lambda moved: self.evaluate_batch(moved, stage)), 0.0
        return as_number(self.evaluate_batch(self.transfer_batch_to_device(batch), stage), "The loss"), weight

    def __start_stage(self, stage: Stage, epoch: Any, loader: Any) -> None:
        self.__bookmark.start_stage(stage, epoch, loader)
        has_hooks = (self.__users_callbacks or is_users(self, "on_stage_start")) and self.__bookmark.is_in_turn
        with self.__alarms.answering():
            if stage is not Stage.TRAIN:  # What they swap in must stay in, on a resume too.
                self.__callbacks.on_stage_start(stage, epoch)
            with (
                self.__state.repeatable() if has_hooks else NOTHING,
                hearing_eval_calls() if stage is Stage.TRAIN else NOTHING,
            ):
                if stage is Stage.TRAIN:
                    self.__callbacks.on_stage_start(stage, epoch)
                self.on_stage_start(stage, epoch)
                self.__holdings.adopt_replacements()

    def __end_stage(self, stage: Stage, epoch: Any) -> float:
        self.__progress.agree_on_stop()
        self.__bookmark.finish_stage()
        loss = self.__metrics.stage_loss()
        with self.__alarms.answering(), torch.set_grad_enabled(stage is Stage.TRAIN):
            if stage is Stage.VALID and not (self.__bookmark.is_cut_short or self.__progress.is_nested):
                step_on_validation(self.__state.optimizers.schedulers, loss)
            with hearing_eval_calls():
                self.on_stage_end(stage, loss, epoch)
        self.__holdings.adopt_replacements()
        self.__bookmark.leave_stage()
        self.__progress.agree_on_stop()
        with self.__alarms.answering(), hearing_eval_calls():
            self.__callbacks.on_stage_end(stage, self.__metrics.sum_up(loss), epoch, self.__after_turn)
        return loss

    # State

    @property
    def modules(self) -> Any:
        """The modules by name, as a ``ModuleDict``."""
        return self.__layout.modules

    @modules.setter
    def modules(self, modules: Mapping[str, nn.Module] | nn.ModuleDict) -> None:
        self.__holdings.assign_modules(modules)

    @property
    def optimizer(self) -> Any:
        """The optimizer that ``opt_class`` has built, or one put in its place."""
        return self._sole_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and self.optimizers_dict and "opt_class" in self.optimizers_dict:
            self.optimizers_dict["opt_class"] = optimizer
        self._sole_optimizer = optimizer
        self.__holdings.adopt_replacements()

    @optimizer.deleter
    def optimizer(self) -> None:
        del self._sole_optimizer

    @property
    def checkpointer(self) -> Any:
        """The checkpointer, if there is one."""
        return self.__saves.checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: Any) -> None:
        self.__saves.use(checkpointer)

    @property
    def scaler(self) -> GradScaler:
        """The GradScaler, which is enabled in fp16. Tune it through ``scaler_factory``."""
        return self.__driver.scaling.scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler) -> None:
        self.__driver.scaling.scaler = scaler

    @property
    def avg_train_loss(self) -> float:
        """The weighted mean of this epoch's training losses so far, without those of skipped updates."""
        return self.__metrics.running_loss(Stage.TRAIN) or 0.0

    @avg_train_loss.setter
    def avg_train_loss(self, loss: float) -> None:
        self.__metrics.set_training_loss(loss)

    @property
    def nonfinite_count(self) -> int:
        """Non-finite updates in a row. One more than ``nonfinite_patience`` is an alarm."""
        return self.__state.updater.guards.finite.streak

    @nonfinite_count.setter
    def nonfinite_count(self, count: int) -> None:
        self.__state.updater.guards.finite.streak = count

    # The parts, and the order of their turns. Two underscores keep these names apart from a subclass's own.

    def __assemble(self, modules: nn.ModuleDict, hparams: Mapping[str, Any], run_opts: Any) -> None:
        options = RunOptions.resolve(explicit_run_opts(run_opts, hparams), hparams)
        parts = read_parts(hparams)
        ddp_init_group(vars(options))
        device = select_device(options.device)
        options = self.__options = dataclasses.replace(options, device=str(device))
        layout = self.__layout = Layout(modules, device, parts.parallel)
        statistics.place_statistics(modules, device)
        mesh = self.__mesh = layout.mesh
        progress = self.__progress = Progress(options, mesh, self.__doubt_weights)
        counters = self.__counters = progress.counters
        spans = self.__spans = Spans()
        self.__callbacks = Callbacks(self, spans)
        users = self.__users_callbacks = sorted(parts.callbacks, key=lambda each: isinstance(each, KeepBest))
        self.__doubts_weights = not is_users(self, "batch_weight")
        self.__target_tokens = TargetTokens(modules)
        self.__monitors = parts.monitors

        folder, loggers = (None, []) if replaying() else (run_folder(options), parts.loggers)
        outlets = self.__outlets = Outlets(folder, loggers, hparams, counters, device, lambda: self.checkpointer)
        optimizers = Optimizers(with_total_steps(parts.scheduler_factory, progress.total_steps), spans)
        self.__modes = Modes(modules, optimizers, spans)
        metrics = self.__metrics = Metrics(options, progress, mesh, optimizers, outlets, spans, wanted=bool(users))
        skips = SkipLog(outlets.event)
        updater = Updater(
            task=self,
            layout=layout,
            counters=counters,
            optimizers=optimizers,
            scaling=LossScaling(build_scaler(parts.scaler_factory, device, options.precision), device),
            weighting=Weighting(mesh),
            buffers=BufferKeeper(),
            gauge=Gauge(layout, spans, self.__votes, metrics),
            guards=GuardPanel(parts.guards, lambda: options.nonfinite_patience),
            health=Health(self.__clip_level, skips.warn),
            skips=skips,
            callbacks=self.__callbacks,
            review=lambda window, record: self.__runner.review(window, record),
        )
        driver = self.__driver = HandDriver(updater) if is_hand_written(self) else Driver(updater)

        bookmark = self.__bookmark = Bookmark(progress, layout, optimizers, metrics, HookAttributes(vars(self)), spans)
        state = self.__state = RunState(updater, bookmark, options, statistics.hooked_modules(modules, hparams), users)
        file = BrainFile(state, driver)
        saves = Saves(state, file, options, spans, Adapter)
        self.__saves: Saves = saves
        loads = self.__loads = Loads(saves, state, file, options, self.__note_load)
        self.__resumption = Resumption(self, state, saves, loads, users, functools.partial(is_stop_lifted, users))
        self.__holdings: Holdings = Holdings(self, state, driver, saves, loads, options, statistics.normalizers_in)
        self.__autosave: Autosave = Autosave(self.__saves, state, driver, options, outlets.event)
        rewinder = parts.recovery and parts.recovery._rewinder(state, folder, spans, self.__autosave.requests)
        scene = Scene(self, state, driver, self.__driven_by)
        self.__alarms = AlarmResponse(scene, rewinder, self.__saves, folder, options, spans, outlets.event)
        passes = Passes(self.__weigh, self.__fit_batch, self.__evaluate_batch, self.__make_owed_update, metrics.logged)
        salvage = Salvage() if parts.salvage is True else parts.salvage
        salvager = salvage and salvage._runner(passes, scene, folder, spans, outlets.event)
        self.__plain_runner = Runner(passes)
        self.__runner: Runner = salvager or self.__plain_runner
        self.__predictions = Predictions(self, progress, layout, self.__callbacks, self.__runner, metrics.ignoring_logs)
        state.include("recovery", self.__alarms)
        state.include("salvage", self.__runner)
        self.__answering = [each for each in (rewinder, self.__alarms) if each is not None]
        self.__inner_fits = InnerFits(
            scene, options, self.__saves, self.__autosave, self.__modes, outlets, spans, users, self.__answering
        )

    @contextlib.contextmanager
    def __fitting(self, loader: Any, valid: Any, epochs: Iterable[Any], bar: bool | None) -> Iterator[Feed | None]:
        """Load any checkpoint, go to its place in the run, and start the callbacks unless the fit is passed over."""
        self.__predictions.end()
        note_choices_between_calls(self.modules)
        with contextlib.ExitStack() as stack:
            enter, progress, callbacks = stack.enter_context, self.__progress, self.__callbacks
            enter(self.__autosave.standing_by())
            stack.callback(setattr, progress, "plan", progress.plan)
            progress.plan = Plan(epochs, length_of(loader), self.__options)
            enter(self.__resumption.prepare(loader, valid))
            self.__start_fit()
            self.__holdings.warn_if_forgotten()
            self.__loads.catch_up()
            self.__resumption.start()
            enter(callbacks.fitting(self.__users_callbacks))  # What they set up is part of what the command builds.
            feed = loaders.SeekingFeed(loader, restored_elsewhere=self.__saves.restores(loader))
            enter(self.__resumption.going_on(feed))
            if self.__state.fits.is_passed_over:
                yield None
                return
            meters = [each._meter(Probes(self.__driver, self.__spans, self.__outlets)) for each in self.__monitors]
            last_words = LastWords(self.__state.health, self.__saves, self.__outlets.event)
            # Snapshots and checkpoints come last, so that they hold what the others have made of the step.
            turns = [last_words, self.__state.updater.skips, *self.__watchers(bar, meters)]
            turns += [*self.__answering, self.__autosave]
            enter(self.__driver.fitting())
            enter(self.__outlets.recording(training=True))
            enter(callbacks.using(turns))
            enter(callbacks.fitting([each for each in turns if each not in self.__users_callbacks]))
            check_validation_followers(self.__state.optimizers.schedulers, validates=valid is not None)
            yield feed

    @contextlib.contextmanager
    def __fitting_inside(self, loader: Any, valid: Any, epochs: Iterable[Any], bar: bool | None) -> Iterator[Feed]:
        outer = self.__metrics, self.__runner
        with self.__inner_fits.fitting(loader, epochs, bar, self.__metrics, self.__start_fit) as (feed, metrics):
            self.__metrics, self.__runner = metrics, self.__plain_runner  # Salvage lists examples of the outer data.
            try:
                yield feed
            finally:
                self.__metrics, self.__runner = outer

    @contextlib.contextmanager
    def __testing(self, bar: bool | None) -> Iterator[None]:
        """Enter the test stage, and leave any stage that is in progress as it was: a hook may have asked for it."""
        self.__predictions.end()
        inside_fit = self.__bookmark.feed is not None
        with (
            self.__loads.testing(),
            all_of([self.__modes.paused(), self.__metrics.set_aside()] if inside_fit else []),
            self.__progress.interlude(Stage.TEST, inside_fit=inside_fit),
            self.__callbacks.testing(self.__watchers(bar, [])),
        ):
            yield

    @contextlib.contextmanager
    def __predicting(
        self, data: Any, arguments: Mapping[str, Any] | None, max_key: str | None, min_key: str | None, bar: bool | None
    ) -> Iterator[Any]:
        with self.__testing(bar):
            with working_alone():  # Its batches are dealt out whole, so that their order is kept.
                loader = self.__loader(data, Stage.TEST, arguments)
            with self.__loads.starting_test("Predicting with"):
                self.on_evaluate_start(max_key=max_key, min_key=min_key)
            note_pause(self.modules)
            yield loader

    @contextlib.contextmanager
    def __driven_by(self, driver: Driver) -> Iterator[None]:
        real, self.__driver = self.__driver, driver
        try:
            with self.__metrics.ignoring_logs():
                yield
        finally:
            self.__driver = real

    def __watchers(self, bar: bool | None, meters: list[Callback]) -> list[Callback]:
        bars = Bars(self.__progress, bar, self.__metrics.describe)
        users = [*self.__users_callbacks, *self.__metrics.row_writers()]
        return [self.__metrics, *users, *meters, bars, self.__runner]

    def __after_turn(self, callback: Callback) -> Mapping[str, float]:
        """What a user's callback has done at a stage's end is known to those after it."""
        if callback not in self.__users_callbacks:
            return {}
        if hasattr(callback, "state_dict"):
            self.__saves.outdate()
        self.__progress.agree_on_stop()
        return self.__metrics.flush()

    def __votes(self) -> tuple[int, bool, int, bool]:
        wish = self.__progress.wish
        return *self.__autosave.requests(), wish[0] if wish else 0, self.__metrics.has_logged

    # Details

    def _compile(self) -> None:  # SpeechBrain's recipes call this and the next.
        if self.compile:
            self.__layout.compile()

    def _wrap_distributed(self) -> None:
        self.__layout.spread(self.find_unused_parameters, self.init_weights)

    def __start_fit(self) -> None:
        with self.__loads.starting_fit(self.__holdings.adopt_optimizers), hearing_eval_calls():
            self.on_fit_start()
        self.__layout.blanks.check()
        self.__holdings.adopt_optimizers()  # The hook may have built some after the default's turn.
        self.__holdings.watch_modules()

    def __note_load(self) -> None:
        for callback in self.__users_callbacks:
            callback._on_load(self)

    def __clip_level(self) -> float:
        """Clipping of the user's own is taken to be enough."""
        return 0.0 if is_users(self, "clip_gradients") else self.max_grad_norm or math.inf

    def __make_owed_update(self, window: Window) -> None:
        """Apply what a short window, or a ``fit_batch`` that returned early, has accumulated."""
        if not (owed := self.__driver.owed(window)):
            return
        names = [name for name in self.__holdings.listed() if name in owed]
        if names == list(self.__holdings.listed()):
            self.optimizers_step()  # An override written for SpeechBrain takes no names.
        else:
            Brain.optimizers_step(self, names)

    def __weigh(self, batch: Any) -> tuple[float, float]:
        """The batch's weight, and its number of examples."""
        if type(batch) is Gap:
            return 0.0, 0.0
        weight = checked_amount(self.batch_weight(batch), "batch_weight")
        if type(self).batch_weight is Brain.batch_weight and not self.__target_tokens.has_counted:
            return weight, weight
        return weight, self.__progress.current.count(batch)

    def __doubt_weights(self, doubt: str) -> None:
        if self.__doubts_weights:
            self.__doubts_weights = False
            logger.warning(doubt)

    def __pass_over(self, stand_in: Any, run: Callable[[Any], Any]) -> Tensor | float:
        """Its weight is 0, so the loss that is returned counts for nothing."""
        self.__progress.current.passed_over += 1
        if stand_in is None:
            return 0.0
        with self.__metrics.ignoring_logs(), sparing_statistics(self.modules, self.__counters):
            return self.__driver.keep(run(self.transfer_batch_to_device(stand_in)))

    def __loader(self, data: Any, stage: Stage, arguments: Mapping[str, Any] | None) -> Any:
        if is_loader(data) or loaders.is_looped(data):
            data = ready_loader(data, stage, arguments, self.__mesh)
        else:
            position = {} if stage is Stage.TRAIN else {"ckpt_prefix": None}
            data = self.make_dataloader(data, stage=stage, **{**(arguments or {}), **position})
        check_loader(data, stage, self.__mesh)
        return data
