"""The benchmark's programs: each mistake is named, and no sound program is doubted or changed."""

import re
from functools import partial
from pathlib import Path

import pytest

from benchmarks.checks import independent_mistakes
from benchmarks.checks.architectures import ARCHITECTURES
from benchmarks.checks.catalogue import MISTAKES
from benchmarks.checks.independent_sound import SOUND
from benchmarks.checks.runs import run
from benchmarks.checks.verdicts import INDEPENDENT, TRUE_FINDINGS
from brain_core.checks.settings import NAMES

PAGE = (Path(__file__).parents[2] / "docs" / "checks.md").read_text()
WHEN = dict(re.findall(r"^\| `(\w+)`(?:, \*([\w ]+)\*)? \|", PAGE, re.MULTILINE))


def assert_named(program, finding):
    """The page says which kind of run finds it."""
    needs_probe = WHEN.get(finding) == "debug" or program.__name__ == "keras_momentum_in_function"
    faulty = run(partial(program, fixed=False), debug=needs_probe)
    assert finding in faulty.findings or finding is None
    assert not faulty.failures
    assert [run(partial(program, fixed=True), debug=debug).findings for debug in (False, True)] == [{}, {}]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_of_the_catalogue_is_named_and_its_twin_is_not(name):
    assert_named(*MISTAKES[name])


@pytest.mark.parametrize("program", independent_mistakes.MISTAKES, ids=lambda program: program.__name__)
def test_an_independent_mistake_is_named_and_its_twin_is_not(program):
    assert_named(program, INDEPENDENT[program.__name__])


@pytest.mark.parametrize("program", SOUND, ids=lambda program: program.__name__)
def test_an_awkward_sound_program_is_left_alone(program):
    for debug in (False, True):
        checked = run(program, debug=debug)
        assert checked.findings == {}
        assert checked.has_the_bits_of(run(program, debug=debug, checks=False))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_of_transformers_is_left_alone(name):
    checked = run(ARCHITECTURES[name], debug=True)
    assert [*checked.findings] == TRUE_FINDINGS.get(name, [])
    assert checked.has_the_bits_of(run(ARCHITECTURES[name], debug=True, checks=False))


def test_every_finding_has_a_row_in_the_page_and_a_faulty_program():
    assert {*WHEN, "replica_drift"} == set(NAMES)
    assert {*(each.finding for each in MISTAKES.values()), *INDEPENDENT.values()} - {None} == set(WHEN)


def test_a_changed_bit_is_seen():
    program = partial(MISTAKES["sum_reduction"].program, fixed=True)
    assert not run(program).has_the_bits_of(run(program, max_grad_norm=0.1))
