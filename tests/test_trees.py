import pytest
import torch

from brain_core import trees
from brain_core.rng import capture_rng


def test_tensors_are_found_among_numbers():
    one = torch.ones(1)
    tree = {0: [1, 2.0, one], 1: ([], (3, {4: one})), 2: [5, 6]}
    assert [address for address, _ in trees.tensors(tree)] == [(0, 2), (1, 1, 1, 4)]


def test_the_search_for_tensors_does_not_visit_each_number_of_a_generators_state(monkeypatch):
    visited, is_container = [], trees.is_container
    monkeypatch.setattr(trees, "is_container", lambda value: visited.append(value) or is_container(value))
    assert [address for address, _ in trees.tensors(capture_rng(torch.device("cpu")))] == [("cpu",)]
    assert len(visited) < 50


@pytest.mark.parametrize("inner", [[1], {"a": 1}, ([1],), ((torch.ones(1),),)], ids=str)
def test_a_row_holds_nothing_that_a_shallow_copy_would_share(inner):
    assert trees.is_row({"step": 1, "optimizers": ("a", ("b", None))})
    assert not trees.is_row({"step": 1, "optimizers": ("a",), "more": inner})


def test_a_container_that_holds_itself_is_searched_once():
    tree = [torch.ones(1)]
    tree.append(tree)
    assert [address for address, _ in trees.tensors(tree)] == [(0,)]
