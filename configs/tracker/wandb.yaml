_target_: trainkit.metrics.trackers.Tracker
library: wandb
project: null         # null: WANDB_PROJECT, or else trainkit
entity: null
mode: null            # offline needs no account; null: W&B's own setting
