import functools
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from brain_core import PaddedBatch
from brain_core.data.sizes import count_examples
from brain_core.data.transfer import to_device
from brain_core.data.view import BatchView


def examples(lengths=(3, 7, 5)):
    return [{"id": f"u{n}", "sig": torch.arange(1.0, 2 * n + 1).view(n, 2), "label": n} for n in lengths]


def test_tensors_are_padded_as_pad_sequence_does_with_relative_lengths():
    batch = PaddedBatch(examples())
    wavs, lens = batch.sig
    assert torch.equal(wavs, pad_sequence([example["sig"] for example in examples()], batch_first=True))
    assert lens.tolist() == pytest.approx([3 / 7, 1, 5 / 7])
    assert batch.id == ["u3", "u7", "u5"]
    assert torch.equal(batch.label, torch.tensor([3, 7, 5]))


def test_fields_are_reached_by_key_and_by_unpacking():
    batch = PaddedBatch(examples())
    ids, sig, label = batch
    assert (ids is batch["id"], sig is batch["sig"], label is batch.label) == (True, True, True)
    assert "sig" in batch and "to" not in batch
    with pytest.raises(KeyError, match="keys are"):
        batch["to"]


def test_the_brain_reads_the_count_and_the_ids():
    batch = PaddedBatch(examples((4, 4)))
    assert (len(batch), count_examples(batch), BatchView(batch).ids) == (2, 2, ["u4", "u4"])


@pytest.mark.parametrize("longest", [41, 16_001, 4_000_037])
def test_absolute_lengths_are_exact(longest):
    lengths = [longest, *np.random.default_rng(0).integers(longest, size=200).tolist()]
    assert PaddedBatch([{"x": torch.empty(n, 0)} for n in lengths]).x.abs_lengths.tolist() == lengths


def test_every_dimension_is_padded_with_the_value_for_its_key():
    pairs = [{"x": torch.ones(shape), "y": torch.ones(shape)} for shape in [(1, 2), (2, 1)]]
    batch = PaddedBatch(pairs, padding_values={"y": -100})
    assert batch.x.data.tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert batch.y.data.tolist() == [[[1, 1], [-100, -100]], [[1, -100], [1, -100]]]


def test_arrays_are_padded_and_other_values_are_listed():
    rows = [{"x": np.arange(n)[::-1], "gain": np.float32(n), "words": ["a"] * n, "note": None} for n in (1, 3)]
    batch = PaddedBatch(rows)
    assert batch.x.data.tolist() == [[0, 0, 0], [2, 1, 0]]
    assert (batch.gain.tolist(), batch.words, batch.note) == ([1, 3], [["a"], ["a"] * 3], [None, None])


def test_mixed_types_lose_nothing_and_an_empty_example_keeps_tokens_whole():
    batch = PaddedBatch(
        [
            {"tokens": torch.tensor([]), "x": torch.tensor([1]), "y": 1, "none": torch.tensor([])},
            {"tokens": torch.tensor([5]), "x": torch.tensor([0.5]), "y": 0.5, "none": torch.tensor([])},
        ]
    )
    assert batch.tokens.data.dtype == torch.int64
    assert (batch.x.data.tolist(), batch.y.tolist()) == ([[1], [0.5]], [1, 0.5])
    assert (batch.tokens.abs_lengths.tolist(), batch.none.lengths.tolist()) == ([0, 1], [0, 0])


def test_to_moves_every_tensor_and_leaves_the_original():
    batch = PaddedBatch(examples())
    batch.added = torch.ones(3)
    moved = to_device(batch, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (*moved.sig, moved.label, moved.added))
    assert moved.id == batch.id and not batch.sig.data.is_meta


@pytest.mark.cuda
def test_a_loader_pins_the_batch():
    batch = next(iter(DataLoader(examples(), batch_size=3, collate_fn=PaddedBatch, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in (*batch.sig, batch.label))
    assert torch.equal(batch.to("cuda").sig.data.cpu(), batch.sig.data)


def test_a_batch_comes_back_from_a_worker_and_from_a_pickle():
    collate = functools.partial(PaddedBatch, padding_values={"sig": -1})
    (loaded,) = DataLoader(examples(), batch_size=3, collate_fn=collate, num_workers=1)
    assert torch.equal(pickle.loads(pickle.dumps(loaded)).sig.data, collate(examples()).sig.data)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "at least one"),
        ([(1, 2)], "list of dicts"),
        ([{"id": "a", "x": 1}, {"id": "b"}], "Example 'b' has the keys"),
        ([{"to": 1}], "attribute 'to'"),
        ([{"batchsize": 1}], "attribute 'batchsize'"),
        ([{"x": torch.ones(2)}, {"x": None}], "'x' is numeric in some examples and a NoneType"),
        ([{"x": torch.ones(2)}, {"x": torch.ones(2, 2)}], r"'x' has the shapes \[\(2,\), \(2, 2\)\]"),
    ],
)
def test_examples_that_cannot_be_collated_are_refused(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PaddedBatch(rows)


@pytest.mark.parametrize(
    ("dtype", "fits", "misfit"),
    [(torch.uint8, 255, -100), (torch.uint16, 65535, -100), (torch.bool, 1, -100), (torch.int64, -100, 0.5)],
)
def test_a_padding_value_is_never_changed_to_fit_the_type(dtype, fits, misfit):
    rows = [{"x": torch.zeros(size, dtype=dtype)} for size in (1, 2)]
    assert PaddedBatch(rows, {"x": fits}).x.data.tolist() == [[0, fits], [0, 0]]
    with pytest.raises(ValueError, match=f"'x' is {dtype}, which cannot hold the padding value {misfit}"):
        PaddedBatch(rows, {"x": misfit})


def test_a_padding_value_for_lists_is_refused():
    with pytest.raises(TypeError, match="names 'x', but a list is not padded"):
        PaddedBatch([{"x": [1]}, {"x": [1, 2]}], {"x": -100})


def test_a_padding_value_for_a_misspelt_key_is_refused():
    with pytest.raises(ValueError, match="names 'sgi'"):
        PaddedBatch(examples(), padding_values={"sgi": 1})
