import random
from pathlib import Path

import numpy as np
import pytest
import torch

from brain_core import HparamsError, load_hparams
from brain_core.config import limits


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a: 3\nx: !ref <b> * 2\nb: !ref <a> + 1", 8),
        ("x: !ref <c>/d\nc: !ref <b[k]>/c\nb: !ref <a>\na: {k: b}", "b/c/d"),
        ("a: -3\nb: 2\nx: !ref <a> * <b>", -6),
        ("a: -3\nx: !ref <a> ** 2", 9),
        ("a: 3\nx: !ref -<a>", -3),
        ("a: 3\nx: !ref 1e-<a>", 0.001),
        ("a: .inf\nx: !ref <a> / 2", float("inf")),
        ("a: 1\nb: 2\nx: !ref <a>_<b>", "1_2"),
        ("a: '2024'\nb: '12'\nx: !ref <a>/<b>", "2024/12"),
        ("a: <unk>\nx: !ref <a>", "<unk>"),
        ("b: 1\na: '<b>/x'\nx: !ref <a>/y", "<b>/x/y"),
        ("b: 1\na: &a <b>/x\nx: *a", "<b>/x"),
        ("unk: <unk>\nx: !ref <unk> and <unk>", "<unk> and <unk>"),
        ("net: !new:dict\na: <net> says\nx: !ref <a>", "<net> says"),
        ("a: [4, 5]\nx: !ref <a[1]>", 5),
        ("x: (0.9, 1e-8)", (0.9, 1e-8)),
        ("x: ((1, 2), (3,), 'a)', None)", ((1, 2), (3,), "a)", None)),
        ("x: '(1, 2)'", "(1, 2)"),
        ("a: 1e-8\nb: p, q\nx: !ref (<a>, <b>, <a> * 2)", (1e-8, "p, q", 2e-8)),
        ("x: [yes, no, up]", ["yes", "no", "up"]),
        ("x: 2024-13-45", "2024-13-45"),
        ("debug: yes\nx: !ref <debug>", True),
        ("output_folder: 007\nx: !ref <output_folder>", "007"),
        ("---\nx: 1\n---\n", 1),
    ],
)
def test_a_file_gives_the_value_that_was_written(load, text, value):
    assert repr(load(text)["x"]) == repr(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\nx: !new:torch.nn.Dropout 0.1", "line 2 (x): arguments go in a list"),
        ("x: !name:torch.optim.SGD lr=0.1", "arguments go in a list"),
        (
            "a: 1\nx: !new:torch.nn.Linaer",
            "line 2 (x): torch.nn has no Linaer. Did you mean torch.nn.Linear?",
        ),
        ("x: !new:no_such_package.Net", "no_such_package cannot be imported"),
        ("x: !new:torch.nn.Linear\n  in_features: 1\n  out_featurs: 1", "line 3 (x.out_featurs): "),
        ("x: !new:torch.nn.GRU\n  input_size: 1\n  hidden_size: 1\n  layers: 1", "line 4 (x.layers): "),
        ("x: !name:torch.optim.SGD {learning_rate: 1}", "takes no argument learning_rate"),
        ("x: !new:torch.nn.Linear [1]", "missing a required argument: 'out_features'"),
        ("x: !new:torch.nn.Dropout [1.5]", "line 1 (x): torch.nn.Dropout failed (ValueError: dropout prob"),
        ("p: '0.5'\nx: !new:torch.nn.Dropout [!ref <p>]", "p is the text '0.5'"),
        ("x: !new:torch.nn.Dropout\n  p: 0,5", "x.p is the text '0,5'"),
        ("```yaml\nx: 1\n```", "line 1: this is a Markdown code fence"),
        ("x: !new:torch.zeros [1]", "Use !apply:"),
        ("x: !apply:torch.nn.ReLU", "Use !new:"),
        ("x: !new: torch.nn.ReLU", "with no space"),
        ("x: !nwe:torch.nn.ReLU", "Did you mean !new:?"),
        ("x: [!new:torch.nn.ReLU]", "Put a space between them"),
        ("x: !applyref:torch.zeros [1]", "must give plain data"),
        ("lr: 1\nx: !ref <lrr>", "line 2 (x): <lrr> names no key 'lrr'. Did you mean lr?"),
        ("a: {b: 1}\nx: !ref <a.b>", "Write <a[b]>"),
        ("a: 0\nx: !ref 1 / <a>", "division by zero"),
        ("a: !apply:len [[1]]\nx: !ref <a> * 2", "has no value until objects are built"),
        ("a: !ref <b>\nb: !ref <c> + 1\nc: !ref <a>", "cycle (a -> b -> c -> a)"),
        ("a: {b: !ref <a>}", "cycle"),
        ("a: !ref <a[b]>", "cycle"),
        ("a: &a [*a]", "no complete anchor"),
        ("a: !include:task.yaml", "includes itself"),
        ("a: 1\nb: !include:missing.yaml", "line 2 (b): there is no file"),
        ("", "the file is empty"),
        ("# nothing\n", "the file is empty"),
        ("- 1", "not a mapping"),
        ("a:\n\tb: 1", "line 2: YAML takes no tabs"),
        ("a: 1\nb: 2\na: 3", "line 3 (a): this is a duplicate of the key at task.yaml, line 1"),
        ("a: [1, 2\nb: 2\nc: 3", "line 1: this is not valid YAML"),
        ("a: 1\n---\nb: 2", "line 2: a second YAML document"),
        ("a: {betas: (0.9, 0.99)}", "cannot stand inside"),
        ("a: 1\naugment: no", 'line 2 (augment): no could be a truth value or a word. Write false, or "no"'),
        ("a: [Yes, No]", "could be a truth value"),
        ("a:\n\u00a0\u00a0b: 1", "U+00A0"),
        ("a: \u201ctext\u201d", "U+201C"),
        ("a: \u22121.5", "U+2212"),
        ("a: 1\nb: café".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"a: 1\n\0\0\0", "this is not UTF-8 text (it has NUL bytes)"),
        ("a: 1\nb: \x07", "line 2: this is not valid YAML"),
        ("a: 1\nprecision: fp8", "line 2: The run option precision must be"),
    ],
)
def test_a_mistake_in_the_file_is_refused_with_its_place(refusal, text, expected):
    message = refusal(text=text)
    assert expected in message and "task.yaml" in message


def test_a_missing_file_is_refused_with_the_nearest_name(write):
    write()
    with pytest.raises(HparamsError, match=r"there is no file .*tsak.yaml. Did you mean task.yaml"):
        load_hparams("tsak.yaml")
    with pytest.raises(HparamsError, match="cannot be read"):
        load_hparams(".")


def test_every_unset_placeholder_is_named_with_its_flag(refusal, start):
    text = "a: !PLACEHOLDER\nb: !PLACEHOLDER\nc:\n  d: !PLACEHOLDER\ne: !ref <a>/x"
    message = refusal(text=text)
    assert all(part in message for part in ("line 1", "line 2", "line 4", "--a VALUE --b VALUE --c.d VALUE"))
    hparams = start("--a", "/a: b", "--b", "2", "--c.d", "*.wav", text=text)
    assert hparams == {"a": "/a: b", "b": 2, "c": {"d": "*.wav"}, "e": "/a: b/x"}


def test_a_key_that_is_nearly_a_run_option_gets_a_warning(load, caplog):
    load("precison: fp16\nmax_grad_norm_critic: 1")
    assert caplog.messages == ["task.yaml, line 1 (precison): this is not a run option. Did you mean precision?"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            "guard: [!new:brain_core.SpikeGuard ]",
            "line 1 (guard): the Brain does not read this key. Did you mean guards?",
        ),
        ("sheduler_factory: !name:dict", "Did you mean scheduler_factory?"),
        ("monitor: loss\nlogger: !new:dict", None),
        ("guard: !new:brain_core.SpikeGuard\nguards: [!ref <guard>]", None),
        ("a: x\nb: <a>/train.csv", "line 2 (b): <a> stays as it is"),
        ("seed: 1\noutput_folder: results/<seed>", "line 2 (output_folder): <seed> stays as it is"),
        ("a: x\nb: '<a>'\nc: <unk>", None),
        ("a: null\nx: !ref <a>/x", "line 2 (x): this gives the text 'None/x'. If it is used, give <a> a value"),
        ("a: null\nx: !ref <a>", None),
        ("lr: 1\nx: !ref lr", "A reference is written `!ref <key>`"),
        ("lr: 1\nx: !ref <lr * 2", "A reference is written `!ref <key>`"),
        ("lr: 1\nx: !ref results/plain", None),
        ("a: wide\nx: !ref <a> * 2", "the text 'wide * 2'. !ref computes only"),
        ("a: 3\nx: !ref max(<a>, 1)", "the text 'max(3, 1)'. !ref computes only"),
        ("a: None", "None is text in YAML"),
        ("a: 'None'\nb: (1, None)\nmax_grad_norm: None", None),
        ("seed: '5'", "'5' is not a whole number, so nothing is seeded"),
        ("seed: 1.5", "1.5 is not a whole number"),
        ("seed: null", None),
        (
            "a: !include:part.yaml\n  dropuot: 0.2",
            "line 2 (a.dropuot): the included file has no such key. Did you mean",
        ),
        ("a: !include:part.yaml\n  dropout: 0.2\n  width: 3", None),
    ],
)
def test_what_is_allowed_but_seldom_meant_gets_a_warning(load, write, caplog, text, warning):
    write("dropout: 0.1", "part.yaml")
    load(text)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_whole_seed_seeds_even_as_a_float(load):
    assert load("seed: 1\nx: !apply:random.random", {"seed": np.float64(3)})["x"] == random.Random(3).random()


def test_nothing_is_built_before_the_whole_file_is_checked(refusal):
    refusal(text="first: !apply:os.mkdir [built]\nsecond: !new:torch.nn.Linaer")
    assert not Path("built").exists()


CLEAN = "name: café\nflag: true\nbetas: (0.9, 0.99)\nx: !ref <name>/x\nnote: |\n  a\n  b\n"


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n", 4),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "TRUE"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_values(write, saved):
    assert load_hparams(write(saved, "my runs/é.yaml")) == {
        "name": "café",
        "flag": True,
        "betas": (0.9, 0.99),
        "x": "café/x",
        "note": "a\nb\n",
    }


def test_an_include_is_found_beside_the_including_file_and_takes_overrides(write):
    write("width: 4\npart: !include:parts/a.yaml\n  size: !ref <width>\nx: !ref <part[twice]>", "my runs/t.yaml")
    write("size: !PLACEHOLDER\ntwice: !ref <size> * 2\nmore: !include:b.yaml", "my runs/parts/a.yaml")
    write("word: café".encode("utf-8-sig"), "my runs/parts/b.yaml")
    part = {"size": 4, "twice": 8, "more": {"word": "café"}}
    assert load_hparams("my runs/t.yaml") == {"width": 4, "part": part, "x": 8}
    assert load_hparams("my runs/t.yaml", {"part.size": 5})["x"] == 10


def levels(count, first, line):
    return "\n".join([first, *(line.replace("@", str(i)).replace("$", str(i - 1)) for i in range(1, count))])


RUNAWAYS = {
    "size": "a: " + "x" * limits.MAX_BYTES,
    "values": "a: [" + "1," * limits.MAX_VALUES + "]",
    "nesting": "a: " + "[" * 5000 + "]" * 5000,
    "nested tuples": "a: " + "(" * 5000 + ")" * 5000,
    "aliases": levels(30, "a0: &a0 [1]", "a@: &a@ [*a$, *a$, *a$]"),
    "nesting by aliases": levels(1000, "a0: &a0 [1]", "a@: &a@ [*a$]"),
    "merges": levels(1000, "a0: &a0 {k0: 1}", "a@: &a@ {<<: *a$, k@: 1}"),
    "references": levels(30, "a0: [1]", "a@: [!ref <a$>, !ref <a$>, !ref <a$>]"),
    "copies": levels(30, "a0: [1]", "a@: [!copy <a$>, !copy <a$>, !copy <a$>]"),
    "composed tuples": "a: 1\nb: !ref (<a>" + ",1" * limits.MAX_VALUES + ")",
    "text": levels(60, "a0: x", "a@: !ref <a$><a$>"),
    "chain": levels(2000, "a1999: 1", "a$: !ref <a@> + 1"),
    "power": "a: 9\nb: !ref <a> ** <a> ** <a> ** <a>",
    "products": levels(60, "a0: 9", "a@: !ref <a$> * <a$>"),
}


@pytest.mark.parametrize("kind", RUNAWAYS)
def test_a_runaway_document_is_refused(refusal, kind):
    message = refusal(text=RUNAWAYS[kind])
    assert "over the limit" in message or "too large" in message


def test_untagged_references_that_multiply_are_each_read_once(load):
    text = levels(40, "a0: <missing>\nb0: <missing>", "a@: <a$><b$>\nb@: <a$><b$>")
    assert load(text + "\nx: !ref <a39>")["a39"] == "<a38><b38>"


def test_includes_that_multiply_are_refused(write):
    for i in range(30):
        write(f"a: !include:{i + 1}.yaml\nb: !include:{i + 1}.yaml", f"{i}.yaml")
    write("a: 1", "30.yaml")
    with pytest.raises(HparamsError, match="over the limit"):
        load_hparams("0.yaml")


def test_a_whole_number_under_seed_seeds_everything_before_building(load):
    text = "net: !new:torch.nn.Linear [2, 2]\nn: !apply:numpy.random.rand\nr: !applyref:random.random\nseed: 1"
    hparams = load(text, {"seed": 5})
    torch.manual_seed(5)
    assert torch.equal(hparams["net"].weight, torch.nn.Linear(2, 2).weight)
    assert (hparams["n"], hparams["r"]) == (np.random.RandomState(5).rand(), random.Random(5).random())


def test_seeding_by_hand_works(load):
    hparams = load("s: 5\n__set_seed: !apply:brain_core.seed_everything [!ref <s>]\nr: !apply:random.random")
    assert hparams == {"s": 5, "r": random.Random(5).random()}


def test_the_users_own_exception_is_raised_as_it_is(load, write, monkeypatch, tmp_path):
    write("class Net:\n    def __init__(self, size):\n        len(size)\n", "own_network.py")
    write("import a_package_that_is_missing\n", "own_broken.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TypeError) as raised:
        load("a: !new:torch.nn.Sequential [!new:own_network.Net [1]]")
    assert str(raised.value) == "object of type 'int' has no len()"
    assert any(entry.path.name == "own_network.py" for entry in raised.traceback)
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        load("a: !new:own_broken.Net")
