# Any key can be set on the command line: --lr 0.003, --opt_class.weight_decay 0.1, --precision bf16
seed: 1
output_folder: !ref results/<seed>

epochs: 5
batch_size: 32
lr: 0.01
hidden: 64
noise: 0.1

# !new: builds an object. A class of your own is !new:__main__.Net, or !new:model.Net if it is in model.py.
model: !new:torch.nn.Sequential
    - !new:torch.nn.Linear [1, !ref <hidden>]
    - !new:torch.nn.GELU
    - !new:torch.nn.Linear [!ref <hidden>, 1]

modules:
    model: !ref <model>

# !name: binds arguments and leaves the call for later. The Brain adds the parameters.
opt_class: !name:torch.optim.AdamW
    lr: !ref <lr>

epoch_counter: !new:brain_core.EpochCounter
    limit: !ref <epochs>

# The same command again resumes the run. To start afresh, choose another --output_folder or --seed.
checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/checkpoints

# By default, bad examples are left out and listed, and a run whose weights are badly damaged stops.
# With these two, smaller damage counts too, and the run goes back and tries again.
guards:
    - !new:brain_core.DivergenceGuard {tolerance: 0.05}
recovery: !new:brain_core.Rollback

callbacks:
    # Ends a run that has made no progress for this many seconds, and says where it hangs. A breakpoint counts as one.
    - !new:brain_core.Watchdog {timeout: 900}
    # Keeps the checkpoint with the lowest validation loss, which the test then loads.
    - !new:brain_core.KeepBest {min_key: loss}
