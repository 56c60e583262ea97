"""Salvage with SpeechBrain's batches, metrics and normalisers, against SpeechBrain on the sound examples."""

import functools

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.batch import PaddedBatch
from speechbrain.processing.features import GlobalNorm, InputNormalization
from speechbrain.utils.metric_stats import MetricStats
from torch.utils.data import DataLoader

from brain_core import Salvage, SpikeGuard
from tests.interop.recipe import BASES, Classifier, assert_same, build, fit, utterances
from tests.recovery.salvage.text import listed

# The longest of its batch, two in one batch, and the last of all.
DAMAGED = (6, 9, 10, 23)


def batches(data, without=(), size=6):
    starts = range(0, len(data), size)
    rows = [[index for index in range(start, start + size) if index not in without] for start in starts]
    return DataLoader(data, batch_sampler=rows, collate_fn=PaddedBatch)


@pytest.mark.parametrize("rows", [[0, 2], [6, 1, 3], [4], [2, 2]])
def test_a_padded_batch_is_cut_to_what_collating_those_examples_gives(rows):
    data = utterances(7)
    examples = [{**data[index], "number": index, "words": ["a"] * index} for index in range(7)]
    whole, expected = PaddedBatch(examples), PaddedBatch([examples[row] for row in rows])
    cut = build().select_examples(whole, rows)
    assert type(cut) is PaddedBatch and (len(cut), cut.id, cut.words) == (len(rows), expected.id, expected.words)
    for key in ("sig", "label", "number"):
        torch.testing.assert_close(cut[key], expected[key], rtol=0, atol=0)
    assert cut.at_position(0) == expected.id and cut.to(torch.float64).sig.data.dtype == torch.float64
    assert len(whole) == 7 and whole.sig.data.dtype == torch.float32


def test_a_dirty_run_equals_speechbrains_on_the_filtered_batches(tmp_path):
    data = utterances(damaged=DAMAGED)
    ours = fit(build(salvage=Salvage(), output_folder=tmp_path), batches(data))
    theirs = fit(build("theirs"), batches(data, DAMAGED))
    assert_same(ours, theirs)
    assert ours.skipped_steps == 0
    assert [row["id"] for row in listed(tmp_path)] == [f"utt{number}" for number in DAMAGED]


class Scored(Classifier):
    """Keeps one tally on itself and one in hparams. Its bad examples are finite, so each needs a search."""

    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if stage == sb.Stage.TRAIN:
            self.stats = losses()

    def compute_objectives(self, predictions, batch, stage):
        if stage == sb.Stage.TRAIN:
            impossible = torch.tensor([int(name[3:]) in DAMAGED for name in batch.id])
            predictions = predictions.masked_fill(impossible[:, None], -torch.inf)
            for stats in (self.stats, self.hparams.stats):
                stats.append(batch.id, predictions, batch.label.data.squeeze(1))
        return super().compute_objectives(predictions, batch, stage)


def losses():
    return MetricStats(functools.partial(sb.nnet.losses.nll_loss, reduction="batch"))


def test_metric_stats_keep_no_trace_of_the_extra_passes():
    ours = fit(build(task=Scored, stats=losses(), salvage=Salvage()), batches(utterances()))
    theirs = fit(build("theirs", Scored, stats=losses()), batches(utterances(), DAMAGED))
    assert (len(ours.stats.ids), len(ours.hparams.stats.ids)) == (20, 60)
    for actual, expected in [(ours.stats, theirs.stats), (ours.hparams.stats, theirs.hparams.stats)]:
        assert (actual.ids, actual.scores) == (expected.ids, expected.scores)
        assert actual.summarize() == expected.summarize()
    assert_same(ours, theirs)


class Normalised:
    def compute_forward(self, batch, stage):
        feats, lens = batch.sig
        normalize = self.modules.normalize
        feats = normalize(feats, lens) if isinstance(normalize, InputNormalization) else normalize(feats)
        return self.modules.head(feats.tanh().mean(1)).log_softmax(-1)

    def compute_objectives(self, predictions, batch, stage):
        return sb.nnet.losses.nll_loss(predictions, batch.label.data.squeeze(1))


NORMALISERS = {
    "InputNormalization": (InputNormalization, ("glob_mean", "glob_std", "count")),
    "GlobalNorm": (functools.partial(GlobalNorm, length_dim=1), ("running_mean", "running_std", "weight")),
}


def normalised(name, loader, base="ours", **hparams):
    """The statistics and the weights after an epoch."""
    torch.manual_seed(1)
    make, statistics = NORMALISERS[name]
    modules = {"normalize": make(), "head": torch.nn.Linear(4, 2)}
    brain_class = type("Normalised", (Normalised, BASES[base]), {})
    brain = brain_class(modules, functools.partial(torch.optim.SGD, lr=0.1), hparams, {"device": "cpu"})
    brain.fit(range(1), loader, progressbar=False)
    return {key: getattr(modules["normalize"], key) for key in statistics} | modules["head"].state_dict()


@pytest.mark.parametrize("fill", [1e4, 1e20])
@pytest.mark.parametrize("name", NORMALISERS)
def test_with_spike_guard_a_fill_value_does_not_ruin_a_normaliser(name, fill, tmp_path):
    clean = utterances(48)
    data = [clean[index] for index in range(48)]
    data[32]["sig"][2, 1] = fill
    spread = NORMALISERS[name][1][1]
    without_example = normalised(name, batches(data, [32]), "theirs")
    assert not normalised(name, batches(data), "theirs")[spread].max() < 50 * without_example[spread].max()

    without_batch = DataLoader(data[:30] + data[36:], 6, collate_fn=PaddedBatch)
    guarded = normalised(name, batches(data), guards=[SpikeGuard()], salvage=False)
    torch.testing.assert_close(guarded, normalised(name, without_batch, "theirs"), rtol=0, atol=0)

    salvaged = normalised(name, batches(data), guards=[SpikeGuard()], salvage=Salvage(), output_folder=tmp_path)
    torch.testing.assert_close(salvaged, without_example, rtol=0, atol=0)
    assert [row["id"] for row in listed(tmp_path)] == ["utt32"]
