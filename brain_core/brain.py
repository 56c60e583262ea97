"""The Brain: the hooks that a task overrides, and the loops that call them."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core.core import Core
from brain_core.data.batches import count_examples, to_device
from brain_core.data.feed import Feed
from brain_core.data.lengths import checked_length, no_batches
from brain_core.data.making import as_loader, check_loader, make_loader
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import launched
from brain_core.guards.panel import Alarm
from brain_core.interop import speechbrain
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS, Option
from brain_core.progress import Count
from brain_core.stage import Stage
from brain_core.telemetry.bars import with_bar
from brain_core.update.gradients import scale_gradients
from brain_core.update.optimizers import NO_OPTIMIZER, choose_optimizers
from brain_core.update.precision import autocast_context
from brain_core.update.window import Window, as_number, checked_amount


class Brain(speechbrain.SpeechBrainNames):
    """Trains and evaluates modules, and lets no bad step leave a trace in them.

    Implement :meth:`compute_forward` and :meth:`compute_objectives`; every other method has a default.

    Args:
        modules: The modules by name. They become ``self.modules``, on the device.
        opt_class: Builds the optimizer from the parameters.
        hparams: Anything that the hooks need, as ``self.hparams``. Run options and the keys
            ``scaler_factory``, ``scheduler_factory``, ``guards``, ``recovery``, ``loggers``, ``monitors`` and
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

    device = Option[str](fixed=True)
    precision = Option[str](fixed=True)
    eval_precision = Option[str](fixed=True)
    max_grad_norm = Option[float | None]()
    grad_accumulation_factor = Option[int]()
    nonfinite_patience = Option[int]()
    output_folder = Option[str | None](fixed=True)
    log_interval = Option[int]()
    optimizer_step_limit = Option[int | None]()
    ckpt_interval_steps = Option[int | None]()
    ckpt_interval_minutes = Option[float | None]()
    test_only = Option[bool]()
    debug = Option[bool](fixed=True)
    debug_batches = Option[int]()
    debug_epochs = Option[int]()
    noprogressbar = Option[bool]()
    compile = Option[bool]()
    distributed_backend = Option[str | None](fixed=True)
    find_unused_parameters = Option[bool]()

    step = Count()  #: Batches in this stage, the current one included.
    global_step = Count()  #: Accumulation windows, the current one included. It is the axis of all logs.
    optimizer_step = Count()  #: Windows with an applied update.
    skipped_steps = Count()  #: Updates that were refused.

    def __init__(
        self,
        modules: Mapping[str, nn.Module] | nn.ModuleDict | None = None,
        opt_class: Callable[..., Optimizer] | None = None,
        hparams: Mapping[str, Any] | None = None,
        run_opts: Mapping[str, Any] | None = None,
        checkpointer: Any = None,
    ) -> None:
        if not isinstance(modules, Mapping | nn.ModuleDict | None):
            raise TypeError('modules must map names to modules, as in {"model": model}.')
        if opt_class is not None and not callable(opt_class):
            raise TypeError(
                f"opt_class must build an optimizer from parameters, but is a {type(opt_class).__name__}. Use "
                "functools.partial(torch.optim.Adam, lr=1e-3), which is !name:torch.optim.Adam in YAML."
            )
        if shadowed := [name for name in OPTION_FIELDS if self._overrides(name)]:
            raise TypeError(f"{type(self).__name__} redefines the run option {shadowed[0]}: set it in run_opts.")
        speechbrain.warn_of_uncalled_overrides(type(self))
        settings = vars(hparams) if hasattr(hparams, "__dict__") and not isinstance(hparams, Mapping) else hparams

        self.hparams: Any = types.SimpleNamespace()
        vars(self.hparams).update(settings or {})
        self._core = Core(self, nn.ModuleDict(dict(modules or {})), vars(self.hparams), run_opts)
        self._core.set_checkpointer(checkpointer)
        self.opt_class = opt_class
        self.optimizers_dict: dict[str, Optimizer] | None = None
        self.training_ctx = autocast_context(self._core.device, self.precision)
        self.evaluation_ctx = autocast_context(self._core.device, self.eval_precision)
        self.should_step = True
        self.distributed_launch = launched()
        self.train_sampler: Any = None
        self._sole_optimizer: Any = None
        self._optimizer_origin: object = None
        speechbrain.report_skips_to_batch_end(self)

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
        self._adopt_optimizers()
        if self._core.autosave is not None:
            self._core.autosave.recover()
        if self._core.hand_written:  # It may be called from a loop of the user's own.
            self._core.updater.remember_buffers()

    def on_evaluate_start(self, max_key: str | None = None, min_key: str | None = None) -> None:
        """Load the best checkpoint by the key, or else the latest. Inside ``fit``, nothing is loaded."""
        self._compile()
        self._wrap_distributed()
        if self._core.autosave is not None and self._core.state.feed is None:
            self._core.autosave.recover(max_key, min_key)

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
        """Called before each stage, and again when a run resumes inside it."""

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        """Called after each stage with its mean loss, which is the same on every rank."""

    def on_fit_batch_start(self, batch: Any, should_step: bool) -> None:
        """Called before each training batch. ``should_step`` says whether it ends its window."""

    def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Tensor, should_step: bool) -> None:
        """Called after each training batch. ``should_step`` says whether an update was applied."""

    def init_optimizers(self) -> None:
        """Build ``self.optimizer`` from ``opt_class``. Override it to fill ``self.optimizers_dict`` instead."""
        origin = (self.opt_class, [id(parameter) for parameter in self.modules.parameters()])
        if self.opt_class is not None and origin != self._optimizer_origin:  # A second fit keeps the first's.
            self._optimizer_origin = origin
            self.optimizer = self.opt_class(self.modules.parameters())
            self.optimizers_dict = {"opt_class": self.optimizer}
        elif self.opt_class is not None and self._core.state.feed is not None:
            # A hook wants a fresh one. Resetting in place lets a resume or a rollback undo it.
            self.optimizer.load_state_dict(self.opt_class(self.modules.parameters()).state_dict())

    def freeze_optimizers(self, optimizers: dict[str, Optimizer]) -> dict[str, Optimizer]:
        """Return the optimizers that should step now. The gradients of the others are dropped."""
        return optimizers

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every optimizer's gradients. Each update does so by itself."""
        for optimizer in self._optimizers().values():
            optimizer.zero_grad(set_to_none=set_to_none)

    def make_dataloader(
        self, dataset: Any, stage: Stage, ckpt_prefix: str | None = "dataloader-", **loader_kwargs: Any
    ) -> Any:
        """Build a loader that resumes exactly and is split over ranks, from ``DataLoader``'s arguments.

        ``ckpt_prefix`` is accepted for SpeechBrain's sake: the training position is always checkpointed.
        """
        loader = make_loader(dataset, stage, loader_kwargs, self._core.layout.mesh, self.hparams)
        if stage == Stage.TRAIN:
            self.train_sampler = loader_kwargs.get("batch_sampler", getattr(loader, "sampler", None))
        return loader

    def transfer_batch_to_device(self, batch: Any) -> Any:
        """Move tensors, and anything else with ``.to``, inside any nesting of containers and dataclasses."""
        return to_device(batch, self._core.device)

    def batch_weight(self, batch: Any) -> float:
        """How much the batch counts in means and accumulation: by default, its number of examples.

        It is called before the transfer. Return the number of tokens if the loss is a mean over tokens.
        """
        return count_examples(batch, self._core.batch_size)

    def clip_gradients(self, parameters: list[Tensor], total_norm: float) -> None:
        """Clip one optimizer's unscaled gradients, whose norm is given, just before it steps."""
        limit = self._core.options.max_grad_norm
        if limit is not None and total_norm > limit:
            scale_gradients(parameters, limit / (total_norm + 1e-6))

    def fit_batch(self, batch: Any) -> Tensor:
        """Train on one batch, and return its loss."""
        if self._core.updater.window is None:  # The caller has a loop of its own.
            self._core.updater.stand_in_window()
            self._core.updater.remember_buffers()
            batch, self.should_step = self.transfer_batch_to_device(batch), True
        should_step = self.should_step
        self.on_fit_batch_start(batch, should_step)
        with self.no_sync(not should_step):
            with self.training_ctx:
                outputs = self.compute_forward(batch, Stage.TRAIN)
                loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
            self.backward(loss)
        if should_step:
            counters = self._core.counters
            skipped = counters.skipped_steps  # An override written for SpeechBrain returns None.
            should_step = self.optimizers_step() is not False and counters.skipped_steps == skipped
        self.on_fit_batch_end(batch, outputs, loss, should_step)
        return loss.detach()

    def evaluate_batch(self, batch: Any, stage: Stage) -> Tensor:
        """Return the loss of one validation or test batch."""
        with torch.no_grad(), self.evaluation_ctx:
            return self.compute_objectives(self.compute_forward(batch, stage), batch, stage)

    # Building blocks for hooks and for a hand-written fit_batch

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass, weighted and scaled. The next :meth:`optimizers_step` checks the loss."""
        self._core.updater.backward(loss)

    def optimizers_step(self, names: str | Iterable[str] | None = None) -> bool:
        """Make one guarded update with the named optimizers, or all, and return whether it was applied.

        Their gradients are cleared either way. Each set of names has its own patience.
        """
        known = self._optimizers()
        if known != self._core.optimizers.named:
            self._core.adopt(known)
        # The hook gets a copy, since it may well delete from it.
        unfrozen = self.freeze_optimizers(dict(known))
        stepping = choose_optimizers(known, unfrozen, names)
        return self._core.updater.step(stepping, self.clip_gradients, partial=names is not None)

    def no_sync(self, use: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Keep DDP from averaging the gradients of forward and backward passes inside the block."""
        return self._core.layout.no_sync(use)

    def check_loss_isfinite(self, loss: Tensor) -> None:
        """Have the next update skipped, at the cost of patience, if this value is not finite."""
        self._core.updater.check(loss)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a value to the next row of metrics, as ``<stage>/<name>``. Values under one name are averaged."""
        self._core.metrics.log(name, value)

    # The loops

    def fit(
        self,
        epoch_counter: Iterable[Any],
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: Mapping[str, Any] | None = None,
        valid_loader_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Train for each epoch that ``epoch_counter`` yields, and validate after each.

        A ``DataLoader`` is used as given; anything else goes through :meth:`make_dataloader`.

        Raises:
            TrainingDiverged: A guard raised the alarm, and the run could not recover.
            SystemExit: A signal asked the run to stop, and it has saved a checkpoint.
        """
        core = self._core
        if self.test_only:
            logger.info("test_only is set, so training is skipped.")
            return
        if not isinstance(epoch_counter, Iterable):
            raise TypeError(f"epoch_counter must be an iterable such as range(10), but is {epoch_counter!r}.")
        core.alarms.before_fit()
        feed = Feed(self._loader(train_set, Stage.TRAIN, train_loader_kwargs))
        valid = None if valid_set is None else self._loader(valid_set, Stage.VALID, valid_loader_kwargs)
        with core.holding_folder():
            self.on_fit_start()
            self._adopt_optimizers()
            with core.fitting(feed):
                for epoch, resume_at in core.epochs(epoch_counter):
                    if resume_at != "valid":
                        self._run_training(feed, epoch, progressbar, resume_at == "train", valid is None)
                    if valid is not None:
                        self._run_evaluation(valid, Stage.VALID, epoch, progressbar, resume_at == "valid")

    def evaluate(
        self,
        test_set: Any,
        max_key: str | None = None,
        min_key: str | None = None,
        progressbar: bool | None = None,
        test_loader_kwargs: Mapping[str, Any] | None = None,
    ) -> float:
        """Return the mean test loss. With a checkpointer, the keys choose the checkpoint to test."""
        with self._core.testing():
            loader = self._loader(test_set, Stage.TEST, test_loader_kwargs)
            self.on_evaluate_start(max_key=max_key, min_key=min_key)
            with self._core.recording(training=False):
                return self._run_evaluation(loader, Stage.TEST, None, progressbar, False)

    def _run_training(self, feed: Feed, epoch: Any, bar: bool | None, resumed: bool, ends_epoch: bool) -> None:
        core, counters = self._core, self._core.counters
        with core.start_stage(Stage.TRAIN, epoch, feed.loader, resumed=resumed):
            self.on_stage_start(Stage.TRAIN, epoch)
        self.modules.train()
        self.zero_grad()
        batches = core.start_epoch_data(feed)
        last = self._last_step(checked_length(feed.loader, Stage.TRAIN, core.layout.mesh))
        counts_examples = not self._overrides("batch_weight")

        with self._progress(batches, Stage.TRAIN, epoch, last, bar) as batches:
            for batch in () if core.limit_reached else batches:
                weight = checked_amount(self.batch_weight(batch), "batch_weight")
                examples = weight if counts_examples else count_examples(batch, core.batch_size)
                window = core.add_to_window(batch, weight, examples)
                ends_window = self.should_step = len(window.weights) >= window.size or counters.step == last
                try:
                    loss = self.fit_batch(self.transfer_batch_to_device(batch))
                    window.returned.append(as_number(loss, "What fit_batch returns"))
                    if ends_window:
                        self._close_window(window)
                except Alarm as alarm:
                    core.answer(alarm, window)
                if ends_window and core.limit_reached:
                    break
        if (pending := core.updater.window) is not None:  # A stream's end is known only once it has come.
            try:
                self._close_window(pending)
            except Alarm as alarm:
                core.answer(alarm, pending)
        core.end_epoch_data(feed, last)

        self.zero_grad(set_to_none=True)
        with core.ending_stage(Stage.TRAIN, ends_epoch=ends_epoch) as mean_loss:
            self.on_stage_end(Stage.TRAIN, mean_loss, epoch)

    def _close_window(self, window: Window) -> None:
        """Apply what a short window, or a ``fit_batch`` that returned early, has accumulated."""
        if not window.updates and (owed := self._core.updater.owed_update(window)):
            names = [name for name in self._optimizers() if name in owed]
            if names == list(self._optimizers()):
                self.optimizers_step()  # An override written for SpeechBrain takes no names.
            else:
                Brain.optimizers_step(self, names)
        self._core.close_window(window)

    def _run_evaluation(self, loader: Any, stage: Stage, epoch: Any, bar: bool | None, resumed: bool) -> float:
        core = self._core
        with core.evaluating(stage) as interruptible:
            with core.start_stage(stage, epoch, loader, resumed=resumed):
                self.on_stage_start(stage, epoch)
            self.modules.eval()
            last = self._last_step(checked_length(loader, stage, core.layout.mesh))
            batches = self._progress(core.evaluation_data(loader, stage), stage, epoch, last, bar)
            with torch.no_grad(), core.layout.evaluating(), batches as shown:
                for batch in interruptible(shown):
                    core.counters.step += 1
                    weight = checked_amount(self.batch_weight(batch), "batch_weight")
                    loss = self.evaluate_batch(self.transfer_batch_to_device(batch), stage)
                    core.metrics.note_evaluation(as_number(loss, "The loss"), weight)
        if not any(gather_from_ranks(self.step)):
            raise no_batches(stage)
        with torch.no_grad(), core.ending_stage(stage, ends_epoch=stage is Stage.VALID) as mean_loss:
            self.on_stage_end(stage, mean_loss, epoch)
        return mean_loss

    # State

    @property
    def modules(self) -> Any:
        """The modules by name, as a ``ModuleDict``."""
        return self._core.layout.modules

    @property
    def optimizer(self) -> Any:
        """The optimizer that ``opt_class`` has built, or one put in its place."""
        return self._sole_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if self.optimizers_dict and "opt_class" in self.optimizers_dict:
            self.optimizers_dict["opt_class"] = optimizer
        self._sole_optimizer = optimizer

    @property
    def checkpointer(self) -> Any:
        """The checkpointer, if there is one."""
        return self._core.autosave and self._core.autosave.checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: Any) -> None:
        self._core.set_checkpointer(checkpointer)

    @property
    def scaler(self) -> GradScaler:
        """The GradScaler, which is enabled in fp16. Tune it through ``scaler_factory``."""
        return self._core.updater.scaling.scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler) -> None:
        self._core.updater.scaling.scaler = scaler

    @property
    def avg_train_loss(self) -> float:
        """The weighted mean of this epoch's training losses so far, without those of skipped updates."""
        return self._core.metrics.running_loss(Stage.TRAIN) or 0.0

    @avg_train_loss.setter
    def avg_train_loss(self, loss: float) -> None:
        self._core.metrics.set_training_loss(loss)

    @property
    def nonfinite_count(self) -> int:
        """Non-finite updates in a row. One more than ``nonfinite_patience`` is an alarm."""
        return self._core.updater.guards.finite.streak

    @nonfinite_count.setter
    def nonfinite_count(self, count: int) -> None:
        self._core.updater.guards.finite.streak = count

    # Details

    def _compile(self) -> None:
        if self.compile:
            self._core.layout.compile()

    def _wrap_distributed(self) -> None:
        self._core.layout.spread(self.find_unused_parameters)

    def _optimizers(self) -> dict[str, Optimizer]:
        if self.optimizers_dict:
            return self.optimizers_dict
        return {} if self._sole_optimizer is None else {"opt_class": self._sole_optimizer}

    def _adopt_optimizers(self) -> None:
        """Take on the listed optimizers, and those that a hand-written ``fit_batch`` keeps in attributes."""
        listed = self._optimizers()
        if not listed and not self._core.hand_written:
            raise ValueError(NO_OPTIMIZER)
        held = {name: value for name, value in vars(self).items() if isinstance(value, Optimizer)}
        self._core.adopt({**{name: held[name] for name in held if held[name] not in listed.values()}, **listed})

    def _loader(self, data: Any, stage: Stage, arguments: Mapping[str, Any] | None) -> Any:
        loader = as_loader(data, stage, arguments, self._core.layout.mesh)
        if loader is None:
            position = {} if stage is Stage.TRAIN else {"ckpt_prefix": None}
            loader = self.make_dataloader(data, stage=stage, **{**(arguments or {}), **position})
        check_loader(loader, stage, self._core.layout.mesh)
        return loader

    def _last_step(self, length: int | None) -> int | None:
        return min(length or self.debug_batches, self.debug_batches) if self.debug else length

    def _progress(
        self, batches: Iterator[Any], stage: Stage, epoch: Any, last: int | None, bar: bool | None
    ) -> contextlib.AbstractContextManager[Iterator[Any]]:
        if self.debug:
            batches = itertools.islice(batches, self.debug_batches)
        if not (not self.noprogressbar if bar is None else bar):
            return contextlib.nullcontext(batches)
        title = stage.name.lower() if epoch is None else f"epoch {epoch} {stage.name.lower()}"
        return contextlib.closing(with_bar(batches, title, self.step, last, self._core.metrics.describe))

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Brain, name)
