"""docs/checkpoints.md and docs/checkpoint_format.md agree with the code."""

import inspect
import logging
import re
from pathlib import Path

import torch

from brain_core import Checkpointer
from brain_core.checkpoints.retention import recency
from tests.tasks import make_batches, train

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "checkpoints.md").read_text("utf-8")


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in found if each.name != "self"]


def test_python_accepts_each_signature_and_it_is_the_real_one():
    documented = dict(re.findall(r"^(?:\| )?`(\w+)(\(.*\))`(?: \||$)", PAGE, re.MULTILINE))
    methods = {name: each for name, each in vars(Checkpointer).items() if callable(each) and name[0] != "_"}
    for_the_brain = {"claimed", "expected", "refuse_second_best", "serve", "under_anothers_lock"}
    assert documented.keys() == {"Checkpointer", *methods} - for_the_brain
    for name, parameters in documented.items():
        exec(f"def stated{parameters}: ...", names := {"logging": logging, "recency": recency})
        assert parameters_of(names["stated"]) == parameters_of(methods.get(name, Checkpointer))


def test_the_programs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = re.findall(r"```python\n(import .*?)```", PAGE, re.DOTALL)
    assert any("background=True" in each for each in programs)
    for program in programs:
        exec(program, {})


def test_the_format_describes_the_inside_of_a_real_brain_file(tmp_path):
    brain = train(make_batches(3), checkpointer=Checkpointer(tmp_path), optimizer_step_limit=2)
    state = torch.load(brain.checkpointer.find_checkpoint().paramfiles["brain"], weights_only=True)
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)", (DOCS / "checkpoint_format.md").read_text("utf-8"), re.MULTILINE))
    for key in ("counters", "position", "updater", "health", "switches", "fits", "identity"):
        assert [name for name in state[key] if f"`{name}`" not in rows[key]] == []

    flags = {name.rpartition(" ")[0] for name in state["switches"]["now"] if " " in name}
    assert flags == set(re.findall(r"`([\w ]+) NAME`", rows["switches"]))
    keys = list(rows)
    assert keys[keys.index("counters") : keys.index("cut")] == list(state["cut"])
