import contextlib
import logging
import multiprocessing
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from brain_core import Checkpointer, CheckpointError, load_hparams, start_experiment
from brain_core.options import OPTION_FIELDS
from tests.ranks import free_port, run_ranks
from tests.tasks import loader, make_batches, make_brain


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_help_lists_run_options_and_the_files_keys(start, capsys):
    with pytest.raises(SystemExit, match="0"):
        start("--help", "--lr", "0.5", text="lr: 0.1\nfolder: !PLACEHOLDER\nnet: !new:missing.Net\ndebug: true")
    shown = capsys.readouterr().out
    assert all(f"--{name} " in shown for name in OPTION_FIELDS)
    assert all(line in shown for line in ("--lr 0.5", "--folder !PLACEHOLDER", "--net !new:", "--debug true"))
    with pytest.raises(SystemExit, match="0"):
        start_experiment(["-h"])
    assert "--precision fp32" in capsys.readouterr().out


def test_no_file_is_a_mistake(capsys):
    with pytest.raises(SystemExit, match="2"):
        start_experiment(["--lr", "1"])
    assert "no hparams file was given" in capsys.readouterr().err


def test_print_hparams_resolves_and_builds_nothing(start, capsys):
    text = "a: 1\noutput_folder: !ref out/<a>\nmade: !apply:os.mkdir [!ref made<a>]"
    with pytest.raises(SystemExit, match="0"):
        start("--print_hparams", "--a", "2", text=text)
    assert capsys.readouterr().out == "a: 2\noutput_folder: out/2\nmade: !apply:os.mkdir [made2]\n"
    assert os.listdir() == ["task.yaml"]


def test_nothing_is_written_without_an_output_folder_or_in_a_replay(start, monkeypatch):
    start()
    monkeypatch.setenv("BRAIN_CORE_REPLAY", "bundle")
    assert start("--output_folder", "out")["output_folder"] == "out"
    assert os.listdir() == ["task.yaml"]


def test_the_saved_file_alone_reproduces_the_run(start):
    first = start("--output_folder", "my runs/é", "--model.hidden_size=5", "--debug", "--seed", "11")
    os.remove("task.yaml")
    again = start_experiment(["my runs/é/hyperparams.yaml"])
    assert repr(again) == repr(first) and again["debug"] is True
    assert again["modules"]["model"] is again["model"]
    torch.testing.assert_close(again["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)


def test_a_run_option_may_be_an_object(start):
    hparams = start(text="output_folder: !new:pathlib.Path [out]\ndevice: !new:torch.device [cpu]")
    assert hparams == {"output_folder": Path("out"), "device": torch.device("cpu")}
    assert load_hparams("out/hyperparams.yaml") == hparams


def test_a_second_start_keeps_the_record_and_says_what_changed(start, caplog):
    start("--output_folder=out")
    print("from the first")
    first = files_in("out")
    start("--output_folder=out", "--lr=0.5", "--model.dropout=0.2", "--compile")
    assert files_in("out/history/1") == {name: first[name] for name in first.keys() - {"log.txt", ".record.lock"}}
    assert load_hparams("out/hyperparams.yaml")["lr"] == 0.5
    assert Path("out/log.txt").read_text().count("from the first") == 1
    changes = ["lr: 0.001 -> 0.5", "model.dropout: 0.1 -> 0.2", "opt_class.lr: 0.001 -> 0.5"]
    assert caplog.messages[-1].split("\n  ")[1:] == [*changes, "compile: (not set) -> true"]
    start_experiment(["out/hyperparams.yaml"])
    assert "history/2. No value changed." in caplog.messages[-1]


def test_a_mistake_while_building_leaves_no_new_folder_and_spares_an_old_one(refusal, start):
    text = "made: !apply:os.makedirs [!ref <output_folder>/save]\nlayer: !new:torch.nn.Dropout [2]"
    assert "line 2 (layer)" in refusal(text=text)
    start("--output_folder=out")
    before = files_in("out")
    with pytest.raises(SystemExit):
        start("--output_folder=out", "--model.dropout=2")
    assert files_in("out") == before


@pytest.mark.parametrize("folder", ["task.yaml", "task.yaml/out", "results/" + "x" * 300, "results/\0"])
def test_a_folder_that_cannot_be_made_is_a_mistake(refusal, folder):
    assert "--output_folder: cannot write there" in refusal("--output_folder", folder)


def test_the_log_has_the_warnings_about_the_file(start):
    start("--output_folder", "out", text="precison: fp16")
    assert "Did you mean precision?" in Path("out/log.txt").read_text()


def test_the_log_takes_lines_but_no_redraws(start, capsys):
    start("--output_folder=out", text="said: !apply:print [while building]")
    for epoch in tqdm(range(2), mininterval=0, desc="outer"):
        for _ in tqdm(range(3), mininterval=0, desc="inner", leave=False):
            print("50%", end="\r")
        logging.getLogger("mine").info("epoch %d", epoch)
        logging.getLogger("mine").debug("hidden")
    print("\x1b[1mbold\x1b[0m", "café")
    lines = Path("out/log.txt").read_text("utf-8").split("\n")
    assert (lines[1], lines[4:]) == ("while building", ["bold café", ""])
    assert [line.partition(" ")[2] for line in lines[2:4]] == ["epoch 0", "epoch 1"]
    assert "inner" in capsys.readouterr().err


def test_the_users_own_console_handler_is_kept_and_copied(start, capsys):
    logging.root.addHandler(logging.StreamHandler())
    start("--output_folder=out")
    logging.getLogger("mine").info("once")
    assert capsys.readouterr().err == "once\n"
    assert Path("out/log.txt").read_text().endswith("\nonce\n")


def test_a_terminal_stays_a_terminal(start):
    leader, follower = os.openpty()
    with open(leader), open(follower, "w") as terminal, contextlib.redirect_stderr(terminal):
        start("--output_folder=out")
        assert sys.stderr is not terminal and sys.stderr.isatty() and sys.stderr.fileno() == follower


def test_a_forked_worker_logs_its_own_lines_only(start):
    def work():
        print("printed by the worker")
        logging.getLogger("mine").info("logged by the worker")

    start("--output_folder=out")
    print("begun", end=" ")
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    print("and ended")
    printed, logged, own = Path("out/log.txt").read_text().splitlines()[1:]
    assert (printed, own) == ("printed by the worker", "begun and ended")
    assert logged.endswith(" logged by the worker")


SCRIPT = """\
import sys
from brain_core import start_experiment

class Local:
    pass

hparams = start_experiment()
print(type(hparams["near"]).__name__, type(hparams["local"]).__name__, ascii(hparams["name"]), flush=True)
sys.stdin.readline()
raise KeyError("fatal")
"""


def test_a_real_script_leaves_a_full_record_that_a_second_live_run_does_not_touch(write):
    write(SCRIPT, "my code/train.py")
    write("class Near:\n    pass\n", "my code/model.py")
    write("name: café\nlr: 0.1\nnear: !new:model.Near\nlocal: !new:__main__.Local")
    write("lr: 0.2", "second.yaml")
    git = ["git", "-C", "my code", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    command = [sys.executable, "my code/train.py", "task.yaml", "--output_folder", "my runs/$x"]
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=ascii_locale, text=True, **pipes) as live:
        assert live.stdout.readline() == "Near Local 'caf\\xe9'\n"
        record = files_in("my runs/$x")
        start_experiment(["second.yaml", "--output_folder", "my runs/$x"])
        _, errors = live.communicate("\n", timeout=60)

    after = files_in("my runs/$x")
    assert all(after[name] == data for name, data in record.items() if name != "log.txt")
    assert b"lr: 0.2" in after["history/1/hyperparams.yaml"]
    assert record["train.py"] == SCRIPT.encode()
    assert shlex.split(record["command.txt"].decode()) == ["cd", os.getcwd(), *command]
    assert f"git commit: {commit}\n" in record["environment.txt"].decode()
    assert f"torch=={torch.__version__}".partition("+")[0] in record["environment.txt"].decode()
    assert live.returncode == 1 and errors.startswith("Traceback") and errors.endswith("KeyError: 'fatal'\n")
    assert errors in after["log.txt"].decode() and b"Near Local" in after["log.txt"]


def start_on_rank(rank, folder, *argv):
    os.chdir(folder)
    try:
        start_experiment([argument.format(rank=rank) for argument in argv])
    except SystemExit as stop:
        return stop.code
    print(f"printed by rank {rank}")
    return 0


def test_only_rank_0_writes(write, tmp_path):
    assert run_ranks(start_on_rank, 2, tmp_path, write(), "--output_folder=out") == [0, 0]
    assert Path("out/log.txt").read_text().splitlines()[1:] == ["printed by rank 0"]
    assert not Path("out/history").exists()


@pytest.mark.parametrize("flag", ["--seed=-{rank}", "--model.dropout={rank}.5"])
def test_a_mistake_on_one_rank_ends_all_of_them(write, tmp_path, flag):
    assert run_ranks(start_on_rank, 2, tmp_path, write(), "--output_folder=out/run", flag) == [2, 2]
    assert not Path("out").exists()


def test_under_torchrun_a_mistake_is_told_once_and_every_rank_exits_with_2(write):
    write("from brain_core import start_experiment\nstart_experiment()", "train.py")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={free_port()}", "train.py", write(), "--epohcs=1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    errors = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120).stderr
    assert errors.count("error: --epohcs: there is no such key") == 1
    assert re.findall(r"exitcode +: (\S+)", errors) == ["2", "2"]


def test_a_refused_commands_record_comes_back_if_a_later_fit_accepts_it(start):
    def fit(lr):
        start("--output_folder=out", f"--lr={lr}")
        return lambda folder: make_brain(checkpointer=Checkpointer(folder), noise=lr).fit(range(1), loader(batches))

    batches = make_batches(2)
    fit(0.1)("out/first")
    again = fit(0.2)
    with pytest.raises(CheckpointError, match="would have no effect"):
        again("out/first")
    assert load_hparams("out/hyperparams.yaml")["lr"] == 0.1
    again("out/second")
    assert [load_hparams(f"{each}/hyperparams.yaml")["lr"] for each in ("out", "out/history/1")] == [0.2, 0.1]
