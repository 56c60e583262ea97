"""What a plan does to modules, beside spreading them. The meta device and fake tensors stand in for accelerators."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from brain_core import Checkpointer, DataParallel, FullyShard
from brain_core.distributed.batch_norm import synchronise, unsynchronised
from brain_core.distributed.layout import Layout
from brain_core.distributed.mesh import Mesh
from tests.distributed.tasks import SGD, Net, brain_for, examples, plan_for, refusal, weights
from tests.ranks import run_ranks
from tests.tasks import assert_same, loader, make_batches, make_brain, mlp, plain_loop


def devices_after(plan, model, device="meta"):
    Layout(nn.ModuleDict({"model": model}), torch.device(device), plan)
    return [str(weight.device) for weight in model.parameters()]


def test_modules_go_to_the_device_unless_the_plan_keeps_their_own():
    assert set(devices_after(None, mlp())) == {"meta"}
    assert set(devices_after(DataParallel(keep_devices=True), mlp())) == {"cpu"}


def test_a_module_that_spans_accelerators_stays_on_them():
    with FakeTensorMode():
        model = nn.ParameterList(torch.empty(1, device=each) for each in ("cuda:0", "cuda:1", "cpu"))
        assert devices_after(None, model, "cuda:0") == ["cuda:0", "cuda:1", "cpu"]


def test_a_base_that_accelerate_has_offloaded_is_neither_moved_nor_initialised(tmp_path):
    def build():
        model = mlp(norm=False)
        model[0].requires_grad_(False)
        return model

    model, batches = build(), make_batches(3)
    pytest.importorskip("accelerate").disk_offload(model[0], tmp_path / "offload", torch.device("cpu"))
    make_brain(model, SGD, checkpointer=Checkpointer(tmp_path), max_grad_norm=None).fit(range(1), loader(batches))
    assert model[0].weight.is_meta
    assert_same(model[4], plain_loop(batches, build(), SGD)[0][4])


class Activated(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(4, affine=False)
        self.activation = nn.Tanh()

    def forward(self, x):
        return self.activation(super().forward(x))


@pytest.mark.parametrize(
    ("device", "wanted", "synced"), [("cuda", True, True), ("cuda", False, False), ("cpu", True, False)]
)
def test_batch_norm_keeps_its_subclass_its_hooks_and_its_identity_and_is_synchronised_if_asked(device, wanted, synced):
    layers = [Activated(), nn.BatchNorm1d(4, affine=False)]
    layers[1].register_forward_hook(lambda module, inputs, output: output * 2)
    modules = nn.ModuleDict({"model": nn.Sequential(*layers)})
    expected, inputs = copy.deepcopy(modules), make_batches(1)[0][0]
    DataParallel(sync_batchnorm=wanted).wrap(modules, Mesh(torch.device(device), 0, 2, 2, False, False), False)
    assert list(modules.model) == layers
    assert [isinstance(each, nn.SyncBatchNorm) for each in layers] == [synced] * 2
    assert_same(modules.model(inputs), expected.model(inputs))
    assert_same(modules, expected)
    assert type(pickle.loads(pickle.dumps(layers[0]))) is type(layers[0])


def normalise():
    layer, inputs = Activated(), make_batches(1)[0][0]
    synchronise(layer)
    with unsynchronised(layer):
        alone = layer(inputs)
    return alone, refusal(lambda: layer(inputs))


def place_shards():
    from torch.distributed.fsdp import fully_shard

    own = Net()
    fully_shard(own.head)
    return [devices_after(*each) for each in ((plan_for("tp"), Net()), (FullyShard(), Net()), (None, own))]


def fit_past_ddp(batch_size):
    """As a module does whose weights are on two kinds of device."""
    model = Net()
    model.elsewhere = nn.Linear(1, 1, device="meta").requires_grad_(False)
    vars(model.elsewhere)["_hf_hook"] = None
    brain = brain_for("ddp", model)
    brain.fit(range(1), examples(8), train_loader_kwargs={"batch_size": batch_size})
    return brain.modules.model is model, weights(brain)[:-2]


def do_everything(rank):
    return {"normalised": normalise(), "placed": place_shards(), "past ddp": fit_past_ddp(2)}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(do_everything, 2)


def test_a_subclass_reaches_the_synchronised_pass_except_when_it_is_to_run_alone(ranks):
    for alone, message in (results["normalised"] for results in ranks):
        assert_same(alone, Activated()(make_batches(1)[0][0]))
        assert "SyncBatchNorm expected input tensor to be on GPU" in message


def test_nothing_goes_to_the_device_before_it_is_sharded_and_the_users_shards_stay(ranks):
    for sliced, sharded, own in (results["placed"] for results in ranks):
        assert set(sliced + sharded) == {"cpu"}
        assert own == ["meta"] * 12 + ["cpu"] * 2


def test_a_module_on_two_kinds_of_device_is_averaged_without_ddp(ranks):
    for is_bare, trained in (results["past ddp"] for results in ranks):
        assert is_bare
        assert_same(trained, fit_past_ddp(4)[1], 1e-5)
