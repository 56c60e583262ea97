"""A batch that runs out of memory gives the whole batch's update."""

import contextlib
import functools
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, PaddedBatch, Salvage, Stage
from tests.recovery.salvage.text import Speller, examples, filtered, fit, listed, loss_of, network, plain_loop, speller
from tests.tasks import assert_same, warnings_in


class Ceiling(nn.Module):
    """Runs out of memory in the middle of a model. It takes the number of examples, or else what ``size`` says."""

    def __init__(self, most, when="forward"):
        super().__init__()
        self.most, self.when, self.size = most, when, None

    def forward(self, x):
        size = len(x) if self.size is None else self.size
        if self.when == "forward":
            self.check(size)
        elif x.requires_grad:
            x.register_hook(lambda _: self.check(size))
        return x

    def check(self, size):
        if size > self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")


def net(most=10**9, when="forward", norm=False):
    model = network(norm=norm, dropout=0.0)
    model[3] = Ceiling(most, when)
    return model


class Sized(Speller):
    """An example takes as much memory as ``hparams.sizes`` says of its letter, times the size of its batch."""

    def compute_forward(self, batch, stage):
        self.modules.model[3].size = len(batch[0]) * batch[2][:, 1].max().item()
        return super().compute_forward(batch, stage)


def with_long(count, lengths):
    data, _ = examples(count)
    for index, length in lengths.items():
        data.tensors[2][index, 1] = length
    return data


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("length", [2, 5, 16])
def test_the_update_is_the_whole_batchs(when, accumulation, length):
    data = with_long(90, {2: length, 20: length, 40: length, 85: length})
    brain = fit(speller(net(16, when), Sized, grad_accumulation_factor=accumulation), data, 16)
    expected = plain_loop(data, filtered(data, {}, 16), net(), accumulation=accumulation)
    assert_same(brain.modules.model, expected, tolerance=1e-6)
    assert (brain.optimizer_step, brain.skipped_steps) == (6 // accumulation, 0)
    whole = fit(speller(net(), Sized, grad_accumulation_factor=accumulation), data, 16)
    assert brain.avg_train_loss == pytest.approx(whole.avg_train_loss)


def test_parts_count_by_their_tokens():
    class Tokens(Speller):
        def batch_weight(self, batch):
            return (batch[1] != -100).sum()

        def compute_objectives(self, predictions, batch, stage):
            return nn.functional.cross_entropy(predictions, batch[1])

    data, _ = examples(32)
    data.tensors[1][[0, 1, 2, 3, 5, 20]] = -100
    assert_same(*(fit(speller(net(most), Tokens), data, 16).modules for most in (4, 16)), tolerance=1e-6)
    assert speller(net(4), Tokens).evaluate(data, test_loader_kwargs={"batch_size": 16}) == pytest.approx(
        speller(net(), Tokens).evaluate(data, test_loader_kwargs={"batch_size": 16})
    )


def test_fp16_and_bad_examples_in_a_batch_that_is_split():
    data, bad = examples(64, 0.1)
    scaler = lambda **settings: torch.amp.GradScaler(init_scale=1024.0, **settings)  # noqa: E731
    brain = fit(speller(net(5, "backward"), precision="fp16", scaler_factory=scaler), data, 16)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 16), net(), fp16=True), tolerance=1e-3)
    assert brain.skipped_steps == 0


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("index", [16, 21, 31])
def test_an_example_that_cannot_fit_alone_is_dropped_and_named(tmp_path, caplog, when, index):
    data = with_long(48, {index: 17})
    brain = fit(speller(net(16, when, norm=True), Sized, output_folder=tmp_path), data, 16)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {index}, 16), net(norm=True)))
    assert [(row["index"], row["cause"]) for row in listed(tmp_path)] == [(index, "it does not fit in memory alone")]
    assert f"Left out of step 2: index {index} (it does not fit in memory alone)." in warnings_in(caplog)


@pytest.mark.parametrize("most", [1, 2])
def test_bad_examples_are_found_where_hardly_any_fit_together(most):
    data, bad = examples(16, [2, 9], kinds=("nan", "gradient"))
    brain = fit(speller(net(most)), data, 8)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, 8), net()), tolerance=1e-6)


def test_batchnorm_is_never_given_a_part_of_one_example():
    brain = fit(speller(net(2, norm=True)), examples(3)[0], 3)
    assert (brain.optimizer_step, brain.modules.model[1].num_batches_tracked) == (1, 2)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("index", [0, 3])
def test_a_batch_of_one_that_cannot_fit_costs_only_itself(accumulation, index):
    data = with_long(6, {index: 17})
    brain = fit(speller(net(16), Sized, grad_accumulation_factor=accumulation), data, 1)
    expected = plain_loop(data, filtered(data, {index}, 1), net(), accumulation=accumulation)
    assert_same(brain.modules.model, expected, tolerance=1e-6)


@pytest.mark.parametrize(("count", "words"), [(64, "4 batch.es. in a row not one example"), (16, "no example of this")])
def test_a_model_for_which_nothing_fits_stops_the_run(count, words):
    with pytest.raises(torch.OutOfMemoryError, match=words) as caught:
        fit(speller(net(0)), examples(count)[0], 8)
    assert "CUDA out of memory" in str(caught.value.__cause__)
    with pytest.raises(torch.OutOfMemoryError, match="index 0 of test does not fit alone"):
        speller(net(0)).evaluate(examples(count)[0], test_loader_kwargs={"batch_size": 8})


class Fused(nn.Module):
    """Compiled, it has room for four examples. Eager, its temporaries leave room for none."""

    def __init__(self):
        super().__init__()
        self.compile(backend=lambda graph, inputs: functools.partial(self.run, graph), dynamic=True)

    def run(self, graph, *inputs):
        Ceiling(4).check(len(inputs[-1]))
        return graph(*inputs)

    def forward(self, x):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x * 1


def fused_net():
    model = net()
    model[3] = Fused()
    return model


def test_examples_that_fit_only_when_compiled_are_kept(tmp_path):
    data, _ = examples(32)
    brain = fit(speller(fused_net(), output_folder=tmp_path), data, 16)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 16), net()), tolerance=1e-6)
    assert not (tmp_path / "bad_examples.jsonl").exists()


@pytest.mark.parametrize(
    ("status", "is_memory"),
    [
        ("CUBLAS_STATUS_ALLOC_FAILED", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED", False),
    ],
)
def test_a_librarys_own_failure_to_allocate_is_answered_too(status, is_memory):
    class Library(Ceiling):
        def check(self, size):
            if size > self.most:
                raise RuntimeError(f"CUDA error: {status}")

    model = net()
    model[3] = Library(8)
    with contextlib.nullcontext() if is_memory else pytest.raises(RuntimeError, match=status):
        assert fit(speller(model), examples(16)[0], 16).optimizer_step == 1


def test_the_failed_passes_memory_is_freed_first():
    class Hoarding(Speller):
        def compute_forward(self, batch, stage):
            alive.append([reference() is not None for reference in held])
            cycle = [torch.zeros(3)]
            cycle.append(cycle)
            if len(batch[0]) > 8:
                held.append(weakref.ref(cycle[0]))
            return super().compute_forward(batch, stage)

    alive, held = [], []
    fit(speller(net(8), Hoarding), examples(16)[0], 16)
    assert alive[0] == [] and alive[1:] == [[False]] * (len(alive) - 1) and len(alive) > 2


@pytest.mark.parametrize("size", [2, 4, 16])
def test_garbage_that_has_grown_old_costs_no_example_and_no_further_split(size):
    class Littering(Speller):
        def compute_forward(self, batch, stage):
            if not held:
                cycle = [torch.zeros(3)]
                cycle.append(cycle)
                held.append(weakref.ref(cycle[0]))
                gc.collect()
            if held[0]() is not None:
                raise torch.OutOfMemoryError
            trained.append(len(batch[0]))
            return super().compute_forward(batch, stage)

    held, trained = [], []
    fit(brain := speller(net(8), Littering), examples(size)[0], size)
    assert brain.optimizer_step == 1 and trained[-2:] == [size // 2] * 2


class Scoring(Sized):
    def on_stage_start(self, stage, epoch=None):
        self.letters = []

    def compute_forward(self, batch, stage):
        self.letters += batch[1].tolist()
        return super().compute_forward(batch, stage)


def test_evaluation_is_split_and_counts_each_example_once():
    data, brain = with_long(40, {3: 5, 20: 16}), speller(net(16), Scoring)
    loss = brain.evaluate(data, test_loader_kwargs={"batch_size": 16})
    assert loss == pytest.approx(loss_of(net()(data[:][0]), data[:]).item())
    assert brain.letters == data.tensors[1].tolist()


@pytest.mark.parametrize("size", [1, 16])
def test_an_example_that_does_not_fit_is_never_left_out_of_a_score_or_a_prediction(size):
    data, brain, arguments = with_long(40, {20: 17}), speller(net(16), Sized), {"batch_size": size}
    for work in (
        lambda: brain.evaluate(data, test_loader_kwargs=arguments),
        lambda: brain.fit(range(1), with_long(4, {}), data, valid_loader_kwargs=arguments),
        lambda: list(brain.predict(data, arguments)),
    ):
        with pytest.raises(torch.OutOfMemoryError, match=r"the example at index 20 of .* does not fit alone") as caught:
            work()
        assert "CUDA out of memory" in str(caught.value.__cause__)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_prediction_is_split_and_keeps_its_order(shuffle):
    class Unlabelled(Scoring):
        def batch_weight(self, batch):
            raise KeyError("labels")

    data, brain = with_long(40, {3: 5, 20: 16}), speller(net(16), Unlabelled)
    brain.letters = []
    predictions = torch.cat(list(brain.predict(data, {"batch_size": 16, "shuffle": shuffle})))
    assert_same(predictions, net()(data[:][0]).detach(), tolerance=1e-6)
    assert sorted(brain.letters) == sorted(data.tensors[1].tolist())


def test_the_parts_of_a_padded_batch_lose_the_padding_that_made_it_too_big():
    class Padded(Speller):
        def compute_forward(self, batch, stage):
            self.modules.model[3].size = batch.sig.data.numel()
            return self.modules.model(batch.sig.data[:, :12])

        def compute_objectives(self, predictions, batch, stage):
            return nn.functional.cross_entropy(predictions, batch.letter)

    data, _ = examples(16)
    clips = [{"sig": x.repeat(10 if index == 5 else 1), "letter": y} for index, (x, y, _) in enumerate(data)]
    brain = fit(speller(net(130), Padded), clips, 16, collate_fn=PaddedBatch)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 16), net()), tolerance=1e-6)


class TestWhatIsNotSplit:
    def test_with_split_off(self):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA"):
            fit(speller(net(8), salvage=Salvage(split=False)), examples(16)[0], 16)

    def test_an_optimizer_that_runs_out(self):
        class Greedy(Speller):
            def clip_gradients(self, parameters, total_norm):
                raise torch.OutOfMemoryError("in the update")

        with pytest.raises(torch.OutOfMemoryError, match=r"^in the update"):
            fit(speller(net(), Greedy), examples(16)[0], 16)

    def test_a_batch_that_cannot_be_cut_and_the_run_resumes_from_before_it(self, tmp_path):
        def command(model, folder):
            brain = speller(model, Sized, Checkpointer(folder), grad_accumulation_factor=2)
            collate = lambda rows: (*torch.utils.data.default_collate(rows), torch.zeros(37))  # noqa: E731
            return fit(brain, with_long(96, {50: 2}), 16, collate_fn=collate)

        with pytest.raises(torch.OutOfMemoryError, match="Override select_examples"):
            command(net(16), tmp_path / "a")
        assert_same(command(net(), tmp_path / "a").modules, command(net(), tmp_path / "b").modules)

    def test_an_error_in_a_rerun_saves_the_finished_steps(self, tmp_path):
        class Failing(Sized):
            def compute_forward(self, batch, stage):
                if self.hparams.fails and stage == Stage.TRAIN and len(batch[0]) == 8:
                    raise KeyError("mine")
                return super().compute_forward(batch, stage)

        def command(folder, fails=False):
            brain = speller(net(16), Failing, Checkpointer(folder), grad_accumulation_factor=3, fails=fails)
            return fit(brain, with_long(96, {70: 2}), 16)

        with pytest.raises(KeyError):
            command(tmp_path / "a", fails=True)
        assert_same(command(tmp_path / "a").modules, command(tmp_path / "b").modules)


CAPPED = """
import resource, torch
from torch import nn
from tests.recovery.salvage.text import Speller, examples, filtered, fit, network, plain_loop, speller
from tests.tasks import assert_same

class Wasteful(Speller):
    def compute_forward(self, batch, stage):
        ballast = torch.empty(len(batch[0]), 40 * 2**20, dtype=torch.uint8)
        return super().compute_forward(batch, stage)

torch.set_num_threads(1)
(data, _), net = examples(48), lambda: network(norm=False, dropout=0.0)
fit(speller(net()), data, 16)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 250 * 2**20, resource.RLIM_INFINITY))
try:
    fit(speller(net(), Wasteful, salvage=False), data, 16)
except RuntimeError as error:
    print(error)
brain = fit(speller(net(), Wasteful), data, 16)
assert_same(brain.modules.model, plain_loop(data, filtered(data, {}, 16), net()), tolerance=1e-6)
whole = speller(brain.modules.model).evaluate(data, test_loader_kwargs={"batch_size": 16})
assert abs(brain.evaluate(data, test_loader_kwargs={"batch_size": 16}) - whole) < 1e-5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It caps the address space.")
def test_a_real_allocation_failure_under_a_memory_cap(request):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=request.config.rootpath, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "can't allocate memory" in done.stdout
    assert "Batch 1 of epoch 0 train ran out of memory, so its 16 examples run in 4 parts." in done.stderr


@pytest.mark.cuda
def test_a_real_allocation_failure_on_a_gpu():
    class Wasteful(Speller):
        def compute_forward(self, batch, stage):
            torch.empty(len(batch[0]), torch.cuda.mem_get_info()[1] // 6, dtype=torch.uint8, device="cuda")
            return super().compute_forward(batch, stage)

    data, _ = examples(48)
    brain = fit(speller(net(), Wasteful, device="cuda"), data, 16)
    assert_same(brain.modules.model.cpu(), plain_loop(data, filtered(data, {}, 16), net()), tolerance=1e-4)
