import json

import pytest
import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml

import brain_core
from tests.interop.recipe import Classifier, assert_same, build, fit, learnt

YAML = """
lr: 0.05
noprogressbar: True
max_grad_norm: 2.0
grad_accumulation_factor: 3
ckpt_interval_minutes: 15
log_interval: 10
output_folder: !PLACEHOLDER
_seen: []
evaluated: []
kill_after: null
normalize: !new:speechbrain.processing.features.InputNormalization
encoder: !new:speechbrain.nnet.linear.Linear {input_size: 4, n_neurons: 8}
head: !new:speechbrain.nnet.linear.Linear {input_size: 8, n_neurons: 2}
model: !new:torch.nn.ModuleList [[!ref <encoder>, !ref <head>]]
modules: {normalize: !ref <normalize>, encoder: !ref <encoder>, head: !ref <head>}
opt_class: !name:torch.optim.Adam {lr: !ref <lr>}
noam: !new:speechbrain.nnet.schedulers.NoamScheduler {lr_initial: !ref <lr>, n_warmup_steps: 4}
newbob: !new:speechbrain.nnet.schedulers.NewBobScheduler {initial_value: !ref <lr>}
epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter {limit: 2}
checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <output_folder>/save
    recoverables: {model: !ref <model>, counter: !ref <epoch_counter>}
"""


def parsed(*arguments):
    return sb.parse_arguments(["train.yaml", *arguments])[1]


def test_a_script_with_speechbrains_parser_and_yaml_trains_as_before(tmp_path):
    def main(base, folder):
        arguments = f"train.yaml --lr 0.02 --log_interval=1 --grad_accumulation_factor 1 --output_folder {folder}"
        _, run_opts, overrides = sb.parse_arguments(arguments.split())
        sb.utils.seed_everything(3)
        hparams = load_hyperpyyaml(YAML, overrides)
        task = type("Task", (Classifier, base), {})
        return fit(task(hparams["modules"], hparams["opt_class"], hparams, run_opts, hparams["checkpointer"]))

    ours = main(brain_core.Brain, tmp_path / "ours")
    assert (ours.max_grad_norm, ours.log_interval, ours.optimizer_step) == (2.0, 1, 12)
    assert (tmp_path / "ours" / "metrics.jsonl").exists()
    theirs = main(sb.Brain, tmp_path / "theirs")
    torch.testing.assert_close(learnt(ours), learnt(theirs))


def test_only_options_on_the_command_line_win_over_hparams():
    brain = build(run_opts=parsed("--max_grad_norm=5.0"), max_grad_norm=1.0, precision="bf16", nonfinite_patience=9)
    assert (brain.max_grad_norm, brain.precision, brain.nonfinite_patience) == (5.0, "bf16", 9)
    assert brain.distributed_backend is None


def test_a_step_limit_that_the_parser_leaves_as_text_stops_the_run():
    limited = fit(build(run_opts=parsed("--optimizer_step_limit", "8")))
    assert_same(limited, fit(build("theirs", optimizer_step_limit=8)))


def test_a_step_limit_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="optimizer_step_limit must be a whole number"):
        build(run_opts=parsed("--optimizer_step_limit", "many"))


def test_negative_values_turn_clipping_and_intervals_off():
    brain = build(run_opts=parsed("--max_grad_norm=-1", "--ckpt_interval_steps=-1"), ckpt_interval_minutes=-1)
    assert (brain.max_grad_norm, brain.ckpt_interval_steps, brain.ckpt_interval_minutes) == (None, 0, 0)


@pytest.mark.parametrize("name", ["jit", "profile_training"])
@pytest.mark.parametrize("source", ["command line", "dict", "hparams"])
def test_a_set_option_that_we_lack_is_reported(caplog, name, source):
    build(
        **{"command line": {"run_opts": parsed(f"--{name}")}, "dict": {"run_opts": {name: True}}}.get(
            source, {name: True}
        )
    )
    assert f"run option {name} has no effect" in caplog.text


@pytest.mark.parametrize(("flag", "precision"), [("auto_mix_prec", "fp16"), ("bfloat16_mix_prec", "bf16")])
def test_the_older_flags_for_a_precision_set_it_unless_one_is_chosen(flag, precision):
    assert build(run_opts=parsed(f"--{flag}"), precision="fp32").precision == precision
    assert build(**{flag: True}).precision == precision
    assert build(run_opts=parsed("--precision=fp32"), **{flag: True}).precision == "fp32"
    assert build(precision="bf16", **{flag: True}).precision == "bf16"


def test_a_step_can_read_the_older_flags_as_in_speechbrain():
    for settings in ({"run_opts": parsed("--bfloat16_mix_prec")}, {"bfloat16_mix_prec": True}, {}):
        ours, theirs = (build(base, **settings) for base in ("ours", "theirs"))
        assert (ours.auto_mix_prec, ours.bfloat16_mix_prec) == (theirs.auto_mix_prec, theirs.bfloat16_mix_prec)
    assert build(run_opts=parsed("--auto_mix_prec")).auto_mix_prec  # SpeechBrain has no fp16 on the CPU.


def test_the_older_flag_for_bf16_trains_as_in_speechbrain():
    ours, theirs = (fit(build(base, run_opts=parsed("--bfloat16_mix_prec"))) for base in ("ours", "theirs"))
    assert_same(ours, theirs)


@pytest.mark.parametrize("checkpointer", ["ours", "theirs"])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_debug_run_keeps_its_checkpoints_only_if_asked(tmp_path, checkpointer, persistent):
    def resumed(base, saver):
        flags = ["--debug", *["--debug_persistently"] * persistent]
        fit(build(base, folder=tmp_path / base, checkpointer=saver, run_opts=parsed(*flags)))
        brain = build(base, folder=tmp_path / base, checkpointer=saver)
        brain.on_fit_start()
        return brain

    ours, theirs = resumed("ours", checkpointer), resumed("theirs", "theirs")
    assert ours.optimizer_step == theirs.optimizer_step == 4 * persistent
    torch.testing.assert_close(ours.hparams.model.state_dict(), theirs.hparams.model.state_dict(), rtol=0, atol=0)


def test_a_persistent_debug_run_that_resumes_adds_to_its_metrics(tmp_path):
    for _ in range(2):
        flags = parsed("--debug", "--debug_persistently", "--debug_epochs=1")
        fit(build(folder=tmp_path / "save", run_opts=flags, output_folder=tmp_path, log_interval=1))
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert {row["step"] for row in rows} >= {1, 2, 3, 4} and not (tmp_path / "debug").exists()


@pytest.mark.parametrize(("flag", "updates"), [("--debug_epochs=-1", 6), ("--debug_batches=0", 12)])
def test_a_debug_limit_can_be_turned_off(flag, updates):
    ours, theirs = (fit(build(base, run_opts=parsed("--debug", flag))) for base in ("ours", "theirs"))
    assert ours.optimizer_step == updates
    assert_same(ours, theirs)


def test_remove_vector_weight_decay_is_taken_from_the_command_line(caplog):
    assert build(run_opts=parsed("--remove_vector_weight_decay")).remove_vector_weight_decay is True
    assert "no effect" not in caplog.text


def test_defaults_are_not_reported(caplog):
    build(run_opts=parsed(), jit=False, skip_nonfinite_grads=True)
    assert "no effect" not in caplog.text


def test_a_misspelt_option_is_still_refused():
    with pytest.raises(ValueError, match="Did you mean precision"):
        build(run_opts={"precison": "bf16"})
