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
seen: []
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


@pytest.mark.parametrize("name", ["jit", "auto_mix_prec"])
@pytest.mark.parametrize("source", ["command line", "dict", "hparams"])
def test_a_set_option_that_we_lack_is_reported(caplog, name, source):
    build(
        **{"command line": {"run_opts": parsed(f"--{name}")}, "dict": {"run_opts": {name: True}}}.get(
            source, {name: True}
        )
    )
    assert f"run option {name} has no effect" in caplog.text


def test_remove_vector_weight_decay_is_taken_from_the_command_line(caplog):
    assert build(run_opts=parsed("--remove_vector_weight_decay")).remove_vector_weight_decay is True
    assert "no effect" not in caplog.text


def test_defaults_are_not_reported(caplog):
    build(run_opts=parsed(), jit=False, skip_nonfinite_grads=True)
    assert "no effect" not in caplog.text


def test_a_misspelt_option_is_still_refused():
    with pytest.raises(ValueError, match="Did you mean precision"):
        build(run_opts={"precison": "bf16"})
