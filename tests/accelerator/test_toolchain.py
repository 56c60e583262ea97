"""The compiler and the process group, which the stand-in lacks. The CPU takes its place, with AOTAutograd and gloo."""

import contextlib
import math
import multiprocessing
import os
import pickle
import socket
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from brain_core import Checkpointer, DivergenceGuard, ddp_init_group, gather_from_ranks
from brain_core.update.grad_stats import GradStatsReducer
from tests.accelerator import stand_in
from tests.accelerator.test_step import Logging, logged
from tests.ranks import free_port
from tests.tasks import SGD, Regressor, assert_same, make_batches, mlp, train, with_fault

real_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def batches_with_a_nan():
    batches = make_batches(8)
    return [*batches[:4], with_fault(batches[4], "nan input"), *batches[5:]]


@real_devices
def test_a_compiled_run_equals_an_eager_one(device):
    eager = train(batches_with_a_nan(), mlp(), SGD, device=device)
    with mock.patch("torch.compile", partial(torch.compile, backend="aot_eager" if device == "cpu" else "inductor")):
        compiled = train(batches_with_a_nan(), mlp(), SGD, device=device, compile=True)
    assert compiled.skipped_steps == 1
    assert_same(compiled.modules, eager.modules, tolerance=1e-3)


@real_devices
def test_a_loss_that_is_compiled_into_a_graph_keeps_its_value(device, tmp_path):
    settings = {"backend": "aot_eager"} if device == "cpu" else {"mode": "reduce-overhead"}
    loss_of = torch.compile(lambda outputs, targets: (outputs - targets).square().mean(), **settings)

    class Graphed(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            torch.compiler.cudagraph_mark_step_begin()
            return loss_of(predictions, batch[1])

    hparams = {"device": device, "grad_accumulation_factor": 4, "log_interval": 1}
    for name, cls in (("eager", Regressor), ("graphed", Graphed)):
        train(make_batches(12), mlp(), SGD, cls, output_folder=tmp_path / name, **hparams)
    expected = logged(tmp_path / "eager", "train/loss")
    assert logged(tmp_path / "graphed", "train/loss") == pytest.approx(expected, rel=1e-3)


def compare_reading_through_an_all_reduce(device, folder):
    """One rank has no need of the all-reduce, so it is made to take the way of several."""

    def run(name):
        hparams = {"output_folder": folder / name, "grad_accumulation_factor": 2, "log_interval": 1, "checks": False}
        hparams |= {
            "salvage": False,
            "guards": [DivergenceGuard(tolerance=math.inf)],
        }  # Their reruns read too.
        brain = train(
            batches_with_a_nan(), mlp(), SGD, Logging, Checkpointer(folder / name / "saves"), device=device, **hparams
        )
        return brain.modules, [logged(folder / name, f"train/{key}") for key in ("loss", "grad_norm", "target")]

    alone = run("alone")
    with (
        mock.patch.object(GradStatsReducer, "read", GradStatsReducer._read_with_others),
        stand_in.recording() as record,
    ):
        together = run("together")
    assert_same(together[0], alone[0], tolerance=1e-5)
    assert_same(together[1], alone[1], tolerance=1e-5)
    return record


def as_the_only_rank(device, folder):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
    os.environ.update(place, **loopback, MASTER_PORT=str(free_port()))
    ddp_init_group({"device": device})
    assert {"cpu": "gloo", "cuda": "nccl"}[device] in dist.get_backend()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        compare_reading_through_an_all_reduce(device, folder)
    assert all_reduce.call_count == 4


@real_devices
def test_a_process_group_of_one_rank_trains_and_exits(device, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # Without tests/startup, Python tears everything down at exit.
    # A forked process would leave without running what is registered for the exit.
    rank = multiprocessing.get_context("spawn").Process(target=as_the_only_rank, args=(device, tmp_path))
    with contextlib.ExitStack() as stack:
        rank.start()
        stack.callback(rank.kill)
        rank.join(200)
        assert rank.exitcode == 0


@pytest.mark.parametrize("device", [stand_in.NAME])
def test_the_all_reduce_adds_no_wait_for_the_device(device, tmp_path):
    with mock.patch.object(dist, "all_reduce"):  # The sum over one rank.
        record = compare_reading_through_an_all_reduce(device, tmp_path)
    assert sum("host.py" in each for each in record.reads + record.blocking_uploads) == 4


def test_a_gathered_tensor_travels_without_its_senders_device(device):
    def from_both(values, value):
        values[:] = [pickle.loads(pickle.dumps(value))] * 2

    def pickling(tensor, protocol, reduce=torch.Tensor.__reduce_ex__):
        pickled.append(tensor.device.type)
        return reduce(tensor, protocol)

    pickled, loss = [], torch.tensor(3.0, device=device)
    with (
        mock.patch("brain_core.distributed.collectives.world_size", lambda: 2),
        mock.patch.object(dist, "all_gather_object", from_both),
        mock.patch.object(torch.Tensor, "__reduce_ex__", pickling),
    ):
        gathered = gather_from_ranks({"loss": loss})
    assert pickled == ["cpu"]
    assert [(each["loss"].item(), each["loss"].device) for each in gathered] == [(3.0, loss.device)] * 2
