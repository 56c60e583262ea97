"""A model from the meta device is the one that an ordinary build gives, though no rank ever holds it whole."""

import gc
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.speed.allocator import fix_allocator
from brain_core import Checkpointer, FullyShard, MasterWeights
from tests.distributed.tasks import SGD, Block, Net, Recording, brain_for, examples, plan_for, refusal, weights
from tests.ranks import run_ranks
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, mlp, plain_loop, warnings_in

PLANS = ["ddp", "fsdp", "tp", "replicas by shards", "shards by slices"]


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


class Awkward(nn.Module):
    """It has sizes that no mesh divides, shared weights, and the initialisers that go wrong on a shard."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=5)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.gates = nn.Linear(4, 9)
        self.attention = nn.MultiheadAttention(4, 2)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.empty(1))
        self.register_buffer("order", torch.empty(4, dtype=torch.long), persistent=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        self.embedding.reset_parameters()
        first, second, _ = self.gates.weight.chunk(3)
        nn.init.orthogonal_(first)
        second.mul_(2)
        self.gates.bias.data[3:6] = 1
        for block in self.blocks:
            nn.init.trunc_normal_(block.down.weight, std=0.02)
        self.scale.copy_(torch.tensor([0.5]))
        self.order = torch.randperm(4)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def state_of(brain):
    return weights(brain), list(brain.modules.buffers())


def initialise(rank, plan):
    torch.manual_seed(rank)
    brain = brain_for(plan, on_meta(Awkward))
    brain.on_fit_start()
    return state_of(brain)


class Loading(Recording):
    def init_weights(self):
        self.hparams.load(self.modules.model)


def from_file(folder, model):
    model.load_state_dict(torch.load(folder / "model.pt", mmap=True))


def from_safetensors(folder, model):
    import torch.distributed.checkpoint as dcp

    once = dict(model.named_parameters()) | dict(model.named_buffers())
    saved = {key: value for key, value in model.state_dict().items() if key in once}
    dcp.load(saved, storage_reader=dcp.HuggingFaceStorageReader(folder / "safetensors"))


def from_checkpoint(folder, model):
    Checkpointer(folder / "checkpoints", {"model": model}).recover_if_possible()


SOURCES = [from_file, from_safetensors, from_checkpoint]


def save_everywhere(model, folder):
    from safetensors.torch import save_file

    (folder / "safetensors").mkdir(parents=True)
    torch.save(model.state_dict(), folder / "model.pt")
    save_file(model.state_dict(), folder / "safetensors/model.safetensors")
    Checkpointer(folder / "checkpoints", {"model": model}).save_checkpoint()


def fit(plan, model, batch_size, epochs=1, cls=Recording, **settings):
    brain = brain_for(plan, model, cls, **settings)
    brain.fit(range(epochs), examples(16), train_loader_kwargs={"batch_size": batch_size})
    return weights(brain)


class Offset(Net):
    """Nothing but its constructor gives its own parameter a value."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return super().forward(x) + self.offset.sum()


def resume(plan, folder):
    fit(plan, Offset(), 4, checkpointer=Checkpointer(folder))
    return fit(plan, on_meta(Offset), 4, epochs=2, checkpointer=Checkpointer(folder))


def misuse(folder):
    def in_part(model):
        from_file(folder, model)
        model.head.weight[0, 1] = torch.nan

    def assign(model):
        model.load_state_dict(torch.load(folder / "model.pt"), assign=True)

    def rebind(model):
        model.blocks[0].up.bias = nn.Parameter(torch.zeros(8))

    return {
        "shards of model.blocks.0.up.bias.": refusal(lambda: fit("tp", on_meta(Net), 8, cls=Loading, load=rebind)),
        "all of model.offset,": refusal(lambda: fit("shards by slices", on_meta(Offset), 4)),
        "all of model.head.weight,": refusal(lambda: fit("fsdp", on_meta(Net), 2, cls=Loading, load=in_part)),
        "without assign": refusal(lambda: fit("fsdp", on_meta(Net), 2, cls=Loading, load=assign)),
    }


class Wide(nn.Module):
    """Its weights take 128 MiB, in 64 matrices."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Pair() for _ in range(32))

    def forward(self, x):
        return sum(block(x) for block in self.blocks)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 1024, False), nn.Linear(1024, 512, False)

    def forward(self, x):
        return self.down(self.up(x))


def peak_mib(action):
    """How far the process's resident memory rises."""

    def read(field):
        return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024

    fix_allocator(keep_freed=False)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def peaks():
    def start(plan, build):
        brain_for(plan, build()).on_fit_start()

    found = {plan: peak_mib(partial(start, plan, partial(on_meta, Wide))) for plan in PLANS[3:]}
    return found | {"ordinary": peak_mib(partial(start, "shards by slices", Wide))}


def do_everything(rank, folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    sliced, offload = "shards by slices", CPUOffloadPolicy(pin_memory=False)
    own = Net()
    fully_shard(own.blocks[0], offload_policy=offload)
    return {
        "initialised": {plan: initialise(rank, plan) for plan in PLANS},
        "trained": [
            fit("ddp", on_meta(Net), 2),
            fit(plan_for("replicas by shards", offload_policy=offload), on_meta(Net), 2),
            fit(sliced, on_meta(Net), 4, opt_class=MasterWeights(SGD)),
        ],
        "own shards": (refusal(lambda: fit("ddp", own, 2)), fit(FullyShard(), own, 2)),
        "loaded": [fit(sliced, on_meta(Net), 4, cls=Loading, load=partial(load, folder)) for load in SOURCES],
        "resumed": resume(sliced, folder / "resumed"),
        "misuse": misuse(folder),
        "peaks": peaks() if sys.platform == "linux" else None,
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta")
    save_everywhere(Net(seed=5), folder)
    return run_ranks(do_everything, 4, folder, timeout=400)


@pytest.mark.parametrize("plan", PLANS)
def test_every_plan_initialises_to_the_bits_of_an_ordinary_build_with_the_seed_of_rank_0(ranks, plan):
    torch.manual_seed(0)
    model = Awkward()
    for results in ranks:
        assert_same(results["initialised"][plan], (list(model.parameters()), list(model.buffers())))


def test_it_trains_as_one_process_does_with_offload_or_master_weights_too(ranks):
    assert_same([results["trained"] for results in ranks], [[fit(None, Net(), 8)] * 3] * 4, 1e-5)


def test_the_users_own_shards_are_kept_or_refused_with_the_plan_that_keeps_them(ranks):
    for message, trained in (results["own shards"] for results in ranks):
        assert "Set parallel to FullyShard()" in message
        assert_same(trained, fit(None, Net(), 8), 1e-5)


def test_pretrained_weights_load_from_a_file_from_safetensors_and_from_a_checkpoint(ranks):
    assert_same([results["loaded"] for results in ranks], [[fit(None, Net(seed=5), 8)] * 3] * 4, 1e-5)


def test_a_resume_fills_what_nothing_else_would(ranks):
    assert_same([results["resumed"] for results in ranks], [fit(None, Offset(), 8, epochs=2)] * 4, 1e-5)


def test_a_gap_in_one_shard_and_a_replaced_shard_are_refused_on_every_rank(ranks):
    assert [message for results in ranks for part, message in results["misuse"].items() if part not in message] == []


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_ranks_peak_memory_is_near_its_share(ranks):
    for peak in (results["peaks"] for results in ranks):
        print(peak)
        assert peak["ordinary"] > 120
        assert 56 < peak["replicas by shards"] < 64 + 12
        assert 24 < peak["shards by slices"] < 32 + 12


def test_one_process_trains_it_as_a_plain_loop_does_an_ordinary_model(caplog):
    model, batches = on_meta(mlp), make_batches(3)
    early = SGD(model.parameters())
    make_brain(model, lambda _: early, max_grad_norm=None).fit(range(1), loader(batches))
    assert_same(model, plain_loop(batches, mlp(), SGD)[0])
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_computes_with_its_new_weights(kind):
    model, inputs = on_meta(kind, 4, 3, 2), torch.ones(5, 4)
    torch.manual_seed(0)
    make_brain(model).on_fit_start()
    torch.manual_seed(0)
    assert_same(model(inputs)[0], kind(4, 3, 2)(inputs)[0])


def test_a_lazy_layer_is_refused_by_name():
    with pytest.raises(ValueError, match=r"model\.weight, model\.bias cannot be both lazy and on the meta device"):
        make_brain(nn.LazyLinear(1, device="meta"))


def test_the_documented_load_brings_a_models_buffers_too(tmp_path):
    from safetensors.torch import save_file

    trained = plain_loop(make_batches(3))[0]
    (tmp_path / "safetensors").mkdir()
    save_file(trained.state_dict(), tmp_path / "safetensors" / "model.safetensors")
    brain = make_brain(on_meta(mlp), cls=Loading, load=partial(from_safetensors, tmp_path))
    brain.on_fit_start()
    assert_same(brain.modules.model, trained)


def test_the_parts_that_have_values_keep_them():
    model = Net(seed=3)
    model.head = on_meta(nn.Linear, 4, 1)
    make_brain(model).on_fit_start()
    assert_same(model.blocks, Net(seed=3).blocks)
    assert model.head.weight.abs().max() <= 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.long, torch.uint8, torch.bool])
@pytest.mark.parametrize("way", ["fit", "evaluate", "predict"])
def test_a_buffer_that_nothing_sets_is_an_error(dtype, way):
    def run(load):
        model = mlp()
        model.register_buffer("table", torch.zeros(3, dtype=dtype, device="meta"), persistent=False)
        brain, data = make_brain(model, cls=Loading, load=load), loader(make_batches(1))
        uses = {"fit": partial(brain.fit, range(1)), "evaluate": brain.evaluate}
        uses.get(way, lambda data: [*brain.predict(data)])(data)

    assert "all of model.table, which began on the meta device" in refusal(lambda: run(lambda model: None))
    run(lambda model: model.table.zero_())


def test_a_plain_attribute_on_the_meta_device_is_an_error():
    model = on_meta(mlp)
    model[0].mask = on_meta(torch.ones, 3)
    assert "all of model.0.mask," in refusal(make_brain(model).on_fit_start)


def test_a_hook_that_leaves_out_the_default_start_gets_an_error():
    class Bare(Regressor):
        def on_fit_start(self):
            self.init_optimizers()

    assert "default on_fit_start" in refusal(lambda: make_brain(on_meta(mlp), cls=Bare).fit(range(1), examples(2)))


def test_a_load_that_comes_too_early_is_an_error_unless_it_assigns():
    model = on_meta(mlp)
    brain = make_brain(model)
    assert "would be lost" in refusal(lambda: model.load_state_dict(mlp(seed=4).state_dict()))
    model.load_state_dict(mlp(seed=4).state_dict(), assign=True)
    brain.on_fit_start()
    assert_same(model, mlp(seed=4))


def test_a_constructors_own_initialisation_is_not_lost_in_silence(caplog):
    model = on_meta(mlp)
    nn.init.zeros_(model[4].weight)
    make_brain(model).on_fit_start()
    assert [line.partition(" beyond")[0] for line in warnings_in(caplog)] == [
        "A constructor has written to model.4.weight"
    ]


def test_a_subclass_keeps_its_own_use_of_the_hooks_name():
    brain = make_brain(cls=type("Own", (Regressor,), {"init_weights": lambda self, needed: None}))
    brain.fit(range(1), loader(make_batches(2)))
    assert brain.optimizer_step == 2
