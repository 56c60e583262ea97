"""Files and command lines in the manner of SpeechBrain's recipes, against its parser and HyperPyYAML."""

import functools
import shlex
from pathlib import Path

import pytest
import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml

from brain_core import load_hparams, start_experiment
from tests.config.conftest import in_own_folder  # noqa: F401


def described(value, seen):
    """Types, values and weights, and which objects are one and the same."""
    if isinstance(value, torch.nn.Module):
        weights = [tensor.tolist() for tensor in value.state_dict().values()]
        return seen.setdefault(id(value), len(seen)), repr(value), weights
    if isinstance(value, dict):
        return {key: described(item, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(item, seen) for item in value]
    if isinstance(value, functools.partial):
        return value.func, described(value.keywords, seen)
    if isinstance(getattr(value, "__self__", None), torch.nn.Module):
        return value.__name__, described(value.__self__, seen)
    return type(value), value


def theirs(*flags):
    path, _, overrides = sb.parse_arguments(list(flags))
    with open(path) as file:
        return load_hyperpyyaml(file, overrides)


PART = """\
width: !PLACEHOLDER
folder: null
weights: !ref <folder>/part.ckpt
layer: !new:speechbrain.nnet.linear.Linear
    input_size: !ref <width> // 2 + 1
    n_neurons: 2
"""
FILES = {
    "a path from a null": "corpus: null\ncsv: !ref <corpus>/train.csv\nshards: !ref <csv>/{000..009}.tar",
    "a path from an empty key": "cache:\nname: a\npath: !ref <cache>/<name>",
    "a sum of a null": "frames: null\nsamples: !ref <frames> * 160",
    "a sum of text": "frames: None\nsamples: !ref <frames> * 160\nboth: !ref <frames> + <frames>",
    "a function that !ref lacks": "rate: 3\nhop: !ref int(<rate> / 2)\nuse: true\nskip: !ref not <use>",
    "a tag without a reference": "test: a\nsplit: !ref test\nfolder: !ref results/lm/\nopen: !ref <test",
    "a reference without a tag": "root: out\nsave: <root>/save\nmodel: !ref <save>/model\nsame: !ref <save>",
    "two in a row": "a: !ref <b>/1\nb: <c>/2\nc: <d>/3\nd: root",
    "an output folder without a tag": "seed: 3\noutput_folder: runs/<seed>\nsave: !ref <output_folder>/save",
    "a sum without a tag": "width: 4\nwide: <width> * 2\nsize: !ref <wide>",
    "tokens": "unk: <unk>\ntokens: [<s>, </s>, 'no', N, Y, \"'\", ' ']\nshared: !ref <tokens>",
    "numbers": "a: 0.\nb: .5\nc: -30.\nd: 1.e-8\ne: 1e-5\nf: 100_000\nname: !ref <a>_<b>_<c>_<d>_<e>_<f>.txt",
    "addresses": "url: https://example.org/a.zip?key=1&dl=1 # noise\ncsv: !ref <url>/dev-type=real.csv",
    "tuples": """\
        first: 0.9
        second: 0.98
        residuals: (False, True)
        opt_class: !name:torch.optim.AdamW
            betas: (0.9, 0.98)
        steps: !ref (<first> * 100) // <second>
        """,
    "intervals that are off": "ckpt_interval_minutes: -1\nckpt_interval_steps: -1\ndebug_epochs: -1\nmax_grad_norm: -1",
    "choices": """\
        tokenize: True
        pieces: 4
        outputs: !apply:speechbrain.utils.hparams.choice
            value: !ref <tokenize>
            choices:
                True: !ref <pieces> + 1
                False: 2
        shape: [null, null, !ref <outputs>]
        constant: !name:os.path.sep
        """,
    "models, seeded and out of order": """\
        seed: 5
        __set_seed: !!python/object/apply:torch.manual_seed [!ref <seed>]
        modules: {head: !ref <head>, absent: null}
        body: !new:speechbrain.nnet.containers.Sequential
            input_shape: [null, null, 3]
            linear: !name:speechbrain.nnet.linear.Linear {n_neurons: 2}
            activation: !new:torch.nn.GELU
        head: !new:torch.nn.Linear [2, 2]
        teacher: !copy <head>
        forward: !ref <head.forward>
        model: !new:torch.nn.ModuleList
            - - !ref <body>
              - !ref <head>
        """,
    "an include": """\
        __set_seed: !apply:speechbrain.utils.seed_everything [1]
        n_fft: 4
        models: !include:../part.yaml
            width: !ref <n_fft>
        modules: {layer: !ref "<models[layer]>"}
        """,
}


@pytest.mark.parametrize("pattern", FILES)
def test_a_file_loads_to_hyperpyyamls_values(pattern):
    Path("part.yaml").write_text(PART)
    Path("hparams").mkdir()
    Path("hparams/train.yaml").write_text(FILES[pattern].replace("\n        ", "\n").lstrip())
    assert described(load_hparams("hparams/train.yaml"), {}) == described(theirs("hparams/train.yaml"), {})


RECIPE = """\
data_folder: !PLACEHOLDER
train_csv: !ref <data_folder>/train.csv
test_csv: [!ref <data_folder>/clean.csv, !ref <data_folder>/other.csv]
cache: !name:os.curdir
prompt: Translate
skip_prep: False
search: False
lr: 0.5
layer: 6
sizes: [8, 8]
kernel: (3, 3)
loader: {batch_size: 4}
activation: !name:torch.nn.ReLU
opt_class: !name:torch.optim.SGD
    lr: !ref <lr>
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--sizes=[64, 100] --lr 0.1",
        "--sizes [64, 100, 3] --kernel (5, 1)",
        "--test_csv=[a/dev.csv] --skip_prep true",
        "--test_csv [a.csv, b.csv]",
        "--loader={batch_size: 2, num_workers: 1}",
        "--opt_class {momentum: 0.9} --activation !name:torch.nn.GELU",
        "--opt_class {}",
        "--prompt Say it in German",
        "--layer= --sizes= --skip_prep= --activation=",
        "--layer= 3",
        "--train_csv --layer",
        "--data_folder=null",
        "--layer [1, 3] --sizes 4 --kernel 3 --lr False",
        "--search search.yaml --test_csv=a/dev.csv --cache /scratch/models",
        "--jit --jit_module_keys a b --compile_mode max-autotune --data_parallel_backend --skip_nonfinite_grads",
    ],
)
def test_a_command_line_gives_speechbrains_values(flags):
    Path("train.yaml").write_text(RECIPE)
    arguments = ["train.yaml", *shlex.split(flags), *["--data_folder=corpus"] * ("data_folder" not in flags)]
    assert described(start_experiment(arguments), {}) == described(theirs(*arguments), {})


@pytest.mark.parametrize(
    ("flag", "ours", "speechbrains"),
    [("--prompt=", "", None), ("--prompt=null", "null", None), ("--skip_prep", True, None), ("--lr=1", 1.0, 1)],
)
def test_the_stated_differences_of_the_command_line(flag, ours, speechbrains):
    Path("train.yaml").write_text(RECIPE)
    arguments, key = ["train.yaml", "--data_folder=corpus", flag], flag[2:].partition("=")[0]
    assert repr([start_experiment(arguments)[key], theirs(*arguments)[key]]) == repr([ours, speechbrains])


def test_every_flag_of_speechbrains_parser_is_taken():
    Path("train.yaml").write_text("lr: 0.5")
    values = {"device": "cpu", "distributed_backend": "gloo", "precision": "bf16", "eval_precision": "bf16"}
    actions = [each for each in sb.RunOptions._create_parser()._actions if each.dest not in ("help", "param_file")]
    arguments = ["train.yaml"]
    for action in actions:
        arguments += [f"--{action.dest}", *[values.get(action.dest, "3")] * (action.nargs != 0)]
    run_opts = sb.parse_arguments(arguments)[1]
    hparams = start_experiment(arguments)
    assert hparams.pop("lr") == 0.5 and hparams.pop("optimizer_step_limit") == 3
    assert hparams == {name: run_opts[name] for name in hparams} and hparams["debug_persistently"]
