# Fine-tune all the weights of a pretrained causal language model.
#   python recipes/finetune/train.py hparams/finetune.yaml

seed: 1
output_folder: !ref results/finetune/<seed>

# A name on the Hugging Face Hub, or a folder.
pretrained: distilbert/distilgpt2
lora: null

# Unset, the model learns the English text that ships with Python.
text_file: null
encoding: utf-8
# For validation, and as many again for the test. Each gets at most a tenth of the text.
held_out_tokens: 2048
context: 64
batch_size: 4
grad_accumulation_factor: 1

# The run ends at whichever comes first, or when it has stopped getting better.
steps: 60
number_of_epochs: 3
optimizer_step_limit: !ref <steps>
valid_interval_steps: 20
patience: 3

lr: 0.0001
weight_decay: 0.01
remove_vector_weight_decay: true
warmup_share: 0.1
max_grad_norm: 1.0
precision: fp32
ckpt_interval_minutes: 10

guards:
    - !new:brain_core.DivergenceGuard {tolerance: 0.05}
# A snapshot is three times the size of the weights that train.
recovery: !new:brain_core.Rollback
    keep: 3

callbacks:
    - !new:brain_core.KeepBest
    - !new:brain_core.EarlyStopping
        patience: !ref <patience>

opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>
    weight_decay: !ref <weight_decay>
    fused: true

scheduler_factory: !name:transformers.get_linear_schedule_with_warmup
    num_warmup_steps: !new:brain_core.TotalSteps
        share: !ref <warmup_share>
    num_training_steps: !new:brain_core.TotalSteps

epoch_counter: !new:brain_core.EpochCounter
    limit: !ref <number_of_epochs>

checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/checkpoints
    skip_frozen: true
