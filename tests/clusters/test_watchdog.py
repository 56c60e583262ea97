"""Each case is a real process, or two. They run side by side, since they mostly sleep."""

import contextlib
import faulthandler
import logging
import os
import re
import select
import sys
import threading
import time

import pytest
import torch

from brain_core import Callback, Checkpointer, DataParallel, Stage, TimerMonitor, Watchdog, run_on_main
from brain_core.callbacks import watchdog
from tests.clusters.job import EXAMPLES, finish, hang, hold_the_gil, start, start_ranks
from tests.tasks import HostReads, Regressor, assert_same, loader, make_batches, make_brain, mlp, plain_loop

TIMEOUT = 2.0
# Longer than either the thread or faulthandler would wait.
LONG = 2 * TIMEOUT + 1


def dawdle():
    time.sleep(LONG)


class Saved:
    def __init__(self, visit):
        self.visit = visit

    def state_dict(self):
        self.visit("save")
        return {}

    def load_state_dict(self, state):
        pass


class Visiting(Regressor):
    """Calls ``action`` the first time that ``culprit`` comes to ``point``."""

    def visit(self, point):
        if (self.rank, point) == self.hparams.where and self.global_step > 1:
            self.hparams.where = None
            self.hparams.action()

    def compute_forward(self, batch, stage):
        self.visit(stage.name)
        outputs = super().compute_forward(batch, stage)
        if outputs.requires_grad:
            outputs.register_hook(lambda _: self.visit("backward"))
        return outputs

    def on_fit_batch_end(self, *arguments):
        self.visit("batch end")

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.visit("stage end")


def watched(cls=Regressor, **hparams):
    return make_brain(cls=cls, callbacks=[Watchdog(timeout=TIMEOUT)], **hparams)


def visit(point, action, culprit=0):
    def collate(examples):
        brain.visit("data")
        return torch.utils.data.default_collate(examples)

    brain = watched(Visiting, checkpointer=Checkpointer("saved"), where=(culprit, point), action=action)
    brain.ckpt_interval_steps = 2
    brain.checkpointer.add_recoverable("saved", Saved(brain.visit))
    brain.fit(range(1), EXAMPLES, EXAMPLES, False, {"batch_size": 8, "collate_fn": collate}, {"batch_size": 48})
    brain.evaluate(EXAMPLES, test_loader_kwargs={"batch_size": 48})


def stuck_log():
    logging.root.addHandler(handler := logging.StreamHandler())
    handler.acquire()
    hang()


def endless_save():
    watchdog.ALLOWANCE = 1.0
    visit("save", hang)


def gil_after_a_save():
    class Stuck(Visiting):
        def on_fit_batch_start(self, batch, should_step):
            if self.global_step == 3:
                hold_the_gil()

    brain = watched(Stuck, checkpointer=Checkpointer("saved"), where=(0, "save"), action=dawdle, ckpt_interval_steps=2)
    brain.checkpointer.add_recoverable("saved", Saved(brain.visit))
    brain.fit(range(1), loader(make_batches(3)))


def long_validation(**hparams):
    """With a share each, rank 0 waits for all of rank 1's."""

    class Slow(Regressor):
        def evaluate_batch(self, batch, stage):
            time.sleep(LONG / 24 * (self.rank or not hparams))
            return super().evaluate_batch(batch, stage)

    watched(Slow, **hparams).fit(range(1), EXAMPLES, EXAMPLES, False, {"batch_size": 24}, {"batch_size": 1})


def long_test_on_one_rank():
    class Slow(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage is Stage.TRAIN:
                run_on_main(lambda: [time.sleep(LONG / 24) for _ in self.predict(EXAMPLES, {"batch_size": 2})])

    watched(Slow).fit(range(1), EXAMPLES, train_loader_kwargs={"batch_size": 24})


def long_compilation(slow_pass):
    """Only the last rank is slow. AOTAutograd compiles the backward pass when that first runs."""
    from torch._dynamo.backends.common import aot_autograd

    def compiler(name):
        def compile_graph(graph, inputs):
            if name == slow_pass and brain.rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
                dawdle()
                print("compiled slowly", flush=True)
            return graph

        return compile_graph

    class Compiled(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return square(predictions - batch[1]).mean()

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    square = torch.compile(lambda x: x * x, backend=backend)
    brain = watched(Compiled)
    brain.fit(range(1), EXAMPLES, train_loader_kwargs={"batch_size": 12})


def long_way_back():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for batch in make_batches(12):
                time.sleep(self.pause)
                yield batch

    for Stream.pause, limit in ((0, 10), (LONG / 10, 11)):
        brain = watched(checkpointer=Checkpointer("saved"), optimizer_step_limit=limit)
        brain.fit(range(1), loader(Stream()))
    assert brain.optimizer_step == 11


def other_work():
    brain = watched()
    brain.fit(range(1), loader(make_batches(2)))
    for _ in brain.predict(loader(make_batches(1))):
        dawdle()


def fork_that_exits():
    if not (child := os.fork()):
        faulthandler.cancel_dump_traceback_later()  # As Python does at its exit.
        os._exit(0)
    os.waitpid(child, 0)


ALONE = {
    "forward": (visit, "TRAIN", hang),
    "backward": (visit, "backward", hang),
    "data": (visit, "data", hang),
    "hook": (visit, "stage end", hang),
    "validation": (visit, "VALID", hang),
    "test": (visit, "TEST", hang),
    "stuck log": (visit, "TRAIN", stuck_log),
    "endless save": (endless_save,),
    "gil": (visit, "TRAIN", hold_the_gil),
    "gil after a save": (gil_after_a_save,),
    "long validation": (long_validation,),
    "long save": (visit, "save", dawdle),
    "long compilation": (long_compilation, "backward"),
    "long way back": (long_way_back,),
    "other work": (other_work,),
    "fork": (visit, "TRAIN", fork_that_exits),
}


def long_share():
    long_validation(parallel=DataParallel(shard_evaluation=True))


def stalled_stream():
    def stream():
        yield from make_batches(2)
        if brain.rank:
            hang()

    brain = watched()
    brain.fit(range(1), stream())


TOGETHER = {
    "one rank's stream": (stalled_stream,),
    "one rank's data": (visit, "data", hang, 1),
    "one rank before a save": (visit, "batch end", hang, 1),
    "one rank's gil": (visit, "TRAIN", hold_the_gil, 1),
    "one rank's long share": (long_share,),
    "one rank's long save": (visit, "save", dawdle, 0),
    "one rank's long compilation": (long_compilation, "forward"),
    "one rank's long prediction": (long_test_on_one_rank,),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each case, its processes' statuses and what each wrote."""
    results = {}
    for cases, launch in ((ALONE, lambda *case, folder: [start(*case, folder=folder)]), (TOGETHER, start_ranks)):
        folders = {name: tmp_path_factory.mktemp("case") for name in cases}
        running = {name: launch(*case, folder=folders[name]) for name, case in cases.items()}
        for name, processes in running.items():
            results[name] = finish(processes, 60), [path.read_text() for path in sorted(folders[name].glob("output*"))]
    return results


@pytest.mark.parametrize(
    ("case", "place"),
    [
        ("forward", "fit_batch, at step 2 and batch 2"),
        ("backward", "the backward pass, at step 2 and batch 2"),
        ("data", "the wait for a batch, at step 2 and batch 2"),
        ("hook", "a hook, at step 6"),
        ("validation", "evaluation, at step 6 and batch 1"),
        ("test", "evaluation, at step 6 and batch 1"),
        ("stuck log", "fit_batch, at step 2"),
        ("endless save", "a save, at step 2"),
    ],
)
def test_a_hang_ends_the_run_with_its_place_and_its_stacks(case, place, outcomes):
    [status], [output] = outcomes[case]
    assert status == 1
    assert f"It is in {place}" in output
    assert re.search(r"Thread MainThread of rank 0.*in visit\n.*in hang\n", output, re.DOTALL)
    assert output.count("\nThread ") == (1 if case == "test" else 2)  # One waits for signals.


@pytest.mark.parametrize("case", ["gil", "gil after a save"])
def test_a_hang_that_holds_the_gil_ends_the_run_too(case, outcomes):
    [status], [output] = outcomes[case]
    assert status == 1
    assert re.search(r"Timeout \(0:00:0.*in hold_the_gil\n", output, re.DOTALL)


@pytest.mark.parametrize(
    ("case", "waits", "stuck"),
    [
        ("one rank's data", "fit_batch, at step 3", "the wait for a batch, at step 2"),
        ("one rank's stream", "the wait for a batch", "the wait for a batch, at step 2"),
        ("one rank before a save", "a save", "fit_batch, at step 2"),
    ],
)
def test_every_rank_writes_its_stacks_and_names_the_one_that_is_behind(case, waits, stuck, outcomes):
    statuses, (first, second) = outcomes[case]
    assert statuses == [1, 1]
    assert re.search(f"Rank 0 is in {waits}.* It waits for rank 1, last seen in {stuck}", first)
    assert f"Rank 1 is behind, in {stuck}" in second
    assert "Thread MainThread of rank 0" in first
    assert "in hang\n" in second


def test_the_other_ranks_name_one_that_holds_the_gil(outcomes):
    statuses, (first, second) = outcomes["one rank's gil"]
    assert statuses == [1, 1]
    assert "It waits for rank 1" in first
    assert "in hold_the_gil\n" in second


@pytest.mark.parametrize("case", [*(name for name in ALONE | TOGETHER if "long" in name), "other work", "fork"])
def test_it_is_not_set_off_by(case, outcomes):
    statuses, outputs = outcomes[case]
    assert set(statuses) == {0}, "".join(outputs)
    assert ("compiled slowly" in outputs[-1]) == ("compilation" in case)


def with_a_stuck_worker():
    def collate(examples):
        if examples == [2]:
            os.write(os.open("alive", os.O_WRONLY), b"stuck")
            hang()
        return make_batches(1)[0]

    arguments = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
    watched().fit(range(1), [0, 1, 2], train_loader_kwargs=arguments)


def test_a_stuck_worker_ends_with_its_run(tmp_path):
    os.mkfifo(tmp_path / "alive")
    with open(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        assert finish([start(with_a_stuck_worker, folder=tmp_path)], 60) == [1]
        assert pipe.read(5) == b"stuck"
        assert select.select([pipe], [], [], 20)[0], "The worker still holds the pipe open."


def test_a_watched_run_is_the_plain_loop_and_leaves_no_thread():
    batches, threads = make_batches(5), threading.active_count()
    brain = make_brain(callbacks=[Watchdog()], monitors=[TimerMonitor()], max_grad_norm=None)
    with contextlib.suppress(TypeError):
        brain.fit(range(1), loader(["no batch"]))
    brain.fit(range(2), loader(batches))
    assert_same(brain.modules.model, plain_loop(batches, mlp(), epochs=2)[0])
    assert threading.active_count() == threads


def test_it_adds_a_few_python_calls_to_a_step_and_no_host_read(monkeypatch):
    def calls_and_reads(steps, callback):
        brain, calls = make_brain(callbacks=[callback]), []
        with HostReads(monkeypatch) as reads:
            sys.setprofile(lambda frame, event, _: calls.append(None) if event == "call" else None)
            try:
                brain.fit(range(1), loader(make_batches(steps)))
            finally:
                sys.setprofile(None)
        return torch.tensor([len(calls), reads.count])

    def per_step(kind):
        calls_and_reads(1, kind())  # What is done only once.
        monkeypatch.undo()
        short = calls_and_reads(2, kind())
        monkeypatch.undo()
        return (calls_and_reads(12, kind()) - short) / 10

    calls, reads = (per_step(Watchdog) - per_step(Callback)).tolist()
    assert calls <= 40
    assert reads == 0


@pytest.mark.parametrize("timeout", [0, -1, "15m", None, True, float("nan"), float("inf")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="Watchdog's timeout must be a finite number above 0"):
        Watchdog(timeout=timeout)
