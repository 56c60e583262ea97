import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from brain_core import DivergenceGuard, FullyShard, HparamsError, SpikeGuard, load_hparams, start_experiment
from brain_core.options import RunOptions


def test_dotted_keys_reach_inside_objects(start):
    hparams = start("--model.dropout", "0.2", "--opt_class.lr=1e-4", "--loader.batch_size", "8", "--sizes.1=5")
    assert hparams["model"].dropout == 0.2
    assert hparams["opt_class"].keywords == {"lr": 1e-4}
    assert hparams["loader"] == {"batch_size": 8, "shuffle": True}
    assert hparams["sizes"] == [1, 5]


def test_an_argument_that_the_file_lacks_is_accepted(start):
    hparams = start("--opt_class.weight_decay", "0.1", "--opt_class.amsgrad", "no", "--model.bidirectional=true")
    assert hparams["opt_class"].keywords == {"lr": 0.001, "weight_decay": 0.1, "amsgrad": False}
    assert hparams["model"].bidirectional is True


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--debug", "False"], "debug", False),
        (["--debug"], "debug", True),
        (["--debug", "--lr", "2"], "debug", True),
        (["--augment", "false", "--augment"], "augment", True),
        *((["--augment", word], "augment", False) for word in ("no", "False", "OFF", "0")),
        (["--optimizer_step_limit", "10"], "optimizer_step_limit", 10),
        (["--optimizer_step_limit", "1e4"], "optimizer_step_limit", 10000),
        (["--lr", "1"], "lr", 1.0),
        (["--lr", "-1e-3"], "lr", -0.001),
        (["--lr", "0.1", "--lr=0.2"], "lr", 0.2),
        (["--epochs", "010"], "epochs", 10),
        (["--epochs", "0.5"], "epochs", 0.5),
        (["--epochs", "None"], "epochs", None),
        (["--epochs", '"auto"'], "epochs", "auto"),
        (["--epochs", "!ref <seed> * 2"], "epochs", 14),
        (["--data", "x"], "data", "x"),
        (["--data", "-h"], "data", "-h"),
        (["--data", "a=b"], "data", "a=b"),
        (["--note="], "note", ""),
        (["--data=--x"], "data", "--x"),
        (["--data="], "data", ""),
        (["--train_csv", "*.csv"], "train_csv", "*.csv"),
        (["--train_csv", "007"], "train_csv", "007"),
        (["--train_csv", "!ref <data>.csv"], "train_csv", "tiny.csv"),
        (["--note", "3"], "note", 3),
        (["--note", "007"], "note", "007"),
        (["--note", "/a: b #c"], "note", "/a: b #c"),
        (["--note", "[1, a]"], "note", [1, "a"]),
        (["--labels", "[007, 1.10, no]"], "labels", ["007", "1.10", "no"]),
        (["--sizes", "[3, 1e-2]"], "sizes", [3, 0.01]),
        (["--betas", "[0.8, 1e-8]"], "betas", (0.8, 1e-8)),
        (["--betas.0", "0.5"], "betas", (0.5, 0.99)),
        (["--loader", "{shuffle: no}"], "loader", {"batch_size": 4, "shuffle": False}),
        (["--loader", "!!map {pin_memory: true}"], "loader", {"pin_memory": True}),
    ],
)
def test_a_value_is_read_by_the_type_that_it_replaces(start, flags, key, value):
    found = start(*flags)[key]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize("word", ["inf", "None", "null", "0", ".inf"])
def test_clipping_can_be_turned_off_by_flag_or_in_the_file(start, load, word):
    assert RunOptions.resolve(None, start("--max_grad_norm", word)).max_grad_norm is None
    assert RunOptions.resolve(None, load(f"max_grad_norm: {word}")).max_grad_norm is None


@pytest.mark.parametrize(
    "text", ["/d/lr=0.1/x", "/a #b", "/a: b", "*.wav", "007", "1.10", "2024-01-05", "null", "<lr>", "(1, 2)"]
)
def test_text_arrives_as_typed_also_through_references(start, text):
    hparams = start("--data_folder", text, "--run_name", text)
    assert (hparams["data_folder"], hparams["run_name"]) == (text, text)
    assert hparams["train_csv"] == f"{text}/train.csv"


def test_any_text_arrives_unchanged_and_survives_saving(start, load):
    pieces = [
        *" \t\n\r\\'\"#:,-?[]{}()<>&*!|%@`=~/.+_09eaé漢😀\0\x1b\x7f\x85\xa0\u2028\ufeff\udce9",
        *("!ref <lr>", "!new:dict", "<lr>", "null", "true", "no", "1e3", "0x1f", "---", "<<", ": ", " #"),
        *("2024-01-05", "x" * 90, " word " * 20),
    ]
    rng = random.Random(0)
    texts = pieces + ["".join(rng.choices(pieces, k=rng.randint(0, 8))) for _ in range(600)]
    file = "".join(f"k{i}: text\nr{i}: !ref <k{i}>\nj{i}: !ref <k{i}>/<k{i}>\n" for i in range(len(texts)))
    expected = {}
    for i, text in enumerate(texts):
        expected |= {f"k{i}": text, f"r{i}": text, f"j{i}": f"{text}/{text}"}

    flags = [f"--k{i}={text}" for i, text in enumerate(texts)]
    assert start(*flags, "--output_folder=out", text=file) == {**expected, "output_folder": "out"}
    assert load_hparams("out/hyperparams.yaml") == {**expected, "output_folder": "out"}
    assert load(file, {f"k{i}": text for i, text in enumerate(texts)}) == expected


def test_a_tag_given_to_a_text_key_stays_text_with_a_warning(start, caplog):
    assert start("--run_name", "!ref <data>")["run_name"] == "!ref <data>"
    assert "kept as text" in caplog.text


@pytest.mark.parametrize(
    ("flags", "key", "value", "warning"),
    [
        (["--run_name", "two", "words"], "run_name", "two words", "takes the words 'two words' as one value"),
        (["--run_name", "null"], "run_name", "null", "kept as text"),
        (["--train_csv=[a.csv]"], "train_csv", "[a.csv]", "kept as text"),
        (["--run_name"], "run_name", None, "--run_name has no value after it, so run_name is set to null"),
        (["--epochs="], "epochs", None, "--epochs: '' is not a number, which this key takes. It is set to null"),
        (["--sizes", "3"], "sizes", 3, "'3' is not a list"),
        (["--augment", "noise.csv"], "augment", "noise.csv", "is not true or false"),
        (["--loader.x", "1"], "loader", {"batch_size": 4, "shuffle": True, "x": 1}, "has no key x, so it is added"),
        (["--jit_module_keys", "a"], "jit_module_keys", None, "jit_module_keys has no effect here"),
    ],
)
def test_a_flag_that_is_seldom_meant_gets_a_warning(start, caplog, flags, key, value, warning):
    assert start(*flags).get(key) == value
    assert [warning in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("template", ["<a> * 2", "<a>/<b>"])
def test_a_key_that_is_computed_from_a_null_takes_a_number(start, caplog, template):
    assert start("--x", "3", text=f"a: null\nb: 2\nx: !ref {template}")["x"] == 3
    assert not caplog.messages


def test_a_reference_leaves_the_text_of_a_flag_as_it_is(start):
    assert start("--a", "<b>/x", text="a: null\nb: 1\nx: !ref <a>/y")["x"] == "<b>/x/y"


def test_run_options_and_keys_are_one_namespace(start):
    hparams = start("--precision", "fp16")
    assert hparams["precision"] == hparams["used_precision"] == "fp16"
    assert start(text="used: !ref <precision>") == {"used": "fp32"}
    assert start("--precision=bf16", text="used: !ref <precision>") == {"used": "bf16", "precision": "bf16"}


@pytest.mark.parametrize(
    "argv",
    [
        ["--lr", "0.1", "--debug", "task.yaml"],
        ["--lr", "0.1", "task.yaml", "--debug"],
        ["--data", "other.yaml", "--debug", "task.yaml", "--lr=0.1"],
        ["--debug", "--lr=0.1", "--augment", "task.yaml"],
        ["--debug", "task.yaml", "--lr=0.1", "--sizes=[3,", "4]"],
        ["--debug", "--lr=0.1", "--sizes", "[3,", "4]", "task.yaml"],
    ],
)
def test_the_file_may_stand_anywhere(write, argv):
    write()
    hparams = start_experiment(argv)
    assert (hparams["lr"], hparams["debug"], hparams["augment"]) == (0.1, True, True)


def test_a_tagged_value_replaces_the_whole_node(start):
    optimizer = start("--opt_class", "!name:torch.optim.SGD {lr: 0.2}")["opt_class"]
    assert (optimizer.func, optimizer.keywords) == (torch.optim.SGD, {"lr": 0.2})
    optimizer = start("--opt_class.momentum=0.9", "--opt_class", "!name:torch.optim.SGD")["opt_class"]
    assert (optimizer.func, optimizer.keywords) == (torch.optim.SGD, {"momentum": 0.9})


def test_an_argument_that_the_file_lacks_is_read_by_its_annotation_or_default(start, load):
    keywords = start("--opt_class.fused", "--opt_class.foreach", "off", "--opt_class.betas", "[0.8, 0.9]")[
        "opt_class"
    ].keywords
    assert keywords == {"lr": 0.001, "fused": True, "foreach": False, "betas": (0.8, 0.9)}
    layer = load("a: !new:torch.nn.Conv2d [1, 1, 3]", {"a.padding": "same", "a.dilation": "(1, 2)"})["a"]
    assert (layer.padding, layer.dilation) == ("same", (1, 2))


def test_a_tagged_value_is_not_undone_by_an_earlier_override_of_what_holds_it(start):
    hparams = start(
        *("--sizes", "[3, 4]", "--sizes.0", "!ref <seed>"),
        *("--opt_class", "{lr: 0.3}", "--opt_class.lr", "!ref <lr> * 2"),
    )
    assert (hparams["sizes"], hparams["opt_class"].keywords) == ([7, 4], {"lr": 0.002})


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        (["--opt_class", "!name:torch.optim.SGD"], True),
        (["--opt_class.lr", "0.2"], True),
        (["--opt_class", "!name:torch.optim.SGD {lr: !ref <lr>}"], False),
        (["--precision", "bf16", "--used_precision", "x"], False),
    ],
)
def test_an_override_that_another_cuts_off_gets_a_warning(start, caplog, flags, warns):
    start("--lr", "0.5", *flags)
    assert [message.partition(":")[0] for message in caplog.messages] == ["--lr may have no effect"] * warns


def test_an_override_through_a_reference_keeps_the_object_shared(start):
    hparams = start("--modules.model.hidden_size", "5")
    assert hparams["modules"]["model"] is hparams["model"] and hparams["model"].hidden_size == 5


def test_an_override_flows_from_a_source_to_its_users_and_never_back(load):
    text = """\
base: &base {x: 1, inner: {y: 1}}
alias: *base
merged: {<<: *base, z: 1}
referred: !ref <base>
copied: !copy <base>
"""
    users = ["alias", "merged", "referred", "copied"]
    hparams = load(text, {"base.x": 2, "base.inner.y": 3})
    assert all((hparams[user]["x"], hparams[user]["inner"]) == (2, {"y": 3}) for user in users)
    for user in users:
        hparams = load(text, {f"{user}.inner.y": 3})
        assert [name for name, value in hparams.items() if value["inner"] == {"y": 3}] == [user]


def test_an_override_of_a_copy_leaves_the_original(load):
    hparams = load("a: !new:torch.nn.Dropout\nb: !copy <a>", {"b.p": 0.1})
    assert (hparams["a"].p, hparams["b"].p) == (0.5, 0.1)


def test_a_copy_keeps_its_inner_sharing_and_can_be_referred_to(load):
    text = """\
layer: !new:torch.nn.Dropout
a: !new:types.SimpleNamespace {first: !ref <layer>, second: !ref <layer>, size: 1}
b: !copy <a>
part: !ref <b[first]>
"""
    for overrides in ({}, {"b.size": 2}):
        hparams = load(text, overrides)
        assert hparams["b"].first is hparams["b"].second is hparams["part"] is not hparams["layer"]
    with pytest.raises(HparamsError, match="Set part as a whole"):
        load(text, {"part.p": 0.1})


def test_arguments_in_a_list_can_be_set_by_name(load):
    layer = load("a: !new:torch.nn.Linear [1, 2]", {"a.bias": "no", "a.in_features": "3"})["a"]
    assert (layer.weight.shape, layer.bias) == ((2, 3), None)


def test_a_mapping_is_merged_into_a_call(load):
    assert load("a: !apply:round {number: 1.26, ndigits: 0}", {"a": {"ndigits": 1}}) == {"a": 1.3}


def test_a_path_is_text_whatever_it_replaces(load):
    assert load("a: !PLACEHOLDER", {"a": Path("2024")}) == {"a": "2024"}


def test_keys_with_dots_and_number_keys_can_be_set(load):
    hparams = load("rates: {encoder.bias: 1.0, 3: 1.0}", {"rates.encoder.bias": 2, "rates.3": 4})
    assert hparams == {"rates": {"encoder.bias": 2, 3: 4}}


def test_design_objects_need_no_key_in_the_file(start):
    hparams = start(
        *("--scaler_factory.init_scale", "256", "--parallel", "!new:brain_core.FullyShard"),
        *("--guards", "[!new:brain_core.SpikeGuard, !new:brain_core.DivergenceGuard]"),
    )
    assert hparams["scaler_factory"](device="cpu").get_scale() == 256
    assert type(hparams["parallel"]) is FullyShard
    assert [type(guard) for guard in hparams["guards"]] == [SpikeGuard, DivergenceGuard]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--epohcs", "1"], "--epohcs: there is no such key or run option. Did you mean --epochs?"),
        (["--run-name", "x"], "Did you mean --run_name?"),
        (["--prec", "fp16"], "Did you mean --precision?"),
        (["--dropout", "0.2"], "Did you mean --model.dropout?"),
        (["--model.dropuot", "0.2"], "Did you mean --model.dropout?"),
        (["--model.colour", "red"], "takes no argument colour"),
        (["--loader.batchsize", "2"], "Did you mean --loader.batch_size?"),
        (["--opt_class.weight_decy", "0.1"], "Did you mean --opt_class.weight_decay?"),
        (
            ["--opt_class.momentum", "0.9"],
            "--opt_class.momentum: torch.optim.Adam takes no argument momentum",
        ),
        (["--opt_class.weight_decay", "0,1"], "--opt_class.weight_decay: '0,1' is not a number"),
        (["--opt_class.betas", "0.9,0.98"], "--opt_class.betas: '0.9,0.98' is not a tuple"),
        (["--max_grad_norm", "off"], "'off' is not a number, which this key takes.\n"),
        (["--monitors", "[TimerMonitor]"], "--monitors: monitors takes objects"),
        (["--recovery", "!name:brain_core.Rollback"], "which is !new:brain_core.Rollback in YAML"),
        (["--lr.x", "1"], "lr is 0.001, which has no keys"),
        (["--sizes.2", "1"], "list of length 2"),
        (["--max_grad_norm"], "--max_grad_norm: a value is missing"),
        (["--max_grad_norm="], "'' is not a number"),
        (["--guards", "3"], "'3' is not a list"),
        (["--lr", "1/3"], "is not a number"),
        (["--opt_class", "torch.optim.SGD"], "is not an object"),
        (["--lr", "fast"], "--lr: 'fast' is not a number"),
        (["--lr", "0,1"], "is not a number"),
        (["--augment", "maybe"], "is not true or false"),
        (["--sizes", "1,2"], "is not a list"),
        (["--note", "no"], "could be a truth value"),
        (["--opt_class", "SGD"], "is not an object"),
        (["--opt_class", "!name:torch.optim.SGD {lr: 0.2"], "--opt_class: this is not valid YAML"),
        (["--precision", "fp8"], "--precision: The run option precision must be fp32, fp16 or bf16"),
        (["--log_interval", "0"], "--log_interval: The run option log_interval must be a whole number"),
        (["--device", "abacus"], "--device: "),
        (["--init_scale", "256"], "scaler_factory"),
        (["--seed", "-1"], "--seed: The seed must be"),
        (["--model.dropout", "1.5"], "Check --model.dropout"),
        (["lr=0.1"], "lr=0.1: this is neither a flag nor its value"),
    ],
)
def test_a_mistaken_flag_is_refused_with_the_fix(refusal, flags, expected):
    assert expected in refusal(*flags)


def test_a_dict_takes_paths_numpy_values_text_and_objects(load):
    hparams = load(
        overrides={
            "data_folder": Path("/a b/lr=1"),
            "lr": np.float64(1.2345678901234567e-5),
            "epochs": np.int64(4),
            "augment": np.False_,
            "sizes": np.arange(3),
            "betas": (np.float32(0.5), 0.9),
            "model": {"dropout": "0.25"},
            "opt_class": torch.optim.SGD,
            "max_grad_norm": math.inf,
        }
    )
    keys = ["train_csv", "lr", "epochs", "augment", "sizes", "betas"]
    expected = ["/a b/lr=1/train.csv", 1.2345678901234567e-5, 4, False, [0, 1, 2], (0.5, 0.9)]
    assert repr([hparams[key] for key in keys]) == repr(expected)
    assert (hparams["model"].dropout, hparams["opt_class"]) == (0.25, torch.optim.SGD)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"epohcs": 1}, "override epohcs: .* Did you mean epochs"),
        ({"loader": {"batchsize": 1}}, "Did you mean loader.batch_size"),
        ({"precision": "fp8"}, "must be fp32"),
        ("lr: 0.1", "must be a dict"),
    ],
)
def test_a_mistake_in_a_dict_raises(load, overrides, expected):
    with pytest.raises(HparamsError, match=expected):
        load(overrides=overrides)
