"""Real signals: a stop is obeyed whatever the run is stuck in, and the user's processes do not notice our handlers."""

import collections
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, IterableDataset

from brain_core import Checkpointer, Stage, seed_everything, signals
from brain_core.callback import Callback
from tests.ranks import CONTEXT
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, mlp, state_of

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOPPED = 128 + signal.SIGTERM
BATCHES, NEVER, TIMEOUT = 6, 1000, 90


class Plan:
    """Calls ``action`` when ``point`` comes for the given time in a process."""

    def __init__(self, point=None, occurrence=1, action=None):
        self.moment, self.action, self.seen = (point, occurrence), action, collections.Counter()

    def reach(self, point):
        self.seen[point] += 1
        if (point, self.seen[point]) == self.moment:
            self.action()


class Batches(Dataset):
    def __init__(self, plan):
        self.plan, self.batches = plan, make_batches(BATCHES)

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        self.plan.reach("read")
        return self.batches[index]


class Stream(IterableDataset):
    def __init__(self, plan):
        self.batches = Batches(plan)

    def __iter__(self):
        return (self.batches[index] for index in range(BATCHES))


class Task(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        self.hparams._plan.reach("batch" if stage == Stage.TRAIN else "validation")
        return super().compute_objectives(predictions, batch, stage)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams._plan.reach("batch end")

    def on_stage_start(self, stage, epoch=None):
        self.hparams._plan.reach("stage start")

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams._plan.reach("stage end")


class Ending(Callback):
    def on_fit_end(self, run, error):
        run.hparams._plan.reach("fit end")


def save_note(plan, note, path):
    plan.reach("save")
    path.touch()


def run(folder, plan, data=Batches, context=None, callbacks=(), epochs=2, dropout=0.2, **options):
    seed_everything(3)
    checkpointer = Checkpointer(folder / "save")
    checkpointer.add_recoverable("note", nn.Identity(), lambda *_: None, partial(save_note, plan))
    options |= {"_plan": plan, "callbacks": list(callbacks)}
    brain = make_brain(mlp(dropout=dropout), cls=Task, checkpointer=checkpointer, **options)
    loading = {"batch_size": None, "num_workers": int(bool(context)), "multiprocessing_context": context}
    brain.fit(range(epochs), data(plan), loader(make_batches(2)), train_loader_kwargs=loading)
    return state_of(brain.modules), state_of(brain.optimizer), brain.global_step


def _child(folder, alive, plan, patience, deadline, settings):
    os.setsid()
    os.chdir(folder)
    os.environ["RUN"] = str(os.getpid())
    os.dup2(os.open("console", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    logging.basicConfig(level=logging.INFO)
    for number in STOPS:  # The tests may have been started with some ignored.
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signals.PATIENCE, signals.DEADLINE = patience, deadline
    torch.set_num_threads(1)
    run(folder, plan, **settings)


@contextlib.contextmanager
def started(folder, plan, patience=NEVER, deadline=NEVER, **settings):
    """A run in a session of its own, with a pipe that closes once it and all its forks have ended."""
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_child, args=(folder, writer, plan, patience, deadline, settings))
    process.start()
    writer.close()
    try:
        yield process, reader
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join(TIMEOUT)


def outcome(folder, plan, **settings):
    """The exit status and the console of a run, which must leave no fork behind."""
    with started(folder, plan, **settings) as (process, alive):
        process.join(TIMEOUT)
        console = (folder / "console").read_text()
        assert process.exitcode is not None and alive.poll(TIMEOUT), console
        return process.exitcode, console


def saved_steps(folder):
    return [checkpoint.meta["step"] for checkpoint in Checkpointer(folder / "save").list_checkpoints()]


def assert_resumes_exactly(folder, **settings):
    assert_same(run(folder, Plan(), **settings), run(folder / "whole", Plan(), **settings))


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_said(text, folder=Path()):
    return (folder / "console").exists() and text in (folder / "console").read_text()


def stop(number=signal.SIGTERM):
    os.killpg(int(os.environ["RUN"]), number)


def stop_and(then, number=signal.SIGTERM):
    stop(number)
    then()


def sleep_for_ever():
    time.sleep(NEVER)


def block_outside_python(library=ctypes.CDLL):
    """Wait for a mutex that this thread holds, which no signal interrupts. With PyDLL, no other thread runs."""
    lock, mutex = library(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    print("Blocking", file=sys.stderr, flush=True)
    lock(mutex)


# The user's processes


def dispositions():
    return [signal.getsignal(number) for number in STOPS], signal.pthread_sigmask(signal.SIG_BLOCK, ())


def use_a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.apply(dispositions) == ([signal.SIG_DFL, signal.default_int_handler, signal.SIG_DFL], set())
        pool.apply_async(sleep_for_ever)


def end_processes(method):
    for number in (signal.SIGTERM, signal.SIGUSR1):
        process = multiprocessing.get_context(method).Process(target=time.sleep, args=[NEVER])
        process.start()
        os.kill(process.pid, number)
        process.join()
        assert process.exitcode == -number


def end_programs():
    for number in STOPS:
        program = subprocess.Popen(["sleep", str(NEVER)])
        program.send_signal(number)
        assert program.wait() == -number


def end_a_fork():
    if not (child := os.fork()):
        sleep_for_ever()
    os.kill(child, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


def in_a_thread(action):
    thread = threading.Thread(target=lambda: (action(), Path("done").touch()))
    thread.start()
    thread.join()
    assert Path("done").exists()


CHILDREN = {
    "pool in a hook": ("stage end", use_a_pool, None),
    "fork in a hook": ("stage end", partial(end_processes, "fork"), None),
    "spawn in a hook": ("stage end", partial(end_processes, "spawn"), None),
    "fork in a thread": ("batch", partial(in_a_thread, end_a_fork), None),
    "program in a step beside workers": ("batch", end_programs, "fork"),
    "program in a worker": ("read", end_programs, "fork"),
    "fork in a worker": ("read", end_a_fork, "fork"),
    "program in a served worker": ("read", end_programs, "forkserver"),
}


@pytest.mark.parametrize("case", CHILDREN)
def test_the_users_processes_die_of_signals_and_the_run_does_not_notice(case, tmp_path):
    point, action, context = CHILDREN[case]
    plan = Plan(point, 1, partial(then_leave_a_mark, action))
    status, console = outcome(tmp_path, plan, context=context, epochs=1)
    assert status == 0 and "Got SIG" not in console, console
    assert (tmp_path / "mark").exists()


def then_leave_a_mark(action):
    action()
    Path("mark").touch()


def test_the_users_handlers_reach_a_fork_and_come_back_after_the_fit(tmp_path):
    def handler(*_):
        pass

    def look_from_a_fork():
        if not (child := os.fork()):
            os._exit(7 if signal.getsignal(signal.SIGUSR1) is handler else 1)
        seen.extend([signal.getsignal(signal.SIGUSR1) is handler, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])

    seen, earlier = [], signal.signal(signal.SIGUSR1, handler)
    try:
        before = dispositions()
        run(tmp_path, Plan("batch", 1, look_from_a_fork), context="fork")
        assert seen == [False, 7] and dispositions() == before
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def fork_a_child_that_exits_and_get_stuck():
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    stop_and(sleep_for_ever)


def test_a_fork_that_unwinds_through_the_fit_leaves_the_parent_listening(tmp_path):
    status, _ = outcome(tmp_path, Plan("batch", 3, fork_a_child_that_exits_and_get_stuck), patience=0.3)
    assert (status, saved_steps(tmp_path)) == (STOPPED, [2])


# A signal to the whole group


class SignalsOnArrival(Batches):
    """A spawned worker unpickles this before any set-up of ours has run."""

    def __setstate__(self, state):
        vars(self).update(state)
        stop()


def test_a_spawned_worker_outlives_a_signal_during_its_start_and_its_programs_do_not(tmp_path):
    script = (
        "from tests.resume.test_signals import *; from tests.resume.test_signals import _child\n"
        "plan = Plan('read', 1, partial(then_leave_a_mark, end_programs))\n"
        "_child(Path(sys.argv[1]), None, plan, NEVER, NEVER, {'data': SignalsOnArrival, 'context': 'spawn'})"
    )
    process = subprocess.Popen([sys.executable, "-c", script, tmp_path])
    try:
        assert process.wait(TIMEOUT) == STOPPED, (tmp_path / "console").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert saved_steps(tmp_path) == [1] and (tmp_path / "mark").exists()


def decode_through_a_signal():
    decoder = subprocess.Popen(["sleep", str(NEVER)])
    stop()
    raise OSError(f"the decoder ended with {decoder.wait()}")


def test_a_decoder_that_dies_with_the_group_costs_no_finished_step(tmp_path):
    status, console = outcome(tmp_path, Plan("read", 4, decode_through_a_signal))
    assert (status, saved_steps(tmp_path)) == (1, [3]) and f"the decoder ended with -{signal.SIGTERM:d}" in console
    assert_resumes_exactly(tmp_path)


def test_a_signal_after_the_last_step_still_stops_the_script(tmp_path):
    status, _ = outcome(tmp_path, Plan("fit end", 1, stop), callbacks=[Ending()])
    assert (status, saved_steps(tmp_path)) == (STOPPED, [6, 12])


# Runs that are stuck


def wait_for_a_pool_that_the_signal_kills():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(stop_and, [sleep_for_ever])


@pytest.mark.parametrize(
    ("point", "occurrence", "number", "step"),
    [
        ("read", 1, signal.SIGTERM, None),
        ("read", 4, signal.SIGTERM, 3),
        ("read", 7, signal.SIGUSR1, 6),
        ("batch end", 9, signal.SIGINT, 9),
        ("stage start", 2, signal.SIGTERM, 6),
        ("stage start", 3, signal.SIGTERM, 6),
        ("stage end", 1, signal.SIGTERM, 6),
        ("validation", 2, signal.SIGTERM, 6),
        ("stage end", 2, signal.SIGTERM, 6),
    ],
)
def test_what_is_stuck_is_given_up_and_the_finished_steps_are_saved(point, occurrence, number, step, tmp_path):
    plan = Plan(point, occurrence, partial(stop_and, sleep_for_ever, number))
    status, console = outcome(tmp_path, plan, patience=0.2)
    assert status == 128 + number, console
    assert f"Got {number.name}" in console and "is given up" in console and f"Stopped by {number.name}" in console
    assert saved_steps(tmp_path)[-1:] == ([step] if step else [])
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize(("window", "step"), [(1, 9), (2, 4)])
def test_a_step_that_is_given_up_half_way_is_made_again_from_its_first_batch(window, step, tmp_path):
    settings = {"dropout": 0.0, "grad_accumulation_factor": window}  # What the step has drawn is not put back.
    status, _ = outcome(tmp_path, Plan("batch", 10, partial(stop_and, sleep_for_ever)), patience=0.2, **settings)
    assert (status, saved_steps(tmp_path)[-1]) == (STOPPED, step)
    assert_resumes_exactly(tmp_path, **settings)


def test_a_hook_that_waits_for_a_pool_which_the_signal_has_killed_is_given_up(tmp_path):
    status, _ = outcome(tmp_path, Plan("stage end", 1, wait_for_a_pool_that_the_signal_kills), patience=0.2)
    assert (status, saved_steps(tmp_path)) == (STOPPED, [6])


@pytest.mark.parametrize("stuck", [sleep_for_ever, partial(block_outside_python, ctypes.PyDLL)], ids=["Python", "C"])
def test_a_worker_that_is_stuck_holds_up_neither_the_save_nor_the_exit(stuck, tmp_path):
    plan = Plan("read", 4, partial(stop_once_the_run_waits, stuck))
    status, console = outcome(tmp_path, plan, patience=0.2, context="fork", callbacks=[Narrator()])
    assert (status, saved_steps(tmp_path)) == (STOPPED, [3]) and "Traceback" not in console, console
    assert_resumes_exactly(tmp_path, context="fork")


class Narrator(Callback):
    def on_step_end(self, run, step):
        print(f"Step {run.global_step} has ended", file=sys.stderr, flush=True)


def stop_once_the_run_waits(stuck):
    wait_for(partial(has_said, "Step 3 has ended"))
    time.sleep(0.5)
    stop_and(stuck)


def test_a_resume_that_reads_past_old_batches_stops_and_keeps_its_place(tmp_path):
    assert outcome(tmp_path, Plan("batch", 4, stop), data=Stream)[0] == STOPPED
    status, console = outcome(tmp_path, Plan("read", 2, partial(stop_and, sleep_for_ever)), data=Stream, patience=0.2)
    assert (status, saved_steps(tmp_path)) == (STOPPED, [4])
    assert "4 batches of this epoch are loaded again" in console and "Stopped by SIGTERM at step 4" in console
    assert_resumes_exactly(tmp_path, data=Stream)


def test_a_signal_is_acknowledged_while_the_step_is_outside_python(tmp_path):
    with started(tmp_path, Plan("batch", 2, block_outside_python)) as (process, _):
        wait_for(partial(has_said, "Blocking", tmp_path))
        process.terminate()
        wait_for(partial(has_said, "Got SIGTERM", tmp_path))
        assert process.is_alive()


def test_a_step_that_never_returns_to_python_ends_at_the_deadline(tmp_path):
    plan = Plan("batch", 9, partial(stop_and, block_outside_python))
    status, console = outcome(tmp_path, plan, patience=0.5, deadline=1, context="fork")
    assert (status, saved_steps(tmp_path)) == (STOPPED, [6]) and "ends without another save" in console
    assert_resumes_exactly(tmp_path, context="fork")


def block_while_logging():
    logging.root.handlers[0].acquire()
    stop_and(block_outside_python)


def test_the_deadline_holds_when_it_is_the_log_that_is_stuck(tmp_path):
    assert outcome(tmp_path, Plan("batch", 2, block_while_logging), deadline=0.2)[0] == STOPPED


def test_a_stuck_worker_whose_run_was_killed_obeys_sigterm(tmp_path):
    with started(tmp_path, Plan("read", 1, block_outside_python), context="fork") as (process, alive):
        wait_for(partial(has_said, "Blocking", tmp_path))
        process.kill()
        process.join(TIMEOUT)
        os.killpg(process.pid, signal.SIGTERM)
        assert alive.poll(TIMEOUT)


def interrupt_twice():
    stop(signal.SIGINT)
    wait_for(partial(has_said, "Got SIGINT"))
    stop_and(sleep_for_ever, signal.SIGINT)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    status, console = outcome(tmp_path, Plan("batch", 2, interrupt_twice))
    assert status == 1 and console.endswith("KeyboardInterrupt\n")


# Runs that are only slow


def test_a_slow_step_is_finished_and_saved(tmp_path):
    status, console = outcome(tmp_path, Plan("batch", 3, partial(stop_and, partial(time.sleep, 0.6))))
    assert (status, saved_steps(tmp_path)) == (STOPPED, [3]) and "given up" not in console
    assert_resumes_exactly(tmp_path)


class Slow(Batches):
    def __getitem__(self, index):
        time.sleep(0.5)
        return super().__getitem__(index)


def test_a_window_may_outlast_the_deadline_while_its_batches_keep_finishing(tmp_path):
    settings = {"data": Slow, "grad_accumulation_factor": BATCHES, "patience": 2, "deadline": 2}
    status, console = outcome(tmp_path, Plan("read", 1, stop), **settings)
    assert (status, saved_steps(tmp_path)) == (STOPPED, [1]), console


def outlast_the_deadline():
    signals.PATIENCE, signals.DEADLINE = 0.1, 0.2
    stop_and(partial(time.sleep, 1))
    signals.PATIENCE = signals.DEADLINE = NEVER


def test_a_save_may_outlast_the_deadline(tmp_path):
    status, console = outcome(tmp_path, Plan("save", 1, outlast_the_deadline))
    assert (status, saved_steps(tmp_path)) == (STOPPED, [6]) and "Stopped by SIGTERM at step 6" in console
    assert_resumes_exactly(tmp_path)


def stall_the_next_update():
    register_optimizer_step_post_hook(lambda *_: stop_and(partial(time.sleep, 1)))


def test_an_update_under_way_is_not_given_up(tmp_path):
    status, console = outcome(tmp_path, Plan("batch", 3, stall_the_next_update), patience=0.1)
    assert (status, saved_steps(tmp_path)) == (STOPPED, [3]), console
    assert_resumes_exactly(tmp_path)
