# Classification of spoken digits from log-mel features.
#   python recipes/spoken_digits/train.py hparams/spoken_digits.yaml

seed: 1
output_folder: !ref results/spoken_digits/<seed>

# The Free Spoken Digit Dataset (CC BY-SA 4.0) is downloaded to this folder unless it is there.
data_folder: results/fsdd
data_url: https://github.com/Jakobovski/free-spoken-digit-dataset/archive/26eb9aaf76e81b692f806f9140c2d2777410d7a1.tar.gz
sample_rate: 8000
batch_seconds: 12.0
num_workers: 0

# The run ends at whichever comes first.
steps: 2000
number_of_epochs: 1000
optimizer_step_limit: !ref <steps>

lr: 0.003
label_smoothing: 0.1
precision: fp32
ckpt_interval_minutes: 10

guards:
    - !new:brain_core.DivergenceGuard {tolerance: 0.05}
recovery: !new:brain_core.Rollback

bands: 40

modules:
    features: !new:speech.features.LogMel
        sample_rate: !ref <sample_rate>
        bands: !ref <bands>
    augment: !new:speech.features.Augment
        tempo: 0.15
        bands: 8
        frames: 8
    model: !new:speech.model.DilatedConvNet
        bands: !ref <bands>
        width: 96
        dilations: [1, 2, 4]
        outputs: 10

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    weight_decay: 0.05

scheduler_factory: !name:speech.model.warmup_cosine
    steps: !ref <steps>

epoch_counter: !new:brain_core.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/checkpoints
