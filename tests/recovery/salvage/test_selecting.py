"""Cutting batches of every kind, and refusing to guess."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from brain_core import PaddedBatch
from tests.recovery.salvage.text import Speller, examples, filtered, fit, loss_of, network, plain_loop, speller
from tests.tasks import assert_same, warnings_in

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


def example(index):
    return {"id": f"u{index}", "x": torch.arange(index + 1.0), "n": index, "grid": torch.ones(7 - index, 2)}


COLLATORS = {
    "tensor": lambda rows: torch.tensor(rows),
    "pair": lambda rows: (torch.tensor(rows), torch.tensor(rows) * 2),
    "named": lambda rows: Pair(np.array(rows), torch.tensor(rows)),
    "nested": lambda rows: default_collate([{"a": {"b": (row, float(row))}, "id": f"u{row}"} for row in rows]),
    "shared": lambda rows: {"x": torch.tensor(rows), "task": "asr", "rate": 8, "none": None, "t": torch.tensor(2)},
    "record": lambda rows: Record(torch.tensor(rows), [str(row) for row in rows]),
    "clips": lambda rows: {"clips": [torch.ones(row + 7) for row in rows], "y": torch.tensor(rows)},
    "padded": lambda rows: PaddedBatch([example(row) for row in rows], padding_values={"x": -1}),
}


def plain(value):
    if isinstance(value, PaddedBatch | Record):
        return type(value), plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return (type(value), value.dtype, value.tolist()) if hasattr(value, "tolist") else value


@pytest.mark.parametrize("kind", COLLATORS)
@pytest.mark.parametrize(("count", "rows"), [(6, [0, 2, 3]), (6, [5, 5]), (2, [1]), (3, [0, 1, 2])])
def test_a_cut_batch_is_what_collating_those_examples_gives(kind, count, rows):
    collate = COLLATORS[kind]
    batch = collate(list(range(count)))
    assert plain(speller().select_examples(batch, rows)) == plain(collate(rows))
    assert plain(batch) == plain(collate(list(range(count))))


def test_a_list_that_may_hold_examples_or_fields_is_refused():
    with pytest.raises(TypeError, match="may hold 2 examples or 2 fields"):
        speller().select_examples({"tokens": [torch.tensor([1, 2]), torch.tensor([3, 4])]}, [1])


def test_hugging_faces_batches_are_cut():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, unk_token="_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    batch = tokenizer(["a", "a b a", "b b"], padding=True, return_tensors="pt")
    cut = speller().select_examples(batch, [2, 1])
    assert type(cut) is transformers.BatchEncoding and len(batch["input_ids"]) == 3
    assert cut.input_ids.tolist() == [[2, 2, 0], [1, 2, 1]] and cut.attention_mask.tolist() == [[1, 1, 0], [1, 1, 1]]
    assert cut.tokens(0) == ["b", "b", "_"]
    features = transformers.BatchFeature({"pixel_values": torch.arange(3.0)[:, None]})
    assert speller().select_examples(features, [1]).pixel_values.tolist() == [[1.0]]


class Own:
    def __init__(self, fields):
        self.fields = fields


# Each has the batch's fields in some form that the default hook must not cut, and the way back.
AWKWARD = {
    "own class": (Own, lambda batch: batch.fields),
    "flat targets": (lambda fields: (*fields, torch.zeros(37)), lambda batch: batch[:3]),
    "time first": (lambda fields: [torch.cat([fields[0], fields[1][:, None], fields[2]], 1).T], None),
}


def unpacking(kind, **methods):
    def fields(batch):
        if AWKWARD[kind][1]:
            return AWKWARD[kind][1](batch)
        return batch[0][:12].T, batch[0][12].long(), batch[0][13:].T

    methods["compute_forward"] = lambda self, batch, stage: self.modules.model(fields(batch)[0])
    methods["compute_objectives"] = lambda self, logits, batch, stage: loss_of(logits, fields(batch))
    if kind == "time first":
        methods["batch_weight"] = lambda self, batch: batch[0].shape[1]
    return type("Unpacking", (Speller,), methods), fields


def run(cls, kind, data, size, *, ready):
    brain, pack = speller(cls=cls), AWKWARD[kind][0]
    if ready:
        brain.fit(range(1), DataLoader([pack(data[rows]) for rows in filtered(data, {}, size)], batch_size=None))
        return brain
    return fit(brain, data, size, collate_fn=lambda rows: pack(default_collate(rows)))


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize(("ready", "size"), [(False, 8), (False, 32), (True, 8), (True, 32)])
def test_a_batch_that_cannot_be_cut_is_skipped_with_one_message_that_names_the_hook(caplog, kind, ready, size):
    brain = run(unpacking(kind)[0], kind, examples(4 * size, [1, 3 * size])[0], size, ready=ready)
    assert brain.skipped_steps == 2
    assert sum("Override select_examples" in line for line in warnings_in(caplog)) == 1


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize(("ready", "size"), [(False, 8), (True, 8), (True, 32)])
def test_the_hook_cuts_it(kind, ready, size):
    def select_examples(self, batch, indices):
        return AWKWARD[kind][0]([field[indices] for field in fields(batch)])

    cls, fields = unpacking(kind, select_examples=select_examples)
    data, bad = examples(4 * size, [1, 4 * size - 1])
    brain = run(cls, kind, data, size, ready=ready)
    assert_same(brain.modules.model, plain_loop(data, filtered(data, bad, size)), tolerance=1e-6)


def test_a_model_that_takes_only_whole_batches_skips_and_says_why(caplog):
    model = nn.Sequential(nn.Unflatten(0, (16,)), network())
    assert fit(speller(model), examples(64, [1, 40])[0], 16).skipped_steps == 2
    assert sum("when a model takes only one batch size" in line for line in warnings_in(caplog)) == 1


def test_batchnorm_is_never_left_with_one_example_to_fail_on():
    assert fit(speller(), examples(18, [17])[0], 16).skipped_steps == 1
