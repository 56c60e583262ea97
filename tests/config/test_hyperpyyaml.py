"""Plain HyperPyYAML is the reference. It runs in a process of its own, since it changes global state."""

import pickle
import subprocess
import sys

from brain_core import load_hparams

RECIPE = """\
# A recipe in the usual style.
seed: 1986
__set_seed: !apply:random.seed [!ref <seed>]
drawn: !apply:random.random
output_folder: !ref results/crdnn/<seed>
save_folder: !ref <output_folder>/save
no_reference: !ref results/plain
lr: 1.0
eps: 1.e-8
small: 1e-4
date: 2024-01-05
word: None
nothing:
upper: True
hexadecimal: 0x10
grouped: 10_000
quoted: "007"
folded: >
    two
    lines
n_mels: 40
name: !ref lr<lr>_eps<eps>_<small>_<upper>_<date>
sum: !ref <n_mels> * 3 + 1
ratio: !ref <n_mels>/<seed>
floor: !ref (<n_mels> + 2) // 4
grouped_twice: !ref (<n_mels> + 2) * (<n_mels> - 2)
power: !ref <n_mels> ** 2 % 7
kernel: (3, 3)
single: (3,)
words: (a, "b c", null, true, 0.5)
shape: [null, null, !ref <n_mels>]
computed_shape: !ref (8, 10, <n_mels>)
splits: ["train-100", "dev"]
listed: !ref <splits>
in_text: !ref sets <splits>
by_number: {0: blank, 1: a}
early: !ref <late>
loader: &loader
    batch_size: 8
    extra: {workers: 2}
other: &other {batch_size: 1, drop_last: true}
valid_loader:
    <<: [*loader, *other]
    shuffle: false
same_loader: *loader
workers: !ref <loader[extra][workers]>
encoder: !new:types.SimpleNamespace
    size: !ref <n_mels>
    kernel: !ref <kernel>
    activation: !name:math.tanh
    layers:
        - !new:collections.Counter
        - !new:fractions.Fraction [1, !ref <n_mels>]
encoder_size: !ref <encoder[size]>
encoder_layers: !ref <encoder.layers>
teacher: !copy <encoder>
bare: !new:types.SimpleNamespace
modules:
    encoder: !ref <encoder>
    bare: !ref <bare>
    bare_copy: !copy <bare>
model: !new:collections.deque
    - [!ref <encoder>, !ref <teacher>]
opt_class: !name:decimal.Context
    prec: !ref <n_mels>
positional: !name:max [1, 2]
constant: !name:math.pi
library: !module:collections
joined: !apply:os.path.join [!ref <save_folder>, model.ckpt]
count: !applyref:len [!ref <splits>]
doubled: !ref <count> * 2
ordered: !applyref:sorted
    _args: [[1, 3, 2]]
    _kwargs: {reverse: true}
native: !!python/tuple [1, 2]
native_name: !!python/name:math.sqrt
as_text: !!str 1.10
as_float: !!float 1
part: !include:part.yaml
    size: !ref <n_mels>
    options: {b: 3}
from_part: !ref <part[layer]>
late: !new:collections.OrderedDict {a: 1}
"""
PART = """\
size: !PLACEHOLDER
options: {a: 1, b: 2}
layer: !new:types.SimpleNamespace
    width: !ref <size> * 2
again: !ref <layer>
"""

# Shows types, values, order, and which objects are one and the same.
DESCRIBE = """
import collections, functools, types

def describe(value, seen):
    if isinstance(value, (dict, list, collections.deque, types.SimpleNamespace)):
        if id(value) in seen:
            return f"object {seen[id(value)]}"
        seen[id(value)] = len(seen)
        content = vars(value) if isinstance(value, types.SimpleNamespace) else value
        items = content.items() if isinstance(content, dict) else enumerate(content)
        return type(value).__name__, [(key, describe(item, seen)) for key, item in items]
    return repr(value)
"""
REFERENCE = f"""{DESCRIBE}
import pickle, sys, hyperpyyaml
with open(sys.argv[1]) as file:
    sys.stdout.buffer.write(pickle.dumps(describe(hyperpyyaml.load_hyperpyyaml(file), {{}})))
"""


def ours(hparams):
    namespace = {}
    exec(DESCRIBE, namespace)
    return namespace["describe"](hparams, {})[1]


def theirs(path):
    return pickle.loads(subprocess.check_output([sys.executable, "-c", REFERENCE, path], timeout=60))[1]


def test_a_recipe_loads_as_in_plain_hyperpyyaml_and_so_does_its_saved_form(write, start):
    write(PART, "part.yaml")
    loaded = ours(start(text=RECIPE))
    saved = "results/crdnn/1986/hyperparams.yaml"
    assert loaded == theirs("task.yaml")
    assert loaded == theirs(saved)
    assert loaded == ours(load_hparams(saved))


UNNOTICED = """
import copy, sys, yaml, ruamel.yaml

def state():
    classes = [
        value for name, module in sorted(sys.modules.items()) if name in modules
        for value in vars(module).values() if isinstance(value, type)
    ]
    tables = [repr({k: v for k, v in vars(cls).items() if k.startswith("yaml_")}) for cls in classes]
    defaults = [m.constructor.BaseConstructor.construct_object.__defaults__ for m in (yaml, ruamel.yaml)]
    return tables, defaults, repr(ruamel.yaml.resolver.implicit_resolvers)

modules = [name for name in sys.modules if name.startswith(("yaml", "ruamel"))]
before = state()

def check():
    assert state() == before
    assert ruamel.yaml.YAML(typ="safe", pure=True).load("(1, 2)") == "(1, 2)"

from brain_core import HparamsError, load_hparams
assert load_hparams("good.yaml") == {"a": (1, 2), "during": None}
check()
try:
    load_hparams("bad.yaml")
except HparamsError:
    check()
    print("unnoticed")
"""


def test_other_yaml_users_notice_nothing_during_a_load_or_after_a_failed_one(write):
    write("a: (1, 2)\nduring: !apply:__main__.check", "good.yaml")
    write("a: (1, 2)\nb: !new:fractions.Fraction [1, 0]", "bad.yaml")
    assert subprocess.check_output([sys.executable, "-c", UNNOTICED], text=True, timeout=120) == "unnoticed\n"
