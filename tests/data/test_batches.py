import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from brain_core.data.sizes import count_examples
from brain_core.data.transfer import to_device

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str


class MovesInPlace:
    def to(self, device):
        self.device = device


def test_transfer_reaches_every_tensor_and_keeps_every_type():
    x = torch.zeros(2)
    batch = {
        "nested": [(x, {"deep": x}), "text", None, 3],
        "pair": Pair(x, x),
        "frozen": Frozen(x, "a"),
        "ordered": collections.defaultdict(list, x=x),
        "namespace": types.SimpleNamespace(x=x),
        "custom": MovesInPlace(),
    }
    moved = to_device(batch, META)
    assert {name: type(value) for name, value in moved.items()} == {name: type(value) for name, value in batch.items()}
    leaves = [moved["nested"][0][0], moved["nested"][0][1]["deep"], moved["pair"].y, moved["frozen"].x]
    assert all(leaf.device == META for leaf in [*leaves, moved["ordered"]["x"], moved["namespace"].x, moved["custom"]])
    assert moved["nested"][1:] == ["text", None, 3]
    assert batch["frozen"].x is x and batch["ordered"]["x"] is x


def test_a_list_of_the_users_own_class_is_built_again():
    class Clips(list):
        def __init__(self, clips):
            super().__init__(clips)
            self.first = self[0]

    assert to_device(Clips([torch.zeros(2)]), META).first.device == META


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        (torch.zeros(5, 3), 5),
        ({"id": ["a", "b"], "x": torch.zeros(2, 9), "scale": torch.tensor(1.0)}, 2),
        (Frozen(torch.zeros(4), "a"), 4),
        ((torch.zeros(3, 7), torch.zeros(20), torch.zeros(3), torch.zeros(3)), 3),
        (pack_sequence([torch.zeros(9), torch.zeros(4)]), 2),
        ((torch.zeros(50, 3), torch.zeros(3)), 1),
        (object(), 1),
        (([torch.zeros(3, 9, 9)] * 16, torch.zeros(16)), 16),
        (([torch.zeros(3, 9, 9)] * 2, [{"boxes": torch.zeros(5, 4)}, {"boxes": torch.zeros(7, 4)}]), 2),
        ([[torch.zeros(8, 4), torch.zeros(8, 4)], torch.zeros(8)], 8),
        ([[torch.zeros(8, 4), torch.zeros(8, 4)], [torch.zeros(8), torch.zeros(8)]], 8),
        ({"tokens": [[1, 2, 3], [4], [5, 6]]}, 3),
    ],
)
def test_examples_are_counted_where_that_can_be_told(batch, count):
    assert count_examples(batch) == count
