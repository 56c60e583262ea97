"""A fit_batch that steps its optimizers by itself is guarded, unedited."""

import copy
import json
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from brain_core import (
    Checkpointer,
    MasterWeights,
    ParameterMonitor,
    Rollback,
    Salvage,
    SpikeGuard,
    TrainingDiverged,
)
from tests.ranks import run_ranks
from tests.tasks import (
    ADAM,
    DECAY,
    SGD,
    HostReads,
    Regressor,
    assert_same,
    loader,
    make_batches,
    plain_loop,
    train,
    warnings_in,
    with_fault,
)
from tests.update.own_steps import (
    Accumulating,
    Adversarial,
    Clipping,
    Declining,
    Hidden,
    Scaling,
    SecondScaler,
    Separating,
    Shared,
    Simple,
    brain_with,
    fit,
    learnt,
    without_a_brain,
)

STYLES = [Simple, Separating, Adversarial, Scaling, Clipping, Declining, SecondScaler, Shared, Hidden]
FUSED_ADAM, FUSED_SGD = partial(ADAM, fused=True), partial(SGD, fused=True)
BATCHES = make_batches(6)
BAD = with_fault(BATCHES[0], "nan input")


def rows_of(folder, key):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row[key] for row in rows if key in row]


@pytest.mark.parametrize("opt_class", [ADAM, FUSED_ADAM, FUSED_SGD])
@pytest.mark.parametrize("style", [*STYLES, Accumulating])
def test_a_healthy_run_has_the_bits_of_the_same_code_without_a_brain(style, opt_class, caplog):
    brain = fit(style, BATCHES, opt_class, max_grad_norm=0.01)
    assert_same(learnt(brain), learnt(without_a_brain(style, BATCHES, opt_class)))
    assert brain.optimizer_step == (3 if style is Accumulating else 6)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("opt_class", [ADAM, FUSED_SGD])
@pytest.mark.parametrize("fault", ["nan input", "inf loss"])
@pytest.mark.parametrize("style", STYLES)
def test_bad_batches_leave_no_trace(style, fault, opt_class):
    bad = with_fault(BATCHES[0], fault)
    brain = fit(style, [bad, *BATCHES[:2], bad, bad, bad, *BATCHES[2:], bad], opt_class)
    assert_same(learnt(brain), learnt(without_a_brain(style, BATCHES, opt_class)))
    assert brain.optimizer_step == 6
    assert brain.skipped_steps == (10 if style in (Adversarial, Shared) else 5)


@pytest.mark.parametrize("fault", ["nan gradient", "inf gradient"])
@pytest.mark.parametrize("style", [Simple, Separating, Adversarial, Hidden])
def test_a_bad_gradient_of_a_finite_loss_leaves_no_trace(style, fault):
    brain = fit(style, [*BATCHES[:2], with_fault(BATCHES[0], fault), *BATCHES[2:]])
    assert_same(learnt(brain), learnt(without_a_brain(style, BATCHES)))


@pytest.mark.parametrize("opt_class", [ADAM, FUSED_ADAM])
@pytest.mark.parametrize("style", [Scaling, Clipping, SecondScaler, Shared])
def test_an_overflow_backs_off_as_without_a_brain_and_spends_no_patience(style, opt_class):
    batches = [*BATCHES[:2], *[(BATCHES[0][0], BATCHES[0][1] + 1e5)] * 2, *BATCHES[2:]]
    brain, plain = fit(style, batches, opt_class, nonfinite_patience=0), without_a_brain(style, batches, opt_class)
    assert_same(brain.own_scaler().state_dict(), plain.own_scaler().state_dict())
    assert_same(brain.modules.model[0], plain.modules.model[0])
    assert brain.skipped_steps >= 2
    assert brain.modules.model[1].num_batches_tracked == 6


@pytest.mark.parametrize("style", STYLES)
def test_lasting_nan_stops_the_run_with_healthy_weights_and_a_diagnosis(style):
    brain = brain_with(style)
    with pytest.raises(TrainingDiverged, match=r"(?s)at step 10\b.*first appear in .*batch"):
        brain.fit(range(1), loader(BATCHES + [BAD] * 9))
    assert_same(learnt(brain), learnt(without_a_brain(style, BATCHES)))


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("fault", ["nan input", "inf loss", "nan gradient"])
def test_a_bad_batch_costs_the_batches_that_are_accumulated_with_it_and_counts_once(fault, factor):
    good, bad = BATCHES[0], with_fault(BATCHES[0], fault)
    dirty = [bad, good, *BATCHES[:2], good, bad, *BATCHES[2:4], bad, good, *BATCHES[4:]]
    brain = fit(Accumulating, dirty, grad_accumulation_factor=factor, nonfinite_patience=1)
    assert_same(learnt(brain), learnt(without_a_brain(Accumulating, BATCHES)))
    assert (brain.optimizer_step, brain.skipped_steps) == (3, 3)


def test_a_finite_batch_that_the_code_passes_over_is_no_fault():
    batches = [*BATCHES[:2], *[(BATCHES[0][0], BATCHES[0][1] + 100)] * 5, *BATCHES[2:]]
    brain = fit(Separating, batches)
    assert_same(learnt(brain), learnt(without_a_brain(Separating, batches)))
    assert (brain.optimizer_step, brain.skipped_steps) == (6, 0)


def test_an_optimizers_step_that_calls_the_optimizer_is_guarded():
    class Overriding(Regressor):
        def optimizers_step(self):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()

    for precision in ("fp32", "fp16"):
        brain = train([BAD, *BATCHES, BAD], cls=Overriding, precision=precision)
        assert_same(brain.modules, train(BATCHES, precision=precision, max_grad_norm=None).modules)


def test_master_weights_are_guarded():
    class Half(Simple):
        def init_optimizers(self):
            self.optimizer = MasterWeights(ADAM)(self.modules.bfloat16().parameters())

        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0].bfloat16())

    assert_same(fit(Half, [BAD, *BATCHES, BAD]).modules, without_a_brain(Half, BATCHES).modules)


# Schedules


def test_the_brains_schedule_waits_for_an_applied_step_and_resumes(tmp_path):
    for epochs in (1, 2):
        brain = brain_with(Simple, checkpointer=Checkpointer(tmp_path), scheduler_factory=DECAY)
        brain.fit(range(epochs), loader([BAD, *BATCHES]))
    assert_same(brain.modules.model, plain_loop(BATCHES, epochs=2, schedule=DECAY)[0])
    assert brain.optimizer_step == 12


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("asks", [False, True])
def test_a_schedule_that_the_code_steps_does_not_move_on_a_skip(asks):
    class Scheduling(Simple):
        def on_stage_start(self, stage, epoch=None):
            self.schedule = DECAY(self.optimizer)

        def fit_batch(self, batch):
            skipped = self.skipped_steps
            loss = super().fit_batch(batch)
            if not self.hparams.asks or self.skipped_steps == skipped:
                self.schedule.step()
            return loss

    dirty = [BATCHES[0], BAD, *BATCHES[1:]]
    assert_same(fit(Scheduling, dirty, asks=asks).modules.model, plain_loop(BATCHES, schedule=DECAY)[0])


# All that answers a guarded update


def test_the_norm_is_logged_at_its_true_size(tmp_path):
    def norms(folder, run):
        run(output_folder=str(folder), log_interval=1, monitors=[ParameterMonitor(interval=1)], max_grad_norm=0.01)
        return rows_of(folder, "train/grad_norm"), rows_of(folder, "params/grad_norm/model.4.weight")

    whole, last = norms(tmp_path / "fp32", partial(fit, Simple, BATCHES))
    assert whole == pytest.approx(plain_loop(BATCHES)[3], rel=1e-5)
    assert set(rows_of(tmp_path / "fp32", "train/clipped_share")) == {0}
    assert norms(tmp_path / "fp16", partial(fit, Scaling, BATCHES)) == (
        pytest.approx(whole, rel=0.02),
        pytest.approx(last, rel=0.02),
    )


def test_an_optional_guard_sees_the_loss_of_a_plain_backward_pass():
    batches = make_batches(160)
    spike = batches[0][0], batches[0][1] + 10
    brain = fit(Separating, [*batches[:150], spike, *batches[150:]], guards=[SpikeGuard()])
    assert_same(learnt(brain), learnt(without_a_brain(Separating, batches)))


@pytest.mark.parametrize("style", [Simple, Scaling, Adversarial])
def test_a_rollback_caps_the_rate_of_the_codes_own_step(style, caplog):
    class Leaping(style):
        def fit_batch(self, batch):
            for optimizer in self.all_optimizers():
                optimizer.param_groups[0]["lr"] = 1e20 if self.step > 25 else 0.01
            return super().fit_batch(batch)

    brain = fit(Leaping, make_batches(80), SGD, recovery=Rollback(interval=10))
    assert "capped at" in caplog.text
    assert max(weight.abs().max() for weight in brain.modules.parameters()) < 10
    assert brain.optimizer_step > 40


@pytest.mark.parametrize("style", [Simple, Scaling, SecondScaler])
def test_salvage_keeps_the_good_examples(style):
    inputs, targets = BATCHES[0]
    brain = fit(style, [*BATCHES[:3], with_fault(BATCHES[0], "nan example")[:2], *BATCHES[3:]], salvage=Salvage())
    assert_same(learnt(brain), learnt(without_a_brain(style, [*BATCHES[:3], (inputs[1:], targets[1:]), *BATCHES[3:]])))


# What cannot be guarded, and what guarding costs


def test_a_step_with_a_closure_keeps_its_bits_and_its_patience(caplog):
    class Closing(Simple):
        def fit_batch(self, batch):
            def closure():
                self.optimizer.zero_grad()
                loss = self.loss_of(batch)
                loss.backward()
                return loss

            return self.optimizer.step(closure)

    brain = fit(Closing, BATCHES[:2], torch.optim.LBFGS)
    assert_same(brain.modules, without_a_brain(Closing, BATCHES[:2], torch.optim.LBFGS).modules)
    assert brain.optimizer_step == 2
    assert warnings_in(caplog) == []
    with pytest.raises(TrainingDiverged, match="at step 4"):
        fit(Closing, [BAD] * 9)


def test_an_optimizer_of_something_else_than_the_modules_is_left_alone():
    class Searching(Simple):
        def fit_batch(self, batch):
            shift = nn.Parameter(torch.ones(()))
            shift.grad = torch.tensor(torch.inf)
            SGD([shift]).step()
            assert shift.isinf()
            return super().fit_batch(batch)

    assert fit(Searching, BATCHES).skipped_steps == 0


@pytest.mark.parametrize(("style", "steps"), [(Simple, 1), (Separating, 1), (Clipping, 1), (Adversarial, 2)])
def test_guarding_adds_one_host_read_to_each_step(style, steps, monkeypatch):
    def reads(run):
        counts = []
        for batches in (make_batches(4), make_batches(14)):
            with monkeypatch.context() as patch, HostReads(patch) as counter:
                run(style, batches, SGD)
            counts.append(counter.count)
        return counts[1] - counts[0]

    # At its 20th update, DivergenceGuard also reads the sizes of the weights.
    assert reads(partial(fit, checks=False)) - reads(without_a_brain) == 10 * steps + (2 if 14 * steps >= 20 else 0)


@pytest.mark.parametrize("batches", [BATCHES, [BAD] * 9])
def test_torch_and_the_optimizer_are_as_they_were_after_the_fit(batches):
    def functions():
        return torch.autograd.backward, dict(vars(torch.amp.GradScaler))

    before, brain = functions(), brain_with(Scaling)
    with pytest.raises(TrainingDiverged) if batches[0] is BAD else torch.enable_grad():
        brain.fit(range(1), loader(batches))
    assert functions() == before
    assert "step" not in vars(brain.optimizer) and "fit_batch" not in vars(brain)


class Repeating(Simple):
    def fit_batch(self, batch):
        return [Simple.fit_batch(self, batch) for _ in range(5)][-1]


def test_several_steps_on_one_bad_batch_spend_patience_once():
    brain = fit(Repeating, [*BATCHES[:3], BAD, BAD, BAD, *BATCHES[3:]])
    assert_same(learnt(brain), learnt(without_a_brain(Repeating, BATCHES)))
    assert brain.skipped_steps == 15
    with pytest.raises(TrainingDiverged, match="at step 7"):
        fit(Repeating, [*BATCHES[:3], *[BAD] * 9])


class EveryFourth(Scaling):
    def fit_batch(self, batch):
        self.scaler.scale((loss := self.loss_of(batch)) / 4).backward()
        if self.step % 4 == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.detach()


@pytest.mark.parametrize(("factor", "count"), [(2, 4), (4, 3)])
def test_the_brain_adds_no_update_to_a_step_that_has_yet_to_make_its_first(factor, count):
    brain = fit(EveryFourth, BATCHES[:count], grad_accumulation_factor=factor)
    assert_same(learnt(brain), learnt(without_a_brain(EveryFourth, BATCHES[:count])))


@pytest.mark.parametrize("stop", [1, 4, 6])
def test_no_save_falls_amid_a_steps_own_accumulation(stop, tmp_path):
    class Stopped(EveryFourth):
        def fit_batch(self, batch):
            if self.step == self.hparams.stop:
                signal.raise_signal(signal.SIGTERM)
            return super().fit_batch(batch)

    with pytest.raises(SystemExit):
        fit(Stopped, BATCHES * 2, ADAM, Checkpointer(tmp_path), stop=stop)
    resumed = fit(Stopped, BATCHES * 2, ADAM, Checkpointer(tmp_path), stop=None)
    assert_same(learnt(resumed), learnt(without_a_brain(EveryFourth, BATCHES * 2)))


def test_the_best_checkpoint_is_tested_though_the_optimizer_has_changed_since(tmp_path):
    class Switching(Simple):
        def on_stage_end(self, stage, loss, epoch):
            if epoch is not None:
                self.checkpointer.save_checkpoint({"epoch": epoch})
                self.optimizer = SGD(self.modules.parameters())

    brain = brain_with(Switching, checkpointer=Checkpointer(tmp_path))
    brain.fit(range(2), loader(BATCHES))
    last = copy.deepcopy(brain.modules)
    brain.evaluate(loader(BATCHES), min_key="epoch")
    assert_same(brain.modules, without_a_brain(Simple, BATCHES).modules)
    brain.evaluate(loader(BATCHES), max_key="epoch")
    assert_same(brain.modules, last)


class AtTwoRates(Adversarial):
    """The critic steps on every batch, and the model on every other."""

    def fit_batch(self, batch):
        self.modules.critic(batch[1]).square().mean().backward()
        self.optimizer_d.step()
        self.optimizer_d.zero_grad()
        (loss := self.loss_of(batch)).backward()
        if self.step % 2 == 0:
            self.optimizer_g.step()
            self.optimizer_g.zero_grad()
        return loss.detach()


@pytest.mark.parametrize("pair", [[BAD, BATCHES[0]], [BATCHES[0], BAD]])
def test_an_optimizer_that_accumulates_beside_one_that_does_not_loses_only_its_own_step(pair):
    brain = fit(AtTwoRates, [*BATCHES[:2], *pair, *BATCHES[2:]])
    assert_same(brain.modules.model, without_a_brain(AtTwoRates, BATCHES).modules.model)


def test_a_forgotten_optimizer_is_named_as_the_cause():
    class Forgetful(Simple):
        def init_optimizers(self):
            pass

        def all_optimizers(self):
            return []

    with pytest.raises(ValueError, match="There is no optimizer"):
        fit(Forgetful, BATCHES)


def test_an_optimizer_that_a_stages_hook_builds_resumes_exactly(tmp_path):
    class Late(Simple):
        def on_stage_start(self, stage, epoch):
            self.late = SGD(self.modules.parameters())

        def fit_batch(self, batch):
            loss = self.loss_of(batch)
            loss.backward()
            self.late.step()
            self.late.zero_grad()
            if self.global_step == self.hparams.stop:
                signal.raise_signal(signal.SIGTERM)
            return loss.detach()

    def command(folder, stop=None):
        brain = brain_with(Late, checkpointer=Checkpointer(tmp_path / folder), stop=stop)
        brain.fit(range(2), loader(BATCHES))
        return brain

    with pytest.raises(SystemExit):
        command("stopped", stop=len(BATCHES) + 2)
    assert_same(command("stopped").modules, command("whole").modules)


def test_rollback_answers_trouble_soon_after_a_change_of_optimizer():
    class Switching(Simple):
        def fit_batch(self, batch):
            if self.step == 3:
                self.optimizer = SGD(self.modules.parameters())
            return super().fit_batch(batch)

    brain = fit(Switching, [*BATCHES, *[BAD] * 4], recovery=Rollback(), optimizer_step_limit=100)
    assert_same(learnt(brain), learnt(without_a_brain(Switching, BATCHES[:3])))


# Ranks

ON_RANKS = [Simple, Separating, Adversarial, Scaling, Clipping, Declining, SecondScaler, Shared]


def with_faults_on_one_rank(rank):
    batches, results = make_batches(6, seed=rank), {}
    for style in ON_RANKS:
        results[style, "plain"] = learnt(without_a_brain(style, batches, wrap=DistributedDataParallel))
        results[style, "clean"] = learnt(fit(style, batches))
        for culprit in (0, 1):
            bad = with_fault(batches[0], "nan input") if rank == culprit else batches[0]
            results[style, culprit] = learnt(fit(style, [bad, *batches[:3], bad, bad, *batches[3:]]))
        brain = brain_with(style)
        with pytest.raises(TrainingDiverged, match="at step 10"):
            brain.fit(range(1), loader(batches + [bad] * 9))
        results[style, "lasting"] = learnt(brain)

    hard = (batches[0][0], batches[0][1] + 100 * rank)
    results["passed over"] = learnt(fit(Separating, [hard, *batches[:3], hard, *batches[3:]]))
    results["accumulated"] = [
        learnt(fit(Accumulating, each)) for each in (batches, [bad, batches[0], *batches, batches[0], bad])
    ]
    return results


@pytest.fixture(scope="module")
def on_ranks():
    return run_ranks(with_faults_on_one_rank, 2)


@pytest.mark.parametrize("style", ON_RANKS)
@pytest.mark.parametrize("case", ["plain", 0, 1, "lasting"])
def test_all_ranks_decide_alike(on_ranks, style, case):
    assert_same(on_ranks[0][style, case], on_ranks[0][style, "clean"])
    weights = slice(0, 4)  # Each rank has statistics of its own.
    assert_same(on_ranks[1][style, case][weights], on_ranks[0][style, "clean"][weights])
    assert_same(on_ranks[1][style, case][-2:], on_ranks[0][style, "clean"][-2:])


def test_a_finite_batch_that_one_rank_passes_over_is_skipped_by_all(on_ranks):
    for results in on_ranks:
        assert_same(results["passed over"], results[Separating, "clean"])


def test_ranks_skip_accumulated_batches_together(on_ranks):
    for results in on_ranks:
        assert_same(*results["accumulated"])
