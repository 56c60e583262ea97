# The language model in fp16, with a tuned GradScaler. On a CPU, fp16 is slow: shorten it with --steps 20.
#   python recipes/language_model/train.py hparams/language_model_fp16.yaml --scaler_factory.init_scale 256

seed: 1
output_folder: !ref results/language_model_fp16/<seed>

# Any file. Unset, the model learns the English text that ships with Python.
text_file: null
context: 64
batch_size: 16
num_workers: 0

# The run ends at whichever comes first.
steps: 900
number_of_epochs: 100
optimizer_step_limit: !ref <steps>

lr: 0.004
warmup_steps: 100
max_grad_norm: 1.0
ckpt_interval_minutes: 10

precision: fp16
scaler_factory: !name:torch.amp.GradScaler
    init_scale: 1024
    growth_interval: 500

guards:
    - !new:brain_core.DivergenceGuard {tolerance: 0.05}
recovery: !new:brain_core.Rollback

prompt: "The "
sample_length: 300
temperature: 0.7

model: !new:model.ByteTransformer
    context: !ref <context>
    width: 96
    layers: 3
    heads: 4
    dropout: 0.0
    norm_first: true

modules:
    model: !ref <model>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    betas: (0.9, 0.99)
    weight_decay: 0.1

scheduler_factory: !name:__main__.warmup_cosine
    warmup: !ref <warmup_steps>
    steps: !ref <steps>

epoch_counter: !new:brain_core.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/checkpoints
