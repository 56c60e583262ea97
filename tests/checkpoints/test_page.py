"""docs/checkpoints.md agrees with the code."""

import inspect
import logging
import re
from pathlib import Path

from brain_core import Checkpointer
from brain_core.checkpoints.retention import recency

PAGE = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text("utf-8")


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
