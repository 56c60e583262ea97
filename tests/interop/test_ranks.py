"""Two real ranks. Starting them is slow, so each pair runs many cases, and the tests read their results."""

import logging
import logging.handlers
import math
import os

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.utils.distributed import run_on_main

import brain_core
from tests.interop.recipe import CHECKPOINTERS, Classifier, HandWritten, build, fit, learnt, utterances
from tests.ranks import free_port, run_ranks


class PastTheWrapper(Classifier):
    def compute_forward(self, batch, stage):
        encoder = self.modules.encoder
        self.modules["encoder"] = self.hparams.model[0]
        try:
            return super().compute_forward(batch, stage)
        finally:
            self.modules["encoder"] = encoder


class SavesOnMain(Classifier):
    def save(self, meta):
        run_on_main(super().save, args=[meta])


def dynamic(data):
    return {"batch_sampler": DynamicBatchSampler(data, 40, num_buckets=3, shuffle=False, batch_ordering="ascending")}


ORDERS = {
    "no sorting": ({}, lambda data: {"batch_size": 2}),
    "random": ({"sorting": "random"}, lambda data: {"batch_size": 2, "shuffle": False}),
    "ascending": ({"sorting": "ascending"}, lambda data: {"batch_size": 2, "shuffle": False}),
    "batch sampler": ({}, dynamic),
    "sorted batch sampler": ({"sorting": "ascending"}, dynamic),
}


def no_trials():
    """The passes of a trial would be among the batches that were seen."""
    return {"guards": [brain_core.DivergenceGuard(tolerance=math.inf)]}


def outcome(*brains):
    seen = [batch for brain in brains for batch in brain.hparams._seen]
    return {"seen": seen, "learnt": learnt(brains[-1]), "evaluated": brains[-1].hparams.evaluated}


def run_cases(rank, folder):
    def small(brain, data=None, **extra):
        return fit(brain, data, batch_size=2, **extra)

    results = {}
    for name, (hparams, kwargs) in ORDERS.items():
        for base in ("ours", "theirs"):
            brain = build(base, **hparams, **no_trials())
            results[name, base] = outcome(fit(brain, data := utterances(), **kwargs(data)))
    results["past the wrapper"] = outcome(small(build(task=PastTheWrapper, **no_trials())))
    results["hand-written"] = outcome(small(build(task=HandWritten, **no_trials())))
    for task in (Classifier, PastTheWrapper, HandWritten):
        results["trials", task.__name__] = outcome(small(build(task=task)))
    results["nan"] = outcome(small(build(salvage=False), utterances(damaged={9})))
    results["looped"] = outcome(small(build(), looped_nominal_epoch=4, ckpt_prefix="looped-"))
    own = utterances(24).filtered_sorted(key_test={"number": lambda number: number % 2 == rank})
    results["their looped"] = outcome(fit(build(), make_dataloader(own, batch_size=2, looped_nominal_epoch=4)))

    for checkpointer in CHECKPOINTERS:
        for case, first, data, extra in [
            ("nan", {"checkpointer": checkpointer}, utterances(damaged={9}), {}),
            ("looped", {"checkpointer": checkpointer}, None, {"looped_nominal_epoch": 4}),
            ("moved", {"base": "theirs"}, None, {}),
        ]:
            place = folder / f"{case}-{checkpointer}"
            both = {"folder": place, **({"salvage": False} if case == "nan" else {})}
            before = small(build(kill_after=10, ckpt_interval_steps=2, **both, **first), data, **extra)
            after = small(build(checkpointer=checkpointer, **both), data, **extra)
            results[case, checkpointer] = outcome(before, after)
        brain = small(build(task=SavesOnMain, folder=folder / f"main-{checkpointer}", checkpointer=checkpointer))
        results["on main", checkpointer] = len(brain.checkpointer.find_checkpoints(min_key="loss"))

    brain = build(folder=folder / "bare")
    del brain.checkpointer.recoverables["model"]
    saved = small(brain).checkpointer.find_checkpoint().paramfiles["head"]
    results["keys"] = sorted(torch.load(saved))
    results["names"] = (brain.rank, brain.distributed_launch, brain.modules.head.module is brain.hparams.model[1])

    logging.getLogger("brain_core").addHandler(log := logging.handlers.BufferingHandler(100))
    brain.make_dataloader(torch.utils.data.TensorDataset(torch.arange(4)), sb.Stage.TRAIN, batch_size=2)
    results["warnings"] = [record.getMessage() for record in log.buffer]

    os.environ["MASTER_PORT"] = str(brain_core.run_on_main(free_port))  # The old store may outlive one rank's exit.
    torch.distributed.destroy_process_group()
    brain_core.ddp_init_group(sb.parse_arguments(["train.yaml", "--device", "cpu"])[1])
    results["backend"] = torch.distributed.get_backend()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(run_cases, 2, tmp_path_factory.mktemp("ranks"), timeout=200)


def assert_alike(actual, expected, **tolerance):
    assert actual["seen"] == expected["seen"]
    torch.testing.assert_close(actual["learnt"], expected["learnt"], **tolerance)


@pytest.mark.parametrize("order", ORDERS)
def test_each_rank_gets_the_batches_that_speechbrain_would_give_it(ranks, order):
    for results in ranks:
        assert results[order, "ours"]["seen"] == results[order, "theirs"]["seen"]


@pytest.mark.parametrize("case", [("no sorting", "ours"), "past the wrapper", "hand-written"])
def test_training_has_speechbrains_numbers_even_past_the_ddp_wrapper(ranks, case):
    for results in ranks:
        assert_alike(results[case], results["no sorting", "theirs"])


@pytest.mark.parametrize("task", ["Classifier", "PastTheWrapper", "HandWritten"])
def test_trials_leave_speechbrains_numbers_as_they_are(ranks, task):
    for results in ranks:
        torch.testing.assert_close(results["trials", task]["learnt"], results["no sorting", "theirs"]["learnt"])


def test_a_nan_batch_on_one_rank_is_skipped_by_both(ranks):
    first, second = (results["nan"]["learnt"] for results in ranks)
    assert first["updates"] == first["noam"] == 15
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["looped", "their looped"])
def test_looped_epochs_split_the_data(ranks, case):
    first, second = (results[case]["seen"] for results in ranks)
    assert len(first) == len(second) == 12
    assert len({name for batch in first[:6] + second[:6] for name in batch}) == 24


@pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
@pytest.mark.parametrize("case", ["nan", "looped"])
def test_a_run_resumes_exactly_in_mid_epoch(ranks, case, checkpointer):
    for results in ranks:
        assert_alike(results[case, checkpointer], results[case], rtol=0, atol=0)


@pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
def test_a_run_checkpointed_under_speechbrains_brain_continues_in_mid_epoch(ranks, checkpointer):
    for results in ranks:
        assert_alike(results["moved", checkpointer], results["no sorting", "theirs"])


@pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
def test_a_recipe_may_save_inside_speechbrains_run_on_main(ranks, checkpointer):
    assert ranks[0]["on main", checkpointer] >= 2


def test_every_rank_validates_on_all_of_the_data(ranks):
    for results in ranks:
        assert results["random", "ours"]["evaluated"] == [f"utt{number}" for number in range(8)] * 3


def test_a_module_that_the_brain_registers_is_saved_without_its_wrapper(ranks):
    assert ranks[0]["keys"] == ["bias", "weight"]


def test_rank_and_the_inner_module_are_where_recipes_look(ranks):
    assert [results["names"] for results in ranks] == [(0, True, True), (1, True, True)]


def test_a_plain_data_set_does_not_lose_its_shuffling_in_silence(ranks):
    assert any("would shuffle" in message for message in ranks[0]["warnings"])


def test_ddp_init_group_ignores_the_parsers_default_backend(ranks):
    assert ranks[0]["backend"] == "gloo"
