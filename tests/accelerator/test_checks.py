"""The checks find on an accelerator what they find on the CPU, and mix no devices."""

from functools import partial

import pytest

from benchmarks.checks.catalogue import MISTAKES
from benchmarks.checks.runs import run

PROGRAMS = [
    "head_on_the_brain",
    "detached_branch",
    "penalty_through_item",
    "lora_factors_both_zero",
    "no_zero_grad",
    "hand_written_error_broadcasts",
    "labels_shifted_twice",
    "attention_function_not_causal",
    "view_for_transpose",
    "pooling_over_padding",
    "token_mean_weighted_by_examples",
    "functional_dropout_always_on",
    "seed_before_each_batch",
]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_debug_run_names_the_mistake_and_not_its_twin(name, device):
    program, finding = MISTAKES[name]
    faulty, twin = (run(partial(program, fixed=fixed), debug=True, device=device) for fixed in (False, True))
    for failure in (*faulty.failures.values(), *twin.failures.values()):
        raise failure
    assert ([*faulty.findings], [*twin.findings]) == ([finding], []), faulty.findings
