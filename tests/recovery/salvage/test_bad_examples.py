"""A bad example costs only itself."""

import collections
import contextlib
import operator
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from brain_core import Checkpointer, Rollback, Salvage, TrainingDiverged
from brain_core.bad_examples import read_bad_examples
from brain_core.recovery.salvage.search import Fault, find_culprits
from tests.recovery.salvage.text import (
    CONTEXT,
    SGD,
    Speller,
    examples,
    filtered,
    fit,
    listed,
    loss_of,
    network,
    plain_loop,
    speller,
)
from tests.tasks import NAN, HostReads, assert_same, warnings_in

FP16 = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=1024.0)}
CAUSES = {
    "nan": "batch[0] holds NaN",
    "inf": "batch[0] holds inf",
    "loss": "its loss is not finite",
    "gradient": "its gradient is not finite",
}


def count_passes(model):
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize("size", [16, 64, 256])
@pytest.mark.parametrize("share", [0.01, 0.05])
@pytest.mark.parametrize("setting", ["plain", "accumulation", "fp16"])
@pytest.mark.sampled
def test_a_dirty_run_skips_nothing_and_equals_the_plain_loop_on_filtered_batches(tmp_path, size, share, setting):
    data, bad = examples(1500, share)
    accumulation, fp16 = 3 if setting == "accumulation" else 1, setting == "fp16"
    brain = speller(output_folder=tmp_path, grad_accumulation_factor=accumulation, **(FP16 if fp16 else {}))
    fit(brain, data, size)
    expected = plain_loop(data, filtered(data, bad, size), accumulation=accumulation, fp16=fp16)
    assert_same(brain.modules.model, expected, tolerance=1e-5 if accumulation > 1 else 0.0)
    assert brain.skipped_steps == 0 and brain.optimizer_step == -(-1500 // (size * accumulation))
    rows = {row["index"]: (row["cause"], row["step"]) for row in listed(tmp_path)}
    assert rows == {index: (CAUSES[kind], index // (size * accumulation) + 1) for index, kind in bad.items()}


class Stopping(Speller):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if should_step and self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("settings", [{}, {"grad_accumulation_factor": 2}, FP16])
def test_a_resumed_dirty_run_has_the_bits_and_the_list_of_an_uninterrupted_one(tmp_path, settings):
    def command(folder, stop=None):
        brain = speller(None, Stopping, Checkpointer(folder / "save"), output_folder=folder, stop=stop, **settings)
        return fit(brain, data, 64, epochs=2, shuffle=True)

    data, bad = examples(640, 0.05, kinds=("nan", "nan", "nan", "loss"))
    whole = command(tmp_path / "whole")
    for stop in (1, 7):
        with pytest.raises(SystemExit):
            command(tmp_path / "parts", stop)
    assert_same(command(tmp_path / "parts").modules, whole.modules)
    assert listed(tmp_path / "parts") == listed(tmp_path / "whole")
    assert sorted(row["index"] for row in listed(tmp_path / "whole")) == sorted(bad)


@pytest.mark.parametrize("settings", [{}, {"grad_accumulation_factor": 3}, {"precision": "fp16"}])
def test_a_clean_run_keeps_its_bits_and_an_overflow_is_no_bad_example(tmp_path, settings):
    data, _ = examples(320)
    settings = {**settings, "scaler_factory": partial(torch.amp.GradScaler, init_scale=2.0**22)}
    with_it = fit(speller(output_folder=tmp_path, **settings), data, 16, shuffle=True)
    without = fit(speller(salvage=False, **settings), data, 16, shuffle=True)
    assert_same(with_it.modules, without.modules)
    assert with_it.scaler.get_scale() == without.scaler.get_scale()
    assert with_it.skipped_steps == without.skipped_steps
    assert (with_it.skipped_steps > 0) == ("precision" in settings)
    assert not (tmp_path / "bad_examples.jsonl").exists()


def test_a_clean_run_makes_no_more_host_reads(monkeypatch):
    def reads(salvage):
        brain = speller(salvage=salvage)
        with HostReads(monkeypatch) as counter:
            fit(brain, examples(320)[0], 16)
        monkeypatch.undo()
        return counter.count

    assert reads(Salvage()) == reads(None)


def test_once_nan_inputs_have_proved_fatal_they_cost_no_extra_pass():
    data, bad = examples(2560, 0.02, kinds=("nan",))
    sizes = count_passes(model := network())
    fit(speller(model), data, 256)
    assert sizes[-7:] == [len(rows) for rows in filtered(data, bad, 256)[-7:]]


class Masking(Speller):
    """The fourth field has NaN for a missing label, and the fifth is an additive mask."""

    def compute_objectives(self, predictions, batch, stage):
        known = ~batch[3].isnan()
        extra = (predictions[:, 0] - batch[3].nan_to_num()).square() * known
        return loss_of(predictions + batch[4], batch) + extra.mean()


def test_non_finite_values_that_do_no_harm_are_not_dropped(tmp_path):
    data, bad = examples(1280, 0.03, kinds=("nan",))
    labels, mask = torch.zeros(1280), torch.zeros(1280, 128)
    labels[[*bad, *range(0, 1280, 40)]], mask[::3, 0] = NAN, -torch.inf
    fit(speller(cls=Masking, output_folder=tmp_path), TensorDataset(*data.tensors, labels, mask), 64)
    assert sorted(row["index"] for row in listed(tmp_path)) == sorted(bad)


class Ignoring(Speller):
    def compute_objectives(self, predictions, batch, stage):
        return nn.functional.cross_entropy(predictions, batch[1]) + 0 * (1 / batch[2][:, 0]).sum()


def test_an_example_whose_loss_is_undefined_only_when_alone_is_not_blamed(tmp_path):
    data, _ = examples(16, [4], kinds=("loss",))
    data.tensors[1][[5, 6, 7]] = -100
    fit(speller(cls=Ignoring, output_folder=tmp_path), data, 16)
    assert [row["index"] for row in listed(tmp_path)] == [4]


@pytest.mark.parametrize("bad", [[0], [3], [1, 6]])
def test_batches_of_one_in_a_window_are_dropped_whole(bad):
    class Counting(Speller):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.hparams.updates += should_step

    data, bad = examples(8, bad)
    brain = fit(speller(network(norm=False), Counting, grad_accumulation_factor=4, updates=0), data, 1)
    expected = plain_loop(data, filtered(data, bad, 1), network(norm=False), accumulation=4)
    assert_same(brain.modules.model, expected, tolerance=1e-6)
    assert brain.hparams.updates == 2


def test_ready_batches_that_a_collator_hands_on_are_salvaged(tmp_path):
    data, bad = examples(64, [5, 40])
    brain = speller(output_folder=tmp_path)
    fit(brain, [data[rows] for rows in filtered(data, {}, 16)], 1, collate_fn=operator.itemgetter(0))
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 16)))
    assert [(row["index"], row["batch"], row["row"]) for row in listed(tmp_path)] == [(None, 1, 5), (None, 3, 8)]


def test_the_short_last_window_of_a_stream_is_salvaged():
    data, bad = examples(80, [70])
    brain = speller(network(dropout=0.0), grad_accumulation_factor=3)
    brain.fit(range(1), (data[start : start + 16] for start in range(0, 80, 16)))
    expected = plain_loop(data, filtered(data, bad, 16), network(dropout=0.0), accumulation=3)
    assert_same(brain.modules.model, expected, tolerance=1e-6)


def test_draws_from_pythons_and_numpys_generators_are_made_again():
    class Noisy(Speller):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0] * random.random() + np.random.rand())

    def run(batches):
        random.seed(0), np.random.seed(0)
        brain = speller(cls=Noisy)
        brain.fit(range(1), DataLoader(batches, batch_size=None))
        return brain.modules

    data, bad = examples(64, [3, 40])
    assert_same(run([data[rows] for rows in filtered(data, {}, 16)]), run([data[r] for r in filtered(data, bad, 16)]))


def test_a_step_that_writes_to_its_batch_gets_a_fresh_one_each_time():
    class Scaling(Speller):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0].mul_(2))

    data, bad = examples(64, [3, 40], kinds=("loss",))
    brain = fit(speller(cls=Scaling), data, 16)
    data.tensors[0].mul_(2)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 16)))


class Meter:
    def __init__(self):
        self.values = []

    def append(self, value):
        self.values.append(value)


class Tallying(Speller):
    def on_stage_start(self, stage, epoch=None):
        import torchmetrics

        self.seen, self.losses, self.sums = 0, [], {"inputs": torch.zeros(())}
        self.mean, self.hparams.meter = torchmetrics.MeanSquaredError(), Meter()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def on_fit_batch_start(self, batch, should_step):
        self.optimizer._opt_called = True
        self.schedule.step()

    def compute_objectives(self, predictions, batch, stage):
        self.seen += len(predictions)
        self.sums["inputs"] += batch[0].sum()
        self.mean.update(predictions[:, 0].detach(), batch[0][:, 0])
        self.hparams.meter.append(len(predictions))
        self.hparams.sizes.append(len(predictions))
        self.log("size", len(predictions))
        return loss_of(predictions, batch)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.losses.append((self.step, loss.item(), should_step))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_extra_passes_leave_no_trace_in_logs_attributes_metrics_or_schedules(accumulation):
    class Rows:
        def log_metrics(self, values, step):
            rows.append({name: values[name] for name in ("train/size", "train/loss", "train/lr") if name in values})

    def traces(batches):
        brain = speller(cls=Tallying, grad_accumulation_factor=accumulation, loggers=[Rows()], log_interval=1, sizes=[])
        brain.fit(range(1), DataLoader(batches, batch_size=None))
        logged, rows[:] = list(rows), []
        return (
            logged,
            brain.seen,
            brain.losses,
            brain.sums,
            brain.mean.compute(),
            brain.hparams.meter.values + brain.hparams.sizes,
        )

    rows, (data, bad) = [], examples(96, [20, 21, 40, 90])
    dirty, clean = ([data[rows] for rows in filtered(data, each, 16)] for each in ({}, bad))
    torch.testing.assert_close(traces(dirty), traces(clean))


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random])
def test_what_the_loader_has_drawn_or_taken_inside_a_window_is_not_undone(draw):
    class Noisy(Speller):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0] * draw())

    def stream():
        while brain.queue:
            drawn.append((brain.queue.popleft(), draw()))
            brain.taken += 1
            yield data[drawn[-1][0] : drawn[-1][0] + 16]

    drawn, (data, _), brain = [], examples(192, [3, 100]), speller(cls=Noisy, grad_accumulation_factor=4)
    brain.queue, brain.taken = collections.deque(range(0, 192, 16)), 0
    brain.fit(range(1), stream())
    assert [start for start, _ in drawn] == list(range(0, 192, 16)) and len({each for _, each in drawn}) == 12
    assert (brain.taken, brain.skipped_steps) == (12, 0)


def test_attributes_of_any_kind_are_survived_and_those_of_modules_are_put_back():
    class Odd(collections.OrderedDict):
        def __init__(self, needed):
            super().__init__(needed=needed)

    class Counting(nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    brain = speller(model := nn.Sequential(Counting(), network()))
    brain.odd, brain.meta, brain.expanded = Odd(1), torch.ones(2, device="meta"), torch.ones(1).expand(3)
    brain.nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    fit(brain, examples(96, [3, 40])[0], 16)
    assert (model[0].calls, brain.skipped_steps) == (6, 0)


@pytest.mark.parametrize("index", [3, 40])
def test_a_model_that_carries_a_state_between_batches_skips_as_before(caplog, index):
    class Carrying(Speller):
        state = None

        def compute_forward(self, batch, stage):
            outputs = self.modules.model(batch[0]) + (0 if self.state is None else self.state[: len(batch[0])])
            self.state = outputs.detach().nan_to_num(0, 0, 0)
            return outputs

    assert fit(speller(cls=Carrying), examples(96, [index])[0], 16).skipped_steps == 1
    assert "carries a state from one batch to the next" in caplog.text


def test_a_field_is_no_longer_dropped_on_sight_once_an_audit_finds_it_harmless(tmp_path):
    class Ignoring(Speller):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0].index_fill(1, torch.tensor([0]), 0))

    data, bad = examples(16 * 24, range(0, 16 * 24, 16), kinds=("nan",))
    data.tensors[0][16 * 16 + 1 :: 16, 0] = NAN
    fit(speller(cls=Ignoring, output_folder=tmp_path), data, 16)
    assert [row["index"] for row in listed(tmp_path)] == list(bad)


class TestPatience:
    @pytest.mark.parametrize(("steps", "size", "blamed"), [(range(3, 4), 16, []), (range(3, 99), 1, []), ((), 1, [5])])
    def test_a_fault_of_the_models_is_not_held_against_examples(self, tmp_path, steps, size, blamed):
        class Broken(Masking):
            def compute_objectives(self, predictions, batch, stage):
                return super().compute_objectives(predictions, batch, stage) * (NAN if self.global_step in steps else 1)

        data = TensorDataset(*examples(64, blamed)[0].tensors, torch.tensor([NAN, 0] * 32), torch.zeros(64, 128))
        with contextlib.suppress(TrainingDiverged):
            fit(speller(network(norm=False), Broken, output_folder=tmp_path), data, size)
        assert [each.index for each in read_bad_examples(tmp_path / "bad_examples.jsonl")] == blamed

    def test_examples_that_a_model_fails_on_as_it_blows_up_are_not_listed(self, tmp_path):
        class BlowingUp(Speller):
            def compute_objectives(self, predictions, batch, stage):
                losses = nn.functional.cross_entropy(predictions, batch[1], reduction="none")
                return (losses.square() * (1 + (self.global_step > 12) * 1e3) + overflow(self, batch)).mean()

        def overflow(brain, batch):
            return torch.where((batch[1] == ord("e")) & (brain.global_step > 13), torch.inf, 0.0)

        brain = fit(speller(cls=BlowingUp, output_folder=tmp_path, max_grad_norm=1.0), examples(64 * 16)[0], 64)
        assert brain.skipped_steps == 0 and not (tmp_path / "bad_examples.jsonl").exists()

    def test_lasting_nan_stops_the_run_as_it_does_without(self, tmp_path):
        class Broken(Speller):
            def compute_objectives(self, predictions, batch, stage):
                return loss_of(predictions, batch) * (NAN if self.global_step > 2 else 1)

        brain = speller(cls=Broken, output_folder=tmp_path)
        with pytest.raises(TrainingDiverged, match=r"step 6: the loss is nan\. That makes 4 non-finite"):
            fit(brain, examples(320)[0], 16)
        assert_same(brain.modules.model, plain_loop(data := examples(32)[0], filtered(data, {}, 16)))
        assert not (tmp_path / "bad_examples.jsonl").exists()

    def test_no_example_is_blamed_for_a_weight_that_spoils_only_some(self, tmp_path):
        class Embedding(Speller):
            def compute_forward(self, batch, stage):
                return self.modules.model(batch[1])

        model = nn.Embedding(128, 128)
        model.weight.data[ord("e")] = NAN
        with pytest.raises(TrainingDiverged, match="4 non-finite"):
            fit(speller(model, Embedding, output_folder=tmp_path), examples(1280)[0], 128)
        assert not (tmp_path / "bad_examples.jsonl").exists()

    @pytest.mark.parametrize(("count", "skips"), [(8, 0), (9, 1)])
    def test_a_batch_that_is_mostly_bad_is_skipped_and_its_nan_inputs_are_listed(self, tmp_path, count, skips):
        data, bad = examples(48, range(16, 16 + count), kinds=("nan",))
        assert fit(speller(output_folder=tmp_path), data, 16).skipped_steps == skips
        assert [row["index"] for row in listed(tmp_path)] == list(bad)

    def test_batches_that_stay_mostly_bad_stop_the_run(self):
        with pytest.raises(TrainingDiverged, match="4 non-finite"):
            fit(speller(), examples(640, 0.8, kinds=("nan",))[0], 64)

    def test_a_share_too_high_to_be_dirt_raises_the_alarm(self, tmp_path):
        data, _ = examples(1280, 0.3, kinds=("nan",))
        with pytest.raises(TrainingDiverged, match=r"step 10: Salvage has dropped \d+ of the last 640 .*bad_examples"):
            fit(speller(output_folder=tmp_path), data, 64)
        assert fit(speller(salvage=Salvage(max_share=0.4)), data, 64).optimizer_step == 20

    def test_that_alarm_does_not_have_rollback_lower_the_rate(self, caplog):
        data, _ = examples(64 * 60, range(64 * 30, 64 * 50, 2), kinds=("nan",))
        brain = fit(speller(recovery=Rollback(), salvage=Salvage(max_share=0.15)), data, 64)
        assert "is left as it is: the batches held non-finite values" in caplog.text
        assert brain.global_step == 60


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_exactly_the_culprits_within_its_bound(seed):
    draw = random.Random(seed)
    rows = list(range(draw.choice([1, 2, 3, 5, 16, 64, 256])))
    bad, suspects = (set(draw.sample(rows, draw.randint(0, len(rows)) // draw.choice([1, 8]))) for _ in range(2))
    trials = []

    def trial(part):
        trials.append(part)
        return Fault.LOSS if bad.intersection(part) else None

    assert set(find_culprits(rows, suspects, trial, most=len(rows))) == bad
    assert len(trials) <= 2 * len(rows)
    assert len(rows) == 1 or min(map(len, trials)) >= 2


class TestTheList:
    def test_it_has_ids_and_names_each_example_once(self, tmp_path, caplog):
        class Named(Speller):
            def compute_forward(self, batch, stage):
                return self.modules.model(batch["fields"][0])

            def compute_objectives(self, predictions, batch, stage):
                return loss_of(predictions, batch["fields"])

        data, _ = examples(64, [5, 50], kinds=("nan",))
        named = [{"id": f"é\n{index}", "fields": data[index]} for index in range(64)]
        fit(speller(cls=Named, output_folder=tmp_path), named, 16, epochs=3)
        place = {"cause": "batch['fields'][0] holds NaN", "stage": "train", "epoch": 0, "rank": 0}
        assert listed(tmp_path) == [
            {"id": "é\n5", "index": 5, "step": 1, "batch": 1, "row": 5, **place},
            {"id": "é\n50", "index": 50, "step": 4, "batch": 4, "row": 2, **place},
        ]
        assert warnings_in(caplog)[-1].startswith("This run dropped a bad example from a batch 6 time(s). The examples")

    @pytest.mark.parametrize("arguments", [{}, {"num_workers": 2}, {"generator": torch.Generator()}])
    def test_it_has_the_index_in_shuffled_data(self, tmp_path, arguments):
        data, bad = examples(160, 0.05)
        arguments = {"batch_size": 16, "shuffle": True, **arguments}
        brain = speller(output_folder=tmp_path)
        brain.fit(range(2), data, train_loader_kwargs=arguments)
        assert sorted(row["index"] for row in listed(tmp_path)) == sorted(bad)

    @pytest.mark.parametrize("shuffle", [False, True])
    def test_a_ready_loader_gives_the_index_only_if_it_reads_in_order(self, tmp_path, shuffle):
        data, bad = examples(70, [5, 50, 69])
        speller(output_folder=tmp_path).fit(range(1), DataLoader(data, 16, shuffle=shuffle))
        assert [row["index"] for row in listed(tmp_path)] == ([None] * 3 if shuffle else sorted(bad))

    def test_a_new_run_sets_the_old_list_aside_and_a_torn_line_costs_nothing_else(self, tmp_path):
        def command(bad, epochs, folder):
            brain = speller(checkpointer=Checkpointer(tmp_path / folder), output_folder=tmp_path)
            fit(brain, examples(32, bad)[0], 16, epochs)

        command([1], 1, "a")
        command([2], 1, "b")
        with (path := tmp_path / "bad_examples.jsonl").open("a") as file:
            file.write('{"id": nu')
        command([2, 3], 2, "b")
        assert '"index": 1' in (tmp_path / "bad_examples.1.jsonl").read_text()
        assert [line[:24] for line in path.read_text().splitlines()] == [
            '{"id": null, "index": 2,',
            '{"id": nu',
            '{"id": null, "index": 3,',
        ]


class TestHandWritten:
    class Own(Speller):
        def fit_batch(self, batch):
            try:
                with self.training_ctx:
                    loss = loss_of(self.modules.model(batch[0]), batch)
                self.scaler.scale(loss).backward()
                if self.step % self.hparams.every == 0:
                    self.scaler.unscale_(self.optimizer)
                    self.optimizers_step()
            except Exception:
                pytest.fail("The step has caught what unwinds it.")
            return loss

    @pytest.mark.parametrize("fp16", [False, True])
    def test_a_step_through_optimizers_step_is_salvaged(self, caplog, fp16):
        data, bad = examples(160, 0.05)
        brain = fit(speller(cls=self.Own, every=1, **(FP16 if fp16 else {})), data, 16)
        assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 16), fp16=fp16))
        assert "cannot split a training batch" in warnings_in(caplog)[0]

    def test_gradients_carried_from_an_earlier_window_are_not_lost_unannounced(self):
        assert fit(speller(cls=self.Own, every=2), examples(64, [20])[0], 16).skipped_steps == 1

    def test_a_gans_two_updates_are_both_made_from_the_good_examples(self):
        class Gan(Speller):
            def init_optimizers(self):
                self.optimizers_dict = {name: SGD(self.modules.model[name].parameters()) for name in "dg"}

            def fit_batch(self, batch):
                fake = self.modules.model.g(torch.randn(len(batch[0]), 2))
                self.backward((self.modules.model.d(fake.detach()) - self.modules.model.d(batch[0])).tanh().mean())
                self.optimizers_step("d")
                self.backward(loss := -self.modules.model.d(fake).tanh().mean())
                self.optimizers_dict["d"].zero_grad()
                self.optimizers_step("g")
                return loss

        def run(dropped):
            torch.manual_seed(0)
            brain = speller(nn.ModuleDict({"g": nn.Linear(2, CONTEXT), "d": nn.Linear(CONTEXT, 1)}), Gan)
            brain.fit(range(1), DataLoader([data[rows] for rows in filtered(data, dropped, 16)], batch_size=None))
            return brain.modules

        data, bad = examples(64, [3, 40], kinds=("nan",))
        assert_same(run({}), run(bad))


class TestTheKey:
    @pytest.mark.parametrize("value", [Salvage, partial(Salvage)])
    def test_one_that_was_not_built_is_refused(self, value):
        with pytest.raises(TypeError, match=r"!new:brain_core\.Salvage"):
            speller(salvage=value)

    @pytest.mark.parametrize("settings", [{"max_share": 0}, {"max_share": 20}, {"split": "no"}])
    def test_bad_settings_are_refused(self, settings):
        with pytest.raises(ValueError, match=f"Salvage's {next(iter(settings))} must be"):
            Salvage(**settings)
