"""The Brain: the hooks that a task overrides, and the loops that call them."""

from __future__ import annotations

import contextlib
import copy
import math
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core import inner_fits
from brain_core.callback import Batches
from brain_core.data.feed import Feed
from brain_core.data.transfer import to_device
from brain_core.data.view import BatchView
from brain_core.history import History
from brain_core.interception import is_users
from brain_core.interop import loaders
from brain_core.interop.subclasses import SpeechBrainNames, adapt_subclass
from brain_core.logs import announce, logger
from brain_core.options import OPTION_FIELDS
from brain_core.prediction import Predictions
from brain_core.recovery.response import ALARMS
from brain_core.resume.registry import named_modules
from brain_core.runtime import Loaders, Runtime
from brain_core.spans import NOTHING
from brain_core.stage import Stage
from brain_core.state.eval_mode import hearing_eval_calls, note_arrival, note_pause
from brain_core.update.gradients import scale_gradients
from brain_core.update.precision import autocast_context
from brain_core.update.schedules import step_on_validation
from brain_core.update.updater import Overrun


class _Shown:
    """An attribute of the Brain whose value is kept by its run options or its counters."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._holder = "_Brain__options" if name in OPTION_FIELDS else "_Brain__counters"
        self._name = name

    def __get__(self, brain: object, owner: type | None = None) -> Any:
        return self if brain is None else getattr(getattr(brain, self._holder), self._name)

    def __set__(self, brain: object, value: Any) -> None:
        setattr(getattr(brain, self._holder), self._name, value)


def _shown() -> Any:
    """Declare a ``_Shown`` attribute. As with ``dataclasses.field``, the annotation beside it gives the type."""
    return _Shown()


class Brain(SpeechBrainNames):
    """Trains and evaluates modules, and lets no bad step leave a trace in them.

    Implement :meth:`compute_forward` and :meth:`compute_objectives`; every other method has a default.

    Args:
        modules: The modules by name. They become ``self.modules``, on the device.
        opt_class: Builds the optimizer from the parameters. It may be anything that your ``init_optimizers`` reads.
        hparams: Anything that the hooks need, as ``self.hparams``. Run options and the keys ``scaler_factory``,
            ``scheduler_factory``, ``guards``, ``recovery``, ``salvage``, ``checks``, ``callbacks``, ``loggers``,
            ``monitors`` and ``parallel`` are read from it.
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
        >>> history = brain.fit(range(2), examples, progressbar=False, train_loader_kwargs={"batch_size": 4})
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
    valid_interval_epochs: int = _shown()
    remove_vector_weight_decay: bool = _shown()
    debug_persistently: bool = _shown()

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
        settings = vars(hparams) if hasattr(hparams, "__dict__") and not isinstance(hparams, Mapping) else hparams

        self.hparams: Any = types.SimpleNamespace()
        vars(self.hparams).update(settings or {})
        adapt_subclass(self, run_opts)

        # Two underscores keep these names apart from a subclass's own.
        runtime = self.__runtime = Runtime(self, nn.ModuleDict(named_modules(modules)), run_opts)
        context = self.__context = runtime.context
        self.__options = context.options
        self.__counters = context.counters
        self.__loop = context.loop
        self.__driver = context.driver
        self.__spans = context.spans
        self.__registry = runtime.registry
        self.__predictions = Predictions(runtime)

        runtime.use_checkpointer(checkpointer)
        self.opt_class = opt_class
        self.optimizers_dict: dict[str, Optimizer] | None = None
        self.training_ctx = autocast_context(context.mesh.device, self.precision)
        self.evaluation_ctx = autocast_context(context.mesh.device, self.eval_precision)
        self.should_step = True
        self.train_sampler: Any = None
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
        self.__registry.resume()
        self.__context.layout.meta_init.check()
        self.__driver.stand_by()

    def on_evaluate_start(self, max_key: str | None = None, min_key: str | None = None) -> None:
        """Load the best checkpoint by the key, or else the run's latest weights. Inside ``fit``, load nothing."""
        self._compile()
        self._wrap_distributed()
        self.__registry.choose_for_test(max_key, min_key)

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None:
        """Called before each stage, and again when a run resumes inside it."""

    def on_stage_end(self, stage: Stage, stage_loss: float, epoch: Any = None) -> None:
        """Called after each stage with its mean loss, which is the same on every rank."""

    def on_fit_batch_start(self, batch: Any, should_step: bool) -> None:
        """Called before each training batch. ``should_step`` says whether it ends its window."""

    def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Tensor, should_step: bool) -> None:
        """Called after each training batch. ``should_step`` says whether an update was applied."""

    def init_weights(self) -> None:
        """Initialise or load the weights built on the meta device, after sharding. Called only if there are any."""
        self.__context.layout.meta_init.reset()

    def init_optimizers(self) -> None:
        """Build ``self.optimizer`` from ``opt_class``. Override it to fill ``self.optimizers_dict`` instead."""
        self.__registry.build_optimizer()

    def freeze_optimizers(self, optimizers: dict[str, Optimizer]) -> dict[str, Optimizer]:
        """Return the optimizers that should step now. The gradients of the others are dropped."""
        return optimizers

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every optimizer's gradients. Each update does so by itself."""
        for optimizer in self.__registry.listed().values():
            optimizer.zero_grad(set_to_none=set_to_none)

    def make_dataloader(
        self, dataset: Any, stage: Stage, ckpt_prefix: str | None = "dataloader-", **loader_kwargs: Any
    ) -> Any:
        """Build a loader that resumes exactly and is split over ranks, from ``DataLoader``'s arguments.

        ``ckpt_prefix`` is accepted for SpeechBrain's sake: the training position is always checkpointed.
        """
        loader = loaders.make_loader(dataset, stage, loader_kwargs, self.hparams, self.__context.mesh)
        if stage == Stage.TRAIN:
            self.train_sampler = loader_kwargs.get("batch_sampler", getattr(loader, "sampler", None))
        return loader

    def transfer_batch_to_device(self, batch: Any) -> Any:
        """Move tensors, and anything else with ``.to``, inside any nesting of containers and dataclasses."""
        with self.__spans.span("transfer"):
            return to_device(batch, self.__context.mesh.device)

    def batch_weight(self, batch: Any) -> float:
        """How much the batch counts in means and accumulation: by default, its number of examples.

        A batch in Hugging Face's form counts by the target tokens in its ``labels``. For any other loss that is a mean
        over tokens, return their number. It is called before the transfer.

        A batch of weight 0 counts for nothing, even if its loss is NaN.
        """
        return self.__runtime.runner.default_weight(batch)

    def select_examples(self, batch: Any, indices: list[int]) -> Any:
        """Return a batch of the examples at these places, which may repeat. ``Salvage`` calls it before the transfer.

        It cuts tensors and arrays along their first dimension, in nested containers, a ``PaddedBatch`` or a
        tokenizer's batch.
        """
        return BatchView(batch).rows(indices, self.__loop.frame.count_examples(batch))

    def clip_gradients(self, parameters: list[Tensor], total_norm: float) -> None:
        """Clip one optimizer's unscaled gradients, whose norm is given, just before it steps.

        It is called even when clipping is off. A parameter that two optimizers share is clipped with the first.
        """
        limit = self.__options.max_grad_norm
        with self.__spans.span("clip"):
            if limit is not None and total_norm > limit:
                scale_gradients(parameters, limit / (total_norm + 1e-6))

    def fit_batch(self, batch: Any) -> Tensor:
        """Train on one batch, and return its loss."""
        if self.__driver.window is None:  # The caller has a loop of its own.
            self.__driver.open_alone()
            batch = self.transfer_batch_to_device(batch)
            self.should_step = True
        should_step = self.should_step
        self.on_fit_batch_start(batch, should_step)
        with self.no_sync(not should_step):
            with self.training_ctx:
                outputs = self.compute_forward(batch, Stage.TRAIN)
                loss = self.compute_objectives(outputs, batch, Stage.TRAIN)
            self.backward(loss)
        if should_step:
            counters = self.__counters
            skipped = counters.skipped_steps
            # The last hook is told whether the update was applied. An override written for SpeechBrain returns None.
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
            if getattr(loss, "requires_grad", True) or self.__registry.listed():
                self.__driver.backward(loss)
            else:
                self.__driver.note(loss)

    def optimizers_step(self, names: str | Iterable[str] | None = None) -> bool:
        """Make one guarded update with the named optimizers, or all, and return whether it was applied.

        Their gradients are cleared either way. Each set of names has its own patience.
        """
        return self.__registry.step(names)

    def no_sync(self, use: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Keep DDP from averaging the gradients of forward and backward passes inside the block."""
        return self.__context.layout.no_sync(use)

    def check_loss_isfinite(self, loss: Tensor) -> None:
        """Have the next update skipped, at the cost of patience, if this value is not finite."""
        self.__driver.check(loss)

    def log(self, name: str, value: Any, weight: float | Tensor | None = None) -> None:
        """Add a number, a scalar tensor or a metric of torchmetrics to the metrics, as ``<stage>/<name>``.

        Values under one name are averaged, over ranks too. In validation and test each counts by its batch's weight,
        unless it is given one.
        """
        self.__runtime.metrics.log(name, value, weight)

    def stop_training(self, reason: str) -> None:
        """End the fit after this window, with a last validation. One rank may ask for all. A resume stays stopped.

        While ``Rollback`` searches for a learning rate, a request from a validation is ignored.
        """
        if self.__loop.frame.stage is Stage.VALID and self.__runtime.alarms.is_searching:
            logger.info("The run goes on, since the search for a learning rate makes the loss rise on purpose.")
            return
        self.__loop.ask_to_stop(str(reason).rstrip("."))

    # The loop

    def fit(
        self,
        epoch_counter: Iterable[Any],
        train_set: Any,
        valid_set: Any = None,
        progressbar: bool | None = None,
        train_loader_kwargs: Mapping[str, Any] | None = None,
        valid_loader_kwargs: Mapping[str, Any] | None = None,
    ) -> History:
        """Train for each epoch that ``epoch_counter`` yields, validate, and return the validations' results.

        A ``DataLoader`` is used as given; anything else goes through :meth:`make_dataloader`. ``valid_set`` may be a
        dict of sets by name. A hook may call ``fit`` too: the inner fit's steps count, but its epochs and means are
        kept apart from the run's.

        Raises:
            TrainingDiverged: A guard raised the alarm, and the run could not recover.
            SystemExit: A signal asked the run to stop, and it has saved a checkpoint.
        """
        if self.test_only:
            logger.info("test_only is set, so training is skipped.")
            return History([])
        if not isinstance(epoch_counter, Iterable):
            raise TypeError(f"epoch_counter must be an iterable such as range(10), but is {epoch_counter!r}.")
        runtime = self.__runtime
        loop = self.__loop
        is_inner = runtime.fit_depth > 0
        if is_inner and inner_fits.is_passed_over(runtime):
            return History([])
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, runtime, "fit_depth", runtime.fit_depth)
            runtime.fit_depth += 1
            if is_inner:
                fitting = inner_fits.inner_fit(runtime, train_set, train_loader_kwargs, epoch_counter, progressbar)
                feed: Feed | None = stack.enter_context(fitting)
                valid = runtime.validation_loaders(valid_set, valid_loader_kwargs)
            else:
                self.__predictions.end()
                runtime.alarms.before_fit(runtime.start_fit)
                train = runtime.loader(train_set, Stage.TRAIN, train_loader_kwargs)
                valid = runtime.validation_loaders(valid_set, valid_loader_kwargs)
                feed = stack.enter_context(runtime.fitting(train, valid, epoch_counter, progressbar))
            if feed is None:  # The run had finished this fit, and begun a later one.
                return History(copy.deepcopy(loop.run.validations))
            for epoch in loop.epochs(epoch_counter, validates=bool(valid)):
                if loop.position.remaining == "train":  # Else it resumes at its validation.
                    self.__train(feed, valid, epoch)
                if valid and loop.position.remaining == "valid":
                    self.__evaluate(valid, Stage.VALID, epoch)
            return History(copy.deepcopy(loop.frame.fit.validations))

    def evaluate(
        self,
        test_set: Any,
        max_key: str | None = None,
        min_key: str | None = None,
        progressbar: bool | None = None,
        test_loader_kwargs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> float:
        """Return the mean test loss. With a checkpointer, the keys choose the checkpoint to test.

        With a ``name``, the metrics are ``test/<name>/...``.
        """
        runtime = self.__runtime
        fits = self.__runtime.fits
        if self.__loop.frame.is_rerun:  # A hook is being run again, perhaps under other weights.
            return math.nan
        if (loss := fits.recorded_score()) is not None:
            announce(f"The weights of fit {fits.number + 1} are no longer kept. Their test loss was {loss:.4g}.")
            return loss
        self.__predictions.end()
        with runtime.testing(progressbar):
            sets = runtime.test_loaders(test_set, name, test_loader_kwargs)
            runtime.start_test("Testing", max_key, min_key)
            with runtime.recording(training=False):
                loss = self.__evaluate(sets, Stage.TEST, None)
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

        The checkpoint is chosen as in :meth:`evaluate`. After a sampler that reorders the examples, each comes as a
        batch of its own. If your collator drops or sorts examples, have ``predict_batch`` return their ids.

        Ranks split a data set, and each rank yields every result. Each rank runs a stream or your own loader whole.
        """
        return self.__predictions.stream(self, data, loader_kwargs, (max_key, min_key), progressbar)

    def __train(self, feed: Feed, valid: Loaders, epoch: Any) -> None:
        runtime = self.__runtime
        loop = self.__loop
        self.__start_stage(Stage.TRAIN, epoch, feed.loader)
        self.zero_grad()
        with (
            runtime.modes.training(),
            runtime.resume.training_batches(feed) as data,
            self.__context.callbacks.around_batches(Stage.TRAIN, data) as batches,
            self.__driver.epoch(),
        ):
            while True:
                if loop.is_validation_due:
                    if id(feed.loader) in map(id, valid.values()) and getattr(feed.loader, "persistent_workers", False):
                        raise ValueError("Validating inside an epoch would restart this loader. Give fit two loaders.")
                    with runtime.setting_aside(), runtime.resume.validating_inside_epoch():
                        self.__evaluate(valid, Stage.VALID, epoch)
                if loop.has_ended or not self.__step(batches):
                    break
        self.zero_grad(set_to_none=True)
        self.__end_stage(Stage.TRAIN, epoch)

    def __step(self, batches: Batches) -> bool:
        """Train on one window, and give the callbacks their turn. Return whether there was a batch left."""
        context = self.__context
        runner = self.__runtime.runner
        frame = self.__loop.frame
        window = step = None
        try:
            for batch in batches:  # A stream's end is known only once it has come, and leaves a short window.
                # A new window begins a transaction, so that a skip can undo what its passes do to the modules.
                window = self.__driver.add(batch, *runner.weigh(batch), self.__options.grad_accumulation_factor)
                frame.step += 1
                ends_window = self.should_step = frame.step == frame.last or len(window.batches) >= window.size
                runner.train(window)  # It calls fit_batch: once, unless Salvage has to take bad examples out.
                if ends_window:
                    break
            if window is not None:
                if not window.updates:
                    runner.finish(window)
                self.__driver.close(window)
                step = window.result(context.mesh.ranks)
                context.callbacks.on_step_end(step)
        except ALARMS as alarm:  # The guards have run out of patience: roll back, or raise TrainingDiverged.
            if window is not None and step is None:
                context.callbacks.on_step_end(window.result(context.mesh.ranks, alarmed=True))
            self.__runtime.alarms.answer(alarm, window)
        except Overrun:  # Another rank had asked to stop before this window.
            self.__runtime.resume.step_back(self.__driver.give_up())
            frame.logged.clear()
            self.__loop.agree_on_stop()
        return window is not None

    def __evaluate(self, sets: Loaders, stage: Stage, epoch: Any) -> float:
        """One stage, whose hooks come once. The first set runs last, so that ``on_stage_end`` finds its tallies."""
        (name, loader), *others = sets.items()
        with self.__spans.span("evaluation"):
            note_pause(self.modules)
            self.__start_stage(stage, epoch, loader, name)
            self.modules.eval()
            for other_name, other in others:
                with self.__runtime.further_set(other_name, other):
                    self.__score(other, stage)
            if others:
                self.__loop.start_data(name, loader)
            self.__score(loader, stage)
            return self.__end_stage(stage, epoch)

    def __score(self, loader: Any, stage: Stage) -> None:
        runtime = self.__runtime
        context = self.__context
        with (
            torch.no_grad(),
            runtime.resume.evaluation_batches(loader) as data,
            context.layout.evaluating(),
            context.callbacks.around_batches(stage, data) as batches,
        ):
            for batch in batches:
                self.__loop.frame.step += 1
                for loss, weight in runtime.runner.evaluate(batch, loader):
                    runtime.metrics.note_evaluation(loss, weight)

    def __start_stage(self, stage: Stage, epoch: Any, loader: Any, name: str | None = None) -> None:
        runtime = self.__runtime
        callbacks = self.__context.callbacks
        runtime.resume.start_stage(stage, epoch, loader, name)
        with runtime.alarms.answering():
            if stage is not Stage.TRAIN:  # The weights that a callback swaps in must stay in, on a resume too.
                callbacks.on_stage_start(stage, epoch)
            with runtime.start_hooks.running(), hearing_eval_calls() if stage is Stage.TRAIN else NOTHING:
                if stage is Stage.TRAIN:
                    callbacks.on_stage_start(stage, epoch)
                self.on_stage_start(stage, epoch)
                self.__registry.adopt_replacements()

    def __end_stage(self, stage: Stage, epoch: Any) -> float:
        runtime = self.__runtime
        context = self.__context
        loop = self.__loop
        loop.agree_on_stop()
        runtime.resume.finish_stage()
        loss = runtime.metrics.stage_loss()
        with runtime.alarms.answering(), torch.set_grad_enabled(stage is Stage.TRAIN):
            if stage is Stage.VALID and not (runtime.resume.is_cut_short or loop.is_nested):
                step_on_validation(context.optimizers.schedulers, loss)
            with hearing_eval_calls():
                self.on_stage_end(stage, loss, epoch)
        self.__registry.adopt_replacements()
        runtime.resume.leave_stage()
        loop.agree_on_stop()
        with runtime.alarms.answering(), hearing_eval_calls():
            runtime.flush_metrics(of_hook=True)
            context.callbacks.on_stage_end(stage, runtime.metrics.sum_up(), epoch, runtime.after_turn)
        return loss

    # State

    @property
    def step(self) -> int:
        """Batches in this stage, the current one included."""
        return self.__loop.frame.step + self.__loop.frame.step_shift

    @step.setter
    def step(self, step: int) -> None:
        self.__loop.frame.step_shift = step - self.__loop.frame.step

    @property
    def data_name(self) -> str | None:
        """The name of the validation or test set that is running. In a validation's hooks, it is the first set's."""
        return vars(self).get("data_name", self.__loop.frame.data_name)

    @data_name.setter
    def data_name(self, name: Any) -> None:
        vars(self)["data_name"] = name  # A subclass may have its own use for so common a name.

    @property
    def modules(self) -> Any:
        """The modules by name, as a ``ModuleDict``."""
        return self.__context.modules

    @modules.setter
    def modules(self, modules: Mapping[str, nn.Module] | nn.ModuleDict) -> None:
        self.__registry.assign_modules(modules)

    @property
    def optimizer(self) -> Any:
        """The optimizer that ``opt_class`` has built, or one put in its place."""
        return self.__registry.sole

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self.__registry.assign_optimizer(optimizer)

    @optimizer.deleter
    def optimizer(self) -> None:
        del self.__registry.sole

    @property
    def checkpointer(self) -> Any:
        """The checkpointer, if there is one."""
        return self.__runtime.checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: Any) -> None:
        self.__runtime.use_checkpointer(checkpointer)

    @property
    def scaler(self) -> GradScaler:
        """The GradScaler, which is enabled in fp16. Tune it through ``scaler_factory``."""
        return self.__driver.scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler) -> None:
        self.__driver.scaling.scaler = scaler

    @property
    def avg_train_loss(self) -> float:
        """The weighted mean of this epoch's training losses so far, without those of skipped updates."""
        return self.__runtime.metrics.running_loss(Stage.TRAIN) or 0.0

    @avg_train_loss.setter
    def avg_train_loss(self, loss: float) -> None:
        self.__runtime.metrics.set_training_loss(loss)

    @property
    def nonfinite_count(self) -> int:
        """Non-finite updates in a row. One more than ``nonfinite_patience`` is an alarm."""
        return self.__context.guards.finite.streak

    @nonfinite_count.setter
    def nonfinite_count(self, count: int) -> None:
        self.__context.guards.finite.streak = count

    # SpeechBrain's recipes call these two.

    def _compile(self) -> None:
        if self.compile:
            self.__context.layout.compile()

    def _wrap_distributed(self) -> None:
        self.__context.layout.spread(self.find_unused_parameters, self.init_weights)
