"""No secret reaches a run's folder or its messages, and the record still repeats the run. All secrets are made up."""

import shlex
import sys
from pathlib import Path

import pytest

from brain_core import HparamsError, load_hparams, start_experiment
from brain_core.computed import was_computed
from brain_core.redaction import is_secret

SECRET = "zq7-made-up-41"
OTHER = "vx3-made-up-58"


def client(address, token=None):
    return address, token


def from_environment(name):
    import os

    return os.environ[name].strip()


def files_with(text):
    return [str(path) for path in Path("out").rglob("*") if path.is_file() and text in path.read_text()]


# Each has the file, the flags of the first start, and what its record must be given.
CASES = {
    "flag": ("hf_token: null", ["--hf_token", SECRET], ["--hf_token", SECRET]),
    "flag with =": ("hfToken: none", [f"--hfToken={SECRET}"], ["--hfToken", SECRET]),
    "nested flag": ("model: {api_key: x, size: 2}", ["--model.api_key", SECRET], ["--model.api_key", SECRET]),
    "mapping as a flag": ("m: {api_key: x}", ["--m", "{api_key:", SECRET + "}"], ["--m.api_key", SECRET]),
    "list": (f"api_keys: [{SECRET}]", [], ["--api_keys.0", SECRET]),
    "group": (f"secrets: {{hub: {SECRET}}}", [], ["--secrets.hub", SECRET]),
    "copies": (
        f"early: !ref <db_passwd>\ndb_passwd: &a {SECRET}\nalias: *a\nm: {{x: !copy <db_passwd>}}\nn: !copy <m>",
        [],
        ["--db_passwd", SECRET],
    ),
    "embedded": (
        f"hf_token: {SECRET}\nn: 2\nheader: !ref 'Auth: <hf_token> #<n> <precision>'\nagain: !ref <header>!",
        [],
        ["--hf_token", SECRET],
    ),
    "source of a secret": ("mine: x\napi_key: !ref <mine>", ["--mine", SECRET], ["--mine", SECRET]),
    "url": (f"db: postgres://me:{SECRET}@db/x", [], ["--db", f"postgres://me:{SECRET}@db/x"]),
    "url as a flag": ("db: x", [f"--db=https://db/x?a=1&token={SECRET}"], [f"--db=https://db/x?a=1&token={SECRET}"]),
    "part of a url": (f"pw: {SECRET}\ndb: !ref postgres://me:<pw>@db/x", [], ["--pw", SECRET]),
    "url in a template": (f"host: db\ndb: !ref ftp://me:{SECRET}@<host>", [], ["--db", f"ftp://me:{SECRET}@db"]),
    "included": ("hub: !include:hub.yaml\nused: !ref <hub[header]>", [], ["--hub.token", SECRET]),
    "argument by position": (f"c: !apply:{__name__}.client [here, {SECRET}]", [], ["--c.1", SECRET]),
    "computed from one": (
        f"password: {SECRET}\nx: !applyref:os.path.join [a, !ref <password>]",
        [],
        ["--password", SECRET],
    ),
    "environment": ("api_key: !applyref:os.getenv [MADE_UP]\nurl: !ref https://db/<api_key>", [], []),
    "environment under any name": ("x: !applyref:os.environ.get [MADE_UP]\ny: [!ref <x>]", [], []),
    "environment, expanded": ("x: !applyref:os.path.expandvars ['a/${MADE_UP}']", [], []),
    "environment, by a function": (f"x: !applyref:{__name__}.from_environment [MADE_UP]", [], []),
    "environment, in parts": ("x: !applyref:os.path.split [!applyref:os.getenv [MADE_UP]]\ny: !ref <x[1]>", [], []),
    "environment, when built": ("api_key: !apply:os.getenv [MADE_UP]", [], []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_record_holds_no_secret_and_repeats_the_run_once_it_is_given(start, write, monkeypatch, capsys, case):
    text, flags, again = CASES[case]
    monkeypatch.setenv("MADE_UP", SECRET if case.startswith("environment") else "")
    write(f"token: {SECRET}\nheader: !ref Bearer <token>", "hub.yaml")
    first = start("--output_folder=out", *flags, text=text)
    assert SECRET in repr(first)
    assert start_experiment(["out/hyperparams.yaml", *again]) == first
    assert "No value changed" in Path("out/log.txt").read_text()
    assert not files_with(SECRET) and SECRET not in capsys.readouterr().err

    monkeypatch.delenv("MADE_UP")
    with pytest.raises(HparamsError, match=f"Add {again[0].partition('=')[0]} VALUE" if again else "variable MADE_UP"):
        load_hparams("out/hyperparams.yaml")


@pytest.mark.parametrize("value", ["007", "1234", "1e5", "two words", "a"])
def test_a_short_or_odd_secret_is_withheld_and_comes_back_as_text(start, value):
    text = "password: x\ncopy: !ref <password>\nlogin: !ref me/<password>"
    first = start("--output_folder=out", "--password", *value.split(), text=text)
    assert shlex.split(Path("out/command.txt").read_text())[-2:] == ["--password", "**withheld**"]
    assert (
        Path("out/hyperparams.yaml")
        .read_text()
        .startswith("password: !PLACEHOLDER secret\ncopy: !ref <password>\nlogin: !ref me/<password>\n")
    )
    assert not files_with("two words")
    assert load_hparams("out/hyperparams.yaml", {"password": value}) == first


def test_the_recorded_command_asks_for_its_secret(start, refusal):
    start("--output_folder=out", "--hf_token", SECRET, text="hf_token: null")
    flags = shlex.split(Path("out/command.txt").read_text())[-2:]
    assert "--hf_token: a run's record holds no secrets" in refusal(*flags, text="hf_token: null")


def test_a_reading_may_be_replaced_by_a_flag_and_one_that_was_unset_may_stay_so(start, monkeypatch):
    monkeypatch.setenv("MADE_UP", "/data/a")
    start("--output_folder=out", text="a: !applyref:os.getenv [MADE_UP]\nb: !applyref:os.getenv [MADE_UP_2, none]")
    monkeypatch.delenv("MADE_UP")
    assert load_hparams("out/hyperparams.yaml", {"a": "/b"}) == {"a": "/b", "b": "none", "output_folder": "out"}


def test_a_changed_secret_is_not_logged_and_nor_is_one_that_the_script_prints_or_holds(start, write, monkeypatch):
    monkeypatch.setattr(sys, "argv", [write(f"login('{SECRET}', token=args.token)\n", "train.py")])
    for value, rate in ((SECRET, "0.1"), (OTHER, "0.2")):
        print(start("--output_folder=out", "--hf_token", value, "--lr", rate, text="hf_token: null\nlr: 1.0"))
    assert not files_with(SECRET) and not files_with(OTHER)
    assert "lr: 0.1 -> 0.2" in Path("out/log.txt").read_text()
    assert Path("out/train.py").read_text() == "login('**withheld**', token=args.token)\n"


def test_a_printed_key_of_several_lines_is_not_logged(start):
    print(start("--output_folder=out", text=f"private_key: |\n  {SECRET}\n  {OTHER}")["private_key"])
    assert not files_with(SECRET) and not files_with(OTHER)


def test_an_earlier_record_that_holds_secrets_is_kept_without_them(start, write, monkeypatch, caplog):

    earlier = 'hf_token: {}\nheader: "Bearer {}"\nendpoint: {}\nlr: 0.1\nnet: &net !new:torch.nn.ReLU\nsame: *net\n'
    write(earlier.format(SECRET, SECRET, OTHER), "out/hyperparams.yaml")
    write(f"cd /runs\npython train.py task.yaml --hf_token {SECRET} --lr 0.1\n", "out/command.txt")
    monkeypatch.setenv("MADE_UP", "another")
    start("--output_folder=out", text="endpoint: !applyref:os.getenv [MADE_UP]\nlr: 0.2")
    assert not files_with(SECRET) and not files_with(OTHER) and "lr: 0.1 -> 0.2" in caplog.text
    command = Path("out/history/1/command.txt").read_text()
    assert command == "cd /runs\npython train.py task.yaml --hf_token '**withheld**' --lr 0.1\n"
    kept = load_hparams("out/history/1/hyperparams.yaml", dict.fromkeys(["hf_token", "header", "endpoint"], "x"))
    assert kept["lr"] == 0.1 and kept["same"] is kept["net"]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("a: 1", [f"hf_token={SECRET}"]),
        ("password: 1", ["--password", SECRET]),
        (f"password: !{SECRET}", []),
        (f"password: *{SECRET}", []),
        (f"password: \u201c{SECRET}\u201d", []),
        (f"password: {SECRET}", ["--password.x", "1"]),
        (f"password: {SECRET}\nx: !new:float [!ref <password>]", []),
        (f"password: {SECRET}\nm: !new:dict {{a: !ref <password>}}\nx: !ref <m>/a", []),
        ("a: 1", ["--output_folder", f"s3://me:{SECRET}@bucket"]),
    ],
)
def test_no_mistake_quotes_a_secret(refusal, text, flags):
    assert SECRET[:8] not in refusal(*flags, text=text)


@pytest.mark.parametrize("flag", ["--help", "--print_hparams"])
def test_a_secret_is_not_shown(start, capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        start(flag, text=f"hf_token: {SECRET}\ndb: !ref ftp://me:{OTHER}@<host>\nhost: db\npad_token: <pad>")
    shown = capsys.readouterr().out
    assert SECRET not in shown and OTHER not in shown and "<pad>" in shown


def test_no_warning_quotes_a_secret(start, caplog):
    start("--api_key", f"'{SECRET}'", text=f"api_key: x\nhf_token: {OTHER}\nhost: null\nurl: !ref <host>/<hf_token>")
    assert len(caplog.messages) == 2 and SECRET not in caplog.text and OTHER not in caplog.text


def test_settings_that_only_look_like_secrets_are_recorded_as_they_are(start):
    text = "pad_token: '[PAD]'\neos_token: endoftext\nmin_key: loss\nmax_tokens: 9\ntokenizer: bpe\n"
    text += "use_auth_token: false\nrepo: ssh://git@host/x\nword: !applyref:str.upper [abc]"
    flags = ["--output_folder=out", "--eos_token", "end_of_text", "--min_key=wer", "--use_auth_token", "true"]
    first = start(*flags, text=text)
    assert load_hparams("out/hyperparams.yaml") == first and "word: ABC" in Path("out/hyperparams.yaml").read_text()
    assert shlex.split(Path("out/command.txt").read_text())[-len(flags) :] == flags and not files_with("withheld")


@pytest.mark.parametrize("tag", ["!apply:", "!applyref:"])
def test_a_value_from_the_environment_counts_as_secret_and_its_look_alikes_do_not(load, monkeypatch, tag):
    monkeypatch.setenv("MADE_UP", "4")
    hparams = load(f"a: {tag}os.getenv [MADE_UP]\nb: {tag}operator.mul [!ref <a>, 2]\nm: {{c: !ref <a>}}\nd: '4'")
    assert is_secret("a", hparams["a"]) and is_secret("b", hparams["b"]) and is_secret("c", hparams["m"]["c"])
    assert not is_secret("d", hparams["d"]) and not is_secret("a", "5")


def test_values_from_calls_are_known_as_computed(load):
    hparams = load(
        "stamp: !applyref:time.time_ns\nid: !apply:uuid.uuid4\nsame: !ref <id>\nfolder: !ref runs/<stamp>\n"
        "deeper: !ref <folder>/save\npaths: {log: !ref <folder>}\npair: !applyref:divmod [7, 2]\nitem: !ref <pair[0]>\n"
        "rate: 0.1\ntwice: !ref <rate> * 2\nlayer: !new:torch.nn.Dropout [!ref <rate>]"
    )
    assert {name for name, value in hparams.items() if not was_computed(name, value)} == {"rate", "twice", "layer"}
    assert not was_computed("folder", "runs/mine") and not was_computed("rate", hparams["stamp"])


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("output_folder: s3://bucket/run", []),
        ("root: gs://bucket\noutput_folder: !ref <root>/run", []),
        ("output_folder: !new:pathlib.Path ['s3://bucket/run']", []),
        ("a: 1", ["--output_folder", "s3://bucket/run"]),
        ("loggers: [!new:brain_core.TensorBoardLogger {folder: 's3://bucket/run'}]", []),
    ],
)
def test_a_url_is_no_folder(start, capsys, text, flags):
    with pytest.raises(SystemExit, match="2"):
        start(*flags, text=text)
    assert "not a URL" in capsys.readouterr().err and [path.name for path in Path().iterdir()] == ["task.yaml"]
