# A run that diverges and repairs itself. The learning rate warms up towards a value far too high for a post-norm
# transformer, and the loss collapses without a NaN. DivergenceGuard notices, and Rollback goes back and caps the rate.
#   python recipes/language_model/train.py hparams/language_model_divergence.yaml
# To see it stop instead, add --recovery null.

seed: 1
output_folder: !ref results/language_model_divergence/<seed>

# Any file. Unset, the model learns the English text that ships with Python.
text_file: null
context: 32
batch_size: 16
num_workers: 0

# The run ends at whichever comes first. Updates that are rolled back do not count as steps.
steps: 600
number_of_epochs: 100
optimizer_step_limit: !ref <steps>

lr: 0.1
warmup_steps: 400
max_grad_norm: 1.0
precision: fp32
ckpt_interval_minutes: 10

guards:
    - !new:brain_core.DivergenceGuard {tolerance: 0.05}
recovery: !new:brain_core.Rollback

prompt: "The "
sample_length: 300
temperature: 0.7

model: !new:model.ByteTransformer
    context: !ref <context>
    width: 64
    layers: 3
    heads: 4
    dropout: 0.0
    norm_first: false

modules:
    model: !ref <model>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    weight_decay: 0.0

scheduler_factory: !name:__main__.warmup_cosine
    warmup: !ref <warmup_steps>
    steps: !ref <steps>

epoch_counter: !new:brain_core.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/checkpoints
