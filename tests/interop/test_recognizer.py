"""A CTC recognizer with the parts and the habits of SpeechBrain's own recipes, from waveforms to a test WER."""

import pytest
import speechbrain as sb
import torch
from hyperpyyaml import load_hyperpyyaml
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.decoders import ctc_greedy_decode
from speechbrain.utils.checkpoints import average_checkpoints

from tests.interop.recipe import BASES, Killed

YAML = """
output_folder: !PLACEHOLDER
noprogressbar: True
ckpt_interval_steps: 1
kill_after: null
features: !new:speechbrain.lobes.features.Fbank {sample_rate: 8000, n_fft: 200, n_mels: 12}
normalize: !new:speechbrain.processing.features.InputNormalization {update_until_epoch: 3}
mask: !new:speechbrain.augment.freq_domain.SpectrogramDrop
    {drop_length_low: 1, drop_length_high: 3, drop_count_low: 1, drop_count_high: 2}
encoder: !new:speechbrain.nnet.containers.Sequential
    input_shape: [null, null, 12]
    conv: !name:speechbrain.nnet.CNN.Conv1d {out_channels: 16, kernel_size: 5}
    norm: !name:speechbrain.nnet.normalization.BatchNorm1d
    activation: !new:torch.nn.GELU
    dropout: !new:torch.nn.Dropout [0.1]
    output: !name:speechbrain.nnet.linear.Linear {n_neurons: 4}
model: !new:torch.nn.ModuleList [[!ref <encoder>]]
modules: {normalize: !ref <normalize>, encoder: !ref <encoder>}
opt_class: !name:torch.optim.AdamW {lr: 0.01}
noam: !new:speechbrain.nnet.schedulers.NoamScheduler {lr_initial: 0.05, n_warmup_steps: 4}
epoch_counter: !new:speechbrain.utils.epoch_loop.EpochCounter {limit: 3}
errors: !name:speechbrain.utils.metric_stats.ErrorRateStats
train_logger: !new:speechbrain.utils.train_logger.FileTrainLogger [!ref <output_folder>/train_log.txt]
checkpointer: !new:speechbrain.utils.checkpoints.Checkpointer
    checkpoints_dir: !ref <output_folder>/save
    recoverables: {model: !ref <model>, normalizer: !ref <normalize>, noam: !ref <noam>, counter: !ref <epoch_counter>}
"""


class Recognizer:
    def compute_forward(self, batch, stage):
        if stage == sb.Stage.TRAIN and self.optimizer_step == self.hparams.kill_after:
            raise Killed
        wavs, lens = batch.to(self.device).sig
        feats = self.modules.normalize(self.hparams.features(wavs), lens, epoch=self.hparams.epoch_counter.current)
        if stage == sb.Stage.TRAIN:
            feats = self.hparams.mask(feats)
        return self.modules.encoder(feats).float().log_softmax(-1), lens

    def compute_objectives(self, predictions, batch, stage):
        (scores, lens), (tokens, token_lens) = predictions, batch.tokens
        if stage != sb.Stage.TRAIN:
            self.errors.append(batch.id, ctc_greedy_decode(scores, lens, blank_id=0), tokens, target_len=token_lens)
        return sb.nnet.losses.ctc_loss(scores, tokens, lens, token_lens, blank_index=0)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if should_step:
            self.hparams.noam(self.optimizer)

    def on_stage_start(self, stage, epoch=None):
        self.errors = self.hparams.errors()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.TRAIN:
            self.train_stats = {"loss": stage_loss}
            return
        stats = {"loss": stage_loss, "WER": self.errors.summarize("error_rate")}
        if stage == sb.Stage.VALID:
            self.hparams.train_logger.log_stats({"epoch": epoch}, self.train_stats, stats)
            self.checkpointer.save_and_keep_only(meta=stats, min_keys=["loss"], num_to_keep=2)
        else:
            self.hparams.train_logger.log_stats({"loaded": self.hparams.epoch_counter.current}, test_stats=stats)
            self.checkpointer.save_and_keep_only(meta={"loss": -1.0}, min_keys=["loss"], num_to_keep=1)

    def on_evaluate_start(self, max_key=None, min_key=None):
        super().on_evaluate_start()
        best = self.checkpointer.find_checkpoints(max_key=max_key, min_key=min_key)
        self.hparams.model.load_state_dict(average_checkpoints(best, recoverable_name="model"))


def melodies(count, damaged=()):
    """Two or three tones, whose pitches are the words."""

    @sb.utils.data_pipeline.takes("number")
    @sb.utils.data_pipeline.provides("sig", "tokens")
    def pipeline(number):
        tokens = (number + torch.arange(2 + number % 2)) % 3 + 1
        sig = torch.sin(0.7 * tokens[:, None] * torch.arange(480)).flatten()
        yield sig * torch.nan if number in damaged else sig
        yield tokens

    return DynamicItemDataset({f"utt{n}": {"number": n} for n in range(count)}, [pipeline], ["id", "sig", "tokens"])


def main(base, folder, *arguments, damaged=()):
    _, run_opts, overrides = sb.parse_arguments(["train.yaml", "--output_folder", str(folder), *arguments])
    sb.utils.seed_everything(0)
    hparams = load_hyperpyyaml(YAML, overrides)
    task = type("ASR", (Recognizer, BASES[base]), {})
    brain = task(hparams["modules"], hparams["opt_class"], hparams, run_opts, hparams["checkpointer"])
    training, validation = {"batch_size": 4, "shuffle": True}, {"batch_size": 3}
    brain.fit(hparams["epoch_counter"], melodies(16, damaged), melodies(6), None, training, validation)
    brain.evaluate(melodies(6), min_key="loss", test_loader_kwargs={"batch_size": 3})
    return brain


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.modules.state_dict(), expected.modules.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_model_and_the_log_are_speechbrains(tmp_path, precision):
    assert_same_model(*(main(base, tmp_path / base, "--precision", precision) for base in BASES))
    ours, theirs = ((tmp_path / base / "train_log.txt").read_text() for base in BASES)
    assert ours == theirs and "test WER" in ours


def test_a_damaged_recording_is_named_and_the_run_resumes_exactly(tmp_path, caplog):
    whole = main("ours", tmp_path / "whole", damaged={5})
    assert whole.skipped_steps == 0 and "Left out of step" in caplog.text and "utt5" in caplog.text
    assert all(tensor.isfinite().all() for tensor in whole.modules.state_dict().values())
    with pytest.raises(Killed):
        main("ours", tmp_path / "killed", "--kill_after", "4", damaged={5})
    assert_same_model(main("ours", tmp_path / "killed", damaged={5}), whole)


def test_a_model_trained_under_speechbrain_is_tested_alike(tmp_path):
    theirs = main("theirs", tmp_path)
    ours = main("ours", tmp_path, "--test_only")
    assert_same_model(ours, theirs)
    assert ours.errors.scores == theirs.errors.scores
